"""An event as PagerDuty's Events API v2 and Alertmanager's API v2 take it. Pure."""

from datetime import datetime, timedelta
from typing import Any

from gpufleet.config.subscription import SEVERITIES
from gpufleet.delivery import render
from gpufleet.delivery.filter import ALERT_OF
from gpufleet_schemas.events import Event

# Left to `resolve_timeout`, an alert would read as resolved between two syncs, or whenever gpufleet is down.
_OPEN_ALERT_FIRES_FOR = timedelta(days=30)
_OTHER_EVENT_FIRES_FOR = timedelta(hours=1)
_SUMMARY_BYTES = 1024
_NAME_CHARACTERS = 255
_LABEL_CHARACTERS = 1000
_INCIDENTS = 100


def pagerduty_event(event: Event) -> dict[str, Any]:
    """All but the routing key. An event that is no alert stays open until a person resolves it."""
    data = event.data
    if render.is_resolution(event):
        return {"event_action": "resolve", "dedup_key": data.alert_id}
    names = {"source": event.source, "component": data.cluster_name, "group": data.group, "class": event.name}
    details = {**render.facts(event), "Incidents": "\n".join(render.incident_lines(event, _INCIDENTS))}
    url = render.console_url(event)
    return {
        "event_action": "trigger",
        "dedup_key": data.alert_id or event.id,
        "client": "gpufleet",
        "links": [{"href": url, "text": "Open the console"}] if url else [],
        "payload": {
            "summary": render.line(data.summary).encode()[:_SUMMARY_BYTES].decode(errors="ignore"),
            "severity": data.severity if data.severity in SEVERITIES else "error",
            "timestamp": event.time.isoformat(),
            **{key: render.line(name, _NAME_CHARACTERS) for key, name in names.items() if name},
            "custom_details": _filled(details),
        },
    }


def alertmanager_alert(event: Event, now: datetime) -> dict[str, Any]:
    data = event.data
    # Alertmanager knows an alert by its labels, so they hold only what a resolution repeats from its alert.
    labels = {
        "alertname": "test" if data.test else ALERT_OF.get(event.name, event.name),
        "alert_id": data.alert_id or event.id,
        "severity": data.alert_severity or data.severity,
        "service": "gpufleet",
        "scope": event.source,
        "cloud": data.cloud,
        "account": data.account,
        "cluster": ",".join(data.clusters),
        "owner": ",".join(data.owners),
    }
    # An event from a clock that runs ahead must neither start nor end in the future.
    happened = min(event.time, now)
    lasts = _OPEN_ALERT_FIRES_FOR if data.alert_id else _OTHER_EVENT_FIRES_FOR
    description = "\n\n".join(render.details(event, _INCIDENTS))
    return _filled(
        {
            "labels": _filled({name: render.line(text, _LABEL_CHARACTERS) for name, text in labels.items()}),
            "annotations": {"summary": render.line(data.summary), "description": description},
            "startsAt": happened.isoformat(),
            "endsAt": (happened if render.is_resolution(event) else now + lasts).isoformat(),
            "generatorURL": render.console_url(event),
        }
    )


def _filled(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}
