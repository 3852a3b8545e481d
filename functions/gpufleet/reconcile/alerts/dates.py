"""`capacity.expiring` and `maintenance.scheduled`: warnings of what is to come."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from gpufleet.model.head import OpenAlert
from gpufleet.model.snapshot import Packed, PackedCluster, groups_by_id
from gpufleet.reconcile.alerts.steps import Step, in_words, raised, resolved
from gpufleet.reconcile.events import Context
from gpufleet.reconcile.groups import is_staying
from gpufleet.support.values import counted, distinct
from gpufleet_schemas import Node


def on_capacity_ends(context: Context, open: Sequence[OpenAlert]) -> Iterator[Step]:
    """A date that moves resolves the alert, and the new one is warned of in its turn."""
    run, current, told = context.run, groups_by_id(context.current), set()
    for alert in open:
        ends_at = current[alert.subject].capacity_ends_at if alert.subject in current else None
        is_over = ends_at and alert.raised_at + context.waited(alert.raised_at) >= ends_at
        if ends_at and ends_at == alert.due_at and not is_over:
            told.add(alert.subject)
            yield Step(alert)
            continue
        group = (groups_by_id(context.previous) | current)[alert.subject].record()
        outcome = f"now ends on {in_words(ends_at)}" if ends_at else "is no longer in use"
        outcome = "has ended" if is_over else outcome
        summary = f"The capacity of group {group.name} of {group.cluster_name} {outcome}"
        yield resolved(context, alert, summary, group, due_at=ends_at)
    for id, packed in current.items():
        ends_at, held = packed.capacity_ends_at, context.current[packed.cluster_id]
        is_near = ends_at and ends_at - run.time <= run.warn_before
        if ends_at and is_near and id not in told and not held.is_ending(packed.name or "", run.time):
            group = packed.record()
            summary = (
                f"The capacity of group {group.name} of {group.cluster_name} ends on {in_words(ends_at)}"
            )
            yield raised(context, "capacity.expiring", summary, group, "warning", due_at=ends_at)


def on_maintenance(context: Context, open: Sequence[OpenAlert]) -> Iterator[Step]:
    """One alert for a cluster. It gives way to another once the next day is one that it did not name."""
    told = set()
    for alert in open:
        dates = [time for time, _ in _scheduled(context.current.get(alert.subject))]
        coming = next((time for time in dates if time > context.run.time), None)
        if dates and (coming is None or str(coming.date()) in alert.covers):
            told.add(alert.subject)
            yield Step(alert)
        else:
            name = context.known[alert.subject].cluster.name or alert.subject
            outcome = "has new dates" if dates else "is over or called off"
            summary = f"The maintenance of cluster {name} {outcome}"
            yield resolved(context, alert, summary, context.cluster(alert.subject))
    for id, held in context.current.items():
        if id not in told and (due := [each for each in _scheduled(held) if each[0] > context.run.time]):
            yield _raise_maintenance(context, held, due)


def _scheduled(held: PackedCluster | None) -> list[tuple[datetime, Packed[Node]]]:
    nodes = held.nodes.values() if held else ()
    due = ((node.maintenance_at, node) for node in nodes if node.maintenance_at and is_staying(node))
    return sorted(due, key=lambda each: each[0])


def _raise_maintenance(
    context: Context, held: PackedCluster, due: Sequence[tuple[datetime, Packed[Node]]]
) -> Step:
    first, last, gpus = due[0][0], due[-1][0], sum(node.gpu_count or 0 for _, node in due)
    when = f"on {in_words(first)}" if first == last else f"from {in_words(first)} to {in_words(last)}"
    summary = (
        f"Cluster {held.cluster.name or held.cluster.id} has maintenance of "
        f"{counted(len(due), 'node')} ({counted(gpus, 'GPU')}) {when}"
    )
    owners = distinct([held.cluster.owner, *(node.owner for _, node in due)])
    days = distinct(str(time.date()) for time, _ in due)
    data = {"due_at": first, "gpus_affected": gpus, "owners": owners}
    return raised(
        context, "maintenance.scheduled", summary, context.cluster(held.cluster.id), "warning", days, **data
    )
