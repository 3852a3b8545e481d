"""What a scope's groups want and hold after a sync, as incidents need to know it."""

from collections import Counter
from collections.abc import Mapping
from functools import cached_property

from gpufleet.model.head import OpenIncident
from gpufleet.model.kinds import MACHINE_KINDS
from gpufleet.model.observation import Run
from gpufleet.model.snapshot import ENDS_EARLY_BY, Packed, Snapshot, nodes_by_id
from gpufleet_schemas import Node

GroupKey = tuple[str, str]
"""A cluster's id and a group's name."""


def group_of(member: Packed[Node] | OpenIncident) -> GroupKey:
    return member.cluster_id, member.group


def is_staying(node: Packed[Node] | None) -> bool:
    return node is not None and node.state != "terminating"


class Groups:
    def __init__(self, previous: Snapshot, current: Snapshot, run: Run) -> None:
        self._previous = previous
        self._current, self._traits, self._soon = current, run.traits, run.time + ENDS_EARLY_BY

    def lacking(self, group: GroupKey) -> int | None:
        """How many more nodes it wants than are staying in it; None if it has no desired size."""
        wanted = self._wanted(group)
        return None if wanted is None else wanted - self._staying[group]

    def size_tells(self, group: GroupKey) -> bool:
        """Whether a desired size that has no room for a lost node means that the node is not wanted."""
        held = self._current.get(group[0])
        sizes_itself = held is not None and held.cluster.kind in self._traits.self_sizing_kinds
        return self._wanted(group) is not None and not sizes_itself

    def is_ending(self, group: GroupKey) -> bool:
        return group[0] not in self._current or self._current[group[0]].is_ending(group[1], self._soon)

    def expect_to_last(self, node: Packed[Node]) -> bool:
        """Whether its loss can be read as a failure when the cloud reports none."""
        group = group_of(node)
        return node.is_steady and bool(self._wanted(group)) and not self._is_rolling(group)

    def member(self, node_id: str | None, group: GroupKey) -> Packed[Node] | None:
        """The node, if it is staying in this group."""
        node = self._nodes.get(node_id or "")
        return node if node and is_staying(node) and group_of(node) == group else None

    def has_unready(self, node_id: str) -> bool:
        return node_id in self._nodes and self._nodes[node_id].state != "ready"

    def _is_rolling(self, group: GroupKey) -> bool:
        """The last read counts too, since an update's last machine may have left since then."""
        return any(
            held.cluster.kind in self._traits.rolling_kinds and record.state == "updating"
            for snapshot in (self._previous, self._current)
            if (held := snapshot.get(group[0])) and (record := held.groups.get(group[1]))
        )

    def _wanted(self, group: GroupKey) -> int | None:
        return self._current[group[0]].wanted(group[1], self._soon) if group[0] in self._current else 0

    @cached_property
    def _nodes(self) -> Mapping[str, Packed[Node]]:
        return nodes_by_id(self._current)

    @cached_property
    def _staying(self) -> Counter[GroupKey]:
        def is_extra(node: Packed[Node]) -> bool:
            """A managed cluster's desired size leaves out its dynamic nodes, and an autoscaler's has them."""
            held = self._current[node.cluster_id]
            return held.cluster.kind not in MACHINE_KINDS and not held.is_routine(node.group)

        return Counter(
            group_of(node)
            for node in self._nodes.values()
            if is_staying(node) and not (node.dynamic and is_extra(node))
        )
