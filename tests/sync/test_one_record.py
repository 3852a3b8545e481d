"""A machine that a cloud and Kubernetes both see has one record, is counted once and has one incident."""

from datetime import timedelta

import pytest

PLATFORMS = [("aws", "eks"), ("aws", None), ("gcp", "gke"), ("oci", "oke"), ("yandex", "managed_kubernetes")]


class Stage:
    def __init__(self, harness_for, world, cloud="aws", kind="eks"):
        self.world, self.began = world, world.now
        self.cluster = world.add_cluster(cloud, "train", 8, **({"kind": kind} if kind else {}))
        self.harness = harness_for(cloud, "kubernetes")
        world.add_cluster("kubernetes", self.harness.sources[1]["name"], 0, on=self.cluster)
        self.cloud, self.kubernetes = self.harness.sources
        self.node = self.cluster.nodes[0]
        world.now += timedelta(hours=1)  # No node is still starting.

    @property
    def fleet(self):
        return self.harness.fleet

    def use(self, *sources):
        self.harness.sources[:] = sources
        self.harness.configure()

    def told(self, syncs=2):
        """The names of the events above `info`, and of resolutions."""
        events = [e for _ in range(syncs) for result in self.harness.sync_all() for e in result.events]
        return [event.name for event in events if event.data.alert_id or event.data.severity != "info"]

    def sync_only(self, cloud, minutes):
        """As a stack does, whose functions run apart."""
        self.world.now += timedelta(minutes=minutes)
        [target], _ = self.fleet.engine.targets([s for s in self.fleet.sources if s.cloud == cloud])
        return self.fleet.engine.sync(target)

    def holders(self):
        nodes = self.fleet.nodes()
        assert sorted(n.instance_id for n in nodes) == sorted(n.instance_id for n in self.cluster.nodes)
        return {(node.cloud, node.stale) for node in nodes}

    def expect_each_hour_once(self, since):
        [hours] = self.fleet.report("gpu-hours", since=self.began, until=self.world.now)
        gpus = sum(node.gpu_count for node in self.fleet.nodes())
        assert hours["held_gpu_hours"] == pytest.approx(
            gpus * ((self.world.now - since) / timedelta(hours=1))
        )
        unseen = (since - self.began) / timedelta(hours=1)
        assert hours["estimated_gpu_hours"] == pytest.approx(gpus * unseen)


@pytest.fixture
def both(harness_for, world):
    stage = Stage(harness_for, world)
    assert stage.told() == []
    return stage


@pytest.mark.parametrize(("cloud", "kind"), PLATFORMS)
def test_a_dead_gpu_is_one_failure_on_the_clouds_record(harness_for, world, cloud, kind):
    stage = Stage(harness_for, world, cloud, kind)
    assert stage.told(syncs=1) == [] and stage.holders() == {(cloud, False)}
    stage.node.traits["kubernetes"] = "dead gpu"
    assert stage.told() == ["node.failed", "cluster.incident"]
    [failed], status = stage.fleet.nodes(state="failed"), stage.fleet.status()
    assert (failed.cloud, failed.instance_id) == (cloud, stage.node.instance_id)
    assert "seen by kubernetes/" in failed.state_reason
    assert (status.held_gpus - status.ready_gpus, status.open_incidents) == (failed.gpu_count, 1)
    del stage.node.traits["kubernetes"]
    assert stage.told() == ["cluster.incident_resolved"]


def test_an_unreachable_api_server_neither_fails_nor_heals_a_node(both):
    both.node.traits["kubernetes"] = "dead gpu"
    both.told()
    both.harness.servers[1].weather.inject("denied")
    del both.node.traits["kubernetes"]
    assert both.told(syncs=4) == ["sync.stale"]
    assert [node.instance_id for node in both.fleet.nodes(state="failed")] == [both.node.instance_id]


@pytest.mark.parametrize("then", ["cordoned", "absent"])
def test_a_fault_stands_until_kubernetes_sees_the_node_ready(both, then):
    both.node.traits["kubernetes"] = "dead gpu"
    both.told()
    both.node.traits["kubernetes"] = then
    assert both.told() == [] and len(both.fleet.nodes(state="failed")) == 1
    both.world.replace(both.cluster, both.node).traits.clear()
    assert both.told() == ["cluster.incident_resolved"]


def test_a_cordon_is_maintenance_and_a_stop_is_no_fault(both):
    both.node.traits["kubernetes"] = "cordoned"
    both.cluster.nodes[1].state = "stopped"
    assert both.told() == [] and len(both.fleet.nodes(state="maintenance")) == 1
    both.world.recover(both.cluster.nodes[1])
    assert both.told() == []


def test_a_lent_fault_ends_although_the_clouds_own_health_call_is_refused(both):
    both.harness.weather.inject("denied", "DescribeInstanceStatus")
    both.node.traits["kubernetes"] = "not ready"
    assert both.told() == ["node.failed", "cluster.incident"]
    del both.node.traits["kubernetes"]
    assert both.told() == ["cluster.incident_resolved"]


def test_a_new_node_that_kubernetes_sees_first_is_left_to_its_cloud(both):
    both.world.resize(both.cluster, 9)
    assert both.sync_only("kubernetes", minutes=1).events == ()


def test_a_node_that_is_left_to_a_cloud_which_lacks_it_is_a_blind_spot(both, world):
    other = world.add_cluster("aws", "other", 1, kind="eks", account="444455556666")
    world.clusters[1].traits["on"] = type(other)(
        **vars(other) | {"groups": both.cluster.groups + other.groups}
    )
    both.told(syncs=8)
    [spot] = both.fleet.status().blind_spots
    assert "1 node (node-" in spot.what
    assert spot.what in [finding.blind_spot for finding in both.fleet.check()]


@pytest.mark.parametrize("leaves", ["cloud", "kubernetes"])
@pytest.mark.parametrize("first", ["cloud", "kubernetes"])
def test_adding_or_removing_either_source_opens_no_incident_and_counts_no_hour_twice(
    harness_for, world, first, leaves
):
    stage = Stage(harness_for, world)
    stage.use(getattr(stage, first))
    since = world.now + timedelta(minutes=5)
    assert stage.told() == []
    stage.use(stage.cloud, stage.kubernetes)
    assert stage.told() == [] and stage.holders() == {("aws", False)}
    stage.use(stays := stage.kubernetes if leaves == "cloud" else stage.cloud)
    events = stage.harness.events() + stage.harness.events()
    assert {event.data.cause for event in events} <= {"config"} and stage.told() == []
    assert stage.holders() == {(stays["cloud"], False)}
    stage.expect_each_hour_once(since)


def test_a_cloud_that_a_stack_syncs_first_minutes_before_kubernetes_doubles_nothing(harness_for, world):
    stage = Stage(harness_for, world)
    stage.sync_only("kubernetes", minutes=0)
    since = world.now
    stage.sync_only("aws", minutes=1)
    assert stage.holders() == {("aws", False)}
    removals = stage.sync_only("kubernetes", minutes=4).events
    assert {(event.name, event.data.cause) for event in removals} == {
        ("node.removed", "config"),
        ("group.removed", "config"),
    }
    stage.expect_each_hour_once(since)


def test_a_fault_is_withdrawn_with_the_source_that_lent_it(both):
    both.node.traits["kubernetes"] = "dead gpu"
    both.told()
    both.use(both.cloud)
    assert both.told() == ["cluster.incident_resolved"]


def test_kubernetes_says_when_the_cloud_has_stopped_syncing_and_takes_over_once_it_is_retired(both):
    for _ in range(4):
        result = both.sync_only("kubernetes", minutes=5)
    assert "gpufleet retire aws/111122223333/us-east-1" in result.warnings[0]
    both.fleet.retire("aws/111122223333/us-east-1")
    both.sync_only("kubernetes", minutes=1)
    assert both.holders() == {("kubernetes", False)}


def test_a_damaged_loan_is_named_and_repaired(both):
    both.fleet.ledger.objects.put("loans/aws/111122223333/us-east-1.json", b"{")
    assert all("loans/aws" in result.errors[0] for result in both.harness.sync_all())
    assert [fault.mended for fault in both.fleet.repair(apply=True)] == [True]
    assert both.told() == [] and both.holders() == {("aws", False)}
