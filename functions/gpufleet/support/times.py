"""Times as people type them, in their own time zone, and UTC days."""

import re
from datetime import UTC, date, datetime, timedelta, tzinfo
from functools import cache

from gpufleet.errors import UsageError
from gpufleet.support.config_table import MonthsOrMinutesError, parse_duration

When = datetime | date | str

DAY = timedelta(days=1)
DEFAULT_WINDOW = 30 * DAY
_DAY_AND_TIME = re.compile(r"(?=.)(?P<day>today|yesterday)?(?:,|\s+at)?\s*(?P<time>\d\d?:\d\d.*)?")
_MONTH = re.compile(r"(?i)(\d{4})-(\d\d?)|(this|last)[ _-]*month")


@cache
def zone_named(name: str) -> tzinfo:
    """Raises `ValueError`."""
    if name.upper() == "UTC":
        return UTC
    from difflib import get_close_matches
    from zoneinfo import ZoneInfo, available_timezones

    # Athena knows only these. A file of the system's, such as `localtime`, differs from machine to machine.
    if re.fullmatch(r"[A-Z][A-Za-z]+(/[A-Z][\w+-]+)+", name):
        try:
            return ZoneInfo(name)
        except (KeyError, ValueError, OSError):
            pass
    zones = {key.lower(): zone for zone in available_timezones() for key in (zone, zone.split("/")[-1])}
    near = get_close_matches(
        name.lower(), [key for key, zone in zones.items() if "/" in zone], n=1, cutoff=0.8
    )
    advice = f"did you mean {zones[near[0]]!r}?" if near else 'write one such as "Europe/Berlin"'
    raise ValueError(f"{name!r} is not a time zone; {advice}")


def in_zone(time: datetime, zone: tzinfo) -> datetime:
    """In UTC. A time with no zone of its own is in this one."""
    return (time if time.tzinfo else time.replace(tzinfo=zone)).astimezone(UTC)


def parse_date(text: str) -> datetime:
    """A month, a date, or a date and time, with a zone only if it names one. Raises `ValueError`."""
    text = text.strip().lower()
    if (month := _MONTH.fullmatch(text)) and month[1]:
        return datetime(int(month[1]), int(month[2]), 1)  # noqa: DTZ001
    text = re.sub(r"\s*(utc|gmt)$", "z", text)
    text = re.sub(r"[t\s]+(\d):", r" 0\1:", text)
    return datetime.fromisoformat(re.sub(r"\s+(?=[+-])", "", text).upper())


def parse_time(when: When, now: datetime, zone: tzinfo = UTC) -> datetime:
    """A date, a time of today, both, the start of a month, or a span such as `7d` before now. In UTC."""
    text, today = str(when).strip().lower(), now.astimezone(zone).date()
    if text == "now":
        return now
    if relative := _DAY_AND_TIME.fullmatch(text):
        text = f"{today - DAY * (relative['day'] == 'yesterday')} {relative['time'] or '00:00'}"
    elif (month := _MONTH.fullmatch(text)) and month[3]:
        text = f"{today.replace(day=1) - DAY * (month[3] == 'last'):%Y-%m}"
    try:
        if isinstance(when, datetime):
            return in_zone(when, zone)
        if re.match(r"\d{4}(-\d|\d{4})", text):
            return in_zone(parse_date(text), zone)
        return now - parse_duration(re.sub(r"(?i)^-|ago$", "", str(when).strip()))
    except MonthsOrMinutesError as error:
        raise UsageError(str(error)) from None
    except (ValueError, OverflowError):
        raise UsageError(
            f"{when!r} is not a time; write 03:12, 'yesterday 03:12', 2027-01-02, '2027-01-02 03:12', "
            "2027-01-02T03:12+01:00, 2027-01, 'last month', or 7d for 7 days ago"
        ) from None


def parse_window(
    since: When | None, until: When | None, now: datetime, zone: tzinfo = UTC
) -> tuple[datetime, datetime]:
    """Half-open, and by default the 30 days up to now."""
    end = now if until is None else parse_time(until, now, zone)
    earliest = datetime.min.replace(tzinfo=UTC) + DEFAULT_WINDOW
    start = max(end, earliest) - DEFAULT_WINDOW if since is None else parse_time(since, now, zone)
    if start > end:
        raise UsageError(
            f"the window starts at {in_words(zone, start)}, after its end at {in_words(zone, end)}"
        )
    return start, end


def parse_month(month: str, now: datetime, zone: tzinfo) -> tuple[datetime, datetime]:
    """The window of `2026-12`, `last month` or `last`."""
    text = re.sub(r"(?i)^(this|last)$", r"\1 month", month.strip())
    if not _MONTH.fullmatch(text):
        raise UsageError(f"{month!r} is not a month; write 2026-12, 'last month' or 'this month'")
    start = parse_time(text, now, zone)
    local = start.astimezone(zone)
    return start, parse_time(f"{local.year + local.month // 12:04}-{local.month % 12 + 1}", now, zone)


def on_the_clock(time: datetime, zone: tzinfo) -> datetime:
    """As a clock in the zone shows it, but in UTC at the calendar's very ends."""
    return time.astimezone(zone) if date.min.year < time.year < date.max.year else time


def in_words(zone: tzinfo, *times: datetime) -> str:
    """A time, or a window, with the name of its zone."""
    shown = (on_the_clock(time, zone).isoformat(" ", "minutes")[:16] for time in times)
    return f"{' to '.join(shown)} {zone}"


def in_brief(span: timedelta) -> str:
    """As `5m`, `3h 20m` or `39d 4h`."""
    hours, minutes = divmod(max(0, int(span.total_seconds())) // 60, 60)
    days, hours = divmod(hours, 24)
    return f"{days}d {hours}h" if days else f"{hours}h {minutes}m" if hours else f"{minutes}m"


def midnight(day: date) -> datetime:
    return datetime(day.year, day.month, day.day, tzinfo=UTC)


def days_between(first: date, last: date) -> list[date]:
    """Both ends included."""
    return [first + DAY * n for n in range((last - first).days + 1)]
