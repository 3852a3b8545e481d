"""Makes a scope's observation: what its cloud says, and what the other scopes add to that."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from gpufleet.adapter.caller import Caller
from gpufleet.adapter.interface import Reader
from gpufleet.clouds import cloud_named
from gpufleet.config import Config
from gpufleet.model.head import BlindSpot, Head
from gpufleet.model.observation import Observation, Run
from gpufleet.model.scope import Scope
from gpufleet.model.snapshot import Snapshot
from gpufleet.store.ledger import Ledger
from gpufleet.store.loans import read_loans
from gpufleet.support.deadlines import remaining
from gpufleet.support.threads import result_within
from gpufleet.sync.collect import Collector, blind_spot
from gpufleet.sync.describe import Describer
from gpufleet.sync.discover import Target
from gpufleet.sync.neighbours import (
    OtherScopes,
    account_lockout,
    moved_clusters,
    unread_foreign_clusters,
    with_moved_machines,
)

# The rest of the deadline is for committing and publishing.
_FETCH_SHARE = 0.85


def observe(
    ledger: Ledger,
    settings: Config,
    reader_of: Callable[[Target, Caller], Callable[[], Reader]],
    target: Target,
    run: Run,
    head: Head,
    known: Snapshot | None,
) -> tuple[Snapshot, Observation]:
    """The last snapshot, which is loaded unless it is `known`, and what the cloud says now."""
    cloud = cloud_named(target.scope.cloud)
    caller = Caller(remaining() * _FETCH_SHARE, cloud.concurrency, head.scope, run.time)
    open_reader = reader_of(target, caller)
    others = OtherScopes(ledger, run, head)
    collector = Collector(
        open_reader, target.sources, caller, settings, head.reads, head.reservations, others.may_hold
    )
    loans = caller.start(partial(read_loans, ledger.objects, target.scope))
    previous, found = collector.collect(lambda: known or ledger.snapshot(head))
    found = replace(found, loans=result_within(loans, remaining()))
    if found.error:
        found = replace(found, lockout=account_lockout(ledger, run, head, found.error))
    else:
        absent = previous.keys() - found.read.keys() - found.unread.keys() - found.excluded - found.dead
        found = replace(found, moved=moved_clusters(ledger, head, absent))
        found = with_moved_machines(ledger, head, previous, found)
    if cloud.node_operation and found.read:
        describer = Describer(open_reader, cloud.node_operation, caller, settings)
        found = describer.filled_in(found, previous, head.reads, run.time)
    unseen = {each.name for each in cloud.operations if each.blind_spot}
    warnings = [text for name, text in caller.warnings.copy().items() if name not in unseen]
    return previous, replace(
        found,
        warnings=(*sorted(warnings), *others.warnings),
        blind_spots=blind_spots(ledger, settings, run.scope, found, caller),
    )


def blind_spots(
    ledger: Ledger, settings: Config, scope: Scope, found: Observation, caller: Caller
) -> tuple[BlindSpot, ...]:
    """All that one read of a scope has shown."""
    of_calls = (
        blind_spot(each.blind_spot, caller.failures[each.name])
        for each in cloud_named(scope.cloud).operations
        if each.blind_spot and each.name in caller.warnings
    )
    of_others = unread_foreign_clusters(ledger, scope, caller.now, settings.sources, found.foreign_clusters)
    return (*found.blind_spots, *of_calls, *of_others)
