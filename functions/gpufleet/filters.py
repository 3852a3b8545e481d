"""The filters that every command and the Python API share, and what they mean for records and events."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict, get_args

from gpufleet.clouds import cloud_names
from gpufleet.errors import UsageError
from gpufleet.model.kinds import RESERVATION
from gpufleet.model.names import Patterns, label_in, names_of
from gpufleet.model.scope import Scope
from gpufleet.model.snapshot import PackedCluster, Snapshot
from gpufleet.support.values import did_you_mean
from gpufleet_schemas import Cluster, EventData, Group, Node, Reservation
from gpufleet_schemas.records import ClusterState, NodeState, ReservationState

Choice = str | Sequence[str] | None

RECORD_STATES = get_args(NodeState) + get_args(ClusterState)
RESERVATION_STATES = get_args(ReservationState)


class FilterArguments(TypedDict, total=False):
    """Each takes one value or glob, or several of which any may match. All the labels must."""

    cloud: Choice
    account: Choice
    region: Choice
    kind: Choice
    cluster: Choice
    group: Choice
    node: Choice
    state: Choice
    gpu_model: Choice
    owner: Choice
    label: Mapping[str, str] | None


def choices(choice: Choice) -> list[str]:
    return [choice] if isinstance(choice, str) else list(choice or ())


def _among(what: str, choice: Choice, known: Iterable[str]) -> Patterns:
    """A mistyped value would match nothing, which reads as good news."""
    values, names = Patterns.of(what, choices(choice)), set(known)
    for value in values:
        if not Patterns([value]).allow(*names):
            raise UsageError(f"unknown {what} {value!r}; {did_you_mean(value, names)}")
    return Patterns(filter(values.allow, names) if values else ())


@dataclass(frozen=True)
class Filter:
    clouds: Patterns
    accounts: Patterns
    regions: Patterns
    kinds: Patterns
    clusters: Patterns
    groups: Patterns
    nodes: Patterns
    states: Patterns
    gpu_models: Patterns
    owners: Patterns
    labels: Mapping[str, Patterns]

    @classmethod
    def of(cls, arguments: FilterArguments, states: Iterable[str] = RECORD_STATES) -> "Filter":
        for name in arguments.keys() - FilterArguments.__annotations__:
            raise UsageError(
                f"unknown filter {name!r}; {did_you_mean(name, FilterArguments.__annotations__)}"
            )
        given: dict[str, Any] = dict(arguments)

        def patterns(name: str) -> Patterns:
            return Patterns.typed(name, choices(given.get(name)))

        return cls(
            clouds=_among("cloud", arguments.get("cloud"), cloud_names()),
            accounts=patterns("account"),
            regions=patterns("region"),
            kinds=patterns("kind"),
            clusters=patterns("cluster"),
            groups=patterns("group"),
            nodes=patterns("node"),
            states=_among("state", arguments.get("state"), states),
            gpu_models=patterns("gpu_model"),
            owners=patterns("owner"),
            labels={key: Patterns([value.strip()]) for key, value in (arguments.get("label") or {}).items()},
        )

    @property
    def is_empty(self) -> bool:
        return not any(vars(self).values())

    @property
    def looks_at_members(self) -> bool:
        return bool(self.groups or self.gpu_models or self.nodes)

    @property
    def looks_at_clusters(self) -> bool:
        """Whether an event can be judged only beside its cluster's record."""
        return bool(self.clusters or self.kinds or self.labels)

    @property
    def looks_at_users(self) -> bool:
        """Whether a reservation can be judged only beside the nodes that use it."""
        return bool(self.clusters or self.groups or self.nodes)

    def allows_cloud(self, cloud: str) -> bool:
        return self.clouds.allow(cloud)

    def allows_scope(self, scope: Scope) -> bool:
        """A scope that spans its cloud's regions may hold any of them."""
        return (
            self.clouds.allow(scope.cloud)
            and self.accounts.allow(scope.account)
            and (scope.region is None or self.regions.allow(scope.region.lower()))
        )

    def allows_cluster(self, cluster: Cluster) -> bool:
        """By the filters that hold alike for a cluster and for all that is in it."""
        return (
            self.allows_scope(Scope(cluster.cloud, cluster.account, cluster.region or ""))
            and self.kinds.allow(cluster.kind)
            and self.clusters.allow(cluster.name, cluster.id, cluster.native_id)
        )

    def allows(
        self, record: Cluster | Group | Node, cluster: Cluster, members: Sequence[Group | Node] = ()
    ) -> bool:
        """A record inherits its cluster's labels, and has the groups, models and nodes of its `members`."""
        parts = members if isinstance(record, Cluster) else [record]
        nodes = (each for each in (record, *members) if isinstance(each, Node))
        owner = (record if isinstance(record, Node) else cluster).owner
        return (
            self.allows_cluster(cluster)
            and self.states.allow(record.state)
            and self.owners.allow(owner and owner.strip())
            and self.groups.allow(*(part.group if isinstance(part, Node) else part.name for part in parts))
            and self.gpu_models.allow(*(part.gpu_model.lower() for part in parts if part.gpu_model))
            and (not self.nodes or self.nodes.allow(*(name for node in nodes for name in names_of(node))))
            and self._allows_labels(record, cluster)
        )

    def narrow(self, packed: PackedCluster) -> PackedCluster | None:
        """A cluster with only the nodes wanted and their groups, or None if nothing of it is."""
        if self.is_empty:
            return packed
        if not self.allows_cluster(cluster := packed.cluster.record()):
            return None
        if not (self.looks_at_members or self.states or self.owners or self.labels):
            return packed
        nodes = {id: node for id, node in packed.nodes.items() if self.allows(node.record(), cluster)}
        used = {node.group for node in nodes.values()}
        groups = {
            name: group
            for name, group in packed.groups.items()
            if name in used or self.allows(group.record(), cluster)
        }
        return (
            PackedCluster(packed.cluster, groups, nodes) if groups or self.allows(cluster, cluster) else None
        )

    def allows_reservation(self, reservation: Reservation, snapshot: Snapshot) -> bool:
        """It has the clusters, groups and nodes that use it. All else is its own."""
        users = (
            (held.cluster.record(), node)
            for held in snapshot.values()
            for node in held.nodes.values()
            if node.reservation_id == reservation.id and self.groups.allow(node.group)
        )
        return (
            self.allows_scope(Scope(reservation.cloud, reservation.account, reservation.region or ""))
            and self.kinds.allow(reservation.kind, RESERVATION)
            and self.states.allow(reservation.state)
            and self.owners.allow(reservation.owner and reservation.owner.strip())
            and self.gpu_models.allow(reservation.gpu_model and reservation.gpu_model.lower())
            and self._allows_labels(None, reservation)
            and (
                not self.looks_at_users
                or any(
                    self.clusters.allow(cluster.name, cluster.id, cluster.native_id)
                    and self.nodes.allow(*names_of(node.record()))
                    for cluster, node in users
                )
            )
        )

    def allows_event(
        self, data: EventData, clusters: Mapping[str, Cluster], node_names: Mapping[str, str | None]
    ) -> bool:
        """`clusters` are its scope's at the time. An incident's node is named in `node_names`. Both by id."""
        record, reserved = data.record, [data.reservation] if data.reservation else []
        if data.cluster_id:
            concerned = [clusters[data.cluster_id]] if data.cluster_id in clusters else []
        else:
            concerned = [each for each in clusters.values() if each.name in data.clusters]
        holders: list[Cluster | Reservation] = [*concerned, *reserved]
        models = (data.gpu_model, *(each.gpu_model for each in data.incidents))
        ids = (id for each in concerned for id in (each.id, each.native_id))
        return (
            self.allows_scope(Scope(data.cloud, data.account, data.region))
            and self.kinds.allow(*(each.kind for each in holders), *[RESERVATION] * len(reserved))
            and self.clusters.allow(*data.clusters, data.cluster_id, *ids)
            and self.states.allow(record.state if record else None, *(each.state for each in reserved))
            and self.owners.allow(*map(str.strip, data.owners))
            and self.groups.allow(data.group, *(each.group for each in data.incidents))
            and self.gpu_models.allow(*(model.lower() for model in models if model))
            and (not self.nodes or self.nodes.allow(*_nodes_in(data, node_names)))
            and (not self.labels or any(self._allows_labels(record, each) for each in holders))
        )

    def _allows_labels(self, record: Cluster | Group | Node | None, holder: Cluster | Reservation) -> bool:
        own = record.labels if isinstance(record, Node) else {}
        for key, wanted in self.labels.items():
            value = label_in(own, key)
            if not wanted.allow(label_in(holder.labels, key) if value is None else value):
                return False
        return True


def _nodes_in(data: EventData, node_names: Mapping[str, str | None]) -> list[str]:
    """The names of every node that an event tells of."""
    names = names_of(data.record) if isinstance(data.record, Node) else []
    others = [data.replaces.id, data.replaces.instance_id] if data.replaces else []
    for incident in data.incidents:
        names += names_of(incident)
        others.append(node_names.get(incident.node_id))
    return names + [name.lower() for name in others if name]
