"""A month of failures, scaling and API outages: the incidents raised are the true ones, on the poll grid."""

import os
from collections import Counter

import pytest

from gpufleet.clouds import cloud_named
from gpufleet.model.scope import Scope
from gpufleet.store.evidence import add_evidence
from gpufleet_schemas.events import RESOLUTIONS
from gpufleet_sim.aws import life as hyperpod
from tests.support.harness import fixed_size

# Set GPUFLEET_MONTH_POLL_MINUTES=5 for the full-resolution run.
POLL_MINUTES = int(os.environ.get("GPUFLEET_MONTH_POLL_MINUTES", 240))
POLLS = 30 * 24 * 60 // POLL_MINUTES


class Life:
    """Does things to one cluster, and writes down which of them a poller ought to call incidents."""

    def __init__(self, world, cluster):
        self.world, self.cluster = world, cluster
        self.trouble = None
        self.truth = set()

    def step(self, seen):
        """`seen` is whether the coming poll will be answered. A story moves on only once seen."""
        if self.trouble is None and self.world.random.random() < 0.4:
            stories = [self.heals, self.is_replaced, self.vanishes, self.scales, self.is_patched]
            self.trouble = self.world.random.choice(stories)(self.world.random.choice(self.cluster.nodes))
            self.was_seen = True
        if self.trouble:
            if self.was_seen and next(self.trouble, "over") == "over":
                self.trouble = None
            self.was_seen = seen
            if seen:
                self.seen_at = self.world.now

    def breaks(self, node):
        """Returns the incident's kind, and when it opened."""
        self.world.fail(node)
        yield
        return "reported", self.seen_at

    def heals(self, node):
        kind, opened = yield from self.breaks(node)
        self.world.recover(node)
        yield
        self.truth.add((kind, node.instance_id, opened, self.seen_at))

    def is_replaced(self, node):
        lost = node.instance_id
        kind, opened = yield from self.breaks(node)
        successor = self.world.replace(self.cluster, node, "provisioning")
        yield
        self.world.recover(successor)
        yield
        self.truth.add((kind, lost, opened, self.seen_at))

    def vanishes(self, node):
        lost, group = node.instance_id, self.cluster.groups[0]
        place = group.nodes.index(node)
        self.world.remove(self.cluster, node)
        yield
        opened = self.seen_at
        group.nodes.insert(place, node)
        self.world.replace(self.cluster, node)
        yield
        self.truth.add(("inferred", lost, opened, self.seen_at))

    def scales(self, node):
        size = len(self.cluster.nodes)
        self.world.resize(self.cluster, size + 3, state="provisioning")
        yield
        for node in self.cluster.nodes:
            self.world.recover(node)
        yield
        self.world.resize(self.cluster, size)
        yield

    def is_patched(self, node):
        node.state = "maintenance"
        yield
        self.world.recover(node)
        yield


class HyperPodLife(Life):
    """A fault shows only as Pending. Half of them also send a health event, which needs no answered poll."""

    def __init__(self, world, cluster, objects):
        super().__init__(world, cluster)
        self.objects = objects

    def breaks(self, node):
        steps, began = hyperpod.Life(self.world, self.cluster), self.world.now
        if is_told := self.world.random.random() < 0.5:
            evidence = cloud_named("aws").evidence_in(steps.health_event(node))
            add_evidence(
                self.objects, Scope("aws", self.cluster.account, self.cluster.region), evidence, began
            )
        steps.start_repair(node)
        yield
        return ("reported", began) if is_told else ("inferred", self.seen_at)


@pytest.mark.parametrize("cloud", ["aws", "oci", "yandex", "gcp"])
def test_a_month_of_incidents_equals_the_truth(harness_for, world, backplane, cloud):
    clusters = [world.add_cluster(cloud, name, 6, **fixed_size(cloud)) for name in ("one", "two")]
    declared = [{"cloud": "yandex", "cluster": name, "desired_nodes": 6} for name in ("one", "two")]
    harness = harness_for(
        cloud, store=f"s3://{backplane.bucket}", interval=f"{POLL_MINUTES}m", group=declared
    )
    objects = harness.fleet.ledger.objects
    lives = [HyperPodLife(world, each, objects) if cloud == "aws" else Life(world, each) for each in clusters]
    calls = [harness.server.list_call, harness.server.members_call]
    if cloud == "oci":  # Only their own listing hides cluster networks.
        calls = ["ListClusterNetworks", "ListClusterNetworkInstances"]
    events, outage, poll = harness.events(), 0, 0
    [target], _ = harness.fleet.engine.targets(harness.fleet.sources)  # `Fleet.sync` would also compact.
    while (poll := poll + 1) < POLLS or any(life.trouble for life in lives) or outage:
        outage = max(0, outage - 1) or (world.random.random() < 0.04 and world.random.randint(1, 6))
        harness.weather.clear()
        if outage:
            harness.weather.inject("denied", world.random.choice(calls))
        world.now += harness.fleet.config.interval
        for life in lives:
            if poll < POLLS or life.trouble:
                life.step(seen=not outage)
        events += harness.fleet.engine.sync(target).events

    ended = [i for e in events if e.name == "cluster.incident_resolved" for i in e.data.incidents]
    truth = set().union(*(life.truth for life in lives))
    print(f"{cloud}: {poll} polls, {len(truth)} true incidents, {len(ended)} raised")
    assert len(ended) == len(truth) > 20
    assert {(i.kind, i.instance_id, i.opened_at, i.closed_at) for i in ended} == truth
    raised = Counter(event.data.alert_id for event in events if event.name in RESOLUTIONS)
    resolved = Counter(event.data.alert_id for event in events if event.name in RESOLUTIONS.values())
    assert raised == resolved and set(raised.values()) == {1}
