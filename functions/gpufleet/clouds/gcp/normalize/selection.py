"""The groups and VMs of a Cluster Director cluster that runs on Compute Engine alone, with no Slurm."""

from collections.abc import Iterable
from typing import NamedTuple

from gpufleet.clouds.gcp.normalize import Json, relative, zone_in
from gpufleet.clouds.gcp.normalize.clusters import GroupSpec, compute_spec
from gpufleet.clouds.gcp.normalize.nodes import Vm
from gpufleet_schemas.details.gcp import GcpGroup


class Selection(NamedTuple):
    """One group, and how its VMs are chosen."""

    spec: GroupSpec
    manager: str | None = None
    """The managed instance group that holds them."""
    is_search: bool = False
    """They are among all the region's GPU machines."""
    reservation: str = ""
    """The reservation, block or sub-block that they use."""
    labels: tuple[tuple[str, str], ...] = ()

    def among(self, vms: Iterable[Vm]) -> list[Vm]:
        return [
            vm
            for vm in vms
            if all(vm.labels.get(key) == value for key, value in self.labels)
            and (not self.reservation or self.reservation in map(_in_zone, vm.reservation_parts))
        ]


def selections(project: str, cluster: Json, engine: Json) -> list[Selection]:
    """VMs in other projects are left to those projects' scopes."""
    found = []
    for name, group in engine.get("managedInstanceGroups", {}).items():
        spec = compute_spec(cluster, name, group.get("computeId"), int(group.get("targetSize", 0)), {})
        found.append(Selection(spec, group.get("instanceGroupManager")))
    for name, chosen in engine.get("existingInstances", {}).items():
        manager = chosen.get("instanceGroupManager") or chosen.get("regionInstanceGroupManager")
        reservation = (
            chosen.get("reservation") or chosen.get("reservationBlock") or chosen.get("reservationSubBlock")
        )
        owner = relative(manager or chosen.get("project", "")).removeprefix("projects/").partition("/")[0]
        spec = GroupSpec(name, GcpGroup(zone=zone_in(manager or reservation)))
        if owner == project or owner.isdecimal() or reservation:
            labels = tuple(chosen.get("labels", {}).items())
            found.append(Selection(spec, manager, not manager, _in_zone(reservation or ""), labels))
        else:
            found.append(Selection(spec))
    return found


def _in_zone(path: str) -> str:
    """A path without its project, which Google gives now by id and now by number."""
    return path.partition("/zones/")[2]
