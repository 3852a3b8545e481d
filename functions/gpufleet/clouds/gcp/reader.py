"""Reads a scope: Cluster Director's clusters here, and every other GPU machine in `machines.py`."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from concurrent.futures import Future
from functools import partial
from itertools import chain
from typing import NamedTuple

from gpufleet.adapter.caller import Caller, Operation
from gpufleet.adapter.catalogue import Catalogue
from gpufleet.adapter.interface import ClusterRead, Listed, Machine, Reader, Session
from gpufleet.adapter.last_known import Known, if_same, keep_supplied, last_value
from gpufleet.clouds.gcp.api import Api
from gpufleet.clouds.gcp.discovery import Discovery
from gpufleet.clouds.gcp.lookups import Lookups
from gpufleet.clouds.gcp.machines import Machines
from gpufleet.clouds.gcp.normalize import Json, last
from gpufleet.clouds.gcp.normalize.capacity import AWAITING_CAPACITY, Booking, awaits_first_capacity
from gpufleet.clouds.gcp.normalize.claims import base_of, key_of
from gpufleet.clouds.gcp.normalize.clusters import (
    COMPUTE_ENGINE,
    NODES_API,
    VM_NAMES,
    GroupSpec,
    cluster_id,
    group_specs,
    reconciling_state,
    slurm_of,
    to_cluster,
    to_group,
    to_reservation,
)
from gpufleet.clouds.gcp.normalize.membership import Member, find_members
from gpufleet.clouds.gcp.normalize.nodes import Slot, Vm, gpus_of_vm, node_id, to_node
from gpufleet.clouds.gcp.normalize.reservations import own_reservations
from gpufleet.clouds.gcp.normalize.selection import Selection, selections
from gpufleet.clouds.gcp.permissions import (
    DIRECTOR,
    GET_MACHINE_TYPE,
    GET_RESERVATION,
    LIST_GROUP_MEMBERS,
    LIST_NODES,
    LIST_OPERATIONS,
    LIST_ORCHESTRATORS,
)
from gpufleet.clouds.gcp.source import GcpSource
from gpufleet.clouds.gcp.transport import NotFound, Transport
from gpufleet.model.scope import Scope
from gpufleet.support.failures import CloudError, Denied
from gpufleet_schemas import Cluster, Group, Node, Reservation
from gpufleet_schemas.details.gcp import GcpCluster, GcpGroup, GcpReservation


class GcpSession(Session):
    def __init__(self, source: GcpSource, secret: str | None, kinds: Set[str]) -> None:
        self._source, self._kinds = source, kinds
        self._transport = Transport(source, secret)
        self._discovery: Discovery | None = None

    def scopes(self, caller: Caller) -> list[Scope]:
        self._discovery = Discovery(self._source, self._kinds, Api(self._transport, caller))
        return self._discovery.scopes()

    def found_empty(self, scope: Scope) -> bool:
        return self._discovery is not None and self._discovery.has_searched(scope)

    def reader(self, scope: Scope, caller: Caller, catalogue: Catalogue) -> Reader:
        return GcpReader(scope, Api(self._transport, caller), catalogue)


class _Roll(NamedTuple):
    """A cluster's groups and VMs."""

    membership: str
    specs: dict[str, GroupSpec]
    members: dict[str, Member]
    lookalikes: tuple[str, ...] = ()
    idle_slots: Sequence[str] = ()


class GcpReader(Reader):
    """Lists the clusters, then reads each one's nodes and each zone's VMs at the same time."""

    def __init__(self, scope: Scope, api: Api, catalogue: Catalogue) -> None:
        self._scope, self._api, self._catalogue = scope, api, catalogue
        self._caller, self._lookups = api.caller, Lookups(scope, api, catalogue)
        self._shared = self._lookups.shared
        self._read: set[str] = set()
        # Fewer than all, so that a nodes API that hangs leaves room for the required calls.
        self._nodes_slots = threading.Semaphore(max(1, api.caller.concurrency * 3 // 4))

    def list_machines(self) -> list[Machine]:
        return [Machine(vm.id, vm) for vm in self._lookups.accelerated_vms()]

    def read_machines(self, machines: Sequence[Machine], known: Known) -> list[ClusterRead]:
        # A new VM that is named like a node of an unread cluster waits for that cluster's next read.
        unread = [held for held in known.clusters_of([DIRECTOR]) if held.cluster.id not in self._read]
        nodesets = {f"{held.cluster.name}-{group}" for held in unread for group in held.groups}
        vms = [m.raw for m in machines if base_of(m.raw) not in nodesets or known.group_of(m.instance_id)]
        return Machines(self._lookups, vms, known).read()

    def list_reservations(self, operation: Operation) -> list[Reservation]:
        return own_reservations(self._scope, self._api.in_region(operation, self._scope), self._catalogue)

    def list_clusters(self) -> list[Listed]:
        clusters = self._api.clusters(self._scope)
        return [Listed(cluster_id(self._scope, raw), last(raw["name"]), raw) for raw in clusters]

    def read_cluster(self, listed: Listed, known: Known) -> ClusterRead:
        raw, name = listed.raw, last(listed.raw["name"])
        before = known.cluster(listed.id)
        was = before.details if before and isinstance(before.details, GcpCluster) else GcpCluster()
        known_nodes = {node.name or "": node for node in known.nodes(listed.id)}
        roll = self._roll_without_slurm(raw, was) or self._roll(raw, was, known_nodes)
        specs = roll.specs
        cluster = to_cluster(self._scope, raw, specs, roll.membership, roll.lookalikes)
        for group in {member.group for member in roll.members.values()} - specs.keys():
            # A nodeset that has left the description while its VMs remain wants none.
            desired = None if slurm_of(raw) is None else 0
            specs[group] = GroupSpec(group, GcpGroup(), desired=desired, is_numbered=True)
        nodes = self._nodes(cluster, specs, roll.members, known_nodes)
        if raw.get("reconciling"):
            state = reconciling_state(self._running_verb(name), before.state if before else None, nodes)
            cluster = cluster.model_copy(update={"state": state})
        groups = list(self._groups(cluster, specs.values(), nodes, known))
        present_and_past = chain(nodes, known_nodes.values())
        if cluster.state != "terminating" and awaits_first_capacity(groups, present_and_past, before):
            cluster = cluster.model_copy(update={"state": "provisioning", "state_reason": AWAITING_CAPACITY})
        dead = frozenset(node_id(cluster.id, vm) for vm in roll.idle_slots if vm not in roll.members)
        self._read.add(cluster.id)
        return ClusterRead(cluster, [group for group, _ in groups], nodes, dead)

    def _roll(self, raw: Json, was: GcpCluster, known_nodes: dict[str, Node]) -> _Roll:
        name, specs = last(raw["name"]), group_specs(raw)
        start_zones = partial(self._lookups.start_zones, with_cpu=True)
        zones = start_zones(
            [*(spec.details.zone for spec in specs.values()), *(node.zone for node in known_nodes.values())]
        )
        for spec in specs.values():
            self._start_reservation(spec)
        had_nodes_api = was.membership == NODES_API
        normal = () if had_nodes_api else (Denied,)
        slots = self._lookups.optional(LIST_NODES, partial(self._slots, name), normal)
        zones |= start_zones(slot.zone for slot in (slots or {}).values())
        vms = [self._caller.result(zones[part]) for part in sorted(zones)]
        members, lookalikes = find_members(name, specs, vms, slots, known_nodes, was.lookalike_vms)
        idle = [vm for vm, slot in (slots or {}).items() if slot.details.state == "UNPROVISIONED"]
        return _Roll(
            NODES_API if had_nodes_api or slots is not None else VM_NAMES, specs, members, lookalikes, idle
        )

    def _roll_without_slurm(self, raw: Json, was: GcpCluster) -> _Roll | None:
        """None unless its description says which its VMs are. Once that has answered, it must again."""
        if slurm_of(raw) is not None or was.membership == NODES_API:
            return None
        chosen, is_required = [], was.membership == COMPUTE_ENGINE
        try:
            for each in self._shared.get("orchestrators", partial(self._api.orchestrators, self._scope)):
                if last(each["name"]) == last(raw["name"]):
                    engine = each.get("orchestrator", {}).get("computeEngine", {})
                    chosen = selections(self._scope.account, raw, engine)
            vms = self._caller.map(self._selected, chosen)
        except CloudError as error:
            optional = {each.name: each for each in (LIST_ORCHESTRATORS, LIST_GROUP_MEMBERS)}
            if is_required or error.operation not in optional:
                raise
            self._caller.warn(optional[error.operation], error)
            return None
        if not (chosen or is_required):
            return None
        members = {
            vm.name: Member(vm, each.spec.name, None)
            for each, its in zip(chosen, vms, strict=True)
            for vm in its
        }
        return _Roll(COMPUTE_ENGINE, {each.spec.name: each.spec for each in chosen}, members)

    def _selected(self, selection: Selection) -> list[Vm]:
        if not selection.manager:
            return selection.among(self._lookups.accelerated_vms()) if selection.is_search else []
        try:
            keys = set(map(key_of, self._api.group_members(selection.manager)))
        except NotFound:  # The group has been deleted, or has yet to be made.
            return []
        vms = self._lookups.vms((zone for zone, _ in keys), with_cpu=True)
        return selection.among(vm for vm in vms if (vm.zone, vm.name) in keys)

    def _slots(self, cluster: str) -> dict[str, Slot]:
        with self._nodes_slots:
            return {slot.vm_name: slot for slot in self._api.nodes(self._scope, cluster)}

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

        verbs = self._shared.get("operations", partial(self._caller.optional, LIST_OPERATIONS, fetch))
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
            counted = self._lookups.gpus(member.vm)
            gpus = counted or gpus_of_vm(member.vm, self._catalogue)
            node = to_node(cluster, specs[member.group], member.vm, member.slot, gpus, known.get(name))
            nodes.append(node if counted else keep_supplied(node, known.get(name), GET_MACHINE_TYPE))
        return nodes

    def _groups(
        self, cluster: Cluster, specs: Iterable[GroupSpec], nodes: list[Node], known: Known
    ) -> Iterator[tuple[Group, Booking]]:
        by_group = defaultdict(list)
        for node in nodes:
            by_group[node.group].append(node)
        for spec in specs:
            before = known.group(f"{cluster.id}/{spec.name}")
            booking = self._booking(spec, before)
            yield to_group(cluster, spec, by_group[spec.name], booking, before, self._catalogue), booking

    def _booking(self, spec: GroupSpec, before: Group | None) -> Booking:
        if not (started := self._start_reservation(spec)):
            return Booking()
        same = if_same(before, "details.reservation_name", spec.details.reservation_name)
        last_read = last_value(same, "details.reservation")

        def fetch() -> Booking:
            try:
                return Booking(started.result(), exists=True)
            except NotFound:  # It has expired, or has yet to be made.
                return Booking(last_read, exists=False)

        # One that another project shares is often denied from the start.
        normal = () if last_read else (Denied,)
        return self._lookups.optional(GET_RESERVATION, fetch, normal) or Booking(last_read)
