"""Clusters, groups and nodes as rows, each saying whether it is stale."""

from collections.abc import Container, Iterable, Iterator
from datetime import datetime
from typing import NamedTuple, TypeVar

from gpufleet.inventory.filters import Filter
from gpufleet.model.head import Head
from gpufleet.model.snapshot import Packed, PackedCluster, Snapshot
from gpufleet.store.damage import Damage
from gpufleet.store.ledger import Ledger
from gpufleet_schemas import Cluster, Group, Node


class ClusterRow(Cluster):
    stale: bool = False


class GroupRow(Group):
    stale: bool = False


class NodeRow(Node):
    stale: bool = False


R = TypeVar("R", ClusterRow, GroupRow, NodeRow)


class ClusterView(NamedTuple):
    packed: PackedCluster
    stale: bool
    missing: Container[str] = ()
    """Nodes that are kept, and so stale, although the last read lacked them."""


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
    return [
        (head, {id: held for id, held in snapshot.items() if home.get(id, head.scope) == head.scope})
        for head, snapshot in scopes
    ]


def current_views(ledger: Ledger, now: datetime, wanted: Filter, damage: Damage) -> list[ClusterView]:
    return [
        ClusterView(packed, head.reads.is_stale(now, id), head.reads.missing)
        for head, snapshot in read_scopes(ledger, wanted, damage)
        for id, packed in snapshot.items()
    ]


def list_clusters(views: Iterable[ClusterView], wanted: Filter) -> list[ClusterRow]:
    found = []
    for view, cluster in _wanted_clusters(views, wanted):
        members: list[Packed[Group | Node]] = [*view.packed.groups.values(), *view.packed.nodes.values()]
        if wanted.allows(
            cluster, cluster, [member.record() for member in members] if wanted.looks_at_members else ()
        ):
            found.append(cluster)
    return found


def list_groups(views: Iterable[ClusterView], wanted: Filter) -> list[GroupRow]:
    found = []
    for view, cluster in _wanted_clusters(views, wanted):
        for name in sorted(view.packed.groups):
            nodes = [node for node in view.packed.nodes.values() if node.group == name]
            group = _parse(GroupRow, view.packed.groups[name], view.stale)
            if wanted.allows(group, cluster, [node.record() for node in nodes] if wanted.nodes else ()):
                found.append(group)
    return found


def list_nodes(views: Iterable[ClusterView], wanted: Filter) -> list[NodeRow]:
    return [
        node
        for view, cluster in _wanted_clusters(views, wanted)
        for member in sorted(
            view.packed.nodes.values(),
            key=lambda member: (member.group, len(member.name or ""), member.name or ""),
        )
        if (not wanted.states or member.state in wanted.states)
        and wanted.allows(node := _parse(NodeRow, member, view.stale or member.id in view.missing), cluster)
    ]


def _wanted_clusters(
    views: Iterable[ClusterView], wanted: Filter
) -> Iterator[tuple[ClusterView, ClusterRow]]:
    parsed = [(view, _parse(ClusterRow, view.packed.cluster, view.stale)) for view in views]
    parsed.sort(key=lambda pair: (pair[1].cloud, pair[1].name or "", pair[1].id))
    return ((view, cluster) for view, cluster in parsed if wanted.allows_cluster(cluster))


def _parse(model: type[R], packed: Packed[Cluster | Group | Node], stale: bool) -> R:
    parsed = model.model_validate_json(packed.line)
    return parsed.model_copy(update={"stale": True}) if stale else parsed
