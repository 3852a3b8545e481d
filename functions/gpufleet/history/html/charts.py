"""Pygal's SVG, without its scripts and styles: style.css colours each chart by its kind and series number."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta, timezone, tzinfo
from itertools import groupby, pairwise
from math import ceil, floor, log10
from typing import Any
from xml.etree.ElementTree import fromstring, tostring

import pygal
from markupsafe import Markup
from pygal.style import Style
from pygal.util import truncate

from gpufleet.history.html.timeline import Grid, Step
from gpufleet.history.html.wording import model
from gpufleet.support.times import DAY, in_words

WIDE, NARROW = 1040, 330
"""In pixels. A narrow chart is drawn at the size that a phone shows it, so its text does not shrink."""
_PIXELS_PER_TIME_LABEL = 80
_PIXELS_PER_BAR = 13
_MAX_LABEL = 16
_LEAST_SHADE = 0.06
_COMMON = {
    "show_legend": False,
    "js": (),
    "margin": 6,
    "margin_right": 24,
    "truncate_label": -1,
    "style": Style(label_font_size=11, major_label_font_size=11),
}


def readiness_chart(title: str, steps: Sequence[Step], zone: tzinfo, width: int, height: int) -> Markup:
    values = [value for step in steps for value in (step.ready, step.expected) if value is not None] or [0]
    margin = max(max(values) - min(values), max(values) / 10) / 8
    ticks = _round_ticks(max(0, min(values) - margin), max(values) + margin)
    low, high = ticks[0], ticks[-1]
    chart = pygal.XY(**_COMMON, **_axes(steps, ticks, zone, width), height=height, show_dots=False, zero=low)
    for shade in (_partly, _wholly):
        chart.add("", [(x, low + (high - low) * share) for x, share in _stairs(steps, shade)], fill=True)
    chart.add("", _stairs(steps, lambda s: s.expected), allow_interruptions=True)
    chart.add("", _stairs(steps, lambda s: s.ready), allow_interruptions=True)
    return _svg(chart, "readiness", title)


def incidents_chart(opened: Iterable[datetime], steps: Sequence[Step], zone: tzinfo, width: int) -> Markup:
    grid = Grid(steps[0].start, steps[-1].end, width // _PIXELS_PER_BAR, zone)
    counts = Counter(grid.place(time) for time in opened if time >= steps[0].start)
    ticks = _round_ticks(0, max(counts.values(), default=1))
    chart = pygal.Histogram(**_COMMON, **_axes(steps, ticks, zone, width), height=150)
    for shade in (_partly, _wholly):
        stairs = _stairs(steps, shade)
        runs = zip(stairs[::2], stairs[1::2], strict=True)
        chart.add("", [(ticks[-1] * share, start, end) for (start, share), (end, _) in runs])
    bars = [
        {
            "value": (counts[place], start.timestamp(), end.timestamp()),
            "tooltip": f"{counts[place]} opened from {in_words(zone, start, end)}",
        }
        for place, (start, end) in enumerate(pairwise(grid.edges))
        if counts[place]
    ]
    chart.add("", bars)
    return _svg(chart, "incidents", "Incidents opened over time")


def gpus_chart(rows: Sequence[Mapping[str, Any]]) -> Markup:
    """Each row has a cloud, a GPU model, and how many are `held` and `ready`."""
    bars = [(model(row), row["held"], row["ready"]) for row in rows]
    ticks = _round_ticks(0, max(held for _, held, _ in bars))
    chart = pygal.HorizontalStackedBar(
        **_COMMON, **_value_axis(ticks), width=NARROW, height=40 + 32 * len(bars)
    )
    upwards = bars[::-1]
    chart.x_labels = [f"{truncate(name, _MAX_LABEL)} ({held:,g})" for name, held, _ in upwards]
    chart.add("", [{"value": ready, "tooltip": f"{name}: {ready:,g} ready"} for name, _, ready in upwards])
    chart.add("", [{"value": h - r, "tooltip": f"{name}: {h - r:,g} not ready"} for name, h, r in upwards])
    return _svg(chart, "gpus", "GPUs by cloud and model")


def _partly(step: Step) -> float:
    """The share of the chart's height to shade. The smallest gap still shows."""
    return max(_LEAST_SHADE, round(step.unobserved, 2)) if 0 < step.unobserved < 1 else 0


def _wholly(step: Step) -> float:
    return step.unobserved == 1


def _stairs(steps: Sequence[Step], value: Callable[[Step], float | None]) -> list[tuple[float, Any]]:
    """Two points for each run of equal values."""
    runs = ((level, list(run)) for level, run in groupby(steps, value))
    return [(time.timestamp(), level) for level, run in runs for time in (run[0].start, run[-1].end)]


def _round_ticks(low: float, high: float) -> list[int]:
    """Whole numbers that enclose both."""
    least = max(1, (high - low) / 4)
    size = next(n for n in (m * 10 ** floor(log10(least)) for m in (1, 2, 5, 10)) if n >= least)
    first = floor(low / size)
    return [size * n for n in range(first, max(first + 1, ceil(high / size)) + 1)]


def _value_axis(ticks: Sequence[int]) -> dict[str, Any]:
    return {"range": (ticks[0], ticks[-1]), "y_labels": [{"value": n, "label": f"{n:,}"} for n in ticks]}


def _axes(steps: Sequence[Step], ticks: Sequence[int], zone: tzinfo, width: int) -> dict[str, Any]:
    since, until = steps[0].start, steps[-1].end
    grid = Grid(since, until, width // _PIXELS_PER_TIME_LABEL, zone)
    day = "%Y-%m-%d" if until - since > 180 * DAY else "%b %d"
    # A grid of days keeps the offset that it began with, which summer time may have changed since.
    clock = timezone(since.astimezone(zone).utcoffset() or timedelta()) if grid.width >= DAY else zone
    times = (time.astimezone(clock) for time in grid.edges[1:-1] or [since])
    labels = [
        {"value": t.timestamp(), "label": t.strftime("%H:%M" if t.hour or t.minute else day)} for t in times
    ]
    return _value_axis(ticks) | {"width": width, "x_labels": labels}


def _svg(chart: Any, kind: str, title: str) -> Markup:
    root = fromstring(chart.render())
    for element in list(root.iter()):
        element.tag = element.tag.rpartition("}")[2]  # HTML knows SVG without its namespace
        element.attrib.pop("style", None)  # The page's policy would refuse it.
    for parent in list(root.iter()):
        # A bar's title is its tooltip; any other is the library's name, or a label's position.
        unused = ("defs", "desc") if parent.get("class") in ("bar", "histbar") else ("defs", "desc", "title")
        parent[:] = [child for child in parent if child.tag not in unused]
    root.attrib = {"viewBox": root.attrib["viewBox"], "class": kind, "role": "img", "aria-label": title}
    return Markup(tostring(root, encoding="unicode", method="html"))
