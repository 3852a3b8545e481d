"""Every table, view, report and documented query gives on Trino what it gives on DuckDB."""

import math
import re
from datetime import date, timedelta

import pytest

from gpufleet.config.history import HistorySettings
from gpufleet.history.reports import REPORTS, views
from gpufleet.history.tables import TABLES
from tests.infra.synth import ROOT

# Each query takes Trino seconds to plan, so these have every dimension and filter between them.
ASKED = {
    "whole": ((), {}),
    "by time": (("day", "week", "month", "owner", "label:cost centre's", "label:TEAM"), {}),
    "by place": (
        ("cloud", "account", "region", "zone", "kind", "gpu_model", "machine_type", "purchase_option"),
        {},
    ),
    "by member": (("cluster", "group", "node"), {}),
    "filtered": (
        (),
        {
            "cloud": "aws",
            "account": "*",
            "region": "US-*",
            "cluster": "t[q-s]a?n",
            "group": "[!l]*",
            "node": "i-*",
        }
        | {"kind": "*", "gpu_model": "h100"},
    ),
    "reserved": ((), {"cluster": "train", "kind": "*"}),
    "owned": (("cluster",), {"owner": "research", "label": {"Team": "*"}, "state": ["ready", "failed"]}),
}
UNFIT = {
    "upcoming": [name for name, (by, _) in ASKED.items() if by] + ["filtered"],
    "reservations": ["by member", "filtered", "owned"],
}
QUESTIONS = [(name, asked) for name in REPORTS for asked in ASKED if asked not in UNFIT.get(name, ())]
EXAMPLES = {
    f"{page}-{number}": sql
    for page in ("athena.md", "history.md")
    for number, sql in enumerate(re.findall(r"```sql\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S), 1)
}


def comparable(rows):
    """The engines add floats in different orders, and list a map's keys in different orders."""

    def plain(value):
        if isinstance(value, dict):
            return sorted(value.items())
        if isinstance(value, float) and math.isnan(value):
            return "NaN"
        return float(f"{value:.10g}") if type(value) in (int, float) else value

    return [[plain(value) for value in row.values()] for row in rows]


def assert_same_in_any_order(theirs, ours):
    assert ours, "a comparison of nothing proves nothing"
    assert sorted(comparable(theirs), key=repr) == sorted(comparable(ours), key=repr)


def test_the_history_has_what_makes_reports_hard(athena):
    [found] = athena(
        """SELECT (SELECT count(ended_at) FROM gaps) AS ended_gaps,
            (SELECT count_if(ended_at IS NULL) FROM gaps) AS open_gaps,
            (SELECT count_if(date(started_at) < date(ended_at)) FROM gaps) AS gaps_over_midnight,
            count_if(date(opened_at) < date(closed_at)) AS incidents_over_midnight,
            count_if(closed_at IS NULL) AS open_incidents
        FROM incidents"""
    )
    assert all(found.values()), found


@pytest.mark.parametrize("name", [*TABLES, *views(HistorySettings())])
def test_a_table_or_view_has_the_same_columns_and_rows(athena, fleet, name):
    theirs, ours = (run(f'SELECT * FROM "{name}"') for run in (athena, fleet.sql))
    assert_same_in_any_order(theirs, ours)
    assert list(theirs[0]) == list(ours[0])


@pytest.mark.parametrize(("name", "asked"), QUESTIONS)
def test_a_report_has_the_same_rows_in_the_same_order(athena, fleet, start, name, asked):
    # From before the history to within its last gap, or for `upcoming`, far beyond.
    since, until = start - timedelta(minutes=90), start + timedelta(hours=240 if name == "upcoming" else 67)
    by, filters = ASKED[asked]
    ours = fleet.report(name, since, until, by, **filters)
    assert comparable(athena(ours.query.sql)) == comparable(ours)
    assert ours or (name == "repeat-offenders" and asked != "whole")  # Only one node has two incidents.


@pytest.mark.parametrize("example", EXAMPLES)
def test_a_documented_query_has_the_same_answer(athena, fleet, start, example):
    shift = start.date() - date(2027, 1, 1)  # the examples' days become the history's
    sql = re.sub(r"\d{4}-\d\d-\d\d", lambda day: str(date.fromisoformat(day[0]) + shift), EXAMPLES[example])
    sql = sql.replace("image_id) > 1", "image_id) > 0")  # a simulated cloud has only one image
    assert_same_in_any_order(athena(sql), fleet.sql(sql))
