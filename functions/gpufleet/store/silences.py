"""Silences, which keep alerts from people for a time. One object holds all of a store's."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from functools import cache
from typing import Any

from gpufleet.errors import UsageError
from gpufleet.model.change_set import FORMAT, Versioned
from gpufleet.model.head import Head, OpenAlert
from gpufleet.model.kinds import RESERVATION
from gpufleet.model.names import Patterns, label_as_compared, label_in, names_of
from gpufleet.model.snapshot import Snapshot
from gpufleet.store.documents import change_document, read_document
from gpufleet.store.layout import SILENCES
from gpufleet.store.ledger import Ledger
from gpufleet.store.objects import Objects
from gpufleet.support.config_table import parse_duration
from gpufleet_schemas import Cluster, Incident, Reservation
from gpufleet_schemas.base import Model, Time

# One that has ended is not dropped at once, since the clock that says so may be wrong.
_KEPT_AFTER_ITS_END = timedelta(days=7)

_Names = Mapping[str, Sequence[str | None]]
"""One thing that an alert is about: for each filter, the names that it goes by."""


class Silence(Model):
    id: str
    reason: str
    starts_at: Time
    ends_at: Time
    filters: Mapping[str, tuple[str, ...]]
    """Any of a filter's values may match, but all of `label`'s must. A label is written `KEY=VALUE`."""

    def covers(self, thing: _Names) -> bool:
        def has(key: str, wanted: str) -> bool:
            wanted = label_as_compared(*wanted.split("=", 1)) if key == "label" else wanted
            return Patterns.typed(key, [wanted]).allow(*Patterns.of(key, filter(None, thing.get(key, ()))))

        return all(
            (all if key == "label" else any)(has(key, value) for value in values)
            for key, values in self.filters.items()
        )


class _Silences(Versioned):
    silences: tuple[Silence, ...]


def new_silence(duration: str | timedelta, reason: str, filters: Mapping[str, Any], now: datetime) -> Silence:
    try:
        length = parse_duration(duration)
    except ValueError as error:
        raise UsageError(str(error)) from None
    if length <= timedelta(0):
        raise UsageError("a silence must last for some time, such as 4h")
    if not reason.strip():
        raise UsageError("a silence needs a reason, for whoever wonders why no one was told")
    if filters.get("state"):
        raise UsageError("an alert has no state; silence its cluster, group or node instead")
    for key in (key for key, value in filters.items() if value == ""):
        raise UsageError(f"the filter {key!r} is empty; leave it out to silence everything")
    labels = [f"{key}={value}" for key, value in (filters.get("label") or {}).items()]
    given = {key: [v] if isinstance(v, str) else v for key, v in {**filters, "label": labels}.items() if v}
    return Silence(id=os.urandom(4).hex(), reason=reason, starts_at=now, ends_at=now + length, filters=given)


def silences_in_force(objects: Objects, now: datetime) -> list[Silence]:
    """The first to end comes first. A silence's start is not compared, since clocks differ."""
    return sorted((each for each in _read(objects) if now < each.ends_at), key=lambda each: each.ends_at)


def save_silence(objects: Objects, silence: Silence, now: datetime) -> None:
    """Adds it, or replaces the one with its id."""

    def with_it(found: _Silences) -> _Silences:
        kept = (s for s in found.silences if s.id != silence.id and now - s.ends_at < _KEPT_AFTER_ITS_END)
        return _Silences(format=FORMAT, silences=(*kept, silence))

    change_document(objects, SILENCES, _Silences(format=FORMAT, silences=()), with_it)


def _read(objects: Objects) -> tuple[Silence, ...]:
    return read_document(objects, SILENCES, _Silences(format=FORMAT, silences=())).silences


def silenced_in(ledger: Ledger, head: Head, silences: Sequence[Silence]) -> Callable[[OpenAlert], bool]:
    """A test of a scope's alerts. One is silenced only if everything that it is about is.

    So work on one node does not hide the loss of the rest, nor work on one cluster an unreadable region.
    """
    snapshot = cache(lambda: ledger.snapshot(head))
    where = {key: [value] for key, value in head.where._asdict().items()}

    def is_silenced(alert: OpenAlert) -> bool:
        return bool(silences) and all(
            any(silence.covers({**where, **thing}) for silence in silences)
            for thing in list(_things(alert, snapshot(), head.known_reservations.get(alert.subject))) or [{}]
        )

    return is_silenced


def _things(alert: OpenAlert, snapshot: Snapshot, reserved: Reservation | None) -> Iterator[_Names]:
    """Its nodes, else its groups and its reservation, else its clusters, else its owners."""
    ids = {alert.subject, *alert.covers}
    groups = [group for held in snapshot.values() for group in held.groups.values() if group.id in ids]
    owner = alert.owners if len(alert.owners) == 1 else ()
    if alert.incidents:
        still_open = [each for each in alert.incidents if not each.closed_at]
        yield from (_lost_node(incident, snapshot) for incident in still_open or alert.incidents)
    elif groups or reserved:
        clusters = [snapshot[group.cluster_id].cluster.record() for group in groups]
        kinds = [RESERVATION, reserved.kind] if reserved else []
        for cluster, group in zip(clusters, groups, strict=True):
            own: _Names = {"group": [group.name], "gpu_model": [group.gpu_model]}
            yield {**_cluster(cluster), **own, "kind": [cluster.kind, *kinds]}
        # Silencing the groups that use a reservation must not keep the warning from another owner.
        if reserved and not any(reserved.owner in (None, cluster.owner) for cluster in clusters):
            yield {**_cluster(reserved), "cluster": [], "kind": kinds, "gpu_model": [reserved.gpu_model]}
    elif alert.subject in snapshot:
        yield _cluster(snapshot[alert.subject].cluster.record())
    elif alert.clusters:
        known = {held.cluster.name: held.cluster for held in snapshot.values()}
        for name in alert.clusters:
            gone = {"cluster": [name, alert.subject], "owner": owner}
            yield _cluster(known[name].record()) if name in known else gone
    else:
        yield from ({"owner": [name]} for name in alert.owners)


def _cluster(cluster: Cluster | Reservation, labels: Mapping[str, str] | None = None) -> _Names:
    labels = labels or {}
    return {
        "cluster": [cluster.name, cluster.id, cluster.native_id],
        "region": [cluster.region],
        "kind": [cluster.kind],
        "owner": [cluster.owner],
        "label": [
            label_as_compared(key, label_in(labels, key) or label_in(cluster.labels, key) or "")
            for key in {*labels, *cluster.labels}
        ],
    }


def _lost_node(incident: Incident, snapshot: Snapshot) -> _Names:
    held = snapshot.get(incident.cluster_id)
    node = held.nodes[incident.node_id].record() if held and incident.node_id in held.nodes else None
    return {
        "cluster": [incident.cluster_name, incident.cluster_id],
        **(_cluster(held.cluster.record(), node.labels if node else None) if held else {}),
        "group": [incident.group],
        "owner": [incident.owner],
        "gpu_model": [incident.gpu_model],
        "node": [*names_of(incident), *(names_of(node) if node else ())],
    }
