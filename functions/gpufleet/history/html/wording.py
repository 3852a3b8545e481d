"""How the page writes its values: the template's filters."""

from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, tzinfo
from typing import Any

from gpufleet.support.times import on_the_clock
from gpufleet.support.values import percentage

_UNKNOWN = "n/a"


def plain(text: str | None, otherwise: str = "", limit: int = 160) -> str:
    """A cloud's text, short and on one line. XML refuses control characters, and some reorder a row."""
    text = text or otherwise
    shown = "".join(c if c.isprintable() else " " for c in text[:limit])
    return shown + "…" * (len(text) > limit)


def time(moment: datetime | None, zone: tzinfo) -> str:
    return f"{on_the_clock(moment, zone):%Y-%m-%d %H:%M}" if moment else "none"


def model(row: Mapping[str, Any]) -> str:
    return plain(f"{row['cloud']} {row['gpu_model'] or 'unknown model'}")


def number(value: float | None) -> str:
    if value is None:
        return _UNKNOWN
    if value >= 1e7:
        return f"{value / 1e6:,.1f}M"
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}".removesuffix(".0")


def money(value: float | None) -> str:
    return _UNKNOWN if value is None else f"{value:,.2f}"


def share(value: float | None) -> str:
    return _UNKNOWN if value is None else percentage(value).replace("100.0", "100")


def span(minutes: float | None) -> str:
    if minutes is None:
        return _UNKNOWN
    size, unit = (1, "min") if minutes < 120 else (60, "h") if minutes < 48 * 60 else (24 * 60, "days")
    return f"{number(minutes / size)} {unit}"


def largest_first(rows: Iterable[Mapping[str, Any]], column: str) -> list[Mapping[str, Any]]:
    return sorted(rows, key=lambda row: -(row[column] or 0))


FILTERS: dict[str, Callable[..., Any]] = {
    each.__name__: each for each in (plain, model, number, money, share, span, largest_first)
}
