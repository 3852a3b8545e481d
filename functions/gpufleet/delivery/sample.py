"""An event that proves a subscription works, and can be taken for nothing else."""

from datetime import datetime
from uuid import uuid4

from gpufleet.delivery.filter import SEVERITIES, EventFilter
from gpufleet_schemas.events import EVENT_NAMES, RESOLUTIONS, TYPE_PREFIX, Event, EventData

_TEST = "test"
_CALMEST_FIRST = ("node.changed", *RESOLUTIONS.values(), *EVENT_NAMES)


def sample_event(filter: EventFilter, now: datetime) -> Event:
    """The least alarming event that the filter matches.

    It has no record, alert id or incident, its source is no scope, and its sequence is below every real one.
    """
    candidates = (_sample(name, severity, filter, now) for severity in SEVERITIES for name in _CALMEST_FIRST)
    return next(event for event in candidates if filter.matches(event))


def _sample(name: str, severity: str, filter: EventFilter, now: datetime) -> Event:
    return Event(
        id=str(uuid4()),
        source=_TEST,
        type=TYPE_PREFIX + name,
        subject=_TEST,
        time=now,
        sequence="0" * 16,
        data=EventData(
            summary="TEST: gpufleet can reach this subscriber. Nothing has happened to your fleet.",
            severity=severity,
            cloud=filter.clouds[0] if filter.clouds else _TEST,
            account=_TEST,
            clusters=filter.clusters[:1],
            owners=filter.owners[:1],
            test=True,
        ),
    )
