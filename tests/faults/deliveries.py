"""The state machine in which syncs with no bus serve the subscriptions, while targets and the store fail."""

import sys
from collections import defaultdict

from hypothesis import strategies as st
from hypothesis.stateful import rule

from tests.faults.auditor import RESOLUTIONS, name_of
from tests.faults.fleet_changes import PICK
from tests.faults.machine import FAULTS, Syncs
from tests.support.peers import in_files

_POINTS = st.sampled_from(
    [
        ("PUT heads", 0),
        ("GET changes", 0),
        *((f"{verb} cursors", n) for verb in ("PUT", "GET") for n in range(3)),
    ]
)
_NAMES = st.sampled_from(["first", "second"])


def _number(event):
    return int(event["sequence"])


class Recipient:
    """Judges what one subscription's target took. It asks for every event, and is a person's."""

    def __init__(self):
        self.start = None
        """How many events came before it existed."""
        self.got, self.firing = set(), set()
        self.may_repeat, self.always_refused = set(), set()
        self.is_down = False

    def answer(self, event):
        return 503 if self.is_down else 400 if _number(event) in self.always_refused else None

    def take(self, event, committed, forbidden, is_disturbed):
        number, id = _number(event), event["data"]["alert_id"]
        assert committed[number - 1 : number] == [event], "a delivered event is not a committed one"
        assert number > self.start, "a new subscription got an old event"
        assert number not in self.got - self.may_repeat, "an event was delivered twice"
        if name_of(event) in RESOLUTIONS:
            assert id in self.firing or number in self.got, "a resolution came without its alert"
            self.firing.discard(id)
        elif id:
            assert number not in forbidden, "a silenced alert was delivered"
            self.firing.add(id)
        self.got.add(number)
        (self.may_repeat.add if is_disturbed else self.may_repeat.discard)(number)

    def expect_everything(self, committed, excused):
        for event in committed[self.start :]:
            number = _number(event)
            if number not in self.always_refused:
                if name_of(event) in RESOLUTIONS:
                    assert event["data"]["alert_id"] not in self.firing, "an alert was left firing"
                else:
                    assert number in self.got or excused(event), "a subscription missed an event"


class Deliveries(Syncs):
    """The inherited rules sync with a bus, so what they commit waits for the next sync that has none."""

    def __init__(self, rig, cloud, tally):
        super().__init__(rig, cloud, tally)
        self.recipients, self.silence = defaultdict(Recipient, first=Recipient()), None
        self.offered = self.settled = 0
        """How many events a sync with no bus may have looked at, and certainly has."""
        self.hushed, self.maybe_hushed = set(), set()
        """The events that the silence in force must hold back, and those that any silence may have."""

    @rule(name=_NAMES, pick=PICK, change=st.sampled_from(["fail_node", "mend", "fail_node", "mend", None]))
    def sync_with_no_bus(self, name, pick, change):
        self.recipients.setdefault(name, Recipient())
        if change:
            getattr(self, change)(pick)
        self._deliver()

    @rule(name=_NAMES, point=_POINTS, fault=FAULTS, pick=PICK)
    def sync_with_no_bus_while_the_store_fails(self, name, point, fault, pick):
        self.recipients.setdefault(name, Recipient())
        self.fail_node(pick)
        self._deliver(point, fault)
        self._deliver()

    @rule(name=_NAMES, pick=PICK, is_mended=st.booleans())
    def a_target_is_down_for_a_day(self, name, pick, is_mended):
        self.recipients[name].is_down = True
        self.fail_node(pick)
        self._deliver()
        if is_mended:
            self.mend(pick)
        self._deliver(minutes=24 * 60)
        self.recipients[name].is_down = False

    @rule(name=_NAMES, pick=PICK)
    def a_target_always_refuses_what_a_failure_brings(self, name, pick):
        self.fail_node(pick)
        before = len(self.auditor.events)
        self.sync()
        self.recipients[name].always_refused |= set(range(before + 1, len(self.auditor.events) + 1)[-1:])
        self.mend(pick)
        self._deliver()

    @rule(pick=PICK)
    def a_silence_begins_or_ends(self, pick):
        if self.silence:
            self.fleet.end_silence(self.silence.id)
            self.silence, self.hushed = None, set()
        else:
            self.silence = self.fleet.silence("9999d", "planned work")
            self.fail_node(pick)
        self._deliver()

    @rule(pick=PICK)
    def stray_sync_with_another_filter(self, pick):
        self._deliver()
        self.fail_node(pick)
        self._sync(fleet=self._without_a_bus("stray", clusters="none"), is_disturbed=True)
        self.rig.peers.drain("stray")
        self._deliver()

    def mend(self, pick):
        for node in self.world.nodes():
            if node.state == "failed":
                self.world.recover(node)
        self.changed()

    def teardown(self):
        super().teardown()
        if not sys.exception():
            for recipient in self.recipients.values():
                recipient.always_refused.clear()
            if self.silence:
                self.a_silence_begins_or_ends(0)
            self._deliver()
            assert not any(each.firing for each in self.recipients.values()), "an alert was left firing"

    def _without_a_bus(self, path=None, **keys):
        keep = in_files(self.rig.harnesses[self.cloud].folder)
        tables = [
            self.rig.peers.subscription(path or name, "webhook", keep, min_severity="info", **keys)
            | {"name": name}
            for name in sorted(self.recipients)
        ]
        return self.rig.variant(self.cloud, bus=None, subscription=tables or None)

    def _deliver(self, point=None, fault=None, minutes=1):
        if not self.auditor.time:
            self.sync()  # The auditor expects the bus to have a cursor.
        auditor, peers = self.auditor, self.rig.peers
        before, run_id = len(auditor.events), auditor.head["run_id"]
        peers.faults = {name: recipient.answer for name, recipient in self.recipients.items()}
        if fault:
            self.backplane.arm(point, fault)
        self._sync(minutes, fleet=self._without_a_bus(), is_disturbed=True)
        if self.silence:
            self.hushed |= set(range(self.offered + 1, len(auditor.events) + 1))
            self.maybe_hushed |= set(range(self.settled + 1, len(auditor.events) + 1))
        self.offered = len(auditor.events)
        self.settled = self.settled if fault else self.offered
        for name, recipient in self.recipients.items():
            has_cursor = any(key.endswith(f"/{name}.json") for key in self.backplane.objects)
            if recipient.start is None and (has_cursor or auditor.head["run_id"] != run_id):
                recipient.start = before
            for event in peers.drain(name):
                recipient.take(event, auditor.events, self.hushed, is_disturbed=bool(fault))
                self.tally["events delivered directly"] += 1
            if not (fault or recipient.is_down):
                recipient.expect_everything(auditor.events, self._is_excused)
        self.tally["syncs with no bus"] += 1

    def _is_excused(self, event):
        """A silence drops what is critical but no alert, and an alert that ends before the silence does."""
        data = event["data"]
        is_over = data["alert_id"] not in self.auditor.open_alerts
        is_alarming = data["alert_id"] or data["severity"] == "critical"
        return is_alarming and _number(event) in self.maybe_hushed and (self.silence or is_over)
