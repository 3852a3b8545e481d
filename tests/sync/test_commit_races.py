"""No event is lost or invented, whatever overlaps or fails."""

import json
from datetime import timedelta

import pytest

from gpufleet.model.scope import Scope
from gpufleet_schemas import parse_event

HEAD = "fleet/heads/aws/111122223333/us-east-1.json"


def delivered(backplane):
    return [entry["Detail"]["id"] for entry in backplane.delivered]


def committed(harness):
    return [event.id for event in harness.fleet.events() if event.name != "sync.baseline"]


def on_head_writes(backplane, *faults):
    """Each fault is a name, or something to do just before that write."""
    remaining = list(faults)

    def on_write(key):
        fault = remaining.pop(0) if key == HEAD and remaining else None
        return fault() if callable(fault) else fault

    backplane.on_write = on_write


def test_events_reach_the_bus_as_they_were_committed(on_aws, world, cluster, backplane):
    world.resize(cluster, 30)
    result = on_aws.sync()
    assert (result.published, result.unpublished) == (27, 0)
    entries = sorted(backplane.delivered, key=lambda entry: entry["Detail"]["sequence"])
    assert [parse_event(entry["Detail"]) for entry in entries] == list(result.events)
    assert {(e["Source"], e["DetailType"]) for e in entries} == {
        ("gpufleet", "group.changed"),
        ("gpufleet", "node.added"),
    }


def test_an_unchanged_sync_writes_only_the_head(on_aws, backplane):
    written = []
    backplane.on_write = written.append
    on_aws.events()
    assert written == [HEAD]


def test_a_slow_old_sync_never_overwrites_a_newer_one(on_aws, world, cluster, backplane):
    def newer_sync_finishes_first():
        world.recover(cluster.nodes[0])
        world.resize(cluster, 5)
        world.now += timedelta(minutes=1)
        on_aws.another_fleet().sync()

    world.fail(cluster.nodes[0])
    on_head_writes(backplane, newer_sync_finishes_first)
    assert on_aws.sync().outcome == "superseded"
    assert [node.state for node in on_aws.fleet.nodes()] == ["ready"] * 5
    assert [entry["DetailType"] for entry in backplane.delivered] == ["group.changed", "node.added"]
    assert delivered(backplane) == committed(on_aws)


def test_two_first_syncs_make_one_baseline(harness_for, cluster, backplane):
    harness = harness_for("aws", store=f"s3://{backplane.bucket}/fleet", bus="gpufleet")
    on_head_writes(backplane, lambda: harness.another_fleet().sync() and None)
    assert harness.sync().outcome == "superseded"
    assert [entry["DetailType"] for entry in backplane.delivered] == ["sync.baseline"]


@pytest.mark.parametrize("fault", ["landed", "conflict", "lost"])
def test_a_head_write_that_reports_failure_commits_once(on_aws, world, cluster, backplane, fault):
    world.resize(cluster, 5)
    on_head_writes(backplane, fault)
    assert on_aws.names() == ["group.changed", "node.added"]
    assert on_aws.names() == []
    assert delivered(backplane) == committed(on_aws)


def test_nothing_uncommitted_is_published(on_aws, world, cluster, backplane):
    world.resize(cluster, 5)
    backplane.on_write = lambda key: "denied" if key == HEAD else None
    assert "AccessDenied" in on_aws.sync().errors[0]
    assert backplane.delivered == [] == committed(on_aws)


def test_a_lost_cursor_write_repeats_events_under_the_same_ids(on_aws, world, cluster, backplane):
    world.resize(cluster, 5)
    on_head_writes(backplane, None, "denied")
    assert on_aws.sync().unpublished == 2
    assert on_aws.sync().published == 2
    assert delivered(backplane) == committed(on_aws) * 2


def test_a_cursor_moved_by_another_publisher_costs_no_fetch(on_aws, world, cluster, backplane):
    def other_publisher_advances():
        head = json.loads(backplane.objects[HEAD])
        cursors = {bus: {"through": head["last_event"]} for bus in head["cursors"]}
        backplane.objects[HEAD] = json.dumps(head | {"cursors": cursors}).encode()

    world.resize(cluster, 5)
    backplane.buses.clear()
    on_aws.sync()
    backplane.buses.add("gpufleet")
    world.resize(cluster, 6)
    on_head_writes(backplane, other_publisher_advances)
    assert on_aws.sync().outcome == "synced"
    assert delivered(backplane) == committed(on_aws)[2:]


def test_a_missing_bus_swallows_nothing_and_a_failed_fetch_still_publishes(on_aws, world, cluster, backplane):
    backplane.buses.clear()
    for size in range(5, 11):
        world.resize(cluster, size)
        assert "DescribeEventBus" in on_aws.sync().errors[0]
    backplane.buses.add("gpufleet")
    on_aws.weather.inject("denied")
    assert on_aws.sync().published == 12
    assert sorted(delivered(backplane)) == sorted(committed(on_aws))


def test_a_bus_deleted_in_mid_publish_loses_nothing(on_aws, world, cluster, backplane):
    world.resize(cluster, 5)
    backplane.on_entry = lambda event: backplane.buses.clear()
    assert on_aws.sync().unpublished == 2


def test_a_refused_event_is_kept_and_blocks_none_behind_it(on_aws, world, cluster, backplane):
    world.resize(cluster, 60)
    backplane.on_entry = lambda event: "InternalFailure" if int(event["sequence"]) == 3 else None
    assert not on_aws.sync().ok
    assert set(committed(on_aws)) - set(delivered(backplane)) == {committed(on_aws)[1]}
    backplane.on_entry = lambda event: None
    assert on_aws.sync().ok
    assert set(delivered(backplane)) == set(committed(on_aws))


def test_a_store_that_never_had_a_bus_keeps_no_backlog_but_one_that_had_does(
    synced, world, cluster, backplane
):
    for size, bus, published in ((5, None, 0), (6, "gpufleet", 2), (7, None, 0), (7, "gpufleet", 2)):
        world.resize(cluster, size)
        synced.configure(bus=bus)
        assert synced.sync().published == published


def test_large_events_lose_details_but_no_column(on_aws, world, cluster, backplane):
    for index in range(12):
        world.add_cluster("aws", f"wordy-{index}", labels={f"key-{n}": "é" * 780 for n in range(48)})
    assert on_aws.sync().ok
    sent = [parse_event(e["Detail"]).data for e in backplane.delivered if e["DetailType"] == "cluster.added"]
    assert [(data.truncated, data.record.details, len(data.record.labels)) for data in sent] == [
        (True, None, 48)
    ] * 12
    assert all(e.data.record.details for e in on_aws.fleet.events() if e.name == "cluster.added")


def test_a_clock_that_steps_back_keeps_events_in_order(synced, world, cluster):
    latest = world.now
    world.resize(cluster, 5)
    assert {event.time for event in synced.events(minutes=-60)} == {latest}


def test_a_request_older_than_a_complete_sync_is_dropped(synced, world):
    [target], _ = synced.fleet.engine.targets(synced.fleet.sources)
    outcomes = [
        synced.fleet.engine.sync(target, requested_at=world.now + timedelta(seconds=s)).outcome
        for s in (-1, 1)
    ]
    assert outcomes == ["skipped", "synced"]


def test_a_forbidden_head_is_not_a_first_run(on_aws, backplane):
    before = dict(backplane.objects)
    backplane.weather.inject("denied", "GetObject", skip=1)
    assert "s3:ListBucket" in on_aws.sync().errors[0]
    assert backplane.objects == before


def test_a_deleted_head_is_not_a_first_run(on_aws, world, cluster, backplane):
    world.resize(cluster, 5)
    on_aws.events()
    del backplane.objects[HEAD]
    assert "no head" in on_aws.sync().errors[0]
    assert on_aws.fleet.ledger.head(Scope("aws", "111122223333", "us-east-1")).version is None


def test_a_retirement_that_a_sync_overtakes_says_that_it_failed(on_aws, backplane):
    on_head_writes(backplane, lambda: on_aws.another_fleet().sync() and None)
    assert "Run this again" in on_aws.fleet.retire("aws/111122223333/us-east-1").errors[0]
    assert len(on_aws.fleet.nodes()) == 4
