"""Works out from a chain what a head or a snapshot held."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from pydantic_core import from_json, to_json

from gpufleet.model.change_set import ChangeSet, PackedEvent
from gpufleet.model.head import (
    FRESH_INTERVALS,
    EndedIncident,
    Health,
    NotReady,
    OpenAlert,
    OpenIncident,
    Reads,
    ReadStatus,
)
from gpufleet.model.reservations import ANY_OPERATION
from gpufleet.model.snapshot import Contents, Snapshot, from_lines, groups_by_id, nodes_by_id
from gpufleet.reconcile.alerts.reads import is_of_several_clusters
from gpufleet.store.chain import PARENTS_FIRST
from gpufleet_schemas import Event, Incident, Reservation
from gpufleet_schemas.events import RECORD_EVENTS, RESERVATION_EVENTS, RESOLUTIONS


def undone(later: Contents, change_sets: Iterable[ChangeSet], earlier: Contents) -> Contents:
    """What was held before these change sets, which come newest first and lead to `later`.

    Only plain columns are turned back. Labels and details that they changed are taken from `earlier`.
    """
    held, known = {id: from_json(line) for id, line in _lines(later).items()}, _lines(earlier)
    for change_set in change_sets:
        for name, data in reversed(list(_record_events(change_set))):
            record, changes = data["record"] or data["reservation"], data["changes"]
            if name.endswith(".removed"):
                held[record["id"]] = record
            elif not changes:
                held.pop(record["id"], None)
            else:
                old = from_json(known[record["id"]]) if record["id"] in known else record
                nested = {path.partition(".")[0] for path in changes if "." in path}
                held[record["id"]] = (
                    record
                    | {field: old.get(field) for field in nested}
                    | {field: change["before"] for field, change in changes.items() if "." not in field}
                )
    reservations = {id: Reservation(**each) for id, each in held.items() if "record_type" not in each}
    records = (each for id, each in held.items() if id not in reservations)
    in_order = sorted(records, key=lambda record: PARENTS_FIRST[record["record_type"]])
    return Contents(from_lines(map(to_json, in_order)), reservations)


def _lines(contents: Contents) -> dict[str, bytes]:
    lines = {record.id: record.line for cluster in contents.snapshot.values() for record in cluster}
    return lines | {id: to_json(each) for id, each in contents.reservations.items()}


def health_after(change_sets: Iterable[ChangeSet], contents: Contents, time: datetime) -> Health:
    """The change sets come oldest first. For how long a group has been short is not in them."""
    snapshot = contents.snapshot
    incidents: dict[str, Incident] = {}
    alerts: dict[str, OpenAlert] = {}
    left_service: dict[str, NotReady] = {}
    for change_set in change_sets:
        header = change_set.header
        if header.baseline:
            incidents, alerts, left_service = {}, {}, {}
        incidents |= {each.incident_id: each for each in header.incidents}
        for _, data in _record_events(change_set):
            changes, record = data["changes"], data["record"]
            if changes.get("state", {}).get("before") == "ready":
                machine = changes.get("instance_id", {}).get("before", record.get("instance_id"))
                left_service[record["id"]] = NotReady(header.time, machine)
        for packed in map(PackedEvent.of, change_set.events):
            if packed.name in RESOLUTIONS:
                event = packed.event()
                covers = _covered_by(event, snapshot)
                alert = OpenAlert.of(event.name, event.subject, header.time, event.data, covers)
                alerts[alert.alert_id] = alert
            elif packed.name in RESOLUTIONS.values():
                alerts.pop(packed.event().data.alert_id or "", None)
        for ended in (each for each in header.incidents if each.closed_at):
            left_service.pop(ended.node_id, None)

    nodes = nodes_by_id(snapshot)
    open = {}
    for incident in (each for each in incidents.values() if not each.closed_at):
        id = incident.replacement_node_id or incident.node_id
        node, machine = nodes.get(id), incident.replacement_instance_id or incident.instance_id
        place = node or incident
        vacant_since = None if node and node.state != "terminating" else time
        open[id] = OpenIncident(incident, place.cluster_id, place.group, id, machine, vacant_since)
    groups = groups_by_id(snapshot)
    capacity = {*groups, *contents.reservations}
    subjects = {"group.short": {*groups}, "capacity.expiring": capacity, "maintenance.scheduled": {*snapshot}}
    return Health(
        not_ready={
            id: left_service.get(id) or NotReady(None, node.instance_id)
            for id, node in nodes.items()
            if node.state != "ready"
        },
        incidents=tuple(open.values()),
        short_seconds={
            alert.subject: 0
            for alert in alerts.values()
            if alert.name == "group.short" and alert.subject in groups
        },
        alerts=tuple(
            replace(alert, incidents=tuple(incidents.get(i.incident_id, i) for i in alert.incidents))
            for alert in alerts.values()
            if alert.name not in subjects or alert.subject in subjects[alert.name]
        ),
        ended=tuple(EndedIncident.of(each) for each in incidents.values() if each.closed_at),
    )


def _covered_by(alert: Event, snapshot: Snapshot) -> list[str]:
    """What its event tells of `OpenAlert.covers`."""
    if alert.name == "maintenance.scheduled" and alert.data.due_at:
        return [str(alert.data.due_at.date())]
    if alert.name == "sync.stale" and is_of_several_clusters(alert.subject):
        return [id for id, held in snapshot.items() if held.cluster.name in alert.data.clusters]
    return []


def reads_at(time: datetime, contents: Contents, health: Health, scope: str, interval: timedelta) -> Reads:
    """As if all was last read then, but for what `sync.stale` says had long been unreadable."""
    snapshot, reservations = contents
    failing_since = {
        subject: alert.raised_at - FRESH_INTERVALS * interval
        for alert in health.alerts
        if alert.name == "sync.stale"
        for subject in alert.covers or [alert.subject]
    }

    def status(id: str, name: str | None) -> ReadStatus:
        since = failing_since.get(id) or failing_since.get(scope)
        read_at, error = (since - interval, "it could not be read") if since else (time, None)
        return ReadStatus(name, read_at, interval.total_seconds(), error, since)

    return Reads(
        listing=status(scope, None),
        clusters={id: status(id, held.cluster.name) for id, held in snapshot.items()},
        listed_kinds=tuple(sorted({held.cluster.record().kind for held in snapshot.values()})),
        reservation_reads={ANY_OPERATION: status(scope, None)},
        ever_held_clusters=bool(snapshot or reservations),
    )


def _record_events(change_set: ChangeSet) -> Iterator[tuple[str, dict[str, Any]]]:
    for event in map(PackedEvent.of, change_set.events):
        if event.name in RECORD_EVENTS or event.name in RESERVATION_EVENTS:
            yield event.name, from_json(event.line)["data"]
