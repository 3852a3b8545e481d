"""All reading of a scope's chain: the change sets that its head reaches, which alone are committed.

Every change set is decoded by `ChainReader._decoded`, and every commit time that comes from a key is taken
by `ChainReader.name_of`. Both lower the times of a commit that was made with a wrong clock. Its events stay
as they were published, so their true time is the header's.

A listing may hold orphans, so it only suggests where to look. What settles it is that every change set, even
an orphan, was built on a committed head, so its parent is committed.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial

from pydantic_core import from_json, to_json

from gpufleet.errors import DamageError, UsageError
from gpufleet.model.change_set import ChangeSet, ChangeSetHeader, Versioned
from gpufleet.model.clock import no_later_than
from gpufleet.model.head import Head
from gpufleet.model.snapshot import Contents, from_lines
from gpufleet.store.formats import decode, skim, unpack
from gpufleet.store.layout import CHANGES, SNAPSHOTS, CommitName, retention_key, sequence_of, sequence_prefix
from gpufleet.store.ledger import Ledger
from gpufleet.store.objects import Stored
from gpufleet.support.threads import run_each
from gpufleet_schemas import Reservation
from gpufleet_schemas.base import Time
from gpufleet_schemas.events import RECORD_EVENTS, RESERVATION_EVENTS, TYPE_PREFIX

_READ_AHEAD = 256
_READ_AHEAD_BYTES = 2_000_000
_SEQUENCES_PER_LISTING = 5000
PARENTS_FIRST = {"cluster": 0, "group": 1, "node": 2}


class RetentionBoundary(Versioned):
    """Where retention has made a scope's chain begin. It is written before anything is deleted."""

    change_set: str
    """The oldest that is kept. Its snapshot is the scope's state at `since`."""
    since: Time


class ChainReader:
    """One scope's chain, as of one head. With `skims`, change sets come as `formats.skim` reads them."""

    def __init__(self, ledger: Ledger, head: Head, *, skims: bool = False) -> None:
        self.ledger, self.head = ledger, head
        self._unpack = skim if skims else partial(unpack, ChangeSetHeader)
        self._objects, self._scope = ledger.objects, head.where

    def name_of(self, key: str) -> CommitName:
        """What a snapshot's or change set's key says of its commit. The time is in whole seconds."""
        name = CommitName.parse(key)
        limit = self.head.clock.latest_time_of(name.sequence)
        return name._replace(time=min(name.time, limit.replace(microsecond=0))) if limit else name

    def change_set(self, key: str) -> ChangeSet:
        return self._decoded(key, self.ledger.committed_body(key))

    def retention_boundary(self) -> tuple[RetentionBoundary | None, str | None]:
        """The boundary, if retention has set one, and its version."""
        key = retention_key(self._scope)
        if stored := self._objects.get(key):
            return decode(RetentionBoundary, stored.body, self._objects.address(key)), stored.version
        return None, None

    def newest_first(self, *, after: int = 0, since: datetime | None = None) -> Iterator[ChangeSet]:
        """Committed change sets, back to just after a sequence or to a time.

        With `since`, one from earlier in the same second may come too. The chain ends early at the retention
        boundary; any other missing change set is an error.
        """
        return self._walk(self.head.chain.change_set, after, since)

    def through(self, time: datetime, *, after: int = 0, search_from: int = 0) -> Iterator[ChangeSet]:
        """Like `newest_first`, up to and including `time`, and without walking there from the head.

        `search_from` is a sequence that is known not to be later than `time`.
        """
        walk = self._walk(self._start_for(time, max(after, search_from)), after, None)
        return (change_set for change_set in walk if change_set.header.time <= time)

    def contents_at(self, time: datetime) -> Contents:
        """Exactly what was held at a time, from a snapshot and the events after it (guarantee 5)."""
        if self.head.time is None or time >= self.head.time:
            return self.ledger.contents(self.head.chain.snapshot)
        boundary = self.retention_boundary()[0]
        if boundary and time < boundary.since:
            raise UsageError(f"retention has deleted the history before {boundary.since:%Y-%m-%d %H:%M} UTC")
        kept = self.listed(SNAPSHOTS)
        # Even an orphan's parent is no later than the orphan. A key's time is rounded down to the second.
        earlier = (name.sequence - 1 for name in kept.values() if name.time + timedelta(seconds=1) <= time)
        later: list[ChangeSet] = []
        for change_set in self.through(time, search_from=max(earlier, default=0)):
            key = change_set.header.snapshot
            if key is None or key in kept:
                start = self.ledger.contents(key)
                return replayed(start, later[::-1]) if later else start
            later.append(change_set)
        if later:
            raise DamageError(f"{self._scope} has no snapshot left from before {time}")
        return Contents()

    def listed(self, prefix: str, first: int = 0, end: int | None = None) -> dict[str, CommitName]:
        """The snapshots or change sets from one sequence to before another, orphans included, by key."""
        scope, names = self._scope, {}
        bound = None if end is None else sequence_prefix(prefix, scope, end)
        for entry in self._objects.entries(f"{prefix}{scope}/", sequence_prefix(prefix, scope, first), bound):
            with suppress(ValueError):  # The file is not gpufleet's.
                if (name := self.name_of(entry.key)).scope == scope:
                    names[entry.key] = name
        return names

    def committed_among(self, changes: Mapping[str, CommitName]) -> dict[int, CommitName]:
        """The committed change set of each sequence in a listing, where that can be told."""
        rivals, chain, committed = _by_sequence(changes), self.head.chain, {}
        for sequence, keys in rivals.items():
            if sequence == chain.sequence:
                key = chain.change_set
            elif sequence < chain.sequence:
                key = keys[0] if len(keys) == 1 else self._parent_of(rivals.get(sequence + 1, []))
            else:
                key = None
            if key:
                committed[sequence] = self.name_of(key)
        return committed

    def _walk(self, key: str | None, after: int, since: datetime | None) -> Iterator[ChangeSet]:
        def wanted(name: CommitName) -> bool:
            return name.sequence > after and (since is None or name.time >= since.replace(microsecond=0))

        ahead: dict[str, Stored | None] = {}
        steps, size = 0, 0
        while key and wanted(name := self.name_of(key)):
            # Most walks are a step or two; a longer one is worth fetching in parallel.
            if key not in ahead and steps >= 2:
                first = max(0, name.sequence - min(_READ_AHEAD, steps * 8, _READ_AHEAD_BYTES // (size + 1)))
                keys = [k for k, n in self.listed(CHANGES, first, name.sequence + 1).items() if wanted(n)]
                ahead = dict(zip(keys, run_each(self._objects.get, keys), strict=True))
            stored = ahead.pop(key, None) or self._objects.get(key)
            size = (size + len(stored.body)) // 2 if stored else size
            if stored is None and (boundary := self.retention_boundary()[0]) and key < boundary.change_set:
                return
            change_set = self._decoded(key, stored.body) if stored else self.change_set(key)
            yield change_set
            key, steps = change_set.header.parent, steps + 1

    def _start_for(self, time: datetime, search_from: int) -> str | None:
        """A committed change set after which all are later than `time`."""
        newest, end = self.head.chain.change_set, self.head.chain.sequence + 1
        if newest and self.name_of(newest).time > time:
            for first in range(search_from + 1, end, _SEQUENCES_PER_LISTING):
                names = self.listed(CHANGES, first, min(first + _SEQUENCES_PER_LISTING, end))
                for sequence, rivals in _by_sequence(names).items():
                    if all(names[key].time > time for key in rivals):
                        return None if sequence == 1 else self._parent_of(rivals) or newest
        return newest

    def _parent_of(self, rivals: list[str]) -> str | None:
        """The committed change set before those of one sequence; None if they are all gone."""
        for key in rivals:
            if stored := self._objects.get(key):
                return self._decoded(key, stored.body).header.parent
        return None

    def _decoded(self, key: str, body: bytes) -> ChangeSet:
        header, events = self._unpack(body, self._objects.address(key))
        self.ledger.expect(key, len(events) == header.events, "it does not hold the events it counts")
        self.ledger.expect(key, sequence_of(key) == header.sequence, "it is another commit's")
        # Guard: a rewound commit is read with its corrected times.
        if limit := self.head.clock.latest_time_of(header.sequence):
            header = no_later_than(limit, header)
        return ChangeSet(key, header, events)


def _by_sequence(names: Mapping[str, CommitName]) -> dict[int, list[str]]:
    rivals = defaultdict(list)
    for key, name in names.items():
        rivals[name.sequence].append(key)
    return dict(rivals)


def replayed(start: Contents, change_sets: Iterable[ChangeSet]) -> Contents:
    records = (record for cluster in start.snapshot.values() for record in cluster)
    held = {(PARENTS_FIRST[each.record_type], each.id): each.line for each in records}
    reservations = dict(start.reservations)
    for event in (from_json(line) for change_set in change_sets for line in change_set.events):
        if (name := event["type"].removeprefix(TYPE_PREFIX)) in RECORD_EVENTS:
            record = event["data"]["record"]
            key = PARENTS_FIRST[record["record_type"]], record["id"]
            if name.endswith(".removed"):
                held.pop(key, None)  # After a repair, a record's arrival may be lost.
            else:
                held[key] = to_json(record)
        elif name == "reservation.removed":
            reservations.pop(event["subject"], None)
        elif name in RESERVATION_EVENTS:
            reservations[event["subject"]] = Reservation.model_validate(event["data"]["reservation"])
    return Contents(from_lines(held[key] for key in sorted(held)), reservations)
