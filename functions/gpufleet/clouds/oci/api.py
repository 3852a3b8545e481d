"""OCI's calls through its SDK, and the sorting of their errors."""

import threading
from functools import partial
from importlib import import_module
from sys import intern
from typing import Any

import oci

from gpufleet.adapter.caller import CALL_TIMEOUT_SECONDS, Caller, Operation
from gpufleet.clouds.oci import permissions as may
from gpufleet.clouds.oci.auth import Profile, refused_certificate, signer_of, trusted_authorities
from gpufleet.clouds.oci.normalize import COMPUTE_CLUSTER, MEMORY_CLUSTER, NETWORK, Json, by_id, is_dead
from gpufleet.clouds.oci.source import region_hint
from gpufleet.support.failures import (
    BadCredentials,
    Denied,
    Malformed,
    Meaning,
    Unavailable,
    error_for_status,
)

PAGE_SIZE = 100  # The compute listings allow no more.
_COMPUTE = "core.ComputeClient"
_MANAGEMENT = "core.ComputeManagementClient"
_KUBERNETES = "container_engine.ContainerEngineClient"
_IDENTITY = "identity.IdentityClient"
_METHODS = {
    may.LIST_MEMORY_CLUSTERS: (_COMPUTE, "list_compute_gpu_memory_clusters"),
    may.GET_MEMORY_CLUSTER: (_COMPUTE, "get_compute_gpu_memory_cluster"),
    may.MEMORY_CLUSTER_MEMBERS: (_COMPUTE, "list_compute_gpu_memory_cluster_instances"),
    may.LIST_COMPUTE_CLUSTERS: (_COMPUTE, "list_compute_clusters"),
    may.COMPUTE_CLUSTER_MEMBERS: (_COMPUTE, "list_instances"),
    may.LIST_NETWORKS: (_MANAGEMENT, "list_cluster_networks"),
    may.GET_NETWORK: (_MANAGEMENT, "get_cluster_network"),
    may.NETWORK_MEMBERS: (_MANAGEMENT, "list_cluster_network_instances"),
    may.INSTANCES: (_COMPUTE, "list_instances"),
    may.INSTANCE_POOLS: (_MANAGEMENT, "list_instance_pools"),
    may.INSTANCE_POOL_MEMBERS: (_MANAGEMENT, "list_instance_pool_instances"),
    may.NODE_POOLS: (_KUBERNETES, "list_node_pools"),
    may.KUBERNETES_CLUSTERS: (_KUBERNETES, "list_clusters"),
    may.HOSTS: (_COMPUTE, "list_compute_hosts"),
    may.FABRICS: (_COMPUTE, "list_compute_gpu_memory_fabrics"),
    may.MAINTENANCE: (_COMPUTE, "list_instance_maintenance_events"),
    may.ATTACHMENTS: (_COMPUTE, "list_vnic_attachments"),
    may.PRIVATE_IPS: ("core.VirtualNetworkClient", "list_private_ips"),
    may.RESERVATIONS: (_COMPUTE, "list_compute_capacity_reservations"),
    may.GET_RESERVATION: (_COMPUTE, "get_compute_capacity_reservation"),
    may.COMPARTMENTS: (_IDENTITY, "list_compartments"),
    may.REGIONS: (_IDENTITY, "list_region_subscriptions"),
}
_LISTINGS = {
    MEMORY_CLUSTER: may.LIST_MEMORY_CLUSTERS,
    COMPUTE_CLUSTER: may.LIST_COMPUTE_CLUSTERS,
    NETWORK: may.LIST_NETWORKS,
}
# An instance's metadata and scripts are dropped with each page, and the bulky parts that nothing reads.
_DROPPED = {
    *("metadata", "extendedMetadata", "ipxeScript", "agentConfig", "availabilityConfig"),
    *("instanceOptions", "launchOptions", "platformConfig", "sourceDetails", "sshPublicKey"),
}
_REFUSED = (
    "Check the key's user and fingerprint, that the tenancy subscribes to this region, "
    "and that this machine's clock is right to five minutes; renew a session token."
)
_SPECIAL_STATUSES: dict[int, Meaning] = {
    401: partial(BadCredentials, advice=_REFUSED),
    404: Denied,  # OCI answers 404 for "forbidden" too, so it never proves a deletion.
    409: Unavailable,
}


class Clients:
    """The SDK's clients for one identity. They give raw JSON, and make no retries of their own."""

    def __init__(self, profile: Profile, endpoint: str | None, connections: int) -> None:
        self.profile = profile
        self._endpoint = endpoint
        self._connections = connections
        # The SDK checks these beside a signer, and loads the key anew for each client that has none.
        self._config = {
            "tenancy": profile.tenancy,
            "user": profile.user,
            "fingerprint": profile.fingerprint,
            "key_content": profile.key,
        }
        self._signer = signer_of(profile, endpoint)
        # The signer of a VM knows where the VM is.
        self.tenancy: str = getattr(self._signer, "tenancy_id", profile.tenancy)
        region = profile.region or getattr(self._signer, "region", None)
        self.region: str | None = oci.regions.REGIONS_SHORT_NAMES.get(str(region).lower(), region)
        self._built: dict[tuple[str, str], Any] = {}
        self._lock = threading.Lock()

    def send(self, operation: Operation, region: str, **arguments: Any) -> Any:
        """The SDK's response, or a `CloudError`."""
        client, method = _METHODS[operation]
        with self._lock:  # Each client is imported and built on first use.
            if (client, region) not in self._built:
                self._built[client, region] = self._build(client, region)
        try:
            return getattr(self._built[client, region], method)(**arguments)
        except oci.exceptions.ServiceError as error:
            # With no code, the message is the raw body.
            cause = f"{error.status} {error.code}: {error.message}" if error.code else f"HTTP {error.status}"
            failure = error_for_status(error.status, cause, _SPECIAL_STATUSES)
            if isinstance(failure, Denied):
                failure.advice = may.ADVICE.get(operation, failure.advice)
            raise failure from None
        except OSError as error:  # The SDK's own transport errors are among these.
            reason = error.args[0] if error.args and isinstance(error.args[0], Exception) else error
            hint = region_hint(region)
            advice = hint and f"The region may be mistyped; {hint}"
            silence = Unavailable(f"no answer from OCI ({type(reason).__name__})", advice=advice)
            raise refused_certificate(error) or silence from None

    def _build(self, name: str, region: str) -> Any:
        package, _, client_class = name.partition(".")
        try:
            client = getattr(import_module(f"oci.{package}"), client_class)(
                # Behind one `endpoint`, only the user agent says which region a request is for.
                {**self._config, "region": region, "additional_user_agent": f"gpufleet region/{region}"},
                signer=self._signer,
                service_endpoint=self._endpoint,
                skip_deserialization=True,
                timeout=CALL_TIMEOUT_SECONDS,
                retry_strategy=oci.retry.NoneRetryStrategy(),
                circuit_breaker_strategy=oci.circuit_breaker.NoCircuitBreakerStrategy(),
            )
        except oci.exceptions.InvalidConfig as error:
            raise BadCredentials(f"the OCI API key has a malformed {', '.join(error.errors)}") from None
        client.base_client.session.verify = trusted_authorities()
        for adapter in client.base_client.session.adapters.values():
            adapter.init_poolmanager(1, self._connections)
        return client


class Api:
    """The calls in one region. Each gives the whole answer as OCI's own JSON, or a `CloudError`."""

    def __init__(self, clients: Clients, region: str, caller: Caller) -> None:
        self.tenancy = clients.tenancy
        self._send = partial(clients.send, region=region)
        self._caller = caller

    def clusters(self, kind: str, compartment: str, **filters: str) -> list[Json]:
        return self.listing(_LISTINGS[kind], compartment_id=compartment, **filters)

    def members(self, kind: str, id: str, compartment: str) -> list[Json]:
        if kind == MEMORY_CLUSTER:
            return self.listing(may.MEMORY_CLUSTER_MEMBERS, compute_gpu_memory_cluster_id=id)
        if kind == NETWORK:
            return self.listing(may.NETWORK_MEMBERS, compartment_id=compartment, cluster_network_id=id)
        return self.listing(may.COMPUTE_CLUSTER_MEMBERS, compartment_id=compartment, compute_cluster_id=id)

    def described(self, kind: str, summary: Json) -> Json:
        """All that OCI says of a listed cluster. A compute cluster's summary has that already."""
        if kind == MEMORY_CLUSTER:
            return self._one(may.GET_MEMORY_CLUSTER, compute_gpu_memory_cluster_id=summary["id"])
        if kind == NETWORK:
            return self._one(may.GET_NETWORK, cluster_network_id=summary["id"])
        return summary

    def reservations(self, compartment: str) -> list[Json]:
        """Only a reservation's description has its shapes."""
        listed = by_id(self.listing(may.RESERVATIONS, compartment_id=compartment))
        live = [id for id, summary in listed.items() if not is_dead(summary)]
        return self._caller.map(lambda id: self._one(may.GET_RESERVATION, capacity_reservation_id=id), live)

    def subscriptions(self) -> list[Json]:
        """The one listing that has no pages."""

        def request() -> list[Json]:
            return _resources(self._send(may.REGIONS, tenancy_id=self.tenancy).data, "regionName")

        return self._caller.call(may.REGIONS, request)

    def listing(self, operation: Operation, **arguments: Any) -> list[Json]:
        """Only the header ends a listing: a short page may have a successor, and the last may be empty."""

        def page(token: str | None) -> tuple[list[Json], str | None]:
            reply = self._send(operation, **arguments, limit=PAGE_SIZE, page=token)
            return _resources(reply.data, "id"), reply.headers.get("opc-next-page")

        return self._caller.pages(operation, page)

    def _one(self, operation: Operation, **arguments: str) -> Json:
        return self._caller.call(operation, lambda: _resource(self._send(operation, **arguments).data, "id"))


def _resources(body: Any, key: str) -> list[Json]:
    """Older calls answer with an array, and newer ones with a collection."""
    items = body.get("items") if isinstance(body, dict) else body
    if not isinstance(items, list):
        raise Malformed("the reply is not a JSON listing")
    return [_resource(item, key) for item in items]


def _resource(item: Any, key: str) -> Json:
    if not isinstance(item, dict) or not isinstance(item.get(key), str) or not item[key]:
        raise Malformed(f"the reply holds something other than a resource with its {key}")
    # Most values repeat, and a large scope holds a hundred thousand resources.
    return {
        name: intern(value) if type(value) is str else value
        for name, value in item.items()
        if value is not None and name not in _DROPPED
    }
