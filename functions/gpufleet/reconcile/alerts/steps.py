"""Raising an alert, and resolving it."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any, NamedTuple

from gpufleet.model.head import OpenAlert
from gpufleet.reconcile.events import Context, Draft, Subject
from gpufleet_schemas.events import RESOLUTIONS


class Step(NamedTuple):
    """An alert that is open afterwards, an event that tells of one, or both."""

    open: OpenAlert | None
    draft: Draft | None = None


def raised(
    context: Context,
    name: str,
    summary: str,
    record: Subject,
    severity: str,
    covers: Iterable[str] = (),
    **data: Any,
) -> Step:
    id = context.run.new_id(f"alert {name} {record.id if record else data['subject']}")
    draft = context.draft(
        name, summary, record, severity=severity, alert_id=id, alert_severity=severity, **data
    )
    return Step(OpenAlert.of(name, draft.subject, context.run.time, draft.data, covers), draft)


def resolved(context: Context, alert: OpenAlert, summary: str, record: Subject, **data: Any) -> Step:
    # It is routed as the alert was, even if the cluster has since been renamed or handed over.
    data |= {"clusters": alert.clusters, "owners": alert.owners, "subject": alert.subject}
    data |= {"alert_id": alert.alert_id, "alert_severity": alert.severity}
    # Guard: an alert is resolved once.
    return Step(None, context.draft(RESOLUTIONS[alert.name], summary, record, **data))


def in_words(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M} UTC"
