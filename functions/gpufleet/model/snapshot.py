"""A scope's records at one commit.

Records stay as their JSON lines beside the few fields that the core sorts them by. Equal lines are equal
records, so a sync builds full models only for the few that differ.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import cache
from types import MappingProxyType
from typing import Generic, NamedTuple, TypeVar, cast

from pydantic import TypeAdapter

from gpufleet.model.change_set import Versioned
from gpufleet.model.kinds import MACHINE_KINDS
from gpufleet.model.reservations import Reservations
from gpufleet_schemas import Cluster, Group, Node, Reservation
from gpufleet_schemas.base import Time

R = TypeVar("R", bound=Cluster | Group | Node, covariant=True)
M = TypeVar("M", bound=Cluster | Group | Node)

ENDS_EARLY_BY = timedelta(hours=1)
"""Providers start to take nodes back up to this long before their capacity ends."""

_MODELS: dict[str, type[Cluster | Group | Node]] = {"cluster": Cluster, "group": Group, "node": Node}


class SnapshotHeader(Versioned):
    scope: str
    sequence: int
    time: Time
    last_event: int
    """Record events with a higher sequence apply on top of this snapshot."""
    records: int
    reservations: tuple[Reservation, ...] = ()


@dataclass(frozen=True, slots=True, eq=False)
class Packed(Generic[R]):
    """A record as its JSON line, with a copy of the few fields that the core looks at."""

    record_type: str
    id: str
    name: str | None = None
    cluster_id: str = ""
    group: str = ""
    state: str | None = None
    instance_id: str | None = None
    alias_id: str | None = None
    owner: str | None = None
    gpu_model: str | None = None
    gpu_count: int | float | None = None
    desired_nodes: int | None = None
    dynamic: bool = False
    purchase_option: str | None = None
    reservation_id: str | None = None
    kind: str | None = None
    native_state: str | None = None
    capacity_ends_at: Time | None = None
    maintenance_at: Time | None = None
    pending: tuple[str, ...] = ()
    line: bytes = b""

    @property
    def is_steady(self) -> bool:
        """False for a node, or a group of them, that its cloud or an autoscaler may take away at any time."""
        return not self.dynamic and self.purchase_option not in ("spot", "flex_start")

    def record(self) -> R:
        return cast(R, _MODELS[self.record_type].model_validate_json(self.line))


@cache
def _parser() -> TypeAdapter[Packed[Cluster | Group | Node]]:
    return TypeAdapter(Packed)


def parse_line(line: bytes) -> Packed[Cluster | Group | Node]:
    record = _parser().validate_json(line)
    object.__setattr__(record, "line", line)  # This finishes building it, without the cost of a copy.
    return record


def packed(record: M) -> Packed[M]:
    return cast(Packed[M], parse_line(record.__pydantic_serializer__.to_json(record)))


@dataclass(frozen=True)
class PackedCluster:
    cluster: Packed[Cluster]
    groups: Mapping[str, Packed[Group]] = field(default_factory=dict)
    """By name."""
    nodes: Mapping[str, Packed[Node]] = field(default_factory=dict)
    """By id."""

    def is_ending(self, group: str, time: datetime) -> bool:
        """Whether the group is gone or being deleted, or its capacity has ended."""
        record = self.groups.get(group)
        if record is None or "terminating" in (self.cluster.state, record.state):
            return True
        return record.capacity_ends_at is not None and record.capacity_ends_at <= time

    def ends_with(self, group: Packed[Group], reservation: Reservation) -> bool:
        """Whether their ends are one. A group whose nodes name no reservation is matched by its type."""
        theirs, ours = group.capacity_ends_at, reservation.ends_at
        if not (theirs and ours and abs(theirs - ours) <= ENDS_EARLY_BY):
            return False
        used = {node.reservation_id for node in self.nodes.values() if node.group == group.name} - {None}
        return reservation.id in used if used else group.record().machine_type == reservation.machine_type

    def wanted(self, group: str, time: datetime) -> int | None:
        """Its desired size, but 0 while its cluster is first being created, and once it is ending."""
        if self.is_ending(group, time):
            return 0
        desired = self.groups[group].desired_nodes
        return 0 if desired and self.cluster.state == "provisioning" else desired

    def is_routine(self, group: str) -> bool:
        """Whether the group's machines come and go at the will of an autoscaler or the spot market."""
        record = self.groups.get(group)
        if self.cluster.kind in MACHINE_KINDS:
            return not (record and record.is_steady)
        return record is not None and record.dynamic

    def __iter__(self) -> Iterator[Packed[Cluster | Group | Node]]:
        yield self.cluster
        yield from (self.groups[name] for name in sorted(self.groups))
        yield from (self.nodes[id] for id in sorted(self.nodes))


Snapshot = Mapping[str, PackedCluster]
"""By cluster id."""


class Contents(NamedTuple):
    """All that a scope held at one commit."""

    snapshot: Snapshot = MappingProxyType({})
    reservations: Reservations = MappingProxyType({})


def nodes_by_id(snapshot: Snapshot) -> dict[str, Packed[Node]]:
    return {id: node for held in snapshot.values() for id, node in held.nodes.items()}


def groups_by_id(snapshot: Snapshot) -> dict[str, Packed[Group]]:
    return {group.id: group for held in snapshot.values() for group in held.groups.values()}


def with_nodes(snapshot: Snapshot, nodes: Iterable[Packed[Node]]) -> Snapshot:
    """A copy with these nodes put in their clusters."""
    by_cluster: dict[str, dict[str, Packed[Node]]] = defaultdict(dict)
    for node in nodes:
        by_cluster[node.cluster_id][node.id] = node
    changed = {
        id: replace(snapshot[id], nodes={**snapshot[id].nodes, **new}) for id, new in by_cluster.items()
    }
    return {**snapshot, **changed}


def without_nodes(snapshot: Snapshot, ids: Collection[str]) -> Snapshot:
    """A copy without these nodes, and without the groups that had no others."""

    def rest_of(held: PackedCluster) -> PackedCluster:
        nodes = {id: node for id, node in held.nodes.items() if id not in ids}
        emptied = {node.group for node in held.nodes.values()} - {node.group for node in nodes.values()}
        return PackedCluster(held.cluster, {n: g for n, g in held.groups.items() if n not in emptied}, nodes)

    return {id: rest_of(held) for id, held in snapshot.items()} if ids else snapshot


def to_lines(snapshot: Snapshot) -> list[bytes]:
    return [record.line for id in sorted(snapshot) for record in snapshot[id]]


def from_lines(lines: Iterable[bytes]) -> Snapshot:
    """Raises `KeyError` unless each cluster comes before its groups and nodes."""
    clusters: dict[str, Packed[Cluster]] = {}
    groups: dict[str, dict[str, Packed[Group]]] = {}
    nodes: dict[str, dict[str, Packed[Node]]] = {}
    for record in map(parse_line, lines):
        if record.record_type == "node":
            nodes[record.cluster_id][record.id] = cast(Packed[Node], record)
        elif record.record_type == "group":
            groups[record.cluster_id][record.name or ""] = cast(Packed[Group], record)
        else:
            clusters[record.id], groups[record.id], nodes[record.id] = cast(Packed[Cluster], record), {}, {}
    return {id: PackedCluster(cluster, groups[id], nodes[id]) for id, cluster in clusters.items()}
