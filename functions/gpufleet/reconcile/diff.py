"""Compares two snapshots, field by field where their lines differ, and says what caused each difference.

Guarantee 3: different bytes are only a candidate. A record whose fields are equal, or that differs only by
fields its stored line predates, makes no change.
Guarantee 5: such a record keeps its stored line, so a snapshot never moves without an event.
"""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from gpufleet.model.head import Reads
from gpufleet.model.kinds import DEFAULT_GROUP, MACHINE_KINDS
from gpufleet.model.observation import Observation
from gpufleet.model.snapshot import Packed, PackedCluster, Snapshot, groups_by_id, nodes_by_id
from gpufleet_schemas import Change, Cluster, Group, Node
from gpufleet_schemas.events import Cause

R = TypeVar("R", bound=Cluster | Group | Node, covariant=True)

_FROM_CATALOGUE = ("gpu_vendor", "gpu_model", "gpu_count", "gpu_memory_mib", "gpus_per_node")
# The version that wrote format 1 made other values of the same replies.
_READ_OTHERWISE = {"desired_nodes", "max_nodes", "purchase_option", "group"}


@dataclass(frozen=True, slots=True)
class Difference(Generic[R]):
    before: Packed[R] | None
    after: Packed[R] | None
    changes: Mapping[str, Change] = field(default_factory=dict)
    cause: Cause = "cloud"

    @property
    def latest(self) -> Packed[R]:
        record = self.after or self.before
        assert record is not None
        return record

    @property
    def turns_failed(self) -> bool:
        was = self.before.state if self.before else None
        return self.after is not None and self.after.state == "failed" != was


@dataclass(frozen=True)
class Differences:
    clusters: Sequence[Difference[Cluster]] = ()
    groups: Sequence[Difference[Group]] = ()
    nodes: Sequence[Difference[Node]] = ()

    def __bool__(self) -> bool:
        return bool(self.clusters or self.groups or self.nodes)


def compare(previous: Snapshot, current: Snapshot) -> tuple[Snapshot, Differences]:
    """The snapshot to store, in which each unchanged record has its stored line, and what differs."""

    def clusters_by_id(snapshot: Snapshot) -> dict[str, Packed[Cluster]]:
        return {id: held.cluster for id, held in snapshot.items()}

    clusters, same_clusters = _compare(clusters_by_id(previous), clusters_by_id(current))
    groups, same_groups = _compare(groups_by_id(previous), groups_by_id(current))
    nodes, same_nodes = _compare(nodes_by_id(previous), nodes_by_id(current))
    if same_clusters or same_groups or same_nodes:
        current = {
            id: PackedCluster(
                same_clusters.get(id, held.cluster),
                {name: same_groups.get(group.id, group) for name, group in held.groups.items()},
                {node.id: same_nodes.get(node.id, node) for node in held.nodes.values()},
            )
            for id, held in current.items()
        }
    return current, Differences(clusters, groups, nodes)


def _compare(
    old: Mapping[str, Packed[R]], new: Mapping[str, Packed[R]]
) -> tuple[list[Difference[R]], dict[str, Packed[R]]]:
    """The differences, and the old records whose lines differ from the new ones but whose fields do not."""
    differences, same = [], {}
    for id in sorted(old.keys() | new.keys()):
        before, after = old.get(id), new.get(id)
        if before is None or after is None:
            differences.append(Difference(before, after))
        elif before.line != after.line:
            if changes := changes_between(before.record(), after.record()):
                differences.append(Difference(before, after, changes))
            else:
                same[id] = before
    return differences, same


def changes_between(before: BaseModel, after: BaseModel) -> dict[str, Change]:
    return dict(_changes(before, after, ""))


def _changes(before: Any, after: Any, path: str) -> Iterator[tuple[str, Change]]:
    if isinstance(before, BaseModel) and type(before) is type(after):
        stored = before.model_fields_set
        for name, value in after:
            if name in stored:
                yield from _changes(getattr(before, name), value, f"{path}{name}.")
    elif isinstance(before, dict) and isinstance(after, dict):
        for key in sorted(before.keys() | after.keys()):
            yield from _changes(before.get(key), after.get(key), f"{path}{key}.")
    elif before != after and not _equal_lists(before, after):
        was, now = (to_jsonable_python(value, by_alias=False) for value in (before, after))
        yield path[:-1], Change(before=was, after=now)


def _equal_lists(before: Any, after: Any) -> bool:
    are_lists = isinstance(before, list | tuple) and isinstance(after, list | tuple)
    if not are_lists or len(before) != len(after):
        return False
    return not any(any(_changes(was, now, "")) for was, now in zip(before, after, strict=True))


def with_causes(
    differences: Differences, last: Reads, found: Observation, supplies: Mapping[str, Sequence[str]]
) -> Differences:
    """Tells a change in the cloud from a change in what gpufleet knows of it, or is told to watch."""

    declared = {*last.declared, *found.declared}

    first_answers = found.listed_kinds - set(last.listed_kinds)
    newly_visible = {id for id, held in found.read.items() if held.cluster.kind in first_answers}
    regrouped = {*_regrouped(differences.nodes, found.read), *_named_at_last(differences, found.read)}
    renamed: dict[str, Cause] = {}
    first_understood = {each.latest.id for each in differences.clusters if _is_first_understood(each)}

    def explained(difference: Difference[R], of_clusters: Mapping[str, Cause]) -> Difference[R]:
        before, after = difference.before, difference.after
        cluster_id = difference.latest.cluster_id or difference.latest.id
        cause: Cause
        if difference.latest.id in regrouped or difference.latest.id in found.handed_over:
            cause = "config"
        elif cluster_id in first_understood:
            cause = "enrichment"
        elif after is None:
            cause = "config" if cluster_id in found.excluded else "cloud"
        elif before is None:
            cause = "config" if cluster_id in newly_visible else _cause_of_arrival(cluster_id, last)
        elif (difference.changes.keys() == {"desired_nodes"} and after.id in declared) or (
            last.by_format_1 and difference.changes.keys() <= _READ_OTHERWISE
        ):
            cause = "config"
        elif difference.changes.keys() == {"cluster_name"}:
            cause = renamed.get(cluster_id, "cloud")
        elif cluster_id in newly_visible and "cluster_id" in difference.changes:
            cause = "config"
        elif difference.changes.keys() == {"owner"}:
            # Its own labels are as they were, so its cluster's changed, or `owner_labels` did.
            cause = of_clusters.get(cluster_id, "config")
        else:
            answered = set(before.pending) - set(after.pending)
            learned = [path for operation in answered for path in supplies.get(operation, ())]
            if answered and "details" in difference.changes and before.record().details is None:
                learned += difference.changes  # It was known only by its machines' tags.
            # A group has no state until a call tells of its pool.
            changed = difference.changes.keys() - ({"state"} if answered and before.state is None else set())
            cause = "enrichment" if only_learned(changed, learned) else "cloud"
        return replace(difference, cause=cause)

    clusters = [explained(each, {}) for each in differences.clusters]
    renamed |= {each.latest.id: each.cause for each in clusters}
    relabelled = (each for each in clusters if any(path.startswith("labels.") for path in each.changes))
    causes = {each.latest.id: each.cause for each in relabelled}
    return Differences(
        clusters,
        [explained(each, causes) for each in differences.groups],
        [explained(each, causes) for each in differences.nodes],
    )


def _regrouped(nodes: Sequence[Difference[Node]], read: Snapshot) -> Iterator[str]:
    """The ids of what differs only because a managed cluster is now divided into pools, or no longer is."""
    for each in nodes:
        before, after = each.before, each.after
        if before and after and "group" in each.changes and before.cluster_id == after.cluster_id:
            held, groups = read.get(after.cluster_id), (before.group, after.group)
            if held and held.cluster.kind not in MACHINE_KINDS and DEFAULT_GROUP in groups:
                yield from (f"{after.cluster_id}/{name}" for name in groups)
                if each.changes.keys() <= {"group", "dynamic"}:
                    yield after.id


def _named_at_last(differences: Differences, read: Snapshot) -> Iterator[str]:
    """The ids of what differs only because a pool that went by its id has been given its name."""
    gone = [each.latest for each in differences.groups if not each.after and each.latest.pending]
    # Its nodes cannot show this if it has none just now, or if they have changed in other ways too.
    for group in (each for each in gone if each.cluster_id in read):
        if named := {each.id for each in read[group.cluster_id].groups.values() if not each.pending}:
            yield group.id
            yield from (
                each.latest.id for each in differences.groups if not each.before and each.latest.id in named
            )
    unnamed = {group.id for group in gone}
    for each in differences.nodes if unnamed else ():
        if each.before and each.after and each.changes.keys() - {"cluster_name", "dynamic"} == {"group"}:
            old, new = (f"{node.cluster_id}/{node.group}" for node in (each.before, each.after))
            yield from (each.after.id, old, new) if old in unnamed else ()


def _is_first_understood(cluster: Difference[Cluster]) -> bool:
    """Its state and its nodes were unknown for want of a call that has now answered."""
    before, after = cluster.before, cluster.after
    return bool(
        before and after and before.state == "unknown" != after.state and before.pending and not after.pending
    )


def _cause_of_arrival(cluster_id: str, last: Reads) -> Cause:
    if cluster_id in last.excluded:
        return "config"
    listed_but_never_read = cluster_id in last.clusters and last.clusters[cluster_id].read_at is None
    return "enrichment" if listed_but_never_read else "cloud"


def only_learned(changed: Set[str], learned: Sequence[str]) -> bool:
    if "state" in changed or "instance_id" in changed:
        return False
    explained = tuple(f"{path}." for path in (*learned, *_FROM_CATALOGUE, "pending", "owner"))
    return all(f"{path}.".startswith(explained) for path in changed)
