"""What a careful user would write on the OCI SDK: bulk listings, full pages and a pool of threads.

Usage: python benchmarks/rivals/oci.py ENDPOINT SECRET_FILE
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

sys.path.remove(str(Path(__file__).resolve().parent))  # or this file would be imported as the SDK

import oci

COMPARTMENT = "ocid1.compartment.oc1..simulated"


def everything(operation: Any, **arguments: Any) -> list[Any]:
    return list(oci.pagination.list_call_get_all_results(operation, limit=100, **arguments).data)


def inventory(endpoint: str, config: dict[str, str]) -> list[dict[str, Any]]:
    compute = oci.core.ComputeClient(config, service_endpoint=endpoint)
    management = oci.core.ComputeManagementClient(config, service_endpoint=endpoint)
    network = oci.core.VirtualNetworkClient(config, service_endpoint=endpoint)
    here, root = {"compartment_id": COMPARTMENT}, {"compartment_id": config["tenancy"]}

    def memory_cluster(summary: Any) -> tuple[Any, list[Any]]:
        members = everything(
            compute.list_compute_gpu_memory_cluster_instances, compute_gpu_memory_cluster_id=summary.id
        )
        return compute.get_compute_gpu_memory_cluster(summary.id).data, members

    def cluster_network(summary: Any) -> tuple[Any, list[Any]]:
        members = everything(management.list_cluster_network_instances, cluster_network_id=summary.id, **here)
        return management.get_cluster_network(summary.id).data, members

    def compute_cluster(summary: Any) -> tuple[Any, list[Any]]:
        return summary, everything(compute.list_instances, compute_cluster_id=summary.id, **here)

    with ThreadPoolExecutor(10) as pool:  # the size of the SDK's connection pool
        clusters = [
            *pool.map(compute_cluster, everything(compute.list_compute_clusters, **here)),
            *pool.map(cluster_network, everything(management.list_cluster_networks, **here)),
            *pool.map(memory_cluster, everything(compute.list_compute_gpu_memory_clusters, **here)),
        ]
    instances = {row.id: row for row in everything(compute.list_instances, **here)}
    hosts = {row.instance_id: row for row in everything(compute.list_compute_hosts, **root)}
    fabrics = {row.id: row for row in everything(compute.list_compute_gpu_memory_fabrics, **root)}
    events = {row.instance_id: row for row in everything(compute.list_instance_maintenance_events, **here)}
    vnics = {row.instance_id: row for row in everything(compute.list_vnic_attachments, **here)}
    addresses = {
        row.vnic_id: row.ip_address
        for subnet in {vnic.subnet_id for vnic in vnics.values()}
        for row in everything(network.list_private_ips, subnet_id=subnet)
        if row.is_primary
    }
    nodes = {
        member.id: {
            "cluster": cluster,
            "fabric": fabrics.get(getattr(cluster, "gpu_memory_fabric_id", None)),
            "instance": instances[member.id],
            "host": hosts.get(member.id),
            "maintenance": events.get(member.id),
            "private_ip": addresses.get(vnics[member.id].vnic_id) if member.id in vnics else None,
        }
        for cluster, members in clusters
        for member in members
        if instances[member.id].lifecycle_state != "TERMINATED"
    }
    return list(nodes.values())


if __name__ == "__main__":
    print(len(inventory(sys.argv[1], json.loads(Path(sys.argv[2]).read_text()))))
