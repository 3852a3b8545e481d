"""`cluster.incident`: one alert for the nodes that a cluster lost in one sync."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from datetime import timedelta
from functools import cached_property
from typing import Any

from gpufleet.model.head import EndedIncident, OpenAlert
from gpufleet.reconcile.alerts.steps import Step, raised, resolved
from gpufleet.reconcile.events import Context
from gpufleet.reconcile.groups import GroupKey, group_of, is_staying
from gpufleet.reconcile.incidents import Progress
from gpufleet.support.values import counted, distinct, only
from gpufleet_schemas import Incident

_REMEMBERED_FOR = timedelta(days=7)
_FLAPS_WITHIN = timedelta(hours=1)
_SETTLES_AFTER = timedelta(minutes=30)
_ORDINALS = dict(enumerate(["second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth"], 2))


def recently_ended(
    context: Context, before: Sequence[EndedIncident], progress: Progress
) -> tuple[EndedIncident, ...]:
    just_ended = (EndedIncident.of(each) for each in progress.changed.values() if each.closed_at)
    return tuple(
        each
        for each in (*before, *just_ended)
        if each.node_id in context.nodes and context.waited(each.closed_at) < _REMEMBERED_FOR
    )


def on_incidents(
    context: Context,
    open: Sequence[OpenAlert],
    progress: Progress,
    ended: Sequence[EndedIncident],
    observed: Set[str],
) -> Iterator[Step]:
    """An alert is resolved when the last of its incidents has ended, and its flapping nodes have settled."""
    losses = _Losses(context, progress, ended)
    alerts = [_with_latest(alert, progress.changed) for alert in open]
    flapping = {each.node_id: place for place, alert in enumerate(alerts) for each in losses.unsettled(alert)}
    for incidents in _untold(alerts, progress):
        is_critical, news = losses.are_critical(incidents), []
        for incident in incidents:
            place = flapping.get(incident.node_id)
            # A warning must not keep quiet about what has grown critical.
            if place is None or (is_critical and alerts[place].severity != "critical"):
                news.append(incident)
            else:
                alerts[place] = _covering(alerts[place], incident)
        if news:
            alert, draft = losses.alert_on(news)
            alerts += filter(None, [alert])
            yield Step(None, draft)
    for alert in alerts:
        has_ended = all(incident.closed_at for incident in alert.incidents)
        if has_ended and not any(losses.unsettled(alert, observed)):
            name = context.cluster_in_words(alert.incidents[0].cluster_name)
            summary = f"Cluster {name}: {_outcome(alert.incidents)}"
            data = _about(context, alert.incidents)
            yield resolved(context, alert, summary, context.cluster(alert.subject), **data)
        else:
            yield Step(alert)


def _with_latest(alert: OpenAlert, changed: Mapping[str, Incident]) -> OpenAlert:
    return replace(alert, incidents=tuple(changed.get(each.incident_id, each) for each in alert.incidents))


def _covering(alert: OpenAlert, incident: Incident) -> OpenAlert:
    return replace(alert, incidents=(*alert.incidents, incident))


def _untold(alerts: Iterable[OpenAlert], progress: Progress) -> Iterable[list[Incident]]:
    """Each cluster's new incidents, and any whose alert ended while the scope was not synced."""
    told = {incident.incident_id for alert in alerts for incident in alert.incidents}
    by_cluster = defaultdict(list)
    for incident in (*progress.opened, *(each.incident for each in progress.open)):
        if incident.incident_id not in told:
            told.add(incident.incident_id)
            by_cluster[incident.cluster_id].append(incident)
    return by_cluster.values()


class _Losses:
    """Weighs new incidents against the others that are open, and against those of the last days."""

    def __init__(self, context: Context, progress: Progress, ended: Sequence[EndedIncident]) -> None:
        self._context, self._open, self._ended = context, progress.open, ended

    def are_critical(self, incidents: Iterable[Incident]) -> bool:
        return self._worst_group(incidents) is not None

    def unsettled(self, alert: OpenAlert, observed: Set[str] | None = None) -> Iterator[Incident]:
        """The last incident of each flapping node that is not yet known to have stayed ready."""
        flapping = set(alert.covers)
        for incident in _last_of_each_node(each for each in alert.incidents if each.node_id in flapping):
            if is_staying(node := self._context.nodes.get(incident.node_id)) and node:
                is_unseen = observed is not None and node.cluster_id not in observed
                if is_unseen or self._context.waited(incident.closed_at) < _SETTLES_AFTER:
                    yield incident

    def alert_on(self, incidents: Sequence[Incident]) -> Step:
        context, first = self._context, incidents[0]
        data, cluster = _about(context, incidents), context.cluster(first.cluster_id)
        lost = f"{counted(len(incidents), 'node')} ({counted(data['gpus_affected'], 'GPU')})"
        what = f"has {lost} down" if all(each.kind == "found" for each in incidents) else f"lost {lost}"
        if group := self._worst_group(incidents):
            what += f", leaving {self._down[group]:,} of {self._sizes[group]:,} down in {group[1]}"
        because = f": {data['reason']}" if data["reason"] else ""
        name = context.cluster_in_words(first.cluster_name)
        summary = f"Cluster {name} {what}{self._repeats(incidents)}{because}"
        owners = distinct([cluster.owner if cluster else None, *(each.owner for each in incidents)])
        flapping = [each.node_id for each in incidents if self._flaps(each)]
        severity = "critical" if group else "warning"
        return raised(
            context, "cluster.incident", summary, cluster, severity, flapping, owners=owners, **data
        )

    def _worst_group(self, incidents: Iterable[Incident]) -> GroupKey | None:
        """Of their groups, the one that has lost the most, if that is critical."""
        groups = sorted({(each.cluster_id, each.group) for each in incidents})
        shares = {group: self._down[group] / self._sizes[group] for group in groups if self._down[group] > 1}
        worst = max(shares, key=shares.__getitem__, default=None)
        return worst if worst and shares[worst] >= self._context.run.critical_share else None

    def _flaps(self, incident: Incident) -> bool:
        return any(
            incident.opened_at - each.closed_at <= _FLAPS_WITHIN for each in self._past[incident.node_id]
        )

    def _repeats(self, incidents: Sequence[Incident]) -> str:
        def failures(incident: Incident) -> int:
            since = incident.opened_at - _REMEMBERED_FOR
            return 1 + sum(each.opened_at >= since for each in self._past[incident.node_id])

        worst = max(incidents, key=failures)
        if (count := failures(worst)) == 1:
            return ""
        which = f"{_ORDINALS[count]} failure" if count in _ORDINALS else f"failure number {count:,}"
        of = f" of {worst.instance_id or worst.node_id}" if len(incidents) > 1 else ""
        return f", {which} in {_REMEMBERED_FOR.days} days{of}"

    @cached_property
    def _past(self) -> Mapping[str, list[EndedIncident]]:
        by_node = defaultdict(list)
        for each in self._ended:
            by_node[each.node_id].append(each)
        return by_node

    @cached_property
    def _down(self) -> Counter[GroupKey]:
        return Counter(map(group_of, self._open))

    @cached_property
    def _sizes(self) -> Counter[GroupKey]:
        """A lost node still counts, although it has left."""
        members = {id: group_of(node) for id, node in self._context.nodes.items() if is_staying(node)}
        return Counter((members | {each.node_id: group_of(each) for each in self._open}).values())


def _last_of_each_node(incidents: Iterable[Incident]) -> list[Incident]:
    return list({incident.node_id: incident for incident in incidents}.values())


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
        "gpus_affected": sum(incident.gpu_count or 0 for incident in _last_of_each_node(incidents)),
        "reason": reasons.most_common(1)[0][0] if reasons else None,
    }


def _outcome(incidents: Sequence[Incident]) -> str:
    parts, last = [], _last_of_each_node(incidents)
    if repairs := [each.repair_minutes for each in last if each.repair_minutes is not None]:
        parts.append(f"{counted(len(repairs), 'node')} back within {counted(round(max(repairs)), 'minute')}")
    if found := sum(each.kind == "found" for each in last):
        parts.append(f"{counted(found, 'node')} found failed, now back or gone")
    if unwanted := len(last) - len(repairs) - found:
        parts.append(f"{counted(unwanted, 'lost node')} no longer wanted")
    if further := len(incidents) - len(last):
        parts.append(f"after {counted(further, 'further failure')}")
    return ", ".join(parts)
