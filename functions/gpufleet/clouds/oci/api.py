"""The calls to OCI in one region. Each gives the whole answer as OCI's own JSON, or a `CloudError`."""

from sys import intern
from typing import Any

from gpufleet.adapter.caller import Caller, Operation
from gpufleet.clouds.oci import permissions as may
from gpufleet.clouds.oci.clients import Clients, send
from gpufleet.clouds.oci.rows import COMPUTE_CLUSTER, MEMORY_CLUSTER, NETWORK, Row
from gpufleet.support.failures import Malformed

PAGE_SIZE = 1000
_COMPUTE = "core.ComputeClient"
_MANAGEMENT = "core.ComputeManagementClient"
_IDENTITY = "identity.IdentityClient"
_OPERATIONS = {
    may.LIST_MEMORY_CLUSTERS: (_COMPUTE, "list_compute_gpu_memory_clusters"),
    may.GET_MEMORY_CLUSTER: (_COMPUTE, "get_compute_gpu_memory_cluster"),
    may.MEMORY_CLUSTER_MEMBERS: (_COMPUTE, "list_compute_gpu_memory_cluster_instances"),
    may.LIST_COMPUTE_CLUSTERS: (_COMPUTE, "list_compute_clusters"),
    may.COMPUTE_CLUSTER_MEMBERS: (_COMPUTE, "list_instances"),
    may.LIST_NETWORKS: (_MANAGEMENT, "list_cluster_networks"),
    may.GET_NETWORK: (_MANAGEMENT, "get_cluster_network"),
    may.NETWORK_MEMBERS: (_MANAGEMENT, "list_cluster_network_instances"),
    may.INSTANCES: (_COMPUTE, "list_instances"),
    may.HOSTS: (_COMPUTE, "list_compute_hosts"),
    may.FABRICS: (_COMPUTE, "list_compute_gpu_memory_fabrics"),
    may.MAINTENANCE: (_COMPUTE, "list_instance_maintenance_events"),
    may.ATTACHMENTS: (_COMPUTE, "list_vnic_attachments"),
    may.PRIVATE_IPS: ("core.VirtualNetworkClient", "list_private_ips"),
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
    *("metadata", "extendedMetadata", "ipxeScript"),
    *(
        "agentConfig",
        "availabilityConfig",
        "instanceOptions",
        "launchOptions",
        "platformConfig",
        "sourceDetails",
    ),
}


class Api:
    def __init__(self, clients: Clients, region: str, calls: Caller) -> None:
        self.tenancy = clients.profile.tenancy
        self._clients = clients
        self._region = region
        self._calls = calls

    def clusters(self, kind: str, compartment: str, **filters: str) -> list[Row]:
        return self.rows(_LISTINGS[kind], compartment_id=compartment, **filters)

    def members(self, kind: str, id: str, compartment: str) -> list[Row]:
        if kind == MEMORY_CLUSTER:
            return self.rows(may.MEMORY_CLUSTER_MEMBERS, compute_gpu_memory_cluster_id=id)
        if kind == NETWORK:
            return self.rows(may.NETWORK_MEMBERS, compartment_id=compartment, cluster_network_id=id)
        return self.rows(may.COMPUTE_CLUSTER_MEMBERS, compartment_id=compartment, compute_cluster_id=id)

    def described(self, kind: str, summary: Row) -> Row:
        """All that OCI says of a listed cluster. A compute cluster's summary has that already."""
        if kind == MEMORY_CLUSTER:
            return self._one(may.GET_MEMORY_CLUSTER, compute_gpu_memory_cluster_id=summary["id"])
        if kind == NETWORK:
            return self._one(may.GET_NETWORK, cluster_network_id=summary["id"])
        return summary

    def subscriptions(self) -> list[Row]:
        """The one listing that has no pages."""

        def request() -> list[Row]:
            return _rows(self._send(may.REGIONS, tenancy_id=self.tenancy).data, "regionName")

        return self._calls.call(may.REGIONS, request)

    def rows(self, call: Operation, **arguments: Any) -> list[Row]:
        """Only the header ends a listing: a short page may have a successor, and the last may be empty."""

        def page(token: str | None) -> tuple[list[Row], str | None]:
            reply = self._send(call, **arguments, limit=PAGE_SIZE, page=token)
            return _rows(reply.data, "id"), reply.headers.get("opc-next-page")

        return self._calls.pages(call, page)

    def _one(self, call: Operation, **arguments: str) -> Row:
        return self._calls.call(call, lambda: _row(self._send(call, **arguments).data, "id"))

    def _send(self, call: Operation, **arguments: Any) -> Any:
        client, operation = _OPERATIONS[call]
        return send(getattr(self._clients.get(client, self._region), operation), arguments)


def _rows(body: Any, key: str) -> list[Row]:
    """Older calls answer with an array, and newer ones with a collection."""
    items = body.get("items") if isinstance(body, dict) else body
    if not isinstance(items, list):
        raise Malformed("the reply is not a JSON listing")
    return [_row(item, key) for item in items]


def _row(item: Any, key: str) -> Row:
    if not isinstance(item, dict) or not isinstance(item.get(key), str) or not item[key]:
        raise Malformed(f"the reply holds something other than a resource with its {key}")
    # Most values repeat from row to row, and a large scope holds a hundred thousand rows.
    return {
        name: intern(value) if type(value) is str else value
        for name, value in item.items()
        if value is not None and name not in _DROPPED
    }
