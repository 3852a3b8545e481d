"""Plays a real-life story through the whole pipeline, at a chosen poll."""

from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple

from gpufleet_schemas.events import RESOLUTIONS

POLLS = (1, 5)
"""Minutes between syncs."""


class Story(NamedTuple):
    steps: dict[int, Callable]
    """By the minute at which each happens. Each is given the test's own stage, such as its cluster."""
    incidents: tuple[str, ...] = ()
    """Each one's kind, and `repaired`, `ended` or `open`; as in "inferred repaired"."""
    alerts: tuple[str, ...] = ()
    """The names of the alerts and resolutions, in order."""
    quiet_minutes: int = 5
    """For how long polling goes on after the last step. `group.short` takes more than 30."""


def play(story, harness, stage, poll):
    """Checks the story's incidents and alerts, and returns all its events."""
    harness.configure(interval=f"{poll}m")
    events, began = harness.events(minutes=0), harness.world.now
    for minute in range(1, max(story.steps) + story.quiet_minutes + 1):
        harness.world.now = began + timedelta(minutes=minute)
        if minute in story.steps:
            story.steps[minute](stage)
        if minute % poll == 0:
            events += harness.events(minutes=0)

    alerts = [event for event in events if event.name in (*RESOLUTIONS, *RESOLUTIONS.values())]
    incidents = {each.incident_id: each for event in alerts for each in event.data.incidents}
    assert (tuple(map(_told, incidents.values())), tuple(event.name for event in alerts)) == (
        story.incidents,
        story.alerts,
    )
    return events


def _told(incident):
    ended = "ended" if incident.closed_at else "open"
    return f"{incident.kind} {ended if incident.repair_minutes is None else 'repaired'}"
