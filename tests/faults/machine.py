"""The first state machine: the real engine, on real clients, while the cloud, the store and the bus fail."""

import random
import sys
from collections import Counter, defaultdict
from concurrent.futures import wait
from contextlib import contextmanager, nullcontext
from datetime import timedelta

from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, precondition, rule

from gpufleet.clouds import cloud_named
from gpufleet.model.evidence import Evidence
from gpufleet.store.evidence import add_evidence
from gpufleet.support.threads import start
from gpufleet_sim.weather import Fault
from tests.faults.auditor import BUS, INTERVAL, Auditor, audit, is_record_event, is_reservation_event, name_of
from tests.faults.fleet_changes import PICK, FleetChanges, choose, kind_of
from tests.faults.rig import REFUSALS, await_stragglers

DAY = timedelta(days=1)
SYNC_POINTS = st.sampled_from(
    [
        *(("PUT heads", 0), ("PutEvents", 0), ("PUT heads", 1), ("PUT changes", 0), ("PUT snapshots", 0)),
        *(("GET heads", 1), ("GET heads", 0), ("GET snapshots", 0), ("GET changes", 0)),
    ]
)
FAULTS = st.sampled_from(["crash after", "crash before", "landed 412", "landed 400", *REFUSALS])
BUS_STATES = (
    "refusing some",
    "deleted",
    "deleted in mid-publish",
    "denying",
    "refusing one",
    "throttling",
    "up",
)
_UNREADABLE = (None, "every call", "list_call", "members_call")


@contextmanager
def hidden(items, some):
    """Takes some items out of one of the world's lists, so that every look misses them."""
    everything, items[:] = list(items), [item for item in items if item not in some]
    try:
        yield
    finally:
        items[:] = everything


class Syncs(FleetChanges):
    def __init__(self, rig, cloud, tally):
        rig.reset()
        super().__init__(rig.world)
        self.rig, self.backplane, self.tally = rig, rig.backplane, tally
        self.cloud, self.target, harness = cloud, rig.targets[cloud], rig.harnesses[cloud]
        self.fleet, self.server, self.weather = harness.fleet, harness.server, harness.weather
        self.place = self.server.habits.account, self.server.habits.region
        self.auditors, self.random, self.began = defaultdict(Auditor), random.Random(0), self.world.now
        self.auditor = self.auditors[str(self.target.scope)]
        self.bus_state, self.always_refused = "up", set()
        self.slow_rules = set()
        """Those that have had their one turn in this run."""

    @initialize()
    def start(self):
        self.create_cluster(3)
        self.create_cluster(2)
        self.tally["steps"] -= 1  # this is none, but invariants run after it

    @invariant()
    def count_step(self):
        self.tally["steps"] += 1

    @rule()
    def sync(self):
        """With no fault in the cloud or the store, it brings the store to the truth or holds a removal."""
        self.clean_sync()

    def clean_sync(self, minutes=1, **options):
        since, result = self.steady_since, self._sync(minutes, **options)
        assert result.outcome == "synced", f"a sync with nothing in its way failed: {result.errors}"
        self.steady_since = min(since or self.auditor.time, self.auditor.time)
        if self.auditor.is_holding:
            assert self.auditor.time - self.steady_since < INTERVAL / 2, "a hold outlasted half an interval"
        else:
            self._expect_truth("a clean sync left the store unlike the truth")
        if self.bus_state in ("up", "throttling", "refusing one"):
            assert self.auditor.unpublished <= self.always_refused, "an event waited for no reason"
        return result

    @rule(point=SYNC_POINTS, fault=FAULTS, pick=PICK)
    def sync_while_the_backplane_fails(self, point, fault, pick):
        self.replace_node(pick, "ready")  # so that there is something to write and publish
        self.backplane.arm(point, fault)
        self._sync(is_disturbed=True)

    @rule(
        call=st.sampled_from(["members_call", "list_call"]),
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
        call, only = self._listing_of(cluster) if call == "members_call" else (self.server.list_call, None)
        self.weather.inject(fault, call, cluster=only, skip=skip)
        self._sync(minutes=8)

    @rule(fault=st.sampled_from(["denied", "html", "throttled", "unavailable"]), which=st.none() | PICK)
    def sync_while_optional_calls_fail(self, fault, which):
        """One of them or all. Retries sleep, so what is retried recovers in the same sync."""
        calls = [each.name for each in cloud_named(self.cloud).operations if not each.required]
        for call in calls if which is None or not calls else [choose(calls, which)]:
            self.weather.inject(fault, call, times=None if fault in ("denied", "html") else 1)
        assert self._sync(minutes=8).outcome == "synced", "an optional call failed a sync"
        self.tally["optional faults"] += bool(calls)

    @rule(pick=PICK, node=st.integers(0, 2), look=st.sampled_from([1, 2]), unlisted=st.booleans())
    def sync_while_pages_shift(self, pick, node, look, unlisted):
        """One look misses a node, and perhaps one listing misses its cluster."""
        if not (cluster := choose(self.world.clusters, pick)):
            return
        # Only the cluster that had a node is listed again for it, so a move must have been seen.
        if was_settled := bool(look == 2 or unlisted or self.moved):
            self.settle()
        if look == 2 and cluster.nodes:  # There is a second look only if the first lacks something.
            self.world.remove(cluster, cluster.nodes[-1])
            self.changed()
        self.weather.omit(*self._listing_of(cluster), [node % max(1, len(cluster.nodes))], [look])
        if unlisted and not kind_of(cluster):
            managed = [each for each in self.world.clusters if not kind_of(each)]
            self.weather.omit(self.server.list_call, None, [managed.index(cluster)], [1])
        self._sync()
        is_held = was_settled and self.auditor.is_holding
        assert not is_held or not cluster.nodes, "what only one look missed was held"

    @rule(pick=PICK, missing=st.sampled_from(["cluster", 8, 3, 7]), between=st.sampled_from(_UNREADABLE))
    def blink(self, pick, missing, between):
        """A cluster, or over a quarter of its nodes, is missing twice.

        Either a minute lies between, or a day in which something could not be read.
        """
        cluster = self.sound_cluster(pick, 8)
        self.settle()
        nodes = cluster.groups[0].nodes

        def sync_without_them():
            if missing == "cluster":
                self._sync(during=hidden(self.world.clusters, [cluster]))
            elif self.cloud == "oci" and not kind_of(cluster):
                # Its size follows its nodes, so hiding them would be a scale-down.
                self.weather.omit(self.server.members_call, cluster.name, range(missing), [1, 2])
                self._sync()
            else:
                self._sync(during=hidden(nodes, nodes[:missing]))

        sync_without_them()
        if between:
            call, only = getattr(self.server, between, None), None
            if between == "members_call":
                call, only = self._listing_of(cluster)
            self.weather.inject("denied", call, cluster=only)
            self._sync(minutes=24 * 60)
        sync_without_them()
        self.sync()
        self.tally["blinks"] += 1

    @rule(pick=PICK)
    def lose_every_node_amid_frequent_syncs(self, pick):
        """No two of them are half an interval apart, and still the hold must end."""
        cluster = self.sound_cluster(pick, 2)
        self.settle()
        cluster.groups[0].nodes.clear()
        self.changed()
        for _ in range(3):
            self.clean_sync(minutes=2)

    @precondition(lambda self: self.nodes_can_move() and len(self.world.clusters) > 1)
    @rule(pick=PICK)
    def move_node_into_an_unreadable_cluster(self, pick):
        source = self.sound_cluster(pick, 3)
        target = choose([each for each in self.world.clusters if self.can_move(source, each)], pick + 1)
        self.settle()
        self.move(source.nodes[0], source, target)
        call, only = self._listing_of(target)
        self.weather.inject("denied", call, cluster=only)
        self._sync()
        self.tally["hidden moves"] += 1

    @precondition(lambda self: self.cloud and cloud_named(self.cloud).reservation_operations)
    @rule(pick=PICK, ends=st.booleans(), trouble=st.sampled_from(["omitted", "denied", "html", "cancelled"]))
    def reserve_capacity(self, pick, ends, trouble):
        """Then one look misses a reservation, the call fails, or one is really gone."""
        reservations, call = self.world.reservations, self.server.reservations_call
        del reservations[:-2]
        self._named += 1
        ends_at = self.latest_time().replace(microsecond=0) + DAY if ends else None
        self.world.add_reservation(self.cloud, f"reserved-{self._named}", pick + 1, ends_at=ends_at)
        reservations[0].nodes += 1
        self.changed()
        self.settle()
        if trouble == "cancelled":
            reservations.remove(choose(reservations, pick))
            self.changed()
        elif trouble == "omitted":
            self.weather.omit(call, None, range(len(reservations)), [1])
        else:
            self.weather.inject(trouble, call)
        assert self._sync(minutes=16).outcome == "synced", "reservations failed a sync"
        self.tally["reservations"] += 1

    @precondition(lambda self: "drip" not in self.slow_rules)
    @rule(call=st.sampled_from(["members_call", "PutEvents", "list_call", "GetObject", "PutObject"]))
    def sync_while_a_reply_drips(self, call):
        """It would drip for ten minutes. `_end_faults` requires that no thread is left waiting for it."""
        self.replace_node(0, "ready")
        weather = self.weather if call.endswith("_call") else self.backplane.weather
        weather.faults.insert(0, drip := Fault("drip", getattr(self.server, call, call)))
        self._sync(is_disturbed=True, seconds=0.4)
        self.backplane.weather.faults = [each for each in self.backplane.weather.faults if each is not drip]
        self.slow_rules.add("drip")
        self.tally["drips"] += 1

    @precondition(lambda self: "burst" not in self.slow_rules)
    @rule(pick=PICK)
    def sync_a_burst(self, pick):
        """An alert is committed after more events than the first calls can carry."""
        cluster = self.sound_cluster(pick, 2)
        self.settle()
        self.world.fail(cluster.nodes[0])
        for size in (45, 2):
            self.world.resize(cluster, size)
            self.changed()
            self.sync()
        self.slow_rules.add("burst")
        self.tally["bursts"] += 1

    @precondition(lambda self: cloud_named(self.cloud).traits.takes_evidence)
    @rule(pick=PICK)
    def report_a_fault_after_its_repair(self, pick):
        node = self.sound_cluster(pick, 2).nodes[0]
        self.settle()
        report = Evidence(node.instance_id, self.world.now, "XID 79")
        for change in (self.world.fail, self.world.recover):
            change(node)
            self.changed()
            self.sync()
        add_evidence(self.fleet.ledger.objects, self.target.scope, [report], self.world.now)
        self.sync()
        self.tally["late reports"] += 1

    @rule(point=SYNC_POINTS, pick=PICK)
    def sync_overtaken_by_another(self, point, pick):
        self.fail_node(pick)
        overtook = []

        def overtake():
            self.replace_node(pick, "provisioning")
            self.world.now += timedelta(seconds=10)
            overtook.append(self.fleet.engine.sync(self.target))

        self.backplane.arm(point, overtake)
        self._sync(is_disturbed=True)
        self.tally["overlaps"] += len(overtook)
        if overtook and overtook[0].outcome == "synced" and not self.auditor.is_holding:
            self._expect_truth("an old sync overwrote a newer one")

    @rule(state=st.sampled_from(BUS_STATES))
    def bus_becomes(self, state):
        backplane, offers = self.backplane, Counter()

        def throttle(event):
            offers[event["id"]] += 1
            return "ThrottlingException" if offers[event["id"]] <= int(event["sequence"]) % 3 else None

        def refuse_one(event):
            return "MalformedDetail" if int(event["sequence"]) in self.always_refused else None

        self.bus_state = state
        self.always_refused = {len(self.auditor.events) + 1} if state == "refusing one" else set()
        backplane.weather.clear()
        backplane.buses = set() if state == "deleted" else {BUS}
        backplane.on_entry = {
            "refusing some": lambda event: "AccessDeniedException" if int(event["sequence"]) % 3 else None,
            "deleted in mid-publish": lambda event: backplane.buses.clear(),
            "throttling": throttle,
        }.get(state, refuse_one)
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
        self.world.reservations.clear()
        for cluster in self.world.clusters:
            nodes = cluster.groups[0].nodes
            nodes[:] = [node for node in nodes if node.state != "terminating"]
            for node in nodes:
                self.world.recover(node)
            self.world.resize(cluster, cluster.groups[0].desired)
        self.changed()
        # A hold takes a second read to end. A lost node with no desired size is then awaited for a day,
        # and a leap of a day counts only once another has confirmed it.
        for pause in (timedelta(), INTERVAL, DAY, DAY):
            self.world.now = self.latest_time() + pause
            self.sync()
            if self.is_settled and not self.auditor.open_alerts:
                break
        assert self.is_settled, "a removal is held for ever"
        assert not self.auditor.unpublished, "an event was never sent"
        assert not self.auditor.open_alerts, "an alert was never resolved"
        self.tally.update(runs=1, events=len(self.auditor.events), deliveries=len(self.auditor.deliveries))

    def latest_time(self):
        return max(self.world.now, self.auditor.time or self.world.now)

    def settle(self):
        """Brings the store to the truth, and the clock up to the scope's time."""
        self.world.now = self.latest_time()
        self.sync()
        if not self.is_settled or self.auditor.is_holding:
            self.clean_sync(minutes=5)

    def _sync(self, minutes=1, *, fleet=None, during=None, is_disturbed=False, **options):
        """`is_disturbed` says that its cursor may be left unwritten, or that another sync runs too."""
        self.world.now += timedelta(minutes=minutes)
        fleet, target = fleet or self.fleet, options.pop("target", self.target)
        with during or nullcontext():
            running = start(lambda: fleet.engine.sync(target, **options))
            assert wait([running], timeout=30).done, "a sync outlasted its deadline"
        self._audit(fleet.config.interval, is_narrowed=bool(target.sources[0].cluster_filters))
        self.tally["syncs"] += 1
        if not is_disturbed:
            self.auditors[str(target.scope)].expect_orderly_publishing()
        return running.result()

    def _audit(self, interval=INTERVAL, *, is_narrowed=False):
        """`is_narrowed` says that the user has asked for records to be left out."""
        self._end_faults()
        self.steady_since, auditor = None, self.auditor
        audit(self.auditors, self.backplane.journal, interval)
        for event in filter(is_record_event, auditor.new_events):
            if is_narrowed and event["data"]["cause"] == "config":
                self.is_settled = False
                continue
            said = event["data"]["summary"]
            assert not self._is_false_removal(event), (
                f"something that exists was announced as removed: {said}"
            )
            assert not self.is_settled, f"an unchanged cloud made a record event: {said}"
        lasting = self._lasting_reservations()
        for event in filter(is_reservation_event, auditor.new_events):
            data, name = event["data"], event["data"]["reservation"]["name"]
            if name in lasting and not (is_narrowed and data["cause"] == "config"):
                assert name_of(event) != "reservation.removed", f"a reservation exists: {data['summary']}"
                assert not self.is_settled, f"an unchanged cloud made an event: {data['summary']}"
            self.is_settled &= not is_narrowed
        if not auditor.unpublished:
            mirror = auditor.subscribers_mirror(self.backplane.objects, self.random)
            assert mirror == auditor.records, "a subscriber's mirror is unlike the snapshot"

    def _sync_through_an_outage(self, fault):
        """Long enough to raise an alert, and then to raise it again."""
        for _ in range(3):
            self.weather.inject(fault)
            assert self._sync(minutes=16).outcome == "failed", "an outage went unreported"

    def _end_faults(self):
        await_stragglers()
        self.tally["backplane faults"] += self.backplane.disarm()
        self.weather.clear()

    def _listing_of(self, cluster):
        """The call that lists its nodes, and its name if that call is for it alone."""
        if cluster and kind_of(cluster):
            return self.server.machines_call, None
        return self.server.members_call, cluster and cluster.name

    def _lasting_reservations(self):
        """The size of each, by name. One that has an end changes by itself, and may then be dropped."""
        return {each.name: each.nodes for each in self.world.reservations if not each.ends_at}

    def _is_false_removal(self, event):
        record = event["data"]["record"]
        if name_of(event) == "node.removed":
            node = self.machines[record["instance_id"]]
            records = self.auditor.records | self.auditor.old_records  # The baseline may be of this step.
            was_plain = records.get(record["cluster_id"], {}).get("kind") in self.server.machine_kinds
            if node.instance_id != record["instance_id"] and (was_plain or node in self.moved):
                return False  # Its machine has been replaced, and it is in no slot that it had.
            homes = (c for c in self.world.in_scope(self.cloud, *self.place) if node in c.nodes)
            return any(not self._seems_deleted(node, record, home) for home in homes)
        if name_of(event) == "group.removed" and record["pending"] and event["data"]["cause"] != "cloud":
            return False  # It stood in under its pool's id, until a call gave the name.
        return (
            name_of(event).endswith(".removed") and record.get("cluster_name", record["name"]) in self.truth()
        )

    def _seems_deleted(self, node, record, home):
        """Whether a node that moved out of sight gave a sign of deletion, or a day has passed."""
        auditor = self.auditor
        watches = [watch for watch in auditor.head["clusters"].values() if watch["name"] == home.name]
        if not any(watch["error"] for watch in watches):
            is_held = any(watch["held_since"] for watch in watches)
            return is_held and record["cluster_id"] not in auditor.records
        before, after = (
            [each for each in records.values() if each.get("cluster_id") == record["cluster_id"]]
            for records in (auditor.old_records, auditor.records)
        )
        had = sum(each["record_type"] == "node" and each["state"] != "terminating" for each in before)
        cluster = auditor.records.get(record["cluster_id"], {"state": "terminating"})
        return node in self.moved and (
            "terminating" in (record["state"], cluster["state"])
            or any(each.get("desired_nodes") is not None and each["desired_nodes"] < had for each in after)
            or auditor.time - self.moved[node] >= DAY
        )

    def _expect_truth(self, otherwise):
        self.is_settled = False
        self.expect_fleet_in(self.auditor.records.values(), otherwise)
        self.is_settled = True
        reserved = {each["name"]: each["reserved_nodes"] for each in self.auditor.reservations.values()}
        assert self._lasting_reservations().items() <= reserved.items(), otherwise
        assert reserved.keys() <= {each.name for each in self.world.reservations}, otherwise
