"""Who owns each machine outside the managed clusters, and what its pool makes of real life."""

import re
from collections import Counter
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import oci
import pytest

from gpufleet.adapter.catalogue import Catalogue
from gpufleet_sim.oci.happenings import enter, tag_unhealthy

NEW_CALLS = ("ListNodePools", "ListClusters", "ListComputeCapacityReservations")


@pytest.fixture
def harness(harness_for):
    return harness_for("oci")


def sizes(harness):
    """Each group's nodes and desired size."""
    counts = Counter((node.cluster_id, node.group) for node in harness.fleet.nodes())
    groups = harness.fleet.groups()
    return {f"{g.cluster_name}/{g.name}": (counts[g.cluster_id, g.name], g.desired_nodes) for g in groups}


def alerts(events):
    return [event.name for event in events if event.data.alert_id]


def causes(events):
    return {event.data.cause for event in events}


def in_compute_cluster(world, kind, nodes=16):
    return world.add_cluster(
        "oci", "gpus", nodes, kind=kind, parent=world.add_cluster("oci", "rdma", kind="compute_cluster")
    )


def test_each_machine_has_its_one_owner(world, harness):
    def add(name, kind, **traits):
        return world.add_cluster("oci", name, 2, kind=kind, **traits)

    outer = add("outer", "compute_cluster")
    add("inner-k8s", "oke", parent=outer, pooled=True)
    add("inner-pool", "instance_pool", parent=outer)
    add("network", "cluster_network")
    k8s = add("k8s", "oke", pooled=True)
    world.add_group(k8s, "system", 3, machine_type="VM.Standard.E5.Flex")
    world.add_group(k8s, "no-capacity", 0).desired = 4
    add("karpenter", "oke", autoscaled=True)
    add("slurm", "slurm", pooled=True)
    add("cpus", "instance_pool", machine_type="VM.Standard.E5.Flex")
    add("untagged", "instance_pool").nodes[0].traits["instance"] = {"freeformTags": {}}
    add("detached", "instance_pool").nodes[0].traits["hidden_from"] = ["ListInstancePoolInstances"]
    add("new", "unclustered", machine_type="BM.GPU.NEW")
    add("arm", "unclustered", machine_type="VM.Unheard.Flex")
    assert harness.sync().warnings == ()
    assert sizes(harness) == {
        **{f"outer/{name}": (2, 2) for name in ("workers", "inner-pool")},
        **dict.fromkeys(("network/default", "k8s/workers", "slurm/workers", "untagged/default"), (2, 2)),
        **dict.fromkeys(("outer/default", "karpenter/workers", "unclustered/BM.GPU.NEW"), (2, None)),
        "k8s/no-capacity": (0, 4),
        "detached/default": (1, 2),
        "unclustered/BM.GPU.GB200.4": (1, None),
    }
    assert {node.hostname for node in harness.fleet.nodes(cluster="k8s")} == {
        node.private_ip for node in k8s.groups[0].nodes
    }
    assert harness.names() == []
    for call in ("ListNodePools", "ListClusters", "ListInstancePools", "ListInstancePoolInstances"):
        harness.weather.clear()
        harness.weather.inject("denied", call)
        changed = {event.data.instance_id for event in harness.events(minutes=1)} - {None}
        assert changed <= {node.instance_id for node in world.clusters[-3].nodes}, call


@pytest.mark.parametrize("kind", ["oke", "instance_pool"])
def test_a_pool_in_a_compute_cluster_that_loses_4_of_16_has_incidents_and_is_short(world, harness, kind):
    pool = in_compute_cluster(world, kind)
    harness.events()
    for node in pool.nodes[:4]:
        enter(node, "TERMINATED")
    [alert] = (event for event in harness.events() if event.data.alert_id)
    assert (alert.name, alert.data.severity, len(alert.data.incidents)) == ("cluster.incident", "critical", 4)
    assert alerts(event for _ in range(3) for event in harness.events(minutes=10)) == ["group.short"]
    for node in pool.nodes:
        enter(node, "TERMINATED")
    harness.events()
    assert list(sizes(harness).values()) == [(0, 16)]


def cycle(world, pool):
    state = {"nodePoolCyclingDetails": {"isNodeCyclingEnabled": True}}
    pool.groups[0].traits["pool"] = state
    for is_last in (False, False, True):
        state["lifecycleState"] = "ACTIVE" if is_last else "UPDATING"
        world.replace(pool, pool.nodes[0])
        yield
    yield


def scale_down(world, pool):
    pool.groups[0].desired = 1
    for state in ("TERMINATING", "TERMINATED"):
        for node in pool.nodes[1:]:
            enter(node, state)
        yield


def scale_down_unseen(world, pool):
    world.resize(pool, 3)
    yield "ListNodePools"
    yield "ListNodePools"
    yield


def stop(world, pool):
    pool.traits["pool"] = {"lifecycleState": "STOPPED"}
    for node in pool.nodes:
        node.state = "stopped"
    yield from [None] * 4


def tag_late(world, pool):
    for node in pool.nodes:
        node.labels = {"controller_name": "hpc", "cluster_name": "a10"}
    yield


def delete(world, pool):
    pool.traits["pool"] = {"lifecycleState": "TERMINATED"}
    for node in pool.nodes:
        enter(node, "TERMINATED")
    yield


def fail_and_replace(world, pool):
    tag_unhealthy(pool.nodes[0])
    yield
    world.replace(pool, pool.nodes[0])
    yield


INCIDENT = ["cluster.incident", "cluster.incident_resolved"]


@pytest.mark.parametrize(
    ("story", "kind", "is_inside", "told", "end"),
    [
        (cycle, "oke", False, [], {"gpus/workers": (4, 4)}),
        (cycle, "oke", True, [], {"rdma/workers": (4, 4)}),
        (scale_down, "oke", False, [], {"gpus/workers": (1, 1)}),
        (scale_down, "instance_pool", True, [], {"rdma/gpus": (1, 1)}),
        (scale_down_unseen, "oke", False, [], {"gpus/workers": (3, 3)}),
        (scale_down_unseen, "oke", True, [], {"rdma/workers": (3, 3)}),
        (stop, "instance_pool", False, [], {"gpus/default": (4, 0)}),
        (tag_late, "instance_pool", False, [], {"hpc/a10": (4, 4)}),
        (delete, "instance_pool", False, [], {}),
        (delete, "instance_pool", True, [], {"rdma/default": (0, None)}),
        (fail_and_replace, "oke", False, INCIDENT, {"gpus/workers": (4, 4)}),
    ],
)
def test_story(world, harness, story, kind, is_inside, told, end):
    """A story yields at each sync, with the call that is then refused."""
    pool = in_compute_cluster(world, kind, 4) if is_inside else world.add_cluster("oci", "gpus", 4, kind=kind)
    events = harness.events()
    for refused in story(world, pool):
        harness.weather.clear()
        if refused:
            harness.weather.inject("denied", refused)
        events += harness.events(minutes=10)
    assert (alerts(events), sizes(harness)) == (told, end)


def test_with_the_released_grants_an_upgrade_names_its_blind_spots_and_blames_no_cloud(world, harness):
    k8s = in_compute_cluster(world, "oke", 2)
    world.add_cluster("oci", "pool", 2, kind="instance_pool", parent=k8s.traits["parent"])
    world.add_cluster("oci", "plain", 2, kind="oke")
    # The released version read only these kinds, and asked for no pool.
    harness.configure({"kinds": ["gpu_memory_cluster", "compute_cluster", "cluster_network"]})
    for call in ("ListInstancePools", *NEW_CALLS):
        harness.weather.inject("denied", call)
    harness.events()
    assert sizes(harness) == {"rdma/default": (4, None)}
    harness.configure({"kinds": None})
    del harness.weather.faults[0]
    result = harness.sync()
    assert result.ok and causes(result.events) == {"config"}
    grants = {re.search("Grant `(.*?)`", warning)[1] for warning in result.warnings}
    assert grants == {"inspect cluster-node-pools", "inspect clusters", "read compute-capacity-reservations"}
    assert not any(finding.fatal for finding in harness.fleet.check())
    assert harness.names() == []
    harness.weather.clear()
    assert causes(harness.events()) == {"config", "enrichment"}
    assert sizes(harness) == dict.fromkeys(("rdma/workers", "rdma/pool", "plain/workers"), (2, 2))


def test_what_the_released_version_read_otherwise_changes_by_config_once(world, harness):
    network = world.add_cluster("oci", "network", 2, kind="cluster_network")
    harness.events()
    ledger = harness.fleet.ledger
    at = ledger.head(ledger.scopes()[0])
    ledger.swap_head(replace(at.head, reads=replace(at.head.reads, by_format_1=True)), at.version)
    for bought, cause in (("spot", "config"), ("on_demand", "cloud")):
        network.groups[0].purchase_option = bought
        assert causes(harness.events()) == {cause}


def test_a_declared_default_group_keeps_its_compute_cluster_whole(world, harness):
    in_compute_cluster(world, "oke")
    declared = [{"cluster": "rdma", "desired_nodes": 15}]
    harness.configure(group=declared)
    harness.events()
    assert (sizes(harness), harness.names()) == ({"rdma/default": (16, 15)}, [])
    for groups, expected in ((None, {"rdma/workers": (16, 16)}), (declared, {"rdma/default": (16, 15)})):
        harness.configure(group=groups)
        assert (causes(harness.events()), sizes(harness)) == ({"config"}, expected)


@pytest.mark.parametrize(
    "kind", ["gpu_memory_cluster", "cluster_network", "compute_cluster", "instance_pool"]
)
def test_a_member_in_another_compartment_is_counted_once_at_every_sync(world, harness, kind):
    other, cluster = harness.server.add_compartment("other"), world.add_cluster("oci", "c", 3, kind=kind)
    harness.configure({"compartments": [other, cluster.account]})
    cluster.nodes[0].traits["compartment"] = other
    events = []
    for step in range(5):
        events += harness.events()
        assert max(Counter(node.instance_id for node in harness.fleet.nodes()).values()) == 1
        if step == 1:
            world.resize(cluster, 4)
            cluster.nodes[-1].traits["compartment"] = other
    assert len(harness.fleet.nodes()) == 4 and alerts(events) == []
    assert all(desired in (None, nodes) for nodes, desired in sizes(harness).values())


def test_a_member_of_a_cluster_that_no_scope_holds_is_counted_where_it_lives(world, harness):
    other = harness.server.add_compartment("other")
    [node] = world.add_cluster("oci", "rack", 1, account=other).nodes
    here = node.traits["compartment"] = harness.server.habits.account
    world.now += timedelta(days=1)
    assert "1 machine may belong to a cluster in another scope" in harness.sync().warnings[0]
    assert harness.sync().warnings == () and [each.account for each in harness.fleet.nodes()] == [here]
    harness.configure({"compartments": [here, other]})
    assert alerts(harness.events() + harness.events()) == []
    assert [each.account for each in harness.fleet.nodes()] == [other]


def test_a_listing_of_machines_that_answered_before_fails_check(world, harness):
    world.add_cluster("oci", "rack", 1)
    harness.events()
    harness.weather.inject("denied", "ListInstances")
    assert [finding.call for finding in harness.fleet.check() if finding.fatal] == ["ListInstances"]


def test_a_crowd_of_cpu_instances_is_listed_once_and_its_addresses_not_again(world, harness):
    world.add_cluster("oci", "web", 1000, kind="instance_pool", machine_type="VM.Standard.E5.Flex")
    gpus = world.add_cluster("oci", "gpus", 8, kind="unclustered")
    harness.events()
    harness.weather.calls.clear()
    assert harness.names() == []
    assert {call: count for call, count in harness.weather.calls.items() if count > 1} == {
        "ListInstances": 11
    }
    world.resize(gpus, 9)
    assert [event.data.record.private_ip for event in harness.events()] == [gpus.nodes[-1].private_ip]


def test_a_reservation_has_a_record_for_each_gpu_shape_until_it_is_deleted(world, harness):
    shapes = ("BM.GPU.GB200.4", "BM.GPU.A10.4", "VM.Standard.E5.Flex")
    configs = [{"instanceShape": shape, "reservedCount": 3, "usedCount": 1} for shape in shapes]
    block = world.add_reservation("oci", "block", 2, traits={"configs": configs})
    harness.events()
    [head] = harness.fleet.ledger.heads()
    held = {r.machine_type: (r.reserved_nodes, r.used_nodes) for r in head.known_reservations.values()}
    assert held == {"BM.GPU.GB200.4": (5, 1), "BM.GPU.A10.4": (3, 1)}
    harness.weather.inject("denied", "GetComputeCapacityReservation")
    result = harness.sync()
    assert result.events == () and "read compute-capacity-reservations" in result.warnings[0]
    block.traits["state"] = "DELETED"
    assert harness.names() == ["reservation.removed"] * 2


def test_the_catalogue_has_every_gpu_shape_that_the_sdk_names():
    models = (Path(oci.__file__).parent / "core" / "models").glob("*platform_config*.py")
    shapes = {shape for file in models for shape in re.findall(r"[BV]M\.GPU[\w.-]*\d", file.read_text())}
    assert len(shapes) > 4
    assert [shape for shape in shapes if not Catalogue("oci").gpus(shape)["gpu_model"]] == []
