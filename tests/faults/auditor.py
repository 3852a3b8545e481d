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
}
_HELD = ("ready", "maintenance", "failed", "provisioning")


def lines_of(objects, key):
    assert key in objects, f"a committed object is missing: {key}"
    return [json.loads(line) for line in gzip.decompress(objects[key]).splitlines()]


def records_of(objects, key):
    return {record["id"]: record for record in lines_of(objects, key)[1:]} if key else {}


def name_of(event):
    return event["type"].removeprefix("gpufleet.")


def is_record_event(event):
    name = name_of(event)
    return name != "sync.baseline" and name not in RESOLUTIONS and name not in RESOLUTIONS.values()


def apply(records, event):
    if name_of(event).endswith(".removed"):
        records.pop(event["subject"], None)
    else:
        records[event["subject"]] = event["data"]["record"]


class Auditor:
    def __init__(self):
        self.head = {"change_set": None, "snapshot": None, "run_id": None, "time": None, "last_event": 0}
        self.events, self.records, self.deliveries = [], {}, []
        self.open_alerts, self.held_since = {}, {}
        self.published = set()
        self._ids, self._delivered = set(), set()
        self._gpus, self._reads = [], {}

    @property
    def time(self):
        return self.head["time"] and datetime.fromisoformat(self.head["time"])

    def audit(self, journal):
        """Empties the journal, and returns the events that it committed."""
        known = len(self.events)
        while journal:
            kind, entry = journal.pop(0)
            if kind == "head":
                self._on_head(json.loads(entry[0]), entry[1])
            else:
                self._on_delivery(entry["Detail"])
        return self.events[known:]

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
        for cluster_id, reads in self._reads.items():
            spans = [(a, b if b - a <= 3 * INTERVAL else a + INTERVAL) for a, b in pairwise(reads)]
            spans.append((reads[-1], reads[-1] + INTERVAL))
            for (start, gpus), (end, _) in pairwise([*self._gpus, (now, None)]):
                overlaps = (max(timedelta(), min(end, b) - max(start, a)) for a, b in spans)
                total += gpus.get(cluster_id, 0) * sum(overlaps, timedelta())
        return total / timedelta(hours=1)

    def _on_delivery(self, event):
        number = int(event["sequence"])
        assert number <= len(self.events), "an uncommitted event was published"
        assert event == self.events[number - 1], "a published event is not the committed one"
        self._delivered.add(number)
        self.deliveries.append(event)

    def _on_head(self, head, objects):
        before, last_time, old_ids = self.head, self.time, set(self.records)
        self.head = head
        was_rewound = head["clock"]["rewinds"] != before.get("clock", head["clock"])["rewinds"]
        assert last_time is None or last_time <= self.time or was_rewound, "a scope's time ran backwards"
        events = []
        if head["change_set"] != before["change_set"]:
            assert head["change_set"], "a commit was overwritten"
            header, *events = lines_of(objects, head["change_set"])
            assert header["parent"] == before["change_set"], "a commit was overwritten"
        for event in events:
            self._on_commit(event, objects)
        assert head["last_event"] == len(self.events), "the head miscounts its events"
        if head["snapshot"] != before["snapshot"] or events:
            assert self.records == records_of(objects, head["snapshot"]), "events and snapshot differ"
        self.published = self._published(head, objects)
        assert self.published <= self._delivered, "the cursor passed an event that was never delivered"
        if head["run_id"] != before["run_id"]:
            self._note_reads(old_ids - set(self.records))

    def _published(self, head, objects):
        """The numbers of the events that the head says the bus has."""
        [cursor] = head["cursors"].values()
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
            self.records = records_of(objects, self.head["snapshot"])
        elif name in RESOLUTIONS:
            alert = self.open_alerts.pop(data["alert_id"], None)
            assert alert == (RESOLUTIONS[name], event["subject"]), "an alert that is not open was resolved"
        elif name in RESOLUTIONS.values():
            alert = name, event["subject"]
            repeats = alert in self.open_alerts.values() and name != "cluster.incident"
            assert not repeats and data["alert_id"] not in self.open_alerts, "an alert was raised twice"
            self.open_alerts[data["alert_id"]] = alert
        else:
            apply(self.records, event)
        self.events.append(event)

    def _note_reads(self, removed):
        watches = self.head["clusters"]
        held = (id for id, watch in watches.items() if watch["held_since"])
        self.held_since = {id: self.held_since.get(id, self.time) for id in held}
        read = {id for id, watch in watches.items() if watch["read_at"] == self.head["time"]}
        for id in read | removed & self._reads.keys():
            self._reads.setdefault(id, []).append(self.time)
        gpus = {}
        for record in self.records.values():
            if record["record_type"] == "node" and record["state"] in _HELD and record["instance_id"]:
                gpus[record["cluster_id"]] = gpus.get(record["cluster_id"], 0) + record["gpu_count"]
        self._gpus.append((self.time, gpus))
