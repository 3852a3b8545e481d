"""Committed events, read back from the store."""

import threading
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from datetime import datetime
from functools import partial
from typing import cast

from gpufleet.delivery.filter import EventFilter
from gpufleet.errors import PartialAnswerError, StoreError
from gpufleet.inventory.filters import Filter
from gpufleet.model.change_set import ChangeSet, PackedEvent
from gpufleet.model.head import Head
from gpufleet.store.chain import ChainReader
from gpufleet.store.damage import Damage
from gpufleet.store.formats import PackedLines, refusing_corruption
from gpufleet.store.ledger import Ledger
from gpufleet_schemas import Cluster, Event


class EventLog:
    """Each `read` or `stream` gives the events committed since the one before, oldest first."""

    def __init__(self, ledger: Ledger, wanted: Filter, since: datetime, until: datetime | None) -> None:
        self._ledger, self._wanted, self._since, self._until = ledger, wanted, since, until
        self._filter = wanted.for_events()
        self._read_through: dict[str, int] = {}

    def read(self, matching: EventFilter | None = None) -> list[Event]:
        found: list[Event] = []
        try:
            found += self.stream(matching)
        except PartialAnswerError as error:
            raise PartialAnswerError(error.damaged, found) from None
        return found

    def stream(self, matching: EventFilter | None = None) -> Generator[Event, None, None]:
        """One event is in memory at a time. They count as read only once the last has been taken.

        If a scope is damaged, `PartialAnswerError` follows the other scopes' events.
        """
        import sqlite3  # Imported here so that a sync does not load it.

        damage = Damage()
        heads = self._ledger.sound_heads(damage, self._wanted.allows_cloud)
        try:
            with closing(_Spool()) as spool:
                named = [each for found in damage.each(partial(self._fetch, spool), heads) for each in found]
                spool.drop(damage.found)
                yield from self._events_in(spool, named, matching or EventFilter())
        except sqlite3.Error as error:
            raise StoreError(f"cannot sort the events in a temporary file: {error}") from error
        self._read_through |= {
            head.scope: head.chain.sequence for head in heads if head.scope not in damage.found
        }
        damage.checked(None)

    def _fetch(self, spool: "_Spool", head: Head) -> list[Cluster]:
        """Spool a scope's new change sets, and return those of its clusters that the filter names."""
        after, named = self._read_through.get(head.scope, 0), {}
        # Only a cluster's own record has its native id. Each cluster of the window is either still in the
        # snapshot or has been removed since, so events after the window count here too.
        if self._wanted.clusters and after != head.chain.sequence:
            current = (held.cluster.record() for held in self._ledger.snapshot(head).values())
            named = {(c.id, c.name): c for c in current if self._wanted.allows_cluster(c)}
        chain = ChainReader(self._ledger, head, skims=True)
        for change_set in chain.newest_first(after=after, since=self._since):
            time = change_set.header.time
            if self._since <= time and (self._until is None or time < self._until):
                spool.add(change_set)
            if self._wanted.clusters:
                named |= {(c.id, c.name): c for c in self._named_clusters(change_set)}
        return list(named.values())

    def _named_clusters(self, change_set: ChangeSet) -> Iterator[Cluster]:
        lines = (line for line in change_set.events if PackedEvent.of(line).name.startswith("cluster."))
        for event in self._parsed(change_set.key, lines):
            if isinstance(record := event.data.record, Cluster) and self._wanted.allows_cluster(record):
                yield record

    def _events_in(self, spool: "_Spool", named: list[Cluster], matching: EventFilter) -> Iterator[Event]:
        first = matching.sieve()
        second = self._filter.sieve(word for cluster in named for word in (cluster.id, cluster.name) if word)
        for key, time, lines in spool:
            for event in self._parsed(key, filter(second, filter(first, lines))):
                if matching.matches(event) and self._filter.matches(event, _cluster_ids(event, named)):
                    # A commit that was made with a wrong clock has its corrected time only in its header.
                    yield event if event.time == time else event.model_copy(update={"time": time})

    def _parsed(self, key: str, lines: Iterable[bytes]) -> Iterator[Event]:
        with refusing_corruption(self._ledger.objects.address(key)):
            yield from map(Event.model_validate_json, lines)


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


def _cluster_ids(event: Event, clusters: Iterable[Cluster]) -> Iterator[str | None]:
    """The ids of those clusters that an event concerns. One about a whole scope has only their names."""
    data = event.data
    yield data.cluster_id
    for cluster in clusters:
        if cluster.id == data.cluster_id if data.cluster_id else cluster.name in data.clusters:
            yield from (cluster.id, cluster.native_id)
