"""Committed events, read back from the store."""

import json
import re
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from datetime import datetime
from functools import partial
from typing import NamedTuple, cast

from gpufleet.delivery.filter import EventFilter
from gpufleet.errors import PartialAnswerError, StoreError
from gpufleet.filters import Filter
from gpufleet.model.change_set import ChangeSet, PackedEvent
from gpufleet.model.head import Head
from gpufleet.model.names import Patterns
from gpufleet.model.snapshot import nodes_by_id
from gpufleet.store.chain import ChainReader
from gpufleet.store.damage import Damage
from gpufleet.store.formats import PackedLines, refusing_corruption
from gpufleet.store.ledger import Ledger
from gpufleet_schemas import Change, Cluster, Event, Node
from gpufleet_schemas.events import RECORD_EVENTS


class EventLog:
    """Each `read` or `stream` gives the events committed since the one before, oldest first."""

    def __init__(self, ledger: Ledger, wanted: Filter, since: datetime, until: datetime | None) -> None:
        self._ledger, self._wanted, self._since, self._until = ledger, wanted, since, until
        self._read_through: dict[str, int] = {}
        self._skipped_until: dict[str, datetime] = {}
        """For the scopes whose heads were too damaged to say how much there was to skip."""

    def read(self, matching: EventFilter | None = None) -> list[Event]:
        found: list[Event] = []
        try:
            found += self.stream(matching)
        except PartialAnswerError as error:
            raise PartialAnswerError(error.damaged, found) from None
        return found

    def skip(self, now: datetime) -> None:
        """Count all that is committed as read. A sync under way is not lost, as it would be by its time."""
        damage = Damage()
        heads = self._ledger.sound_heads(damage, self._wanted.allows_cloud)
        self._read_through |= {head.scope: head.chain.sequence for head in heads}
        self._skipped_until |= dict.fromkeys(damage.found, now)

    def stream(self, matching: EventFilter | None = None) -> Generator[Event, None, None]:
        """One event is in memory at a time. They count as read only once the last has been taken.

        If a scope is damaged, `PartialAnswerError` follows the other scopes' events.
        """
        import sqlite3  # Imported here so that a sync does not load it.

        damage = Damage()
        heads = self._ledger.sound_heads(damage, self._wanted.allows_cloud)
        heads = [head for head in heads if self._wanted.allows_scope(head.where)]
        try:
            with closing(_Spool()) as spool:
                context = _Context({}, {})
                damage.each(partial(self._fetch, spool, context), heads)
                spool.drop(damage.found)
                yield from self._events_in(spool, context, matching or EventFilter())
        except sqlite3.Error as error:
            raise StoreError(f"cannot sort the events in a temporary file: {error}") from error
        self._read_through |= {
            head.scope: head.chain.sequence for head in heads if head.scope not in damage.found
        }
        damage.checked(None)

    def _fetch(self, spool: "_Spool", context: "_Context", head: Head) -> None:
        """Spool a scope's new change sets, and note what the filter must know beside their events.

        Each record of the window is either still in the snapshot or has been removed since, so events after
        the window count here too.
        """
        after, wanted = self._read_through.get(head.scope, 0), self._wanted
        since = self._skipped_until.get(head.scope, self._since)
        clusters: Mapping[str, Cluster] = {}
        telling = ("cluster.",) * wanted.looks_at_clusters + ("node.removed",) * bool(wanted.nodes)
        if telling and after != head.chain.sequence:
            snapshot = self._ledger.snapshot(head)
            clusters = {id: held.cluster.record() for id, held in snapshot.items()}
            context.node_names.update((id, node.name) for id, node in nodes_by_id(snapshot).items())
        chain = ChainReader(self._ledger, head, skims=True)
        for change_set in chain.newest_first(after=after, since=since):
            lines = change_set.events if telling else ()
            told = (line for line in lines if PackedEvent.of(line).name.startswith(telling))
            records, earlier = {}, {}
            for event in self._parsed(change_set.key, told):
                if isinstance(record := event.data.record, Node):
                    context.node_names[record.id] = record.name
                elif isinstance(record, Cluster) and event.name in RECORD_EVENTS:
                    records[record.id], earlier[record.id] = record, _before(record, event.data.changes)
            time = change_set.header.time
            if since <= time and (self._until is None or time < self._until):
                spool.add(change_set)
                context.clusters[change_set.key] = {**clusters, **records} if records else clusters
            clusters = {**clusters, **earlier} if earlier else clusters

    def _events_in(self, spool: "_Spool", context: "_Context", matching: EventFilter) -> Iterator[Event]:
        first, wanted = matching.sieve(), self._wanted
        for key, time, lines in spool:
            clusters = context.clusters[key]
            for event in self._parsed(key, filter(_sieve(wanted, clusters), filter(first, lines))):
                if matching.matches(event) and wanted.allows_event(event.data, clusters, context.node_names):
                    # A commit that was made with a wrong clock has its corrected time only in its header.
                    yield event if event.time == time else event.model_copy(update={"time": time})

    def _parsed(self, key: str, lines: Iterable[bytes]) -> Iterator[Event]:
        with refusing_corruption(self._ledger.objects.address(key)):
            yield from map(Event.model_validate_json, lines)


class _Context(NamedTuple):
    """What filters ask about, and events do not carry."""

    clusters: dict[str, Mapping[str, Cluster]]
    """For the key of each change set, its scope's clusters as they were then, by id."""
    node_names: dict[str, str | None]
    """By id."""


class _Spool:
    """Puts skimmed change sets in order of time, since a chain can be walked only from its newest.

    A nameless SQLite database stays in memory while it is small, and leaves no file behind.
    """

    def __init__(self) -> None:
        import sqlite3

        self._database, self._turn = sqlite3.connect("", check_same_thread=False), threading.Lock()
        self._database.execute(
            "CREATE TABLE sets (time, scope, sequence, key, count, body, PRIMARY KEY (time, scope, sequence))"
        )

    def add(self, change_set: ChangeSet) -> None:
        header, lines = change_set.header, cast(PackedLines, change_set.events)
        time = header.time.isoformat(timespec="microseconds")
        row = time, header.scope, header.sequence, change_set.key, lines.count, lines.body
        with self._turn:
            self._database.execute("INSERT INTO sets VALUES (?, ?, ?, ?, ?, ?)", row)

    def drop(self, scopes: Iterable[str]) -> None:
        self._database.executemany("DELETE FROM sets WHERE scope = ?", [(scope,) for scope in scopes])

    def __iter__(self) -> Iterator[tuple[str, datetime, PackedLines]]:
        rows = self._database.execute(
            "SELECT key, time, body, count FROM sets ORDER BY time, scope, sequence"
        )
        return ((key, datetime.fromisoformat(time), PackedLines(*lines)) for key, time, *lines in rows)

    def close(self) -> None:
        with self._turn:
            self._database.close()


def _before(cluster: Cluster, changes: Mapping[str, Change]) -> Cluster:
    """A cluster with the name and labels that it had before these changes."""
    undone = {k.removeprefix("labels."): c.before for k, c in changes.items() if k.startswith("labels.")}
    labels = {key: value for key, value in (cluster.labels | undone).items() if value is not None}
    name = changes["name"].before if "name" in changes else cluster.name
    return cluster.model_copy(update={"labels": labels, "name": name})


def _sieve(wanted: Filter, clusters: Mapping[str, Cluster]) -> Callable[[bytes], bool]:
    """A quick test of an event's JSON, which fails only for events that the filter would refuse."""
    named = (
        each for each in clusters.values() if each.native_id in wanted.clusters or each.id in wanted.clusters
    )
    of_clusters = Patterns(
        [*wanted.clusters, *(word for each in named for word in (each.id, each.name) if word)]
    )
    needed = [
        re.compile("|".join(map(re.escape, words)).encode())
        for words in (of_clusters, wanted.groups, wanted.states, wanted.owners)
        if words and not words.globs and all(json.dumps(word) == f'"{word}"' for word in words)
    ]
    return lambda line: all(text.search(line) for text in needed)
