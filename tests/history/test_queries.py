from datetime import UTC, datetime

import pytest
from pydantic import ValidationError

from gpufleet.config.history import HistorySettings
from gpufleet.errors import UsageError
from gpufleet.filters import Filter
from gpufleet.history.queries import REPORTS, History
from gpufleet.history.reports import views
from gpufleet_schemas import Group
from tests.history.story import DAY, HOUR, START, Story

RATE = {"gpu_model": "H100", "per_gpu_hour": 1}
ODD_TEXT = 'it\'s "odd"; -- ? k -> max_by( \\ é'


@pytest.fixture(scope="module")
def past(tmp_path_factory):
    """Two days, the first compacted. One node fails twice and is replaced; then another takes its address."""
    story = Story(tmp_path_factory.mktemp("past") / "it's [a] dt=store")
    site = story.site(interval=12 * HOUR)
    cluster, [story.node, story.other] = site.add_cluster("train", labels={"team": "red", ODD_TEXT: ODD_TEXT})
    site.add_group(cluster, "small", 1, "L4", 1)
    site.sync()
    site.flap(story.node, 3, after=6 * HOUR)
    story.address = site.records[story.node].private_ip
    site.change(story.node, state="ready", instance_id="i-new", private_ip="10.9.9.9")
    site.sync(6 * HOUR)
    story.compact()
    site.change(
        story.other, private_ip=story.address, maintenance_at=START + 5 * DAY, labels={"team": "blue"}
    )
    site.change(site.of(Group)[0].id, capacity_ends_at=START + 20 * DAY)
    site.sync(12 * HOUR)
    site.sync(12 * HOUR)
    return story


def pick(rows, *columns):
    return [tuple(row[column] for column in columns) for row in rows]


def test_labels_count_as_they_were_and_a_nodes_own_come_before_its_clusters(past):
    rows = past.history().report("gpu-hours", START, by="label:team")
    assert pick(rows, "label:team", "held_gpu_hours") == [("blue", 8 * 12), ("red", 17 * 48 - 8 * 12)]


def test_a_label_key_or_a_text_to_find_stays_text(past):
    [row] = past.history().report("reliability", START, by=[f"label:{ODD_TEXT}"])
    assert (row[f"label:{ODD_TEXT}"], row["incidents"]) == (ODD_TEXT, 2)
    assert past.history().find(ODD_TEXT) == []


def test_the_most_specific_rate_applies_and_an_unpriced_gpu_makes_the_cost_unknown(past):
    rates = [
        {"gpu_model": "h100", "per_gpu_hour": 9},
        {"gpu_model": "H100", "cloud": "aws", "per_gpu_hour": 2.5},
        {"gpu_model": "L4", "cloud": "gcp", "per_gpu_hour": 1},
    ]
    history = History(past.ledger, HistorySettings(rate=rates), past.now)
    rows = history.report("gpu-hours", START, by=["gpu-model"]) + history.report("gpu-hours", START)
    assert pick(rows, "cost", "unpriced_gpu_hours") == [(16 * 48 * 2.5, 0), (None, 48), (None, 48)]


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"retention": "6m"}, "at least"),
        ({"rate": [{"gpu_model": "H100", "per_gpu_hour": -1}]}, "greater than"),
        ({"rate": [{"gpu_model": "H100'", "per_gpu_hour": 1}]}, "pattern"),
        ({"rate": [{"gpu_model": model, "per_gpu_hour": 1} for model in ("H100", "h100")]}, "two rates"),
        ({"rate": [RATE | {"until": "2027-02"}, RATE | {"since": "2027-01-15"}]}, "two rates for one time"),
        ({"rate": [RATE | {"since": "2027-02", "until": "2027-01-15"}]}, "not after its `since`"),
        ({"rate": [RATE | {"since": "last month"}]}, "not a date"),
        ({"rate": [RATE | {"cloud": "gpc"}]}, "did you mean 'gcp'"),
        ({"rate": [RATE | {"purchase_option": "reservd"}]}, "did you mean 'reserved'"),
        ({"timezone": "berlin"}, "did you mean 'Europe/Berlin'"),
        ({"timezone": "localtime"}, "not a time zone"),
        ({"currency": "$"}, "pattern"),
        ({"owners": {"a": "b", "b": "c"}}, "renamed too"),
    ],
)
def test_bad_settings_are_refused(settings, complaint):
    with pytest.raises(ValidationError, match=complaint):
        HistorySettings(**settings)


def test_find_gives_the_life_of_every_node_that_had_an_address_and_marks_when(past):
    rows = past.history().find(past.address)
    assert pick(rows, "id", "event", "matches") == [
        *(
            (past.node, name, True)
            for name in ("sync.baseline", "node.failed", "node.recovered", "node.failed")
        ),
        (past.node, "node.replaced", False),
        (past.other, "sync.baseline", False),
        (past.other, "node.changed", True),
    ]
    assert pick(rows[-2:], "valid_from", "valid_to") == [
        (START, START + 36 * HOUR),
        (START + 36 * HOUR, None),
    ]


def test_diff_shows_the_net_change_between_two_times(past):
    history = past.history()
    assert history.diff(START, START + 12 * HOUR) == []
    [row] = history.diff(START, START + DAY)
    assert (row["change"], row["id"], list(row["changes"])) == (
        "changed",
        past.node,
        ["instance_id", "private_ip"],
    )
    assert [row["change"] for row in history.diff(START - HOUR, START)] == ["added"] * 6


def test_a_node_that_failed_twice_is_a_repeat_offender(past):
    [row] = past.history().report("repeat-offenders")
    assert tuple(row) == REPORTS["repeat-offenders"]
    assert (row["node_id"], row["incidents"], row["lost_gpu_hours"]) == (past.node, 2, 8 * 12)
    assert past.history().report("repeat-offenders", START + 7 * HOUR) == []


def test_upcoming_looks_ahead(past):
    rows = past.history().report("upcoming")
    assert pick(rows, "kind", "gpus", "due_at") == [
        ("maintenance", 8, START + 5 * DAY),
        ("capacity_ends", 16, START + 20 * DAY),
    ]
    assert past.history().report("upcoming", until="7d") == rows[:1]


def test_a_read_holds_for_one_interval_until_the_next_comes_and_the_future_is_no_gap(past):
    end = past.now
    history = past.history(end + DAY)
    [row] = history.report("gpu-hours", end, end + 30 * DAY)
    assert (row["held_gpu_hours"], row["coverage"]) == (17 * 12, 0.5)
    history = past.history(end + 2 * DAY)
    assert [history.at(end + hours * HOUR)[0][1] for hours in (11, 12)] == [False, True]


def test_an_incident_seen_at_this_very_moment_is_reported(story):
    site = story.site()
    _, [node, _] = site.add_cluster("train")
    site.sync()
    site.flap(node, 1)
    assert pick(story.history().report("incidents"), "node_id", "closed_at") == [(node, None)]


def test_an_empty_store_has_no_figures_and_is_not_created(story):
    history = story.history(START)
    assert list(history.report("gpu-hours")[0].values()) == [None] * 7
    assert history.at("1d") == history.sql("SELECT * FROM nodes") == []
    assert not story.folder.exists()


def test_each_view_has_the_columns_it_declares_and_agrees_with_the_report(past):
    declared = {
        (name, c, type.duckdb)
        for name, view in views(past.settings).items()
        for c, type in view.columns.items()
    }
    found = past.history().sql("SELECT table_name, column_name, data_type FROM information_schema.columns")
    assert {tuple(row.values()) for row in found if row["table_name"] in views(past.settings)} == declared
    [sums] = past.history(past.now + DAY).sql(
        """SELECT (SELECT sum(held_gpu_hours) FROM report_gpu_hours),
            (SELECT sum(gpu_count * observed_hours) FROM node_hours WHERE held)"""
    )
    assert list(sums.values()) == [17 * 60] * 2


@pytest.mark.parametrize(
    "glob",
    ["tr?in", "t[q-s]*", "t[!r]*", "t[z-a]*", "t[[r]ain", "t[^r]ain", "[]t]rain", "tr…n", "t.*", "[*", "'*"],
)
def test_a_glob_chooses_in_a_report_what_it_does_in_a_listing(past, glob):
    wanted = Filter.of({"cluster": glob})
    assert len(past.history().report("incidents", wanted=wanted)) == 2 * wanted.clusters.allow("train")


def test_sql_returns_plain_values_with_times_in_utc(past):
    [row] = past.history().sql(
        "SELECT [TIMESTAMPTZ '2027-01-01 01:00:00+01'] AS a, 1.5 AS a, DATE '2027-01-01' AS b"
    )
    assert row == {"a": [datetime(2027, 1, 1, tzinfo=UTC)], "a_1": 1.5, "b": START.date()}
    assert type(row["a_1"]) is float


def test_questions_write_nothing_to_the_store(past):
    before = past.ledger.objects.entries("")
    past.history().sql("SELECT count(*) FROM node_history, events, nodes")
    past.history().at(START + HOUR)
    assert past.ledger.objects.entries("") == before


@pytest.mark.parametrize(
    ("sql", "complaint"),
    [
        ("SELECT * FROM nodez", "did you mean 'nodes'"),
        ("SELECT stat FROM nodes", "state"),
        ("SELEC 1", "syntax error"),
        ("", "one SELECT"),
        ("SELECT '\udcff'", "not valid UTF-8"),
        ("DELETE FROM nodes", "read-only"),
        ("SELECT 1; SELECT 2", "one SELECT"),
        ("COPY nodes TO '{folder}/out.csv'", "read-only"),
        ("SELECT * FROM read_text('{folder}/mine.txt')", "not files or the network"),
        ("SELECT * FROM read_csv('{server}/fleet-bucket/x.csv')", "not files or the network"),
    ],
)
def test_sql_that_is_wrong_writes_or_reaches_out_is_refused(past, tmp_path, request, sql, complaint):
    (tmp_path / "mine.txt").write_text("private")
    server = request.getfixturevalue("backplane").endpoint if "{server}" in sql else None
    with pytest.raises(UsageError, match=complaint):
        past.history().sql(sql.format(folder=tmp_path, server=server))
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"name": "gpu-hour"}, "did you mean 'gpu-hours'"),
        ({"name": "shortfall", "by": ["clusters"]}, "did you mean 'cluster'"),
        ({"name": "shortfall", "by": ["label:"]}, "label:KEY"),
        ({"name": "shortfall", "since": "1d", "until": "2d"}, "after its end"),
        ({"name": "shortfall", "since": "soon"}, "not a time"),
        ({"name": "upcoming", "by": ["cloud"]}, "cannot be split"),
    ],
)
def test_a_bad_report_is_refused_with_advice(past, arguments, complaint):
    with pytest.raises(UsageError, match=complaint):
        past.history().report(**arguments)
