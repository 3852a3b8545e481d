"""The stack's own alarms as alerts, and who hears them. Pure."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any
from uuid import NAMESPACE_URL, uuid5

from gpufleet.config import Config
from gpufleet.delivery.filter import EventFilter, reaches_people
from gpufleet.handlers.deployment import STALE
from gpufleet_schemas import Event, EventData
from gpufleet_schemas.events import RESOLUTIONS, TYPE_PREFIX

# An alarm says that gpufleet may be blind or mute, and this is the alert that subscribers know for that.
_ALERT = "sync.stale"
_STACK = "stack"


def alarm_event(alarm: Mapping[str, Any], now: datetime) -> Event | None:
    """From CloudWatch's message to SNS. None if no one needs to hear it."""
    before, after = alarm["OldStateValue"], alarm["NewStateValue"]
    # The scope's own alert tells of staleness, and can be silenced.
    if "ALARM" not in (before, after) or alarm.get("Trigger", {}).get("MetricName") == STALE:
        return None
    name, arn, is_firing = alarm["AlarmName"], alarm["AlarmArn"], after == "ALARM"
    # A new alarm may fire before the stack's first tick, which is no reason to page.
    severity = "warning" if before == "INSUFFICIENT_DATA" else "critical"
    said = f"{alarm['AlarmDescription']} Alarm: {name}" if is_firing else f"The alarm {name} is over"
    return Event(
        id=str(uuid5(NAMESPACE_URL, f"{arn} {alarm['StateChangeTime']}")),
        source=_STACK,
        type=TYPE_PREFIX + (_ALERT if is_firing else RESOLUTIONS[_ALERT]),
        subject=name,
        time=now,
        sequence="0" * 16,
        data=EventData(
            summary=said,
            severity=severity if is_firing else "info",
            cloud=_STACK,
            account=alarm["AWSAccountId"],
            alert_id=str(uuid5(NAMESPACE_URL, arn)),
            alert_severity=severity,
        ),
    )


def hearers_of_alarms(config: Config) -> set[str]:
    """For each kind of target, the first subscription to the whole fleet's alerts; else the first of all."""
    if config.deploy.alarm_emails or config.deploy.alarm_topic:
        return set()
    fields = dict.fromkeys(
        ("AlarmName", "AlarmArn", "AlarmDescription", "StateChangeTime", "AWSAccountId"), ""
    )
    sample = alarm_event(
        fields | {"OldStateValue": "OK", "NewStateValue": "ALARM"}, datetime.fromtimestamp(0, UTC)
    )
    people = [each for each in config.subscriptions if reaches_people(each)]
    general = [each for each in people if sample and EventFilter.of(each).matches(sample)] or people[:1]
    return set({each.target: each.name for each in reversed(general)}.values())
