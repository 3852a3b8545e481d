"""Alerts for people. Each is raised once and resolved once, under one `alert_id`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpufleet.model.head import Health, OpenAlert, Reads
from gpufleet.model.observation import Observation
from gpufleet.reconcile.alerts.dates import on_capacity_ends, on_maintenance
from gpufleet.reconcile.alerts.losses import on_incidents, recently_ended
from gpufleet.reconcile.alerts.reads import on_failed_reads
from gpufleet.reconcile.alerts.shortfalls import maintenance_times, on_shortfalls, short_seconds
from gpufleet.reconcile.alerts.steps import Step, resolved
from gpufleet.reconcile.events import Context, Draft
from gpufleet.reconcile.holds import Accepted
from gpufleet.reconcile.incidents import Progress


def review_alerts(
    context: Context,
    last: Health,
    reads: Reads,
    found: Observation,
    accepted: Accepted,
    progress: Progress,
) -> tuple[Health, list[Draft]]:
    """The health with its alerts, and all that they need to remember, brought up to date."""

    def named(name: str) -> list[OpenAlert]:
        return [alert for alert in last.alerts if alert.name == name]

    health = replace(
        last,
        ended=recently_ended(context, last.ended, progress),
        maintenance_since=maintenance_times(context, last.maintenance_since),
    )
    health = replace(health, short_seconds=short_seconds(context, health, accepted))
    steps = [
        *on_incidents(context, named("cluster.incident"), progress, last.ended, accepted.observed.keys()),
        *on_shortfalls(context, named("group.short"), health, accepted),
        *on_failed_reads(context, named("sync.stale"), reads, found.lockout),
        *on_capacity_ends(context, named("capacity.expiring")),
        *on_maintenance(context, named("maintenance.scheduled")),
    ]
    if found.is_abandonment:
        steps = list(_on_abandonment(context, last.alerts))
    still_open = tuple(step.open for step in steps if step.open)
    return replace(health, alerts=still_open), [step.draft for step in steps if step.draft]


def _on_abandonment(context: Context, open: Sequence[OpenAlert]) -> Iterator[Step]:
    """Whatever is still wrong alerts again if the scope is ever synced again."""
    for alert in open:
        summary = (
            f"{context.run.scope} is no longer synced, which ends this alert: {alert.summary or alert.name}"
        )
        yield resolved(context, alert, summary, context.cluster(alert.subject))
