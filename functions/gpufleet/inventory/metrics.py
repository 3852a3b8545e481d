"""Today's state as Prometheus gauges. No series is about one node, so replacing nodes starts none."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime

from prometheus_client.core import GaugeMetricFamily

from gpufleet.config import Config
from gpufleet.filters import Filter
from gpufleet.inventory.listing import read_scopes
from gpufleet.inventory.reservations import ReservationView, chosen, reservation_views
from gpufleet.model.head import Head
from gpufleet.model.snapshot import ENDS_EARLY_BY, PackedCluster
from gpufleet.store.damage import Damage
from gpufleet.store.ledger import Ledger
from gpufleet_schemas.events import RESOLUTIONS

_SCOPE = ("scope",)
_GROUP = ("scope", "cloud", "cluster", "group")
_NODES = (*_GROUP, "gpu_model", "owner", "state")
_RESERVATION = ("scope", "cloud", "reservation", "gpu_model", "owner")
GAUGES = {
    "gpus": (_NODES, "GPUs by their node's state, which is `stale` while the node's record is."),
    "nodes": (_NODES, "Nodes by state, which is `stale` while the node's record is."),
    "wanted_nodes": (_GROUP, "The nodes that a group wants, where that is known."),
    "shortfall_nodes": (_GROUP, "Wanted nodes that are not known to be ready."),
    "reserved_gpus": (_RESERVATION, "The GPUs of an active reservation."),
    "idle_gpus": (_RESERVATION, "Reserved GPUs that are not in use. Absent while that is stale or unknown."),
    "uncounted_nodes": (_SCOPE, "Nodes of an unrecognised machine type, whose GPUs are left out."),
    "open_alerts": (("scope", "name", "severity"), "Open alerts, silenced ones included."),
    "open_incidents": (_SCOPE, "Nodes that were lost and are not yet back."),
    "scope_stale": (_SCOPE, "1 while any of the scope's records is stale."),
    "scope_read_timestamp_seconds": (_SCOPE, "When every cluster of the scope was last read; 0 if never."),
    "scope_damaged": (_SCOPE, "1 while the scope needs `gpufleet repair`. It then has no other series."),
    "blind_spots": (_SCOPE, "What the scope's grants do not let gpufleet see."),
    "unpublished_events": (_SCOPE, "Committed events that the bus lacks."),
    "undelivered_events": (("scope", "subscription"), "Events that `sync` has yet to deliver to a target."),
    "store_readable": ((), "0 while the store cannot be reached."),
    "interval_seconds": ((), "The config's interval."),
    "collected_timestamp_seconds": ((), "When these metrics were read from the store."),
    "sync_errors": ((), "The errors of this process's last sync."),
}
"""The labels and the help of each, by its name without `gpufleet_`."""

# These are given even when zero, so that a sum or a ratio does not vanish when all is well, or all is lost.
_USUAL_STATES = ("ready", "failed", "stale")
_ALERT_SEVERITIES = ("warning", "critical")


class Gauges:
    """A collector for `prometheus_client`. Values that are added under the same labels are summed."""

    def __init__(self) -> None:
        self._values: dict[str, dict[tuple[str, ...], float]] = defaultdict(lambda: defaultdict(float))

    def add(self, name: str, value: float, *labels: str) -> None:
        self._values[name][labels] += value

    def collect(self) -> Iterator[GaugeMetricFamily]:
        for name, values in sorted(self._values.items()):
            label_names, help = GAUGES[name]
            family = GaugeMetricFamily(f"gpufleet_{name}", help, labels=label_names)
            for labels, value in sorted(values.items()):
                family.add_metric(labels, value)
            yield family


def read_gauges(
    ledger: Ledger,
    config: Config,
    now: datetime,
    damage: Damage,
    waiting: Callable[[Head], Mapping[str, int]],
) -> Gauges:
    """`waiting` counts a scope's undelivered events, by subscription."""
    gauges = Gauges()
    scopes = [each for each in read_scopes(ledger, Filter.of({}), damage) if not each[0].is_over]
    backlogs = dict(damage.each(lambda head: (head.scope, waiting(head)), [head for head, _ in scopes]))
    for head, snapshot in scopes:
        if head.scope not in damage.found:
            _add_scope(gauges, head, config, now)
            for subscription, count in backlogs[head.scope].items():
                gauges.add("undelivered_events", count, head.scope, subscription)
            for packed in snapshot.values():
                _add_cluster(gauges, head, packed, now)
    sound = (each for each in scopes if each[0].scope not in damage.found)
    for view in chosen(reservation_views(sound, now), Filter.of({})):
        _add_reservation(gauges, view)
    for scope in damage.found:
        gauges.add("scope_damaged", 1, scope)
    gauges.add("store_readable", 1)
    gauges.add("interval_seconds", config.interval.total_seconds())
    gauges.add("collected_timestamp_seconds", now.timestamp())
    return gauges


def _add_scope(gauges: Gauges, head: Head, config: Config, now: datetime) -> None:
    reads = head.reads
    values = {
        "uncounted_nodes": 0,
        "open_incidents": len(head.health.incidents),
        "scope_stale": reads.has_stale(now),
        "scope_read_timestamp_seconds": reads.complete_at.timestamp() if reads.complete_at else 0,
        "scope_damaged": 0,
        "blind_spots": len(reads.blind_spots),
        "unpublished_events": head.unpublished(config.bus),
    }
    for name, value in values.items():
        gauges.add(name, value, head.scope)
    for name in RESOLUTIONS:
        for severity in _ALERT_SEVERITIES:
            gauges.add("open_alerts", 0, head.scope, name, severity)
    for alert in head.health.alerts:
        gauges.add("open_alerts", 1, head.scope, alert.name, alert.severity)


def _add_reservation(gauges: Gauges, view: ReservationView) -> None:
    row = view.row
    labels = (view.scope, row.cloud, row.name or row.native_id, row.gpu_model or "", row.owner or "")
    if row.state == "active" and row.reserved_gpus is not None:
        gauges.add("reserved_gpus", row.reserved_gpus, *labels)
        if row.idle_gpus is not None and not row.stale:
            gauges.add("idle_gpus", row.idle_gpus, *labels)


def _add_cluster(gauges: Gauges, head: Head, packed: PackedCluster, now: datetime) -> None:
    cluster = (head.scope, head.where.cloud, packed.cluster.name or packed.cluster.id)
    is_stale = head.reads.is_stale(now, packed.cluster.id)
    ready: dict[str, int] = defaultdict(int)
    kinds = set()
    for node in packed.nodes.values():
        state = "stale" if is_stale or node.id in head.reads.missing else str(node.state)
        kind = (*cluster, node.group, node.gpu_model or "", node.owner or "")
        kinds.add(kind)
        ready[node.group] += state == "ready"
        gauges.add("nodes", 1, *kind, state)
        gauges.add("gpus", node.gpu_count or 0, *kind, state)
        gauges.add("uncounted_nodes", node.gpu_count is None, head.scope)
    for kind in kinds:
        for state in _USUAL_STATES:
            gauges.add("nodes", 0, *kind, state)
            gauges.add("gpus", 0, *kind, state)
    for group in packed.groups:
        if (wanted := packed.wanted(group, now + ENDS_EARLY_BY)) is not None:
            gauges.add("wanted_nodes", wanted, *cluster, group)
            gauges.add("shortfall_nodes", max(0, wanted - ready[group]), *cluster, group)
