"""All that the page shows, read from the history."""

from collections.abc import Callable
from datetime import datetime
from typing import Any, NamedTuple

from gpufleet.history.figures import HELD
from gpufleet.history.html.timeline import Timeline, read_timeline
from gpufleet.history.literals import text, timestamp
from gpufleet.history.queries import History, Rows
from gpufleet.support.threads import run_each

_PARALLEL_QUERIES = 3


class Facts(NamedTuple):
    hours: dict[str, Any]
    shortfall: dict[str, Any]
    reliability: dict[str, Any]
    hours_by_model: Rows
    gpus_at_end: Rows
    incidents: Rows
    timeline: Timeline


def read_facts(history: History, since: datetime, until: datetime) -> Facts | None:
    """None if no cluster was observed in the window."""
    [hours] = history.report("gpu-hours", since, until)
    if not hours["coverage"]:
        return None
    [newest] = history.sql("SELECT max(as_of) AS time FROM scopes")
    end = min(until, newest["time"])
    gpus = f"""SELECT cloud, gpu_model, sum(gpu_count) AS held,
            sum(CASE WHEN state = 'ready' THEN gpu_count ELSE 0 END) AS ready
        FROM node_history WHERE dt = {text(end.date())} AND {HELD} AND gpu_count > 0
            AND valid_from <= {timestamp(end)} AND {timestamp(end)} < valid_to
        GROUP BY ALL ORDER BY held DESC, cloud, gpu_model"""
    readers: list[Callable[[], Any]] = [
        lambda: history.report("shortfall", since, until)[0],
        lambda: history.report("reliability", since, until)[0],
        lambda: history.report("gpu-hours", since, until, ["cloud", "gpu_model"]),
        lambda: history.sql(gpus, end.date(), end.date()),
        lambda: history.report("incidents", since, until),
        lambda: read_timeline(history, since, end),
    ]
    return Facts(hours, *run_each(lambda read: read(), readers, _PARALLEL_QUERIES))
