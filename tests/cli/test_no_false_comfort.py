"""What is stale, mistyped or looked for in the wrong place never reads as good news."""

from datetime import timedelta

import pytest


@pytest.fixture
def synced(gpufleet, harness_for, world):
    world.add_cluster("yandex", "train", 2, labels={"team": "vision"})
    harness = harness_for("yandex")
    harness.events(minutes=0)
    return harness


def test_stale_gpus_are_not_ready(gpufleet, harness_for, world):
    world.now -= timedelta(hours=3)
    world.add_cluster("yandex", "train", 2)
    harness_for("yandex").events(minutes=0)
    status = gpufleet("status", "-o", "json").json
    assert (status["held_gpus"], status["ready_gpus"], status["stale_gpus"]) == (16, 0, 16)
    table = gpufleet("status").out
    assert table.startswith("0 of 16 GPUs ready, 16 stale\n") and "3h 10m" in table
    assert "not synced lately" in table and "?/16" in gpufleet("clusters").out
    assert "is stale" in gpufleet("nodes", "--state", "failed").err


def test_a_scope_that_was_never_read_is_in_the_headline(gpufleet, harness_for):
    harness = harness_for("yandex")
    harness.weather.inject("denied")
    harness.sync()
    assert gpufleet("status").out.startswith("No GPUs, as far as can be seen (1 stale scope)")


def test_status_shows_what_is_coming_up_once(gpufleet, harness_for, world):
    cluster = world.add_cluster("gcp", "tune", 3)
    due = (world.now + timedelta(days=3)).replace(second=0)
    for node in cluster.nodes[:2]:
        node.maintenance_at = due
    for name, days in (("soon", 2), ("later", 8)):
        [group] = world.add_cluster("aws", name, 1).groups
        group.purchase_option, group.traits["plan_ends_at"] = "reserved", due + timedelta(days=days - 3)
    harness_for("gcp", "aws").events(minutes=0)
    table = gpufleet("status").out
    capacity, maintenance = table.partition("Coming up:\n")[2].partition("\n\n")[0].splitlines()[1:]
    assert capacity.startswith(f"{due - timedelta(days=1):%Y-%m-%d %H:%M}")
    assert capacity.endswith(
        "(aws): the reservation ends for 1 node (8 GPUs), used by soon [capacity.expiring]"
    )
    assert maintenance.startswith(f"{due:%Y-%m-%d %H:%M}")
    assert maintenance.endswith("tune (gcp): maintenance of 2 nodes (16 GPUs) [maintenance.scheduled]")
    assert "2 open alerts" in table and "Needs attention" not in table


def test_the_wrong_folder_is_exit_2(gpufleet, tmp_path):
    for command in ("status", "nodes", "alerts", "events", "find x", "diff 1h", "report incidents", "repair"):
        ran = gpufleet(*command.split())
        assert (ran.code, ran.out) == (2, "") and "there is no gpufleet.toml here" in ran.err, command
    assert list(tmp_path.iterdir()) == []


def test_a_bucket_that_does_not_exist_is_exit_2(gpufleet, harness_for, backplane):
    harness_for("aws", store="s3://no-such-bucket/fleet")
    ran = gpufleet("nodes")
    assert ran.code == 2 and "Create the bucket" in ran.err


def test_a_name_that_was_never_held_is_exit_2_and_one_that_has_gone_is_not(synced, gpufleet, world):
    for arguments, meant in [
        ("nodes --cluster trian --state failed", "train"),
        ("status --cluster train --cluster Train", "train"),
        ("events --owner vison", "vision"),
        ("alerts --group defualt", "default"),
        ("silence --for 1h --reason work --cluster 'trn*'", "train"),
    ]:
        ran = gpufleet(*arguments.replace("'", "").split())
        assert (ran.code, ran.out) == (2, "") and f"did you mean {meant!r}" in ran.err, arguments
    assert synced.fleet.nodes(cluster="trian") == []

    world.clusters[0].state = "terminating"
    synced.events(minutes=1)
    world.clusters.clear()
    while synced.fleet.clusters():
        synced.events(minutes=1)
    ran = gpufleet("nodes", "--cluster", "train", "--owner", "vision", "--state", "failed")
    assert (ran.code, ran.err) == (0, "No nodes with --cluster train --state failed --owner vision.\n")


@pytest.mark.parametrize("typo", ["--cluster trian", "--label taem=vision"])
def test_a_typo_does_not_empty_an_export(synced, gpufleet, tmp_path, typo):
    assert gpufleet("export", "prometheus", "--file", "targets.json").code == 0
    before = (tmp_path / "targets.json").read_text()
    assert gpufleet("export", "prometheus", *typo.split(), "--file", "targets.json").code == 2
    assert (tmp_path / "targets.json").read_text() == before


def test_an_empty_answer_says_what_was_looked_for(synced, gpufleet):
    for arguments, said in [
        ("nodes --region ru-centrall", "did you mean 'ru-central1'?\nNo nodes with --region ru-centrall."),
        ("events --event node.failed --since 1h", "No events with --event node.failed from 2"),
        ("alerts --owner vision", "No open alerts with --owner vision."),
        ("find gpu-9", "hostname or IP 'gpu-9'"),
        ("export ansible --state failed", "No nodes with --state failed have an address."),
    ]:
        ran = gpufleet(*arguments.split())
        assert ran.code == 0 and said in ran.err, arguments


def test_check_and_status_report_config_that_names_nothing(gpufleet, harness_for, world):
    world.add_cluster("yandex", "train", 2, labels={"team": "vision"})
    harness = harness_for(
        "yandex",
        bus=None,
        group=[
            {"cluster": "train", "desired_nodes": 2},
            {"cluster": "trian", "desired_nodes": 2},
            {"cluster": "train", "name": "gpus", "desired_nodes": 2},
        ],
    )
    before_any_sync = [each.cause for each in harness.fleet.check() if each.result == "failed"]
    assert before_any_sync == [
        "the store has never held the cluster 'trian'; did you mean 'train'?",
        "the cluster has no group 'gpus'; it has 'default' on yandex",
    ]
    harness.events()
    subscription = {"name": "ops", "email": "ops@example.com", "clusters": ["train"], "owners": ["vison"]}
    harness.configure(group=None, subscription=[subscription])
    assert "subscription ops: the store has never held the owner 'vison'" in gpufleet("status").out
