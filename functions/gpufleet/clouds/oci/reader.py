"""Finds a source's scopes, and reads each one: a compartment in a region."""

import threading
from collections.abc import Sequence
from functools import partial
from itertools import islice

from gpufleet.adapter.caller import Caller, Operation, Shared
from gpufleet.adapter.catalogue import Catalogue
from gpufleet.adapter.interface import ClusterRead, FailedListing, Listed, Machine, Reader, Session
from gpufleet.adapter.last_known import Known
from gpufleet.adapter.source import Source
from gpufleet.clouds.oci.api import Api, Clients
from gpufleet.clouds.oci.auth import load_profile, vm_profile
from gpufleet.clouds.oci.lookups import Lookups, Round
from gpufleet.clouds.oci.machines import Machines
from gpufleet.clouds.oci.nesting import Nesting
from gpufleet.clouds.oci.normalize import (
    COMPUTE_CLUSTER,
    KINDS,
    MEMORY_CLUSTER,
    Json,
    is_dead,
    record_id,
)
from gpufleet.clouds.oci.normalize.clusters import (
    cluster_record,
    filter_fields,
    group_record,
    holds_memory_clusters,
)
from gpufleet.clouds.oci.normalize.membership import compartment_paths
from gpufleet.clouds.oci.normalize.nodes import node_record, place_in
from gpufleet.clouds.oci.normalize.pools import Pools, pool_ids
from gpufleet.clouds.oci.normalize.reservations import reservation_records
from gpufleet.clouds.oci.normalize.subgroups import Subgroups
from gpufleet.clouds.oci.permissions import (
    COMPARTMENTS,
    REGIONS,
)
from gpufleet.clouds.oci.pools import PoolLookups
from gpufleet.clouds.oci.source import OciSource, checked_region
from gpufleet.model.kinds import DEFAULT_GROUP
from gpufleet.model.scope import Scope
from gpufleet.support.failures import BadCredentials, CloudError, Denied, Gone, Malformed
from gpufleet_schemas import Reservation

# This compartment is Oracle's own, and no policy can open it.
_LOCKED = "ManagedCompartmentForPaaS"
# What a cluster's summary may lack, and its description has.
_DESCRIBED_FIELDS = ("compute_cluster_id", "instance_configuration_id", "gpu_memory_fabric_id", "size")


class OciSession(Session):
    def __init__(self, source: OciSource, secret: str | None, connections: int) -> None:
        self._source = source
        self._secret = secret
        self._connections = connections
        self._clients: Clients | None = None
        self._rounds: dict[str | None, Round] = {}
        self._lock = threading.Lock()

    def scopes(self, caller: Caller) -> list[Scope]:
        source = self._source
        compartments, regions = source.compartments, source.regions
        if source.discovers:
            clients = self._current_clients()
            api = Api(clients, regions[0] if regions else _own_region(clients.region), caller)
            regions = regions or _regions(api)
            compartments = _compartments(api, source) if source.subcompartments else compartments
        return [
            Scope(source.cloud, compartment, region) for compartment in compartments for region in regions
        ]

    def reader(self, scope: Scope, caller: Caller, catalogue: Catalogue) -> Reader:
        api = Api(self._current_clients(), str(scope.region), caller)
        lookups = Lookups(api, caller, scope.account, self._round_of(scope, caller))
        return OciReader(api, scope, caller, catalogue, lookups)

    def _round_of(self, scope: Scope, caller: Caller) -> Round:
        with self._lock:
            current = self._rounds.get(scope.region)
            if current is None or not current.admit(scope.account, caller):
                current = self._rounds[scope.region] = Round(scope.account, caller)
            return current

    def _current_clients(self) -> Clients:
        """Files are read each time, so that a rotated key or a renewed token is used at once."""
        with self._lock:
            name = self._source.profile
            profile = vm_profile(name) if self._source.uses_vm_identity else load_profile(self._secret, name)
            if self._clients is None or self._clients.profile != profile:
                self._clients = Clients(profile, self._source.endpoint, self._connections)
            return self._clients


def _own_region(region: str | None) -> str:
    advice = "Give the credentials a `region` that the tenancy subscribes to, or the source its `regions`."
    if not region:
        raise BadCredentials("the credentials name no region in which to ask for the others", advice=advice)
    try:
        return checked_region(region)
    except ValueError as error:
        raise BadCredentials(f"in the credentials, {error}", advice=advice) from None


def _regions(api: Api) -> tuple[str, ...]:
    ready = {resource["regionName"] for resource in api.subscriptions() if resource["status"] == "READY"}
    if not ready:
        raise Malformed("the tenancy has no region, not even its home", operation=REGIONS.name)
    return tuple(sorted(ready))


def _compartments(api: Api, source: OciSource) -> tuple[str, ...]:
    # OCI lists a subtree only from the root. ANY, since ACCESSIBLE hides a compartment whose grant was lost.
    resources = api.listing(
        COMPARTMENTS, compartment_id=api.tenancy, compartment_id_in_subtree=True, access_level="ANY"
    )
    paths = compartment_paths(api.tenancy, resources)
    if missing := [root for root in source.compartments if root not in paths]:
        raise Denied(
            f"the credentials' tenancy has no compartment {missing[0]}",
            advice="Correct `compartments`, or use the credentials of its tenancy.",
            operation=COMPARTMENTS.name,
        )
    live = {
        resource["id"]
        for resource in resources
        if resource["lifecycleState"] == "ACTIVE" and resource["name"] != _LOCKED
    }
    below = {id for root in source.compartments for id in compartment_paths(root, resources)} & {
        *live,
        api.tenancy,
    }
    return tuple(sorted(id for id in below if source.admits(id, paths[id], paths[id].rpartition("/")[2])))


class OciReader(Reader):
    def __init__(
        self, api: Api, scope: Scope, caller: Caller, catalogue: Catalogue, lookups: Lookups
    ) -> None:
        self._api = api
        self._scope = scope
        self._caller = caller
        self._catalogue = catalogue
        self._described = Shared(caller)
        self._nesting = Nesting(api, caller, scope.account)
        self._lookups = lookups
        self._pools = PoolLookups(api, caller, scope.account)
        self._machines = Machines(scope, caller, catalogue, lookups, self._pools, self._nesting)

    def list_clusters(self) -> list[Listed | FailedListing]:
        return [each for listing in self._caller.map(self._list, KINDS) for each in listing]

    def _list(self, kind: str) -> Sequence[Listed | FailedListing]:
        try:
            clusters = self._nesting.listing(kind)
        except CloudError as error:
            return [FailedListing((kind,), KINDS[kind], error)]
        return [
            Listed(
                record_id(each.resource["id"]), each.resource.get("displayName"), each, is_dead(each.resource)
            )
            for each in clusters
        ]

    def selects(self, listed: Listed, source: Source) -> bool:
        assert isinstance(source, OciSource)
        kind, resource = listed.raw
        fields = filter_fields(kind, resource)
        failed = [filter for filter in source.all_filters if not filter.passes(fields)]
        undecided = all(f.name in _DESCRIBED_FIELDS and fields[f.name] is None for f in failed)
        if not failed or not undecided or kind == COMPUTE_CLUSTER:
            return not failed
        described = self._described.get(listed.id, partial(self._api.described, kind, resource))
        return all(filter.passes(filter_fields(kind, described)) for filter in failed)

    def read_cluster(self, listed: Listed, known: Known) -> ClusterRead:
        kind, summary = listed.raw
        with_instances = kind != COMPUTE_CLUSTER
        known_nodes = list(islice(known.nodes(listed.id), 1))  # A cluster's nodes usually share a subnet.
        if known_nodes or summary.get("size"):  # With no node, a refused look-up would hide nothing.
            self._lookups.start(known_nodes, with_instances=with_instances)
        fabrics = self._lookups.fabrics() if kind == MEMORY_CLUSTER else None
        members = self._nesting.members(listed.raw)
        self._machines.listed_by.update((member["id"], listed.id) for member in members)
        # After the members, so that nodes which a scale-down removed are never set against the old size.
        resource = self._api.described(kind, summary)
        if is_dead(resource):
            raise Gone("the cluster has been deleted")
        live = [member for member in members if not is_dead(member)]
        if live and (kind == COMPUTE_CLUSTER or holds_memory_clusters(resource)):
            live = self._nesting.own_members(listed.raw, live, known)
        pools = self._caller.start(partial(self._pools_in, listed, live, known))
        sightings = self._lookups.sightings(live, with_instances=with_instances)
        cluster = cluster_record(
            self._scope,
            kind,
            resource,
            self._caller.result(fabrics) if fabrics else {},
            known.cluster(listed.id),
        )
        subgroups = Subgroups(cluster, live, found, known) if (found := self._caller.result(pools)) else None
        rack, nodes = resource if kind == MEMORY_CLUSTER else None, []
        for seen in sightings:
            id = seen.member["id"]
            place = place_in(cluster, subgroups.names[id] if subgroups else DEFAULT_GROUP)
            nodes.append(node_record(seen, place, known.node(record_id(id)), self._catalogue, rack))
        whole = group_record(
            cluster, resource, nodes, known.group(f"{cluster.id}/{DEFAULT_GROUP}"), self._catalogue
        )
        groups = subgroups.groups(nodes, members, self._catalogue) if subgroups else []
        self._machines.clusters_read.add(cluster.id)
        dead = frozenset(record_id(member["id"]) for member in members if is_dead(member))
        return ClusterRead(cluster, groups or [whole], nodes, dead, undivided=whole if groups else None)

    def _pools_in(self, listed: Listed, instances: list[Json], known: Known) -> Pools | None:
        if listed.raw.kind != COMPUTE_CLUSTER:
            return None
        pools = self._pools.pools(
            instances, {id for each in known.groups(listed.id) for id in pool_ids(each)}
        )
        return None if pools == Pools({}, {}) else pools

    def list_machines(self) -> list[Machine]:
        return self._machines.listing()

    def read_machines(self, machines: Sequence[Machine], known: Known) -> list[ClusterRead]:
        return self._machines.read(machines, known)

    def list_reservations(self, operation: Operation) -> list[Reservation]:
        found = self._api.reservations(self._scope.account)
        return [each for one in found for each in reservation_records(self._scope, one, self._catalogue)]
