"""What Yandex Cloud says beyond the shared columns."""

from typing import Literal

from gpufleet_schemas.base import Model, Names, Text


class YandexCluster(Model):
    cloud: Literal["yandex"] = "yandex"
    subnets: int | None = None
    """How many InfiniBand subnets the cluster has."""


class YandexGroup(Model):
    cloud: Literal["yandex"] = "yandex"
    folder_id: Text = None
    """The folder of its instance group, which may be another than its GPU cluster's."""
    instance_group_id: Text = None
    node_group_id: Text = None
    """Set for a node group of Managed Kubernetes."""


class YandexVolume(Model):
    """An attached disk or filesystem."""

    id: Text = None
    device_name: Text = None
    mode: Text = None
    auto_delete: bool | None = None
    """Whether a disk is deleted with the instance. Null for a filesystem."""


class YandexLocalDisk(Model):
    device_name: Text = None
    size_bytes: int | None = None
    kms_key_id: Text = None


class YandexInterface(Model):
    index: Text = None
    mac_address: Text = None
    subnet_id: Text = None
    security_group_ids: Names = ()
    ipv4_address: Text = None
    public_ipv4_address: Text = None
    ipv6_address: Text = None
    public_ipv6_address: Text = None
    dns_names: Names = ()


class YandexAffinityRule(Model):
    key: Text = None
    op: Text = None
    values: Names = ()


class YandexNode(Model):
    cloud: Literal["yandex"] = "yandex"
    folder_id: Text = None
    """The instance's own folder. The node's `account` is its cluster's folder, which may be another."""
    description: Text = None
    service_account_id: Text = None
    cores: int | None = None
    core_fraction: int | None = None
    """The guaranteed share of each core, in percent."""
    memory_bytes: int | None = None
    hardware_generation: int | None = None
    pci_topology: Text = None
    secure_boot_template_id: Text = None
    vtpm_enabled: bool | None = None
    boot_disk: YandexVolume | None = None
    secondary_disks: tuple[YandexVolume, ...] = ()
    filesystems: tuple[YandexVolume, ...] = ()
    local_disks: tuple[YandexLocalDisk, ...] = ()
    network_interfaces: tuple[YandexInterface, ...] = ()
    network_type: Text = None
    placement_group_id: Text = None
    placement_group_partition: int | None = None
    host_affinity_rules: tuple[YandexAffinityRule, ...] = ()
    host_group_id: Text = None
    reserved_instance_pool_id: Text = None
    maintenance_policy: Text = None
    maintenance_grace_period_seconds: int | None = None
