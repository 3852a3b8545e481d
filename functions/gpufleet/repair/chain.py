"""Verifies a scope's change sets and snapshots, and remakes those that are lost under their own keys.

A lost change set is made again by reconciling the records before it with those after it. Ids derive from
the run id in its key, so its events and incidents usually get the ids that they had.
"""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timedelta

from gpufleet.config.sync import Settings
from gpufleet.errors import DamageError
from gpufleet.model.change_set import FORMAT, ChangeSet, ChangeSetHeader, Gap
from gpufleet.model.head import Chain, Head, Health
from gpufleet.model.observation import Observation
from gpufleet.model.reservations import ANY_OPERATION, reserved_anyhow
from gpufleet.model.snapshot import Contents, SnapshotHeader, from_lines, to_lines
from gpufleet.reconcile import Commit, reconcile
from gpufleet.repair.draft import Fault
from gpufleet.repair.state import health_after, reads_at, undone
from gpufleet.store.chain import ChainReader, RetentionBoundary, replayed
from gpufleet.store.formats import pack, refusing_corruption
from gpufleet.store.layout import CHANGES, SNAPSHOTS, CommitName, retention_key, sequence_of
from gpufleet.store.ledger import Ledger
from gpufleet.support.threads import run_each
from gpufleet.support.times import midnight
from gpufleet.support.values import counted
from gpufleet.sync.engine import new_run


def last_event_of(header: ChangeSetHeader) -> int:
    return header.first_event + header.events - 1


class ChainRepair:
    def __init__(self, ledger: Ledger, head: Head, settings: Settings) -> None:
        """Of a head that is itself lost, `head` needs only the scope's name."""
        self.ledger, self.head, self.settings = ledger, head, settings
        self.reader = ChainReader(ledger, Head(head.scope))
        """It gives times as they are stored."""
        self.faults: list[Fault] = []
        self.headers: dict[str, ChangeSetHeader] = {}
        """Of each sound change set, orphans included."""
        self.snapshots: dict[str, SnapshotHeader] = {}
        self.keys: list[str] = []
        """The committed change sets, oldest first."""
        self.has_new_history = False
        """Tables that were made from the chain as it was no longer match it."""
        self.needs_baseline = False
        self._problems: dict[str, str] = {}
        self._reported: set[str] = set()

    def survey(self) -> None:
        """Read every object, so that one of a newer format stops the repair before it changes anything."""

        def read(key: str) -> None:
            try:
                if key.startswith(CHANGES):
                    self.headers[key] = self.reader.change_set(key).header
                else:
                    header, lines = self.ledger.snapshot_lines(key)
                    with refusing_corruption(self.ledger.objects.address(key)):
                        from_lines(lines)
                    self.snapshots[key] = header
            except DamageError as error:
                if self.ledger.objects.get(key):  # Otherwise cleaning has deleted it since the listing.
                    self._problems[key] = error.problem

        run_each(read, [*self.reader.listed(CHANGES), *self.reader.listed(SNAPSHOTS)], 4)

    def newest_commit(self) -> str | None:
        """The key that a lost head is taken to have named. A snapshot vouches for its own change set."""
        names = map(CommitName.parse, (*self.headers, *self.snapshots, *self._problems))
        newest = max(names, key=lambda n: (n.sequence, n.key(CHANGES) in self.headers, n.time), default=None)
        return newest and newest.key(CHANGES)

    def mend(self, newest: str | None, kept_from: datetime | None) -> None:
        boundary = self._boundary()
        key = newest
        while key:
            self.keys.append(key)
            if boundary and key == boundary.change_set:
                break
            key = self.headers[key].parent if key in self.headers else self._parent_of_lost(key)
        self.keys.reverse()
        if not self.keys:
            return
        if not boundary and sequence_of(self.keys[0]) > 1 and len(self.keys) > 1:
            boundary = self._remake_boundary(kept_from)
        for place, key in enumerate(self.keys):
            if key not in self.headers:
                self._bridge(place)
        needed = {0, len(self.keys) - 1} | {p for p, k in enumerate(self.keys) if self.headers[k].baseline}
        for place in sorted(needed):
            self._remake_snapshot(place)
        for key in sorted(self._problems.keys() - self._reported):
            self.ledger.objects.delete([key])
            self._report(key, "move it aside; the chain does not need it")

    def records_after(self, place: int) -> Contents | None:
        """From the nearest snapshot before, plus events. None if there is no such snapshot."""
        for start in range(place, -1, -1):
            if (header := self.headers.get(self.keys[start])) is None:
                break
            if header.snapshot is None or header.snapshot in self.snapshots:
                return replayed(self.ledger.contents(header.snapshot), self.change_sets(start + 1, place + 1))
            if header.baseline:
                break
        return None

    def change_sets(self, first: int = 0, end: int | None = None) -> Iterator[ChangeSet]:
        return (self.reader.change_set(key) for key in self.keys[first:end] if key in self.headers)

    def chain_after(self, place: int) -> Chain:
        headers = [self.headers[key] for key in self.keys[: place + 1]]
        if not headers:
            return Chain()
        last, baselines = headers[-1], [header.snapshot for header in headers if header.baseline]
        baseline = (
            baselines[-1] if baselines else last.snapshot and min(self.snapshots, default=last.snapshot)
        )
        return Chain(last.sequence, self.keys[place], last.snapshot, baseline, last_event_of(last))

    def _records_from_later(self, place: int, earlier: Contents) -> Contents | None:
        """From the nearest snapshot after, by turning events back."""
        for end in range(place, len(self.keys)):
            key = self.keys[end]
            if end > place and (key not in self.headers or self.headers[key].baseline):
                break
            if (snapshot := self._snapshot_in_force(end)) in self.snapshots:
                later = self.ledger.contents(snapshot)
                return undone(later, map(self.reader.change_set, self.keys[end:place:-1]), earlier)
        return None

    def _snapshot_in_force(self, place: int) -> str:
        """Of a lost change set, the key that its own snapshot would have, unless the head says otherwise."""
        key = self.keys[place]
        if key in self.headers:
            return self.headers[key].snapshot or ""
        named = self.head.chain.snapshot if key == self.head.chain.change_set else None
        return named or CommitName.parse(key).key(SNAPSHOTS)

    def _parent_of_lost(self, key: str) -> str | None:
        sequence = sequence_of(key)
        # Even an orphan's parent is committed.
        named = (each.parent for each in self.headers.values() if each.sequence == sequence)
        earlier = (each for each in (*self.headers, *self._problems) if each.startswith(CHANGES))
        return next(named, None) or max((k for k in earlier if sequence_of(k) < sequence), default=None)

    def _boundary(self) -> RetentionBoundary | None:
        key = retention_key(self.head.where)
        try:
            return self.reader.retention_boundary()[0]
        except DamageError as error:
            self._problems[key] = error.problem
            return None

    def _remake_boundary(self, kept_from: datetime | None) -> RetentionBoundary:
        if self.keys[0] not in self.headers:
            self.keys.pop(0)
        first, key = CommitName.parse(self.keys[0]).time, retention_key(self.head.where)
        following = midnight(CommitName.parse(self.keys[:2][-1]).time.date())
        since = max(
            first, min(following, kept_from or following) if len(self.keys) > 1 else kept_from or first
        )
        boundary = RetentionBoundary(format=FORMAT, change_set=self.keys[0], since=since)
        self.ledger.objects.put(key, boundary.model_dump_json().encode())
        lost = f"any history before {since:%Y-%m-%d %H:%M} UTC that retention had not deleted already"
        self._report(key, "begin the chain at the oldest change set that is left", lost)
        return boundary

    def _bridge(self, place: int) -> None:
        key, name = self.keys[place], CommitName.parse(self.keys[place])
        parent = self.headers[self.keys[place - 1]] if place else None
        own, chain = name.key(SNAPSHOTS), self.chain_after(place - 1)
        time = self.snapshots[own].time if own in self.snapshots else name.time
        time = max(time, parent.time) if parent else time
        before = self.records_after(place - 1) or Contents()
        after = self._records_from_later(place, before)
        end = self._first_event_after(place)
        commit = None
        if after is not None and (parent or name.sequence == 1):
            commit = self._reconciled(name, time, chain, place, before, after)
        # The numbers of the events that follow are taken.
        events = commit.events[: end and end - chain.last_event - 1] if commit else []
        made = commit and commit.change_set
        is_new = (
            own in self.snapshots or own == self.head.chain.snapshot or (commit and commit.snapshot_is_new)
        )
        earlier = max((each for each in self.snapshots if each <= own), default=None)
        self.headers[key] = header = ChangeSetHeader(
            format=FORMAT,
            scope=self.head.scope,
            sequence=name.sequence,
            time=time,
            parent=chain.change_set,
            snapshot=own if is_new else parent.snapshot if parent else earlier,
            baseline=bool(made and made.baseline),
            first_event=chain.last_event + 1 if parent or name.sequence == 1 else end or 1,
            events=len(events),
            gaps=tuple(self._gaps(place, parent.time, time, before)) if parent else (),
            incidents=made.incidents if made else (),
        )
        self.ledger.objects.put(key, pack(header, (event.line for event in events)))
        self.has_new_history = True
        missing = counted(end - last_event_of(header) - 1, "event") if end else "any other event"
        gap = (
            f"; history has a gap from {parent.time:%Y-%m-%d %H:%M} to {time:%Y-%m-%d %H:%M} UTC"
            if parent
            else ""
        )
        remedy = f"bridge it, with {counted(len(events), 'event')} made again from the records around it"
        self._report(key, remedy, missing + gap)

    def _reconciled(
        self, name: CommitName, time: datetime, chain: Chain, place: int, before: Contents, after: Contents
    ) -> Commit:
        # Only the alerts on incidents follow from records alone.
        health = health_after(self.change_sets(0, place), before, time)
        alerts = tuple(alert for alert in health.alerts if alert.name == "cluster.incident")
        health = Health(health.not_ready, health.incidents, alerts=alerts)
        reads = reads_at(time, before, health, self.head.scope, self.settings.interval)
        head = Head(self.head.scope, time=time, chain=chain, reads=reads, health=health)
        head = replace(head, reservations=reserved_anyhow(before.reservations))
        run = new_run(self.settings, head, time, self.ledger.objects.address("").rstrip("/"))
        run = replace(run, id=name.run_id, snapshot_key=name.key(SNAPSHOTS), shortfall_after=timedelta.max)
        gone = frozenset(record.id for held in before.snapshot.values() for record in held)
        reservations = {ANY_OPERATION: list(after.reservations.values())}
        found = Observation(read=after.snapshot, dead=gone, reservations=reservations)
        return reconcile(run, head, before.snapshot, found)

    def _first_event_after(self, place: int) -> int | None:
        if later := [self.headers[key] for key in self.keys[place + 1 :] if key in self.headers]:
            return later[0].first_event
        return self.head.chain.last_event + 1 if self.head.chain.sequence else None

    def _gaps(self, place: int, start: datetime, end: datetime, before: Contents) -> Iterator[Gap]:
        """The lost change set may have ended gaps, so none of its time counts as observed."""
        ends: dict[str | None, datetime] = dict.fromkeys((None, *before.snapshot, *before.reservations), end)
        # Gaps must not overlap: those that ended later, and those that are still open.
        for gap in (g for key in self.keys[place:] if key in self.headers for g in self.headers[key].gaps):
            if gap.cluster_id in ends:
                ends[gap.cluster_id] = min(ends[gap.cluster_id], gap.start)
        for id in ends:
            status = self.head.status_of(id) if id else self.head.reads.listing
            if status and status.read_at:
                ends[id] = min(ends[id], status.read_at + timedelta(seconds=status.interval_seconds))
        return (Gap(cluster_id=id, start=start, end=end) for id, end in ends.items() if start < end)

    def _remake_snapshot(self, place: int) -> None:
        header = self.headers[self.keys[place]]
        if (key := header.snapshot) is None or key in self.snapshots:
            return
        remedy, lost = "replay it from an earlier snapshot and the events since", "nothing"
        if (records := None if self.needs_baseline else self.records_after(place)) is None:
            remedy = "work it out from a later snapshot, by turning the events back"
            lost = "the first value of any label or detail that changed in between"
            records = self._records_from_later(place, Contents())
        if records is None:
            remedy, lost = "let the next sync take a new baseline", "the records until then; the events stay"
            self.needs_baseline = self.has_new_history = True
        snapshot, reservations = records or Contents()
        lines = to_lines(snapshot)
        maker = next((self.headers[k] for k in self.keys if self.headers[k].snapshot == key), header)
        self.snapshots[key] = made = SnapshotHeader(
            format=FORMAT,
            scope=header.scope,
            sequence=sequence_of(key),
            time=maker.time,
            last_event=last_event_of(maker),
            records=len(lines),
            reservations=tuple(reservations[id] for id in sorted(reservations)),
        )
        self.ledger.objects.put(key, pack(made, lines))
        self._report(key, remedy, lost)

    def _report(self, key: str, remedy: str, lost: str = "nothing") -> None:
        problem = self._problems.get(key) or f"{self.ledger.objects.address(key)} is missing"
        self._reported.add(key)
        self.faults.append(Fault(self.head.scope, problem, remedy, lost))
