"""The filters that listings share."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict, get_args

from gpufleet.clouds import cloud_names
from gpufleet.delivery.filter import EventFilter
from gpufleet.errors import UsageError
from gpufleet.model.snapshot import PackedCluster
from gpufleet.support.values import did_you_mean
from gpufleet_schemas import Cluster, Group, Node
from gpufleet_schemas.records import ClusterState, NodeState

Choice = str | Sequence[str] | None


class FilterArguments(TypedDict, total=False):
    """Each takes one value or several, of which any may match. All the labels must."""

    cloud: Choice
    cluster: Choice
    group: Choice
    state: Choice
    gpu_model: Choice
    owner: Choice
    label: Mapping[str, str] | None


def choices(choice: Choice) -> frozenset[str]:
    return frozenset([choice] if isinstance(choice, str) else choice or ())


def known_choices(what: str, choice: Choice, known: Iterable[str]) -> frozenset[str]:
    """A mistyped value would match nothing, which reads as good news."""
    values, names = frozenset(value.lower() for value in choices(choice)), set(known)
    for value in values - names:
        raise UsageError(f"unknown {what} {value!r}; {did_you_mean(value, names)}")
    return values


@dataclass(frozen=True)
class Filter:
    clouds: frozenset[str]
    clusters: frozenset[str]
    groups: frozenset[str]
    states: frozenset[str]
    gpu_models: frozenset[str]
    owners: frozenset[str]
    labels: Mapping[str, str]

    @classmethod
    def of(cls, arguments: FilterArguments) -> "Filter":
        for name in arguments.keys() - FilterArguments.__annotations__:
            raise UsageError(
                f"unknown filter {name!r}; {did_you_mean(name, FilterArguments.__annotations__)}"
            )
        return cls(
            known_choices("cloud", arguments.get("cloud"), cloud_names()),
            choices(arguments.get("cluster")),
            choices(arguments.get("group")),
            known_choices("state", arguments.get("state"), get_args(NodeState) + get_args(ClusterState)),
            frozenset(model.lower() for model in choices(arguments.get("gpu_model"))),
            choices(arguments.get("owner")),
            arguments.get("label") or {},
        )

    @property
    def looks_at_members(self) -> bool:
        return bool(self.groups or self.gpu_models)

    def allows_cloud(self, cloud: str) -> bool:
        return _allows(self.clouds, cloud)

    def allows_cluster(self, cluster: Cluster) -> bool:
        return self.allows_cloud(cluster.cloud) and _allows(
            self.clusters, cluster.name, cluster.id, cluster.native_id
        )

    def allows(
        self, record: Cluster | Group | Node, cluster: Cluster, members: Sequence[Group | Node] = ()
    ) -> bool:
        """A record inherits its cluster's labels, and a cluster has its `members`' groups and GPU models."""
        parts = members if isinstance(record, Cluster) else [record]
        labelled = record if isinstance(record, Node) else cluster
        return (
            self.allows_cluster(cluster)
            and _allows(self.states, record.state)
            and _allows(self.owners, labelled.owner)
            and _allows(self.groups, *(part.group if isinstance(part, Node) else part.name for part in parts))
            and _allows(self.gpu_models, *((part.gpu_model or "").lower() for part in parts))
            and all(
                labelled.labels.get(key, cluster.labels.get(key)) == value
                for key, value in self.labels.items()
            )
        )

    def narrow(self, packed: PackedCluster) -> PackedCluster | None:
        """A cluster with only the nodes wanted and their groups, or None if nothing of it is."""
        if not (self.clusters or self.looks_at_members or self.states or self.owners or self.labels):
            return packed
        cluster = packed.cluster.record()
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

    def for_events(self) -> EventFilter:
        # The values are already checked, and a subscription's stricter rules do not apply to them.
        keys: dict[str, Any] = {key: tuple(values) for key, values in vars(self).items()}
        keys["labels"] = tuple(self.labels.items())
        return EventFilter.model_construct(**keys)


def _allows(wanted: frozenset[str], *values: str | None) -> bool:
    return not wanted or not wanted.isdisjoint(values)
