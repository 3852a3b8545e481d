"""The alerts that are open now."""

from collections.abc import Sequence
from datetime import datetime

from gpufleet.errors import UsageError
from gpufleet.filters import Filter
from gpufleet.inventory.listing import stale_heads
from gpufleet.model.head import Head, OpenAlert
from gpufleet.model.snapshot import Snapshot, groups_by_id, nodes_by_id
from gpufleet.store.damage import Damage
from gpufleet.store.ledger import Ledger
from gpufleet.store.silences import silenced_in, silences_in_force
from gpufleet_schemas import EventData
from gpufleet_schemas.base import Model, Time


class AlertRow(Model):
    alert_id: str
    name: str
    severity: str
    raised_at: Time
    summary: str
    silenced: bool
    stale: bool
    """Its scope is not being read, so it may be over, and others may be missing."""
    scope: str
    subject: str
    clusters: tuple[str, ...]
    owners: tuple[str, ...]
    due_at: Time | None


def read_alerts(ledger: Ledger, now: datetime, wanted: Filter) -> list[AlertRow]:
    if wanted.states:
        raise UsageError("an alert has no state; choose by its cluster, group or node instead")
    damage = Damage()
    return damage.checked(
        alerts_in(ledger, ledger.sound_heads(damage, wanted.allows_cloud), now, wanted, damage)
    )


def alerts_in(
    ledger: Ledger, heads: Sequence[Head], now: datetime, wanted: Filter, damage: Damage
) -> list[AlertRow]:
    """Worst first."""
    heads = [head for head in heads if head.health.alerts]
    silences = silences_in_force(ledger.objects, now) if heads else []

    def rows_of(head: Head) -> list[AlertRow]:
        is_silenced = silenced_in(ledger, head, silences)
        alerts = head.health.alerts if wanted.is_empty else _allowed(wanted, head, ledger.snapshot(head))
        return [
            AlertRow.model_validate(
                vars(alert)
                | {
                    "summary": alert.summary
                    or f"{alert.name} of {', '.join(alert.clusters) or alert.subject}"
                }
                | {"scope": head.scope, "silenced": is_silenced(alert), "stale": head.reads.is_stale(now)}
            )
            for alert in alerts
        ]

    rows = [row for found in damage.each(rows_of, heads) for row in found]
    return sorted(rows, key=lambda row: (row.severity != "critical", row.raised_at, row.scope))


def unread_scopes(ledger: Ledger, now: datetime, wanted: Filter) -> list[str]:
    """Those that may lack an alert, because they are not being read."""
    return [head.scope for head in stale_heads(ledger, now, wanted) if head.reads.is_stale(now)]


def _allowed(wanted: Filter, head: Head, snapshot: Snapshot) -> list[OpenAlert]:
    clusters = {id: held.cluster.record() for id, held in snapshot.items()}
    groups, names = groups_by_id(snapshot), {id: node.name for id, node in nodes_by_id(snapshot).items()}

    reservations = head.known_reservations

    def allows(alert: OpenAlert, group_id: str) -> bool:
        group = groups.get(group_id)
        cluster = clusters.get(group.cluster_id if group else alert.subject)
        about: dict[str, object] = {"group": group.name, "gpu_model": group.gpu_model} if group else {}
        if reserved := reservations.get(alert.subject):
            about |= {"reservation": reserved, "region": reserved.region, "gpu_model": reserved.gpu_model}
        about |= {"cluster_id": cluster.id, "region": cluster.region} if cluster else {}
        data = EventData.model_validate(vars(alert) | head.where._asdict() | about)
        return wanted.allows_event(data, clusters, names)

    return [
        alert
        for alert in head.health.alerts
        if any(allows(alert, id) for id in (alert.subject, *(groups.keys() & alert.covers)))
    ]
