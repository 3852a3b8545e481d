"""The notify function, nudged by the bus's events in any order, delivers from the store."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from gpufleet.delivery.filter import EventFilter, sample_event
from gpufleet.errors import GpufleetError
from gpufleet.handlers.notify import Notifier
from tests.support.peers import Peers, alarm_message

TABLES = {
    "chat": ("slack", {}),
    "pager": ("pagerduty", {"min_severity": "warning"}),
    "manager": ("alertmanager", {}),
}


class Stack:
    def __init__(self, harness, backplane, peers):
        self.harness, self.peers, self._backplane = harness, peers, backplane
        routes = {name: {"queue": f"to-{name}", "alarms": name != "manager"} for name in TABLES}
        self.notifier = Notifier(harness.fleet.config, routes, harness.world.clock)
        self.sync()

    def sync(self, minutes=5):
        """Returns the alerts and resolutions that reached the bus."""
        self._backplane.delivered.clear()
        self.harness.events(minutes)
        return [each["Detail"] for each in self._backplane.delivered if each["Detail"]["data"]["alert_id"]]

    def nudge(self, name, *events, **envelope):
        for event in events:
            record = {"eventSourceARN": f"arn:to-{name}", "body": json.dumps({"detail": event, **envelope})}
            self.notifier.handle({"Records": [record]})

    def tick(self, minutes=5):
        self.harness.world.now += timedelta(minutes=minutes)
        self.notifier.handle({"source": "aws.events"})

    def alarm(self, before, after, metric="Ticks"):
        self.notifier.handle({"Records": [{"Sns": {"Message": alarm_message(before, after, metric)}}]})


@pytest.fixture
def nodes(world):
    return [world.add_cluster("aws", f"c{n}", 2).nodes[0] for n in range(2)]


@pytest.fixture
def stack(harness_for, backplane, nodes):
    def keep(name, text):
        backplane.secrets[name] = text
        return f"secret:{name}"

    with Peers() as peers:
        tables = [peers.subscription(name, target, keep, **keys) for name, (target, keys) in TABLES.items()]
        harness = harness_for("aws", bus="gpufleet", subscription=tables, shortfall_after="99d")
        yield Stack(harness, backplane, peers)


def test_the_alerts_of_one_sync_are_one_chat_message(stack, world, nodes):
    nodes += [world.add_cluster("aws", f"c{n}", 2).nodes[0] for n in range(2, 12)]
    stack.sync()
    for change in (world.fail, world.recover):
        for node in nodes:
            change(node)
        events = stack.sync()
        with ThreadPoolExecutor(2) as pool:
            assert len(list(pool.map(lambda event: stack.nudge("chat", event), events))) == 12
    assert len(stack.peers.taken["chat"]) == 2


@pytest.mark.parametrize("has_ticked", [False, True])
def test_an_alert_ends_resolved_though_it_is_overtaken_repeated_and_replayed(stack, world, nodes, has_ticked):
    if has_ticked:
        stack.tick()
    world.fail(nodes[0])
    [alert] = stack.sync()
    world.recover(nodes[0])
    [resolution] = stack.sync()
    for name in ("pager", "manager"):
        stack.nudge(name, resolution, alert, alert)
        stack.nudge(name, alert, **{"replay-name": "again"})
    stack.tick()
    assert stack.peers.actions("pager") == ["trigger", "resolve"]
    [fired], [ended] = stack.peers.taken["manager"]
    assert fired["labels"] == ended["labels"] and fired["endsAt"] > ended["endsAt"]


def test_a_tick_repeats_open_alerts_and_delivers_what_a_silence_held(stack, world, nodes):
    stack.harness.fleet.silence("1h", "firmware", cluster="c1")
    for node in nodes:
        world.fail(node)
    events = stack.sync()
    for name in TABLES:
        stack.nudge(name, *events)
    assert stack.peers.actions("pager") == ["trigger"] and "c1 " not in str(stack.peers.drain("chat"))
    stack.peers.drain("manager")
    stack.tick()
    stack.tick(minutes=60)
    assert [len(alerts) for alerts in stack.peers.taken["manager"]] == [1, 2]
    assert stack.peers.actions("pager") == ["trigger"] and "c1 " in str(stack.peers.drain("chat"))


def test_an_event_that_is_not_taken_fails_until_it_is_and_then_goes_once(stack, world, nodes):
    stack.peers.faults["pager"] = lambda page: page["payload"]["component"] == "c0" and 400
    for node in nodes:
        world.fail(node)
    refused, taken = sorted(stack.sync(), key=lambda event: event["data"]["cluster_name"])
    stack.nudge("pager", taken)
    for attempt in (lambda: stack.nudge("pager", refused), stack.tick):
        with pytest.raises(GpufleetError, match="HTTP 400"):
            attempt()
    stack.peers.faults.clear()
    stack.tick(minutes=24 * 60)
    stack.nudge("pager", refused)  # The dead letter is sent back.
    assert [page["payload"]["component"] for page in stack.peers.taken["pager"]] == ["c1", "c0"]


def test_what_no_cursor_answers_for_is_sent_as_it_came(stack, world, nodes):
    world.fail(nodes[0])
    [alert] = stack.sync()
    world.fail(nodes[1])
    stack.sync(minutes=60)
    stack.tick()
    test = sample_event(EventFilter(), world.now).model_dump(mode="json")
    of_another_store = alert | {"id": "another"}
    stack.nudge("chat", alert, test, of_another_store)
    assert len(stack.peers.drain("chat")) == 3

    # An upgraded stack's Slack got the alert before it had a cursor.
    world.recover(nodes[0])
    [resolution] = stack.sync()
    for name in ("chat", "pager"):
        stack.nudge(name, resolution, resolution)
    assert (len(stack.peers.drain("chat")), stack.peers.actions("pager")) == (1, [])
    stack.nudge("chat", resolution, **{"replay-name": "again"})
    assert len(stack.peers.drain("chat")) == 1


def test_the_stacks_alarms_reach_people_but_a_new_stack_pages_no_one(stack):
    stack.alarm("INSUFFICIENT_DATA", "OK")
    stack.alarm("OK", "ALARM", metric="StaleScopes")
    assert not stack.peers.offered
    stack.alarm("INSUFFICIENT_DATA", "ALARM")
    assert list(stack.peers.offered) == ["chat"]
    stack.alarm("OK", "ALARM")
    stack.alarm("ALARM", "OK")
    trigger, resolve = stack.peers.taken["pager"]
    assert (trigger["dedup_key"], resolve["event_action"]) == (resolve["dedup_key"], "resolve")
    assert "dispatched no tick" in trigger["payload"]["summary"]
    assert "RESOLVED" in stack.peers.taken["chat"][-1]["text"] and "manager" not in stack.peers.offered
