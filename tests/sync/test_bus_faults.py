"""A bus that refuses or throttles gets each event about once, alerts first."""

import json
import random
from collections import Counter

import pytest

from gpufleet_sim.http import Interrupt, Reply
from tests.faults.commands import in_this_process

HEAD = "fleet/heads/aws/111122223333/us-east-1.json"


def deliveries(backplane):
    return Counter(int(entry["Detail"]["sequence"]) for entry in backplane.delivered)


@pytest.mark.parametrize("code", ["MalformedDetail", "InternalFailure", "the whole call"])
def test_an_event_that_is_always_refused_is_set_aside_and_the_rest_go_once(
    on_aws, world, cluster, backplane, code
):
    def refuse_the_third(event):
        return code if int(event["sequence"]) == 3 else None

    def refuse_its_call(request):
        if request.body.count(b"0000000000000003"):
            raise Interrupt(Reply({"__type": "ValidationException", "message": "no"}, 400))
        return type(backplane).answer(backplane, request)

    if code == "the whole call":
        backplane.answer = lambda r: (
            refuse_its_call(r) if "X-Amz-Target" in r.headers else type(backplane).answer(backplane, r)
        )
    else:
        backplane.on_entry = refuse_the_third
    for size in (20, 40, 60):
        world.resize(cluster, size)
        result = on_aws.sync()
        assert result.unpublished == on_aws.fleet.status().scopes[0].unpublished == 1
        assert "event 3" in result.errors[0] and "gpufleet resend" in result.errors[0]
    assert deliveries(backplane) == dict.fromkeys({*range(2, 61)} - {3}, 1)

    vars(backplane).pop("answer", None)
    backplane.on_entry = lambda event: None
    assert in_this_process(on_aws, "resend").returncode == 0
    assert deliveries(backplane) == dict.fromkeys(range(2, 61), 1)


def test_giving_up_ends_the_retries_and_keeps_the_event_in_the_store(on_aws, world, cluster, backplane):
    backplane.on_entry = lambda event: "MalformedDetail" if event["type"].endswith("group.changed") else None
    world.resize(cluster, 5)
    assert on_aws.sync().unpublished == 1
    run = in_this_process(on_aws, "resend", "--give-up")
    assert run.returncode == 0 and "gave up publishing event 2 (group.changed)" in run.stderr
    assert on_aws.sync().ok
    assert "group.changed" in [event.name for event in on_aws.fleet.events()]


def test_under_throttling_only_refused_entries_are_sent_again(on_aws, world, cluster, backplane):
    chance = random.Random(1)
    backplane.on_entry = lambda event: "ThrottlingException" if chance.random() < 0.3 else None
    for index in range(500):
        world.add_group(cluster, f"group-{index}", 1)
    assert on_aws.sync().published + on_aws.sync().published == 1000
    assert deliveries(backplane) == dict.fromkeys(range(2, 1002), 1)


def test_a_bus_that_throttles_everything_is_not_flooded(on_aws, world, cluster, backplane):
    world.resize(cluster, 600)
    backplane.on_entry = lambda event: "ThrottlingException"
    before = backplane.weather.calls["PutEvents"]
    assert on_aws.sync().unpublished == 597
    assert backplane.weather.calls["PutEvents"] - before <= 60, "more calls than sending each event once"


def test_in_a_storm_alerts_go_first_and_the_head_stays_small(on_aws, world, cluster, backplane):
    world.resize(cluster, 400)
    on_aws.events()
    backplane.delivered.clear()
    for node in cluster.nodes:
        world.fail(node)
    on_aws.weather.inject("denied", "DescribeClusterNode")
    on_aws.events()
    assert "cluster.incident" in [entry["DetailType"] for entry in backplane.delivered[:40]]
    assert len(backplane.objects[HEAD]) < 3000 and json.loads(backplane.objects[HEAD])["overflow"]

    written = []
    backplane.on_write = written.append
    assert on_aws.names() == [] and written == [HEAD]
    assert on_aws.fleet.status().open_incidents == 400
    on_aws.weather.clear()
    for node in cluster.nodes:
        world.recover(node)
    assert on_aws.names().count("cluster.incident_resolved") == 1
    for _ in range(2):  # For a week it remembers which nodes came back.
        on_aws.events(minutes=7 * 24 * 60)
    on_aws.events(minutes=10)
    assert json.loads(backplane.objects[HEAD])["overflow"] is None
