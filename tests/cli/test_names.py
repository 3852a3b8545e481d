"""Filters, tags, node names and times, as people type them."""

import json
import os
import re
import signal
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from gpufleet.errors import UsageError
from gpufleet.support.times import parse_time

NOW = datetime(2027, 1, 2, 12, tzinfo=UTC)


def test_each_filter_chooses_the_same_in_listings_status_alerts_and_events(gpufleet, harness_for, world):
    train = world.add_cluster("aws", "train", 2, labels={"Tier ": " gold"})
    tune = world.add_cluster("gcp", "tune", 2, labels={"tier": "silver"})
    harness = harness_for("aws", "gcp")
    harness.events(minutes=0)
    for cluster in (train, tune):
        world.fail(cluster.nodes[0])
    harness.events(minutes=1)
    fleet, lost = harness.fleet, train.nodes[0]
    for filters, cluster in [
        ({"account": "1111*"}, "train"),
        ({"region": "US-central1"}, "tune"),
        ({"kind": "hyperpod"}, "train"),
        ({"cluster": "tu*"}, "tune"),
        ({"cloud": "g*", "group": "work?rs"}, "tune"),
        ({"node": f"hyperpod-{lost.instance_id}"}, "train"),
        ({"node": "tune-workers-[0]"}, "tune"),
        ({"node": "tune-workers-0.c.project.internal"}, "tune"),
        ({"gpu_model": "h1*"}, "train"),
        ({"label": {"tier": "gold"}}, "train"),
        ({"label": {"TIER": "s*"}}, "tune"),
    ]:
        events = [each for each in fleet.events(**filters) if each.name != "sync.baseline"]
        assert [each.name for each in events] == ["node.failed", "cluster.incident"], filters
        answers = [
            {each.name for each in fleet.clusters(**filters)},
            *({each.cluster_name for each in ask(**filters)} for ask in (fleet.groups, fleet.nodes)),
            {each.cluster_name for each in fleet.status(**filters).broken},
            {name for each in fleet.alerts(**filters) for name in each.clusters},
            {each.data.cluster_name for each in events},
        ]
        assert answers == [{cluster}] * 6, filters

    short = f"ip-{lost.private_ip.replace('.', '-')}"
    assert len(gpufleet("nodes", "--node", short, "-o", "json").json) == 1
    for name, instance in [
        (short.upper(), lost.instance_id),
        (f"hyperpod-{lost.instance_id}", lost.instance_id),
        ("tune-workers-0.c.project.internal", fleet.nodes(node="tune-workers-0")[0].instance_id),
    ]:
        assert {row["instance_id"] for row in fleet.find(name)} == {instance}, name
    assert fleet.find(f"{short}.elsewhere.internal") == fleet.nodes(node=f"{short}.elsewhere.internal") == []
    full = ("--node", "tune-workers-0.c.project.internal")
    assert len(gpufleet("report", "sla", *full, "-o", "json").json) == 1
    assert gpufleet("silence", "--for", "1h", "--reason", "known", *full).code == 0
    assert [alert.clusters for alert in fleet.alerts() if alert.silenced] == [("tune",)]


def test_an_event_has_the_labels_that_its_cluster_had_then(harness_for, world):
    cluster = world.add_cluster("yandex", "train", 1, labels={"tier": "gold"})
    harness = harness_for("yandex")
    harness.events()
    world.fail(cluster.nodes[0])
    harness.events()
    cluster.labels["tier"] = "silver"
    harness.events()
    world.recover(cluster.nodes[0])
    harness.events()
    for tier, name in [("gold", "node.failed"), ("silver", "node.recovered")]:
        assert [e.name for e in harness.fleet.events(label={"tier": tier}) if "node" in e.name] == [name]


def test_case_in_keys_and_stray_spaces_split_no_owner(harness_for, world):
    typed = [{"team": "vision"}, {"Team ": " vision\u00a0"}, {"owner": " ", "TEAM": "vision"}]
    for number, labels in enumerate(typed):
        world.add_cluster("aws", f"train-{number}", 1, labels=labels)
    harness = harness_for("aws")
    harness.events()
    harness.events()
    assert [node.owner for node in harness.fleet.nodes()] == ["vision"] * 3
    for by in ("owner", "label:team"):
        assert [row[by] for row in harness.fleet.report("gpu-hours", by=by)] == ["vision"]


def test_a_new_rule_for_owners_is_not_blamed_on_the_cloud(harness_for, world):
    cluster = world.add_cluster("aws", "train", 2, labels={"team": "vision", "payer": "lab"})
    harness = harness_for("aws")
    harness.events()
    harness.configure(owner_labels=["payer"])
    cluster.state = "updating"
    assert [e.data.cause for e in harness.events() if e.name == "node.changed"] == ["config"] * 2


def test_names_stay_distinct_in_exports_and_on_any_console(gpufleet, harness_for, world):
    owners = ["поиск", "голос", "team-a", "team.a", "team_a"]
    for number, owner in enumerate(owners):
        cluster = world.add_cluster("oci", f"rack-{number}", 1, labels={"team": owner})
    cluster.nodes[0].labels |= {"поиск": "1", "голос": "2"}
    controller = world.add_cluster("aws", "slurm", 1, machine_type="ml.m5.xlarge").nodes[0]
    harness_for("oci", "aws").events()

    children = gpufleet("export", "ansible").json["all"]["children"]
    groups = {name: len(each["hosts"]) for name, each in children.items() if name.startswith("owner_")}
    assert list(groups.values()) == [1] * 5 and {"owner_поиск", "owner_team_a"} < groups.keys()
    targets = gpufleet("export", "prometheus").json
    labels = {k: v for k, v in targets[-1]["labels"].items() if k.startswith("__meta_gpufleet_label_")}
    assert {"1", "2"} <= set(labels.values()) and all(key.isascii() for key in labels)
    assert f"{controller.private_ip}:" not in json.dumps(targets)
    assert f"{controller.private_ip}:" in gpufleet("export", "prometheus", "--cpu-nodes").out

    command = [sys.executable, "-m", "gpufleet", "clusters"]
    ran = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert ran.returncode == 0 and "поиск".encode("unicode_escape") in ran.stdout


@pytest.mark.parametrize(
    ("typed", "hours_ago"),
    [
        ("03:00", 9),
        ("3:00", 9),
        ("today 03:00", 9),
        ("Yesterday 23:00:00", 13),
        ("03:00+01:00", 10),
        ("2H", 2),
    ],
)
def test_times_of_day(typed, hours_ago):
    assert parse_time(typed, NOW) == NOW - timedelta(hours=hours_ago)


@pytest.mark.parametrize("typed", ["1M", "6M ago", "25:00", "today 3", ""])
def test_what_is_not_clearly_a_time_is_refused(typed):
    with pytest.raises(UsageError, match="months or minutes" if "M" in typed else "is not a time"):
        parse_time(typed, NOW)


def test_the_future_is_refused_and_following_starts_from_now(gpufleet, harness_for, world, monkeypatch):
    cluster = world.add_cluster("yandex", "train", 1)
    harness = harness_for("yandex")
    harness.events(minutes=0)
    ran = gpufleet("nodes", "--at", (datetime.now(UTC) + timedelta(hours=1)).isoformat())
    assert ran.code == 2 and "is in the future" in ran.err

    def interrupted_after(step):
        steps = [step]
        monkeypatch.setattr(
            "time.sleep", lambda _: steps.pop()() if steps else signal.raise_signal(signal.SIGINT)
        )

    # The sync began before the command did, and commits after it.
    interrupted_after(lambda: (world.fail(cluster.nodes[0]), harness.events(minutes=1)))
    followed = gpufleet("events", "--follow").out
    assert followed.startswith("TIME") and "node.failed" in followed and "sync.baseline" not in followed

    interrupted_after(lambda: world.recover(cluster.nodes[0]))
    *_, quiet, changed, alert, event = gpufleet("sync", "--watch").out.splitlines()
    assert re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d UTC  1 scope \(1 synced\): no change seen", quiet)
    assert changed.endswith("2 events") and "incident_resolved: " in alert and "node.recovered: " in event
