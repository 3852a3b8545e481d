"""Commits as a table format does: new objects first, then one conditional swap of the head.

Guarantee 4: the swap succeeds only over the commit that was read before fetching, so a slow old sync never
overwrites a newer one. A writer that loses discards its fetch and never rebases. Its objects stay behind,
unreachable, for compaction to delete: it may have won without learning so.
"""

from dataclasses import replace

from gpufleet.errors import StoreError
from gpufleet.model.change_set import FORMAT
from gpufleet.model.scope import Scope
from gpufleet.model.snapshot import SnapshotHeader, to_lines
from gpufleet.reconcile import Commit
from gpufleet.store.formats import pack
from gpufleet.store.layout import CHANGES, sequence_prefix
from gpufleet.store.ledger import HeadAt, Ledger
from gpufleet.support.threads import run_each

_SWAP_ATTEMPTS = 4


def starting_head(ledger: Ledger, scope: Scope) -> HeadAt:
    """The head to build on. A lost head is never taken for a first run."""
    start = ledger.head(scope)
    # A second change set can only follow a commit; a first may be a crashed first run's.
    if start.version is None and ledger.objects.entries(
        f"{CHANGES}{scope}/", sequence_prefix(CHANGES, scope, 2)
    ):
        start = ledger.head(scope)
        if start.version is None:
            raise StoreError(
                f"{scope} has history in {ledger.objects.address(CHANGES)} but no head. "
                "Restore the head from a backup, or move that history away to start afresh."
            )
    return start


def write_commit(ledger: Ledger, start: HeadAt, commit: Commit, *, has_bus: bool) -> HeadAt:
    """The head in force afterwards. It is this commit's only if it has this commit's `run_id`."""
    # Guard: a failed write stops the commit.
    run_each(lambda item: ledger.objects.put(*item), _new_objects(commit))
    current, failure = start, None
    for _ in range(_SWAP_ATTEMPTS):
        cursor = current.head.published_through
        if cursor is None and has_bus:
            cursor = start.head.chain.last_event  # what happened before there was a bus is no backlog
        head = replace(commit.head, published_through=cursor)
        try:
            if version := ledger.swap_head(head, current.version):
                return HeadAt(head, version)
        except StoreError as error:
            failure = error
        current = ledger.head(head.where)
        # Guard: a loser does not swap again.
        if current.head.run_id != start.head.run_id:
            # Guard: only a winner publishes its events.
            return current  # this write landed unacknowledged, or another sync won
        # No one has committed: a publisher moved the cursor, or the write did not get through.
    raise failure or StoreError(f"the head of {start.head.scope} refused {_SWAP_ATTEMPTS} writes in a row")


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
        )
        objects.append((head.chain.snapshot, pack(header, lines)))
    return objects
