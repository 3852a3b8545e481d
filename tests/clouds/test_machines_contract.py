"""What every adapter must do with the machines that no managed cluster holds."""

from importlib import import_module

import pytest

from gpufleet.clouds import cloud_named, cloud_names
from gpufleet.errors import ConfigError
from tests.faults.rig import ForgetfulWeather

CLOUDS = [name for name in cloud_names() if cloud_named(name).machine_kinds]
pytestmark = pytest.mark.parametrize("cloud", CLOUDS)


@pytest.fixture
def server(cloud):
    return import_module(f"gpufleet_sim.{cloud}").SERVER


@pytest.fixture
def pool(world, cloud, server):
    world.add_cluster(cloud, "managed", 2)
    world.add_cluster(cloud, "forgotten", 1, kind="unclustered")
    return world.add_cluster(cloud, "pool", 8, kind=server.pool_kind, labels={"team": "vision"})


@pytest.fixture
def synced(harness_for, cloud, pool):
    harness = harness_for(cloud)
    assert harness.names() == ["sync.baseline"]
    return harness


def inventory(harness):
    fleet, by_age = harness.fleet, {"stale", "ready_nodes", "ready_gpus"}
    return [row.model_dump(exclude=by_age) for row in (*fleet.clusters(), *fleet.groups(), *fleet.nodes())]


def alerts(events):
    return [event.name for event in events if event.data.alert_id or event.data.severity != "info"]


def test_each_machine_has_one_record_under_its_one_owner(harness_for, world, cloud, server):
    assert set(server.machine_kinds) == set(cloud_named(cloud).machine_kinds)
    world.add_cluster(cloud, "managed", 2)
    for kind in server.machine_kinds:
        world.add_cluster(cloud, kind.replace("_", "-"), 2, kind=kind, labels={"team": "vision"})
    harness = harness_for(cloud)
    [first] = harness.sync_all()
    assert (first.errors, first.warnings) == ((), ())
    kinds = {cluster.id: cluster.kind for cluster in harness.fleet.clusters()}
    nodes = [node for node in harness.fleet.nodes() if kinds[node.cluster_id] in server.machine_kinds]
    assert sorted((node.instance_id, kinds[node.cluster_id]) for node in nodes) == sorted(
        (node.instance_id, cluster.traits["kind"]) for cluster in world.clusters[1:] for node in cluster.nodes
    )
    assert {(node.state, node.owner, node.pending) for node in nodes} == {("ready", "vision", ())}
    assert all(node.gpu_count and node.gpu_model and node.private_ip and node.zone for node in nodes)
    assert harness.fleet.status().ready_gpus == sum(node.gpu_count for node in harness.fleet.nodes())
    sizes = {kinds[group.cluster_id]: group.desired_nodes for group in harness.fleet.groups()}
    assert [sizes[kind] for kind in (server.machine_kinds[0], server.pool_kind, "unclustered")] == [
        2,
        2,
        None,
    ]
    weather = harness.weather
    weather.page_size, weather.empty_pages, weather.shuffle, weather.repeat_items = 2, True, True, True
    assert harness.names() == []


def test_the_calls_do_not_grow_with_the_machines(synced, world, pool):
    def calls():
        synced.weather.calls.clear()
        synced.events()
        return synced.weather.calls.total()

    few = calls()
    world.resize(pool, 40)
    assert calls() == few


def test_a_pool_that_loses_nodes_has_incidents_and_one_that_shrinks_has_none(synced, world, pool):
    world.resize(pool, 6)
    assert alerts(synced.events()) == []
    world.remove(pool, pool.nodes[0])
    assert "cluster.incident" in alerts(synced.events())
    world.resize(pool, 6)
    assert alerts(synced.events()) == ["cluster.incident_resolved"]


def test_a_pool_that_has_lost_every_node_stays_and_is_short(synced, pool):
    pool.groups[0].nodes.clear()
    assert "group.short" in [name for _ in range(5) for name in synced.names(minutes=15)]
    [group] = synced.fleet.groups(cluster="pool")
    assert (group.desired_nodes, bool(group.gpus_per_node)) == (8, True)


def test_a_reported_fault_is_an_incident(synced, world):
    [lone] = world.clusters[1].nodes
    world.fail(lone)
    assert alerts(synced.events()) == ["node.failed", "cluster.incident"]
    world.recover(lone)
    assert alerts(synced.events()) == ["cluster.incident_resolved"]


@pytest.mark.parametrize("how", ["spot", "autoscaled"])
def test_churn_opens_no_incident_and_pages_nobody(harness_for, world, cloud, server, how):
    cluster = world.add_cluster(
        cloud, "churn", 4, kind=server.machine_kinds[0], autoscaled=how == "autoscaled"
    )
    cluster.groups[0].purchase_option = "spot" if how == "spot" else "on_demand"
    harness = harness_for(cloud)
    events = harness.events()
    for _ in range(4):
        world.replace(cluster, cluster.nodes[0], "provisioning")
        events += harness.events(minutes=15)
    world.clusters.clear()
    assert alerts(events + harness.events() + harness.events()) == []
    assert harness.fleet.clusters() == []


def test_a_machine_whose_owner_changes_is_moved_with_its_incident(synced, world, pool):
    lone = world.clusters[1].groups[0]
    world.fail(lone.nodes[0])
    synced.events()
    pool.groups[0].nodes.append(node := lone.nodes.pop())
    pool.groups[0].desired += 1
    events = synced.events()
    assert [event.name for event in events if event.name.startswith("node.")] == ["node.changed"]
    assert "cluster.removed" in [event.name for event in events] and alerts(events) == []
    world.recover(node)
    assert alerts(synced.events()) == ["cluster.incident_resolved"]


@pytest.mark.parametrize("fault", ["denied", "html", "empty"])
def test_a_failed_listing_of_machines_removes_nothing(synced, server, fault):
    before = inventory(synced)
    synced.weather.inject(fault, server.machines_call)
    assert synced.sync().events == () and inventory(synced) == before
    assert all(node.stale for node in synced.fleet.nodes(cluster="pool"))


@pytest.mark.parametrize("state", ["ready", "terminating"])
def test_a_machine_that_one_listing_misses_is_kept(synced, world, server, pool, state):
    node, looks = pool.nodes[0], []
    node.state = state
    synced.events()

    def miss_it_once(call):
        if call == server.machines_call:
            looks.append(call)
            pool.groups[0].nodes[:] = [each for each in pool.nodes if each is not node] + [node] * (
                len(looks) > 1
            )

    synced.weather.before_call = miss_it_once
    assert synced.names() == []


def test_a_pool_that_one_listing_misses_is_kept(synced, server):
    synced.server.weather = weather = ForgetfulWeather()
    weather.omit(server.sizes_call, None, places=range(3), looks=[1])
    assert synced.names() == []


def test_each_optional_call_may_fail_without_changing_a_record(harness_for, world, cloud, server, pool):
    world.add_cluster(cloud, "k8s", 2, kind=server.machine_kinds[0], autoscaled=True)
    world.fail(pool.nodes[0])
    harness = harness_for(cloud)
    harness.events()
    for call in (each.name for each in cloud_named(cloud).operations if not each.required):
        harness.weather.clear()
        harness.weather.inject("denied", call)
        assert harness.names(minutes=1) == [], call
    harness.weather.clear()
    assert harness.names(minutes=1) == []


def test_a_pool_that_is_named_only_after_its_machines_changed_is_not_removed_by_its_cloud(
    harness_for, world, cloud, server
):
    cluster = world.add_cluster(cloud, "k8s", 2, kind=server.machine_kinds[0])
    harness = harness_for(cloud)
    for call in (each.name for each in cloud_named(cloud).operations if not each.required):
        harness.weather.inject("denied", call)
    harness.events()
    harness.weather.clear()
    for node in cluster.nodes:
        world.fail(node)
    assert "cloud" not in {event.data.cause for event in harness.events() if event.name == "group.removed"}


def test_a_scale_down_that_the_sizes_cannot_show_is_no_incident(synced, world, server, pool):
    synced.weather.inject("denied", server.sizes_call)
    world.resize(pool, 6)
    assert alerts(synced.events() + synced.events()) == []
    assert [group.desired_nodes for group in synced.fleet.groups(cluster="pool")] == [None]


def test_a_pool_that_empties_after_its_size_was_lost_is_not_removed(synced, world, server, pool):
    synced.weather.inject("denied", server.sizes_call)
    for size in (6, 0, 0, 0):
        world.resize(pool, size)
        assert "cluster.removed" not in synced.names()
    synced.weather.clear()
    synced.events()
    assert [group.desired_nodes for group in synced.fleet.groups(cluster="pool")] == [0]


def test_machines_that_a_wider_config_shows_arrive_and_leave_with_the_cause_config(harness_for, cloud, pool):
    harness = harness_for(cloud)
    harness.configure({"kinds": list(cloud_named(cloud).kinds)})
    harness.events()
    assert {node.cluster_name for node in harness.fleet.nodes()} == {"managed"}
    for kinds, verb, nodes in ((None, "added", 11), (["unclustered"], "removed", 1)):
        harness.configure({"kinds": kinds})
        assert {(event.name.partition(".")[2], event.data.cause) for event in harness.events()} == {
            (verb, "config")
        }
        assert len(harness.fleet.nodes()) == nodes
    with pytest.raises(ConfigError, match="did you mean 'unclustered'"):
        harness.configure({"kinds": ["unclusterd"]})


def test_machines_are_read_where_managed_clusters_have_never_been_allowed(harness_for, world, cloud, server):
    world.add_cluster(cloud, "forgotten", 1, kind="unclustered")
    harness = harness_for(cloud)
    harness.weather.inject("denied", server.list_call)
    result = harness.sync()
    assert result.ok and "blind spot" in result.warnings[0] and len(harness.fleet.nodes()) == 1
