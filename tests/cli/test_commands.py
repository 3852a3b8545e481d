import csv
import io
import json
import os
import pty
import subprocess
import sys
from datetime import timedelta

import pytest
import typer.main

from gpufleet.cli.main import app

COMMAND = [sys.executable, "-m", "gpufleet"]


@pytest.fixture
def two_clouds(gpufleet, harness_for, world):
    train = world.add_cluster("aws", "train", 3, labels={"team": "vision", "tier": "gold"})
    world.add_cluster("gcp", "tune", 2, labels={"owner": "speech"})
    harness = harness_for("aws", "gcp")
    harness.events()
    world.fail(train.nodes[0], "Xid 79")
    harness.events(minutes=1)
    return harness


def test_sync_names_what_failed_and_commits_the_rest(two_clouds, gpufleet):
    assert gpufleet("sync").code == 0
    two_clouds.weather.inject("denied", "ListClusters")
    ran = gpufleet("sync", "-o", "json")
    assert ran.code == 1
    assert [row["outcome"] for row in ran.json] == ["partial", "synced"]
    assert ran.err.startswith("error: aws/111122223333/us-east-1: ListClusters: denied: ")
    assert "Grant `sagemaker:ListClusters`" in ran.err


def test_status_adds_up_and_says_what_is_wrong(two_clouds, gpufleet):
    status = gpufleet("status", "-o", "json").json
    assert (status["held_gpus"], status["ready_gpus"], status["open_incidents"]) == (40, 32, 1)
    assert [(g["cloud"], g["gpu_model"], g["ready_gpus"]) for g in status["gpus"]] == [
        ("aws", "H100", 16),
        ("gcp", "B200", 16),
    ]
    assert [(s["ready_nodes"], s["desired_nodes"]) for s in status["short"]] == [(2, 3)]
    table = gpufleet("status").out
    assert table.startswith("32 of 40 GPUs ready") and "Xid 79" in table and "fresh" in table
    assert "Xid 79, since " in gpufleet("nodes", "--state", "failed").out
    theirs = gpufleet("status", "--owner", "speech", "-o", "json").json
    assert (theirs["held_gpus"], theirs["broken"], theirs["short"]) == (16, [], [])


@pytest.mark.parametrize(
    ("arguments", "count"),
    [
        ("nodes", 5),
        ("nodes --cloud GCP", 2),
        ("nodes --state failed --state ready --cluster train", 3),
        ("nodes --gpu-model h100 --state ready", 2),
        ("nodes --label tier=gold", 3),
        ("nodes --label tier=gold --label team=speech", 0),
        ("nodes --at 1h", 0),
        ("nodes --at 270s --state ready", 5),
        ("groups --owner speech", 1),
        ("clusters --gpu-model B200", 1),
        ("clusters --group workers", 2),
    ],
)
def test_filters(two_clouds, gpufleet, arguments, count):
    rows = gpufleet(*arguments.split(), "-o", "json").json
    assert len(rows) == count and all(row["stale"] is False for row in rows)


def test_events_are_json_lines_oldest_first_and_filtered(two_clouds, gpufleet):
    def types(*arguments):
        lines = gpufleet("events", "-o", "json", *arguments).out.splitlines()
        return [json.loads(line)["type"].removeprefix("gpufleet.") for line in lines]

    assert types() == ["sync.baseline", "sync.baseline", "node.failed", "cluster.incident"]
    assert types("--since", "270s") == types("--min-severity", "warning") == types()[2:]
    assert types("--until", "270s", "--owner", "speech") == ["sync.baseline"]
    assert types("--event", "node.*") == ["node.failed"]
    two_clouds.configure(subscription=[{"name": "people", "email": "oncall@example.com"}])
    assert types("--subscription", "people") == ["cluster.incident"]


@pytest.mark.parametrize("is_removed", [False, True])
def test_any_name_or_id_of_a_cluster_finds_the_same_events(two_clouds, gpufleet, world, is_removed):
    [cluster] = two_clouds.fleet.clusters(cloud="aws")
    train = world.clusters[0]
    world.add_cluster("aws", "other", 1)
    train.groups[0].desired += 1
    two_clouds.events(minutes=1)
    until = (world.now + timedelta(seconds=1)).isoformat()
    if is_removed:
        world.clusters.remove(train)
        for _ in range(5):
            two_clouds.sync_all()
        assert two_clouds.fleet.clusters(cluster="train") == []
    assert cluster.native_id.startswith("arn:")
    by_name, by_id, by_arn = (
        gpufleet("events", "--cluster", name, "--until", until, "-o", "json").out
        for name in (cluster.name, cluster.id, cluster.native_id)
    )
    assert by_name == by_id == by_arn
    names = [json.loads(line)["type"].removeprefix("gpufleet.") for line in by_arn.splitlines()]
    assert names == ["sync.baseline", "node.failed", "cluster.incident", "group.changed"]


@pytest.mark.parametrize(
    ("filters", "names"),
    [
        ({"state": "failed"}, ["node.failed"]),
        ({"gpu_model": "h100", "group": "workers"}, ["node.failed", "cluster.incident"]),
        ({"gpu_model": "B200"}, []),
        ({"group": "other"}, []),
        ({"label": {"tier": "gold"}}, ["sync.baseline", "node.failed", "cluster.incident"]),
        ({"label": {"tier": "gold", "team": "speech"}}, []),
    ],
)
def test_events_take_the_filters_of_listings(two_clouds, filters, names):
    assert [event.name for event in two_clouds.fleet.events(**filters)] == names


def test_a_test_event_is_labelled_and_not_stored(two_clouds, gpufleet, backplane):
    two_clouds.configure(bus="gpufleet")
    assert gpufleet("events", "--send-test", "--owner", "vision").code == 0
    [entry] = backplane.delivered
    assert (entry["Detail"]["data"]["test"], entry["Detail"]["data"]["owners"]) == (True, ["vision"])
    assert len(two_clouds.fleet.events()) == 4


def test_history_commands_answer(two_clouds, gpufleet, world):
    lost = world.clusters[0].nodes[0]
    assert [row["state"] for row in gpufleet("find", lost.private_ip, "-o", "json").json] == [
        "ready",
        "failed",
    ]
    assert "state: ready -> failed" in gpufleet("diff", "270s").out
    assert gpufleet("sql", "SELECT count(*) AS n FROM nodes", "-o", "json").json == [{"n": 5}]
    report = gpufleet("report", "gpu-hours", "--by", "cloud", "-o", "csv").out
    assert [row["cloud"] for row in csv.DictReader(io.StringIO(report))] == ["aws", "gcp"]
    assert "UTC" in gpufleet("report", "incidents").err
    assert "tables are current" in gpufleet("compact").err
    manifest = json.loads(two_clouds.fleet.ledger.objects.get("tables/manifest.json").body)
    assert [key.partition("/")[0] for key in manifest["marks"].values()] == ["changes", "changes"]
    assert gpufleet("events", "--until", "0001-01-02").code == 0


def test_a_clouds_text_stays_text(gpufleet, harness_for, world):
    cluster = world.add_cluster("aws", "train", 1, labels={"owner": "=HYPERLINK(1)"})
    world.fail(cluster.nodes[0], "\x1b]0;title\x07\x9b2J\nsecond line")
    harness_for("aws").events()
    for arguments in (["status"], ["nodes", "-o", "json"], ["nodes", "-o", "csv"]):
        assert not {"\x1b", "\x07", "\x9b"} & set(gpufleet(*arguments).out)
    [row] = csv.DictReader(io.StringIO(gpufleet("nodes", "-o", "csv").out))
    assert (row["owner"], row["gpu_count"]) == ("'=HYPERLINK(1)", "8")
    assert gpufleet("nodes", "-o", "json").json[0]["state_reason"] == cluster.nodes[0].reason


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nodes --state faild", "did you mean 'failed'"),
        ("nodes --label tier", "KEY=VALUE"),
        ("nodes --at 02/01/2027", "is not a time"),
        ("events --event node.faild", "did you mean 'node.failed'"),
        ("events --send-test", "no `bus`"),
        ("report gpu-hour", "did you mean 'gpu-hours'"),
        ("retire aws/111122223333/us-east-2", "did you mean 'aws/111122223333/us-east-1'"),
        ("--config missing.toml status", "missing.toml: no such file"),
    ],
)
def test_bad_usage_is_exit_2_with_the_cause(two_clouds, gpufleet, arguments, message):
    ran = gpufleet(*arguments.split())
    assert (ran.code, ran.out) == (2, "") and message in ran.err


def test_watch_shows_progress_on_a_terminal_while_follow_prints_what_it_commits(two_clouds, world):
    two_clouds.configure(interval="0.3s")
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    with (
        subprocess.Popen(
            [*COMMAND, "sync", "--watch"], stdout=subprocess.PIPE, stderr=terminal, env=environment
        ) as watch,
        subprocess.Popen(
            [*COMMAND, "events", "-f", "--since", "1h", "--event", "node.*"],
            stdout=subprocess.PIPE,
            text=True,
        ) as follow,
    ):
        try:
            assert b"SCOPE" in watch.stdout.readline()
            assert b"Syncing scopes" in os.read(screen, 4096)
            assert "node.failed" in follow.stdout.readline() + follow.stdout.readline()
            world.recover(world.clusters[0].nodes[0])
            assert "node.recovered" in follow.stdout.readline()
        finally:
            watch.kill()
            follow.kill()


@pytest.mark.parametrize("command", ["--help", "status"])
def test_help_and_status_load_no_sdk_and_no_duckdb(two_clouds, command):
    ran = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], command], capture_output=True, text=True
    )
    loaded = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert ran.returncode == 0 and "typer" in loaded
    assert not loaded & {"botocore", "oci", "grpc", "google.auth", "duckdb"}


def test_every_command_has_examples(gpufleet):
    names = [[name] for name in typer.main.get_command(app).commands]
    for name in [*names, ["export", "prometheus"], ["export", "ansible"]]:
        assert f"gpufleet {' '.join(name)}" in gpufleet(*name, "--help").out.partition("Examples")[2]


def test_the_shell_completes_commands():
    asking = {"_GPUFLEET_COMPLETE": "complete_bash", "COMP_WORDS": "gpufleet sta", "COMP_CWORD": "1"}
    assert (
        subprocess.run(COMMAND, env=os.environ | asking, capture_output=True, text=True).stdout == "status\n"
    )


def test_the_demo_tells_its_story_and_leaves_a_store(gpufleet, tmp_path):
    ran = subprocess.run([*COMMAND, "demo"], capture_output=True, text=True, check=True)
    assert "SIMULATED" in ran.stderr
    assert all(
        word in ran.stdout for word in ("node.failed", "node.replaced", "group.changed", "marked stale")
    )
    assert ".removed" not in ran.stdout
    earlier, with_event = ran.stdout.split("health event arrives")
    without_event, on_kubernetes = earlier.split("A Kubernetes node")
    assert "node.failed" in on_kubernetes and "7 of 8 GPUs are allocatable" in on_kubernetes
    assert "cluster.incident " in without_event and "node.failed" not in without_event
    assert "Unhealthy (repair action: Replace)" in with_event
    status = gpufleet("status", "-c", "gpufleet-demo/gpufleet.toml", "-o", "json").json
    assert {total["cloud"] for total in status["gpus"]} == {"aws", "gcp", "kubernetes", "oci", "yandex"}
    assert [(each["used_gpus"], each["idle_gpus"]) for each in status["idle"]] == [(32, 32)]
    for kind, name in (("eks", "serving"), ("unclustered", "old-experiment")):
        assert name in gpufleet("nodes", "--kind", kind, "-c", "gpufleet-demo/gpufleet.toml").out


def test_the_demo_deletes_nothing_that_is_not_its_own(gpufleet, tmp_path):
    (tmp_path / "gpufleet.toml").write_text("# mine")
    assert gpufleet("demo", "--folder", ".").code == 2
    assert (tmp_path / "gpufleet.toml").read_text() == "# mine"
