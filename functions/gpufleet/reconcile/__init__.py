"""From the last commit and what was just read to the next commit.

All of this package is pure: it has no clock, I/O or threads, changes no argument, and knows no cloud's name.
"""

from collections.abc import Collection, Sequence, Set
from dataclasses import dataclass, replace
from itertools import chain
from typing import TYPE_CHECKING

from gpufleet.model.change_set import FORMAT, ChangeSetHeader, PackedEvent
from gpufleet.model.evidence import Evidence
from gpufleet.model.head import Chain, Head, Reads, ReadStatus
from gpufleet.model.observation import Observation, Run, Unread
from gpufleet.model.snapshot import Contents, Snapshot, groups_by_id, nodes_by_id, without_nodes
from gpufleet.reconcile.alerts import review_alerts
from gpufleet.reconcile.clock import next_clock
from gpufleet.reconcile.diff import Difference, Differences, compare, with_causes
from gpufleet.reconcile.events import Context, baseline_draft, numbered, record_drafts
from gpufleet.reconcile.holds import Accepted, accept, failing
from gpufleet.reconcile.incidents import track_incidents
from gpufleet.reconcile.reservations import AcceptedReservations, accept_reservations, reservation_drafts
from gpufleet.reconcile.verdicts import (
    Verdicts,
    news_in,
    reviewed,
    taken_in,
    with_faults,
    with_loans,
    with_repairs,
)

if TYPE_CHECKING:
    from gpufleet.support.failures import CloudError


@dataclass(frozen=True)
class Commit:
    head: Head
    snapshot: Snapshot
    snapshot_is_new: bool
    change_set: ChangeSetHeader | None
    events: list[PackedEvent]


def reconcile(run: Run, head: Head, previous: Snapshot, found: Observation) -> Commit:
    found = replace(found, read=with_loans(found.read, found.loans))
    interval = run.interval if head.reads.ever_held_clusters or found.holds_any else run.idle_interval
    accepted = accept(run, head.reads, previous, found, interval)
    was_listed = not (found.error or found.is_retirement)
    clock, clock_warnings = next_clock(run, head, was_listed)
    verdicts = taken_in(head.health, news_in(found.evidence, head.health.verdicts, run.clock_time))
    verdicts = reviewed(run, verdicts, accepted.snapshot, accepted.observed.keys(), clock.leap)
    reserved = accept_reservations(run, replace(head, clock=clock), found, interval)
    reads = _next_reads(run, head.reads, previous, found, accepted, clock_warnings)
    reads = replace(reads, reservation_reads=reserved.reads)
    # A baseline waits until something can be read: an empty one would turn the fleet into `added` events.
    is_partial = found.unread or found.failed_listings
    is_baseline = (
        head.chain.snapshot is None and was_listed and bool(found.read or reserved.held or not is_partial)
    )
    head = replace(head, clock=clock)
    return _commit(run, head, previous, found, accepted, reserved, reads, verdicts, is_baseline)


def reconcile_faults(run: Run, head: Head, previous: Snapshot, faults: Sequence[Evidence]) -> Commit:
    """Announces reported faults before the cloud is read, since their repair may be over by then."""
    return _unread_commit(run, head, previous, Observation(), taken_in(head.health, faults))


def reconcile_abandonment(
    run: Run, head: Head, previous: Snapshot, released: Set[str], why: "CloudError"
) -> Commit:
    """Ends the alerts of a scope that nothing will sync. Its records stay, and go stale.

    Only the `released` clusters are removed, so that Kubernetes can go on watching their machines.
    """
    if released & previous.keys():
        unread = {id: Unread(held.cluster.name, why) for id, held in previous.items() if id not in released}
        return reconcile(
            run, head, previous, Observation(unread=unread, excluded=released, is_abandonment=True)
        )
    head = replace(head, reads=replace(head.reads, left_to=()))
    return _unread_commit(run, head, previous, Observation(is_abandonment=True), head.health.verdicts)


def reconcile_handover(
    run: Run, head: Head, previous: Snapshot, nodes: Collection[str], clusters: Set[str]
) -> Commit:
    """Removes the nodes whose machines these clusters of other scopes have begun to hold."""
    found = Observation(handed_over={*nodes, *groups_by_id(previous)}, handed_on=clusters)
    return _unread_commit(run, head, previous, found, head.health.verdicts, without_nodes(previous, nodes))


def _unread_commit(
    run: Run,
    head: Head,
    previous: Snapshot,
    found: Observation,
    verdicts: Verdicts,
    rest: Snapshot | None = None,
) -> Commit:
    reads = head.reads
    unchanged = Accepted(rest or previous, reads.listing, reads.clusters, {}, reads.missing)
    head = replace(head, clock=next_clock(run, head, was_listed=False)[0])
    reserved = AcceptedReservations.unchanged(head)
    return _commit(run, head, previous, found, unchanged, reserved, reads, verdicts, is_baseline=False)


def _commit(
    run: Run,
    head: Head,
    previous: Snapshot,
    found: Observation,
    accepted: Accepted,
    reserved: AcceptedReservations,
    reads: Reads,
    verdicts: Verdicts,
    is_baseline: bool,
) -> Commit:
    last, current, differences = head.chain, with_faults(accepted.snapshot, verdicts), Differences()
    if last.snapshot:
        current, differences = compare(previous, current)
        differences = with_causes(differences, head.reads, found, run.supplies)
    snapshot_is_new = is_baseline or bool(differences or reserved.differences)
    snapshot_key = run.snapshot_key if snapshot_is_new else last.snapshot

    first_seen = nodes_by_id(current).values() if is_baseline else ()
    nodes = [*differences.nodes, *(Difference(None, node) for node in first_seen if node.state == "failed")]
    progress = track_incidents(
        run, head.health, previous, current, accepted.observed.keys(), nodes, head.clock.leap
    )
    if run.traits.takes_evidence:
        verdicts = with_repairs(verdicts, progress.changed.values(), run.time)
    next_head = replace(head, run_id=run.id, time=run.time, reads=reads, reservations=reserved.held)
    before, after = (
        Contents(previous, head.known_reservations),
        Contents(current, next_head.known_reservations),
    )
    context = Context(run, before, after, found.moved, head.clock.leap)
    health, alerts = review_alerts(context, head.health, reads, found, accepted, progress)
    drafts = chain(
        [baseline_draft(context)] if is_baseline else (),
        record_drafts(context, differences, progress.stories, accepted.vanished),
        () if is_baseline else reservation_drafts(context, reserved),
        alerts,
    )
    events = numbered(run, drafts, last.last_event + 1)

    change_set, committed, gaps = None, last, (*accepted.gaps, *reserved.gaps)
    if events or gaps or progress.changed:
        change_set = ChangeSetHeader(
            format=FORMAT,
            scope=head.scope,
            sequence=last.sequence + 1,
            time=run.time,
            parent=last.change_set,
            snapshot=snapshot_key,
            baseline=is_baseline,
            first_event=last.last_event + 1,
            events=len(events),
            gaps=gaps,
            handed_on=tuple(sorted({*found.moved, *found.handed_on})),
            incidents=tuple(progress.changed.values()),
        )
        committed = Chain(
            sequence=change_set.sequence,
            change_set=run.change_set_key,
            snapshot=snapshot_key,
            baseline=snapshot_key if is_baseline else last.baseline,
            last_event=last.last_event + len(events),
        )
    health = replace(health, not_ready=progress.not_ready, incidents=progress.open, verdicts=verdicts)
    return Commit(
        replace(next_head, chain=committed, health=health), current, snapshot_is_new, change_set, events
    )


def _next_reads(
    run: Run, last: Reads, previous: Snapshot, found: Observation, accepted: Accepted, warnings: list[str]
) -> Reads:
    warned = (*warnings, *accepted.warnings, *found.warnings)
    if found.error:
        return replace(last, listing=accepted.listing, missing=accepted.missing, warnings=warned)
    unobserved = (held for id, held in previous.items() if id not in accepted.observed)
    still_declared = {group.id for held in unobserved for group in held.groups.values()} & set(last.declared)
    # A failed listing may hide a cluster that is left out, which is then not known to have gone.
    still_excluded = last.excluded if found.failed_listings else found.unread.keys() & last.excluded
    return Reads(
        complete_at=last.complete_at
        if found.unread or found.failed_listings or found.is_retirement
        else run.time,
        listing=accepted.listing,
        clusters=accepted.clusters,
        listed_kinds=tuple(sorted({*last.listed_kinds, *found.listed_kinds} - found.unwanted_kinds)),
        failed_listings={
            what: failing(last.failed_listings.get(what, ReadStatus()), error, run.time)
            for what, error in found.failed_listings.items()
        },
        blind_spots=found.blind_spots,
        excluded=tuple(sorted({*found.excluded, *still_excluded})),
        declared=tuple(sorted({*found.declared, *still_declared})),
        left_to=last.left_to if found.unread else found.left_to,
        missing=accepted.missing,
        ever_held_clusters=last.ever_held_clusters or found.holds_any,
        described_through=found.described_through or last.described_through,
        undescribed=last.undescribed if found.undescribed is None else found.undescribed,
        warnings=warned,
    )
