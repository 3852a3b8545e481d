"""Which events a subscriber or a command gets. `matches` and `pattern` read the same conditions."""

import json
import re
from collections.abc import Callable
from datetime import datetime
from functools import cached_property
from typing import Any, Self
from uuid import uuid4

from gpufleet.config.subscription import ALERTS, CRITICAL, SEVERITIES, FilterKeys, Subscription, names_for
from gpufleet.model.change_set import PackedEvent
from gpufleet_schemas import EventData
from gpufleet_schemas.events import EVENT_NAMES, EVENT_SOURCE, RESOLUTIONS, TYPE_PREFIX, Event

MAX_PATTERN_CHARACTERS = 2048
"""EventBridge's limit."""
ALERT_OF = {resolution: alert for alert, resolution in RESOLUTIONS.items()}

_FOR_PEOPLE = ("email", "slack", "apprise", "pagerduty", "alertmanager")
_TEST = "test"
_CALMEST_FIRST = ("node.changed", *RESOLUTIONS.values(), *EVENT_NAMES)

Conditions = dict[str, tuple[str, ...]]
"""Each field must hold one of its values. A field is `name`, or one of the event's `data`."""


class EventFilter(FilterKeys):
    """An event must pass every key that is set. An alert that passes brings its resolution."""

    @classmethod
    def of(cls, subscription: Subscription) -> Self:
        """By default people get the alerts and whatever is critical, and PagerDuty only what is critical."""
        keys = subscription.model_dump(include=set(FilterKeys.model_fields))
        if subscription.target in _FOR_PEOPLE and not subscription.events:
            keys["events"] = (ALERTS, CRITICAL)
            if subscription.target == "pagerduty":
                keys["min_severity"] = subscription.min_severity or CRITICAL
        return cls.model_validate(keys)

    def matches(self, event: Event) -> bool:
        fields = vars(event.data) | {"name": event.name}
        return _holds(self._required, fields) and any(_holds(way, fields) for way in self._ways_in)

    def sieve(self) -> Callable[[bytes], bool]:
        """A quick test of an event's JSON, which fails only for events that `matches` would refuse."""
        needed = _texts_of(self._required)
        ways = [(way.get("name"), _texts_of(way)) for way in self._ways_in]

        def may_match(line: bytes) -> bool:
            name = PackedEvent.of(line).name
            return any(
                (not names or name in names) and all(text.search(line) for text in texts)
                for names, texts in ways
            ) and all(text.search(line) for text in needed)

        return may_match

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
        chosen = {name for word in self.events for name in names_for(word)}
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


def reaches_people(subscription: Subscription) -> bool:
    """Whether silences apply. A webhook that chooses by how alarming an event is counts as a pager."""
    is_for_alarms = bool(subscription.min_severity or {ALERTS, CRITICAL} & set(subscription.events))
    return subscription.target in _FOR_PEOPLE or (subscription.target == "webhook" and is_for_alarms)


def rule_problems(subscription: Subscription) -> list[str]:
    """What to change before a subscription can be deployed."""
    length = len(json.dumps(EventFilter.of(subscription).pattern()))
    if length > MAX_PATTERN_CHARACTERS:
        return [
            f"subscription {subscription.name!r}: its rule takes {length:,} characters and EventBridge "
            f"allows {MAX_PATTERN_CHARACTERS:,}; split its clusters or owners over several subscriptions"
        ]
    return []


def sample_event(filter: EventFilter, now: datetime) -> Event:
    """The least alarming event that the filter matches, to prove that a subscription works.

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


def _given(**conditions: tuple[str, ...]) -> Conditions:
    return {field: values for field, values in conditions.items() if values}


def _holds(conditions: Conditions, fields: dict[str, Any]) -> bool:
    def values_of(field: str) -> tuple[Any, ...]:
        return fields[field] if isinstance(fields[field], tuple) else (fields[field],)

    return all(any(value in wanted for value in values_of(field)) for field, wanted in conditions.items())


def _texts_of(conditions: Conditions) -> list[re.Pattern[bytes]]:
    """For each field whose values JSON spells in only one way, a pattern that finds any of them."""
    return [
        re.compile("|".join(re.escape(f'"{value}"') for value in values).encode())
        for field, values in conditions.items()
        if field != "name" and all(json.dumps(value) == f'"{value}"' for value in values)
    ]


def _as_pattern(conditions: Conditions) -> dict[str, Any]:
    data = {field: list(values) for field, values in conditions.items()}
    pattern: dict[str, Any] = {"detail-type": data.pop("name")} if "name" in data else {}
    return pattern | ({"detail": {"data": data}} if data else {})
