"""`group.short`: a group has lacked too many of the nodes that it wants, for too long."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime

from gpufleet.model.head import Health, OpenAlert
from gpufleet.model.snapshot import ENDS_EARLY_BY, Packed, PackedCluster, groups_by_id
from gpufleet.reconcile.alerts.steps import Step, raised, resolved
from gpufleet.reconcile.events import Context
from gpufleet.reconcile.holds import Accepted
from gpufleet.support.values import counted
from gpufleet_schemas import Group, Node

_INTERRUPTIBLE = ("spot", "flex_start")


def maintenance_times(context: Context, before: Mapping[str, datetime]) -> dict[str, datetime]:
    nodes = context.nodes.values()
    return {node.id: before.get(node.id, context.run.time) for node in nodes if node.state == "maintenance"}


def short_seconds(context: Context, health: Health, accepted: Accepted) -> dict[str, float]:
    before, seconds = health.short_seconds, dict[str, float]()
    for cluster_id, held in context.current.items():
        if (observed := accepted.observed.get(cluster_id)) is None:
            seconds |= {group.id: before[group.id] for group in held.groups.values() if group.id in before}
            continue
        for id in _missing_nodes(context, held, health, accepted):
            seconds[id] = before[id] + observed.total_seconds() if id in before else 0
    return seconds


def on_shortfalls(
    context: Context, open: Sequence[OpenAlert], health: Health, accepted: Accepted
) -> Iterator[Step]:
    run, groups = context.run, groups_by_id(context.previous) | groups_by_id(context.current)
    told = {alert.subject for alert in open}
    for id, so_far in health.short_seconds.items():
        is_due = id not in told and so_far >= run.shortfall_after.total_seconds()
        if is_due and (cluster_id := groups[id].cluster_id) in accepted.observed:
            missing = _missing_nodes(context, context.current[cluster_id], health, accepted)[id]
            yield _raise(context, health, groups[id].record(), missing, so_far)
    for alert in open:
        if alert.subject in health.short_seconds:
            yield Step(alert)
        else:
            group = groups[alert.subject].record()
            summary = (
                f"Group {group.name} of {context.cluster_in_words(group.cluster_name)} is no longer short"
            )
            yield resolved(context, alert, summary, group)


def _missing_nodes(
    context: Context, held: PackedCluster, health: Health, accepted: Accepted
) -> dict[str, int]:
    """By the id of each group that is short."""
    run = context.run
    autoscaled = {name for name, group in held.groups.items() if group.dynamic}

    def is_up(node: Packed[Node]) -> bool:
        if node.state == "maintenance":
            return not _is_stuck(context, health, node)
        # An autoscaler may always have some node starting.
        return node.state == "ready" or (node.state == "provisioning" and node.group in autoscaled)

    present = [node for node in held.nodes.values() if node.id not in accepted.missing]
    up = Counter(node.group for node in present if is_up(node))
    stuck = Counter(node.group for node in present if _is_stuck(context, health, node))
    missing = {}
    for name, group in held.groups.items():
        if held.is_routine(name) and group.purchase_option in _INTERRUPTIBLE:
            continue
        wanted = held.wanted(name, run.time + ENDS_EARLY_BY)
        if wanted and (wanted - up[name]) / wanted > run.shortfall_tolerance:
            missing[group.id] = wanted - up[name]
        # With no size to fall short of, a group is short only if much of it is stuck.
        elif wanted is None and stuck[name] >= max(2, run.critical_share * (up[name] + stuck[name])):
            missing[group.id] = stuck[name]
    return missing


def _is_stuck(context: Context, health: Health, node: Packed[Node]) -> bool:
    since = health.maintenance_since.get(node.id)
    return since is not None and context.waited(since) >= context.run.maintenance_after


def _raise(context: Context, health: Health, group: Group, missing: int, seconds: float) -> Step:
    members = [node for node in context.current[group.cluster_id].nodes.values() if node.group == group.name]
    stuck = sum(_is_stuck(context, health, node) for node in members)
    size = counted(group.desired_nodes or len(members), "node")
    summary = (
        f"Group {group.name} of {context.cluster_in_words(group.cluster_name)} is short of {missing} of its "
        f"{size}, after {counted(round(seconds / 60), 'minute')}"
        + (f"; {counted(stuck, 'node')} stuck in maintenance" if stuck else "")
    )
    gpus = None if group.gpus_per_node is None else missing * group.gpus_per_node
    return raised(
        context, "group.short", summary, group, "critical", gpus_affected=gpus, gpu_model=group.gpu_model
    )
