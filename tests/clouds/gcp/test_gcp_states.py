from datetime import timedelta

import pytest

STOPPED = "Instance stopped/deleted"


def show(node, status, slot, flags=(), reason=None, maintenance=None):
    node.reason = reason
    node.traits["vm"] = {"status": status}
    node.traits["slot"] = {"state": slot, "slurmDetails": {"states": list(flags)}}
    if maintenance:
        upcoming = {"maintenanceStatus": maintenance[0], "maintenanceReasons": [maintenance[1]]}
        node.traits["vm"]["resourceStatus"] = {"upcomingMaintenance": upcoming}


ON_DEMAND = [
    (("RUNNING", "ACTIVE", ["MIXED", "COMPLETING"]), "ready", "RUNNING"),
    (("RUNNING", "STATE_UNSPECIFIED"), "ready", "RUNNING"),
    (("PENDING", "CREATING"), "provisioning", "PENDING"),
    (("RUNNING", "CREATING"), "provisioning", "CREATING"),
    (("RUNNING", "ACTIVE", ["DOWN", "POWERING_UP"]), "provisioning", "POWERING_UP"),
    (("RUNNING", "ACTIVE", ["DOWN", "REBOOT_ISSUED"]), "maintenance", "REBOOT_ISSUED"),
    (("RUNNING", "ACTIVE", ["idle+drain"], "driver upgrade"), "maintenance", "DRAIN"),
    (("RUNNING", "ACTIVE", ["DRAINED"], "Prolog error"), "failed", "DRAIN"),
    (("RUNNING", "ACTIVE", ["DOWN*"]), "failed", "DOWN"),
    (("RUNNING", "FAILED"), "failed", "FAILED"),
    (("REPAIRING", "ACTIVE"), "failed", "REPAIRING"),
    (("TERMINATED", "REPAIRING"), "failed", "REPAIRING"),
    (("STAGING", "REPAIRING"), "provisioning", "STAGING"),
    (("REPAIRING", "REPAIRING", ["DOWN"], None, ("ONGOING", "PLANNED_UPDATE")), "maintenance", "REPAIRING"),
    (("REPAIRING", "REPAIRING", [], None, ("ONGOING", "FAILURE_GPU_XID")), "failed", "REPAIRING"),
    (("RUNNING", "ACTIVE", [], None, ("PENDING", "FAILURE_GPU_XID")), "failed", "RUNNING"),
    (("RUNNING", "REPAIRING", [], None, ("PENDING", "PLANNED_UPDATE")), "maintenance", "RUNNING"),
    (("STOPPING", "ACTIVE"), "stopped", "STOPPING"),
    (("STOPPING", "ACTIVE", ["POWERING_DOWN"]), "terminating", "STOPPING"),
    (("RUNNING", "ACTIVE", ["DOWN"], STOPPED), "provisioning", "DOWN"),
    (("TERMINATED", "ACTIVE", ["DOWN"], STOPPED), "stopped", "TERMINATED"),
    (("STOPPING", "SUSPENDING"), "stopped", "SUSPENDING"),
    (("RUNNING", "DELETING", ["DOWN"]), "terminating", "DELETING"),
    (("HIBERNATING", "ACTIVE"), "unknown", "HIBERNATING"),
    (("RUNNING", "QUARANTINED"), "unknown", "QUARANTINED"),
]
SPOT = [
    (("STOPPING", "FAILED", ["DOWN"]), "terminating", "STOPPING"),
    (("TERMINATED", "FAILED", ["DOWN"], STOPPED), "stopped", "TERMINATED"),
    (("RUNNING", "ACTIVE", ["DOWN"], STOPPED), "provisioning", "DOWN"),
    (("RUNNING", "REPAIRING"), "provisioning", "REPAIRING"),
    (("RUNNING", "ACTIVE", ["DOWN"], "Xid 79"), "failed", "DOWN"),
]


@pytest.mark.parametrize(
    ("option", "cases"), [("on_demand", ON_DEMAND), ("spot", SPOT), ("flex_start", SPOT)]
)
def test_the_vm_the_nodes_api_and_slurm_combine_into_one_state(world, watcher, option, cases):
    cluster = world.add_cluster("gcp", "train", len(cases))
    cluster.groups[0].purchase_option = option
    for node, (shown, _, _) in zip(cluster.nodes, cases, strict=True):
        show(node, *shown)
    nodes = watcher.read().nodes
    assert [(case[0], n.state, n.native_state) for case, n in zip(cases, nodes, strict=True)] == cases
    assert {node.purchase_option for node in nodes} == {option}


def test_job_traffic_changes_no_record(world, watcher, train):
    show(train.nodes[2], "RUNNING", "ACTIVE", ["DRAINING"])
    before = watcher.read()
    world.now += timedelta(hours=1)
    train.nodes[0].traits["busy"] = True
    train.nodes[1].traits["slot"] = {"stateMessage": "Running 2 jobs", "slurmDetails": {"states": ["MIXED"]}}
    show(train.nodes[2], "RUNNING", "ACTIVE", ["DRAINED"])
    assert watcher.read() == before


def test_upcoming_maintenance_is_dated_in_utc(world, watcher, train):
    train.nodes[0].maintenance_at = world.now + timedelta(days=3)
    node = watcher.read().nodes[0]
    assert (node.state, node.maintenance_at.isoformat()) == ("ready", "2027-01-04T00:00:00+00:00")
    assert node.details.maintenance.maintenance_reasons == ("PLANNED_UPDATE",)


def test_a_reconciling_clusters_operation_tells_creating_updating_and_deleting_apart(google, watcher, train):
    for state in ("provisioning", "ready", "updating", "terminating"):
        train.state = state
        assert watcher.read().cluster.state == state
    assert google.weather.calls["ListOperations"] == 3


def test_a_cluster_stays_terminating_when_its_operation_cannot_be_read(google, watcher, train):
    train.state = "terminating"
    before = watcher.read()
    google.weather.inject("denied", "ListOperations")
    assert watcher.read() == before
    assert list(watcher.caller.warnings) == ["ListOperations"]


@pytest.mark.parametrize(
    ("nodes", "cluster"), [("provisioning",) * 2, ("ready", "updating"), ("terminating",) * 2]
)
def test_without_operations_a_reconciling_cluster_is_judged_by_its_nodes(
    google, watcher, train, nodes, cluster
):
    google.weather.inject("denied", "ListOperations")
    train.state = "updating"
    for node in train.nodes:
        node.state = nodes
    assert watcher.read().cluster.state == cluster
