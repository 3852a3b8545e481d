"""A hostile reply costs only its own cluster or scope."""

import json
from collections import Counter

import pytest

from tests.faults.commands import in_a_process
from tests.support.harness import clouds_with_several_clusters


def test_a_cluster_that_drips_holds_up_no_removal_in_the_others(harness_for, world):
    for cloud in clouds_with_several_clusters():
        world.add_cluster(cloud, "dripping", 3)
        world.add_cluster(cloud, "shrinking", 3)
        world.add_cluster(cloud, "deleted", 3).state = "terminating"
    harness = harness_for(*clouds_with_several_clusters())
    harness.events()
    world.clusters[:] = [cluster for cluster in world.clusters if cluster.name != "deleted"]
    for cluster in world.clusters:
        world.resize(cluster, 2)
    for server in harness.servers:
        server.weather.inject("drip", server.members_call, cluster="dripping")
    harness.configure(deadline="4s")

    errors = [error for result in harness.sync_all() for error in result.errors]
    # On Google, a zone's one listing serves its clusters and its lone machines alike.
    assert sorted(error.partition(":")[0] for error in errors) == ["ListInstances", *["cluster dripping"] * 3]
    nodes = Counter((node.cluster_name, node.stale) for node in harness.fleet.nodes())
    # Yandex has no desired size to explain the node that left, which may be in the dripping cluster.
    assert nodes == {("dripping", True): 4 * 3, ("shrinking", False): 4 * 2, ("shrinking", True): 1}


def test_a_process_exits_while_a_socket_drips_and_other_scopes_commit(harness_for, world):
    for cloud in ("aws", "yandex"):
        world.add_cluster(cloud, "train", 2)
    harness = harness_for("aws", "yandex", deadline="4s")
    for call in (harness.server.list_call, harness.server.machines_call):
        harness.weather.inject("drip", call)
    run = in_a_process(harness, "sync", "-o", "json")
    assert run.returncode == 1 and "out of time" in run.stderr
    assert [row["outcome"] for row in json.loads(run.stdout)] == ["failed", "synced"]


@pytest.mark.parametrize("cloud", ["aws", "oci", "yandex"])  # a Google VM has its cluster's id in its name
def test_a_node_that_two_clusters_list_is_counted_once_and_stays_where_it_was(harness_for, world, cloud):
    first, home, last = (world.add_cluster(cloud, name, 2) for name in ("first", "home", "last"))
    harness = harness_for(cloud)
    harness.events()
    before = {node.id: node.cluster_id for node in harness.fleet.nodes()}
    for other in (first, last):
        other.groups[0].nodes.append(home.nodes[0])
    for _ in range(2):
        assert set(harness.names()) <= {"node.changed", "group.changed", "cluster.changed"}
    assert [(node.id, node.cluster_id) for node in harness.fleet.nodes()] == list(before.items())


@pytest.mark.parametrize("name", [7, {"a": 1}, "\ud800", "n" * 2_000_000], ids=lambda name: ascii(name)[:9])
def test_a_name_that_no_record_accepts_poisons_neither_the_head_nor_the_bus(
    harness_for, world, backplane, name
):
    world.add_cluster("aws", "sound", 2)
    world.add_cluster("aws", "odd", summary={"ClusterName": name}, describe={"ClusterName": name})
    harness = harness_for("aws", bus="gpufleet")
    assert [harness.sync(minutes=15).outcome for _ in range(2)] == ["partial", "partial"]
    assert [entry["DetailType"] for entry in backplane.delivered] == ["sync.baseline", "sync.stale"]
    assert len(harness.fleet.nodes()) == 2


def test_an_event_that_names_a_megabyte_of_owners_does_not_block_the_bus(
    harness_for, world, cluster, backplane
):
    world.resize(cluster, 40)
    for node in cluster.nodes:
        node.labels["owner"] = f"{node.serial}" + "o" * 30_000
    result = harness_for("yandex", bus="gpufleet").sync()
    assert (result.errors, result.published) == ((), 1)
    assert backplane.delivered[0]["Detail"]["data"]["truncated"]


def test_an_error_message_that_is_not_unicode_costs_only_its_cluster(harness_for, world):
    for name in ("sound", "odd"):
        world.add_cluster("aws", name, 2)
    harness = harness_for("aws")
    refusal = harness.server.refusal("denied", "DescribeCluster")
    refusal.body["Message"] = "half a pair: \ud800"
    harness.server.refusal = lambda kind, call: refusal
    harness.weather.inject("denied", "DescribeCluster", cluster="odd")
    assert harness.sync().outcome == "partial"
