"""What every adapter must do, through its real client, its simulator and the unchanged core."""

import gzip
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gpufleet.clouds import cloud_named, cloud_names
from gpufleet.config import parse_config
from gpufleet_sim.world import CANARY, habits_of


@pytest.fixture(params=cloud_names())
def cloud(request):
    return request.param


@pytest.fixture
def cluster(world, cloud):
    if not habits_of(cloud).is_one_cluster:
        world.add_cluster(cloud, "other", 2)
    return world.add_cluster(cloud, "train", 5, labels={"team": "vision"})


@pytest.fixture
def synced(harness_for, cloud, cluster):
    harness = harness_for(cloud)
    assert harness.names() == ["sync.baseline"]
    return harness


def inventory(harness):
    fleet, by_age = harness.fleet, {"stale", "ready_nodes", "ready_gpus"}
    return [row.model_dump(exclude=by_age) for row in (*fleet.clusters(), *fleet.groups(), *fleet.nodes())]


def test_records_match_the_truth(synced, cloud, cluster):
    nodes = synced.fleet.nodes(cluster="train")
    assert {(n.instance_id, n.private_ip) for n in nodes} == {
        (n.instance_id, n.private_ip) for n in cluster.nodes
    }
    assert {(n.state, n.owner, n.stale, n.pending) for n in nodes} == {("ready", "vision", False, ())}
    assert all(n.gpu_count and n.gpu_model and n.gpu_vendor and n.gpu_memory_mib for n in nodes)
    [record], [group] = synced.fleet.clusters(cluster="train"), synced.fleet.groups(cluster="train")
    assert (record.state, record.account, record.created_at) == ("ready", cluster.account, cluster.created_at)
    assert {(n.cluster_id, n.group) for n in nodes} == {(record.id, group.name)}
    assert group.desired_nodes in (5, None)
    assert group.gpus_per_node == nodes[0].gpu_count
    rows = inventory(synced)
    assert len({row["id"] for row in rows}) == len(rows)
    assert all(row["id"].startswith(f"{cloud}:") and row["details"]["cloud"] == cloud for row in rows)
    assert not any(value == "" for row in rows for value in row.values())


@pytest.mark.parametrize("state", ["provisioning", "maintenance", "failed", "terminating"])
def test_node_states_are_read(synced, cluster, state):
    cluster.nodes[0].state = state
    synced.events()
    assert [n.instance_id for n in synced.fleet.nodes(state=state)] == [cluster.nodes[0].instance_id]


def test_an_unchanged_cloud_makes_no_event_and_no_snapshot_however_it_pages(synced):
    snapshots = synced.fleet.ledger.objects.entries("snapshots/")
    weather = synced.weather
    weather.page_size, weather.empty_pages, weather.shuffle, weather.repeat_items = 2, True, True, True
    assert synced.names() == []
    assert synced.names(minutes=24 * 60) == []
    assert synced.fleet.ledger.objects.entries("snapshots/") == snapshots


def test_a_failure_and_a_replacement_are_one_incident(synced, world, cluster):
    node, lost = cluster.nodes[1], cluster.nodes[1].instance_id
    world.fail(node)
    failed, alert = synced.events()
    assert (failed.name, failed.data.severity, alert.name) == ("node.failed", "warning", "cluster.incident")
    url = failed.data.console_url
    assert url.startswith("https://") if synced.server.habits.has_console else url is None
    successor = world.replace(cluster, node)
    events = {event.name: event for event in synced.events()}
    assert events.keys() - {"node.removed"} == {"node.replaced", "cluster.incident_resolved"}
    replaced = events["node.replaced"].data
    assert (replaced.replaces.instance_id, replaced.instance_id) == (lost, successor.instance_id)
    assert replaced.incident_id == failed.data.incident_id


def test_scaling_raises_nothing_above_info(synced, world, cluster):
    world.resize(cluster, 8, state="provisioning")
    events = synced.events()
    world.resize(cluster, 3)
    events += synced.events() + synced.events()  # With no desired size, five at once are held for a sync.
    names = [event.name for event in events]
    assert (names.count("node.added"), names.count("node.removed")) == (3, 5)
    assert {event.data.severity for event in events} == {"info"}


@pytest.mark.parametrize("fault", ["denied", "unauthenticated", "unavailable", "html", "reset"])
@pytest.mark.parametrize("call", ["list_call", "members_call"])
def test_a_failed_listing_removes_nothing(synced, call, fault):
    before, name = inventory(synced), getattr(synced.server, call)
    synced.weather.inject(fault, name)
    result = synced.sync()
    assert not result.ok and name in result.errors[0]
    assert result.events == ()
    assert inventory(synced) == before
    assert all(node.stale for node in synced.fleet.nodes())
    synced.weather.clear()
    assert synced.names() == []
    assert not any(node.stale for node in synced.fleet.nodes())


@pytest.mark.parametrize("call", ["list_call", "members_call"])
def test_an_empty_body_removes_nothing(synced, world, call):
    synced.weather.inject("empty", getattr(synced.server, call))
    assert synced.sync().events == ()
    assert [node.stale for node in synced.fleet.nodes()] == [True for _ in world.nodes()]


def test_a_lost_page_removes_nothing(synced):
    synced.weather.page_size = 1
    synced.weather.inject("denied", synced.server.members_call, skip=3)
    result = synced.sync()
    assert not result.ok and result.events == ()


def test_a_passing_fault_is_retried(synced):
    synced.weather.inject("throttled", synced.server.list_call, times=1)
    synced.weather.inject("unavailable", synced.server.members_call, times=1)
    assert synced.names() == []


def test_repeating_page_tokens_are_refused(synced):
    synced.weather.tokens = "repeating"
    result = synced.sync()
    assert "page token" in result.errors[0] and result.events == ()


@pytest.mark.parametrize("fault", ["hang", "drip", "endless"])
def test_a_reply_that_never_ends_costs_only_the_deadline(synced, fault):
    synced.configure(deadline="0.7s")
    if fault == "endless":
        synced.weather.tokens = "endless"
    else:
        synced.weather.inject(fault, synced.server.members_call)
    began = time.monotonic()
    result = synced.sync()
    assert not result.ok and result.events == ()
    assert time.monotonic() - began < 15  # far above the deadline, and below one call's own timeout


def test_each_optional_call_may_fail_without_changing_a_record(synced, cloud):
    before = inventory(synced)
    for call in cloud_named(cloud).operations:
        if not call.required:
            synced.weather.clear()
            synced.weather.calls.clear()
            synced.weather.inject("denied", call.name)
            result = synced.sync(minutes=24 * 60)
            assert (result.errors, result.events) == ((), ()), call.name
            assert bool(result.warnings) == bool(synced.weather.calls[call.name]), call.name
    assert inventory(synced) == before


def test_every_call_made_is_declared_and_documented(synced, cloud):
    declared = {call.name for call in cloud_named(cloud).operations}
    assert set(synced.weather.calls) <= declared
    page = (Path(__file__).parents[2] / "docs" / "clouds" / f"{cloud}.md").read_text()
    assert [name for name in declared if name not in page] == []


def test_no_secret_is_stored_or_reported(synced, world, cluster, caplog):
    caplog.set_level("INFO")
    world.fail(cluster.nodes[0])
    results = [synced.sync()]
    synced.weather.inject("unauthenticated")
    results.append(synced.sync())
    stored = [path.read_bytes() for path in (synced.folder / ".gpufleet").rglob("*") if path.is_file()]
    texts = [gzip.decompress(body) if body.startswith(b"\x1f\x8b") else body for body in stored]
    assert len(texts) > 4
    assert CANARY.encode() not in b"".join(texts)
    assert CANARY not in repr(results) + caplog.text


@pytest.mark.parametrize("reference", ["env:NO_SUCH_VARIABLE", "file:no-such-file", "secret:no-such-secret"])
def test_a_missing_credential_is_named_and_nothing_else_is_tried(harness_for, cloud, backplane, reference):
    harness = harness_for(cloud)
    harness.configure({"credentials": reference})
    assert reference.partition(":")[2] in harness.sync().errors[0]
    assert not harness.weather.calls


def test_a_rotated_secret_is_picked_up(synced, backplane):
    backplane.secrets["gpufleet/key"] = '{"what": "the wrong kind of secret"}'
    synced.configure({"credentials": "secret:gpufleet/key"})
    assert "credentials" in synced.sync().errors[0]
    backplane.secrets["gpufleet/key"] = synced.server.secret()
    assert synced.names() == []


def test_a_source_survives_the_trip_to_lambda(synced):
    config = synced.fleet.config
    copy = parse_config(config.as_table(), Path("/elsewhere"))
    assert copy.as_table() == config.as_table()
    assert copy.sources[0].fingerprint == config.sources[0].fingerprint


def test_declarations_load_no_sdk(cloud):
    code = f"import sys, gpufleet.clouds.{cloud}; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"botocore", "oci", "grpc", "google.auth", "requests", "urllib3"} & set(loaded)
