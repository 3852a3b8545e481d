import json

import pytest

from gpufleet.handlers.deployment import STALE, TICKS, UNPUBLISHED, UNSYNCED
from gpufleet.model.head import Head
from gpufleet.model.scope import Scope

SCOPE = "aws/111122223333/us-east-1"
ORGANIZATION = {"organization": True, "role": "reader"}


def test_a_tick_syncs_and_publishes_and_trips_no_alarm(aws):
    aws.tick()
    aws.world.resize(aws.cluster, 3)
    assert aws.tick() == {TICKS: 1, UNSYNCED: 0, STALE: 0, UNPUBLISHED: 0}
    assert sorted(aws.published) == ["group.changed", "node.added", "sync.baseline"]


def test_a_tick_queues_each_scope_in_its_own_group_and_reads_none_itself(aws):
    aws.deploy({"accounts": [f"{n:012d}" for n in range(25)], "role": "reader"})
    aws.queue.tick()
    assert aws.deliver()
    assert len({record["attributes"]["MessageGroupId"] for record in aws.queue.records}) == 25
    assert aws.listings == 0


def test_the_scope_furthest_behind_is_queued_among_the_first(aws):
    aws.deploy({"accounts": [f"{n:012d}" for n in range(60)], "role": "reader"})
    behind = "aws/000000000059/us-east-1"
    for target in aws.harness.fleet.engine.targets(aws.harness.fleet.config.sources)[0]:
        head = Head(scope=str(target.scope), run_id="earlier", time=aws.world.now)
        if head.scope != behind:
            aws.harness.fleet.ledger.swap_head(head, None)
    aws.queue.tick()
    aws.deliver()
    assert behind in aws.queued_scopes[:40]


def test_a_late_tick_is_dropped(aws):
    aws.queue.tick()
    aws.wait(minutes=6)
    assert aws.drain() == {}
    assert aws.listings == 0


def test_a_ticks_request_is_dropped_when_late_but_an_events_is_not(aws):
    aws.queue.tick()
    aws.deliver()
    aws.wait(minutes=6)
    aws.drain()
    assert aws.listings == 0
    aws.queue.hyperpod_event()
    aws.wait(minutes=6)
    aws.deliver()
    aws.wait(minutes=6)
    aws.drain()
    assert aws.published == ["sync.baseline"]


def test_a_slow_dispatch_does_not_make_its_own_jobs_late(aws):
    aws.weather.before_call = lambda call: call == "GetCallerIdentity" and aws.wait(minutes=6)
    aws.tick()
    assert aws.published == ["sync.baseline"]


def test_a_redelivered_job_is_run_however_old(aws):
    aws.queue.tick()
    aws.deliver()
    aws.queue.records[0]["attributes"]["ApproximateReceiveCount"] = "2"
    aws.wait(minutes=6)
    aws.drain()
    assert aws.published == ["sync.baseline"]


def test_a_burst_of_events_is_one_sync_and_a_second_failure_is_another(aws):
    aws.tick()
    for failures, node in enumerate(aws.cluster.nodes, 1):
        before = aws.listings
        aws.world.fail(node)
        for _ in range(7):
            aws.queue.hyperpod_event()
        aws.drain()
        assert aws.listings == before + 1
        assert aws.published.count("node.failed") == failures


@pytest.mark.parametrize("elsewhere", [{"region": "eu-west-1"}, {"account": "999999999999"}])
def test_an_event_for_a_scope_that_is_not_configured_is_ignored(aws, elsewhere):
    aws.queue.hyperpod_event(**elsewhere)
    assert aws.deliver()
    assert not aws.queue.records


def test_a_failing_cloud_is_acknowledged_and_counted_once_it_is_stale(aws):
    aws.tick()
    aws.weather.inject("denied", "ListClusters")
    ticks = [aws.tick() for _ in range(4)]
    assert (ticks[0][STALE], ticks[-1][STALE], ticks[-1][UNSYNCED]) == (0, 1, 0)
    aws.weather.clear()
    assert aws.tick()[STALE] == 0


def test_a_source_whose_scopes_cannot_be_found_is_counted(aws):
    aws.deploy(ORGANIZATION)
    aws.weather.inject("denied", "ListAccounts")
    assert aws.tick() == {TICKS: 1, UNSYNCED: 1}


@pytest.mark.parametrize("ticks_before", [0, 1])
def test_a_store_that_refuses_writes_is_counted(aws, ticks_before):
    for _ in range(ticks_before):
        aws.tick()
    aws.queue.on_write = lambda key: "denied"
    assert [aws.tick()[UNSYNCED] for _ in range(4)][-2:] == [1, 1]


def test_a_store_that_refuses_reads_is_counted(aws):
    aws.tick()
    aws.queue.weather.inject("denied", "GetObject")
    assert aws.tick()[UNSYNCED] == 1


def test_events_that_the_bus_does_not_take_are_counted_until_it_does(aws):
    aws.queue.buses.clear()
    assert aws.tick()[UNPUBLISHED] == 1
    aws.queue.buses.add("gpufleet")
    assert aws.tick()[UNPUBLISHED] == 0


def test_idle_scopes_are_skipped_without_an_alarm_and_an_event_wakes_one(aws):
    aws.world.clusters.clear()
    aws.harness.server.accounts["111122223333"] = {}
    aws.deploy(ORGANIZATION)
    aws.tick()
    ticks = [aws.tick() for _ in range(13)]
    assert aws.listings == 2
    assert {(tick[TICKS], tick[UNSYNCED], tick.get(STALE, 0)) for tick in ticks} == {(1, 0, 0)}
    aws.world.add_cluster("aws", "new", 1)
    aws.queue.hyperpod_event()
    aws.drain()
    assert "cluster.added" in aws.published


def test_a_retired_scope_trips_no_alarm(aws):
    aws.tick()
    aws.harness.fleet.engine.retire(Scope.parse(SCOPE))
    assert [aws.tick()[UNSYNCED] for _ in range(4)] == [0] * 4


def test_a_hung_cloud_is_given_up_and_recorded_before_lambda_would_stop_the_function(aws):
    aws.tick()
    aws.weather.inject("hang")
    aws.queue.tick()
    aws.deliver()
    assert aws.deliver(seconds_left=0.5)
    assert aws.harness.fleet.ledger.head(Scope.parse(SCOPE)).head.reads.listing.error


def test_a_job_from_before_a_config_change_is_dropped(aws):
    aws.queue.tick()
    aws.deliver()
    aws.deploy({"regions": ["us-west-2"]})
    aws.drain()
    assert aws.listings == 0


def test_a_tick_whose_jobs_the_queue_refuses_goes_back_to_it(aws):
    aws.queue.refuses_messages = True
    aws.queue.tick()
    assert not aws.deliver()


@pytest.mark.parametrize("body", ["not json", "[]", "{}"])
def test_a_message_that_makes_no_sense_goes_back_to_the_queue(aws, body):
    aws.queue.send(body, "ticks")
    assert not aws.deliver()


def test_a_request_queued_by_release_0_1_is_synced_and_ours_has_the_same_keys(aws):
    released = {
        "scope": SCOPE,
        "sources": [aws.harness.fleet.config.sources[0].fingerprint],
        "dropped": False,
        "cue": aws.world.now.isoformat(),
        "scheduled": True,
    }
    aws.queue.send(json.dumps(released), SCOPE)
    aws.drain()
    assert aws.published == ["sync.baseline"]
    aws.queue.tick()
    aws.deliver()
    assert json.loads(aws.queue.records[0]["body"]).keys() == released.keys()
