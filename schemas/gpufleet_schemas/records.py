"""Clusters, groups and nodes, the same on every cloud.

Each list of values is open (`| str`): a later version may add to it.
"""

from typing import Annotated, Literal

from pydantic import Field

from gpufleet_schemas.base import Labels, Model, Names, Quantity, Text, Time
from gpufleet_schemas.details import ClusterDetails, GroupDetails, NodeDetails

NodeState = Literal["provisioning", "ready", "maintenance", "failed", "stopped", "terminating", "unknown"]
ClusterState = Literal["provisioning", "ready", "updating", "failed", "terminating", "unknown"]
ClusterKind = Literal[
    "hyperpod",
    "gpu_memory_cluster",
    "compute_cluster",
    "cluster_network",
    "gpu_cluster",
    "cluster_director",
    "kubernetes",
    "eks",
    "gke",
    "oke",
    "managed_kubernetes",
    "parallelcluster",
    "pcs",
    "slurm",
    "ray",
    "auto_scaling_group",
    "instance_pool",
    "instance_group",
    "unclustered",
]
ReservationState = Literal["scheduled", "active", "ended"]
Role = Literal["compute", "login", "controller"]
PurchaseOption = Literal["on_demand", "spot", "reserved", "flex_start"]


class BaseRecord(Model):
    id: str = Field(min_length=1)
    """Unique across clouds, and never changed."""
    cloud: str
    account: str
    """The scope's account, compartment, folder or project."""
    region: Text = None
    name: Text = None
    pending: Names = ()
    """Optional calls that have yet to answer for this record; the fields they supply may be null or old."""


class Cluster(BaseRecord):
    record_type: Literal["cluster"] = "cluster"
    kind: ClusterKind | str
    native_id: str
    zone: Text = None
    description: Text = None
    state: ClusterState | str
    native_state: Text = None
    state_reason: Text = None
    orchestrator: Text = None
    interconnect: Text = None
    parent_id: Text = None
    labels: Labels = Field(default_factory=dict)
    owner: Text = None
    created_at: Time | None = None
    details: ClusterDetails | None = None


class Group(BaseRecord):
    record_type: Literal["group"] = "group"
    name: str
    cluster_id: str
    cluster_name: Text = None
    state: ClusterState | str | None = None
    """Null where a cloud gives groups no state of their own."""
    role: Role | str | None = None
    machine_type: Text = None
    """Null when the group has no one machine type."""
    gpu_model: Text = None
    gpus_per_node: Quantity | None = None
    desired_nodes: int | None = None
    max_nodes: int | None = None
    purchase_option: PurchaseOption | str | None = None
    dynamic: bool = False
    """An autoscaler sets its size, so nodes that are starting do not make it short."""
    capacity_ends_at: Time | None = None
    details: GroupDetails | None = None


class Node(BaseRecord):
    record_type: Literal["node"] = "node"
    alias_id: Text = None
    """The id the node would get if first seen today, where that differs from the one it keeps."""
    cluster_id: str
    cluster_name: Text = None
    group: str
    role: Role | str | None = None
    instance_id: Text = None
    """The machine. It changes when a slot's node is replaced, and is null while a slot waits for one."""
    zone: Text = None
    state: NodeState | str
    native_state: Text = None
    state_reason: Text = None
    machine_type: Text = None
    gpu_vendor: Text = None
    gpu_model: Text = None
    gpu_count: Quantity | None = None
    """0 for a CPU node, null for an unrecognised machine type. May be fractional."""
    gpu_memory_mib: int | None = None
    """Per device."""
    hostname: Text = None
    private_ip: Text = None
    purchase_option: PurchaseOption | str | None = None
    reservation_id: Text = None
    """The `id` of the reservation that it uses."""
    dynamic: bool = False
    """An autoscaler may remove this node at will."""
    image_id: Text = None
    fabric_id: Text = None
    physical_host_id: Text = None
    maintenance_at: Time | None = None
    labels: Labels = Field(default_factory=dict)
    owner: Text = None
    launched_at: Time | None = None
    details: NodeDetails | None = None


class Reservation(Model):
    """Capacity that is held, and paid for, whether or not machines use it. It is no `Record`."""

    id: str = Field(min_length=1)
    """Unique across clouds, and never changed."""
    cloud: str
    account: str
    region: Text = None
    zone: Text = None
    name: Text = None
    kind: str
    """What its cloud calls it, such as `capacity_block` or `training_plan`."""
    native_id: str
    state: ReservationState | str
    machine_type: Text = None
    gpu_model: Text = None
    gpus_per_node: Quantity | None = None
    reserved_nodes: int | None = None
    used_nodes: int | None = None
    """In any account that it is shared with. Null where the cloud does not say."""
    starts_at: Time | None = None
    ends_at: Time | None = None
    labels: Labels = Field(default_factory=dict)
    owner: Text = None


Record = Annotated[Cluster | Group | Node, Field(discriminator="record_type")]
