"""Finds a source's scopes, and reads each one."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import chain
from typing import NamedTuple, TypeVar

from gpufleet.adapter.caller import Caller, Operation, Shared
from gpufleet.adapter.catalogue import Catalogue, Gpus
from gpufleet.adapter.discovery import Search
from gpufleet.adapter.interface import ClusterRead, Listed, Reader, Session
from gpufleet.adapter.last_known import Known, if_same, keep_supplied, last_value
from gpufleet.clouds.gcp.api import Api, ApiDisabled, NotFound, Transport
from gpufleet.clouds.gcp.normalize import last
from gpufleet.clouds.gcp.normalize.capacity import AWAITING_CAPACITY, Booking, awaits_first_capacity
from gpufleet.clouds.gcp.normalize.clusters import (
    NODES_API,
    GroupSpec,
    cluster_id,
    group_specs,
    reconciling_state,
    slurm_of,
    to_cluster,
    to_group,
    to_reservation,
)
from gpufleet.clouds.gcp.normalize.membership import Member, Zone, find_members
from gpufleet.clouds.gcp.normalize.nodes import Slot, gpus_of_machine_type, gpus_of_vm, node_id, to_node
from gpufleet.clouds.gcp.permissions import GET_MACHINE_TYPE, GET_RESERVATION, LIST_NODES, LIST_OPERATIONS
from gpufleet.clouds.gcp.source import PROJECT, GcpSource
from gpufleet.model.scope import Scope
from gpufleet.support.failures import Denied, Malformed
from gpufleet_schemas import Cluster, Group, Node
from gpufleet_schemas.details.gcp import GcpCluster, GcpGroup, GcpReservation

T = TypeVar("T")

MAX_FOLDERS = 20_000


class GcpSession(Session):
    def __init__(self, source: GcpSource, secret: str | None) -> None:
        self._source = source
        self._transport = Transport(source, secret)

    def scopes(self, caller: Caller) -> list[Scope]:
        return _scopes_of(self._source, Api(self._transport, caller))

    def reader(self, scope: Scope, caller: Caller, catalogue: Catalogue) -> Reader:
        return GcpReader(scope, Api(self._transport, caller), catalogue)


class GcpReader(Reader):
    """Lists the clusters, then reads each one's nodes and each zone's VMs at the same time."""

    def __init__(self, scope: Scope, api: Api, catalogue: Catalogue) -> None:
        self._scope, self._api, self._catalogue = scope, api, catalogue
        self._caller = api.caller
        self._shared = Shared(api.caller)
        # Fewer than all, so that a nodes API that hangs leaves room for the required calls.
        self._nodes_slots = threading.Semaphore(max(1, api.caller.concurrency * 3 // 4))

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
        vms = [self._caller.result(zones[zone]) for zone in sorted(zones)]
        members, lookalikes = find_members(name, specs, vms, slots, known_nodes, was.lookalike_vms)

        cluster = to_cluster(self._scope, raw, specs, had_nodes_api or slots is not None, lookalikes)
        for group in {member.group for member in members.values()} - specs.keys():
            # A nodeset that has left the description while its VMs remain wants none.
            specs[group] = GroupSpec(group, GcpGroup(), desired=None if slurm_of(raw) is None else 0)
        nodes = self._nodes(cluster, specs, members, known_nodes)
        if raw.get("reconciling"):
            state = reconciling_state(self._running_verb(name), before.state if before else None, nodes)
            cluster = cluster.model_copy(update={"state": state})
        groups = list(self._groups(cluster, specs.values(), nodes, known))
        present_and_past = chain(nodes, known_nodes.values())
        if cluster.state != "terminating" and awaits_first_capacity(groups, present_and_past, before):
            cluster = cluster.model_copy(update={"state": "provisioning", "state_reason": AWAITING_CAPACITY})
        idle = (vm for vm, slot in (slots or {}).items() if slot.details.state == "UNPROVISIONED")
        dead = frozenset(node_id(cluster.id, vm) for vm in idle if vm not in members)
        return ClusterRead(cluster, [group for group, _ in groups], nodes, dead)

    def _optional(
        self, operation: Operation, fetch: Callable[[], T], normal: tuple[type[Denied], ...]
    ) -> T | None:
        """As `Caller.optional`, but a refusal that is `normal` for this call is not worth a warning."""

        def attempt() -> T | None:
            try:
                return fetch()
            except normal:
                return None

        return self._caller.optional(operation, attempt)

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
            gpus = gpus_of_vm(member.vm, self._catalogue)
            counted = gpus if gpus["gpu_count"] is not None else self._gpus_by_machine_type(member)
            node = to_node(
                cluster, specs[member.group], member.vm, member.slot, counted or gpus, known.get(name)
            )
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
        return self._optional(GET_RESERVATION, fetch, () if last_read else (Denied,)) or Booking(last_read)


class _Project(NamedTuple):
    id: str
    number: str


def _scopes_of(source: GcpSource, api: Api) -> list[Scope]:
    """Every scope, or an error. A project that is left out drops out of discovery: stale, never deleted."""

    search = Search(api.caller)
    found = {project.id: project for project in _projects_under(source, api, search)}

    def scopes_in(project: str) -> list[Scope]:
        if project in source.projects:
            regions = list(source.regions) or _regions(api, project)
        else:
            regions = _regions_of_found(source, api, found[project])
        return [Scope("gcp", project, region) for region in regions]

    return search.whole(sorted(set(search.each(scopes_in, sorted({*source.projects, *found})))))


def _regions_of_found(source: GcpSource, api: Api, project: "_Project") -> list[str]:
    try:
        offered = _regions(api, project.id)
    except Denied as error:
        # Disabled in the caller's own project, it would hide every project: that stays an error.
        if isinstance(error, ApiDisabled) and error.consumer in project:
            return []
        error.advice += f" Or add {project.id!r} to `exclude`."
        raise
    return list(source.regions) or offered


def _regions(api: Api, project: str) -> list[str]:
    names = (last(location["name"]) for location in api.locations(project))
    return [name for name in names if name[-1].isdigit()]  # Only a region's name ends in a digit.


def _projects_under(source: GcpSource, api: Api, search: Search) -> list[_Project]:
    found: set[_Project] = set()
    seen, level = set[str](), set(source.parents)
    while level:
        seen |= level
        parents = sorted(level)
        listings = api.caller.start(partial(search.each, api.projects, parents))
        folders = search.each(api.folders, parents)
        level = {folder["name"] for folder in folders} - seen
        for project in api.caller.result(listings):
            id, number = project.get("projectId", ""), project["name"].removeprefix("projects/")
            if not PROJECT.fullmatch(id):
                raise Malformed("a project has no valid id")
            if project.get("state") != "DELETE_REQUESTED" and source.admits(id, project.get("displayName")):
                found.add(_Project(id, number))
        if len(seen) + len(level) > MAX_FOLDERS:
            raise Malformed(f"there are more than {MAX_FOLDERS:,} folders", advice="Name smaller `folders`.")
    return sorted(found)
