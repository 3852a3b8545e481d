"""The CloudEvents that gpufleet publishes."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field
from pydantic_core import from_json

from gpufleet_schemas.base import Model, Quantity, Time
from gpufleet_schemas.records import Record, Reservation

EVENT_SOURCE = "gpufleet"
"""The `source` of the EventBridge envelope."""
TYPE_PREFIX = "gpufleet."

RECORD_EVENTS = (
    *(f"{kind}.{verb}" for kind in ("cluster", "group", "node") for verb in ("added", "changed", "removed")),
    "node.replaced",
    "node.failed",
    "node.recovered",
)
RESERVATION_EVENTS = ("reservation.added", "reservation.changed", "reservation.removed")
RESOLUTIONS = {
    "cluster.incident": "cluster.incident_resolved",
    "group.short": "group.restored",
    "sync.stale": "sync.recovered",
    "capacity.expiring": "capacity.expiry_resolved",
    "maintenance.scheduled": "maintenance.resolved",
}
"""Each alert, and the event that resolves it."""
EVENT_NAMES = (*RECORD_EVENTS, *RESERVATION_EVENTS, "sync.baseline", *RESOLUTIONS, *RESOLUTIONS.values())

Severity = Literal["info", "warning", "critical"]
Cause = Literal["cloud", "enrichment", "config"]


class Change(Model):
    before: Any = None
    after: Any = None


class Replaced(Model):
    id: str
    instance_id: str | None = None


class Incident(Model):
    """One node's outage, from the loss of a ready node until it or its successor is ready."""

    incident_id: str
    kind: Literal["reported", "inferred", "found"] | str
    cluster_id: str
    cluster_name: str | None = None
    group: str
    node_id: str
    instance_id: str | None = None
    hostname: str | None = None
    private_ip: str | None = None
    owner: str | None = None
    gpu_model: str | None = None
    gpu_count: Quantity | None = None
    reason: str | None = None
    opened_at: Time
    closed_at: Time | None = None
    repair_minutes: float | None = None
    """Null while open, if the node was no longer wanted, and for a `found` one, whose start is unknown."""
    replacement_node_id: str | None = None
    replacement_instance_id: str | None = None


class Baseline(Model):
    clusters: int
    groups: int
    nodes: int
    gpus: Quantity
    uncounted_nodes: int
    """Nodes of an unrecognised machine type, which `gpus` leaves out."""
    failed_clusters: int
    failed_nodes: int
    broken: tuple[str, ...]
    """The ids of the first hundred failed clusters and nodes."""
    reservations: int = 0
    """They are in the header of the snapshot."""
    snapshot: str
    """The address of the snapshot that later record events apply to."""


class EventData(Model):
    summary: str
    severity: Severity | str
    cause: Cause | str = "cloud"
    record: Record | None = None
    """The whole record; the last known one for a removal. Null if it is about a scope or a reservation."""
    reservation: Reservation | None = None
    """The whole reservation that the event is about; the last known one for a removal."""
    changes: dict[str, Change] = Field(default_factory=dict)
    console_url: str | None = None

    cloud: str
    account: str
    region: str | None = None
    cluster_id: str | None = None
    cluster_name: str | None = None
    group: str | None = None
    owner: str | None = None
    node_id: str | None = None
    instance_id: str | None = None
    hostname: str | None = None
    private_ip: str | None = None
    reason: str | None = None
    gpu_model: str | None = None
    gpus_affected: Quantity | None = None
    group_ready: int | None = None
    group_desired: int | None = None

    clusters: tuple[str, ...] = ()
    """The name of every cluster concerned, for rules. A resolution repeats its alert's."""
    owners: tuple[str, ...] = ()
    """Every owner concerned, for rules. A resolution repeats its alert's."""
    alert_id: str | None = None
    """The same on an alert and its resolution."""
    alert_severity: Severity | str | None = None
    """The severity the alert was raised with, on the alert and its resolution."""
    due_at: Time | None = None
    """When the capacity ends, or the first maintenance begins, that an alert warns of."""
    incident_id: str | None = None
    """On a node's events, from the one that opens its incident to the one that ends it."""
    incident_ids: tuple[str, ...] = ()
    incidents: tuple[Incident, ...] = ()
    replaces: Replaced | None = None
    moved_to: str | None = None
    """On a removal: the scope that holds the record now, under the same id."""
    baseline: Baseline | None = None

    truncated: bool = False
    """Details were left out to fit the bus. The store has the whole event."""
    test: bool = False
    """Sent by `gpufleet events --send-test`; nothing happened."""


class Event(Model):
    specversion: str = "1.0"
    id: str
    """The same on every delivery of this event."""
    source: str
    """The scope."""
    type: str
    subject: str
    time: Time
    """When the read began."""
    sequence: str
    """Zero-padded; unique and ordered within a scope."""
    datacontenttype: str = "application/json"
    data: EventData

    @property
    def name(self) -> str:
        return self.type.removeprefix(TYPE_PREFIX)


def parse_event(message: str | bytes | Mapping[str, Any]) -> Event:
    """Parse a CloudEvent or the EventBridge envelope around one, as JSON text or already decoded."""
    body = from_json(message) if isinstance(message, str | bytes) else message
    return Event.model_validate(body.get("detail", body) if isinstance(body, Mapping) else body)
