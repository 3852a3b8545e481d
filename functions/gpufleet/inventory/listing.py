"""Clusters, groups and nodes as rows, each saying whether it is stale."""

from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, NamedTuple, TypeVar

from gpufleet.clouds import cloud_named, cloud_names
from gpufleet.filters import Filter
from gpufleet.model.head import Head
from gpufleet.model.kinds import MACHINE_KINDS
from gpufleet.model.snapshot import Packed, PackedCluster, Snapshot, nodes_by_id, without_nodes
from gpufleet.store.damage import Damage
from gpufleet.store.ledger import Ledger
from gpufleet_schemas import Cluster, Group, Node
from gpufleet_schemas.base import Model, Quantity, Time


class _Counts(Model):
    stale: bool = False
    total_nodes: int = 0
    ready_nodes: int = 0
    """A stale node is not counted as ready."""
    total_gpus: Quantity | None = 0
    """Null if a node is of an unrecognised machine type."""
    ready_gpus: Quantity | None = 0


class ClusterRow(_Counts, Cluster):
    pass


class GroupRow(_Counts, Group):
    pass


class NodeRow(Node):
    stale: bool = False
    down_since: Time | None = None
    """When it was first seen not ready, where that is known. It is not for a past time."""


R = TypeVar("R", ClusterRow, GroupRow, NodeRow)


class ClusterView(NamedTuple):
    packed: PackedCluster
    stale: bool
    missing: Container[str] = ()
    """Nodes that are kept, and so stale, although the last read lacked them."""
    down_since: Mapping[str, datetime] = {}
    """By node id."""

    def is_stale(self, node: Packed[Node]) -> bool:
        return self.stale or node.id in self.missing


def read_scopes(ledger: Ledger, wanted: Filter, damage: Damage) -> list[tuple[Head, Snapshot]]:
    scopes = ledger.each_head(lambda head: (head, ledger.snapshot(head)), damage, wanted.allows_cloud)
    # A cluster that has just moved is in two scopes, and belongs to the one that read it last.
    reads = sorted(
        (s.read_at, head.scope, id)
        for head, _ in scopes
        for id, s in head.reads.clusters.items()
        if s.read_at
    )
    home = {id: scope for _, scope, id in reads}
    scopes = [
        (head, {id: held for id, held in snapshot.items() if home.get(id, head.scope) == head.scope})
        for head, snapshot in scopes
    ]
    # So does a machine outside the managed clusters, whose cluster has another id in each scope.
    plain = {
        id: each
        for _, snapshot in scopes
        for id, each in snapshot.items()
        if each.cluster.kind in MACHINE_KINDS
    }
    latest = {node: id for _, _, id in reads if id in plain for node in plain[id].nodes}
    left = {id: {node for node in each.nodes if latest.get(node, id) != id} for id, each in plain.items()}
    scopes = [
        (head, without_nodes(snapshot, {node for id in snapshot for node in left.get(id, ())}))
        for head, snapshot in scopes
    ]
    # Kubernetes gives up a machine only at its first sync after the cloud's.
    borrowers = {head.scope for head, _ in scopes if _borrows_machines(head.where.cloud)}
    others = (snapshot for head, snapshot in scopes if borrowers and head.scope not in borrowers)
    held = {node.instance_id for each in others for node in nodes_by_id(each).values() if node.instance_id}

    def own(snapshot: Snapshot) -> Snapshot:
        return without_nodes(
            snapshot, {id for id, n in nodes_by_id(snapshot).items() if n.instance_id in held}
        )

    return [(head, own(snapshot) if head.scope in borrowers else snapshot) for head, snapshot in scopes]


def _borrows_machines(cloud: str) -> bool:
    return cloud in cloud_names() and cloud_named(cloud).traits.borrows_machines


def current_views(ledger: Ledger, now: datetime, wanted: Filter, damage: Damage) -> list[ClusterView]:
    scopes = read_scopes(ledger, wanted, damage)
    return [view for head, snapshot in scopes for view in views_of(head, snapshot, now)]


def views_of(head: Head, snapshot: Snapshot, now: datetime) -> list[ClusterView]:
    since = {id: each.since for id, each in head.health.not_ready.items() if each.since}
    since |= {each.node_id: each.incident.opened_at for each in head.health.incidents}
    return [
        ClusterView(packed, head.reads.is_stale(now, id), head.reads.missing, since)
        for id, packed in snapshot.items()
    ]


def stale_heads(ledger: Ledger, now: datetime, wanted: Filter) -> list[Head]:
    """Those of the scopes in which an answer may be out of date, or may lack something."""
    heads = (head for head in ledger.sound_heads(Damage()) if wanted.allows_scope(head.where))
    return [head for head in heads if not head.is_over and head.reads.has_stale(now)]


def list_clusters(views: Iterable[ClusterView], wanted: Filter) -> list[ClusterRow]:
    found = []
    for view, cluster in _wanted_clusters(views, wanted):
        members: list[Packed[Group | Node]] = [*view.packed.groups.values(), *view.packed.nodes.values()]
        if wanted.allows(
            cluster, cluster, [member.record() for member in members] if wanted.looks_at_members else ()
        ):
            found.append(cluster.model_copy(update=_counts(view, view.packed.nodes.values())))
    return found


def list_groups(views: Iterable[ClusterView], wanted: Filter) -> list[GroupRow]:
    found = []
    for view, cluster in _wanted_clusters(views, wanted):
        for name in sorted(view.packed.groups):
            nodes = [node for node in view.packed.nodes.values() if node.group == name]
            group = _parse(GroupRow, view.packed.groups[name], **_counts(view, nodes))
            if wanted.allows(group, cluster, [node.record() for node in nodes] if wanted.nodes else ()):
                found.append(group)
    return found


def list_nodes(views: Iterable[ClusterView], wanted: Filter) -> list[NodeRow]:
    found = []
    for view, cluster in _wanted_clusters(views, wanted):
        members = (each for each in view.packed.nodes.values() if wanted.states.allow(each.state))
        for member in sorted(members, key=lambda each: (each.group, len(each.name or ""), each.name or "")):
            since = None if member.state == "ready" else view.down_since.get(member.id)
            node = _parse(NodeRow, member, stale=view.is_stale(member), down_since=since)
            if wanted.is_empty or wanted.allows(node, cluster):
                found.append(node)
    return found


def _counts(view: ClusterView, nodes: Collection[Packed[Node]]) -> dict[str, Any]:
    def gpus(nodes: Collection[Packed[Node]]) -> Quantity | None:
        is_known = all(node.gpu_count is not None for node in nodes)
        return sum(node.gpu_count or 0 for node in nodes) if is_known else None

    ready = [node for node in nodes if node.state == "ready" and not view.is_stale(node)]
    counts = {"stale": view.stale, "total_nodes": len(nodes), "ready_nodes": len(ready)}
    return counts | {"total_gpus": gpus(nodes), "ready_gpus": gpus(ready)}


def _wanted_clusters(
    views: Iterable[ClusterView], wanted: Filter
) -> Iterator[tuple[ClusterView, ClusterRow]]:
    parsed = [(view, _parse(ClusterRow, view.packed.cluster)) for view in views]
    parsed.sort(key=lambda pair: (pair[1].cloud, pair[1].name or "", pair[1].id))
    return ((view, cluster) for view, cluster in parsed if wanted.allows_cluster(cluster))


def _parse(model: type[R], packed: Packed[Cluster | Group | Node], **more: Any) -> R:
    parsed = model.model_validate_json(packed.line)
    return parsed.model_copy(update=more) if any(more.values()) else parsed
