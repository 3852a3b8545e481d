"""Deletes what the store no longer needs. Each deletion is safe whatever else is running.

Never touched: a head's snapshot, a baseline, a change set that is undelivered or uncompacted, and anything
that a sync could still commit.
"""

import time
from collections.abc import Sequence
from datetime import UTC, date, datetime, timedelta
from itertools import groupby

from gpufleet.history.tables import TABLES
from gpufleet.history.tables.manifest import Manifest
from gpufleet.model.change_set import FORMAT, ChangeSet
from gpufleet.model.head import Head
from gpufleet.store.chain import ChainReader, RetentionBoundary
from gpufleet.store.cursors import cursor_keys, read_cursors
from gpufleet.store.damage import Damage
from gpufleet.store.folder import TEMPORARY_PREFIX, FolderObjects
from gpufleet.store.layout import CHANGES, OVERFLOW, SNAPSHOTS, CommitName, retention_key, sequence_of
from gpufleet.store.ledger import Ledger
from gpufleet.store.objects import Objects
from gpufleet.support.threads import run_each
from gpufleet.support.times import DAY, midnight

_PARALLEL_SCOPES = 8
_LONG_AGO = datetime(2000, 1, 1, tzinfo=UTC)


def certain_time(heads: Sequence[Head], now: datetime) -> datetime | None:
    """A time that this clock and the syncs agree has come. Nothing is deleted on one clock's word."""
    trusted = max((head.trusted_time for head in heads if head.trusted_time), default=None)
    return trusted and min(now, trusted)


def clean(
    ledger: Ledger, manifest: Manifest, heads: Sequence[Head], now: datetime, stop_at: float, damage: Damage
) -> tuple[dict[str, int], int]:
    """The manifest's new `swept`, and how many objects were deleted. `stop_at` is on the monotonic clock."""
    certain = certain_time(heads, now) or _LONG_AGO
    swept = dict(manifest.swept)

    def clean_scope(head: Head) -> int:
        if head not in neediest[:_PARALLEL_SCOPES] and time.monotonic() > stop_at:
            return 0
        chain = ChainReader(ledger, head)
        doomed, swept[head.scope] = _surplus(chain, swept.get(head.scope, 0), certain)
        if manifest.kept_from:
            doomed |= _expired(
                chain, midnight(manifest.kept_from), manifest.compacted_through.get(head.scope)
            )
        doomed -= {head.chain.snapshot, head.chain.baseline, head.chain.change_set, head.overflow}
        if doomed and head.chain.snapshot:
            ledger.snapshot_lines(head.chain.snapshot)  # If it is damaged, the older ones are what mends it.
        ledger.objects.delete(sorted(doomed))
        return len(doomed)

    # If time runs out, the scopes with the most left to sweep have had their turn.
    sound = (head for head in heads if head.scope not in damage.found)
    neediest = sorted(sound, key=lambda head: swept.get(head.scope, 0) - head.chain.sequence)
    deleted = sum(damage.each(clean_scope, neediest, _PARALLEL_SCOPES))
    swept |= {scope: manifest.swept.get(scope, 0) for scope in damage.found}
    leftovers = _abandoned_files(ledger.objects)
    leftovers += [] if damage.found else _expired_days(ledger.objects, manifest.kept_from)
    ledger.objects.delete(leftovers)
    return swept, deleted + len(leftovers)


def _surplus(chain: ChainReader, swept: int, now: datetime) -> tuple[set[str], int]:
    """Orphans and thinned snapshots, and the sequence up to which the scope need not be listed again."""
    head, snapshots = chain.head, chain.listed(SNAPSHOTS)
    # A very slow sync can leave an orphan in a day that is already swept, so a day that has several
    # snapshots is always looked at again.
    crowded = [snapshots[key].sequence for day in _by_day(snapshots, head) if len(day) > 1 for key in day]
    first = min([swept + 1, *crowded])
    changes = chain.listed(CHANGES, first)
    committed = chain.committed_among(changes)

    def is_outrun(name: CommitName) -> bool:
        # Its sync began no earlier than the head it built on, so a later head means it is over. A head's
        # own time will not do, since a rewind may put the next sync before it.
        # Guard: cleaning spares a sync in flight.
        return bool(head.trusted_time and name.time + timedelta(seconds=1) <= min(now, head.trusted_time))

    def is_orphan(name: CommitName) -> bool:
        if name.sequence > head.chain.sequence:
            return is_outrun(name)
        return committed.get(name.sequence, name) != name

    orphans = {key for key, name in (snapshots | changes).items() if is_orphan(name)}
    # Whoever still holds a head that names one of these finds it gone, and reads the head again.
    orphans |= {key for key, name in chain.listed(OVERFLOW).items() if is_outrun(name)}
    # The first snapshot is a baseline even if a repair has since had to start another.
    oldest = min((name.sequence for name in snapshots.values()), default=0)
    sound = {k: n for k, n in snapshots.items() if committed.get(n.sequence) == n and n.sequence > oldest}
    thinned = {key for day in _by_day(sound, head) for key in day[:-1] if sound[key].time < now - DAY}
    settled = [sequence for sequence, name in committed.items() if name.time < now - DAY]
    return orphans | thinned, max([swept, *settled])


def _by_day(snapshots: dict[str, CommitName], head: Head) -> list[list[str]]:
    """Keys in order, a list for each day, without the baseline."""
    keys = sorted(snapshots.keys() - {head.chain.baseline}, key=lambda key: (snapshots[key].time, key))
    return [list(day) for _, day in groupby(keys, lambda key: snapshots[key].time.date())]


def _expired(chain: ChainReader, since: datetime, compacted_through: str | None) -> set[str]:
    """Move the retention boundary to the last change set before `since`, and return what lies behind it."""
    head = chain.head
    boundary, version = chain.retention_boundary()
    if boundary is None or boundary.since < since:
        start = sequence_of(boundary.change_set) - 1 if boundary else 0
        last = next(chain.through(since - timedelta.resolution, after=start), None)
        # A bus that has not been used within the retention period holds nothing back.
        own = head.cursor()
        in_use = [c for c in head.cursors.values() if c is own or not c.used_at or c.used_at >= since]
        # Nor does a subscription, which starts afresh if it comes back.
        behind = _subscriptions_behind(chain, last, since) if last else {}
        if (
            last
            and not any(behind.values())
            and last.header.sequence <= sequence_of(compacted_through)
            and all(cursor.has_all_before(last.key, last.header.first_event) for cursor in in_use)
        ):
            chain.ledger.objects.delete(list(behind))
            moved = RetentionBoundary(format=FORMAT, change_set=last.key, since=since)
            if chain.ledger.objects.swap(
                retention_key(head.where), moved.model_dump_json().encode(), version
            ):
                boundary = moved
    if boundary is None:
        return set()
    changes = chain.listed(CHANGES, end=sequence_of(boundary.change_set))
    needed = chain.change_set(boundary.change_set).header.snapshot
    return {*changes, *chain.listed(SNAPSHOTS, end=sequence_of(needed))}


def _subscriptions_behind(chain: ChainReader, last: ChangeSet, since: datetime) -> dict[str, bool]:
    """The cursors that need something from before a change set, and whether each is in use."""
    objects = chain.ledger.objects
    keys = cursor_keys(objects, chain.head.where)
    found = run_each(lambda key: read_cursors(objects, key)[0].values(), keys)
    return {
        key: any(not each.used_at or each.used_at >= since for each in versions)
        for key, versions in zip(keys, found, strict=True)
        if not all(each.has_all_before(last.key, last.header.first_event) for each in versions)
    }


def _expired_days(objects: Objects, kept_from: date | None) -> list[str]:
    daily = [table for table in TABLES.values() if table.daily and kept_from]
    return [e.key for table in daily for e in objects.entries(table.prefix, before=table.key(kept_from))]


def days_to_come(objects: Objects, last_day: date) -> list[str]:
    """The table objects that a clock which was ahead has left."""
    daily = [table for table in TABLES.values() if table.daily]
    found = run_each(lambda table: objects.entries(table.prefix, after=table.key(last_day)), daily)
    return [entry.key for entries in found for entry in entries]


def _abandoned_files(objects: Objects) -> list[str]:
    """Half-written files of a process that died. Their times are the system's, whatever clock syncs use."""
    entries = objects.entries(TEMPORARY_PREFIX) if isinstance(objects, FolderObjects) else []
    return [entry.key for entry in entries if entry.modified < datetime.now(UTC) - DAY]
