"""`events` and `sql` print as they go, and Ctrl-C ends them quietly."""

import json
import signal
import time
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from gpufleet.delivery.filter import EventFilter
from gpufleet.model.scope import Scope
from gpufleet.store.layout import head_key
from tests.faults.commands import finished, started, wait_until

FOLDERS = ["b1gsimulated00000001", "b1gsimulated00000002"]
ENDLESS = "SELECT range AS n FROM range(1000000000000)"


@pytest.fixture
def two_scopes(harness_for, world):
    clusters = [
        world.add_cluster("yandex", name, 2, account=folder, labels={"team": name})
        for name, folder in zip(("plain", 'café "x"'), FOLDERS, strict=True)
    ]
    harness = harness_for("yandex")
    harness.configure({"folders": FOLDERS})
    began, events = world.now, harness.events()
    for change in (world.fail, world.recover) * 2:
        for cluster in clusters:
            change(cluster.nodes[0])
        events += harness.events()
    return harness.fleet, began, sorted(events, key=lambda e: (e.time, e.source, e.sequence))


def test_events_of_several_scopes_come_oldest_first(two_scopes):
    fleet, began, events = two_scopes
    log = fleet.event_log(began)
    assert next(log.stream()) == events[0]
    assert log.read() == events, "a stream that was left unfinished counts as unread"
    assert log.read() == []


@pytest.mark.parametrize(
    "keys",
    [
        {"events": ["alerts"]},
        {"events": ["node.*"], "min_severity": "warning"},
        {"min_severity": "warning"},
        {"clusters": ["plain"], "clouds": ["yandex"]},
        {"owners": ['café "x"']},
    ],
    ids=str,
)
def test_skipping_before_parsing_loses_no_wanted_event(two_scopes, keys):
    fleet, began, events = two_scopes
    matching = EventFilter.model_validate(keys)
    wanted = list(filter(matching.matches, events))
    assert 0 < len(wanted) < len(events)
    assert fleet.events(began, matching=matching) == wanted


def test_rows_of_several_pages_are_whole_in_every_format(gpufleet, harness_for):
    harness_for("yandex").events()
    query = "SELECT range AS n FROM range(2500)"
    assert json.loads(gpufleet("sql", query, "-o", "json").out) == [{"n": n} for n in range(2500)]
    assert gpufleet("sql", query, "-o", "csv").out.split() == ["n", *map(str, range(2500))]
    assert gpufleet("sql", query).out.split() == ["N", *(f"{n:,}" for n in range(2500))]


def test_a_query_for_zoned_times_may_end_in_a_semicolon_and_a_comment(harness_for):
    query = "SELECT TIMESTAMPTZ '2027-01-01 01:00+01' AS t, 'it''s' AS t; -- done"
    assert harness_for("yandex").fleet.sql(query) == [{"t": datetime(2027, 1, 1, tzinfo=UTC), "t_1": "it's"}]


@pytest.mark.parametrize(
    ("query", "output"),
    [
        (ENDLESS, "table"),
        (ENDLESS, "json"),
        (ENDLESS, "csv"),
        (f"SELECT sum(hash(n)) FROM ({ENDLESS})", None),
    ],
)
def test_ctrl_c_ends_a_query_quietly_and_leaves_no_files(harness_for, tmp_path, monkeypatch, query, output):
    harness, scratch = harness_for("yandex"), tmp_path / "scratch"
    harness.events()
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    with started(harness, "sql", query, "-o", output or "table") as process:
        if output:
            assert len(process.stdout.read(100_000)) == 100_000
        else:
            wait_until(lambda: any(scratch.iterdir()), process)
            time.sleep(1)
        process.send_signal(signal.SIGINT)
        done = finished(process)
    assert (done.returncode, done.stderr, list(scratch.iterdir())) == (130, "", [])


def test_follow_names_a_damaged_scope_once_and_goes_on(gpufleet, harness_for, world, tmp_path, monkeypatch):
    sound, damaged = (world.add_cluster("yandex", f"in-{each}", 1, account=each) for each in FOLDERS)
    harness = harness_for("yandex")
    harness.configure({"folders": FOLDERS})
    harness.events(minutes=0)
    head = tmp_path / ".gpufleet" / head_key(Scope("yandex", damaged.account, None))
    whole = head.read_bytes()
    head.write_bytes(b"{")

    def fail_a_node():
        world.fail(sound.nodes[0])
        harness.sync_all(minutes=1)

    steps = [fail_a_node, lambda: head.write_bytes(whole), lambda: signal.raise_signal(signal.SIGINT)]
    monkeypatch.setattr("gpufleet.cli.events.time", SimpleNamespace(sleep=lambda _: steps.pop(0)()))
    ran = gpufleet("events", "--follow", "-o", "csv", "--columns", "event")
    assert (ran.code, ran.out.split()) == (130, ["event", "node.failed", "cluster.incident"]), ran.err
    assert ran.err.count(f"yandex/{damaged.account} is not being followed") == 1
