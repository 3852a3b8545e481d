"""Guarantees 8 and 9: any one object is lost, the other scope answers, and a repair brings all back."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from gpufleet.errors import PartialAnswerError
from gpufleet.store.chain import ChainReader, replayed
from gpufleet_sim.world import World
from tests.faults.commands import files_in, in_this_process

WEEK, YEAR = timedelta(days=7), timedelta(days=365)


@pytest.fixture
def world():
    """Behind the real clock, which the command line uses."""
    return World(seed=1, now=datetime.now(UTC).replace(microsecond=0) - timedelta(hours=2))


@pytest.fixture
def store(tmp_path):
    return tmp_path / ".gpufleet"


@pytest.fixture
def rig(harness_for, world, backplane):
    """Two scopes. Yandex's has four change sets, two of them compacted, and an open incident."""
    cluster = world.add_cluster("yandex", "train", 6)
    world.add_cluster("gcp", "other", 2)
    backplane.buses.add("fleet")
    rig = harness_for("yandex", "gcp", bus="fleet", shortfall_after="1d")
    rig.cluster = cluster
    rig.events()
    world.fail(cluster.nodes[0])
    rig.events()
    rig.fleet.compact()
    for size in (7, 8):
        world.resize(cluster, size)
        rig.events()
    return rig


def of_yandex(store, kind):
    return sorted(path for path in (store / kind / "yandex").rglob("*") if path.is_file())


def head_of(rig):
    return next(head for head in rig.fleet.ledger.heads() if head.where.cloud == "yandex")


def ruin(path, how):
    path.unlink() if how == "deleted" else path.write_bytes(b"ruined")


def mend(rig, store):
    before = files_in(store)
    assert [fault.mended for fault in rig.fleet.repair()].count(False) > 0
    assert files_in(store) == before
    faults = rig.fleet.repair(apply=True)
    assert faults and all(fault.mended for fault in faults)
    assert rig.fleet.repair() == []
    return faults


@pytest.mark.parametrize("how", ["deleted", "corrupt"])
@pytest.mark.parametrize(
    ("kind", "place"),
    [("heads", 0), ("snapshots", 0), ("snapshots", -1), *(("changes", place) for place in range(4))],
)
def test_any_one_object_is_mended_and_the_scope_carries_on(rig, store, kind, place, how):
    nodes, events, head = rig.fleet.nodes(), rig.fleet.events("1d", rig.world.now + YEAR), head_of(rig)
    ruin(of_yandex(store, kind)[place], how)
    mend(rig, store)
    assert [path.read_bytes() for path in store.glob("damaged/**/*.*")] == [b"ruined"] * (how == "corrupt")
    assert rig.fleet.nodes() == nodes
    assert [e.id for e in rig.fleet.events("1d", rig.world.now + YEAR)] == [e.id for e in events]
    assert [e.incident for e in head_of(rig).health.incidents] == [e.incident for e in head.health.incidents]
    assert head_of(rig).health.alerts == head.health.alerts
    assert rig.names() == []

    rig.world.fail(rig.cluster.nodes[1])
    assert int(rig.events()[0].sequence) > head.chain.last_event
    ledger, head = rig.fleet.ledger, head_of(rig)
    change_sets = list(ChainReader(ledger, head).newest_first())[::-1]
    whole = replayed(ledger.contents(head.chain.baseline), change_sets).snapshot
    assert [r.record() for held in whole.values() for r in held] == [
        r.record() for held in ledger.snapshot(head).values() for r in held
    ]
    assert head.unpublished() == 0
    rig.fleet.compact()
    [hours] = [row for row in rig.fleet.report("gpu-hours", "20m", by="cloud") if row["cloud"] == "yandex"]
    assert (hours["coverage"] < 0.99) == (kind == "changes" and place > 1)


@pytest.mark.parametrize(
    "command",
    [
        ["nodes"],
        ["nodes", "--at", "112m"],
        ["status"],
        ["events"],
        ["report", "gpu-hours", "--by", "cloud"],
        ["sql", "SELECT cloud FROM nodes"],
        ["diff", "3h"],
    ],
    ids=" ".join,
)
def test_commands_answer_for_the_other_scope_and_name_the_one_without_a_head(rig, store, command):
    scope = head_of(rig).scope
    of_yandex(store, "heads")[0].unlink()
    done = in_this_process(rig, *command, "-o", "json")
    assert done.returncode == 1 and scope in done.stderr and "gpufleet repair" in done.stderr
    assert "gcp" in done.stdout and "yandex" not in done.stdout
    assert json.loads(done.stdout.splitlines()[0] if command == ["events"] else done.stdout)


def test_an_export_keeps_its_file_and_check_and_repair_fail_until_it_is_mended(rig, store, tmp_path):
    ruin(of_yandex(store, "snapshots")[-1], "corrupt")
    (file := tmp_path / "targets.json").write_text("whole")
    commands = (["export", "prometheus", "--file", str(file)], ["check"], ["repair"])
    assert [in_this_process(rig, *command).returncode for command in commands] == [1, 1, 1]
    assert file.read_text() == "whole"
    assert in_this_process(rig, "repair", "--apply").returncode == 0
    assert [in_this_process(rig, *command).returncode for command in commands] == [0, 0, 0]


def test_a_head_that_is_lost_after_one_sync_is_no_first_run(harness_for, world, store, backplane):
    world.add_cluster("yandex", "train", 2)
    rig = harness_for("yandex", store=f"s3://{backplane.bucket}/fleet")
    rig.events()
    objects = rig.fleet.ledger.objects
    objects.delete([entry.key for entry in objects.entries("heads/")])
    with pytest.raises(PartialAnswerError, match="no head"):
        rig.fleet.status()
    assert not rig.sync().ok
    assert rig.fleet.repair(apply=True)[0].mended
    assert rig.names() == []


def test_a_lost_head_resends_only_what_came_after_the_last_compaction(rig, store, backplane):
    later = [
        e["Detail"]["id"] for e in backplane.delivered if e["DetailType"].startswith(("group", "node.a"))
    ]
    of_yandex(store, "heads")[0].unlink()
    mend(rig, store)
    backplane.delivered.clear()
    rig.events()
    assert sorted(entry["Detail"]["id"] for entry in backplane.delivered) == sorted(later)


def test_numbers_never_go_back_even_if_the_last_commit_is_lost_with_the_head(rig, store):
    before = head_of(rig).chain
    for kind in ("heads", "changes", "snapshots"):
        of_yandex(store, kind)[-1].unlink()
    mend(rig, store)
    assert min(int(event.sequence) for event in rig.events()) > before.last_event
    assert head_of(rig).chain.sequence > before.sequence


def test_a_lost_unpublished_change_set_is_published_from_its_bridge(rig, store, backplane):
    backplane.buses.remove("fleet")
    rig.world.fail(rig.cluster.nodes[1])
    ids = {event.id for result in rig.sync_all() for event in result.events}
    of_yandex(store, "changes")[-1].unlink()
    backplane.buses.add("fleet")
    backplane.delivered.clear()
    mend(rig, store)
    rig.events()
    assert {entry["Detail"]["id"] for entry in backplane.delivered} == ids != set()


def test_with_no_snapshot_left_the_next_sync_takes_a_new_baseline(rig, store):
    for path in of_yandex(store, "snapshots"):
        path.unlink()
    mend(rig, store)
    assert rig.names()[0] == "sync.baseline"
    rig.fleet.compact(rebuild=True)
    assert rig.fleet.sql("SELECT count(*) AS n FROM nodes") == [{"n": len(rig.fleet.nodes())}]


def test_a_lost_overflow_is_rebuilt_and_old_ones_are_cleaned(harness_for, world, store):
    cluster = world.add_cluster("yandex", "train", 60)
    rig = harness_for("yandex")
    rig.events()
    for nodes in (cluster.nodes[:40], cluster.nodes[40:50]):
        for node in nodes:
            world.fail(node)
        rig.events()
    assert len(of_yandex(store, "overflow")) > 1
    for _ in range(2):
        rig.events(minutes=25 * 60)
    rig.fleet.compact()
    [overflow], health = of_yandex(store, "overflow"), head_of(rig).health
    overflow.unlink()
    mend(rig, store)
    assert set(head_of(rig).health.incidents) == set(health.incidents)
    assert rig.names() == []


@pytest.mark.parametrize("pattern", ["tables/manifest.json", "tables/node_history/*/*", "tables/gaps/*"])
def test_the_change_sets_answer_for_a_damaged_table_until_it_is_remade(rig, store, pattern):
    whole = rig.fleet.report("gpu-hours")
    ruin(max(store.glob(pattern)), "corrupt")
    with pytest.raises(PartialAnswerError) as raised:
        rig.fleet.report("gpu-hours")
    assert (list(raised.value.damaged), raised.value.partial) == (["tables"], whole)
    mend(rig, store)
    assert rig.fleet.report("gpu-hours") == whole


def test_a_damaged_discovery_is_remade_and_a_newer_format_is_never_touched(rig, store):
    ruin(of_yandex(store, "discovery")[0], "corrupt")
    mend(rig, store)
    rig.events()
    [head] = of_yandex(store, "heads")
    head.write_bytes(head.read_bytes().replace(b'"format":', b'"format":9', 1))
    before = files_in(store)
    [fault] = rig.fleet.repair(apply=True)
    assert not fault.mended and files_in(store) == before


def test_compaction_keeps_a_damaged_scopes_rows_and_a_failed_rebuild_keeps_the_tables(rig, store):
    whole, path = rig.fleet.report("gpu-hours"), of_yandex(store, "changes")[2]
    body, tables = path.read_bytes(), files_in(store / "tables")
    ruin(path, "corrupt")
    with pytest.raises(PartialAnswerError):
        rig.fleet.compact(rebuild=True)
    assert files_in(store / "tables") == tables
    with pytest.raises(PartialAnswerError) as raised:
        rig.fleet.compact()
    assert raised.value.partial.outcome == "current"
    path.write_bytes(body)
    assert rig.fleet.report("gpu-hours") == whole


@pytest.mark.parametrize("command", ["sync", "compact"])
def test_a_clock_a_year_ahead_deletes_nothing_and_leaves_no_day_to_come(rig, store, command):
    rig.configure(retention="30d")
    rig.events(minutes=25 * 60)
    rig.events(minutes=25 * 60)
    rig.fleet.compact()
    changes, until = set(of_yandex(store, "changes")), rig.world.now
    past = rig.fleet.report("gpu-hours", until - 3 * timedelta(days=1), until)
    rig.world.now += YEAR
    getattr(rig.fleet, command)()
    assert len(list(store.glob("tables/events/*/*"))) < 12
    rig.world.now -= YEAR
    for _ in range(3):
        rig.sync_all()
    assert changes <= set(of_yandex(store, "changes"))
    assert rig.fleet.report("gpu-hours", until - 3 * timedelta(days=1), until) == past
    assert rig.fleet.report("gpu-hours", "5m")[0]["coverage"] == pytest.approx(1)
    assert max(store.glob("tables/events/*/*")).parent.name == f"dt={rig.world.now.date()}"
    assert rig.fleet.repair() == []


def test_a_clock_that_stayed_ahead_is_rewound_by_repair(rig, store):
    rig.world.now += WEEK
    rig.world.fail(rig.cluster.nodes[1])
    for minutes in (5, 25 * 60, 5):
        rig.sync_all(minutes)
    rig.world.now -= WEEK
    assert "squashed" in mend(rig, store)[0].lost
    rig.events()
    rig.fleet.compact()
    assert head_of(rig).time == rig.world.now
    assert rig.fleet.sql("SELECT max(time) AS t FROM events")[0]["t"] <= rig.world.now


def test_a_damaged_inbox_of_evidence_fails_the_sync_until_it_is_moved_aside(harness_for, world, store):
    world.add_cluster("aws", "train", 2)
    rig = harness_for("aws")
    rig.events()
    rig.fleet.ledger.objects.put(f"evidence/{rig.fleet.ledger.scopes()[0]}.json", b"ruined")
    assert "gpufleet repair" in rig.sync().errors[0]
    mend(rig, store)
    assert rig.names() == []
