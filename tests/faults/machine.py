"""Guarantees 1 to 5 and 7 as state machines: the real engine, on real clients, among faults."""

import random
import sys
from collections import Counter
from contextlib import suppress
from datetime import timedelta

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, rule, run_state_machine_as_test

from gpufleet.errors import StoreError
from gpufleet.history.tables.compactor import compact
from tests.faults.auditor import INTERVAL, Auditor, is_record_event, name_of, records_of
from tests.faults.fleet_changes import PICK, FleetChanges, choose
from tests.faults.rig import CLOUDS, REFUSALS, await_stragglers

SYNC_POINTS = st.sampled_from(
    [
        *(("PUT heads", 0), ("PutEvents", 0), ("PUT heads", 1), ("PUT changes", 0), ("PUT snapshots", 0)),
        *(("GET heads", 1), ("GET heads", 0), ("GET snapshots", 0), ("GET changes", 0)),
    ]
)
FAULTS = st.sampled_from(["crash after", "crash before", "landed 412", "landed 400", *REFUSALS])


class Syncs(FleetChanges):
    def __init__(self, rig, tally):
        rig.reset()
        super().__init__(rig.world)
        self.rig, self.backplane, self.tally = rig, rig.backplane, tally
        self.auditor, self.random, self.began = Auditor(), random.Random(0), self.world.now

    @initialize(cloud=st.sampled_from(CLOUDS))
    def start(self, cloud):
        self.cloud, harness = cloud, self.rig.harnesses[cloud]
        self.fleet, self.server, self.weather = harness.fleet, harness.server, harness.weather
        self.create_cluster(3)
        self.create_cluster(2)
        self.tally["steps"] -= 1  # this is none, but invariants run after it

    @invariant()
    def count_step(self):
        self.tally["steps"] += 1

    @rule()
    def sync(self):
        """With no fault in the cloud or the store, it brings the store to the truth or holds a removal."""
        result = self._sync()
        assert result.outcome == "synced", "a sync with nothing in its way failed"
        if self.auditor.held_since:
            waited = self.auditor.time - min(self.auditor.held_since.values())
            assert waited < INTERVAL / 2, "a hold outlasted half an interval"
        else:
            self._expect_truth("a clean sync left the store unlike the truth")

    @rule(point=SYNC_POINTS, fault=FAULTS, pick=PICK)
    def sync_while_the_backplane_fails(self, point, fault, pick):
        self.replace_node(pick, "ready")  # so that there is something to write and publish
        self.backplane.arm(point, fault)
        self._sync()

    @rule(
        call=st.sampled_from(["members_call", "list_call", "every other"]),
        fault=st.sampled_from(["denied", "html"]),
        skip=st.integers(0, 2),
        pick=PICK,
    )
    def sync_while_the_cloud_fails(self, call, fault, skip, pick):
        if call == "list_call" and not skip:
            self._sync_through_an_outage(fault)
            return
        cluster = choose(self.world.clusters, pick)
        self.weather.page_size, self.weather.shuffle, self.weather.repeat_items = 2, True, True
        if call == "every other":
            self.weather.inject(fault, "ListTags")
            self.weather.inject(fault, "DescribeClusterNode")
        else:
            only = cluster.name if cluster and call == "members_call" else None
            self.weather.inject(fault, getattr(self.server, call), cluster=only, skip=skip)
        self._sync(minutes=8)

    @rule(pick=PICK, node=st.integers(0, 2), look=st.sampled_from([1, 2]), unlisted=st.booleans())
    def sync_while_pages_shift(self, pick, node, look, unlisted):
        """One look misses a node, and perhaps one listing misses its cluster."""
        if cluster := choose(self.world.clusters, pick):
            self.weather.omit(self.server.members_call, cluster.name, [node], [look])
            if unlisted:
                self.weather.omit(self.server.list_call, None, [self.world.clusters.index(cluster)], [1])
            self._sync()

    @rule(pick=PICK, whole=st.booleans())
    def sync_while_a_cluster_blinks(self, pick, whole):
        """Every look misses a cluster, or all its nodes, for less than half an interval."""
        cluster = choose(self.world.clusters, pick)
        if not (self.is_settled and cluster and cluster.state == "ready" and cluster.groups[0].desired):
            return self.sync()
        if sum(node.state != "terminating" for node in cluster.nodes) < 2:
            return self.sync()
        for _ in range(2):
            if whole:
                self.weather.omit(self.server.list_call, None, [self.world.clusters.index(cluster)], [1, 2])
            else:
                self.weather.omit(self.server.members_call, cluster.name, range(len(cluster.nodes)), [1, 2])
            self._sync()
        return self.sync()

    @rule(point=SYNC_POINTS, pick=PICK)
    def sync_overtaken_by_another(self, point, pick):
        self.fail_node(pick)
        overtook = []

        def overtake():
            self.replace_node(pick, "provisioning")
            self.world.now += timedelta(seconds=10)
            overtook.append(self.fleet.engine.sync(self.rig.targets[self.cloud]))

        self.backplane.arm(point, overtake)
        self._sync()
        self.tally["overlaps"] += len(overtook)
        if overtook and overtook[0].outcome == "synced" and not self.auditor.held_since:
            self._expect_truth("an old sync overwrote a newer one")

    @rule(state=st.sampled_from(["refusing some", "deleted", "deleted in mid-publish", "denying", "up"]))
    def bus_becomes(self, state):
        backplane = self.backplane
        backplane.weather.clear()
        backplane.buses = set() if state == "deleted" else {"gpufleet"}
        backplane.on_entry = {
            "refusing some": lambda event: "AccessDeniedException" if int(event["sequence"]) % 3 else None,
            "deleted in mid-publish": lambda event: backplane.buses.clear(),
        }.get(state, lambda event: None)
        if state == "denying":
            backplane.weather.inject("denied", "PutEvents")

    @rule()
    def bus_recovers(self):
        self.bus_becomes("up")

    def teardown(self):
        """Once the faults end and the fleet is mended, nothing is left unsaid or unresolved."""
        if sys.exception():
            return
        self.bus_recovers()
        for cluster in self.world.clusters:
            nodes = cluster.groups[0].nodes
            nodes[:] = [node for node in nodes if node.state != "terminating"]
            for node in nodes:
                self.world.recover(node)
            self.world.resize(cluster, cluster.groups[0].desired)
        self.changed()
        # A hold takes a second read to end. A lost node with no desired size is then awaited for a day.
        for wait in (timedelta(), INTERVAL, timedelta(days=1)):
            self.world.now = max(self.world.now, self.auditor.time or self.world.now) + wait
            self.sync()
            if self.is_settled and not self.auditor.open_alerts:
                break
        assert self.is_settled, "a removal is held for ever"
        assert len(self.auditor.published) == len(self.auditor.events), "an event was never sent"
        assert not self.auditor.open_alerts, "an alert was never resolved"
        self.tally.update(runs=1, events=len(self.auditor.events), deliveries=len(self.auditor.deliveries))

    def _sync(self, minutes=1):
        self.world.now += timedelta(minutes=minutes)
        result = self.fleet.engine.sync(self.rig.targets[self.cloud])
        self._end_faults()
        self.tally["syncs"] += 1
        auditor = self.auditor
        for event in filter(is_record_event, auditor.audit(self.backplane.journal)):
            assert not self._is_false_removal(event), "something that exists was announced as removed"
            assert not self.is_settled, "an unchanged cloud made a record event"
        if len(auditor.published) == len(auditor.events):
            mirror = auditor.subscribers_mirror(self.backplane.objects, self.random)
            assert mirror == auditor.records, "a subscriber's mirror is unlike the snapshot"
        return result

    def _sync_through_an_outage(self, fault):
        """Long enough to raise an alert, and then to raise it again."""
        for _ in range(3):
            self.weather.inject(fault, self.server.list_call)
            assert self._sync(minutes=16).outcome == "failed", "an outage went unreported"

    def _end_faults(self):
        await_stragglers()
        self.tally["backplane faults"] += self.backplane.disarm()
        self.weather.clear()

    def _is_false_removal(self, event):
        record = event["data"]["record"]
        if name_of(event) == "node.removed":
            node = self.machines[record["instance_id"]]
            # A node that moves to a cluster that cannot be read is rightly gone from the one that can.
            return node in self.world.nodes() and node not in self.moved
        return (
            name_of(event).endswith(".removed") and record.get("cluster_name", record["name"]) in self.truth()
        )

    def _expect_truth(self, otherwise):
        records = self.auditor.records.values()
        stored = {record["name"]: set() for record in records if record["record_type"] == "cluster"}
        for node in (record for record in records if record["record_type"] == "node"):
            stored[node["cluster_name"]].add((node["instance_id"], node["state"]))
        self.is_settled = stored == self.truth()
        assert self.is_settled, otherwise


class SyncsAndHistory(Syncs):
    """A compaction costs as much as a hundred other steps, so it has a machine of its own."""

    @rule(
        point=st.tuples(st.sampled_from(["PUT tables", "POST"]), st.integers(0, 12)),
        fault=st.none() | FAULTS | st.just("a sync"),
    )
    def compact(self, point, fault):
        def sync():
            self.replace_node(0, "ready")
            self.fleet.engine.sync(self.rig.targets[self.cloud])

        self.backplane.arm(
            (point[0], 0) if point[0] == "POST" else point, sync if fault == "a sync" else fault
        )
        self._compact(may_fail=fault in ("crash after", "crash before", "landed 400", "400", "403"))

    @rule(point=st.sampled_from([("PUT changes", 0), ("PUT heads", 0), ("PutEvents", 0)]), pick=PICK)
    def sync_overtaken_by_a_compaction(self, point, pick):
        self.replace_node(pick, "ready")
        self.backplane.arm(
            point, lambda: compact(self.fleet.ledger, self.fleet.config, self.world.now) and None
        )
        self.sync()

    def teardown(self):
        if sys.exception():
            return
        self._expect_figures()
        super().teardown()
        self.world.now += timedelta(days=1, minutes=1)
        self._compact(may_fail=False)
        self._expect_figures()
        stored = [event.id for event in self.fleet.events(since=self.began - timedelta(days=30))]
        assert stored == [event["id"] for event in self.auditor.events], "the store lost a committed event"
        [counted] = self.fleet.sql("SELECT count(*) AS rows, count(DISTINCT id) AS ids FROM events")
        assert counted == {"rows": len(stored), "ids": len(stored)}, "the tables lost or repeated an event"

    def _compact(self, may_fail):
        with suppress(*[StoreError] * may_fail):
            compact(self.fleet.ledger, self.fleet.config, self.world.now)
        self._end_faults()
        self.tally["compactions"] += 1
        self.auditor.audit(self.backplane.journal)
        objects, head = self.backplane.objects, self.auditor.head
        assert records_of(objects, head["snapshot"]) == self.auditor.records, "the snapshot was damaged"
        records_of(objects, head.get("baseline"))

    def _expect_figures(self):
        now = max(self.world.now, self.auditor.time or self.world.now)
        [row] = self.fleet.report("gpu-hours", since=self.began - timedelta(days=30), until=now)
        expected = pytest.approx(self.auditor.observed_gpu_hours(now), abs=0.01)
        assert (row["held_gpu_hours"] or 0) == expected, "GPU-hours are not those of observed time"
        self.tally["figures"] += 1


def run(machine, rig, *, runs, steps, seed_number=0, tally=None):
    """Raises on the first broken invariant, with the steps that led there. Returns what was done."""
    tally = Counter() if tally is None else tally
    chosen = settings(
        max_examples=runs,
        stateful_step_count=steps,
        deadline=None,
        database=None,
        # Threads race, so a replay may differ, and shrinking would be slow and unsure.
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
    )
    run_state_machine_as_test(seed(seed_number)(lambda: machine(rig, tally)), settings=chosen)
    return tally
