"""Every table, view, report and documented query gives on Trino what it gives on DuckDB."""

import re
from datetime import date, timedelta

import pytest

from gpufleet.history.reports import REPORTS, report_query, views
from gpufleet.history.reports.question import DIMENSIONS, Window
from gpufleet.history.tables import TABLES
from tests.infra.synth import ROOT

SPLITS = [(), *((name,) for name in (*DIMENSIONS, "label:team")), ("day", "owner", "label:cost centre's")]
QUESTIONS = [(name, by) for name in REPORTS for by in SPLITS if name != "upcoming" or not by]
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


@pytest.mark.parametrize("name", [*TABLES, *views()])
def test_a_table_or_view_has_the_same_columns_and_rows(athena, fleet, name):
    theirs, ours = (run(f'SELECT * FROM "{name}"') for run in (athena, fleet.sql))
    assert_same_in_any_order(theirs, ours)
    assert list(theirs[0]) == list(ours[0])


@pytest.mark.parametrize(("name", "by"), QUESTIONS, ids=[" ".join([name, *by]) for name, by in QUESTIONS])
def test_a_report_has_the_same_rows_in_the_same_order(athena, fleet, start, name, by):
    # From before the history to within its last gap, or for `upcoming`, far beyond.
    since, until = start - timedelta(minutes=90), start + timedelta(hours=240 if name == "upcoming" else 67)
    query = report_query(name, Window(since, until, fleet.now()), by, fleet.config.rates)
    ours = fleet.report(name, since, until, list(by))
    assert comparable(athena(query.sql, query.parameters)) == comparable(ours)
    assert ours or (name == "repeat-offenders" and by)  # a split can part a node's two incidents


@pytest.mark.parametrize("example", EXAMPLES)
def test_a_documented_query_has_the_same_answer(athena, fleet, start, example):
    shift = start.date() - date(2027, 1, 1)  # the examples' days become the history's
    sql = re.sub(r"\d{4}-\d\d-\d\d", lambda day: str(date.fromisoformat(day[0]) + shift), EXAMPLES[example])
    sql = sql.replace("image_id) > 1", "image_id) > 0")  # a simulated cloud has only one image
    assert_same_in_any_order(athena(sql), fleet.sql(sql))
