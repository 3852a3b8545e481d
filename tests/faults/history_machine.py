"""The state machine that compacts and repairs, and that checks the figures and the stored events."""

import sys
from contextlib import suppress
from datetime import timedelta

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import initialize, rule

from gpufleet.errors import StoreError
from gpufleet.history.tables.compactor import compact
from tests.faults.auditor import records_of
from tests.faults.fleet_changes import PICK, choose
from tests.faults.machine import FAULTS
from tests.faults.mishaps import Mishaps


class SyncsAndHistory(Mishaps):
    """A compaction costs as much as a hundred other steps, so it has a machine of its own."""

    loss = "heads", 0, True

    @initialize(kind=st.sampled_from(["changes", "heads", "snapshots"]), pick=PICK, is_deleted=st.booleans())
    def choose_the_final_loss(self, kind, pick, is_deleted):
        """It comes last, since a repair rewrites the chain that the auditor follows."""
        self.loss = kind, pick, is_deleted
        self.tally["steps"] -= 1

    def while_the_clock_is_ahead(self):
        """No run lasts as long as this retention, so the final checks show anything that it deleted."""
        compact(self.fleet.ledger, self.rig.variant(self.cloud, retention="80d").config, self.world.now)
        self.tally["compactions a year ahead"] += 1

    @rule(
        point=st.tuples(st.sampled_from(["PUT tables", "POST"]), st.integers(0, 12)),
        fault=st.none() | FAULTS | st.just("a sync"),
    )
    def compact(self, point, fault):
        def sync():
            self.replace_node(0, "ready")
            self.fleet.engine.sync(self.target)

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
        stored = [event.id for event in self.fleet.events(since=self.began - timedelta(days=90))]
        assert stored == [event["id"] for event in self.auditor.events], "the store lost a committed event"
        [counted] = self.fleet.sql("SELECT count(*) AS rows, count(DISTINCT id) AS ids FROM events")
        assert counted == {"rows": len(stored), "ids": len(stored)}, "the tables lost or repeated an event"
        self._lose_an_object_and_repair(*self.loss)

    def _lose_an_object_and_repair(self, kind, pick, is_deleted):
        fleet, objects, head = self.fleet, self.backplane.objects, self.auditor.head
        assert fleet.repair() == [], "a sound store was called damaged"
        inventory = fleet.nodes(), fleet.reservations()
        key = choose(sorted(key for key in objects if key.startswith(f"{kind}/")), pick)
        objects.pop(key) if is_deleted else objects.update({key: b"ruined"})
        assert all(fault.mended for fault in fleet.repair(apply=True)), f"{key} was not mended"
        assert fleet.repair() == [], f"the repair of {key} left damage"
        if key == head["snapshot"] == head["baseline"]:  # Only the cloud can replace the first and only one.
            assert [each.name for each in fleet.engine.sync(self.target).events] == ["sync.baseline"]
            assert [node.id for node in fleet.nodes()] == [node.id for node in inventory[0]]
            return
        assert (fleet.nodes(), fleet.reservations()) == inventory, (
            f"the repair of {key} changed the inventory"
        )
        self.world.now += timedelta(minutes=5)
        result = fleet.engine.sync(self.target)
        assert (result.outcome, list(result.events)) == ("synced", []), f"the repair of {key} made events"
        last_event = fleet.ledger.head(self.target.scope).head.chain.last_event
        assert last_event >= head["last_event"], "event numbers went back"
        self.tally["repairs"] += 1

    def _compact(self, may_fail):
        with suppress(*[StoreError] * may_fail):
            compact(self.fleet.ledger, self.fleet.config, self.world.now)
        self._audit()
        self.tally["compactions"] += 1
        objects, head = self.backplane.objects, self.auditor.head
        assert records_of(objects, head["snapshot"]) == self.auditor.records, "the snapshot was damaged"
        records_of(objects, head.get("baseline"))

    def _expect_figures(self):
        now = self.latest_time()
        [row] = self.fleet.report("gpu-hours", since=self.began - timedelta(days=90), until=now)
        expected = pytest.approx(self.auditor.observed_gpu_hours(now), abs=0.01)
        assert (row["held_gpu_hours"] or 0) == expected, "GPU-hours are not those of observed time"
        self.tally["figures"] += 1
