"""What Cluster Director and Compute Engine say beyond the shared columns."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from gpufleet_schemas.base import Labels, Model, Names, Text, Time, by_key
from gpufleet_schemas.details.gcp_resources import GcpComputeResource, GcpNetworkResource, GcpStorageResource

_ByKey = AfterValidator(by_key)


class GcpCluster(Model):
    cloud: Literal["gcp"] = "gcp"
    uid: Text = None
    update_time: Time | None = None
    reconciling: bool = False
    network_resources: Annotated[dict[str, GcpNetworkResource], _ByKey] = Field(default_factory=dict)
    storage_resources: Annotated[dict[str, GcpStorageResource], _ByKey] = Field(default_factory=dict)
    compute_resources: Annotated[dict[str, GcpComputeResource], _ByKey] = Field(default_factory=dict)
    partitions: Annotated[dict[str, Names], _ByKey] = Field(default_factory=dict)
    """Each Slurm partition's nodesets."""
    default_partition: Text = None
    prolog_scripts_sha256: Names = ()
    epilog_scripts_sha256: Names = ()
    membership: Text = None
    """`nodes_api` once that API has answered, else `vm_names`; `compute_engine` for one with no Slurm."""
    lookalike_vms: Names = ()
    """VMs that are named like this cluster's nodes but that the nodes API does not list."""


class GcpMount(Model):
    id: str = ""
    local_mount: str = ""


class GcpBootDisk(Model):
    type: Text = None
    size_gb: int | None = None


class GcpServiceAccount(Model):
    email: Text = None
    scopes: Names = ()


class GcpReservation(Model):
    machine_type: Text = None
    accelerator_type: Text = None
    accelerator_count: int | None = None
    count: int | None = None
    deployment_type: Text = None
    delete_at_time: Time | None = None


def _by_mount(mounts: tuple[GcpMount, ...]) -> tuple[GcpMount, ...]:
    return tuple(sorted(mounts, key=lambda mount: (mount.local_mount, mount.id)))


class GcpGroup(Model):
    """A Slurm nodeset, or the login nodes."""

    cloud: Literal["gcp"] = "gcp"
    zone: Text = None
    compute_id: Text = None
    partitions: Names = ()
    max_dynamic_node_count: int | None = None
    reservation_name: Text = None
    reservation: GcpReservation | None = None
    labels: Labels = Field(default_factory=dict)
    boot_disk: GcpBootDisk | None = None
    storage_configs: Annotated[tuple[GcpMount, ...], AfterValidator(_by_mount)] = ()
    service_account: GcpServiceAccount | None = None
    startup_script_sha256: Text = None
    enable_os_login: bool | None = None
    enable_public_ips: bool | None = None
    instances: Names = ()
    """The login VMs that the cluster lists."""


class GcpTopology(Model):
    cluster: Text = None
    """A physical cluster, unrelated to the Cluster Director one."""
    block: Text = None
    subblock: Text = None


class GcpMaintenance(Model):
    type: Text = None
    maintenance_status: Text = None
    maintenance_reasons: Names = ()
    can_reschedule: bool = False
    window_end_time: Time | None = None
    latest_window_start_time: Time | None = None


class GcpSlot(Model):
    """What the nodes API says of a node."""

    state: Text = None
    state_message: Text = None
    slurm_flags: Names = ()
    """Only those about health and power; flags that follow jobs are left out."""
    slurm_reason: Text = None
    slurm_comment: Text = None
    partitions: Names = ()
    instance_group_manager: Text = None


class GcpNode(Model):
    cloud: Literal["gcp"] = "gcp"
    vm_status: Text = None
    accelerator_type: Text = None
    reservation: Text = None
    termination_time: Time | None = None
    topology: GcpTopology | None = None
    maintenance: GcpMaintenance | None = None
    slot: GcpSlot | None = None
