"""Reads the owners of the VMs outside Cluster Director: GKE, Cluster Toolkit's Slurm and managed groups."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from gpufleet.adapter.caller import Operation
from gpufleet.adapter.catalogue import Gpus
from gpufleet.adapter.interface import ClusterRead
from gpufleet.adapter.last_known import Known, if_same, keep_supplied, last_value
from gpufleet.adapter.owners import Claim, Owners, Pool
from gpufleet.clouds.gcp import permissions as may
from gpufleet.clouds.gcp.lookups import Lookups
from gpufleet.clouds.gcp.normalize import SHUTTING_DOWN, Json
from gpufleet.clouds.gcp.normalize.capacity import end_of_run
from gpufleet.clouds.gcp.normalize.claims import (
    GKE,
    INSTANCE_GROUP,
    SLURM,
    ManagedGroup,
    VmKey,
    base_of,
    claims_by_label,
    gke_pools,
    key_of,
    may_be_gke,
    to_managed_group,
)
from gpufleet.clouds.gcp.normalize.nodes import Vm, gpus_of_vm, to_machine
from gpufleet_schemas import Group, Node

# How Google has named every family with a GPU or a TPU so far.
_ACCELERATED_FAMILY = re.compile(r"[ag]\d|ct|tpu")


class Machines:
    """One read. It makes no call that these VMs and the last known clusters give no reason for."""

    def __init__(self, lookups: Lookups, vms: Sequence[Vm], known: Known) -> None:
        self._lookups, self._caller, self._known = lookups, lookups.caller, known
        self._vms: dict[VmKey, Vm] = {(vm.zone, vm.name): vm for vm in vms if self._has_accelerator(vm)}
        self._claims: dict[VmKey, list[Claim]] = {
            key: list(claims_by_label(vm)) for key, vm in self._vms.items()
        }
        self._last_pools = {
            (held.cluster.kind, held.cluster.record().native_id, name)
            for held in known.clusters_of((GKE, INSTANCE_GROUP))
            for name in held.groups
        }
        self._pools: list[Pool] = []
        self._unanswered: dict[str, Operation] = {}
        self._deleting: set[VmKey] = set()

    def read(self) -> list[ClusterRead]:
        self._ask_owners()
        scope, catalogue = self._lookups.scope, self._lookups.catalogue
        owners = Owners(scope, self._known, catalogue, self._pools, self._unanswered)
        reads = owners.clusters([self._node(owners, vm) for vm in self._vms.values()])
        return [replace(read, groups=list(self._with_ends(read))) for read in reads]

    def _has_accelerator(self, vm: Vm) -> bool:
        if gpus := self._lookups.gpus(vm):
            return gpus["gpu_count"] != 0
        return bool(
            vm.accelerator_type or _ACCELERATED_FAMILY.match(vm.machine_type) or self._known.group_of(vm.id)
        )

    def _ask_owners(self) -> None:
        api, scope, optional = self._lookups.api, self._lookups.scope, self._caller.optional
        had = {kind for kind, _, _ in self._last_pools}
        has_gke = GKE in had or any(map(may_be_gke, self._vms.values()))
        if not (had or has_gke or any(not claims for claims in self._claims.values())):
            return

        def managed_groups() -> dict[str, ManagedGroup]:
            groups = map(to_managed_group, api.in_region(may.LIST_INSTANCE_GROUPS, scope))
            return {group.path: group for group in groups}

        listing = self._caller.start(partial(optional, may.LIST_INSTANCE_GROUPS, managed_groups))
        clusters = optional(may.LIST_GKE_CLUSTERS, partial(api.gke_clusters, scope)) if has_gke else []
        managed = self._caller.result(listing)
        if managed is None:
            self._unanswered = dict.fromkeys((GKE, INSTANCE_GROUP), may.LIST_INSTANCE_GROUPS)
        if clusters is None:
            self._unanswered[GKE] = may.LIST_GKE_CLUSTERS
        if managed is not None:
            self._read_gke(clusters or [], managed)
            self._read_groups(list(managed.values()))

    def _read_gke(self, clusters: list[Json], managed: dict[str, ManagedGroup]) -> None:
        # The VMs that a Cluster Director cluster has taken over no longer count towards their pool.
        others = (vm for vm in self._lookups.accelerated_vms() if (vm.zone, vm.name) not in self._vms)
        taken = Counter((vm.zone, base_of(vm)) for vm in others)
        left = {path: each.without(taken[each.location, each.base_name]) for path, each in managed.items()}
        pools = list(gke_pools(clusters, left, self._lookups.catalogue))
        # A node may lack GKE's labels, but it is always named after its pool's managed group.
        by_base = {
            (each.location, each.base_name): pool.claim for pool, groups, _ in pools for each in groups
        }
        for key, vm in self._vms.items():
            if claim := by_base.get((vm.zone, base_of(vm))):
                self._claims[key].insert(0, claim)
        in_use = {_name_of(claims[0]) for claims in self._claims.values() if claims}
        for pool, groups, has_gpus in pools:
            is_taken = any(taken[each.location, each.base_name] for each in groups)
            if _name_of(pool.claim) in in_use or (groups and has_gpus and not is_taken):
                self._pools.append(pool)

    def _read_groups(self, managed: list[ManagedGroup]) -> None:
        """Only a group that is known, or that an unclaimed VM is named after, is asked for its members."""
        free = {key for key, claims in self._claims.items() if not claims}
        if GKE in self._unanswered:
            free = {key for key in free if not may_be_gke(self._vms[key])}
        bases = {base_of(self._vms[key]) for key in free}
        asked = [
            each for each in managed if each.base_name in bases or _name_of(each.claim) in self._last_pools
        ]
        fetch = partial(self._caller.map, self._lookups.api.group_members, [each.path for each in asked])
        if (listings := self._caller.optional(may.LIST_GROUP_MEMBERS, fetch)) is None:
            self._unanswered[INSTANCE_GROUP] = may.LIST_GROUP_MEMBERS
            return
        for group, listing in zip(asked, listings, strict=True):
            members = {key_of(member): member for member in listing}
            own = members.keys() & free
            foreign = sum(members[key].get("instanceStatus") == "RUNNING" for key in members.keys() - own)
            if own or (not foreign and _name_of(group.claim) in self._last_pools):
                self._pools.append(group.without(foreign).pool)
            for key in own:
                self._claims[key].append(group.claim)
            self._deleting |= {key for key in own if members[key].get("currentAction") == "DELETING"}

    def _node(self, owners: Owners, vm: Vm) -> Node:
        scope, key, counted = self._lookups.scope, (vm.zone, vm.name), self._lookups.gpus(vm)
        id = f"gcp:{scope.account}/{vm.zone}/instances/{vm.name}"
        # The last record has nothing to add to a running VM, and parsing it takes time.
        known = None if counted and vm.status == "RUNNING" else self._known.node(id, vm.id)
        gpus: Gpus = counted or gpus_of_vm(vm, self._lookups.catalogue)
        node = to_machine(id, owners.place(vm.id, vm.machine_type, self._claims[key]), vm, gpus, known)
        was_deleting = last_value(if_same(known, "instance_id", vm.id), "state") == "terminating"
        if key in self._deleting or (was_deleting and vm.status in SHUTTING_DOWN):
            node = node.model_copy(update={"state": "terminating"})
        return node if counted else keep_supplied(node, known, may.GET_MACHINE_TYPE)

    def _with_ends(self, read: ClusterRead) -> Iterator[Group]:
        """Google deletes the VMs that are bound to a reservation when it ends, and each says when that is."""
        for group in read.groups:
            if group.purchase_option == "reserved" and read.cluster.kind in (GKE, SLURM, INSTANCE_GROUP):
                nodes = [node for node in read.nodes if node.group == group.name]
                end = end_of_run(group.desired_nodes or len(nodes), nodes, self._known.group(group.id))
                group = group.model_copy(update={"capacity_ends_at": end})
            yield group


def _name_of(claim: Claim) -> tuple[str, str, str]:
    return claim.kind, claim.native_id, claim.group
