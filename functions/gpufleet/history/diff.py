"""The net change between what a scope held at two times, as rows with `changes` as events have them."""

from collections.abc import Iterator, Mapping
from typing import Any

from gpufleet.filters import Filter
from gpufleet.model.kinds import RESERVATION
from gpufleet.model.snapshot import Contents, Packed, Snapshot
from gpufleet.reconcile.diff import Difference, changes_between, compare
from gpufleet_schemas import Change, Cluster, Group, Node, Reservation


def diff_rows(before: Contents, after: Contents, wanted: Filter) -> Iterator[dict[str, Any]]:
    found = compare(before.snapshot, after.snapshot)[1]
    differences: list[Difference[Cluster | Group | Node]] = [*found.clusters, *found.groups, *found.nodes]
    for each in differences:
        sides = (each.before, before.snapshot), (each.after, after.snapshot)
        if wanted.is_empty or any(side and _allows(wanted, side, snapshot) for side, snapshot in sides):
            yield _row(each.latest.record(), each.changes, remains=each.after is not None)
    for id, latest in sorted({**before.reservations, **after.reservations}.items()):
        holders = [side for side in (before, after) if id in side.reservations]
        changes = changes_between(holders[0].reservations[id], latest)
        is_wanted = (wanted.allows_reservation(side.reservations[id], side.snapshot) for side in holders)
        if (changes or len(holders) == 1) and any(is_wanted):
            yield _row(latest, changes, remains=id in after.reservations)


def _allows(wanted: Filter, packed: Packed[Cluster | Group | Node], snapshot: Snapshot) -> bool:
    record, held = packed.record(), snapshot[packed.cluster_id or packed.id]
    members: list[Packed[Group | Node]] = []
    if isinstance(record, Cluster) and wanted.looks_at_members:
        members += (*held.groups.values(), *held.nodes.values())
    elif isinstance(record, Group) and wanted.nodes:
        members += (node for node in held.nodes.values() if node.group == record.name)
    return wanted.allows(record, held.cluster.record(), [each.record() for each in members])


def _row(
    record: Cluster | Group | Node | Reservation, changes: Mapping[str, Change], remains: bool
) -> dict[str, Any]:
    return {
        "change": "changed" if changes else "added" if remains else "removed",
        "record_type": RESERVATION if isinstance(record, Reservation) else record.record_type,
        "cloud": record.cloud,
        "cluster_name": record.name if isinstance(record, Cluster) else getattr(record, "cluster_name", None),
        "name": record.name,
        "id": record.id,
        "changes": {path: dict(changes[path]) for path in sorted(changes)},
    }
