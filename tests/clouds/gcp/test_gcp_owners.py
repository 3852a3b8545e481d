"""VMs outside Cluster Director's Slurm clusters: who owns each, and what real life does to them."""

from datetime import timedelta

import pytest

from gpufleet.clouds.gcp import CLOUD
from gpufleet_sim.gcp import life
from gpufleet_sim.http import Reply

ZONE = "us-central1-a"
PROJECT = "projects/simulated-project"
RELEASED_GRANTS = (
    *("compute.instances.list", "compute.reservations.get", "compute.machineTypes.get"),
    *(f"hypercomputecluster.{each}.list" for each in ("clusters", "nodes", "operations", "locations")),
)


@pytest.fixture
def harness(harness_for):
    return harness_for("gcp")


@pytest.fixture
def add(world):
    return lambda name, nodes=2, **traits: world.add_cluster("gcp", name, nodes, **{"zone": ZONE} | traits)


def layout(harness):
    """For each group: its cluster's kind and name, its name, its desired size and how many nodes it has."""
    fleet = harness.fleet
    kinds, places = {c.id: c.kind for c in fleet.clusters()}, [(n.cluster_id, n.group) for n in fleet.nodes()]
    return sorted(
        (kinds[g.cluster_id], g.cluster_name, g.name, g.desired_nodes, places.count((g.cluster_id, g.name)))
        for g in fleet.groups()
    )


def alerts(events):
    return [event.name for event in events if event.data.alert_id or event.data.severity != "info"]


def lone(count, machine_type="a4-highgpu-8g"):
    return "unclustered", "unclustered", machine_type, None, count


def without_slurm(**selects):
    return {"orchestrator": "computeEngine", "selects": selects}


def vm(name, machine_type, **fields):
    return {
        "id": str(abs(hash(name))),
        "name": name,
        "status": "RUNNING",
        "machineType": machine_type,
        **fields,
    }


@pytest.mark.parametrize(
    ("clusters", "expected"),
    [
        ({"a": {"kind": "gke"}}, [("gke", "a", "workers", 2, 2)]),
        ({"a": {"kind": "slurm", "flex_groups": True}}, [("slurm", "a", "workers", None, 2)]),
        ({"a": {"kind": "instance_group", "regional": True}}, [("instance_group", "a", "default", 2, 2)]),
        (
            {
                kind.replace("_", ""): {"kind": kind, "machine_type": "n2-standard-8"}
                for kind in CLOUD.machine_kinds
            },
            [],
        ),
        ({"a": {"kind": "gke", "region": "us-east5", "zone": "us-east5-b"}}, []),
        ({"a": {"orchestrator": "computeEngine"}}, [("cluster_director", "a", "workers", 2, 2)]),
        (
            {"a": {"orchestrator": "computeEngine", "machine_type": "n2-standard-8"}},
            [("cluster_director", "a", "workers", 2, 2)],
        ),
        (
            {
                "a": {"nodes": 0, **without_slurm(project=PROJECT, labels={"ghpc_deployment": "b"})},
                "b": {"kind": "slurm", "labels": {"ghpc_deployment": "b"}},
                "c": {"kind": "unclustered"},
            },
            [("cluster_director", "a", "existing", None, 2), lone(2)],
        ),
        (
            {
                "a": {
                    "nodes": 0,
                    **without_slurm(instanceGroupManager=f"{PROJECT}/zones/{ZONE}/instanceGroupManagers/b"),
                },
                "b": {"kind": "instance_group"},
            },
            [("cluster_director", "a", "existing", None, 2)],
        ),
        (
            {"a": {"nodes": 0, **without_slurm(project=PROJECT)}, "b": {"kind": "gke"}},
            [("cluster_director", "a", "existing", None, 2)],
        ),
        (
            {"a": {"nodes": 0, **without_slurm(project="projects/other")}, "b": {"kind": "unclustered"}},
            [("cluster_director", "a", "existing", None, 0), lone(2)],
        ),
    ],
)
def test_each_vm_has_one_owner(harness, add, clusters, expected):
    for name, traits in clusters.items():
        add(name, **traits)
    result = harness.sync()
    assert (result.errors, result.warnings, layout(harness)) == ((), (), expected)


def test_a_cluster_selects_the_vms_of_a_reservation(harness, world, add):
    add("a", 0, **without_slurm(reservation=f"projects/123/zones/{ZONE}/reservations/block"))
    world.add_reservation("gcp", "block", 4, used_by=add("b", kind="unclustered"))
    world.add_reservation("gcp", "block-2", 4, used_by=add("c", 1, kind="unclustered"))
    harness.events()
    assert layout(harness) == [("cluster_director", "a", "existing", None, 2), lone(1)]


def test_names_and_types_alone_decide_nothing(harness, add):
    add("pool", kind="instance_group").nodes[0].traits["vm_name"] = "named-by-hand"
    harness.server.other_vms[ZONE] = [
        vm(
            "pool-test",
            "n1-standard-4",
            guestAccelerators=[{"acceleratorType": "nvidia-l4", "acceleratorCount": 1}],
        ),
        vm("plain", "n1-standard-4"),
        vm("new-cpu", "u9-standard-4"),
        vm("new-gpu", "a9-future-8g"),
    ]
    harness.events()
    assert layout(harness) == [
        ("instance_group", "pool", "default", 2, 2),
        lone(1, "a9-future-8g"),
        lone(1, "n1-standard-4"),
    ]
    assert [node.name for node in harness.fleet.nodes() if node.gpu_count is None] == ["new-gpu"]


def test_a_gke_node_whose_labels_arrive_late_is_in_its_pool_from_the_start(harness, add):
    node = add("k8s", kind="gke").nodes[0]
    node.traits["vm"] = {"labels": None}
    harness.events()
    assert layout(harness) == [("gke", "k8s", "workers", 2, 2)]
    node.traits.clear()
    assert [name for name in harness.names() if name.startswith("node.")] == ["node.changed"]
    assert all(node.hostname == node.name for node in harness.fleet.nodes())


@pytest.mark.parametrize("kind", ["gke", "instance_group"])
def test_an_upgrade_opens_no_incident_and_a_later_loss_does(harness, world, add, kind):
    cluster = add("a", 3, kind=kind)
    events = harness.events()
    for node, is_under_way in zip(cluster.nodes, (True, True, False), strict=True):
        cluster.groups[0].traits["upgrading"] = is_under_way
        world.remove(cluster, node)
        world.add_node(cluster, cluster.groups[0])
        events += harness.events()
    assert alerts(events) == []
    world.replace(cluster, cluster.nodes[0], "provisioning")
    assert "cluster.incident" in alerts(harness.events())


def test_planned_maintenance_is_no_incident_and_a_host_error_is(harness, world, add):
    [node] = add("a", 1, kind="gke").nodes
    events = harness.events()
    life.announce_maintenance(node, "PLANNED_UPDATE")
    for step in (life.begin_maintenance, life.clear_maintenance, lambda node: life.serve(node, world.now)):
        step(node)
        events += harness.events()
    assert alerts(events) == []
    life.repair(node)
    assert alerts(harness.events()) == ["node.failed", "cluster.incident"]
    world.replace(world.clusters[0], node).traits.clear()
    assert alerts(harness.events()) == ["cluster.incident_resolved"]


def test_a_gke_pool_that_has_lost_every_node_stays_and_is_short(harness, add):
    cluster = add("a", kind="gke")
    harness.events()
    cluster.groups[0].nodes.clear()
    assert "group.short" in [name for _ in range(5) for name in harness.names(minutes=15)]
    assert layout(harness) == [("gke", "a", "workers", 2, 0)]


def test_vms_that_end_with_a_reservation_in_another_project_open_no_incident(harness, world, add):
    cluster, end = add("a", 4, kind="instance_group"), world.now + timedelta(hours=2)
    block = world.add_reservation(
        "gcp", "b", 4, used_by=cluster, account="owner", traits={"shared_with": cluster.account}
    )
    for node in cluster.nodes:
        life.limit_run(node, end)
    events = harness.events()
    assert harness.fleet.ledger.heads()[0].known_reservations == {}
    world.now = block.ends_at = end
    cluster.groups[0].nodes.clear()
    events += [event for _ in range(3) for event in harness.events(minutes=20)]
    assert alerts(events) == ["capacity.expiring", "capacity.expiry_resolved"]


def test_a_future_reservation_and_the_one_that_it_becomes_are_one_record(harness, world):
    world.add_reservation("gcp", "block", 4, starts_at=world.now + timedelta(days=1))
    world.add_reservation("gcp", "cpus", 4, machine_type="n2-standard-8")
    harness.events()
    [before] = harness.fleet.ledger.heads()[0].known_reservations.values()
    assert (before.name, before.state, before.reserved_nodes) == ("block", "scheduled", 4)
    [event] = harness.events(minutes=24 * 60)
    assert (event.name, event.data.changes["state"].after) == ("reservation.changed", "active")


def test_cluster_directors_api_may_be_off_unless_it_has_clusters(harness, add):
    add("a", kind="gke")
    harness.server.disabled["simulated-project"] = "simulated-project"
    harness.configure({"regions": None})
    result = harness.sync()
    assert (result.errors, result.warnings, len(harness.fleet.nodes())) == ((), (), 2)
    assert [each.call for each in harness.fleet.check() if each.result == "failed"] == []
    harness.server.disabled.clear()
    train = add("train")
    harness.events()
    harness.server.disabled["simulated-project"] = "simulated-project"
    harness.world.resize(train, 3)
    result = harness.sync()
    assert "Enable" in result.errors[0] and result.events == ()
    assert (
        sorted((n.cluster_name, n.stale) for n in harness.fleet.nodes())
        == [("a", False)] * 2 + [("train", True)] * 2
    )


def test_a_zone_that_is_not_reached_proves_no_absence_and_troubles_only_its_region(harness, add):
    add("a", kind="gke")
    harness.events()
    harness.server.unreachable = {"us-east5-a"}
    result = harness.sync()
    assert (result.errors, result.warnings, result.events) == ((), (), ())
    harness.server.unreachable = {ZONE}
    result = harness.sync()
    assert f"could not reach {ZONE}" in result.errors[0].replace("'", "") and result.events == ()


@pytest.mark.parametrize(
    ("call", "body"),
    [
        ("SurveyInstances", {"unreachables": [f"{PROJECT}/zones/{ZONE}"]}),
        ("SurveyInstances", {"unreachables": ["somewhere"]}),
        ("SurveyInstances", {"items": {f"zones/{ZONE}": {"warning": {"code": "UNREACHABLE"}}}}),
        ("SurveyInstances", {"warning": {"code": "PARTIAL_SUCCESS"}}),
        ("ListInstanceGroups", {"unreachables": ["regions/us-central1"]}),
        ("ListGkeClusters", {"missingZones": [ZONE]}),
    ],
)
def test_a_partial_reply_changes_nothing_and_is_reported(harness, add, call, body):
    add("a", kind="gke")
    harness.events()
    harness.server.replies[call] = Reply(body)
    result = harness.sync()
    assert result.events == ()
    [problem] = result.errors if call == "SurveyInstances" else result.warnings
    assert ("SurveyInstances: unavailable" if result.errors else "blind spot") in problem


def test_a_region_that_compute_engine_lacks_is_an_error(harness):
    harness.configure({"regions": ["us-centrl1"]})
    harness.server.disabled["simulated-project"] = "simulated-project"
    assert "did you mean 'us-central1'" in harness.sync().errors[0]


def test_with_the_released_grants_nothing_known_changes_and_each_blind_spot_has_its_grant(harness, add):
    add("train")
    add("exported", 0, **without_slurm(project=PROJECT, labels={"exported": "yes"}))
    harness.configure({"kinds": ["cluster_director"]})
    harness.weather.inject("denied", "ListNodes")
    harness.weather.inject("denied", "ListOrchestrators")  # The released version did not make this call.
    add("chosen", kind="unclustered", labels={"exported": "yes"})
    add("k8s", kind="gke")
    add("pool", kind="instance_group")
    harness.events()
    harness.weather.faults.pop()
    refused = [each for each in CLOUD.operations if each.grant not in RELEASED_GRANTS]
    for operation in refused:
        harness.weather.inject("denied", operation.name)
    harness.configure({"kinds": None})
    assert {event.data.cause for event in harness.events()} == {"config", "enrichment"}
    assert len(harness.fleet.nodes()) == 8
    fixes = " ".join(spot.fix for spot in harness.fleet.status().blind_spots)
    assert [each.grant for each in refused if not each.discovery and each.grant not in fixes] == []


def test_an_empty_region_costs_four_calls_and_cpu_machines_next_to_none(harness, add):
    def calls():
        harness.weather.calls.clear()
        harness.events()
        return harness.weather.calls.total()

    assert calls() == 4
    add("a", 8, kind="gke")
    few = calls()
    harness.server.other_vms[ZONE] = [vm(f"web-{n}", "e2-standard-4") for n in range(20_000)]
    # The first page of the project's VMs no longer shows that the region's two other zones are empty.
    assert calls() == few + 2 and len(harness.fleet.nodes()) == 8
