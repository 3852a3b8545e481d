"""Incidents open and close the same way on every cloud, and alerts are raised and resolved once."""

import pytest

from tests.support.harness import fixed_size


@pytest.fixture(params=["aws", "oci", "yandex", "gcp"])
def anywhere(request, harness_for, world):
    """A six-node cluster on each cloud in turn."""
    cluster = world.add_cluster(request.param, "train", 6, **fixed_size(request.param))
    declared = [{"cloud": "yandex", "cluster": "train", "desired_nodes": 6}]
    harness = harness_for(request.param, group=declared)
    harness.events()
    return harness, cluster


def named(events, name):
    return [event for event in events if event.name == name]


def incidents(events):
    return [
        incident for event in named(events, "cluster.incident_resolved") for incident in event.data.incidents
    ]


def test_a_node_that_leaves_is_succeeded_by_the_next_new_one(anywhere, world):
    harness, cluster = anywhere
    lost = cluster.nodes[2]
    world.remove(cluster, lost)
    events = harness.events()
    opened_at = world.now
    successor = world.add_node(cluster, cluster.groups[0], "provisioning")
    events += harness.events(minutes=10)
    world.recover(successor)
    events += harness.events(minutes=10)
    story = [event for event in events if event.data.incident_id]
    assert [(e.name, e.data.severity) for e in story] == [
        ("node.removed", "warning"),
        ("cluster.incident", "warning"),
        ("node.replaced", "info"),
        ("node.recovered", "info"),
        ("cluster.incident_resolved", "info"),
    ]
    [incident] = incidents(events)
    assert {event.data.incident_id for event in story} == {incident.incident_id}
    assert (incident.kind, incident.opened_at, incident.repair_minutes) == ("inferred", opened_at, 20)
    assert (incident.instance_id, incident.replacement_instance_id) == (
        lost.instance_id,
        successor.instance_id,
    )


def test_a_swap_between_two_polls_is_one_incident(anywhere, world):
    harness, cluster = anywhere
    world.replace(cluster, cluster.nodes[0])
    events = harness.events()
    assert len(named(events, "node.replaced")) == len(named(events, "cluster.incident")) == 1
    assert [incident.repair_minutes for incident in incidents(events)] == [0]


def test_a_patch_roll_and_a_deletion_raise_nothing(anywhere, world):
    harness, cluster = anywhere
    events = []
    for state in ("maintenance", "ready"):
        for node in cluster.nodes:
            node.state = state
        events += harness.events()
    cluster.state = "terminating"
    for node in cluster.nodes:
        node.state = "terminating"
    events += harness.events()
    world.clusters.clear()
    events += harness.events() + harness.events()
    assert len(named(events, "node.removed")) == 6
    assert {event.data.severity for event in events} == {"info"}


@pytest.mark.parametrize(
    "between", ["pending", "no instance", "off the list", "off the list, then no instance"]
)
def test_hyperpod_replacing_quietly_is_one_incident_and_one_replacement(synced, world, cluster, between):
    node, lost = cluster.nodes[1], cluster.nodes[1].instance_id
    node.state = "provisioning"
    events, first_seen = synced.events(), world.now
    if "off the list" in between:
        world.remove(cluster, node)
        events += synced.events()
        cluster.groups[0].nodes.append(node)
    if "no instance" in between:
        node.instance_id = None
        events += synced.events()
    world.replace(cluster, node, "provisioning")
    events += synced.events()
    world.recover(node)
    events += synced.events()
    [replaced], [incident] = named(events, "node.replaced"), incidents(events)
    assert (replaced.data.replaces.instance_id, replaced.data.instance_id) == (lost, node.instance_id)
    assert (incident.opened_at, incident.closed_at, incident.instance_id) == (first_seen, world.now, lost)
    assert len(named(events, "cluster.incident")) == 1


def test_a_rack_failing_is_eighteen_events_for_machines_and_one_for_people(synced, world, cluster):
    world.resize(cluster, 400)
    synced.events()
    rack = cluster.nodes[:18]
    for node in rack:
        world.fail(node)
    *failures, alert = synced.events()
    assert [event.name for event in failures] == ["node.failed"] * 18
    assert (alert.name, alert.data.gpus_affected) == ("cluster.incident", 144)
    assert set(alert.data.incident_ids) == {event.data.incident_id for event in failures}
    for node in rack[1:]:
        world.recover(node)
    assert synced.names() == ["node.recovered"] * 17
    world.recover(rack[0])
    _, resolution = synced.events()
    assert (resolution.name, resolution.data.alert_id) == ("cluster.incident_resolved", alert.data.alert_id)


def test_a_node_that_was_never_ready_has_an_incident_but_no_failure_rate(synced, world, cluster):
    world.resize(cluster, 5, state="provisioning")
    events = synced.events()
    world.fail(cluster.nodes[-1])
    events += synced.events()
    world.replace(cluster, cluster.nodes[-1])
    events += synced.events()
    assert len(named(events, "node.failed")) == len(named(events, "cluster.incident")) == 1
    [incident] = synced.fleet.report("incidents")
    assert (incident["kind"], incident["repair_minutes"]) == ("found", None)
    assert incident["lost_gpu_hours"] == pytest.approx(8 * 5 / 60)
    [reliability] = synced.fleet.report("reliability")
    assert (reliability["incidents"], reliability["repair_minutes_median"]) == (0, None)


@pytest.mark.parametrize(("cloud", "dynamic"), [("aws", False), ("gcp", False), ("gcp", True)])
def test_spot_and_dynamic_nodes_come_and_go_quietly(harness_for, world, cloud, dynamic):
    cluster = world.add_cluster(cloud, "train", 3)
    group = cluster.groups[0]
    if dynamic:
        world.add_node(cluster, group).dynamic = True
    else:
        group.purchase_option = "spot"
    harness = harness_for(cloud)
    harness.events()
    world.replace(cluster, cluster.nodes[-1])
    events = harness.events()
    world.remove(cluster, cluster.nodes[-1])
    events += harness.events()
    assert named(events, "node.removed") and {event.data.severity for event in events} == {"info"}


def test_a_failure_during_a_scale_down_is_one_incident(synced, world, cluster):
    world.resize(cluster, 3)
    world.remove(cluster, cluster.nodes[0])
    [alert] = named(synced.events(), "cluster.incident")
    assert len(alert.data.incidents) == 1


def test_an_incident_ends_unrepaired_when_the_node_is_no_longer_wanted(synced, world, cluster):
    world.remove(cluster, cluster.nodes[0])
    synced.events()
    world.resize(cluster, 3)
    [incident] = incidents(synced.events())
    assert (incident.closed_at, incident.repair_minutes) == (world.now, None)


def test_with_no_desired_size_a_lost_node_is_awaited_for_a_day(harness_for, world):
    cluster = world.add_cluster("yandex", "train", 3)
    harness = harness_for("yandex")
    harness.events()
    world.fail(cluster.nodes[0])
    harness.events()
    del cluster.groups[0].nodes[:2]
    assert harness.names() == ["node.removed"] * 2
    assert harness.names(minutes=24 * 60) == []  # One clock's word that a day has passed ends nothing.
    assert harness.names(minutes=24 * 60) == ["cluster.incident_resolved"]


def test_a_shortfall_counts_only_observed_time(synced, world, cluster):
    cluster.groups[0].desired = 6
    assert synced.names() == ["group.changed"]
    assert synced.names(minutes=600) == []  # counts as one interval
    assert [synced.names(minutes=10) for _ in range(2)] == [[], []]
    [short] = synced.events()
    assert (short.name, short.data.severity, short.data.gpus_affected) == ("group.short", "critical", 16)
    assert synced.names() == []
    world.resize(cluster, 6)
    restored = synced.events()[-1]
    assert (restored.name, restored.data.alert_id) == ("group.restored", short.data.alert_id)


def test_maintenance_and_the_tolerance_are_no_shortfall(synced, world, cluster):
    synced.configure(shortfall_after="0s")
    world.resize(cluster, 20)
    cluster.nodes[0].state, cluster.nodes[-1].state = "maintenance", "provisioning"
    assert "group.short" not in synced.names()
    cluster.nodes[-2].state = "provisioning"
    assert "group.short" in synced.names()


@pytest.mark.parametrize("call", ["ListClusters", "ListClusterNodes"])
def test_failing_reads_raise_one_alert_after_three_intervals(synced, call):
    synced.weather.inject("denied", call)
    results = [synced.sync() for _ in range(6)]
    assert [len(result.events) for result in results] == [0, 0, 0, 1, 0, 0]
    [stale] = results[3].events
    assert (stale.name, stale.data.severity, stale.data.owners) == ("sync.stale", "critical", ("vision",))
    synced.weather.clear()
    [recovered] = synced.events()
    assert (recovered.name, recovered.data.alert_id) == ("sync.recovered", stale.data.alert_id)


def test_retiring_a_scope_removes_its_records_and_resolves_every_alert(synced, world, cluster):
    synced.configure(shortfall_after="0s")
    world.fail(cluster.nodes[0])
    synced.events()
    synced.weather.inject("denied")
    synced.sync()
    synced.sync(minutes=15)
    scope = "aws/111122223333/us-east-1"
    events = synced.fleet.retire(scope).events
    assert {e.name for e in events if e.data.alert_id} == {
        "cluster.incident_resolved",
        "group.restored",
        "sync.recovered",
    }
    assert [(e.data.cause, e.data.severity) for e in events if not e.data.alert_id] == [
        ("config", "info")
    ] * 6
    synced.weather.clear()
    assert (synced.sync().outcome, synced.fleet.nodes(), synced.fleet.status().scopes) == ("skipped", [], [])
    assert synced.fleet.events()[0].name == "sync.baseline"
    synced.fleet.retire(scope, undo=True)
    synced.events()
    assert len(synced.fleet.nodes()) == 4


def test_an_incident_ends_though_the_replacement_was_only_ever_seen_terminating(synced, world, cluster):
    node, cluster.groups[0].desired = cluster.nodes[0], 3
    node.state = "terminating"
    assert "cluster.incident" not in synced.names()
    world.replace(cluster, node, "terminating")
    names = synced.names()
    world.remove(cluster, node)
    names += synced.names()
    assert names.count("cluster.incident") == names.count("cluster.incident_resolved")
