"""Every call made to OCI, and the policy statements that allow them."""

from collections.abc import Callable, Sequence, Set
from dataclasses import replace

from gpufleet.adapter.caller import Operation
from gpufleet.clouds.oci.source import OciSource
from gpufleet.model.kinds import MACHINE_KINDS, RESERVATION

_MEMORY_CLUSTERS = "read compute-gpu-memory-clusters"
_NETWORKS = "read cluster-networks and read instance-pools"

LIST_MEMORY_CLUSTERS = Operation("ListComputeGpuMemoryClusters", _MEMORY_CLUSTERS)
GET_MEMORY_CLUSTER = Operation("GetComputeGpuMemoryCluster", _MEMORY_CLUSTERS)
MEMORY_CLUSTER_MEMBERS = Operation("ListComputeGpuMemoryClusterInstances", _MEMORY_CLUSTERS)
LIST_COMPUTE_CLUSTERS = Operation("ListComputeClusters", "read compute-clusters")
COMPUTE_CLUSTER_MEMBERS = Operation(
    "ListInstancesByComputeCluster", "read instances and read compute-clusters"
)
LIST_NETWORKS = Operation("ListClusterNetworks", _NETWORKS)
GET_NETWORK = Operation("GetClusterNetwork", _NETWORKS)
NETWORK_MEMBERS = Operation("ListClusterNetworkInstances", _NETWORKS)
INSTANCES = Operation(
    "ListInstances",
    "read instances",
    supplies=(
        "labels",
        "image_id",
        "purchase_option",
        "reservation_id",
        "maintenance_at",
        "gpu_vendor",
        "gpu_model",
        "gpu_count",
        "gpus_per_node",
        "details.capacity_reservation_id",
        "details.gpu_description",
        "details.ocpus",
        "details.memory_gb",
        "details.reboot_due_at",
        "details.system_tags",
    ),
    blind_spot="nodes that are tagged unhealthy cannot be seen",
    lists_machines=True,
)
_OF_A_POOL = (
    "desired_nodes",
    "state",
    "name",
    "cluster_name",
    "native_state",
    "labels",
    "created_at",
    "details",
)
INSTANCE_POOLS = Operation(
    "ListInstancePools",
    "read instance-pools",
    supplies=_OF_A_POOL,
    blind_spot="instance pools that lose nodes cannot be seen",
)
INSTANCE_POOL_MEMBERS = replace(INSTANCE_POOLS, name="ListInstancePoolInstances")
NODE_POOLS = Operation(
    "ListNodePools",
    "inspect cluster-node-pools",
    supplies=("desired_nodes", "state", "details"),
    blind_spot="OKE node pools that lose nodes cannot be seen",
)
KUBERNETES_CLUSTERS = Operation(
    "ListClusters",
    "inspect clusters",
    supplies=_OF_A_POOL,
    blind_spot="the names and states of OKE clusters cannot be seen",
)
HOSTS = Operation(
    "ListComputeHosts",
    "read compute-bare-metal-hosts in tenancy",
    supplies=("physical_host_id", "fabric_id", "purchase_option", "details.host"),
    blind_spot="hardware failures cannot be seen",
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
    blind_spot="emergency repairs cannot be seen",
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
RESERVATIONS = Operation(
    "ListComputeCapacityReservations",
    "read compute-capacity-reservations",
    supplies=("reservations",),
    blind_spot="capacity reservations cannot be seen",
)
GET_RESERVATION = replace(RESERVATIONS, name="GetComputeCapacityReservation")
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
    INSTANCE_POOLS,
    INSTANCE_POOL_MEMBERS,
    NODE_POOLS,
    KUBERNETES_CLUSTERS,
    HOSTS,
    FABRICS,
    MAINTENANCE,
    ATTACHMENTS,
    PRIVATE_IPS,
    RESERVATIONS,
    GET_RESERVATION,
    COMPARTMENTS,
    REGIONS,
)

# What to do about a refusal, where the grant may not be the whole answer.
ADVICE = {
    LIST_MEMORY_CLUSTERS: (
        f"Grant `{_MEMORY_CLUSTERS}`; `gpufleet policy` prints the whole policy. "
        "A tenancy without Dedicated Capacity has none, and may be refused even so."
    ),
    HOSTS: (
        f"Grant `{HOSTS.grant}`. If OCI still refuses, Oracle's guides grant `use`, which may allow changes. "
        "Only a tenancy with Dedicated Capacity is shown its hosts."
    ),
}


def operations_of(source: OciSource, kinds: Set[str]) -> tuple[Operation, ...]:
    """A machine's owner is found by ruling out the others, so most kinds need most calls."""
    needed = {
        COMPARTMENTS: source.subcompartments,
        REGIONS: not source.regions,
        KUBERNETES_CLUSTERS: not kinds.isdisjoint(MACHINE_KINDS),
        **dict.fromkeys((RESERVATIONS, GET_RESERVATION), RESERVATION in kinds),
    }
    reads_clusters = kinds != {RESERVATION}
    return tuple(operation for operation in OPERATIONS if needed.get(operation, reads_clusters))


def policy(sources: Sequence[OciSource], operations_of: Callable[[OciSource], Sequence[Operation]]) -> str:
    """One statement a line, for a policy in the root compartment."""
    statements = {
        f"Allow {_subject(source)} gpufleet to {_placed(grant, compartment)}"
        for source in sources
        for compartment in source.compartments
        for operation in operations_of(source)
        for grant in operation.grant.split(" and ")
    }
    return "\n".join(sorted(statements))


def _subject(source: OciSource) -> str:
    return "dynamic-group" if source.uses_vm_identity else "group"


def _placed(grant: str, compartment: str) -> str:
    if grant.endswith(" in tenancy"):
        return grant
    is_root = compartment.startswith("ocid1.tenancy.")
    return f"{grant} in tenancy" if is_root else f"{grant} in compartment id {compartment}"
