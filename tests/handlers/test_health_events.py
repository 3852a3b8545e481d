"""HyperPod's health events, from the function's queue to the bus."""

import json
import tomllib

import pytest

from gpufleet.config import parse_config
from gpufleet.delivery.filter import EventFilter
from tests.delivery.manual import code_blocks

FAILED, LOST, BACK = "node.failed", "cluster.incident", "cluster.incident_resolved"


@pytest.fixture
def node(aws):
    """A node that has been seen ready. The baseline is taken off the bus."""
    aws.tick()
    aws.queue.delivered.clear()
    aws.wait(minutes=1)
    return aws.cluster.nodes[0]


def send(aws, event):
    aws.queue.send(json.dumps(event), "hyperpod")


def report(aws, node, *arguments, **keys):
    event = aws.life.health_event(node, *arguments, **keys)
    send(aws, event)
    return event


def data_of(aws, name):
    """Of the one event of this name."""
    [data] = (entry["Detail"]["data"] for entry in aws.queue.delivered if entry["DetailType"] == name)
    return data


def states(aws):
    return sorted(node.state for node in aws.harness.fleet.nodes())


def inboxes(aws):
    return [key for key in aws.queue.objects if "/evidence/" in key]


@pytest.mark.parametrize(
    ("reason", "action", "told"),
    [
        (None, "Replace", "Unhealthy (repair action: Replace)"),
        ("Xid 79,\n  on GPU 3", "Reboot", "Xid 79, on GPU 3 (repair action: Reboot)"),
        ("Xid 79", None, "Xid 79"),
        ("x" * 99_000, "y" * 99_000, f"{'x' * 300} (repair action: {'y' * 40})"),
        ("half a pair: \ud83d", "None", "half a pair: ? (repair action: None)"),
    ],
    ids=["no reason", "two lines", "no action", "too long", "broken text"],
)
def test_a_node_that_the_api_calls_running_fails_in_the_providers_words(aws, node, reason, action, told):
    event = report(aws, node, action=action, reason=reason)
    aws.wait(minutes=2)
    aws.drain()
    assert aws.published == [FAILED, LOST]
    failed, [incident] = data_of(aws, FAILED), data_of(aws, LOST)["incidents"]
    assert (failed["instance_id"], failed["reason"]) == (node.instance_id, told)
    assert failed["record"]["native_state"] == "Running"
    assert (incident["kind"], incident["opened_at"]) == ("reported", event["time"])


def test_a_steady_failed_node_makes_no_further_event_or_call(aws, node):
    described = aws.weather.calls["DescribeClusterNode"]
    report(aws, node)
    aws.drain()
    for _ in range(4):
        aws.tick()
    assert (aws.published, states(aws)) == ([FAILED, LOST], ["failed", "ready"])
    assert aws.weather.calls["DescribeClusterNode"] == described


@pytest.mark.parametrize("continuous", [True, False])
def test_a_fault_is_announced_although_its_repair_is_over_by_the_next_read(aws, continuous):
    aws.cluster.traits["continuous"] = continuous
    aws.tick()
    node, lost = aws.cluster.nodes[0], aws.cluster.nodes[0].instance_id
    report(aws, node)
    aws.wait(minutes=20)
    aws.life.launch_instance(node)
    aws.life.finish(node)
    aws.drain()
    assert (data_of(aws, FAILED)["instance_id"], states(aws)) == (lost, ["ready", "ready"])
    [incident] = data_of(aws, BACK)["incidents"]
    assert (incident["kind"], incident["replacement_instance_id"]) == ("reported", node.instance_id)
    assert round(incident["repair_minutes"]) == 20


@pytest.mark.parametrize("call", [None, "ListClusterNodes"])
def test_a_fault_is_announced_although_the_cloud_cannot_be_read(aws, node, call):
    aws.weather.inject("denied", call)
    report(aws, node)
    aws.drain()
    assert aws.published == [FAILED, LOST]
    aws.weather.clear()
    aws.tick()
    assert (aws.published, states(aws)) == ([FAILED, LOST], ["failed", "ready"])


def test_evidence_outlives_a_request_that_another_sync_has_answered(aws, node):
    aws.queue.hyperpod_event()
    aws.deliver()
    report(aws, node)
    aws.deliver()  # This sync begins after the health event arrived, but before its evidence is kept.
    assert aws.published == []
    aws.drain()
    assert aws.published == [FAILED, LOST]


def test_a_rack_of_health_events_is_one_alert_and_one_read(aws):
    aws.world.resize(aws.cluster, 18)
    aws.tick()
    for node in aws.cluster.nodes:
        aws.wait(seconds=1)
        report(aws, node)
    aws.drain()
    assert (aws.published.count(FAILED), len(data_of(aws, LOST)["incidents"]), aws.listings) == (18, 18, 2)


def test_with_one_unreadable_cluster_a_burst_is_still_one_sync(aws, node):
    aws.world.add_cluster("aws", "locked", 1)
    aws.weather.inject("denied", "DescribeCluster", cluster="locked")
    for _ in range(28):
        aws.wait(seconds=2)
        aws.queue.hyperpod_event()
    report(aws, node)
    aws.drain()
    assert (aws.listings, aws.published) == (2, [FAILED, LOST])


def test_a_repeat_changes_nothing_before_or_after_the_repair(aws, node):
    event = report(aws, node, action="Reboot")
    for step in (lambda node: None, aws.life.start_repair, aws.life.finish, lambda node: None):
        aws.drain()
        step(node)
        aws.tick()
        send(aws, event)
    aws.drain()
    assert aws.published == [FAILED, LOST, "node.changed", "node.recovered", BACK]


def test_a_late_event_gives_its_reason_to_a_node_in_repair_and_opens_no_second_incident(aws, node):
    event = aws.life.health_event(node, action="Reboot")
    aws.life.start_repair(node)
    aws.tick()
    send(aws, event)
    aws.drain()
    aws.life.finish(node)
    aws.tick()
    assert aws.published == ["node.changed", LOST, FAILED, "node.recovered", BACK]
    assert data_of(aws, FAILED)["incident_id"] == data_of(aws, LOST)["incident_id"]


@pytest.mark.parametrize("repair", ["start_repair", "launch_instance"])
def test_an_event_that_comes_after_the_repair_was_seen_fails_no_healthy_node(aws, node, repair):
    event = aws.life.health_event(node)
    for step in (getattr(aws.life, repair), aws.life.finish):
        step(node)
        aws.tick()
    published = aws.published
    send(aws, event)
    aws.drain()
    aws.tick()
    assert (aws.published, published[-1], states(aws)) == (published, BACK, ["ready", "ready"])


def test_a_fault_that_arrives_after_its_recovery_leaves_the_node_ready(aws, node):
    fault = aws.life.health_event(node)
    aws.wait(minutes=1)
    report(aws, node, "Healthy")
    aws.drain()
    send(aws, fault)
    aws.drain()
    assert (aws.published, states(aws)) == ([], ["ready", "ready"])


@pytest.mark.parametrize("synced_between", [True, False])
def test_a_healthy_report_ends_the_fault(aws, node, synced_between):
    report(aws, node, action="None")
    if synced_between:
        aws.drain()
    aws.wait(minutes=1)
    report(aws, node, "Healthy")
    aws.drain()
    assert aws.published == [FAILED, LOST, "node.recovered", BACK]


def test_an_event_dated_in_the_future_does_not_outrank_later_ones(aws, node):
    send(aws, aws.life.health_event(node) | {"time": "2099-01-01T00:00:00Z"})
    aws.drain()
    report(aws, node, "Healthy")
    aws.drain()
    assert aws.published == [FAILED, LOST, "node.recovered", BACK]


@pytest.mark.parametrize(("action", "state"), [("Reboot", "ready"), ("Replace", "failed")])
def test_a_reboot_that_no_read_saw_ends_the_fault_after_half_an_hour(aws, node, action, state):
    report(aws, node, action=action)
    aws.drain()
    for _ in range(5):
        aws.tick()
    assert states(aws) == ["failed", "ready"]
    aws.tick()
    assert (states(aws), BACK in aws.published) == ([state, "ready"], state == "ready")


def refuse_writes(prefix, fault):
    return lambda aws: setattr(aws.queue, "on_write", lambda key: fault if f"/{prefix}/" in key else None)


def mend(aws):
    aws.queue.on_write, aws.queue.refuses_messages = lambda key: None, False
    aws.queue.weather.clear()
    aws.queue.buses.add("gpufleet")
    aws.deploy()


DISPATCH_FAULTS = {
    "the store cannot be read": lambda aws: aws.queue.weather.inject("denied", "GetObject"),
    "the sources' scopes cannot be read": lambda aws: aws.queue.weather.inject(
        "denied", "GetObject", times=1
    ),
    "the inbox refuses the write": refuse_writes("evidence", "denied"),
    "the queue refuses the request": lambda aws: setattr(aws.queue, "refuses_messages", True),
}
SYNC_FAULTS = {
    "the request is lost": lambda aws: aws.queue.records.clear(),
    "the inbox cannot be read": lambda aws: aws.queue.weather.inject("denied", "GetObject", skip=1),
    "the snapshot is not written": refuse_writes("snapshots", "denied"),
    "the change set is not written": refuse_writes("changes", "denied"),
    "the head is not written": refuse_writes("heads", "denied"),
    "the bus takes nothing": lambda aws: aws.queue.weather.inject("denied", "PutEvents"),
}


@pytest.mark.parametrize("fault", DISPATCH_FAULTS)
def test_the_event_goes_back_to_the_queue_if(aws, node, fault):
    event = report(aws, node)
    DISPATCH_FAULTS[fault](aws)
    assert not aws.deliver()
    assert not aws.queue.records
    mend(aws)
    send(aws, event)
    aws.drain()
    assert aws.published == [FAILED, LOST]


@pytest.mark.parametrize("fault", SYNC_FAULTS)
def test_the_next_tick_announces_the_fault_if(aws, node, fault):
    report(aws, node)
    assert aws.deliver()
    SYNC_FAULTS[fault](aws)
    aws.drain()
    assert aws.published == []
    mend(aws)
    aws.life.launch_instance(node)
    aws.life.finish(node)
    aws.tick()
    assert aws.published == [FAILED, LOST, "node.replaced", BACK]


def test_a_crash_between_the_announcement_and_the_read_announces_nothing_twice(aws, node):
    report(aws, node)
    aws.deliver()
    request = aws.queue.records[0]
    aws.weather.before_call = lambda call: refuse_writes("heads", "denied")(aws)
    aws.deliver()
    aws.weather.clear()
    mend(aws)
    aws.queue.records.append(request)
    aws.drain()
    aws.tick()
    assert (aws.published, states(aws)) == ([FAILED, LOST], ["failed", "ready"])


@pytest.mark.parametrize(
    "spoil",
    [
        lambda event: event["detail"]["HealthSummary"].update(HealthStatus="Degraded"),
        lambda event: event["detail"]["HealthSummary"].update(HealthStatusReason={"a": 1}),
        lambda event: event["detail"].update(HealthSummary=None),
        lambda event: event["detail"].update(InstanceId=""),
        lambda event: event.update(detail=[]),
        lambda event: event.update(time="soon"),
        lambda event: event.update({"detail-type": "SageMaker HyperPod Cluster Event"}),
    ],
)
def test_an_event_that_is_not_understood_is_only_a_wake_up(aws, node, spoil):
    event = aws.life.health_event(node)
    spoil(event)
    send(aws, event)
    aws.drain()
    assert (aws.listings, aws.published, inboxes(aws)) == (2, [], [])


@pytest.mark.parametrize("elsewhere", [{"region": "eu-west-1"}, {"account": "999999999999"}])
def test_no_evidence_is_kept_for_a_scope_that_no_source_leads_to(aws, node, elsewhere):
    send(aws, aws.life.health_event(node) | elsewhere)
    aws.drain()
    assert (aws.listings, inboxes(aws)) == (1, [])


@pytest.mark.parametrize("has_health_events", [True, False])
def test_the_manuals_drain_subscription_learns_of_an_ordinary_fault(aws, node, has_health_events, tmp_path):
    [example] = (block for block in code_blocks("subscriptions.md", "toml") if '"drain"' in block)
    config = parse_config({"bus": "gpufleet", **tomllib.loads(example)}, tmp_path)
    [drain] = (EventFilter.of(each) for each in config.subscriptions if each.name == "drain")
    if has_health_events:
        report(aws, node)
    aws.life.start_repair(node)
    aws.tick()
    [event] = filter(drain.matches, aws.harness.fleet.events())
    [incident] = event.data.incidents
    assert (incident.instance_id, incident.hostname[:6]) == (node.instance_id, "ip-10-")
    assert (FAILED in aws.published) == has_health_events
