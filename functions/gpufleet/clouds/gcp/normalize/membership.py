"""Which VMs are a cluster's nodes.

Only Compute Engine's listing says that a node exists, and a node is keyed on its VM's name however it
was found. So losing or gaining the nodes API adds and removes nothing by itself.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from math import inf
from typing import NamedTuple

from gpufleet.clouds.gcp.normalize import last, number_of
from gpufleet.clouds.gcp.normalize.clusters import GroupSpec
from gpufleet.clouds.gcp.normalize.nodes import Slot, Vm
from gpufleet_schemas import Node


class Zone:
    """A zone's VMs, indexed once for all the clusters in it."""

    def __init__(self, vms: Iterable[Vm]) -> None:
        self.by_name = {vm.name: vm for vm in vms}
        self.by_prefix: dict[str, list[str]] = defaultdict(list)
        for vm_name in self.by_name:
            if number_of(vm_name) is not None:
                self.by_prefix[vm_name.rpartition("-")[0]].append(vm_name)


class Member(NamedTuple):
    vm: Vm
    group: str
    slot: Slot | None
    """Its entry in the nodes API, if that answered and lists it."""


def find_members(
    cluster: str,
    groups: Mapping[str, GroupSpec],
    zones: Collection[Zone],
    slots: Mapping[str, Slot] | None,
    known: Mapping[str, Node],
    known_lookalikes: Collection[str],
) -> tuple[dict[str, Member], tuple[str, ...]]:
    """The members by VM name, and the VMs that are only named like members.

    `slots` is None when the nodes API did not answer, and its last answer then stands.
    """
    group_of = _matched_by_name(cluster, groups, zones)
    for group in groups.values():
        group_of |= {last(instance): group.name for instance in group.details.instances}
    if slots is None:
        lookalikes = _beyond_their_groups(group_of.keys() & known_lookalikes, group_of, groups)
        group_of |= {name: node.group for name, node in known.items()}
    else:
        lookalikes = _beyond_their_groups(group_of.keys() - slots.keys(), group_of, groups)
        for name, slot in slots.items():
            group_of[name] = slot.nodeset or group_of.get(name, "default")
    members = {}
    for name, group_name in group_of.items():
        vm = next((zone.by_name[name] for zone in zones if name in zone.by_name), None)
        if vm and name in known and vm.status != "RUNNING":
            lookalikes.discard(name)  # A node on its way out leaves the nodes API before its VM is gone.
        if vm and name not in lookalikes:
            members[name] = Member(vm, group_name, slots.get(name) if slots else None)
    return members, tuple(sorted(lookalikes))


def _matched_by_name(cluster: str, groups: Mapping[str, GroupSpec], zones: Iterable[Zone]) -> dict[str, str]:
    # Slurm's tooling shortens a cluster's name for its label.
    own_labels = (None, cluster, re.sub("[^a-z0-9]", "", cluster)[:10])
    return {
        name: group.name
        for zone in zones
        # Nodesets last: they win if one is named `login`.
        for group in sorted(groups.values(), key=lambda group: group.role == "compute")
        for name in zone.by_prefix.get(group.vm_prefix or "", ())
        if zone.by_name[name].labels.get("slurm_cluster_name") in own_labels
    }


def _beyond_their_groups(
    names: Iterable[str], group_of: Mapping[str, str], groups: Mapping[str, GroupSpec]
) -> set[str]:
    """A name within a nodeset's size is the cluster's own, even before the nodes API lists it."""
    sizes = {name: group.max_nodes or 0 for name, group in groups.items() if group.role == "compute"}
    return {name for name in names if (number_of(name) or 0) >= sizes.get(group_of[name], inf)}
