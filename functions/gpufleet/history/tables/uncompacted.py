"""What the tables lack: the change sets after those that are compacted, and what the heads say now.

Rows go to JSON Lines files, one for each table, so that memory does not grow with their number.
"""

import threading
from collections.abc import Iterable, Iterator, Sequence
from datetime import date, datetime, timedelta
from pathlib import Path
from statistics import median_low
from typing import Any

from pydantic_core import from_json, to_json

from gpufleet.errors import DamageError
from gpufleet.history.tables import (
    ALERTS,
    BASELINES,
    EVENTS,
    GAPS,
    HISTORY_OF,
    INCIDENTS,
    LOST_MACHINE,
    RESERVATION_HISTORY,
    SCOPES,
)
from gpufleet.history.tables.manifest import Manifest
from gpufleet.model.change_set import ChangeSet, ChangeSetHeader
from gpufleet.model.clock import no_later_than
from gpufleet.model.head import Head
from gpufleet.store.chain import ChainReader
from gpufleet.store.damage import Damage
from gpufleet.store.formats import refusing_corruption
from gpufleet.store.layout import sequence_of
from gpufleet.store.ledger import Ledger
from gpufleet_schemas import Incident
from gpufleet_schemas.events import RECORD_EVENTS, RESERVATION_EVENTS, RESOLUTIONS, TYPE_PREFIX

COMPACTED_THROUGH = "compacted_through"
STALE = "stale"
_PARALLEL_SCOPES = 4
_CLOCKS_DIFFER_BY = timedelta(minutes=15)

_FiledRows = Iterator[tuple[str, dict[str, Any]]]
"""Each row with the name of its file."""
_Machines = dict[str, dict[str, Any]]
"""By node id: what its incident keeps of it."""


def horizon_of(heads: Sequence[Head], now: datetime) -> datetime:
    """Where history ends: now, unless most scopes prove this clock slow. One that is far ahead has no say."""
    trusted = [head.trusted_time for head in heads if head.trusted_time]
    now = max(now, median_low(trusted or [now]))
    return max([now, *(head.time for head in heads if head.time and head.time - now <= _CLOCKS_DIFFER_BY)])


class Uncompacted:
    def __init__(
        self,
        ledger: Ledger,
        manifest: Manifest,
        heads: Sequence[Head],
        folder: Path,
        horizon: datetime,
        damage: Damage,
        through: datetime | None = None,
    ) -> None:
        """`through` leaves later change sets for another time. Nothing of a damaged scope is taken in."""
        self.horizon, self.is_whole, self.damaged = horizon, through is None, damage.found
        self._ledger, self._folder, self._through = ledger, folder, through or horizon
        self._lock = threading.Lock()
        for scope in manifest.compacted_through.keys() - {head.scope for head in heads}:
            damage.found.setdefault(scope, str(DamageError(f"the tables hold {scope}, but it has no head")))
        while True:
            self.compacted_through = dict(manifest.compacted_through)
            """The key of each scope's last change set once this is merged."""
            self.kept_from = manifest.kept_from
            self.first_days: dict[str, date] = {}
            """For each table that has new rows, the day of the earliest."""
            heads = [head for head in heads if head.scope not in damage.found]
            if len(damage.each(self._read_scope, heads, _PARALLEL_SCOPES)) == len(heads):
                break
            for file in folder.glob("*.jsonl"):  # They hold a part of the damaged scope's rows.
                file.unlink()
        self._write(
            (COMPACTED_THROUGH, {"scope": s, "change_set": sequence_of(key)})
            for s, key in manifest.compacted_through.items()
        )
        if self.is_whole:
            self._write(row for head in heads for row in _head_rows(head, horizon))

    def file(self, name: str) -> Path:
        """It exists only if it has rows."""
        return self._folder / f"{name}.jsonl"

    def _read_scope(self, head: Head) -> None:
        chain = ChainReader(self._ledger, head)
        machines: _Machines = {}
        compacted = self.compacted_through.get(head.scope) or self._start_at_boundary(chain, machines)
        newest, reached = None, None
        after = sequence_of(compacted)
        walk = chain.newest_first(after=after) if self.is_whole else chain.through(self._through, after=after)
        for change_set in walk:
            header = change_set.header
            if header.time > self._through:
                self._write(_gaps_open_at(self.horizon, header))
                continue
            newest, reached = newest or change_set.key, header.parent
            found: _Machines = {}
            if header.baseline:
                self._write(self._baseline_rows(head, header, header.time, found), header.time)
            with refusing_corruption(self._ledger.objects.address(change_set.key)):
                self._write(_change_rows(head, change_set, found or machines), header.time)
        if (newest and reached != compacted) or (
            head.chain.sequence <= sequence_of(compacted) and head.chain.change_set != compacted
        ):
            raise DamageError(f"the tables hold another history of {head.scope} than its head does")
        if latest := newest or compacted:
            self.compacted_through[head.scope] = latest

    def _start_at_boundary(self, chain: ChainReader, machines: _Machines) -> str | None:
        """The snapshot at the retention boundary, if there is one, stands in for the baseline."""
        boundary = chain.retention_boundary()[0]
        if boundary is None:
            return None
        header = chain.change_set(boundary.change_set).header
        self._write(self._baseline_rows(chain.head, header, boundary.since, machines), boundary.since)
        # Only the head may be left to tell of an incident that has been open all along.
        lasting = (each.incident for each in chain.head.health.incidents)
        self._write(
            _incident_row(chain.head, header, each, machines.get(each.node_id, {}))
            for each in lasting
            if each.opened_at < boundary.since
        )
        with self._lock:
            self.kept_from = max(self.kept_from or date.min, boundary.since.date())
        return boundary.change_set

    def _baseline_rows(
        self, head: Head, header: ChangeSetHeader, time: datetime, machines: _Machines
    ) -> _FiledRows:
        """It notes in `machines` the nodes that are not ready, since no event tells of them."""
        if header.snapshot is None:
            return
        first, lines = self._ledger.snapshot_lines(header.snapshot)
        version = {"scope": header.scope, "change_set": header.sequence, "changed_at": time}
        yield BASELINES.name, head.where._asdict() | version | {"known_from": time}
        for reservation in first.reservations:
            yield RESERVATION_HISTORY.name, dict(reservation) | version | {"event": "sync.baseline"}
        for record in map(from_json, lines):
            yield HISTORY_OF[record["record_type"]].name, record | version | {"event": "sync.baseline"}
            if record["record_type"] == "cluster":
                names = {"cluster_id": record["id"], "cluster_name": record.get("name"), "known_from": time}
                yield BASELINES.name, record | version | names
            elif record["record_type"] == "node" and record["state"] != "ready":
                machines[record["id"]] = _lost_machine(record, {})

    def _write(self, rows: Iterable[tuple[str, dict[str, Any]]], time: datetime | None = None) -> None:
        lines: dict[str, list[bytes]] = {}
        for name, row in rows:
            lines.setdefault(name, []).append(to_json(row) + b"\n")
        with self._lock:
            for name, batch in lines.items():
                with self.file(name).open("ab") as file:
                    file.writelines(batch)
                if time:
                    self.first_days[name] = min(self.first_days.get(name, date.max), time.date())


def _change_rows(head: Head, change_set: ChangeSet, machines: _Machines) -> _FiledRows:
    header = change_set.header
    origin = {"scope": header.scope, "change_set": header.sequence}
    told: dict[str | None, dict[str, Any]] = {}
    added = set()
    for event in map(from_json, change_set.events):
        data, name = event.pop("data"), event["type"].removeprefix(TYPE_PREFIX)
        event["time"] = header.time  # Its own is not corrected by a rewind.
        yield EVENTS.name, event | data | origin | {"name": name, "record": None, "incidents": None}
        if name in RESOLUTIONS:
            alert = {"name": name, "subject": event["subject"], "raised_at": header.time}
            yield ALERTS.name, {key: data.get(key) for key in ALERTS.columns} | origin | alert
        elif name in RESOLUTIONS.values():
            yield ALERTS.name, origin | {"alert_id": data["alert_id"], "resolved_at": header.time}
        elif name in RESERVATION_EVENTS:
            version = {"event": name, "changed_at": header.time}
            yield RESERVATION_HISTORY.name, data["reservation"] | origin | version
        elif name in RECORD_EVENTS:
            record = data["record"]
            told[record["id"]] = data
            if name == "cluster.added":
                added.add(record["id"])
            version = {"event": name, "changed_at": header.time}
            yield HISTORY_OF[record["record_type"]].name, record | origin | version
    for gap in header.gaps:
        yield GAPS.name, origin | {"cluster_id": gap.cluster_id, "started_at": gap.start, "ended_at": gap.end}
        if gap.never_read:
            names = {"cluster_id": gap.cluster_id, "cluster_name": gap.never_read}
            times = {"listed_from": gap.start, "listed_until": gap.end}
            yield BASELINES.name, head.where._asdict() | origin | names | times
    for id in header.handed_on:
        yield BASELINES.name, origin | {"cluster_id": id, "known_from": header.time, "handed_on": True}
    starts = {gap.cluster_id: gap.start for gap in header.gaps}
    for id in added if None in starts else added & starts.keys():
        times = {"listed_from": starts.get(id, header.time), "known_from": header.time}
        cluster = told[id]["record"]
        yield BASELINES.name, cluster | origin | {"cluster_id": id, "cluster_name": cluster["name"]} | times
    for incident in header.incidents:
        data = told.get(incident.node_id)
        lost = _lost_machine(data["record"], data["changes"]) if data else machines.get(incident.node_id, {})
        yield _incident_row(head, header, incident, lost)


def _incident_row(
    head: Head, header: ChangeSetHeader, incident: Incident, lost: dict[str, Any]
) -> tuple[str, dict[str, Any]]:
    successors = list({incident.replacement_node_id} - {incident.node_id, None})
    own = {"scope": header.scope, "change_set": header.sequence, "successor_ids": successors}
    return INCIDENTS.name, head.where._asdict() | lost | incident.model_dump() | own


def _gaps_open_at(horizon: datetime, later: ChangeSetHeader) -> _FiledRows:
    """A gap is recorded when it ends, which for a slow clock or a leap is beyond the horizon."""
    for gap in later.gaps:
        if gap.start < horizon:
            yield GAPS.name, {"scope": later.scope, "cluster_id": gap.cluster_id, "started_at": gap.start}


def _lost_machine(record: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """What an incident lacks, from the event that opens it. That may already show the successor."""
    labels = dict(record.get("labels", {}))
    if "instance_id" in changes:
        labels |= {
            k.removeprefix("labels."): c["before"] for k, c in changes.items() if k.startswith("labels.")
        }
    return {
        **{key: changes.get(key, {}).get("before", record.get(key)) for key in LOST_MACHINE},
        "region": record.get("region"),
        "state": record["state"],
        "labels": {key: value for key, value in labels.items() if value is not None},
    }


def _head_rows(head: Head, horizon: datetime) -> _FiledRows:
    scope = {"scope": head.scope}
    times = {"synced_at": head.time, "complete_at": head.reads.complete_at}
    state = no_later_than(horizon, times) | {"retired": head.retired}
    error = "; ".join(head.reads.errors) or None
    yield SCOPES.name, scope | head.where._asdict() | state | {"error": error, "as_of": horizon}
    # The event that raised an alert may be older than retention keeps.
    for alert in (each for each in head.health.alerts if each.raised_at <= horizon):
        known = {key: value for key, value in vars(alert).items() if key in ALERTS.columns and value}
        yield ALERTS.name, scope | head.where._asdict() | known
    lasting = (id for id, each in head.known_reservations.items() if each.state != "ended")
    reserved = [(id, status) for id in lasting if (status := head.status_of(id))]
    for cluster_id, status in (
        [] if head.is_over else [(None, head.reads.listing), *head.reads.clusters.items(), *reserved]
    ):
        # Until the next read comes, the last is sure to hold for only one interval.
        if (
            status.read_at
            and (start := status.read_at + timedelta(seconds=status.interval_seconds)) < horizon
        ):
            yield GAPS.name, scope | {"cluster_id": cluster_id, "started_at": start}
        if not status.read_at and (cluster_id or not head.chain.baseline or head.reads.failed_listings):
            names = {
                "cluster_id": cluster_id,
                "cluster_name": status.name,
                "listed_from": status.failing_since,
            }
            yield BASELINES.name, scope | head.where._asdict() | names
        if cluster_id and head.is_stale(horizon, cluster_id):
            yield STALE, scope | {"cluster_id": cluster_id}
