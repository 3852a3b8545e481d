"""Judges what S3 and the bus accepted. It reads the stored formats itself, and uses none of gpufleet."""

import gzip
import json
from datetime import datetime, timedelta
from itertools import pairwise

INTERVAL = timedelta(minutes=5)
RESOLUTIONS = {
    "cluster.incident_resolved": "cluster.incident",
    "group.restored": "group.short",
    "sync.recovered": "sync.stale",
    "capacity.expiry_resolved": "capacity.expiring",
    "maintenance.resolved": "maintenance.scheduled",
}
BUS = "gpufleet"
_IN_FLIGHT = 40
"""Four calls of ten events are made at once, and may arrive in any order."""
_HELD = ("ready", "maintenance", "failed", "provisioning")


def lines_of(objects, key):
    assert key in objects, f"a committed object is missing: {key}"
    return [json.loads(line) for line in gzip.decompress(objects[key]).splitlines()]


def records_of(objects, key):
    return {record["id"]: record for record in lines_of(objects, key)[1:]} if key else {}


def reservations_of(objects, key):
    return {each["id"]: each for each in lines_of(objects, key)[0]["reservations"]} if key else {}


def _with_overflow(head, objects):
    if not head["overflow"]:
        return head
    first, *lines = lines_of(objects, head["overflow"])
    return first | {f"{key}s": [each[key] for each in lines if key in each] for key in ("incident", "alert")}


def name_of(event):
    return event["type"].removeprefix("gpufleet.")


def is_alert(event):
    """Resolutions count too."""
    return name_of(event) in (*RESOLUTIONS, *RESOLUTIONS.values())


def is_reservation_event(event):
    return name_of(event).startswith("reservation.")


def is_record_event(event):
    return name_of(event) != "sync.baseline" and not is_alert(event) and not is_reservation_event(event)


def audit(auditors, journal, interval=INTERVAL):
    """Empties the journal into each scope's auditor. `interval` is that of the syncs that filled it."""
    for auditor in auditors.values():
        auditor.begin_step()
    while journal:
        kind, entry = journal.pop(0)
        if kind == "head":
            head = json.loads(entry[0])
            auditors[head["scope"]].on_head(head, entry[1], interval)
        else:
            auditors[entry["Detail"]["source"]].on_entry(kind, entry["EventBusName"], entry["Detail"])


def apply(records, event):
    if name_of(event).endswith(".removed"):
        records.pop(event["subject"], None)
    else:
        records[event["subject"]] = event["data"]["record"] or event["data"]["reservation"]


class Auditor:
    """One scope's."""

    def __init__(self):
        self.head = {"change_set": None, "snapshot": None, "run_id": None, "time": None, "last_event": 0}
        self.events, self.records, self.deliveries = [], {}, []
        self.reservations, self.open_alerts = {}, {}
        self.incidents = {}
        """Each that has opened, as it was last committed, by id."""
        self.published = set()
        self._ids, self._delivered = set(), set()
        self._gpus, self._spans, self._last_reads = [], [], {}
        self.begin_step()

    @property
    def time(self):
        return self.head["time"] and datetime.fromisoformat(self.head["time"])

    @property
    def is_holding(self):
        return any(watch["held_since"] for watch in self.head["clusters"].values())

    @property
    def unpublished(self):
        return set(range(1, len(self.events) + 1)) - self.published

    def begin_step(self):
        self.new_events, self.old_records = [], dict(self.records)
        self._offers, self._accepted, self._published_before = {}, [], self.published

    def expect_orderly_publishing(self):
        """Of a step with one sync, which nothing kept from writing its cursor."""
        assert len(self._accepted) == len({*self._accepted} - self._published_before), "an event went twice"
        assert self.published >= {*self._accepted}, "an accepted event is still waiting"
        others = 0
        for event in self._offers.values():
            assert not is_alert(event) or others < _IN_FLIGHT, "an alert waited behind other events"
            others += not is_alert(event)

    def expect_removals_to_name(self, other):
        """A subscriber to both scopes keeps a record only if its removal says where it has gone."""
        for event in self.new_events:
            if name_of(event).endswith(".removed") and event["subject"] in other.records:
                assert event["data"]["moved_to"] == other.head["scope"], "a mirror lost what had only moved"

    def subscribers_mirror(self, objects, random):
        """What a subscriber holds who gets every delivery twice and in any order."""
        arrivals, latest, records = self.deliveries * 2, {}, {}
        random.shuffle(arrivals)
        for event in arrivals:
            if name_of(event) == "sync.baseline":
                records = records_of(objects, event["data"]["baseline"]["snapshot"].split("/", 3)[3])
            elif is_record_event(event):
                rival = latest.get(event["subject"], event)
                latest[event["subject"]] = max(event, rival, key=lambda each: each["sequence"])
        for event in latest.values():
            apply(records, event)
        return records

    def observed_gpu_hours(self, now):
        """Held GPU-hours, counting each read until the next within three intervals, else for one."""
        total = timedelta()
        latest = [(id, read, read + interval) for id, (read, interval) in self._last_reads.items()]
        for (start, gpus), (end, _) in pairwise([*self._gpus, (now, None)]):
            for id, a, b in self._spans + latest:
                total += gpus.get(id, 0) * max(timedelta(), min(end, b) - max(start, a))
        return total / timedelta(hours=1)

    def on_entry(self, kind, bus, event):
        number = int(event["sequence"])
        assert number <= len(self.events), "an uncommitted event was published"
        assert event == self.events[number - 1], "a published event is not the committed one"
        if bus == BUS and kind == "offer":
            self._offers.setdefault(number, event)
        elif bus == BUS:
            self._delivered.add(number)
            self._accepted.append(number)
            self.deliveries.append(event)

    def on_head(self, head, objects, interval):
        before, last_time, old_ids = self.head, self.time, set(self.records)
        self.head = head
        for rewind in head["clock"]["rewinds"][len(before.get("clock", head["clock"])["rewinds"]) :]:
            last_time = datetime.fromisoformat(rewind["time"])
            self._rewind(last_time)
        assert last_time is None or last_time <= self.time, "a scope's time ran backwards"
        events = []
        if head["change_set"] != before["change_set"]:
            assert head["change_set"], "a commit was overwritten"
            header, *events = lines_of(objects, head["change_set"])
            assert header["parent"] == before["change_set"], "a commit was overwritten"
            self.incidents |= {each["incident_id"]: each for each in header["incidents"]}
        for event in events:
            self._on_commit(event, objects)
        assert head["last_event"] == len(self.events), "the head miscounts its events"
        if head["snapshot"] != before["snapshot"] or events:
            assert self.records == records_of(objects, head["snapshot"]), "events and snapshot differ"
            assert self.reservations == reservations_of(objects, head["snapshot"]), "events and header differ"
            machines = [each["instance_id"] for each in self.records.values() if each.get("instance_id")]
            assert len(machines) == len({*machines}), "a machine is in two records"
        whole = _with_overflow(head, objects)
        self._expect_alerts_to_cover_incidents(whole)
        in_head = {id: each["reservation"] for id, each in whole["reservations"].items()}
        assert self.reservations == in_head, "events and the head's reservations differ"
        self.published = self._published(head, objects)
        assert self.published <= self._delivered, "the cursor passed an event that was never delivered"
        if head["run_id"] != before["run_id"]:
            self._note_reads(old_ids - set(self.records), interval)

    def _expect_alerts_to_cover_incidents(self, head):
        """A node that flaps joins an alert with no event, so only the head tells what each one covers."""
        alerts, open = head["alerts"], {id for id, each in self.incidents.items() if not each["closed_at"]}
        assert {each["alert_id"] for each in alerts} == self.open_alerts.keys(), "events and alerts differ"
        assert {each["incident"]["incident_id"] for each in head["incidents"]} == open, "an incident was lost"
        covered = {each["incident_id"] for alert in alerts for each in alert["incidents"]}
        assert open <= covered, "no open alert covers an open incident"

    def _published(self, head, objects):
        """The numbers of the events that the head says the bus has."""
        cursors = {arn.rpartition("/")[2]: cursor for arn, cursor in head["cursors"].items()}
        cursor = cursors.get(BUS) or cursors[""]  # The nameless one is for the first bus to be reached.
        numbers = set(range(1, cursor["through"] + 1))
        for key, bits in cursor["set_aside"].items():
            first = lines_of(objects, key)[0]["first_event"]
            numbers -= {first + place for place, bit in enumerate(f"{int(bits, 16):b}"[::-1]) if bit == "1"}
        return numbers

    def _on_commit(self, event, objects):
        name, data = name_of(event), event["data"]
        assert event["sequence"] == f"{len(self.events) + 1:016d}", "sequences are not consecutive"
        assert event["id"] not in self._ids, "two events have one id"
        self._ids.add(event["id"])
        if name == "sync.baseline":
            assert not any(name_of(each) == name for each in self.events), "there is a second baseline"
            # Where a scope has several listings, what one of them found makes a baseline.
            reads = [self.head["listing"], *self.head["clusters"].values()]
            was_read = any(each["read_at"] for each in reads) or self.head["reservations"]
            assert was_read and not self.head["retired"], "a baseline was invented"
            self.records = records_of(objects, self.head["snapshot"])
            self.reservations = reservations_of(objects, self.head["snapshot"])
        elif name in RESOLUTIONS:
            alert = self.open_alerts.pop(data["alert_id"], None)
            assert alert == (RESOLUTIONS[name], event["subject"]), "an alert that is not open was resolved"
        elif name in RESOLUTIONS.values():
            alert = name, event["subject"]
            repeats = (
                alert in self.open_alerts.values()
                and name != "cluster.incident"
                and ": clusters: " not in alert[1]
            )
            assert not repeats and data["alert_id"] not in self.open_alerts, "an alert was raised twice"
            self.open_alerts[data["alert_id"]] = alert
        else:
            assert self.head["baseline"], "a record event came before the baseline"
            assert bool(data["record"]) != is_reservation_event(event), "a mirror would misread an event"
            apply(self.reservations if is_reservation_event(event) else self.records, event)
        self.events.append(event)
        self.new_events.append(event)

    def _rewind(self, time):
        self._gpus = [(min(at, time), gpus) for at, gpus in self._gpus]
        self._spans = [(id, min(a, time), min(b, time)) for id, a, b in self._spans]
        self._last_reads = {id: (min(at, time), interval) for id, (at, interval) in self._last_reads.items()}

    def _note_reads(self, removed, interval):
        read = {id for id, watch in self.head["clusters"].items() if watch["read_at"] == self.head["time"]}
        for id in read | removed & self._last_reads.keys():
            last, its_interval = self._last_reads.get(id, (self.time, interval))
            shorter = min(interval, its_interval)
            self._spans.append((id, last, self.time if self.time - last <= 3 * shorter else last + shorter))
            self._last_reads[id] = self.time, interval
        gpus = {}
        for record in self.records.values():
            if record["record_type"] == "node" and record["state"] in _HELD and record["instance_id"]:
                gpus[record["cluster_id"]] = gpus.get(record["cluster_id"], 0) + record["gpu_count"]
        self._gpus.append((self.time, gpus))
