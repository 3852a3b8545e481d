"""Lifecycle states, health, maintenance and what is kept when an optional call fails."""

from datetime import timedelta

import pytest

from gpufleet.clouds.oci import CLOUD
from gpufleet.support.failures import Denied, Gone
from gpufleet_sim.oci.happenings import enter, maintain

# Those that fill in a GPU memory cluster.
OPTIONAL = [
    call.name
    for call in CLOUD.operations
    if call.supplies and not {"state", "reservations"} & {*call.supplies}
]


@pytest.fixture
def cluster(world):
    return world.add_cluster("oci", "rack", 1)


@pytest.fixture
def node(cluster):
    return cluster.nodes[0]


@pytest.mark.parametrize("kind", ["gpu_memory_cluster", "compute_cluster", "cluster_network"])
def test_instance_states_map_in_every_kind_and_the_dead_are_left_out(world, watcher, kind):
    expected = {
        "PROVISIONING": "provisioning",
        "STARTING": "provisioning",
        "RUNNING": "ready",
        "MOVING": "maintenance",
        "CREATING_IMAGE": "maintenance",
        "STOPPING": "stopped",
        "SUSPENDED": "stopped",
        "TERMINATING": "terminating",
        "LEVITATING": "unknown",
    }
    nodes = world.add_cluster("oci", "c", len(expected) + 1, kind=kind).nodes
    for node, state in zip(nodes, [*expected, "TERMINATED"], strict=True):
        node.traits["state"] = state
    read = watcher.read()["c"]
    assert {node.native_state.upper(): node.state for node in read.nodes} == expected
    assert read.dead_nodes == {f"oci:{nodes[-1].instance_id}"}
    assert (read.cluster.kind, read.cluster.state) == (kind, "ready")


def test_deleted_clusters_are_listed_as_dead(world, watcher):
    for kind, state in [("gpu_memory_cluster", "DELETED"), ("cluster_network", "TERMINATED")]:
        world.add_cluster("oci", kind, kind=kind, cluster={"lifecycleState": state})
    assert [listed.dead for listed in watcher.reader().list_clusters()] == [True, True]


def test_only_a_deleted_state_is_gone_and_never_a_404(world, watcher, cluster):
    (listed,) = watcher.reader().list_clusters()
    cluster.traits["cluster"] = {"lifecycleState": "DELETED"}
    with pytest.raises(Gone):
        watcher.reader().read_cluster(listed, watcher)
    world.clusters.remove(cluster)
    with pytest.raises(Denied, match="read compute-gpu-memory-clusters"):
        watcher.reader().read_cluster(listed, watcher)


def test_only_a_running_node_is_failed_by_its_host(world, watcher, node):
    world.fail(node)
    assert (watcher.only_node().state, watcher.only_node().native_state) == ("failed", "RUNNING")
    assert "unhealthy" in watcher.only_node().state_reason
    node.traits["state"] = "STOPPED"
    assert watcher.only_node().state == "stopped"


def test_an_impacted_component_on_a_healthy_host_is_a_fault(watcher, node):
    node.traits["host"] = {"hasImpactedComponents": True}
    seen = watcher.only_node()
    assert (seen.state, seen.details.host.has_impacted_components) == ("failed", True)
    assert "impacted components" in seen.state_reason


@pytest.mark.parametrize(
    ("event", "expected"),
    [
        (("SCHEDULED", "FLEXIBLE", "HARDWARE_REPLACEMENT"), "ready"),
        (("SCHEDULED", "EMERGENCY", "SECURITY_UPDATE"), "ready"),
        (("SCHEDULED", "EMERGENCY", "HARDWARE_REPLACEMENT"), "failed"),
        (("STARTED", "EMERGENCY", "EVACUATION"), "failed"),
        (("IN_PROGRESS", "MANDATORY", "HARDWARE_REPLACEMENT"), "failed"),
        (("IN_PROGRESS", "MANDATORY", "FIRMWARE_UPDATE"), "maintenance"),
        (("SUCCEEDED", "EMERGENCY", "HARDWARE_REPLACEMENT"), "ready"),
    ],
)
def test_a_repair_is_a_fault_and_planned_work_is_not(watcher, node, event, expected):
    maintain(node, *event)
    seen = watcher.only_node()
    assert seen.state == expected
    assert expected == "ready" or event[2] in seen.state_reason


@pytest.mark.parametrize(("before", "expected"), [("PROVISIONING", "provisioning"), ("RUNNING", "stopped")])
def test_starting_is_provisioning_only_at_a_launch(watcher, node, before, expected):
    enter(node, before)
    watcher.read()
    enter(node, "STARTING")
    assert [watcher.only_node().state for _ in range(2)] == [expected] * 2


@pytest.mark.parametrize(
    ("kind", "has_host", "bought", "expected"),
    [
        ("gpu_memory_cluster", False, "on_demand", "reserved"),
        ("cluster_network", True, "on_demand", "reserved"),
        ("cluster_network", False, "on_demand", "on_demand"),
        ("cluster_network", False, "reserved", "reserved"),
        ("compute_cluster", True, "spot", "spot"),
    ],
)
def test_dedicated_capacity_is_reserved(world, watcher, kind, has_host, bought, expected):
    cluster = world.add_cluster("oci", "c", 1, kind=kind)
    cluster.groups[0].purchase_option = bought
    cluster.nodes[0].traits["hidden_from"] = [] if has_host else ["ListComputeHosts"]
    read = watcher.read()["c"]
    assert (read.nodes[0].purchase_option, read.groups[0].purchase_option) == (expected, expected)


def test_an_unhealthy_host_under_maintenance_is_not_a_failure(watcher, node):
    node.state, node.traits["host"] = "maintenance", {"health": "UNHEALTHY"}
    seen = watcher.only_node()
    assert seen.state == "maintenance" and "FIRMWARE_UPDATE" in seen.state_reason


def test_maintenance_at_is_the_earliest_open_event_or_due_reboot(world, watcher, node):
    node.maintenance_at = world.now + timedelta(days=1)
    node.traits["instance"] = {"timeMaintenanceRebootDue": "2027-01-03T02:00:00+02:00"}
    assert (watcher.only_node().state, watcher.only_node().maintenance_at) == ("ready", node.maintenance_at)
    node.traits["event"] = {"lifecycleState": "CANCELED"}
    assert watcher.only_node().maintenance_at == world.now + timedelta(days=2)


@pytest.mark.parametrize(
    ("state", "health", "expected"),
    [
        ("DEGRADED", "UNHEALTHY", "ready"),
        ("OCCUPIED", "UNHEALTHY", "ready"),
        ("UNAVAILABLE", "HEALTHY", "ready"),
        ("UNAVAILABLE", "UNHEALTHY", "failed"),
    ],
)
def test_only_a_fabric_that_is_down_fails_its_cluster(watcher, cluster, state, health, expected):
    cluster.traits["fabric"] = {"lifecycleState": state, "fabricHealth": health}
    read = watcher.read()["rack"]
    assert (read.cluster.state, read.nodes[0].state) == (expected, "ready")
    assert state in read.cluster.state_reason


@pytest.mark.parametrize("call", OPTIONAL)
def test_a_failed_optional_call_changes_no_record(world, server, watcher, call):
    cluster = world.add_cluster("oci", "rack", 3, machine_type="BM.GPU.NEW.8")
    cluster.state, cluster.groups[0].purchase_option = "failed", "reserved"
    world.fail(cluster.nodes[0])
    cluster.nodes[1].state = "maintenance"
    cluster.nodes[2].traits["instance"] = {"timeMaintenanceRebootDue": "2027-02-01T00:00:00Z"}
    before = watcher.read()
    assert [node.state for node in before["rack"].nodes] == ["failed", "maintenance", "ready"]
    server.weather.inject("denied", call)
    assert watcher.read() == before
    assert set(watcher.caller.warnings) == {call}


@pytest.mark.parametrize("call", OPTIONAL)
def test_a_call_that_first_answers_late_changes_only_what_it_supplies(world, server, watcher, call):
    cluster = world.add_cluster(
        "oci", "rack", 1, machine_type="BM.GPU.NEW.8", fabric={"fabricHealth": "UNHEALTHY"}
    )
    cluster.nodes[0].maintenance_at = world.now
    (supplies,) = (declared.supplies for declared in CLOUD.operations if declared.name == call)

    def records():
        read = watcher.read()["rack"]
        dumps = [record.model_dump() for record in (read.cluster, *read.groups, *read.nodes)]
        return [{f"details.{k}": v for k, v in dump.pop("details").items()} | dump for dump in dumps]

    server.weather.inject("denied", call)
    without = records()
    assert records() == without
    server.weather.clear()
    changed = [(old, new) for old, new in zip(without, records(), strict=True) if old != new]
    assert changed
    for old, new in changed:
        assert call in old["pending"] and not new["pending"]
        assert {name for name in old if old[name] != new[name]} <= {"pending", *supplies}


def test_the_lifecycle_moves_on_while_host_health_is_unknown(world, server, watcher, node):
    world.fail(node)
    watcher.read()
    server.weather.inject("denied", "ListComputeHosts")
    node.state = "terminating"
    seen = watcher.only_node()
    assert (seen.state, seen.state_reason, seen.details.host.health) == ("terminating", None, "UNHEALTHY")


@pytest.mark.parametrize(
    "call", ["ListComputeHosts", "ListInstances", "ListVnicAttachments", "ListPrivateIps"]
)
def test_a_row_that_a_listing_skips_changes_nothing(world, watcher, node, call):
    world.fail(node)
    before = watcher.only_node()
    node.traits["hidden_from"] = [call]
    assert watcher.only_node() == before


def test_a_machine_with_no_visible_host_is_ready_with_nothing_pending(watcher, node):
    node.traits["hidden_from"] = ["ListComputeHosts"]
    seen = watcher.only_node()
    assert (seen.state, seen.physical_host_id, seen.pending) == ("ready", None, ())


def test_the_address_is_the_primary_vnics_in_any_compartment_and_subnet(watcher, node):
    node.traits |= {"second_vnic": True, "compartment": "ocid1.compartment.oc1..moved", "subnet": 7}
    seen = watcher.only_node()
    assert (seen.private_ip, seen.hostname) == (node.private_ip, f"inst-{node.serial}")
    assert (seen.details.compartment_id, seen.pending) == ("ocid1.compartment.oc1..moved", ())


@pytest.mark.parametrize(
    ("scale", "ceiling"),
    [
        ({"targetSize": 18}, 18),
        ({"targetSize": 0, "isDownsizeEnabled": True}, 0),
        ({"targetSize": 0, "isDownsizeEnabled": False}, None),
        (None, None),
    ],
)
def test_the_target_is_a_ceiling_and_the_size_is_desired(watcher, cluster, scale, ceiling):
    cluster.traits["cluster"] = {"gpuMemoryClusterScaleConfig": scale}
    (group,) = watcher.read()["rack"].groups
    assert (group.desired_nodes, group.max_nodes) == (1, ceiling)


def test_the_desired_size_is_never_older_than_the_members(world, server, watcher):
    network = world.add_cluster("oci", "network", 3, kind="cluster_network")
    server.weather.before_call = lambda call: call.endswith("NetworkInstances") and world.resize(network, 1)
    read = watcher.read()["network"]
    assert (len(read.nodes), read.groups[0].desired_nodes) == (1, 1)


def test_a_group_that_loses_every_node_keeps_its_shape(world, watcher, cluster, node):
    (before,) = watcher.read()["rack"].groups
    world.remove(cluster, node)
    assert watcher.read()["rack"].groups == [before.model_copy(update={"desired_nodes": 0})]


def test_a_new_shape_is_kept_and_counted_by_what_the_instance_reports(world, watcher):
    world.add_cluster("oci", "new", 1, machine_type="BM.GPU.MI999X.6")
    seen = watcher.only_node()
    assert (seen.machine_type, seen.gpu_count, seen.gpu_model) == ("BM.GPU.MI999X.6", 6, None)


def test_a_new_shape_takes_its_model_from_its_description_and_keeps_it(world, server, watcher):
    world.add_cluster("oci", "new", 1, machine_type="BM.GPU.H200-XL.8")
    before = watcher.read()["new"]
    (node,), (group,) = before.nodes, before.groups
    assert (node.gpu_vendor, node.gpu_model, group.gpu_model) == ("NVIDIA", "H200", "H200")
    server.weather.inject("denied", "ListInstances")
    assert watcher.read()["new"] == before


def test_an_empty_scope_costs_three_calls_and_nodes_cost_none(world, server, watcher):
    watcher.read()
    assert server.weather.calls.total() == 3
    world.add_cluster("oci", "a", 40)
    world.add_cluster("oci", "b", 40)
    server.weather.calls.clear()
    watcher.read()
    assert server.weather.calls.total() == 3 + 2 * 2 + len(OPTIONAL)
