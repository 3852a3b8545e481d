"""Commits as a table format does: new objects first, then one conditional swap of the head.

Guarantee 4: the swap succeeds only over the commit that was read before fetching, so a slow old sync never
overwrites a newer one. A writer that loses discards its fetch and never rebases. Its objects stay behind,
unreachable, for compaction to delete: it may have won without learning so.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime

from gpufleet.errors import StoreError
from gpufleet.model.change_set import FORMAT
from gpufleet.model.head import FIRST_BUS, Cursor, Head
from gpufleet.model.snapshot import SnapshotHeader, to_lines
from gpufleet.reconcile import Commit
from gpufleet.store.formats import overflow_of, pack, pack_overflow
from gpufleet.store.layout import OVERFLOW, CommitName, started_key
from gpufleet.store.ledger import HeadAt, Ledger
from gpufleet.support.threads import run_each

_SWAP_ATTEMPTS = 4
_MAX_INLINE_BYTES = 20_000
_MAX_INLINE_INCIDENTS = 100


def write_commit(ledger: Ledger, start: HeadAt, commit: Commit, *, bus: str | None) -> HeadAt:
    """The head in force afterwards. It is this commit's only if it has this commit's `run_id`."""
    head, overflow = with_overflow_key(commit.head, start.head)
    # Guard: a failed write stops the commit.
    run_each(lambda item: ledger.objects.put(*item), _new_objects(commit) + overflow)
    current, failure = start, None
    for _ in range(_SWAP_ATTEMPTS):
        # A rewind may have changed the commit's cursors, so they stand unless a publisher has moved one.
        cursors = commit.head.cursors if current.version == start.version else current.head.cursors
        head = replace(head, cursors=_with_first_cursor(cursors, start.head, bus, head.time))
        try:
            if version := ledger.swap_head(head, current.version):
                if head.chain.sequence and not start.head.chain.sequence:
                    with suppress(StoreError):  # The commit stands, and its next change set proves as much.
                        ledger.objects.put(started_key(head.where), b"")
                return HeadAt(head, version)
        except StoreError as error:
            failure = error
        current = ledger.head(head.where)
        # Guard: a loser does not swap again.
        if current.head.run_id != start.head.run_id:
            # Guard: only a winner publishes its events.
            return current  # This write landed unacknowledged, or another sync won.
        # No one has committed: a publisher moved the cursor, or the write did not get through.
    raise failure or StoreError(f"the head of {start.head.scope} refused {_SWAP_ATTEMPTS} writes in a row")


def _with_first_cursor(
    cursors: Mapping[str, Cursor], last: Head, bus: str | None, now: datetime | None
) -> Mapping[str, Cursor]:
    """Until a bus has been reached, its cursor goes by its name, so that no other bus can take it over."""
    if bus is None or cursors.keys() - {FIRST_BUS}:
        return cursors
    # What happened before there was a bus is not waiting for one.
    return {bus: replace(cursors.get(FIRST_BUS) or Cursor(last.chain.last_event), used_at=now)}


def with_overflow_key(head: Head, last: Head) -> tuple[Head, list[tuple[str, bytes]]]:
    """A head is rewritten by every sync, so much per-node state goes in an object of its own."""
    state = overflow_of(head)
    if state == overflow_of(last) and last.overflow:
        return replace(head, overflow=last.overflow), []
    # Counting first spares a storm's state from being serialized only to be measured.
    is_small = (
        len(state.incidents) <= _MAX_INLINE_INCIDENTS and len(state.model_dump_json()) <= _MAX_INLINE_BYTES
    )
    if head.time is None or is_small:
        return replace(head, overflow=None), []
    key = CommitName(head.where, last.chain.sequence + 1, head.time, head.run_id).key(OVERFLOW)
    return replace(head, overflow=key), [(key, pack_overflow(state))]


def _new_objects(commit: Commit) -> list[tuple[str, bytes]]:
    head, change_set, objects = commit.head, commit.change_set, []
    if change_set and head.chain.change_set:
        objects.append((head.chain.change_set, pack(change_set, (event.line for event in commit.events))))
    if change_set and head.chain.snapshot and commit.snapshot_is_new:
        lines = to_lines(commit.snapshot)
        header = SnapshotHeader(
            format=FORMAT,
            scope=head.scope,
            sequence=head.chain.sequence,
            time=change_set.time,
            last_event=head.chain.last_event,
            records=len(lines),
            reservations=tuple(head.known_reservations.values()),
        )
        objects.append((head.chain.snapshot, pack(header, lines)))
    return objects
