"""Ready and expected GPUs over time, in a bounded number of steps.

An unobserved cluster counts as its estimates do: as it was last known, or before its history as first known.
So a gap never looks like a loss of GPUs; `unobserved` says where the gaps are.
"""

from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta, tzinfo
from itertools import pairwise
from math import ceil
from typing import NamedTuple

from gpufleet.history.queries import History, Rows
from gpufleet.history.reports import intervals
from gpufleet.history.reports.intervals import END, START, WANTS, WITHIN_SPANS
from gpufleet.history.reports.question import Question
from gpufleet.history.tables import timestamp
from gpufleet.support.times import DAY

_MAX_STEPS = 480
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)
_ROUND_WIDTHS = [timedelta(minutes=n) for n in (1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720)]
_MEASURES = {
    "ready": "m.role = 'held' AND m.state = 'ready'",
    "expected": "true",
    "unseen": "NOT s.is_observed",
}
"""Which members each counts."""


class Step(NamedTuple):
    start: datetime
    end: datetime
    ready: float | None
    """An average, like `expected`. None if nothing was observed."""
    expected: float | None
    unobserved: float
    """A share of the expected GPUs."""


class Grid:
    """Cuts a window, at round times on the zone's clock, into about `most` pieces or fewer."""

    def __init__(self, since: datetime, until: datetime, most: int, zone: tzinfo) -> None:
        least = (until - since) / most
        self.width = next((w for w in _ROUND_WIDTHS if w >= least), DAY * ceil(least / DAY))
        offset = since.astimezone(zone).utcoffset() or timedelta()
        self.origin = since - (since + offset - _EPOCH) % self.width
        inner = (self.origin + self.width * n for n in range(1, ceil((until - self.origin) / self.width)))
        self.edges = [since, *inner, until]

    def place(self, time: datetime) -> int:
        return (time - self.origin) // self.width


class Timeline(NamedTuple):
    width: timedelta
    fleet: list[Step]
    clouds: dict[str, list[Step]]


def read_timeline(history: History, q: Question) -> Timeline:
    """The question's window must have history."""
    window = q.window
    assert window and window.began
    since = max(window.since, _EPOCH)  # Rounding an earlier time down could leave the calendar.
    until = max(min(window.until, window.horizon), since + _MILLISECOND)
    grid = Grid(since, until, _MAX_STEPS, q.settings.zone)
    changes, began = history.rows_within(window, _changes(q, grid)), window.began
    clouds = sorted({row["cloud"] for row in changes})
    by_cloud = {
        name: _steps(grid, [row for row in changes if row["cloud"] == name], began) for name in clouds
    }
    return Timeline(grid.width, _steps(grid, changes, began), by_cloud)


def _changes(q: Question, grid: Grid) -> str:
    """For each cloud and step: by how much each measure moves, and that weighted by when in the step."""
    width = grid.width // _MILLISECOND
    gpus = "m.members * CAST(m.gpu_count AS decimal(18, 8))"
    levels = (f"CASE WHEN {counts} THEN {gpus} ELSE 0 END AS {name}" for name, counts in _MEASURES.items())
    # In millionths of a GPU, so that what is added and later taken away leaves exactly nothing.
    whole = "side * CAST(1e6 * {} AS hugeint)"
    sums = (
        f"sum({whole.format(name)}) AS {name}, sum({whole.format(name)} * (ms % {width})) AS {name}_late"
        for name in _MEASURES
    )
    return f"""WITH {intervals.spans(q)},
    {intervals.members(q)},
    ends AS (
        SELECT s.cloud, side, {", ".join(levels)}, date_diff(
            'millisecond', {timestamp(grid.origin)}, CASE WHEN side = 1 THEN {START} ELSE {END} END) AS ms
        FROM members m {WITHIN_SPANS}, (VALUES (1), (-1)) AS sides (side)
        WHERE m.gpu_count > 0 AND (m.role <> 'unfilled' OR {WANTS}) AND {q.allows()})
    SELECT cloud, ms // {width} AS place, {", ".join(sums)} FROM ends GROUP BY ALL"""


def _steps(grid: Grid, changes: Rows, began: datetime) -> list[Step]:
    by_place = defaultdict(list)
    for row in changes:
        by_place[row["place"]].append(row)
    levels, steps = dict.fromkeys(_MEASURES, 0), []
    for place, (start, end) in enumerate(pairwise(grid.edges)):
        zero, areas = grid.origin + grid.width * place, []
        first, last = (start - zero) // _MILLISECOND, (end - zero) // _MILLISECOND
        for measure, level in levels.items():
            moved, late = (sum(row[c] for row in by_place[place]) for c in (measure, f"{measure}_late"))
            areas.append(level * (last - first) + moved * last - late)
            levels[measure] = level + moved
        steps.append(_step(start, end, last - first, areas, end <= began))
    return steps


def _step(start: datetime, end: datetime, length: int, areas: Sequence[int], is_before_history: bool) -> Step:
    ready, expected, unseen = areas
    if unseen == expected:  # This also holds where there was no GPU to observe.
        return Step(start, end, None, None, 1 if expected or is_before_history else 0)
    return Step(
        start, end, round(ready / length / 1e6, 3), round(expected / length / 1e6, 3), unseen / expected
    )
