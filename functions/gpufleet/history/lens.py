"""Past records with the machine types and owners that the config gives today. `Question` has this in SQL."""

from typing import Any, TypeVar, cast

from gpufleet.config.sync import Settings
from gpufleet.model.snapshot import Contents, M, Packed, PackedCluster, packed
from gpufleet_schemas import Cluster, Group, Node, Reservation

R = TypeVar("R", bound=Cluster | Group | Node | Reservation)


def through_lens(contents: Contents, settings: Settings) -> Contents:
    return Contents(
        {id: _cluster(held, settings) for id, held in contents.snapshot.items()},
        {id: _corrected(each, settings) for id, each in contents.reservations.items()},
    )


def _cluster(held: PackedCluster, settings: Settings) -> PackedCluster:
    def corrected(was: Packed[M], cluster_owner: str | None = None) -> Packed[M]:
        record = was.record()
        return was if (now := _corrected(record, settings, cluster_owner)) is record else packed(now)

    cluster = corrected(held.cluster)
    groups = {name: corrected(each) for name, each in held.groups.items()}
    return PackedCluster(cluster, groups, {id: corrected(n, cluster.owner) for id, n in held.nodes.items()})


def _corrected(record: R, settings: Settings, cluster_owner: str | None = None) -> R:
    fields: dict[str, Any] = {"owner": settings.owner_in(getattr(record, "labels", {})) or cluster_owner}
    if entry := settings.machine_types.get(getattr(record, "machine_type", None) or ""):
        fields |= entry.model_dump(exclude_none=entry.gpu_count != 0)
        fields |= {"gpus_per_node": entry.gpu_count} if entry.gpu_count is not None else {}
    changed = {name: value for name, value in fields.items() if getattr(record, name, value) != value}
    return cast(R, record.model_copy(update=changed)) if changed else record
