"""What each change is called, and that events and snapshots agree."""

import gzip
import json


def test_the_baseline_counts_and_points_at_its_snapshot(harness_for, world, cluster):
    world.fail(cluster.nodes[0])
    world.add_group(cluster, "new", 1, machine_type="ml.p9.48xlarge")
    event, alert = harness_for("aws").events()
    assert [incident.kind for incident in alert.data.incidents] == ["found"]
    baseline = event.data.baseline
    assert (baseline.nodes, baseline.gpus, baseline.uncounted_nodes, baseline.failed_nodes) == (5, 32, 1, 1)
    with gzip.open(baseline.snapshot) as file:
        header, *records = map(json.loads, file)
    assert header["format"] == 2
    assert [r["id"] for r in records if r["state"] == "failed"] == list(baseline.broken)


def test_the_baseline_waits_until_a_cluster_can_be_read(harness_for, cluster):
    harness = harness_for("aws")
    harness.weather.inject("denied", "DescribeCluster")
    assert harness.sync().events == ()
    harness.weather.clear()
    assert harness.names() == ["sync.baseline"]


def test_an_event_needs_no_second_look_up(synced, world, cluster):
    node = cluster.nodes[2]
    world.fail(node, "Xid 79")
    event, _ = synced.events()
    data = event.data
    assert (event.source, event.time, event.subject) == (
        "aws/111122223333/us-east-1",
        world.now,
        data.record.id,
    )
    assert data.changes["state"].model_dump() == {"before": "ready", "after": "failed"}
    assert (data.cloud, data.account, data.region) == ("aws", "111122223333", "us-east-1")
    assert (data.cluster_name, data.group, data.owner, data.reason) == (
        "train",
        "workers",
        "vision",
        "Xid 79",
    )
    assert (data.instance_id, data.private_ip) == (node.instance_id, node.private_ip) and data.hostname
    assert (data.gpus_affected, data.group_ready, data.group_desired) == (8, 3, 4)


def test_a_cluster_turning_failed_is_critical(synced, cluster):
    cluster.state, cluster.reason = "failed", "No capacity"
    [event] = [event for event in synced.events() if event.name == "cluster.changed"]
    assert (event.data.severity, event.data.reason) == ("critical", "No capacity")


def test_values_learned_late_are_enrichment(harness_for, cluster):
    harness = harness_for("aws")
    harness.weather.inject("denied", "DescribeClusterNode")
    harness.weather.inject("denied", "ListTags")
    assert harness.sync().ok
    assert [node.private_ip for node in harness.fleet.nodes()] == [None] * 4
    harness.weather.clear()
    events = harness.events()
    assert len(events) == 5 and {event.data.cause for event in events} == {"enrichment"}
    assert all(node.private_ip and node.owner == "vision" for node in harness.fleet.nodes())


def test_only_changed_nodes_are_described_and_a_missed_one_is_made_up_quietly(synced, cluster):
    cluster.nodes[0].state = "maintenance"
    synced.weather.inject("denied", "DescribeClusterNode")
    assert synced.names(minutes=0) == ["node.changed"]
    synced.weather.clear()
    synced.weather.calls.clear()
    assert synced.names(minutes=0) + synced.names(minutes=0) == []
    assert synced.weather.calls["DescribeClusterNode"] == 1


def test_every_node_is_described_again_once_a_day(synced):
    synced.weather.calls.clear()
    for _ in range(8):
        synced.events(minutes=180)
    assert synced.weather.calls["DescribeClusterNode"] == 4


def test_a_machine_type_added_in_the_config_is_enrichment(harness_for, world):
    world.add_cluster("aws", "next", 1, machine_type="ml.p9.48xlarge")
    harness = harness_for("aws")
    harness.events()
    assert harness.fleet.status().uncounted_nodes == 1
    harness.configure(machine_types={"ml.p9.48xlarge": {"gpu_model": "H100", "gpu_count": 16}})
    assert {event.data.cause for event in harness.events()} == {"enrichment"}
    assert (harness.fleet.status().ready_gpus, harness.fleet.nodes()[0].gpu_vendor) == (16, "NVIDIA")


def test_narrowing_a_filter_is_config_and_opens_no_incident(harness_for, world):
    world.add_cluster("oci", "keep", 2)
    world.add_cluster("oci", "drop", 2)
    harness = harness_for("oci")
    harness.events()
    for display_name, verb in (("keep", "removed"), (None, "added")):
        harness.configure({"display_name": display_name})
        events = harness.events()
        assert len(events) == 4
        assert {(e.name.split(".")[1], e.data.cause, e.data.cluster_name) for e in events} == {
            (verb, "config", "drop")
        }


def test_a_node_keeps_its_id_through_a_move_and_a_replacement(synced, world, cluster):
    other = world.add_cluster("aws", "other", 1)
    synced.events()
    node = cluster.nodes[0]
    [id] = [row.id for row in synced.fleet.nodes() if row.instance_id == node.instance_id]
    other.groups[0].nodes.append(node)
    assert [e for e in synced.events() if e.data.node_id] == []  # listed in both clusters
    world.remove(cluster, node)
    assert [(e.name, e.subject) for e in synced.events() if e.data.node_id] == [("node.changed", id)]
    world.replace(other, node)
    assert [(e.name, e.subject) for e in synced.events() if e.name.startswith("node")] == [
        ("node.replaced", id)
    ]


def test_an_upgrade_that_adds_fields_or_reorders_them_changes_nothing(synced):
    ledger = synced.fleet.ledger
    key = ledger.heads()[0].chain.snapshot
    header, *records = map(json.loads, gzip.decompress(ledger.objects.get(key).body).splitlines())
    for record in records:
        record.pop("gpu_vendor", None)
        record["details"].pop("threads_per_core", None)
    lines = [json.dumps(line, sort_keys=True) for line in (header, *records)]
    ledger.objects.put(key, gzip.compress("\n".join(lines).encode()))
    assert synced.names() == []
    assert ledger.heads()[0].chain.snapshot == key


def test_a_snapshot_plus_later_events_equals_the_latest_snapshot(harness_for, world):
    clouds = ("aws", "oci", "yandex", "gcp")
    clusters = [world.add_cluster(cloud, "train", 4) for cloud in clouds]
    harness = harness_for(*clouds)

    def stored():
        ledger = harness.fleet.ledger
        return {
            r.id: r.record()
            for head in ledger.heads()
            for rows in ledger.snapshot(head).values()
            for r in rows
        }

    harness.events()
    mirror = stored()
    for step in range(8):
        for cluster in clusters:
            node = world.random.choice(cluster.nodes)
            world.random.choice([world.fail, world.recover, lambda n, c=cluster: world.replace(c, n)])(node)
            world.resize(cluster, world.random.randint(3, 6))
            cluster.labels["team"] = f"team-{step // 3}"
        for event in harness.events():
            if event.name.endswith(".removed"):
                del mirror[event.subject]
            elif not event.data.alert_id:
                mirror[event.subject] = event.data.record
        assert mirror == stored()
