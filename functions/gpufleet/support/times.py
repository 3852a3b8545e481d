"""Times as people type them, and UTC days."""

import re
from datetime import UTC, date, datetime, timedelta

from gpufleet.errors import UsageError
from gpufleet.support.config_table import MonthsOrMinutesError, parse_duration
from gpufleet_schemas.base import in_utc

When = datetime | date | str

DAY = timedelta(days=1)
DEFAULT_WINDOW = 30 * DAY
_DAY_AND_TIME = re.compile(r"(?=.)(?P<day>today|yesterday)?(?:,|\s+at)?\s*(?P<time>\d\d?:\d\d.*)?")


def parse_time(when: When, now: datetime) -> datetime:
    """A date, a time of today, both, or a span such as `7d` before now. A time with no zone is UTC."""
    if isinstance(when, datetime):
        return in_utc(when)
    text = str(when).strip().lower()
    if text == "now":
        return now
    if relative := _DAY_AND_TIME.fullmatch(text):
        day = now.date() - DAY * (relative["day"] == "yesterday")
        text = f"{day} {relative['time'] or '00:00'}"
    try:
        if not re.match(r"\d{4}-?\d\d-?\d\d", text):
            return now - parse_duration(re.sub(r"(?i)^-|ago$", "", str(when).strip()))
        text = re.sub(r"\s*(utc|gmt)$", "z", text)
        text = re.sub(r"[t\s]+(\d):", r" 0\1:", text)
        return in_utc(datetime.fromisoformat(re.sub(r"\s+(?=[+-])", "", text).upper()))
    except MonthsOrMinutesError as error:
        raise UsageError(str(error)) from None
    except (ValueError, OverflowError):
        raise UsageError(
            f"{when!r} is not a time; write 03:12, 'yesterday 03:12', 2027-01-02, '2027-01-02 03:12', "
            "2027-01-02T03:12+01:00, or 7d for 7 days ago"
        ) from None


def parse_window(since: When | None, until: When | None, now: datetime) -> tuple[datetime, datetime]:
    """Half-open, and by default the 30 days up to now."""
    end = now if until is None else parse_time(until, now)
    earliest = datetime.min.replace(tzinfo=UTC) + DEFAULT_WINDOW
    start = max(end, earliest) - DEFAULT_WINDOW if since is None else parse_time(since, now)
    if start > end:
        raise UsageError(
            f"the window starts at {start:%Y-%m-%d %H:%M} UTC, after its end at {end:%Y-%m-%d %H:%M} UTC"
        )
    return start, end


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
