"""A scope's time, and how far it can be trusted.

Guarantee 8: a scope's time never runs backwards, so one sync with a clock a year ahead would stop it for a
year. A long step forward is therefore only a *leap* until the scope has gone on syncing for a day. If
clocks keep saying that it is earlier than where the leap landed, the scope is rewound. Stored objects never
change: whoever reads a rewound commit lowers its times.
"""

from dataclasses import dataclass, fields, is_dataclass, replace
from datetime import datetime, timedelta
from typing import Any, TypeVar, cast

from pydantic import BaseModel

from gpufleet_schemas import Incident
from gpufleet_schemas.base import Time

T = TypeVar("T")

CONFIRMED_AFTER = timedelta(days=1)
CLOUDS_TIME = {"is_the_clouds": True}
"""Marks a field whose time no clock of ours has set, so that a rewind leaves it alone."""


@dataclass(frozen=True)
class Leap:
    start: Time | None
    """The scope's time before it. None for a first sync, whose clock nothing vouches for."""
    end: Time

    @property
    def length(self) -> timedelta:
        return self.end - self.start if self.start else timedelta.max


@dataclass(frozen=True)
class Rewind:
    """No commit up to this sequence was really later than this time."""

    sequence: int
    time: Time


@dataclass(frozen=True)
class Clock:
    leap: Leap | None = None
    """The longest that is not yet confirmed."""
    behind_since: Time | None = None
    """What the clock said at the first of the latest syncs, if all of those were behind the scope's time."""
    rewinds: tuple[Rewind, ...] = ()

    def latest_time_of(self, sequence: int) -> datetime | None:
        """The time that a commit's own times must be lowered to, if it has been rewound."""
        return min((each.time for each in self.rewinds if sequence <= each.sequence), default=None)


def waited(since: datetime | None, now: datetime, leap: Leap | None) -> timedelta:
    """Time that the scope leapt over does not count, since a wrong clock must end no incident or alert."""
    since = since or now
    return now - since - (leap.length if leap and leap.start and since <= leap.start else timedelta())


def no_later_than(limit: datetime, value: T) -> T:
    """A copy in which every time is at most `limit`. It must hold no record, whose times are the cloud's."""
    lowered: Any = value
    if isinstance(value, datetime):
        lowered = min(value, limit)
    elif isinstance(value, tuple):
        lowered = tuple(no_later_than(limit, item) for item in value)
    elif isinstance(value, dict):
        lowered = {key: no_later_than(limit, item) for key, item in value.items()}
    elif isinstance(value, BaseModel):
        lowered = value.model_copy(update=no_later_than(limit, dict(value)))
    elif is_dataclass(value) and not isinstance(value, type):
        ours = (f.name for f in fields(value) if f.metadata != CLOUDS_TIME)
        lowered = replace(value, **{name: no_later_than(limit, getattr(value, name)) for name in ours})
    if isinstance(lowered, Incident) and lowered.closed_at and lowered.repair_minutes is not None:
        minutes = (lowered.closed_at - lowered.opened_at).total_seconds() / 60
        lowered = lowered.model_copy(update={"repair_minutes": min(minutes, lowered.repair_minutes)})
    return cast(T, lowered)
