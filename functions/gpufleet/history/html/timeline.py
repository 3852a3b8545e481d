"""Ready and desired GPUs over time, in a bounded number of steps.

An unobserved cluster counts as it was last known, or before its history as first known. So a gap never looks
like a loss of GPUs; `unobserved` says where the gaps are.
"""

from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from math import ceil
from typing import NamedTuple

from gpufleet.history.queries import History, Rows
from gpufleet.history.reports.figures import readiness
from gpufleet.history.reports.question import Question, Window
from gpufleet.history.tables import timestamp
from gpufleet.support.times import DAY

_MAX_STEPS = 480
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)
_ROUND_WIDTHS = [timedelta(minutes=n) for n in (1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720)]
_MEASURES = ("ready", "wanting", "clusters", "unseen")


class Step(NamedTuple):
    start: datetime
    end: datetime
    ready: float | None
    """An average, like `desired`. None if nothing was observed."""
    desired: float | None
    unobserved: float
    """A share of cluster-time."""


class Grid:
    """Cuts a window, at round times, into about `most` pieces or fewer."""

    def __init__(self, since: datetime, until: datetime, most: int) -> None:
        least = (until - since) / most
        self.width = next((w for w in _ROUND_WIDTHS if w >= least), DAY * ceil(least / DAY))
        self.origin = since - (since - _EPOCH) % self.width
        inner = (self.origin + self.width * n for n in range(1, ceil((until - self.origin) / self.width)))
        self.edges = [since, *inner, until]

    def place(self, time: datetime) -> int:
        return (time - self.origin) // self.width


class Timeline(NamedTuple):
    width: timedelta
    fleet: list[Step]
    clouds: dict[str, list[Step]]


def read_timeline(history: History, since: datetime, until: datetime) -> Timeline:
    since = max(since, _EPOCH)  # Rounding an earlier time down could leave the calendar.
    grid = Grid(since, until, _MAX_STEPS)
    query = _changes(Question((), Window(since, until, until), ()), grid)
    changes = history.sql(query, since.date(), until.date())
    clouds = sorted({row["cloud"] for row in changes})
    by_cloud = {cloud: _steps(grid, [row for row in changes if row["cloud"] == cloud]) for cloud in clouds}
    return Timeline(grid.width, _steps(grid, changes), by_cloud)


def _changes(q: Question, grid: Grid) -> str:
    """For each cloud and step: by how much each measure moves, and that weighted by when in the step."""
    width = grid.width // _MILLISECOND
    sums = (f"sum(side * {m}) AS {m}, sum(side * {m} * (ms % {width})) AS {m}_late" for m in _MEASURES)
    return f"""WITH {readiness(q)},
    known AS (
        SELECT scope, cloud, cluster_id, valid_from AS t0, valid_to AS t1, sum(gpu_count) AS ready
        FROM node_history WHERE {q.days} AND state = 'ready' GROUP BY ALL
        UNION ALL BY NAME
        SELECT scope, cloud, cluster_id, t0, t1, gpus_per_node * (desired_nodes - ready_nodes) AS wanting
        FROM readiness),
    intervals AS (
        SELECT k.* REPLACE (CASE WHEN t0 = known_from THEN {q.since} ELSE t0 END AS t0)
        FROM known k LEFT JOIN baselines b
            ON b.scope = k.scope AND b.cluster_id = k.cluster_id AND b.known_from = k.t0
        UNION ALL BY NAME
        SELECT cloud, valid_from AS t0, valid_to AS t1, 1 AS clusters FROM cluster_history WHERE {q.days}
        UNION ALL BY NAME
        SELECT cloud, greatest(valid_from, started_at) AS t0, least(valid_to, ended_at) AS t1, 1 AS unseen
        FROM cluster_history c JOIN gaps g ON g.scope = c.scope AND g.cluster_id = c.id WHERE {q.days}
            AND started_at < valid_to AND valid_from < coalesce(ended_at, valid_to)
        UNION ALL BY NAME
        SELECT cloud, {q.since} AS t0, known_from AS t1, 1 AS clusters, 1 AS unseen FROM baselines),
    ends AS (
        SELECT *, date_diff('millisecond', {timestamp(grid.origin)},
            CASE WHEN side = 1 THEN greatest(t0, {q.since}) ELSE least(t1, {q.until}) END) AS ms
        FROM intervals, (VALUES (1), (-1)) AS sides (side)
        WHERE greatest(t0, {q.since}) < least(t1, {q.until}))
    SELECT cloud, ms // {width} AS place, {", ".join(sums)} FROM ends GROUP BY ALL"""


def _steps(grid: Grid, changes: Rows) -> list[Step]:
    by_place = defaultdict(list)
    for row in changes:
        by_place[row["place"]].append(row)
    levels, steps = dict.fromkeys(_MEASURES, 0), []
    for place, (start, end) in enumerate(pairwise(grid.edges)):
        zero, areas = grid.origin + grid.width * place, []
        first, last = (start - zero) // _MILLISECOND, (end - zero) // _MILLISECOND
        for measure, level in levels.items():
            moved, late = (sum(row[c] or 0 for row in by_place[place]) for c in (measure, f"{measure}_late"))
            areas.append(level * (last - first) + moved * last - late)
            levels[measure] = level + moved
        steps.append(_step(start, end, last - first, areas))
    return steps


def _step(start: datetime, end: datetime, length: int, areas: Sequence[float]) -> Step:
    ready, wanting, clusters, unseen = areas
    if unseen == clusters:  # This also holds where there was no cluster to observe.
        return Step(start, end, None, None, 1 if clusters else 0)
    return Step(start, end, round(ready / length, 3), round((ready + wanting) / length, 3), unseen / clusters)
