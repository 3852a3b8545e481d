"""Every call made to OCI, and the policy statements that allow them."""

from collections.abc import Sequence

from gpufleet.adapter.caller import Operation
from gpufleet.clouds.oci.source import OciSource

_MEMORY_CLUSTERS = "read compute-gpu-memory-clusters"

LIST_MEMORY_CLUSTERS = Operation("ListComputeGpuMemoryClusters", _MEMORY_CLUSTERS)
GET_MEMORY_CLUSTER = Operation("GetComputeGpuMemoryCluster", _MEMORY_CLUSTERS)
MEMORY_CLUSTER_MEMBERS = Operation("ListComputeGpuMemoryClusterInstances", _MEMORY_CLUSTERS)
LIST_COMPUTE_CLUSTERS = Operation("ListComputeClusters", "read compute-clusters")
COMPUTE_CLUSTER_MEMBERS = Operation(
    "ListInstancesByComputeCluster", "read instances and read compute-clusters"
)
LIST_NETWORKS = Operation("ListClusterNetworks", "read cluster-networks")
GET_NETWORK = Operation("GetClusterNetwork", "read cluster-networks")
NETWORK_MEMBERS = Operation("ListClusterNetworkInstances", "read cluster-networks and read instance-pools")
INSTANCES = Operation(
    "ListInstances",
    "read instances",
    supplies=(
        "labels",
        "image_id",
        "purchase_option",
        "maintenance_at",
        "gpu_count",
        "gpus_per_node",
        "details.capacity_reservation_id",
        "details.gpu_description",
        "details.ocpus",
        "details.memory_gb",
        "details.reboot_due_at",
        "details.system_tags",
    ),
)
HOSTS = Operation(
    "ListComputeHosts",
    "read compute-bare-metal-hosts in tenancy",
    supplies=("physical_host_id", "fabric_id", "details.host"),
)
FABRICS = Operation(
    "ListComputeGpuMemoryFabrics",
    "read compute-gpu-memory-fabrics in tenancy",
    supplies=("state_reason", "details.fabric"),
)
MAINTENANCE = Operation(
    "ListInstanceMaintenanceEvents",
    "read instances",
    supplies=("maintenance_at", "details.maintenance_events"),
)
ATTACHMENTS = Operation(
    "ListVnicAttachments",
    "inspect vnic-attachments and read instances",
    supplies=("private_ip", "hostname", "details.vnic_id", "details.subnet_id"),
)
# In the tenancy, since a subnet usually lives in a compartment of its own.
PRIVATE_IPS = Operation(
    "ListPrivateIps", "inspect private-ips in tenancy", supplies=("private_ip", "hostname")
)
COMPARTMENTS = Operation("ListCompartments", "inspect compartments in tenancy", discovery=True)
REGIONS = Operation("ListRegionSubscriptions", "inspect tenancies in tenancy", discovery=True)

OPERATIONS = (
    LIST_MEMORY_CLUSTERS,
    GET_MEMORY_CLUSTER,
    MEMORY_CLUSTER_MEMBERS,
    LIST_COMPUTE_CLUSTERS,
    COMPUTE_CLUSTER_MEMBERS,
    LIST_NETWORKS,
    GET_NETWORK,
    NETWORK_MEMBERS,
    INSTANCES,
    HOSTS,
    FABRICS,
    MAINTENANCE,
    ATTACHMENTS,
    PRIVATE_IPS,
    COMPARTMENTS,
    REGIONS,
)


def operations_of(source: OciSource) -> tuple[Operation, ...]:
    needed = {COMPARTMENTS: source.subcompartments, REGIONS: not source.regions}
    return tuple(operation for operation in OPERATIONS if needed.get(operation, True))


def policy(sources: Sequence[OciSource]) -> str:
    """One statement a line, for a policy in the root compartment."""
    statements = {
        f"Allow group gpufleet to {_placed(grant, compartment)}"
        for source in sources
        for compartment in source.compartments
        for operation in operations_of(source)
        for grant in operation.grant.split(" and ")
    }
    return "\n".join(sorted(statements))


def _placed(grant: str, compartment: str) -> str:
    if grant.endswith(" in tenancy"):
        return grant
    is_root = compartment.startswith("ocid1.tenancy.")
    return f"{grant} in tenancy" if is_root else f"{grant} in compartment id {compartment}"
