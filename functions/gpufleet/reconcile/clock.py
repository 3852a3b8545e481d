"""Notices a clock that leaps ahead or falls behind, and rewinds a scope whose leap proves wrong."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime, timedelta

from gpufleet.model.clock import CONFIRMED_AFTER, Clock, Leap, Rewind, no_later_than
from gpufleet.model.evidence import Evidence
from gpufleet.model.head import FRESH_INTERVALS, Head
from gpufleet.model.observation import Run


def with_clock_corrected(
    head: Head, now: datetime, interval: timedelta, evidence: Iterable[Evidence]
) -> Head:
    """The head to build on. One sync that is behind proves nothing, since its own clock may be wrong."""
    since = head.clock.behind_since
    # Guard: a wrong leap is rewound.
    if since and now - since >= interval and _is_within_leap(head, now) and _is_within_leap(head, since):
        return rewound(head, since, now, evidence)
    return head


def rewound(head: Head, time: datetime, now: datetime, evidence: Iterable[Evidence]) -> Head:
    """The head as if none of its commits had been later than `time`."""
    # A verdict that was lowered past its own evidence would let that evidence in again.
    reported = {each.instance_id: each.time for each in sorted(evidence, key=lambda each: each.time)}
    verdicts = {
        machine: no_later_than(max(now, reported.get(machine, now)), verdict)
        for machine, verdict in head.health.verdicts.items()
    }
    clock = Clock(rewinds=(*head.clock.rewinds, Rewind(head.chain.sequence, time)))
    head = no_later_than(time, head)
    return replace(head, clock=clock, health=replace(head.health, verdicts=verdicts))


def is_behind(head: Head, now: datetime, interval: timedelta) -> bool:
    """Clocks differ a little, and a step back of less than an interval mends itself."""
    return head.time is not None and head.time - now > interval


def next_clock(run: Run, head: Head, was_listed: bool) -> tuple[Clock, list[str]]:
    """The clock after this sync, and any warning about it."""
    clock = head.clock
    if is_behind(head, run.clock_time, run.interval):
        since = min(clock.behind_since or run.clock_time, run.clock_time)
        return replace(clock, behind_since=since), [_warning(head, run.clock_time)]
    leap = clock.leap
    # A cloud refuses TLS and signatures from a clock that is far out, so its answer is a second witness.
    if leap and was_listed and run.time - leap.end >= CONFIRMED_AFTER:
        leap = None
    step, usual = (
        Leap(head.time, run.time),
        max(run.interval.total_seconds(), head.reads.listing.interval_seconds),
    )
    if step.length.total_seconds() > FRESH_INTERVALS * usual and (leap is None or step.length > leap.length):
        leap = step
    return replace(clock, leap=leap, behind_since=None), []


def _is_within_leap(head: Head, time: datetime) -> bool:
    leap = head.clock.leap
    return leap is not None and (leap.start or time) <= time < leap.end


def _warning(head: Head, now: datetime) -> str:
    remedy = (
        "If this clock is right, the scope's time is corrected within three syncs."
        if _is_within_leap(head, now)
        else "Set this clock; or if it is right, run `gpufleet repair`."
    )
    return (
        f"this machine's clock says {now:%Y-%m-%d %H:%M} UTC, but an earlier sync's said "
        f"{head.time:%Y-%m-%d %H:%M} UTC, and the scope's time stands still there. {remedy}"
    )
