"""What moves or blinks is neither removed nor counted twice."""

import pytest

from gpufleet.clouds import cloud_names
from tests.support.harness import fixed_size

FOLDERS = ["b1gsimulated00000001", "b1gsimulated00000002"]


@pytest.mark.parametrize("cloud", cloud_names())
def test_99_of_100_nodes_missing_for_one_sync_are_held_and_forgotten(harness_for, world, cloud):
    nodes = world.add_cluster(cloud, "train", 100, **fixed_size(cloud)).groups[0].nodes
    harness = harness_for(cloud)
    harness.events()
    everyone, nodes[1:] = list(nodes), []
    result = harness.sync()
    assert result.events == () and any("99 of the 100 nodes" in each for each in result.warnings)
    nodes[:] = everyone
    assert harness.names() == []
    assert harness.fleet.report("incidents") == []


@pytest.mark.parametrize("cloud", ["aws", "oci", "yandex"])
def test_a_node_that_moves_into_an_unreadable_cluster_is_kept_stale(harness_for, world, cloud):
    source = world.add_cluster(cloud, "source", 3, **fixed_size(cloud))
    target = world.add_cluster(cloud, "target", 3)
    harness = harness_for(cloud)
    harness.events()
    harness.weather.inject("denied", harness.server.members_call, cluster="target")
    node = source.groups[0].nodes.pop()
    target.groups[0].nodes.append(node)
    for _ in range(2):
        assert [event.name for event in harness.sync().events if event.data.node_id] == []
        assert [n.instance_id for n in harness.fleet.nodes(cluster="source") if n.stale] == [node.instance_id]
    harness.weather.clear()
    assert [name for name in harness.names() if name.startswith("node.")] == ["node.changed"]


@pytest.mark.parametrize("cloud", ["aws", "oci", "yandex"])
def test_a_node_that_moves_into_a_held_cluster_is_not_removed(harness_for, world, cloud):
    source, target = (world.add_cluster(cloud, name, 3).groups[0] for name in ("source", "target"))
    harness = harness_for(cloud)
    harness.events()
    blinking, target.nodes[:] = list(target.nodes), [source.nodes.pop()]
    assert [name for name in harness.names() if name.startswith("node.")] == []
    target.nodes += blinking
    assert [name for name in harness.names() if name.startswith("node.")] == ["node.changed"]


@pytest.mark.parametrize("first", [0, 1], ids=["old scope first", "new scope first"])
def test_a_cluster_that_moves_to_another_scope_is_counted_once(harness_for, world, first):
    cluster = world.add_cluster("yandex", "train", 4)
    harness = harness_for("yandex")
    harness.configure({"folders": FOLDERS})
    harness.events()
    began, engine, events = world.now, harness.fleet.engine, []
    targets, _ = engine.targets(harness.fleet.sources)
    cluster.account = FOLDERS[1]
    for _ in range(3):
        world.now += harness.fleet.config.interval
        for target in (targets[first], targets[1 - first]):
            events += engine.sync(target).events
            assert (harness.fleet.status().held_gpus, len(harness.fleet.nodes())) == (32, 4)

    assert {event.data.severity for event in events} == {"info"}
    removals = [event for event in events if event.name.endswith(".removed")]
    assert [event.data.moved_to for event in removals] == [f"yandex/{FOLDERS[1]}"] * 6
    [row] = harness.fleet.report("gpu-hours", since=began)
    assert row["held_gpu_hours"] == pytest.approx(32 * 15 / 60, abs=0.01)


@pytest.mark.parametrize("kind", ["instance_group", "unclustered"])
@pytest.mark.parametrize("first", [0, 1], ids=["old scope first", "new scope first"])
def test_machines_that_move_to_another_scope_are_counted_once(harness_for, world, first, kind):
    cluster = world.add_cluster("yandex", "train", 4, kind=kind)
    harness = harness_for("yandex")
    harness.configure({"folders": FOLDERS})
    harness.events()
    engine, events = harness.fleet.engine, []
    targets, _ = engine.targets(harness.fleet.sources)
    cluster.account = FOLDERS[1]
    for _ in range(2):
        world.now += harness.fleet.config.interval
        for target in (targets[first], targets[1 - first]):
            events += engine.sync(target).events
            assert (harness.fleet.status().held_gpus, len(harness.fleet.nodes())) == (32, 4)

    assert {event.data.severity for event in events} == {"info"}
    removals = [event for event in events if event.name == "node.removed"]
    assert [event.data.moved_to for event in removals] == [f"yandex/{FOLDERS[1]}"] * 4
