"""What Oracle Cloud says beyond the shared columns. Free-form and defined tags are in `labels`."""

from typing import Literal

from pydantic import Field

from gpufleet_schemas.base import Labels, Model, Names, Quantity, Text, Time


class OciFabric(Model):
    """A GPU memory fabric: the rack whose hosts share an NVLink domain."""

    name: Text = None
    state: Text = None
    health: Text = None
    total_host_count: int | None = None
    hpc_island_id: Text = None
    network_block_id: Text = None
    local_block_id: Text = None
    current_firmware_bundle_id: Text = None
    target_firmware_bundle_id: Text = None
    firmware_update_state: Text = None


class OciCluster(Model):
    cloud: Literal["oci"] = "oci"
    compute_cluster_id: Text = None
    gpu_memory_fabric_id: Text = None
    instance_configuration_id: Text = None
    size: int | None = None
    """A GPU memory cluster's instances, running or launching."""
    private_ip_ids: Names = ()
    hpc_island_id: Text = None
    network_block_ids: Names = ()
    system_tags: Labels = Field(default_factory=dict)
    """Keyed by `namespace.key`."""
    fabric: OciFabric | None = None


class OciGroup(Model):
    cloud: Literal["oci"] = "oci"
    instance_configuration_id: Text = None
    instance_pool_ids: Names = ()
    node_pool_ids: Names = ()
    target_size: int | None = None
    is_upsize_enabled: bool | None = None
    is_downsize_enabled: bool | None = None


class OciHost(Model):
    """The bare metal host under an instance."""

    state: Text = None
    health: Text = None
    has_impacted_components: bool | None = None
    host_group_id: Text = None
    hpc_island_id: Text = None
    network_block_id: Text = None
    local_block_id: Text = None


class OciMaintenanceEvent(Model):
    id: Text = None
    state: Text = None
    category: Text = None
    reason: Text = None
    action: Text = None
    window_starts_at: Time | None = None
    hard_due_at: Time | None = None
    can_reschedule: bool | None = None


class OciNode(Model):
    cloud: Literal["oci"] = "oci"
    compartment_id: Text = None
    """The instance's own compartment, which may not be its cluster's."""
    fault_domain: Text = None
    instance_configuration_id: Text = None
    capacity_reservation_id: Text = None
    gpu_description: Text = None
    ocpus: Quantity | None = None
    memory_gb: Quantity | None = None
    reboot_due_at: Time | None = None
    system_tags: Labels = Field(default_factory=dict)
    vnic_id: Text = None
    subnet_id: Text = None
    host: OciHost | None = None
    maintenance_events: tuple[OciMaintenanceEvent, ...] = ()
    """Those that are scheduled or under way, by id."""
