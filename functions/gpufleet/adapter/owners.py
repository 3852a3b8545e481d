"""Gives each machine outside the managed clusters its one owner, and makes clusters and groups of them.

A cloud says who claims each machine, and what its optional calls tell of those owners. A call that fails
moves no node and changes no record, with one exception: a size that nodes may have left behind is dropped,
or a scale-down would read as their loss.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict

from gpufleet.adapter.caller import Operation
from gpufleet.adapter.catalogue import Catalogue
from gpufleet.adapter.interface import ClusterRead
from gpufleet.adapter.last_known import Known, mark_pending, shared_or_last
from gpufleet.model.kinds import DEFAULT_GROUP, MACHINE_KINDS, UNCLUSTERED
from gpufleet.model.scope import Scope
from gpufleet_schemas import Cluster, Group, Node

_ORCHESTRATORS = dict.fromkeys(("eks", "gke", "oke", "managed_kubernetes"), "kubernetes") | {
    **dict.fromkeys(("parallelcluster", "pcs", "slurm"), "slurm"),
    "ray": "ray",
}
_SHARED_FIELDS = ("machine_type", "gpu_model", "gpus_per_node", "purchase_option")


class Claim(NamedTuple):
    """An owner's claim on a machine, from a tag or a list of members."""

    kind: str
    native_id: str
    """It names the cluster in its scope, and must not depend on whether an optional call answers."""
    name: str | None = None
    """Default: `native_id`."""
    group: str = DEFAULT_GROUP
    dynamic: bool = False
    """This owner is known to add and remove machines at will."""


@dataclass(frozen=True)
class Pool:
    """What an optional call says of a group. Give only those that have accelerators, or once had."""

    claim: Claim
    group: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `Group`, such as `desired_nodes`, `state` and the `machine_type` of one that is empty."""
    cluster: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `Cluster`, such as `state`. Its `labels` join those that the nodes share."""


class Place(TypedDict):
    """The fields of a node that its owner decides."""

    cloud: str
    account: str
    region: str | None
    cluster_id: str
    cluster_name: str | None
    group: str
    dynamic: bool


class Owners:
    """Ask it for each machine's `place`, build the nodes, and then ask it for their `clusters`."""

    def __init__(
        self,
        scope: Scope,
        known: Known,
        catalogue: Catalogue,
        pools: Iterable[Pool] = (),
        unanswered: Mapping[str, Operation] | None = None,
        region: str | None = None,
    ) -> None:
        """`unanswered` has the kinds whose optional call failed. `region` is for a scope that has none."""
        self._scope, self._known, self._catalogue = scope, known, catalogue
        self._where = {"cloud": scope.cloud, "account": scope.account, "region": scope.region or region}
        self._unanswered = unanswered or {}
        self._pools = {self._key(pool.claim): pool for pool in pools}
        self._claims = {key: pool.claim for key, pool in self._pools.items()}
        self._last = {
            (held.cluster.id, name): Claim(cluster.kind, cluster.native_id, cluster.name, name, group.dynamic)
            for held in known.clusters_of(self._unanswered)
            for cluster in [held.cluster.record()]
            for name, group in held.groups.items()
        }
        """The groups that nothing vouches for in this sync."""

    def place(self, instance_id: str, machine_type: str | None, claims: Iterable[Claim]) -> Place:
        lone = Claim(UNCLUSTERED, UNCLUSTERED, group=machine_type or DEFAULT_GROUP)
        was = self._last.get(self._known.group_of(instance_id) or ("", "")) if self._last else None
        claim = min([*claims, *filter(None, [was]), lone], key=lambda each: MACHINE_KINDS.index(each.kind))
        key = self._key(claim)
        claim = self._claims.setdefault(key, self._last.get(key, claim))
        return Place(
            cloud=self._scope.cloud,
            account=self._scope.account,
            region=self._where["region"],
            cluster_id=key[0],
            cluster_name=claim.name or claim.native_id,
            group=claim.group,
            dynamic=claim.dynamic,
        )

    def clusters(self, nodes: Iterable[Node]) -> list[ClusterRead]:
        members: dict[tuple[str, str], list[Node]] = defaultdict(list)
        for node in nodes:
            members[node.cluster_id, node.group].append(node)
        claims: dict[str, list[Claim]] = defaultdict(list)
        for (id, _), claim in sorted((self._last | self._claims).items()):
            claims[id].append(claim)
        reads = (self._read(id, its, members) for id, its in claims.items())
        return [read for read in reads if read.groups]

    def _key(self, claim: Claim) -> tuple[str, str]:
        return ":".join([*filter(None, self._scope), claim.kind, claim.native_id]), claim.group

    def _read(
        self, id: str, claims: Sequence[Claim], members: Mapping[tuple[str, str], list[Node]]
    ) -> ClusterRead:
        nodes = [node for claim in claims for node in members.get((id, claim.group), ())]
        cluster = self._cluster(id, claims, nodes)
        groups = (self._group(cluster, claim, members.get((id, claim.group), [])) for claim in claims)
        nodes = [
            node
            if node.cluster_name == cluster.name
            else node.model_copy(update={"cluster_name": cluster.name})
            for node in nodes
        ]
        return ClusterRead(cluster, list(filter(None, groups)), nodes)

    def _cluster(self, id: str, claims: Sequence[Claim], nodes: Sequence[Node]) -> Cluster:
        pool = next((self._pools[key] for each in claims if (key := (id, each.group)) in self._pools), None)
        claim, last = pool.claim if pool else claims[0], self._known.cluster(id)
        failed = self._unanswered.get(claim.kind)
        if failed and last and failed.name not in last.pending:
            return last
        fields = dict(pool.cluster) if pool else {}
        labels = _shared_labels(nodes) if nodes or not last else last.labels
        cluster = Cluster.model_validate(
            {
                "id": id,
                "kind": claim.kind,
                "native_id": claim.native_id,
                "name": claim.name or claim.native_id,
            }
            | {"state": "ready", "orchestrator": _ORCHESTRATORS.get(claim.kind), **self._where}
            | fields
            | {"labels": labels | fields.get("labels", {})}
        )
        return mark_pending(cluster, failed) if failed else cluster

    def _group(self, cluster: Cluster, claim: Claim, nodes: Sequence[Node]) -> Group | None:
        id, pool = f"{cluster.id}/{claim.group}", self._pools.get((cluster.id, claim.group))
        last, failed = self._known.group(id), self._unanswered.get(claim.kind)
        fields = {name: shared_or_last(nodes, last, name) for name in _SHARED_FIELDS}
        told = {name: value for name, value in (pool.group if pool else {}).items() if value is not None}
        if not nodes and told.get("machine_type"):
            gpus = self._catalogue.gpus(told["machine_type"])
            known = {"gpu_model": gpus["gpu_model"], "gpus_per_node": gpus["gpu_count"]}
            fields |= {name: value for name, value in known.items() if value is not None}
        # The nodes know best what they are, since a pool's template may have changed under them.
        fields |= {name: value for name, value in told.items() if not (nodes and name in _SHARED_FIELDS)}
        fields |= {"id": id, "name": claim.group, "cluster_id": cluster.id, "cluster_name": cluster.name}
        fields |= {"dynamic": claim.dynamic, **self._where}
        if failed and not pool:
            is_kept = last and _staying(nodes) >= self._known.staying(cluster.id, claim.group)
            if last and is_kept:
                return last.model_copy(
                    update={name: fields[name] for name in (*_SHARED_FIELDS, "cluster_name")}
                )
            # A pool that has just lost every machine may be known by nothing but this record. Where the call
            # has never answered, the group was made from tags, and goes with its nodes.
            is_there = nodes or (last and failed.name not in cluster.pending)
            return (
                mark_pending(Group.model_validate({"role": "compute"} | fields), failed) if is_there else None
            )
        return Group.model_validate({"role": "compute"} | fields) if nodes or pool else None


def _staying(nodes: Iterable[Node]) -> int:
    return sum(node.state != "terminating" for node in nodes)


def _shared_labels(nodes: Sequence[Node]) -> dict[str, str]:
    first, *rest = [node.labels for node in nodes] or [{}]
    return {key: value for key, value in first.items() if all(other.get(key) == value for other in rest)}
