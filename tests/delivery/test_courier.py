"""Delivery from `sync`, with no bus."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpufleet.cli.main import run
from gpufleet_sim.http import Reply
from tests.support.peers import Peers, in_files

DAY = 24 * 60
RAISED, RESOLVED = "cluster.incident", "cluster.incident_resolved"


@pytest.fixture
def peers():
    with Peers() as server:
        yield server


@pytest.fixture
def nodes(world):
    return world.add_cluster("aws", "train", 20).nodes


@pytest.fixture
def table(peers, tmp_path):
    return lambda name, target="webhook", **keys: peers.subscription(name, target, in_files(tmp_path), **keys)


@pytest.fixture
def site(harness_for, nodes, table):
    """`hook` is a webhook for alerts, and the scope has had its first sync."""
    harness = harness_for("aws", subscription=[table("hook", events="alerts")], shortfall_after="99d")
    harness.events()
    return harness


def subscribe(site, *tables):
    site.configure(subscription=[*site.settings["subscription"], *tables])


def test_every_target_gets_the_alerts_of_a_first_sync_and_their_resolutions(
    harness_for, world, nodes, peers, table
):
    world.fail(nodes[0])
    targets = ("slack", "apprise", "pagerduty", "alertmanager", "webhook")
    harness = harness_for("aws", subscription=[table(name, name, events="alerts") for name in targets])
    assert harness.sync().published == 5
    assert harness.sync().published == 0
    world.recover(nodes[0])
    assert harness.sync().published == 5
    harness.events()
    assert (peers.actions("pagerduty"), peers.names("webhook")) == (
        ["trigger", "resolve"],
        [RAISED, RESOLVED],
    )
    assert len(peers.taken["slack"]) == len(peers.taken["apprise"]) == 2
    *firing, [resolved] = peers.taken["alertmanager"]
    assert len(firing) == 3 and all(alert["endsAt"] > resolved["endsAt"] for [alert] in firing)


def test_a_region_that_goes_down_and_comes_back_is_a_few_chat_messages(harness_for, world, peers, table):
    nodes = [node for n in range(12) for node in world.add_cluster("aws", f"c{n}", 2).nodes]
    harness = harness_for("aws", subscription=[table("chat", "slack")])
    harness.events()
    for change in (world.fail, world.recover):
        for node in nodes:
            change(node)
        for _ in range(4):
            harness.events(minutes=12)
    assert 2 <= len(peers.taken["chat"]) <= 4
    assert len(harness.fleet.events(matching=None)) > 48 and "c11" in str(peers.taken["chat"][0])


def test_a_target_that_is_down_for_a_day_gets_everything_in_order_and_once(site, world, nodes, peers):
    peers.faults["hook"] = 503
    for node in nodes[:3]:
        for change in (world.fail, world.recover):
            change(node)
            result = site.sync(minutes=DAY / 6)
    assert result.unpublished == 6 and "subscription hook: 6 events undelivered" in result.errors[0]
    assert len(peers.offered["hook"]) <= 2 * 6
    peers.faults.clear()
    for _ in range(2):
        site.configure()
        site.events()
    assert peers.names("hook") == [RAISED, RESOLVED] * 3


def test_a_new_subscription_starts_from_now_and_gets_no_stray_resolution(site, world, nodes, peers, table):
    world.fail(nodes[0])
    site.events()
    subscribe(site, table("new", events="alerts"), table("ends", events=RESOLVED))
    world.recover(nodes[0])
    world.fail(nodes[1])
    site.events()
    assert (peers.names("new"), peers.names("ends")) == ([RAISED], [RESOLVED])


@pytest.mark.parametrize("status", [400, 500])
def test_events_that_are_always_refused_block_nothing_and_can_be_given_up(site, world, nodes, peers, status):
    poisoned = {node.instance_id for node in nodes[:3]}
    peers.faults["hook"] = lambda event: event["data"]["instance_id"] in poisoned and status
    for node in nodes[:4]:
        world.fail(node)
        site.sync()
    assert [event["data"]["instance_id"] for event in peers.drain("hook")] == [nodes[3].instance_id]
    world.recover(nodes[0])
    assert site.sync().unpublished == 4 and peers.drain("hook") == []
    [result] = site.fleet.resend(give_up=True)
    assert (result.ok, len(result.warnings)) == (True, 3)
    assert site.sync().ok and peers.drain("hook") == []


def test_a_refused_chat_message_is_sent_again_event_by_event(site, world, nodes, peers, table):
    other = world.add_cluster("aws", "poisoned", 8)
    subscribe(site, table("chat", "slack"))
    site.events()
    peers.faults["chat"] = lambda message: "poisoned" in str(message) and 400
    world.fail(other.nodes[0])
    world.fail(nodes[0])
    assert site.sync().unpublished == 1
    assert ["train" in message["text"] for message in peers.drain("chat")] == [True]


def test_a_target_that_asks_for_a_pause_gets_it(site, world, nodes, peers):
    peers.faults["hook"] = Reply({}, 429, {"Retry-After": "400"})
    world.fail(nodes[0])
    site.sync()
    peers.faults.clear()
    assert "429" in site.sync().errors[0] and len(peers.offered["hook"]) == 1
    assert site.sync().ok and peers.names("hook") == [RAISED]


def test_a_target_that_hangs_delays_no_other_and_ends_at_the_deadline(site, world, nodes, peers, table):
    subscribe(site, table("well", events="alerts"))
    arrivals = []
    peers.faults |= {"hook": "drip", "well": lambda event: arrivals.append(time.monotonic())}
    world.fail(nodes[0])
    [target], _ = site.fleet.engine.targets(site.fleet.sources)
    began = time.monotonic()
    result = site.fleet.engine.sync(target, seconds=2)
    ended = time.monotonic()
    assert (result.published, result.unpublished) == (1, 1)
    assert ended - began < 2.5 and ended - arrivals[0] > 0.5
    peers.faults.clear()
    assert site.sync().ok and peers.names("hook") == [RAISED]


def test_syncs_at_the_same_moment_send_an_event_once(site, world, nodes, peers):
    peers.faults["hook"] = 503
    world.fail(nodes[0])
    site.sync()
    peers.faults["hook"] = lambda event: time.sleep(0.1)
    with ThreadPoolExecutor() as pool:
        assert all(result.ok for [result] in pool.map(lambda _: site.another_fleet().resend(), range(4)))
    assert peers.names("hook") == [RAISED]


def test_a_stray_sync_takes_nothing_and_an_edit_loses_nothing(site, world, nodes, peers, table):
    [real] = site.settings["subscription"]
    site.configure(subscription=[real | {"clusters": ["other"]}])
    world.fail(nodes[0])
    site.events()
    site.configure(subscription=[real])
    site.events()
    assert peers.names("hook") == [RAISED]
    site.configure(subscription=[table("moved", events="alerts", owners="nobody") | {"name": "hook"}])
    world.recover(nodes[0])
    site.events()
    assert peers.names("moved") == [RESOLVED]


def test_a_silence_holds_alerts_back_from_people_only(site, world, nodes, peers, table):
    subscribe(
        site, table("pager", "pagerduty", min_severity="warning"), table("mirror", events="cluster.inc*")
    )
    before, passing, lasting, overdue = nodes[:4]
    world.fail(before)
    site.events()
    site.fleet.silence("1h", "firmware", cluster="train")
    for node in (passing, lasting, overdue):
        world.fail(node)
        site.events()
    world.recover(before)
    world.recover(passing)
    site.events()
    assert peers.actions("pager") == ["trigger", "resolve"] and peers.names("hook") == [RAISED, RESOLVED]
    assert len(peers.drain("mirror")) == 6
    world.recover(overdue)
    for _ in range(2):
        site.events(minutes=60)
    assert [event["data"]["instance_id"] for event in peers.drain("hook")] == [lasting.instance_id]
    world.recover(lasting)
    site.events()
    assert peers.actions("pager") == ["trigger", "resolve"]


def test_retention_spares_only_what_a_subscription_in_use_has_not_had(site, world, nodes, peers, table):
    in_use = site.settings["subscription"]
    subscribe(site, left := table("left", events="alerts"))
    site.events()
    site.configure(retention="1d", subscription=in_use)
    peers.faults["hook"] = 503
    for change in (world.fail, world.recover):
        change(nodes[0])
        site.sync()
    site.sync(minutes=3 * DAY)
    site.sync(minutes=DAY)
    peers.faults.clear()
    site.events(minutes=DAY)
    subscribe(site, left)
    site.events()
    assert (peers.names("hook"), peers.names("left")) == ([RAISED, RESOLVED], [])


@pytest.mark.parametrize("ruined", ["cursors/*/*/*/hook.json", "silences.json", "heads/*/*/*.json"])
def test_after_a_repair_an_open_alert_is_still_resolved(site, world, nodes, peers, ruined):
    site.fleet.silence("1h", "elsewhere", cloud="gcp")
    world.fail(nodes[0])
    site.events()
    next((site.folder / ".gpufleet").glob(ruined)).write_text("ruined")
    world.fail(nodes[1])
    assert "gpufleet repair" in site.sync().errors[0]
    assert [fault.mended for fault in site.fleet.repair(apply=True)] == [True]
    site.events()
    for node in nodes[:2]:
        world.recover(node)
    site.events()
    got = {(event["type"], event["data"]["instance_id"]) for event in peers.drain("hook")}
    assert len(got) == 4 and site.fleet.repair() == []


def test_a_head_from_a_backup_hides_no_later_alert(site, world, nodes, peers):
    head = next((site.folder / ".gpufleet").glob("heads/*/*/*.json"))
    backup = head.read_bytes()
    world.fail(nodes[0])
    site.events()
    head.write_bytes(backup)
    site.events()
    assert peers.names("hook") == [RAISED, RAISED]


def test_a_subscription_that_nothing_would_deliver_is_an_error(site, backplane):
    def problems():
        errors = [result.scope for result in site.sync_all() if result.errors]
        assert errors == [finding.subject for finding in site.fleet.check() if finding.fatal]
        return errors

    subscribe(site, {"name": "mail", "email": "a@example.com"})
    assert problems() == ["subscription mail"]
    site.configure(bus="gpufleet")
    assert problems() == ["subscription hook"]
    site.configure(bus=None, subscription=[{"name": "typo", "slack": "env:NOT_SET"}])
    assert [finding.cause for finding in site.fleet.check() if "NOT_SET" in (finding.cause or "")]


def test_a_laptop_with_no_bus_leaves_a_stacks_subscriptions_to_the_stack(
    site, world, nodes, peers, backplane
):
    subscribe(site, {"name": "mirror", "sqs": "mirror"})
    site.configure(bus="gpufleet")
    stack = site.fleet.engine
    [target], _ = stack.targets(site.fleet.sources)
    stack.sync(target, role="stack")
    site.configure(bus=None)
    world.fail(nodes[0])
    assert RAISED in site.names() and not any(finding.fatal for finding in site.fleet.check())
    stack.sync(target, role="stack")
    assert RAISED in [entry["DetailType"] for entry in backplane.delivered] and not peers.offered


@pytest.mark.parametrize("target", ["slack", "apprise", "pagerduty", "alertmanager", "webhook"])
def test_a_test_event_reaches_every_target_with_no_bus(harness_for, peers, table, target, capsys):
    path = harness_for("aws", subscription=[table("tried", target), table("other")]).path
    command = ["events", "-c", str(path), "--subscription", "tried", "--send-test"]
    assert run(command) == 0
    assert list(peers.taken) == ["tried"] and "TEST" in str(peers.drain("tried"))
    peers.faults["tried"] = 403
    assert run(command) == 1 and "error: " in capsys.readouterr().err


def test_the_printed_policy_covers_the_secrets_that_sync_reads(harness_for, capsys):
    path = harness_for("aws", subscription=[{"name": "chat", "slack": "secret:gpufleet/slack"}]).path
    assert run(["policy", "-c", str(path), "--cloud", "store"]) == 0
    assert "secret:gpufleet/slack-??????" in capsys.readouterr().out
