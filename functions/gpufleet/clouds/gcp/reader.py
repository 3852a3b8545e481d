"""Reads a scope: its clusters, then at once each cluster's nodes and each zone's VMs."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from gpufleet.adapter.caller import Operation, Shared
from gpufleet.adapter.catalogue import Catalogue, Gpus
from gpufleet.adapter.interface import ClusterRead, Listed, Reader
from gpufleet.adapter.last_known import Known, keep_supplied
from gpufleet.clouds.gcp.api import Api
from gpufleet.clouds.gcp.clusters import NODES_API, last_reservation, to_cluster, to_group, to_reservation
from gpufleet.clouds.gcp.machines import Slot
from gpufleet.clouds.gcp.membership import Member, Zone, find_members
from gpufleet.clouds.gcp.nodes import gpus_of_machine_type, gpus_of_vm, node_id, to_node
from gpufleet.clouds.gcp.permissions import GET_MACHINE_TYPE, GET_RESERVATION, LIST_NODES, LIST_OPERATIONS
from gpufleet.clouds.gcp.spec import GroupSpec, cluster_id, group_specs, slurm_of
from gpufleet.clouds.gcp.states import reconciling_state
from gpufleet.clouds.gcp.transport import NotFound
from gpufleet.clouds.gcp.wire import last
from gpufleet.model.scope import Scope
from gpufleet.support.failures import Denied
from gpufleet_schemas import Cluster, Group, Node
from gpufleet_schemas.details.gcp import GcpCluster, GcpGroup, GcpReservation

T = TypeVar("T")


class GcpReader(Reader):
    def __init__(self, scope: Scope, api: Api, catalogue: Catalogue) -> None:
        self._scope, self._api, self._catalogue = scope, api, catalogue
        self._calls = api.calls
        self._shared = Shared(api.calls)
        # Fewer than all, so that a nodes API that hangs leaves room for the required calls.
        self._nodes_slots = threading.Semaphore(max(1, api.calls.concurrency * 3 // 4))

    def list_clusters(self) -> list[Listed]:
        clusters = self._api.clusters(self._scope)
        return [Listed(cluster_id(self._scope, raw), last(raw["name"]), raw) for raw in clusters]

    def read_cluster(self, listed: Listed, known: Known) -> ClusterRead:
        raw, name = listed.raw, last(listed.raw["name"])
        specs = group_specs(raw)
        before = known.cluster(listed.id)
        was = before.details if before and isinstance(before.details, GcpCluster) else GcpCluster()
        known_nodes = {node.name or "": node for node in known.nodes(listed.id)}

        zones = self._start_zones(
            [*(spec.details.zone for spec in specs.values()), *(node.zone for node in known_nodes.values())]
        )
        for spec in specs.values():
            self._start_reservation(spec)
        had_nodes_api = was.membership == NODES_API
        slots = self._optional(LIST_NODES, partial(self._slots, name), () if had_nodes_api else (Denied,))
        zones |= self._start_zones(slot.zone for slot in (slots or {}).values())
        vms = [self._calls.result(zones[zone]) for zone in sorted(zones)]
        members, lookalikes = find_members(name, specs, vms, slots, known_nodes, was.lookalike_vms)

        cluster = to_cluster(self._scope, raw, specs, had_nodes_api or slots is not None, lookalikes)
        for group in {member.group for member in members.values()} - specs.keys():
            # A nodeset that has left the description while its VMs remain wants none.
            specs[group] = GroupSpec(group, GcpGroup(), desired=None if slurm_of(raw) is None else 0)
        nodes = self._nodes(cluster, specs, members, known_nodes)
        if raw.get("reconciling"):
            state = reconciling_state(self._running_verb(name), before.state if before else None, nodes)
            cluster = cluster.model_copy(update={"state": state})
        idle = (vm for vm, slot in (slots or {}).items() if slot.details.state == "UNPROVISIONED")
        dead = frozenset(node_id(cluster.id, vm) for vm in idle if vm not in members)
        return ClusterRead(cluster, self._groups(cluster, specs.values(), nodes, known), nodes, dead)

    def _optional(
        self, call: Operation, fetch: Callable[[], T], normal: tuple[type[Denied], ...]
    ) -> T | None:
        """As `Caller.optional`, but a refusal that is `normal` for this call is not worth a warning."""

        def attempt() -> T | None:
            try:
                return fetch()
            except normal:
                return None

        return self._calls.optional(call, attempt)

    def _slots(self, cluster: str) -> dict[str, Slot]:
        with self._nodes_slots:
            return {slot.vm_name: slot for slot in self._api.nodes(self._scope, cluster)}

    def _start_zones(self, names: Iterable[str | None]) -> dict[str, Future[Zone]]:
        def fetch(zone: str) -> Zone:
            return Zone(self._api.instances(self._scope.account, zone))

        return {zone: self._shared.start(("zone", zone), partial(fetch, zone)) for zone in set(names) if zone}

    def _start_reservation(self, spec: GroupSpec) -> Future[GcpReservation] | None:
        if not (name := spec.details.reservation_name):
            return None
        return self._shared.start(name, lambda: to_reservation(self._api.reservation(name)))

    def _running_verb(self, cluster: str) -> str | None:
        def fetch() -> dict[str, str]:
            running = (
                op.get("metadata", {}) for op in self._api.operations(self._scope) if not op.get("done")
            )
            in_order = sorted(running, key=lambda about: about.get("createTime", ""))
            return {last(about.get("target")): about.get("verb", "").lower() for about in in_order}

        verbs = self._shared.get("operations", partial(self._calls.optional, LIST_OPERATIONS, fetch))
        return (verbs or {}).get(cluster)

    def _nodes(
        self,
        cluster: Cluster,
        specs: dict[str, GroupSpec],
        members: dict[str, Member],
        known: dict[str, Node],
    ) -> list[Node]:
        nodes = []
        for name, member in members.items():
            gpus = gpus_of_vm(member.vm, self._catalogue)
            counted = gpus if gpus["gpu_count"] is not None else self._gpus_by_machine_type(member)
            node = to_node(cluster, specs[member.group], member, counted or gpus, known.get(name))
            nodes.append(node if counted else keep_supplied(node, known.get(name), GET_MACHINE_TYPE))
        return nodes

    def _gpus_by_machine_type(self, member: Member) -> Gpus | None:
        """For a machine type newer than the catalogue, on a VM that does not list its GPUs."""
        zone, name = member.vm.zone, member.vm.machine_type

        def fetch() -> Gpus:
            machine_type = self._api.machine_type(self._scope.account, zone, name)
            return gpus_of_machine_type(machine_type, self._catalogue)

        return self._shared.get(("type", name), partial(self._optional, GET_MACHINE_TYPE, fetch, (NotFound,)))

    def _groups(
        self, cluster: Cluster, specs: Iterable[GroupSpec], nodes: list[Node], known: Known
    ) -> list[Group]:
        by_group = defaultdict(list)
        for node in nodes:
            by_group[node.group].append(node)
        groups = []
        for spec in specs:
            before = known.group(f"{cluster.id}/{spec.name}")
            reservation = last_reservation(spec, before)
            if started := self._start_reservation(spec):
                # An expired reservation is not found, and one shared by another project is often denied.
                normal = (NotFound,) if reservation else (Denied,)
                reservation = self._optional(GET_RESERVATION, started.result, normal) or reservation
            groups.append(to_group(cluster, spec, by_group[spec.name], reservation, before, self._catalogue))
        return groups
