"""Alerts for people. Each is raised once and resolved once, under one `alert_id`."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gpufleet.model.head import FRESH_INTERVALS, Health, OpenAlert, Reads
from gpufleet.model.observation import Run
from gpufleet.model.snapshot import ENDS_EARLY_BY, PackedCluster, groups_by_id
from gpufleet.reconcile.events import Context, Draft
from gpufleet.reconcile.holds import Accepted
from gpufleet.reconcile.incidents import Progress
from gpufleet.support.values import counted, distinct, only
from gpufleet_schemas import Cluster, Group, Incident
from gpufleet_schemas.events import RESOLUTIONS


class Review(NamedTuple):
    open: tuple[OpenAlert, ...]
    drafts: Sequence[Draft]
    short_seconds: Mapping[str, float]
    """For each group that is short, for how much observed time it has been."""


class _Step(NamedTuple):
    """An alert that is open afterwards, an event that tells of one, or both."""

    open: OpenAlert | None
    draft: Draft | None = None


def review_alerts(
    context: Context, last: Health, reads: Reads, accepted: Accepted, progress: Progress
) -> Review:
    def named(name: str) -> list[OpenAlert]:
        return [alert for alert in last.alerts if alert.name == name]

    short_seconds = _short_seconds(context, last.short_seconds, accepted)
    steps = [
        *_on_incidents(context, named("cluster.incident"), progress),
        *_on_shortfalls(context, named("group.short"), accepted, short_seconds),
        *_on_failed_reads(context, named("sync.stale"), reads),
    ]
    still_open = tuple(step.open for step in steps if step.open)
    return Review(still_open, [step.draft for step in steps if step.draft], short_seconds)


def _on_incidents(context: Context, open: Sequence[OpenAlert], progress: Progress) -> Iterator[_Step]:
    """One alert for the incidents that opened in a cluster, resolved when the last of them has ended."""
    by_cluster: dict[str, list[Incident]] = defaultdict(list)
    for incident in progress.opened:
        by_cluster[incident.cluster_id].append(incident)
    raised = [_raise_incidents(context, incidents) for incidents in by_cluster.values()]
    yield from (_Step(None, step.draft) for step in raised)
    for alert in (*open, *(step.open for step in raised if step.open)):
        latest = tuple(progress.changed.get(each.incident_id, each) for each in alert.incidents)
        if all(incident.closed_at for incident in latest):
            summary = f"Cluster {latest[0].cluster_name}: {_outcome(latest)}"
            yield _resolve(context, alert, summary, context.cluster(alert.subject), **_about(context, latest))
        else:
            yield _Step(replace(alert, incidents=latest))


def _raise_incidents(context: Context, incidents: Sequence[Incident]) -> _Step:
    data, cluster = _about(context, incidents), context.cluster(incidents[0].cluster_id)
    lost = f"{counted(len(incidents), 'node')} ({counted(data['gpus_affected'], 'GPU')})"
    because = f": {data['reason']}" if data["reason"] else ""
    what = f"has {lost} down" if all(each.kind == "found" for each in incidents) else f"lost {lost}"
    summary = f"Cluster {incidents[0].cluster_name} {what}{because}"
    owners = distinct([cluster.owner if cluster else None, *(each.owner for each in incidents)])
    return _raise(context, "cluster.incident", summary, cluster, "warning", owners=owners, **data)


def _about(context: Context, incidents: Sequence[Incident]) -> dict[str, Any]:
    def shared(field: str) -> Any:
        return only(getattr(incident, field) for incident in incidents)

    fields = ("incident_id", "node_id", "instance_id", "hostname", "private_ip", "gpu_model")
    data = {field: shared(field) for field in fields}
    if group := shared("group"):
        data |= context.group_counts(incidents[0].cluster_id, group)
    reasons = Counter(incident.reason for incident in incidents if incident.reason)
    return data | {
        "incidents": tuple(incidents),
        "incident_ids": tuple(incident.incident_id for incident in incidents),
        "gpus_affected": sum(incident.gpu_count or 0 for incident in incidents),
        "reason": reasons.most_common(1)[0][0] if reasons else None,
    }


def _outcome(incidents: Sequence[Incident]) -> str:
    parts = []
    if repairs := [each.repair_minutes for each in incidents if each.repair_minutes is not None]:
        parts.append(f"{counted(len(repairs), 'node')} back within {counted(round(max(repairs)), 'minute')}")
    if found := sum(each.kind == "found" for each in incidents):
        parts.append(f"{counted(found, 'node')} found failed, now back or gone")
    if unwanted := len(incidents) - len(repairs) - found:
        parts.append(f"{counted(unwanted, 'lost node')} no longer wanted")
    return ", ".join(parts)


def _short_seconds(context: Context, before: Mapping[str, float], accepted: Accepted) -> dict[str, float]:
    seconds: dict[str, float] = {}
    for cluster_id, held in context.current.items():
        if (observed := accepted.observed.get(cluster_id)) is None:
            seconds |= {group.id: before[group.id] for group in held.groups.values() if group.id in before}
            continue
        for id in _missing_nodes(held, accepted, context.run):
            seconds[id] = before[id] + observed.total_seconds() if id in before else 0
    return seconds


def _on_shortfalls(
    context: Context, open: Sequence[OpenAlert], accepted: Accepted, seconds: Mapping[str, float]
) -> Iterator[_Step]:
    run, groups = context.run, groups_by_id(context.previous) | groups_by_id(context.current)
    raised = {alert.subject for alert in open}
    for id, so_far in seconds.items():
        is_due = id not in raised and so_far >= run.shortfall_after.total_seconds()
        if is_due and (cluster_id := groups[id].cluster_id) in accepted.observed:
            missing = _missing_nodes(context.current[cluster_id], accepted, run)[id]
            yield _raise_short(context, groups[id].record(), missing, so_far)
    for alert in open:
        if alert.subject in seconds:
            yield _Step(alert)
        else:
            group = groups[alert.subject].record()
            yield _resolve(
                context, alert, f"Group {group.name} of {group.cluster_name} is no longer short", group
            )


def _missing_nodes(held: PackedCluster, accepted: Accepted, run: Run) -> dict[str, int]:
    """By the id of each group that is short."""
    present = (node for node in held.nodes.values() if node.id not in accepted.missing)
    up = Counter(node.group for node in present if node.state in ("ready", "maintenance"))
    return {
        group.id: wanted - up[name]
        for name, group in held.groups.items()
        if (wanted := held.wanted(name, run.time + ENDS_EARLY_BY))
        and (wanted - up[name]) / wanted > run.shortfall_tolerance
    }


def _raise_short(context: Context, group: Group, missing: int, seconds: float) -> _Step:
    summary = (
        f"Group {group.name} of {group.cluster_name} is short of {missing} of its "
        f"{counted(group.desired_nodes or 0, 'node')}, after {counted(round(seconds / 60), 'minute')}"
    )
    gpus = None if group.gpus_per_node is None else missing * group.gpus_per_node
    data = {"gpus_affected": gpus, "gpu_model": group.gpu_model}
    return _raise(context, "group.short", summary, group, "critical", **data)


def _on_failed_reads(context: Context, open: Sequence[OpenAlert], reads: Reads) -> Iterator[_Step]:
    run, scope = context.run, str(context.run.scope)
    of_scope = {scope: reads.listing}
    of_listings = {f"{scope}: {what}": status for what, status in reads.failed_listings.items()}
    statuses = of_scope | of_listings | dict(reads.clusters)
    for alert in open:
        if alert.subject in statuses and statuses[alert.subject].error:
            yield _Step(alert)
        else:
            is_cluster = not alert.subject.startswith(scope)
            name = f"cluster {', '.join(alert.clusters) or alert.subject}" if is_cluster else alert.subject
            yield _resolve(context, alert, f"Reads of {name} no longer fail", context.cluster(alert.subject))
    # Guard: an alert is raised once.
    raised = {alert.subject for alert in open}
    # While a listing fails, its one alert speaks for its clusters.
    spoken_for = {status.error for status in of_listings.values()}
    of_clusters = {id: status for id, status in reads.clusters.items() if status.error not in spoken_for}
    for subject, status in (of_scope if reads.listing.error else of_listings | of_clusters).items():
        since = status.failing_since
        if subject not in raised and since and run.time - since >= FRESH_INTERVALS * run.interval:
            data: dict[str, Any] = {"subject": subject, "reason": status.error}
            if subject in of_clusters:  # A cluster that has never been read has no record to take these from.
                data.update(cluster_id=subject, cluster_name=status.name, clusters=distinct([status.name]))
            name = f"cluster {status.name or subject}" if subject in of_clusters else subject
            summary = f"Cannot read {name}: {status.error}"
            yield _raise(context, "sync.stale", summary, context.cluster(subject), "critical", **data)


def _raise(
    context: Context, name: str, summary: str, record: Cluster | Group | None, severity: str, **data: Any
) -> _Step:
    id = context.run.new_id(f"alert {name} {record.id if record else data['subject']}")
    draft = context.draft(
        name, summary, record, severity=severity, alert_id=id, alert_severity=severity, **data
    )
    told = draft.data
    alert = OpenAlert(
        id, name, draft.subject, severity, context.run.time, told.clusters, told.owners, told.incidents
    )
    return _Step(alert, draft)


def _resolve(
    context: Context, alert: OpenAlert, summary: str, record: Cluster | Group | None, **data: Any
) -> _Step:
    # It is routed as the alert was, even if the cluster has since been renamed or handed over.
    data |= {"clusters": alert.clusters, "owners": alert.owners, "subject": alert.subject}
    data |= {"alert_id": alert.alert_id, "alert_severity": alert.severity}
    # Guard: an alert is resolved once.
    return _Step(None, context.draft(RESOLUTIONS[alert.name], summary, record, **data))
