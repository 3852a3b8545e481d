"""Google's peculiarities as subscribers see them, through the whole pipeline."""

import pytest

from gpufleet_sim.gcp.server import ORGANIZATION


@pytest.fixture
def harness(harness_for, train):
    return harness_for("gcp")


def test_gaining_the_nodes_api_is_enrichment_and_losing_it_is_silent(harness):
    harness.weather.inject("denied", "ListNodes")
    assert harness.sync().warnings == ()
    harness.weather.clear()
    assert {(event.name, event.data.cause) for event in harness.events()} == {
        ("cluster.changed", "enrichment"),
        ("node.changed", "enrichment"),
    }
    harness.weather.inject("denied", "ListNodes")
    assert harness.names() == []


def test_a_repair_that_deletes_the_vm_for_a_while_is_one_incident(harness, world, train):
    harness.sync()
    node = train.nodes[0]
    node.instance_id = None
    assert harness.names() == ["node.removed", "cluster.incident"]
    world.replace(train, node)
    assert harness.names() == ["node.replaced", "cluster.incident_resolved"]


def test_spot_reclaims_and_idle_dynamic_nodes_raise_nothing(harness, world, train):
    spot = world.add_group(train, "spot", 1, purchase_option="spot").nodes[0]
    burst = world.add_node(train, train.groups[0])
    train.groups[0].traits["max_dynamic"] = 4
    harness.sync()
    burst.instance_id, events = None, []
    for spot.state in ("terminating", "stopped", "provisioning", "ready"):
        events += harness.events()
    assert sorted(event.name for event in events) == ["node.changed"] * 4 + ["node.removed"]
    assert {event.data.severity for event in events} == {"info"}


def test_deleting_a_cluster_node_by_node_opens_no_incident(harness, world, train):
    harness.sync()
    train.state = "terminating"
    world.remove(train, train.nodes[0])
    events = harness.events()
    world.clusters.remove(train)
    events += harness.events()
    assert "cluster.removed" in {event.name for event in events}
    assert {event.data.severity for event in events} == {"info"}


def test_disabling_the_api_in_a_discovered_project_deletes_nothing(harness, world):
    world.add_cluster("gcp", "far", 2, account="second-project")
    harness.configure({"projects": None, "organizations": [ORGANIZATION]})
    assert harness.names() == ["sync.baseline"] * 2
    harness.server.disabled = harness.server.compute_disabled = {"second-project": "second-project"}
    results = [result for minutes in (5, 24 * 60, 5) for result in harness.sync_all(minutes)]
    assert not [event.name for result in results for event in result.events if "removed" in event.name]
    assert [node.stale for node in harness.fleet.nodes(cluster="far")] == [True, True]
    assert [node.stale for node in harness.fleet.nodes(cluster="train")] == [False] * 3
