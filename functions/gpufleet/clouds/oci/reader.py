"""Finds a source's scopes, and reads each one: a compartment in a region."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from functools import partial
from itertools import islice
from typing import Any

from gpufleet.adapter.caller import Caller, Operation, Shared
from gpufleet.adapter.catalogue import Catalogue
from gpufleet.adapter.interface import ClusterRead, Listed, Reader, Session
from gpufleet.adapter.last_known import Known
from gpufleet.adapter.source import Source
from gpufleet.clouds.oci.api import Api, Clients
from gpufleet.clouds.oci.auth import load_profile
from gpufleet.clouds.oci.normalize import (
    COMPUTE_CLUSTER,
    KINDS,
    MEMORY_CLUSTER,
    NETWORK,
    Json,
    Summary,
    is_dead,
    record_id,
)
from gpufleet.clouds.oci.normalize.clusters import (
    cluster_record,
    filter_fields,
    group_id,
    group_record,
    holds_memory_clusters,
    parent_of,
)
from gpufleet.clouds.oci.normalize.membership import InnerClusters, compartment_paths
from gpufleet.clouds.oci.normalize.nodes import INDEXES, Index, Sightings, node_record, sightings_of
from gpufleet.clouds.oci.permissions import (
    ATTACHMENTS,
    COMPARTMENTS,
    FABRICS,
    HOSTS,
    INSTANCES,
    MAINTENANCE,
    PRIVATE_IPS,
    REGIONS,
)
from gpufleet.clouds.oci.source import OciSource, checked_region
from gpufleet.model.scope import Scope
from gpufleet.support.failures import BadCredentials, CloudError, Denied, Gone, Malformed, OutOfTime
from gpufleet.support.threads import start_each
from gpufleet_schemas import Node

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
        self._lock = threading.Lock()

    def scopes(self, caller: Caller) -> list[Scope]:
        source = self._source
        compartments, regions = source.compartments, source.regions
        if source.discovers:
            clients = self._current_clients()
            api = Api(clients, regions[0] if regions else _own_region(clients.profile.region), caller)
            regions = regions or _regions(api)
            compartments = _compartments(api, source) if source.subcompartments else compartments
        return [
            Scope(source.cloud, compartment, region) for compartment in compartments for region in regions
        ]

    def reader(self, scope: Scope, caller: Caller, catalogue: Catalogue) -> Reader:
        return OciReader(Api(self._current_clients(), str(scope.region), caller), scope, caller, catalogue)

    def _current_clients(self) -> Clients:
        """Files are read each time, so that a rotated key or a renewed token is used at once."""
        with self._lock:
            profile = load_profile(self._secret, self._source.profile)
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
    def __init__(self, api: Api, scope: Scope, caller: Caller, catalogue: Catalogue) -> None:
        self._api = api
        self._scope = scope
        self._caller = caller
        self._catalogue = catalogue
        self._described = Shared(caller)
        self._nesting = _Nesting(api, caller, scope.account)
        self._lookups = _Lookups(api, caller, scope.account)

    def list_clusters(self) -> list[Listed]:
        listings = self._caller.map(lambda kind: self._api.clusters(kind, self._scope.account), KINDS)
        return [
            Listed(
                record_id(resource["id"]),
                resource.get("displayName"),
                Summary(kind, resource),
                is_dead(resource),
            )
            for kind, resources in zip(KINDS, listings, strict=True)
            for resource in resources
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
        known_nodes = list(islice(known.nodes(listed.id), 1))  # a cluster's nodes usually share a subnet
        if with_instances or known_nodes:  # a compute cluster often has no node of its own
            self._lookups.start(known_nodes, with_instances=with_instances)
        fabrics = self._lookups.fabrics() if kind == MEMORY_CLUSTER else None
        members = self._nesting.members(listed.raw)
        # After the members, so that nodes which a scale-down removed are never set against the old size.
        resource = self._api.described(kind, summary)
        if is_dead(resource):
            raise Gone("the cluster has been deleted")
        live = [member for member in members if not is_dead(member)]
        if live and (kind == COMPUTE_CLUSTER or holds_memory_clusters(resource)):
            live = self._nesting.own_members(listed.raw, live, known)
        sightings = self._lookups.sightings(live, with_instances=with_instances) if live else []
        cluster = cluster_record(
            self._scope,
            kind,
            resource,
            self._caller.result(fabrics) if fabrics else {},
            known.cluster(listed.id),
        )
        fabric_id = resource.get("gpuMemoryFabricId")
        nodes = [
            node_record(seen, cluster, fabric_id, known.node(record_id(seen.member["id"])), self._catalogue)
            for seen in sightings
        ]
        group = group_record(cluster, resource, nodes, known.group(group_id(cluster)), self._catalogue)
        dead = frozenset(record_id(member["id"]) for member in members if is_dead(member))
        return ClusterRead(cluster, [group], nodes, dead)


class _Nesting:
    """Gives each instance one cluster, the innermost, though the clusters around that one list it too.

    An outer cluster takes a new instance only when every inner member list, read after its own, lacks it.
    It never takes one known to be another's. Filters play no part, and in doubt the outer one is unreadable.
    """

    def __init__(self, api: Api, caller: Caller, compartment: str) -> None:
        self._api = api
        self._caller = caller
        self._compartment = compartment
        self._shared = Shared(caller)

    def members(self, cluster: Summary) -> list[Json]:
        """All that the cluster lists, read once for it and the cluster around it."""
        return self._shared.get(cluster.resource["id"], partial(self._members_now, cluster))

    def own_members(self, outer: Summary, listed: list[Json], known: Known) -> list[Json]:
        outer_id = outer.resource["id"]
        inside = {"compute_cluster_id": outer_id} if outer.kind == COMPUTE_CLUSTER else {}
        clusters = self._clusters(MEMORY_CLUSTER, **inside)
        inner = self._read(clusters, self.members)
        kept, new = [], []
        for instance in listed:
            before = known.node(record_id(instance["id"]))
            if before is None:
                new.append(instance)
            elif before.cluster_id == record_id(outer_id) and instance["id"] not in inner.members:
                kept.append(instance)
        if all(map(inner.may_own, new)):
            return kept
        # The shared member lists may be older than `listed`, so newcomers, which are rare, get fresh ones.
        inner = self._read([*clusters, *self._networks_in(outer)], self._members_now)
        new = [instance for instance in new if not inner.may_own(instance)]
        if new and inner.unread:
            id, error = min(inner.unread.items())
            cause = f"its new instances may belong to {id}, which cannot be read: {error.cause}"
            raise type(error)(cause, advice=error.advice, operation=error.operation)
        return kept + new

    def _networks_in(self, outer: Summary) -> list[Summary]:
        listed = self._clusters(NETWORK) if outer.kind == COMPUTE_CLUSTER else []
        live = [network for network in listed if not is_dead(network.resource)]
        described = self._caller.map(lambda network: self._api.described(*network), live)
        return [
            Summary(NETWORK, resource)
            for resource in described
            if parent_of(resource) == outer.resource["id"]
        ]

    def _read(self, clusters: list[Summary], members_of: Callable[[Summary], list[Json]]) -> InnerClusters:
        futures = start_each(
            lambda c: [] if is_dead(c.resource) else members_of(c), clusters, self._caller.concurrency
        )
        # Half the time left, so that a list that hangs does not take the outer cluster with it.
        wait(futures, self._caller.remaining / 2)
        inner = InnerClusters()
        for cluster, future in zip(clusters, futures, strict=True):
            error = future.exception() if future.done() else OutOfTime("no answer came in time")
            if isinstance(error, CloudError):
                future.cancel()
                inner.unread[cluster.resource["id"]] = error
            else:
                inner.members.update(member["id"] for member in future.result())
                inner.read.add(cluster.resource["id"])
        return inner

    def _clusters(self, kind: str, **filters: str) -> list[Summary]:
        return [
            Summary(kind, resource) for resource in self._api.clusters(kind, self._compartment, **filters)
        ]

    def _members_now(self, cluster: Summary) -> list[Json]:
        return self._api.members(cluster.kind, cluster.resource["id"], self._compartment)


class _Lookups:
    """The optional listings that fill in nodes and clusters. Each is made once per read, never per node."""

    def __init__(self, api: Api, caller: Caller, compartment: str) -> None:
        self._api = api
        self._caller = caller
        self._compartment = compartment
        self._shared = Shared(caller)

    def start(self, known: list[Node], *, with_instances: bool) -> None:
        """Begin what the members will most likely need, so that it overlaps their listing."""
        for subnet in {getattr(node.details, "subnet_id", None) for node in known} - {None}:
            self._start(PRIVATE_IPS, subnet_id=subnet)
        self._start_in(self._compartment, with_instances)
        self._hosts()

    def fabrics(self) -> Future[Index | None]:
        return self._start(FABRICS, compartment_id=self._api.tenancy)

    def sightings(self, members: list[Json], *, with_instances: bool) -> list[Sightings]:
        """What the listings say of each member. Without `with_instances`, members are whole instances."""
        homes = [member.get("compartmentId") or self._compartment for member in members]
        started = {home: self._start_in(home, with_instances) for home in set(homes)}
        attached = {home: self._caller.result(futures[ATTACHMENTS]) for home, futures in started.items()}
        vnics = [(attached[home] or {}).get(m["id"]) for m, home in zip(members, homes, strict=True)]
        subnets = self._subnets(vnic.get("subnetId") for vnic in vnics if vnic)
        hosts = self._caller.result(self._hosts())
        found = {
            home: {HOSTS: hosts}
            | {operation: self._caller.result(future) for operation, future in futures.items()}
            for home, futures in started.items()
        }
        return [
            sightings_of(member, found[home], vnic, subnets)
            for member, home, vnic in zip(members, homes, vnics, strict=True)
        ]

    def _subnets(self, ids: Iterable[str | None]) -> dict[str, Index | None]:
        started = {id: self._start(PRIVATE_IPS, subnet_id=id) for id in set(ids) if id}
        return {id: self._caller.result(future) for id, future in started.items()}

    def _start_in(self, compartment: str, with_instances: bool) -> dict[Operation, Future[Index | None]]:
        wanted = (ATTACHMENTS, INSTANCES, MAINTENANCE) if with_instances else (ATTACHMENTS, MAINTENANCE)
        return {operation: self._start(operation, compartment_id=compartment) for operation in wanted}

    def _hosts(self) -> Future[Index | None]:
        return self._start(HOSTS, compartment_id=self._api.tenancy, compute_host_in_subtree=True)

    def _start(self, operation: Operation, **arguments: Any) -> Future[Index | None]:
        def fetch() -> Index | None:
            return self._caller.optional(
                operation, lambda: INDEXES[operation](self._api.listing(operation, **arguments))
            )

        return self._shared.start((operation.name, *arguments.values()), fetch)
