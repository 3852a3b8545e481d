"""The reports and views: their names, columns and SQL. No DuckDB here."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gpufleet.config.history import Rate
from gpufleet.errors import UsageError
from gpufleet.history.reports import figures, listings
from gpufleet.history.reports.question import Question, Window, parse_dimensions
from gpufleet.history.tables import FLAG, INTEGER, LABELS, NUMBER, TEXT, TIME, Columns, Type
from gpufleet.support.values import did_you_mean


class Query(NamedTuple):
    sql: str
    """Athena's dialect. DuckDB runs `for_duckdb`, once `element_at` gives a map's value."""
    parameters: tuple[str, ...]
    """A label key for each `?`."""
    columns: Columns
    """In order. The SQL calls a `label:KEY` column `label_N`."""

    @property
    def for_duckdb(self) -> str:
        """The two dialects have no way in common to write a lambda."""
        return self.sql.replace("typed -> ", "lambda typed: ")


def _of(type: Type, names: str) -> Columns:
    return dict.fromkeys(names.split(), type)


_REPORTS: dict[str, tuple[Callable[[Question], str], Columns]] = {
    "gpu-hours": (
        figures.gpu_hours,
        _of(NUMBER, "held_gpu_hours ready_gpu_hours availability coverage uncounted_node_hours"),
    ),
    "shortfall": (figures.shortfall, _of(NUMBER, "shortfall_gpu_hours coverage")),
    "reliability": (
        figures.reliability,
        _of(INTEGER, "incidents")
        | _of(NUMBER, "ready_node_days incidents_per_1000_node_days")
        | _of(NUMBER, "repair_minutes_median repair_minutes_p90 coverage"),
    ),
    "incidents": (
        listings.incidents,
        _of(TEXT, "incident_id kind cloud cluster_name node_id instance_id replacement_instance_id reason")
        | _of(TIME, "opened_at closed_at")
        | _of(NUMBER, "repair_minutes lost_gpu_hours"),
    ),
    "repeat-offenders": (
        listings.repeat_offenders,
        _of(TEXT, "cloud cluster_name node_id physical_host_id")
        | _of(INTEGER, "incidents machines")
        | {"lost_gpu_hours": NUMBER, "last_opened_at": TIME, "last_reason": TEXT},
    ),
    "upcoming": (
        listings.upcoming,
        {"due_at": TIME}
        | _of(TEXT, "kind cloud cluster_name group node_id gpu_model")
        | {"gpus": NUMBER, "stale": FLAG},
    ),
}
_COST = _of(NUMBER, "cost unpriced_gpu_hours")
_VIEWED_BY = ("day", "cloud", "account", "region", "cluster", "group", "gpu_model", "owner")

REPORTS = {name: tuple(columns) for name, (_, columns) in _REPORTS.items()}
"""Each report's columns. Those of `by` come before them, and rates add two to `gpu-hours`."""


def report_name(word: str) -> str:
    if (name := word.strip().lower().replace("_", "-")) not in REPORTS:
        raise UsageError(f"there is no report {word!r}; {did_you_mean(name, REPORTS)}")
    return name


def report_query(
    name: str, window: Window | None, by: Iterable[str] | str = (), rates: Iterable[Rate] = ()
) -> Query:
    """With no window, the report covers all that is compacted."""
    name, question = report_name(name), Question(parse_dimensions(by), window, rates)
    if name == "upcoming" and question.by:
        raise UsageError("the upcoming report is a list of dates, and cannot be split; leave out `by`")
    build, columns = _REPORTS[name]
    sql, slot = build(question), re.compile(r"<(label_\d+)>")
    return Query(
        slot.sub("?", sql),
        tuple(question.labels[column] for column in slot.findall(sql)),
        dict.fromkeys(question.by, TEXT)
        | columns
        | (_COST if name == "gpu-hours" and question.rates else {}),
    )


def views(rates: Iterable[Rate] = ()) -> dict[str, Query]:
    """By name. None has parameters or reads another, and each covers all that is compacted."""
    everything = Question((), None, ())
    interval = _of(TIME, "valid_from valid_to")
    return {
        "report_gpu_hours": report_query("gpu-hours", None, _VIEWED_BY, rates),
        "report_shortfall": report_query("shortfall", None, _VIEWED_BY),
        "report_reliability": report_query("reliability", None, _VIEWED_BY[:5]),
        "report_incidents": report_query("incidents", None),
        "report_repeat_offenders": report_query("repeat-offenders", None),
        "report_upcoming": report_query("upcoming", None),
        "group_readiness": Query(
            listings.group_readiness(everything),
            (),
            _of(TEXT, "scope cloud cluster_id cluster_name group gpu_model")
            | {"gpus_per_node": NUMBER, "desired_nodes": INTEGER, "ready_nodes": INTEGER}
            | interval
            | {"dt": TEXT},
        ),
        "node_hours": Query(
            listings.node_hours(everything),
            (),
            _of(
                TEXT,
                "scope id cloud account region cluster_id cluster_name group state machine_type gpu_model",
            )
            | {"gpu_count": NUMBER, "purchase_option": TEXT, "owner": TEXT, "labels": LABELS, "held": FLAG}
            | interval
            | {"observed_hours": NUMBER, "dt": TEXT},
        ),
    }
