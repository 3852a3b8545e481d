"""Which events a subscriber gets. `matches` and `pattern` read the same conditions, so they agree."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, get_args

from pydantic import field_validator

from gpufleet.clouds import cloud_names
from gpufleet.support.config_table import ConfigModel, Words
from gpufleet.support.values import did_you_mean
from gpufleet_schemas.events import EVENT_NAMES, EVENT_SOURCE, RESOLUTIONS, TYPE_PREFIX, Event, Severity

SEVERITIES: tuple[str, ...] = get_args(Severity)
"""Mildest first."""
ALERTS = "alerts"
"""In `events`: every alert."""
CRITICAL = "critical"
"""In `events`: whatever is critical, under any name."""

Conditions = dict[str, tuple[str, ...]]
"""Each field must hold one of its values. A field is `name`, or one of the event's `data`."""


class FilterKeys(ConfigModel):
    """The keys that choose events."""

    events: Words = ()
    """Names, globs such as "node.*", "alerts" for every alert, or "critical" for whatever is critical."""
    min_severity: str | None = None
    """`info`, `warning` or `critical`."""
    clouds: Words = ()
    clusters: Words = ()
    """Cluster names."""
    owners: Words = ()

    @field_validator("events")
    @classmethod
    def _name_events(cls, words: tuple[str, ...]) -> tuple[str, ...]:
        words = tuple(word.lower().removeprefix(TYPE_PREFIX) for word in words)
        for word in words:
            if word != CRITICAL and not _names_for(word):
                raise _unknown("event", word, (*EVENT_NAMES, ALERTS, CRITICAL))
        return words

    @field_validator("min_severity")
    @classmethod
    def _name_a_severity(cls, word: str | None) -> str | None:
        return None if word is None else _known("severity", word, SEVERITIES)

    @field_validator("clouds")
    @classmethod
    def _name_clouds(cls, words: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(_known("cloud", word, cloud_names()) for word in words)

    @field_validator("clusters", "owners")
    @classmethod
    def _be_whole_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            if not name or "*" in name:
                raise ValueError(f"{name!r} would match nothing; write whole names, or none to get them all")
        return names


class EventFilter(FilterKeys):
    """An event must pass every key that is set. An alert that passes brings its resolution."""

    def matches(self, event: Event) -> bool:
        return _holds(self._required, event) and any(_holds(way, event) for way in self._ways_in)

    def pattern(self) -> dict[str, Any]:
        """The EventBridge pattern for the events that `matches` accepts."""
        pattern: dict[str, Any] = {"source": [EVENT_SOURCE]}
        if len(self._ways_in) == 1:
            return pattern | _as_pattern(self._required | self._ways_in[0])
        return pattern | _as_pattern(self._required) | {"$or": list(map(_as_pattern, self._ways_in))}

    @cached_property
    def _required(self) -> Conditions:
        return _given(cloud=self.clouds, clusters=self.clusters, owners=self.owners)

    @cached_property
    def _ways_in(self) -> list[Conditions]:
        """An event must meet one of these. A resolution is judged by the severity of its alert."""
        chosen = {name for word in self.events for name in _names_for(word)}
        chosen |= {RESOLUTIONS[name] for name in chosen & RESOLUTIONS.keys()}
        names = () if "*" in self.events else tuple(sorted(chosen))
        lowest = SEVERITIES.index(self.min_severity or SEVERITIES[0])
        if not names and not lowest and (chosen or not self.events):
            return [{}]

        ways = []
        if chosen or not self.events:
            severities = SEVERITIES[lowest:] if lowest else ()
            ways.append(_given(name=names, severity=severities))
            resolutions = tuple(name for name in names if name in RESOLUTIONS.values())
            if severities and (resolutions or not names):
                ways.append(_given(name=resolutions, alert_severity=severities))
        if CRITICAL in self.events:
            ways += [{"severity": (CRITICAL,)}, {"alert_severity": (CRITICAL,)}]
        return ways


def _names_for(word: str) -> list[str]:
    return list(RESOLUTIONS) if word == ALERTS else [name for name in EVENT_NAMES if fnmatchcase(name, word)]


def _known(what: str, word: str, choices: Iterable[str]) -> str:
    if word.lower() not in choices:
        raise _unknown(what, word, choices)
    return word.lower()


def _unknown(what: str, word: str, choices: Iterable[str]) -> ValueError:
    return ValueError(f"unknown {what} {word!r}; {did_you_mean(word, choices)}")


def _given(**conditions: tuple[str, ...]) -> Conditions:
    return {field: values for field, values in conditions.items() if values}


def _holds(conditions: Conditions, event: Event) -> bool:
    def values_of(field: str) -> tuple[Any, ...]:
        value = event.name if field == "name" else getattr(event.data, field)
        return value if isinstance(value, tuple) else (value,)

    return all(any(value in wanted for value in values_of(field)) for field, wanted in conditions.items())


def _as_pattern(conditions: Conditions) -> dict[str, Any]:
    data = {field: list(values) for field, values in conditions.items()}
    pattern: dict[str, Any] = {"detail-type": data.pop("name")} if "name" in data else {}
    return pattern | ({"detail": {"data": data}} if data else {})
