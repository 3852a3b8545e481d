"""Which node is which: matched on `id`, then on `instance_id`, and keeping the id first given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from gpufleet.model.snapshot import Packed, Snapshot, nodes_by_id, packed
from gpufleet_schemas import Node

_Nodes = Mapping[str, Packed[Node]]
_Key = Callable[[Packed[Node]], str | None]

# In order of precedence: a known node's key, and the key of a fresh node that must equal it.
_MATCHES: tuple[tuple[_Key, _Key], ...] = (
    (lambda known: known.alias_id, lambda fresh: fresh.id),
    (lambda known: known.instance_id, lambda fresh: fresh.instance_id),
)


def keep_first_ids(previous: Snapshot, read: Snapshot) -> Snapshot:
    """`read`, with each node once and under the id it has in `previous`."""
    old = nodes_by_id(previous)
    fresh: dict[str, Packed[Node]] = {}
    for cluster_id in sorted(read):
        for id, node in read[cluster_id].nodes.items():
            # A node caught in mid-move is listed twice; it stays where it was until that ends.
            if id not in fresh or (id in old and old[id].cluster_id == cluster_id):
                fresh[id] = node

    kept = {id: node for id, node in fresh.items() if id in old}
    unmatched = [node for id, node in fresh.items() if id not in old]
    if unmatched:
        for old_key, new_key in _MATCHES:
            unclaimed = {key: id for id, node in old.items() if id not in kept and (key := old_key(node))}
            renamed, unmatched = _match(unmatched, unclaimed, new_key)
            kept |= renamed
        machines = {node.instance_id: node for node in kept.values() if node.instance_id}
        kept |= {node.id: node for node in unmatched if not _is_listed_twice(node, machines)}

    by_cluster: dict[str, dict[str, Packed[Node]]] = {id: {} for id in read}
    for id, node in kept.items():
        by_cluster[node.cluster_id][id] = node
    return {id: replace(held, nodes=by_cluster[id]) for id, held in read.items()}


def _match(
    nodes: Sequence[Packed[Node]], first_ids: Mapping[str, str], key_of: _Key
) -> tuple[_Nodes, list[Packed[Node]]]:
    """The nodes whose key has a first id, under that id; and the rest."""
    renamed, rest = {}, []
    for node in nodes:
        if (first_id := first_ids.get(key_of(node) or "")) and first_id not in renamed:
            renamed[first_id] = packed(node.record().model_copy(update={"id": first_id, "alias_id": node.id}))
        else:
            rest.append(node)
    return renamed, rest


def _is_listed_twice(node: Packed[Node], by_machine: _Nodes) -> bool:
    """A node in mid-move has two ids where a node's id includes its cluster's."""
    other = by_machine.get(node.instance_id or "")
    if other is None or other.cluster_id == node.cluster_id:
        return False
    return node.record().launched_at == other.record().launched_at
