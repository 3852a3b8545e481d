"""Guarantees 8 and 10: a wrong clock, a stray sync or an edit leaves no lasting harm."""

from datetime import timedelta

import pytest

from gpufleet import Fleet
from gpufleet.errors import StoreError
from gpufleet.model.evidence import Evidence
from gpufleet.store.evidence import add_evidence
from gpufleet_sim.config_file import write_config
from tests.faults.commands import in_this_process

YEAR = timedelta(days=365)


def stray(harness, *, source=None, ahead=timedelta(), **settings):
    """Another machine's fleet on the same store."""
    folder = harness.folder / "stray"
    folder.mkdir(exist_ok=True)
    settings = harness.settings | {"store": harness.fleet.config.store} | settings
    path = write_config(folder, [harness.sources[0] | (source or {})], **settings)
    return Fleet.load(path, clock=lambda: harness.world.now + ahead)


def as_the_stack(harness):
    harness.world.now += timedelta(minutes=5)
    [target], _ = harness.fleet.engine.targets(harness.fleet.sources)
    return harness.fleet.engine.sync(target, role="stack")


def keep_syncing(harness, hours):
    for _ in range(hours * 4):
        harness.events(minutes=15)


def test_after_one_sync_a_year_ahead_all_is_normal_within_three_intervals(on_aws, world, cluster):
    began = world.now
    keep_syncing(on_aws, 1)
    world.fail(cluster.nodes[0])
    stray(on_aws, ahead=YEAR).sync()
    assert "clock" in on_aws.sync().warnings[0]
    assert on_aws.sync().warnings == ()

    assert on_aws.fleet.status().scopes[0].read_at == world.now
    assert [name for _ in range(6) for name in on_aws.names()] == ["group.short"]
    world.recover(cluster.nodes[0])
    assert {event.time for event in on_aws.events()} == {world.now}
    [incident] = on_aws.fleet.report("incidents", since=began)
    assert incident["repair_minutes"] == 40
    [hours] = on_aws.fleet.report("gpu-hours", since=began)
    assert hours["held_gpu_hours"] == pytest.approx(32 * 105 / 60, abs=0.01)


def test_a_report_with_a_slow_clock_counts_no_hours_of_an_outage_that_ended_later(synced, world):
    began = world.now
    synced.sync(minutes=180)
    world.now -= timedelta(minutes=90)
    [hours] = synced.fleet.report("gpu-hours", since=began)
    assert hours["held_gpu_hours"] == pytest.approx(32 * 5 / 60, abs=0.01)


def test_a_rewind_lets_no_old_health_report_fail_a_repaired_node(synced, world, cluster):
    stray(synced, ahead=YEAR).sync()
    synced.sync()
    node, scope = cluster.nodes[0], synced.fleet.ledger.scopes()[0]
    for minutes, fault in ((1, "Xid 79"), (1, None)):
        world.now += timedelta(minutes=minutes)
        add_evidence(
            synced.fleet.ledger.objects, scope, [Evidence(node.instance_id, world.now, fault)], world.now
        )
        synced.sync(minutes=0)
    assert [synced.names() for _ in range(3)] == [[], [], []]


@pytest.mark.parametrize("by_repair", [False, True])
def test_a_rewind_to_before_a_health_report_does_not_let_it_in_again(synced, world, cluster, by_repair):
    node, scope = cluster.nodes[0], synced.fleet.ledger.scopes()[0]
    report = Evidence(node.instance_id, world.now, "Xid 79")
    add_evidence(synced.fleet.ledger.objects, scope, [report], world.now)
    for change in (world.fail, world.recover):
        change(node)
        synced.sync()
    world.now -= timedelta(hours=2)
    if by_repair:
        synced.fleet.repair(apply=True)
    assert [synced.names() for _ in range(5)] == [[]] * 5
    assert synced.fleet.ledger.heads()[0].clock.rewinds


def test_a_first_sync_a_year_ahead_is_rewound_too(harness_for, world, cluster):
    harness = harness_for("aws")
    stray(harness, ahead=YEAR).sync()
    for _ in range(2):
        harness.sync()
    assert harness.fleet.status().scopes[0].read_at == world.now


def test_a_clock_that_is_behind_rewinds_no_history_that_a_day_has_confirmed(synced, world):
    synced.events(minutes=25 * 60)
    synced.events(minutes=25 * 60)
    keep_syncing(synced, 1)
    latest = world.now
    for minutes in (0, 5, 10):
        [result] = stray(synced, ahead=timedelta(minutes=minutes) - YEAR).sync()
        assert "gpufleet repair" in result.warnings[0]
    assert synced.fleet.status().scopes[0].read_at == latest


def test_a_stray_clock_that_is_behind_never_wins_against_regular_syncs(synced, world):
    for _ in range(4):
        stray(synced, ahead=-YEAR).sync()
        synced.events()
    assert synced.fleet.ledger.heads()[0].clock.rewinds == ()
    assert len(list(synced.folder.glob(".gpufleet/tables/events/*"))) <= 1


@pytest.mark.parametrize("bus", ["laptop", "arn:aws:events:us-east-1:444455556666:event-bus/gpufleet"])
def test_a_sync_to_another_bus_takes_no_event_from_the_real_one(on_aws, world, cluster, backplane, bus):
    backplane.buses.add("laptop")
    world.fail(cluster.nodes[0])
    assert stray(on_aws, bus=bus).sync()[0].published == 2
    assert on_aws.fleet.status().scopes[0].unpublished == 2
    assert on_aws.sync().published == 2
    assert [entry["EventBusName"] for entry in backplane.delivered] == [bus] * 2 + ["gpufleet"] * 2
    world.recover(cluster.nodes[0])
    result = on_aws.sync()
    assert (result.published, result.unpublished) == (2, 0)


def test_a_stray_takes_no_event_from_a_bus_that_has_never_been_reached(harness_for, cluster, backplane):
    harness = harness_for("aws", bus="gpufleet")
    backplane.buses = {"laptop"}
    assert harness.sync().unpublished == 1
    assert stray(harness, bus="laptop").sync()[0].published == 1
    backplane.buses.add("gpufleet")
    assert harness.sync().published == 1


def test_what_waited_for_a_mistyped_bus_goes_to_the_corrected_one(synced, world, cluster, backplane):
    synced.configure(bus="gpufeet")
    world.fail(cluster.nodes[0])
    assert synced.sync().unpublished == 2
    synced.configure(bus="gpufleet")
    assert synced.sync().published == 2


def test_a_stacks_store_refuses_other_settings_and_says_which(harness_for, world):
    for name in ("a", "b"):
        world.add_cluster("oci", name, 2)
    harness = harness_for("oci")
    as_the_stack(harness)
    head = harness.fleet.ledger.heads()

    [narrower] = stray(harness, source={"display_name": "a"}).sync()
    assert 'cluster filters is [["display_name = a"]] here and [] there' in narrower.errors[0]
    [slower] = stray(harness, interval="1d").sync()
    assert 'interval is "86400s" here and "300s" there' in slower.errors[0]
    with pytest.raises(StoreError, match="retention is"):
        stray(harness, retention="1d").compact()
    assert harness.fleet.ledger.heads() == head
    assert stray(harness).sync()[0].ok

    harness.configure(interval="10m")
    assert as_the_stack(harness).ok, "a deploy changes the stack's own settings"
    harness.configure(interval="1m")
    assert in_this_process(harness, "sync").returncode == 1
    assert in_this_process(harness, "sync", "--take-over").returncode == 0
    assert in_this_process(harness, "sync").returncode == 0


def test_one_sync_with_a_long_interval_hides_no_later_outage(synced, world):
    began = world.now
    stray(synced, interval="1d").sync()
    synced.events(minutes=48 * 60)
    [row] = synced.fleet.report("gpu-hours", since=began)
    assert row["held_gpu_hours"] == pytest.approx(32 / 12, abs=0.01)


def test_declaring_changing_and_dropping_a_size_have_the_cause_config(harness_for, world):
    world.add_cluster("yandex", "train", 2)
    harness = harness_for("yandex")
    harness.events()
    for size in (2, 1, None):
        harness.configure(group=size and [{"cluster": "train", "desired_nodes": size}])
        assert [(event.name, event.data.cause) for event in harness.events()] == [("group.changed", "config")]


def test_a_scope_retired_before_it_was_read_gets_a_true_baseline_afterwards(harness_for, cluster):
    harness = harness_for("aws")
    for call in ("ListClusters", "DescribeInstances"):
        harness.weather.inject("denied", call)
    scope = harness.sync().scope
    assert harness.fleet.retire(scope).events == harness.fleet.retire(scope, undo=True).events == ()
    harness.weather.clear()
    [baseline] = harness.events()
    assert baseline.data.baseline.nodes == 4
