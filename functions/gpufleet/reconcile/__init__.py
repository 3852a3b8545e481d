"""From the last commit and what was just read to the next commit.

All of this package is pure: it has no clock, I/O or threads, changes no argument, and knows no cloud's name.
"""

from dataclasses import dataclass, replace
from itertools import chain

from gpufleet.model.change_set import FORMAT, ChangeSetHeader, PackedEvent
from gpufleet.model.head import Chain, Head, Health, Reads
from gpufleet.model.observation import Observation, Run
from gpufleet.model.snapshot import Snapshot
from gpufleet.reconcile.alerts import review_alerts
from gpufleet.reconcile.clock import next_clock
from gpufleet.reconcile.diff import Differences, compare, with_causes
from gpufleet.reconcile.events import Context, baseline_draft, numbered, record_drafts
from gpufleet.reconcile.holds import Accepted, accept
from gpufleet.reconcile.incidents import track_incidents


@dataclass(frozen=True)
class Commit:
    head: Head
    snapshot: Snapshot
    snapshot_is_new: bool
    change_set: ChangeSetHeader | None
    events: list[PackedEvent]


def reconcile(run: Run, head: Head, previous: Snapshot, found: Observation) -> Commit:
    last = head.chain
    ever_held = head.reads.ever_held_clusters or bool(found.read or found.unread)
    interval = run.interval if ever_held else run.idle_interval
    accepted = accept(run, head.reads, previous, found, interval)
    was_listed = not (found.error or found.is_retirement)
    clock, clock_warnings = next_clock(run, head, was_listed)

    # A baseline waits until something can be read: an empty one would turn the fleet into `added` events.
    is_baseline = last.snapshot is None and was_listed and bool(found.read or not found.unread)
    current, differences = accepted.snapshot, Differences()
    if last.snapshot:
        current, differences = compare(previous, current)
        differences = with_causes(differences, head.reads, found, run.supplies)
    snapshot_is_new = is_baseline or bool(differences)
    snapshot_key = run.snapshot_key if snapshot_is_new else last.snapshot

    context = Context(run, previous, current, found.moved)
    progress = track_incidents(
        run, head.health, current, accepted.observed.keys(), differences.nodes, clock.leap
    )
    alerts = review_alerts(context, head.health, accepted, progress)
    drafts = chain(
        [baseline_draft(context)] if is_baseline else (),
        record_drafts(context, differences, progress.stories),
        alerts.drafts,
    )
    events = numbered(run, drafts, last.last_event + 1)

    change_set, committed = None, last
    if events or accepted.gaps or progress.changed:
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
            gaps=tuple(accepted.gaps),
            incidents=tuple(progress.changed.values()),
        )
        committed = Chain(
            sequence=change_set.sequence,
            change_set=run.change_set_key,
            snapshot=snapshot_key,
            baseline=snapshot_key if is_baseline else last.baseline,
            last_event=last.last_event + len(events),
        )
    next_head = replace(
        head,
        run_id=run.id,
        time=run.time,
        chain=committed,
        reads=_next_reads(run, head.reads, previous, found, accepted, clock_warnings),
        clock=clock,
        health=Health(progress.not_ready, progress.open, alerts.short_seconds, alerts.open),
    )
    return Commit(next_head, current, snapshot_is_new, change_set, events)


def _next_reads(
    run: Run, last: Reads, previous: Snapshot, found: Observation, accepted: Accepted, warnings: list[str]
) -> Reads:
    still_excluded = last.excluded if found.error else found.unread.keys() & last.excluded
    unobserved = (
        g.id for id, held in previous.items() if id not in accepted.observed for g in held.groups.values()
    )
    return Reads(
        complete_at=last.complete_at if found.error or found.unread or found.is_retirement else run.time,
        listing=accepted.listing,
        clusters=accepted.clusters,
        excluded=tuple(sorted({*found.excluded, *still_excluded})),
        declared=tuple(sorted(found.declared | (set(last.declared) & set(unobserved)))),
        missing=accepted.missing,
        ever_held_clusters=last.ever_held_clusters or bool(found.read or found.unread),
        described_through=found.described_through or last.described_through,
        undescribed=last.undescribed if found.undescribed is None else found.undescribed,
        warnings=(*warnings, *accepted.warnings, *found.warnings),
    )
