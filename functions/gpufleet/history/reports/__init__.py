"""The reports and views: their names, columns and SQL. No DuckDB here."""

from collections.abc import Callable
from typing import NamedTuple

from gpufleet.config.history import HistorySettings
from gpufleet.errors import UsageError
from gpufleet.history.reports import capacity, figures, listings, sla
from gpufleet.history.reports.question import Question
from gpufleet.history.tables import FLAG, INTEGER, LABELS, MONEY, NAMES, NUMBER, TEXT, TIME, Columns, Type
from gpufleet.support.values import did_you_mean


class Query(NamedTuple):
    sql: str
    """In Athena's dialect."""
    columns: Columns
    """In order. The SQL calls a `label:KEY` column `label_N`."""


def _of(type: Type, names: str) -> Columns:
    return dict.fromkeys(names.split(), type)


_REPORTS: dict[str, tuple[Callable[[Question], str], Columns]] = {
    "gpu-hours": (
        figures.gpu_hours,
        _of(NUMBER, "held_gpu_hours ready_gpu_hours availability coverage uncounted_node_hours")
        | _of(NUMBER, "expected_gpu_hours estimated_gpu_hours"),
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
    "sla": (
        sla.sla,
        _of(TEXT, "cloud account region zone cluster_name group machine_type node_id")
        | {"instance_ids": NAMES}
        | _of(NUMBER, "expected_hours down_hours uptime")
        | {"incidents": INTEGER, "coverage": NUMBER, "outages": NAMES},
    ),
    "reservations": (
        capacity.reservations,
        _of(TEXT, "reservation_id name cloud account region gpu_model owner")
        | _of(NUMBER, "reserved_gpu_hours used_gpu_hours unused_gpu_hours unused_cost")
        | {"currency": TEXT, "ends_at": TIME, "coverage": NUMBER},
    ),
    "upcoming": (
        capacity.upcoming,
        {"due_at": TIME}
        | _of(TEXT, "kind cloud cluster_name group node_id gpu_model")
        | {"gpus": NUMBER, "stale": FLAG}
        | _of(TEXT, "reservation_id reservation_name")
        | {"idle_gpus": NUMBER, "idle_cost": NUMBER, "currency": TEXT},
    ),
}
_COSTS = {
    "gpu-hours": _of(NUMBER, "cost unpriced_gpu_hours estimated_cost")
    | {"priced_cost": MONEY, "currency": TEXT}
}
"""The columns that rates add."""
_VIEWED_BY = ("day", "cloud", "account", "region", "cluster", "group", "gpu_model", "owner")

REPORTS = {name: tuple(columns) for name, (_, columns) in _REPORTS.items()}
"""Each report's columns. Those of `by` come before them."""


def report_name(word: str) -> str:
    if (name := word.strip().lower().replace("_", "-")) not in REPORTS:
        raise UsageError(f"there is no report {word!r}; {did_you_mean(name, REPORTS)}")
    return name


def report_query(name: str, question: Question) -> Query:
    if name == "upcoming" and question.by:
        raise UsageError("the upcoming report is a list of dates, and cannot be split; leave out `by`")
    if name == "reservations" and (unfit := [key for key in question.by if key in capacity.OF_USERS]):
        raise UsageError(f"a reservation belongs to no {unfit[0]}, so its report cannot be split by one")
    build, columns = _REPORTS[name]
    # An incident has a `kind` of its own.
    keys = ("cluster_kind" if key == "kind" and key in columns else key for key in question.by)
    costs = _COSTS.get(name, {}) if question.settings.rates else {}
    return Query(build(question), dict.fromkeys(keys, TEXT) | columns | costs)


def views(settings: HistorySettings) -> dict[str, Query]:
    """By name. None reads another, and each covers all that is compacted."""

    def report(name: str, *by: str) -> Query:
        return report_query(name, Question(settings, by=by))

    interval = _of(TIME, "valid_from valid_to")
    return {
        "report_gpu_hours": report("gpu-hours", *_VIEWED_BY),
        "report_shortfall": report("shortfall", *_VIEWED_BY),
        "report_reliability": report("reliability", *_VIEWED_BY[:5]),
        "report_incidents": report("incidents"),
        "report_repeat_offenders": report("repeat-offenders"),
        "report_sla": report("sla", "month"),
        "report_reservations": report("reservations", "month"),
        "report_upcoming": report("upcoming"),
        "group_readiness": Query(
            listings.group_readiness(Question(settings)),
            _of(TEXT, "scope cloud cluster_id cluster_name group gpu_model")
            | {"gpus_per_node": NUMBER, "desired_nodes": INTEGER, "ready_nodes": INTEGER}
            | interval
            | {"dt": TEXT},
        ),
        "node_hours": Query(
            listings.node_hours(Question(settings)),
            _of(
                TEXT,
                "scope id cloud account region cluster_id cluster_name group state machine_type gpu_model",
            )
            | {"gpu_count": NUMBER, "purchase_option": TEXT, "owner": TEXT, "labels": LABELS, "held": FLAG}
            | interval
            | {"observed_hours": NUMBER, "dt": TEXT},
        ),
    }
