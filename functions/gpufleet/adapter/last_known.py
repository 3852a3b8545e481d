"""Keeps what an optional call supplied when it does not answer, so that its failure changes nothing."""

from collections.abc import Iterable
from typing import Any, TypeVar

from gpufleet.adapter.caller import Operation
from gpufleet.model.snapshot import Snapshot, groups_by_id, nodes_by_id
from gpufleet_schemas import Cluster, Group, Node

R = TypeVar("R", Cluster, Group, Node)


class Known:
    """The scope's last known records."""

    def __init__(self, snapshot: Snapshot, behind: "Known | None" = None) -> None:
        """`behind` answers for the nodes that the snapshot lacks."""
        self._snapshot, self._behind, self._groups = snapshot, behind, groups_by_id(snapshot)
        nodes = nodes_by_id(snapshot)
        self._by_id = {node.alias_id: node for node in nodes.values() if node.alias_id} | nodes
        self._by_instance = {node.instance_id: node for node in nodes.values() if node.instance_id}

    def cluster(self, id: str) -> Cluster | None:
        return self._snapshot[id].cluster.record() if id in self._snapshot else None

    def group(self, id: str) -> Group | None:
        return self._groups[id].record() if id in self._groups else None

    def node(self, id: str, instance_id: str | None = None) -> Node | None:
        """Matched on `id`, then on `instance_id`. It may be another machine in the same slot."""
        found = self._by_id.get(id) or self._by_instance.get(instance_id or "")
        if found is None and self._behind:
            return self._behind.node(id, instance_id)
        return found.record() if found else None

    def nodes(self, cluster_id: str) -> Iterable[Node]:
        """Parsed only as far as they are iterated."""
        held = self._snapshot.get(cluster_id)
        return (node.record() for node in held.nodes.values()) if held else ()


def keep_supplied(record: R, known: R | None, call: Operation) -> R:
    """`record` with the last known values of the call's fields, or with the call pending if it has none.

    A node's values are kept only for as long as its `instance_id` is the same.
    """
    # Guard: a failed optional call keeps its values.
    if known is None or getattr(known, "instance_id", None) != getattr(record, "instance_id", None):
        return mark_pending(record, call)
    columns: dict[str, Any] = {}
    details: dict[str, Any] = {}
    for field in call.supplies:
        name = field.removeprefix("details.")
        holder, kept = (known, columns) if name == field else (known.details, details)
        if holder is not None and name in holder.__dict__:
            kept[name] = holder.__dict__[name]
    if details and record.details is not None:
        columns["details"] = record.details.model_copy(update=details)
    record = record.model_copy(update=columns)
    return mark_pending(record, call) if call.name in known.pending else record


def mark_pending(record: R, call: Operation) -> R:
    return record.model_copy(update={"pending": tuple(sorted({*record.pending, call.name}))})
