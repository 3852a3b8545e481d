"""Who owns each GPU machine, in one folder and across several, and what happens to real pools."""

from datetime import timedelta
from types import SimpleNamespace

import pytest

from gpufleet.adapter.catalogue import Catalogue
from gpufleet.clouds.yandex import CLOUD
from gpufleet_sim.world import CANARY
from gpufleet_sim.yandex import life, render
from tests.support.stories import Story, play

HOME, OTHER = "b1gsimulated00000001", "b1gsimulated00000002"
KUBERNETES_CALLS = ("ClusterService.List", "NodeGroupService.List")
RESOLVED = ("cluster.incident", "cluster.incident_resolved")


def pool_of(world, where, nodes=4, **traits):
    """`inside` is a node group in a GPU cluster."""
    cluster = world.add_cluster(
        "yandex", "train", nodes, kind=where.replace("inside", "gpu_cluster"), **traits
    )
    cluster.groups[0].traits["node_group"] = where == "inside"
    return cluster


def groups(harness):
    """Each group's kind of cluster, name, desired size and count of nodes."""
    fleet = harness.fleet
    kinds, places = {c.id: c.kind for c in fleet.clusters()}, [(n.cluster_id, n.group) for n in fleet.nodes()]
    return sorted(
        (kinds[g.cluster_id], g.name, g.desired_nodes, places.count((g.cluster_id, g.name)))
        for g in fleet.groups()
    )


def deny(harness, *calls):
    for call in calls:
        harness.weather.inject("denied", call)


def test_each_machine_has_its_owner_and_cpu_machines_cost_nothing(world, harness_for):
    world.add_group(pool_of(world, "inside", 2), "by hand", 1)
    kubernetes = pool_of(world, "managed_kubernetes", 3)
    kubernetes.nodes[0].traits["unlabelled"] = True
    world.add_group(kubernetes, "system", 2, machine_type="standard-v3")
    world.add_group(kubernetes, "empty", 0, machine_type="standard-v3-t4")
    pool_of(world, "instance_group", 2)
    for platform, count in (("gpu-standard-v9", 1), ("standard-v9", 1), ("standard-v3", 20_000)):
        pool_of(world, "unclustered", count, machine_type=platform)
    harness = harness_for("yandex")
    assert harness.sync().warnings == ()
    assert groups(harness) == [
        ("gpu_cluster", "default", None, 1),
        ("gpu_cluster", "workers", 2, 2),
        ("instance_group", "default", 2, 2),
        ("managed_kubernetes", "empty", 0, 0),
        ("managed_kubernetes", "workers", 3, 3),
        ("unclustered", "gpu-standard-v9", None, 1),
    ]
    assert harness.weather.calls["InstanceService.List"] == 1
    assert [group.gpus_per_node for group in harness.fleet.groups(group="empty")] == [1]
    [node] = [n for n in harness.fleet.nodes() if n.instance_id == kubernetes.nodes[1].instance_id]
    assert (node.hostname, node.fabric_id) == (node.name, None)
    assert CANARY not in repr([harness.fleet.clusters(), harness.fleet.groups(), harness.fleet.nodes()])


def test_the_catalogue_has_every_gpu_platform_that_yandex_documents():
    platforms = [f"gpu-standard-{v}" for v in ("v1", "v2", "v3", "v3i", "v4")]
    platforms += ["gpu-platform-v4", "standard-v3-t4", "standard-v3-t4i"]
    assert all(Catalogue("yandex").gpus(platform, 1)["gpu_memory_mib"] for platform in platforms)


def delete(stage):
    stage.world.remove(stage.cluster, stage.cluster.nodes[0])


def replace(stage):
    stage.world.replace(stage.cluster, stage.cluster.nodes[0])


def resize(size):
    return lambda stage: stage.world.resize(stage.cluster, size)


def group_shows(**fields):
    return lambda stage: stage.cluster.groups[0].traits.update(instance_group=fields)


def outdated(count):
    return group_shows(managed_instances_state={"running_outdated_count": count})


def nodes_show(status, count=1):
    return lambda stage: [life.show(node, status) for node in stage.cluster.nodes[:count]]


def maintenance(status):
    return lambda stage: life.set_maintenance(
        stage.cluster.nodes[0], status, stage.began + timedelta(minutes=15)
    )


def both(*steps):
    return lambda stage: [step(stage) for step in steps]


def autoscaled(stage):
    stage.cluster.traits["autoscaled"] = True


def without(call):
    return lambda stage: deny(stage.harness, call)


# Minute 0 is how the pool is when it is first seen.
STORIES = {
    "a fault and its replacement": Story(
        {10: nodes_show("ERROR"), 20: replace}, ("reported repaired",), RESOLVED
    ),
    "a VM is lost and made again": Story({10: delete, 20: resize(4)}, ("inferred repaired",), RESOLVED),
    "a rolling upgrade": Story({10: both(outdated(3), replace), 20: both(outdated(0), replace, replace)}),
    "an update that waits for its chance hides no loss": Story(
        {
            0: group_shows(
                managed_instances_state={"running_outdated_count": 4},
                deploy_policy={"strategy": "OPPORTUNISTIC"},
            ),
            10: delete,
        },
        ("inferred open",),
        ("cluster.incident",),
    ),
    "a scale-down": Story({10: resize(1)}),
    "a scale-down that the sizes cannot show": Story(
        {10: both(without("InstanceGroupService.List"), resize(3))}
    ),
    "an autoscaler that finds no capacity": Story(
        {0: autoscaled, 10: both(delete, delete)}, alerts=("group.short",), quiet_minutes=40
    ),
    "it is stopped": Story(
        {10: both(group_shows(status="STOPPED"), nodes_show("STOPPED", 4))}, quiet_minutes=40
    ),
    "planned maintenance": Story(
        {
            5: maintenance("SCHEDULED"),
            15: both(maintenance("RUNNING"), nodes_show("STARTING")),
            25: both(maintenance("SUCCEEDED"), nodes_show("RUNNING")),
        },
        alerts=("maintenance.scheduled", "maintenance.resolved"),
    ),
}


@pytest.mark.parametrize("where", ["inside", "managed_kubernetes", "instance_group"])
@pytest.mark.parametrize("name", STORIES)
def test_the_incidents_and_alerts_of(world, harness_for, name, where):
    cluster, harness = pool_of(world, where), harness_for("yandex")
    stage = SimpleNamespace(world=world, harness=harness, cluster=cluster, began=world.now)
    STORIES[name].steps.get(0, both())(stage)
    play(STORIES[name], harness, stage, poll=10)


def test_a_node_group_that_has_lost_every_node_stays_in_its_gpu_cluster(world, harness_for):
    cluster, harness = pool_of(world, "inside", 1), harness_for("yandex")
    harness.events()
    cluster.groups[0].nodes.clear()
    assert "cluster.incident" in harness.names() + harness.names()
    assert groups(harness) == [("gpu_cluster", "workers", 1, 0)]


@pytest.mark.parametrize("call", ["InstanceGroupService.List", "InstanceGroupService.ListInstances"])
def test_what_one_listing_of_groups_misses_is_kept(world, harness_for, call):
    pool_of(world, "instance_group")
    harness = harness_for("yandex")
    harness.events()
    harness.weather.inject("empty", call, times=1)
    assert harness.names() == []


@pytest.mark.parametrize("where", ["inside", "managed_kubernetes"])
def test_names_outlast_an_outage_of_every_optional_call(world, harness_for, where):
    cluster, harness = pool_of(world, where), harness_for("yandex")
    harness.events()
    deny(harness, *(each.name for each in CLOUD.operations if not each.required))
    assert harness.names() == []
    world.resize(cluster, 3)
    assert sorted(harness.names() + harness.names()) == ["group.changed", "node.removed"]
    assert [group[1:] for group in groups(harness)] == [("workers", None, 3)]


def test_a_size_declared_for_default_keeps_a_gpu_cluster_whole_until_it_is_removed(world, harness_for):
    pool_of(world, "inside")
    harness = harness_for("yandex", group=[{"cluster": "train", "desired_nodes": 5}])
    harness.events()
    assert groups(harness) == [("gpu_cluster", "default", 5, 4)]
    harness.configure(group=None)
    assert {(event.name, event.data.cause) for event in harness.events()} == {
        (name, "config") for name in ("group.added", "node.changed", "group.removed")
    }
    assert groups(harness) == [("gpu_cluster", "workers", 4, 4)]


def test_the_released_grant_gives_every_machine_and_size_and_names_the_grant_for_the_rest(world, harness_for):
    pool_of(world, "gpu_cluster")
    kubernetes, harness = pool_of(world, "managed_kubernetes", autoscaled=True), harness_for("yandex")
    deny(harness, *(each.name for each in CLOUD.operations if each.grant == "k8s.viewer"))
    harness.configure({"kinds": ["gpu_cluster"]})
    harness.events()
    harness.configure({"kinds": None})
    result = harness.sync()
    assert result.ok and ["k8s.viewer" in warning for warning in result.warnings] == [True, True]
    assert {(event.name.partition(".")[2], event.data.cause) for event in result.events} == {
        ("added", "config")
    }
    id = render.kubernetes_labels(kubernetes, kubernetes.groups[0])[render.NODE_GROUP_LABEL]
    assert groups(harness)[1] == ("managed_kubernetes", id, 4, 4)
    assert not any(finding.fatal for finding in harness.fleet.check())
    harness.weather.clear()
    assert {event.data.cause for event in harness.events()} == {"config", "enrichment"}
    assert groups(harness)[1:] == [("managed_kubernetes", "workers", 4, 4)]


def test_grants_that_all_come_at_once_blame_no_cloud(world, harness_for):
    pool_of(world, "managed_kubernetes")
    harness = harness_for("yandex")
    deny(harness, "InstanceGroupService.List", "ClusterService.List", "NodeGroupService.List")
    harness.events()
    harness.weather.clear()
    assert {event.data.cause for event in harness.events()} == {"config", "enrichment"}


def test_kinds_narrows_the_calls_and_the_policy(world, harness_for):
    pool_of(world, "managed_kubernetes")
    harness = harness_for("yandex")
    harness.configure({"kinds": ["unclustered"]})
    harness.events()
    [source] = harness.fleet.config.sources
    assert set(harness.weather.calls) <= {each.name for each in CLOUD.operations_of(source)} - {
        *KUBERNETES_CALLS
    }
    assert "k8s" not in CLOUD.policy([source]) and harness.fleet.nodes() == []


@pytest.fixture
def spread(world, harness_for):
    """A GPU cluster in another folder, whose node group is in the usual one."""
    pool_of(world, "inside", account=OTHER).groups[0].traits["folder"] = HOME
    return harness_for("yandex")


@pytest.mark.parametrize("source", [{"folders": [HOME, OTHER]}, {"folders": None, "discover": True}], ids=str)
def test_members_in_another_folder_are_counted_once_from_the_first_sync(spread, source):
    spread.configure(source)
    spread.weather.latency = 0.02  # Neither scope is in the store before the other has been read.
    assert [result.warnings for result in spread.sync_all()] == [(), ()]
    assert groups(spread) == [("gpu_cluster", "workers", 4, 4)]
    assert {(node.account, node.details.folder_id) for node in spread.fleet.nodes()} == {(OTHER, HOME)}


@pytest.mark.parametrize("can_get", [True, False])
def test_members_of_a_gpu_cluster_that_nothing_reads_are_a_blind_spot(spread, can_get):
    deny(spread, *["GpuClusterService.Get"] * (not can_get))
    result = spread.sync()
    [spot] = spread.fleet.status().blind_spots
    assert (result.ok, len(result.warnings), groups(spread)) == (True, 1, [])
    assert "4 GPU machines" in spot.what and (OTHER in spot.fix) == can_get
    assert spot.what in [each.blind_spot for each in spread.fleet.check() if not each.fatal]
    spread.configure({"folders": [HOME, OTHER]})
    assert (spot.what in [each.blind_spot for each in spread.fleet.check()]) != can_get
    spread.events()
    spread.events()
    assert (spread.fleet.status().blind_spots, len(spread.fleet.nodes())) == ([], 4)


def test_a_reserved_pool_counts_the_slots_that_are_billed_and_its_deletion_is_quiet(world, harness_for):
    users = pool_of(world, "instance_group", 2)
    world.add_reservation("yandex", "pool", 3, used_by=users, traits={"pending": 4, "unavailable": 1})
    world.add_reservation("yandex", "cpu", 3, machine_type="standard-v3")
    harness = harness_for("yandex")
    harness.events()
    [head] = harness.fleet.ledger.heads()
    assert [(r.reserved_nodes, r.used_nodes) for r in head.known_reservations.values()] == [(3, 2)]
    world.reservations.clear()
    assert {event.data.severity for event in harness.events()} == {"info"}
