"""Keeps last known values, so that an optional call that fails, or a group that empties, changes nothing."""

from collections.abc import Callable, Container, Iterable, Sequence
from datetime import datetime
from operator import attrgetter
from typing import Any, TypeVar

from gpufleet.adapter.caller import Operation
from gpufleet.model.snapshot import PackedCluster, Snapshot, groups_by_id, nodes_by_id
from gpufleet.support.values import only
from gpufleet_schemas import Cluster, Group, Node

R = TypeVar("R", Cluster, Group, Node)

# The group fields that a node has under another name.
_NODE_FIELDS = {"gpus_per_node": "gpu_count"}

Elsewhere = Callable[[str, datetime | None], bool]
"""Whether another scope's managed cluster holds a machine, or may yet; given its instance id and launch."""


class Known:
    """The scope's last known records."""

    def __init__(
        self, snapshot: Snapshot, behind: "Known | None" = None, elsewhere: Elsewhere | None = None
    ) -> None:
        """`behind` answers for the clusters and nodes that the snapshot lacks."""
        self._elsewhere = elsewhere
        self.left_to_others: set[str] = set()
        self._snapshot, self._behind, self._groups = snapshot, behind, groups_by_id(snapshot)
        nodes = nodes_by_id(snapshot)
        self._by_id = {node.alias_id: node for node in nodes.values() if node.alias_id} | nodes
        self._by_instance = {node.instance_id: node for node in nodes.values() if node.instance_id}

    def cluster(self, id: str) -> Cluster | None:
        if id in self._snapshot:
            return self._snapshot[id].cluster.record()
        return self._behind.cluster(id) if self._behind else None

    def group(self, id: str) -> Group | None:
        return self._groups[id].record() if id in self._groups else None

    def groups(self, cluster_id: str) -> list[Group]:
        held = self._snapshot.get(cluster_id)
        return [group.record() for group in held.groups.values()] if held else []

    def is_another_scopes(self, instance_id: str, launched_at: datetime | None) -> bool:
        """Whether to leave a machine out. It reads the store, so ask only of one with a foreign owner."""
        launched_at = None if instance_id in self._by_instance else launched_at  # Its wait is over.
        if self._elsewhere and self._elsewhere(instance_id, launched_at):
            self.left_to_others.add(instance_id)
        return instance_id in self.left_to_others

    def clusters_of(self, kinds: Container[str | None]) -> list[PackedCluster]:
        return [held for held in self._snapshot.values() if held.cluster.kind in kinds]

    def group_of(self, instance_id: str) -> tuple[str, str] | None:
        """The id of a machine's cluster and the name of its group, found without parsing its record."""
        node = self._by_instance.get(instance_id)
        return (node.cluster_id, node.group) if node else None

    def staying(self, cluster_id: str, group: str) -> int:
        nodes = self._snapshot[cluster_id].nodes.values() if cluster_id in self._snapshot else ()
        return sum(node.group == group and node.state != "terminating" for node in nodes)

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

    def nodes_with_maintenance(self, cluster_id: str) -> Iterable[Node]:
        """Those with a `maintenance_at`, found without parsing the rest."""
        held = self._snapshot.get(cluster_id)
        return (node.record() for node in held.nodes.values() if node.maintenance_at) if held else ()


def last_value(known: R | None, field: str) -> Any:
    """A field such as `zone` or `details.slot`; None if there is no such record or field."""
    name = field.removeprefix("details.")
    return getattr(known.details if known and name != field else known, name, None)


def if_same(known: R | None, field: str, value: object) -> R | None:
    """`known` if its field still has this value, since what was known of something else says nothing."""
    return known if last_value(known, field) == value else None


def shared_or_last(members: Sequence[Node], known: Group | None, *fields: str) -> Any:
    """A group's field, or a tuple of several, as all its members have it. None if they differ.

    A group with no members keeps its last values, since its shortfall still needs a size in GPUs.
    """
    if members:
        return only(map(attrgetter(*(_NODE_FIELDS.get(field, field) for field in fields)), members))
    return attrgetter(*fields)(known) if known else None


def keep_supplied(record: R, known: R | None, operation: Operation) -> R:
    """`record` with the last known values of the operation's fields, or with it pending if there are none.

    A node's values are kept only for as long as its `instance_id` is the same.
    """
    # Guard: a failed optional call keeps its values.
    if known is None or getattr(known, "instance_id", None) != getattr(record, "instance_id", None):
        return mark_pending(record, operation)
    columns: dict[str, Any] = {}
    details: dict[str, Any] = {}
    for field in operation.supplies:
        name = field.removeprefix("details.")
        holder, kept = (known, columns) if name == field else (known.details, details)
        if holder is not None and name in holder.__dict__:
            kept[name] = holder.__dict__[name]
    if details and record.details is not None:
        columns["details"] = record.details.model_copy(update=details)
    record = record.model_copy(update=columns)
    return mark_pending(record, operation) if operation.name in known.pending else record


def mark_pending(record: R, operation: Operation) -> R:
    return record.model_copy(update={"pending": tuple(sorted({*record.pending, operation.name}))})


def pending_if(unanswered: bool, operation: Operation) -> tuple[str, ...]:
    """The `pending` of a record that is being built, which spares the copy that `mark_pending` makes."""
    return (operation.name,) if unanswered else ()
