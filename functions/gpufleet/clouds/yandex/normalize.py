"""Turns GPU clusters, instances and reserved pools into records. Pure."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from yandex.cloud.compute.v1.gpu_cluster_pb2 import GpuCluster
from yandex.cloud.compute.v1.instance_pb2 import AttachedDisk, AttachedLocalDisk, Instance, NetworkInterface
from yandex.cloud.compute.v1.reserved_instance_pool_pb2 import ReservedInstancePool
from yandex.cloud.maintenance.v2.common_pb2 import Maintenance

from gpufleet.adapter.catalogue import Catalogue
from gpufleet.adapter.interface import ClusterRead
from gpufleet.adapter.last_known import Known, shared_or_last
from gpufleet.adapter.owners import Place
from gpufleet.clouds.yandex.permissions import GPU_CLUSTER
from gpufleet.model.kinds import DEFAULT_GROUP
from gpufleet_schemas import Cluster, Group, Node, Reservation
from gpufleet_schemas.details.yandex import YandexCluster, YandexGroup, YandexNode

Fields = dict[str, Any]

CLUSTER_LABEL = "managed-kubernetes-cluster-id"
NODE_GROUP_LABEL = "managed-kubernetes-node-group-id"
_CLUSTER_STATES: dict[str | None, str] = {
    "CREATING": "provisioning",
    "READY": "ready",
    "ERROR": "failed",
    "DELETING": "terminating",
}
_NODE_STATES: dict[str | None, str] = {
    "PROVISIONING": "provisioning",
    "STARTING": "provisioning",
    "RUNNING": "ready",
    "RESTARTING": "maintenance",
    "UPDATING": "maintenance",
    "STOPPING": "stopped",
    "STOPPED": "stopped",
    "ERROR": "failed",
    "CRASHED": "failed",
    "DELETING": "terminating",
}
_POOL_STATES: dict[str | None, str] = {"CREATING": "scheduled", "DELETING": "ended"}
# A group's fields, and the members' fields that they come from.
_SHARED_BY_MEMBERS = ("machine_type", "gpu_model", "gpus_per_node", "purchase_option")


class Notice(NamedTuple):
    """An instance's maintenance that is not over."""

    start: datetime | None = None
    under_way: str | None = None
    """What is being done, once it has begun."""


_NO_NOTICE = Notice()
_DEFAULT: Fields = {"name": DEFAULT_GROUP, "dynamic": False, "details": YandexGroup()}


def notices_in(maintenances: Iterable[Maintenance]) -> dict[str, Notice]:
    """By instance id: the one that is under way, else the next."""
    unfinished = (each for each in maintenances if each.status in (each.SCHEDULED, each.RUNNING))
    notices: dict[str, Notice] = {}
    for each in sorted(unfinished, key=lambda each: (each.status != each.RUNNING, _start(each), each.id)):
        what = each.description or "Maintenance is under way"
        notice = Notice(_start(each), what if each.status == each.RUNNING else None)
        for resource in each.resource_path:
            if resource.type == "compute.instance":
                notices.setdefault(resource.id, notice)
    return notices


def _start(maintenance: Maintenance) -> datetime:
    """An urgent one may never have been scheduled."""
    times = (maintenance.start_scheduled_at, maintenance.started_at)
    start: datetime = next((time for time in times if time.seconds), maintenance.created_at).ToDatetime(UTC)
    return start


def last_notices(cluster_id: str, known: Known) -> Iterator[tuple[str, Notice]]:
    """By instance id. Only a maintenance that is under way gives a node a `state_reason`."""
    for node in known.nodes_with_maintenance(cluster_id):
        yield node.instance_id or "", Notice(node.maintenance_at, node.state_reason)


def record_id(native_id: str) -> str:
    return f"yandex:{native_id}"


def node_group_of(raw: Any) -> str:
    """The ID of the Kubernetes node group of an instance or an instance group, if it has one."""
    return str(raw.labels.get(NODE_GROUP_LABEL, ""))


def normalize(
    folder: str,
    raw: GpuCluster,
    members: Iterable[Instance],
    notices: Mapping[str, Notice],
    node_groups: Mapping[str, Fields],
    catalogue: Catalogue,
    known: Known,
) -> ClusterRead:
    """`node_groups` has the fields of a group for each ID that a member's label names."""
    cluster = _cluster(folder, raw)
    pools = {"": _DEFAULT, **node_groups}
    places = {key: _place(cluster, fields) for key, fields in pools.items()}
    by_pool: dict[str, list[Node]] = {key: [] for key in node_groups or pools}
    for member in members:
        key = node_group_of(member)
        by_pool.setdefault(key, []).append(node(places[key], member, notices, catalogue, raw.id))
    nodes = [each for some in by_pool.values() for each in some]
    return ClusterRead(
        cluster,
        [_group(cluster, pools[key], some, known) for key, some in by_pool.items()],
        nodes,
        undivided=_group(cluster, _DEFAULT, nodes, known) if node_groups else None,
    )


def described(raw: Any, states: Mapping[str | None, str]) -> Fields:
    """The fields of `Cluster` that GPU clusters, instance groups and Kubernetes clusters all have."""
    status = _enum_name(raw, "status")
    return {
        "name": raw.name,
        "description": raw.description,
        "state": states.get(status, "unknown"),
        "native_state": status,
        "labels": dict(raw.labels),
        "created_at": _created(raw),
    }


def _cluster(folder: str, raw: GpuCluster) -> Cluster:
    return Cluster(
        id=record_id(raw.id),
        cloud="yandex",
        account=folder,
        region=_region(raw.zone_id),
        kind=GPU_CLUSTER,
        native_id=raw.id,
        zone=raw.zone_id,
        interconnect=(_enum_name(raw, "interconnect_type") or "").lower(),
        details=YandexCluster(subnets=raw.subnets or None),
        **described(raw, _CLUSTER_STATES),
    )


def _place(cluster: Cluster, group: Fields) -> Place:
    return Place(
        cloud="yandex",
        account=cluster.account,
        region=cluster.region,
        cluster_id=cluster.id,
        cluster_name=cluster.name,
        group=group["name"],
        dynamic=group["dynamic"],
    )


def _group(cluster: Cluster, fields: Fields, nodes: Sequence[Node], known: Known) -> Group:
    id = f"{cluster.id}/{fields['name']}"
    last = known.group(id)
    shared = {field: shared_or_last(nodes, last, field) for field in _SHARED_BY_MEMBERS}
    # A place's `group` is no field of a group.
    place = {name: value for name, value in _place(cluster, fields).items() if name != "group"}
    return Group.model_validate(fields | shared | place | {"id": id, "role": "compute"})


def reservation(folder: str, raw: ReservedInstancePool, catalogue: Catalogue) -> Reservation:
    gpus = catalogue.gpus(raw.platform_id, raw.resources_spec.gpus)
    return Reservation(
        id=record_id(raw.id),
        cloud="yandex",
        account=folder,
        region=_region(raw.zone_id),
        zone=raw.zone_id,
        name=raw.name,
        kind="reserved_instance_pool",
        native_id=raw.id,
        state=_POOL_STATES.get(_enum_name(raw, "status"), "active"),
        machine_type=raw.platform_id,
        gpu_model=gpus["gpu_model"],
        gpus_per_node=gpus["gpu_count"],
        # Slots that are pending or unavailable can run nothing, and are not billed.
        reserved_nodes=max(0, raw.size - raw.slot_stats.pending - raw.slot_stats.unavailable),
        used_nodes=raw.slot_stats.used if raw.HasField("slot_stats") else None,
        starts_at=_created(raw),
        labels=dict(raw.labels),
    )


def node(
    place: Place,
    raw: Instance,
    notices: Mapping[str, Notice],
    catalogue: Catalogue,
    gpu_cluster: str | None = None,
) -> Node:
    notice, pool = notices.get(raw.id, _NO_NOTICE), raw.reserved_instance_pool_id
    status, details = _enum_name(raw, "status"), _node_details(raw)
    state = _NODE_STATES.get(status, "unknown")
    if notice.under_way and state not in ("failed", "terminating"):
        state = "maintenance"
    addresses = (interface.ipv4_address for interface in details.network_interfaces)
    return Node(
        id=record_id(raw.id),
        **{**place, "region": _region(raw.zone_id) or place["region"]},
        name=raw.name,
        role="compute",
        instance_id=raw.id,
        zone=raw.zone_id,
        state=state,
        native_state=status,
        state_reason=notice.under_way if state == "maintenance" else None,
        machine_type=raw.platform_id,
        **catalogue.gpus(raw.platform_id, raw.resources.gpus if raw.HasField("resources") else None),
        # Kubernetes calls a node by its short name. A GPU cluster's nodes have always had the long one.
        hostname=raw.fqdn.partition(".")[0] if node_group_of(raw) and not gpu_cluster else raw.fqdn,
        private_ip=next(filter(None, addresses), None),
        purchase_option=purchase_option(raw),
        reservation_id=record_id(pool) if pool else None,
        fabric_id=gpu_cluster,
        physical_host_id=raw.host_id,
        maintenance_at=notice.start,
        labels=dict(raw.labels),
        launched_at=_created(raw),
        details=details,
    )


def purchase_option(raw: Any) -> str:
    """Of an instance, or an instance group's template."""
    if raw.scheduling_policy.preemptible:
        return "spot"
    return "reserved" if raw.reserved_instance_pool_id else "on_demand"


def _region(zone: str) -> str:
    return zone.rpartition("-")[0]


def _created(raw: Any) -> datetime | None:
    return raw.created_at.ToDatetime(UTC) if raw.HasField("created_at") else None


def _enum_name(message: Any, field: str) -> str | None:
    """None when unspecified, and the number of a value that is newer than the SDK."""
    number = getattr(message, field)
    if not number:
        return None
    value = message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number.get(number)
    return str(value.name if value else number)


def _node_details(raw: Instance) -> YandexNode:
    """This is an allow-list: `metadata` and `application` hold secrets and are never read."""
    resources, placement = raw.resources, raw.placement_policy
    return YandexNode.model_validate(
        _given(
            {
                "folder_id": raw.folder_id,
                "description": raw.description,
                "service_account_id": raw.service_account_id,
                "cores": resources.cores,
                "core_fraction": resources.core_fraction,
                "memory_bytes": resources.memory,
                **_hardware(raw),
                "boot_disk": _disk(raw.boot_disk) if raw.HasField("boot_disk") else None,
                "secondary_disks": _in_order(map(_disk, raw.secondary_disks)),
                "filesystems": _in_order(_volume(each.filesystem_id, each) for each in raw.filesystems),
                "local_disks": _in_order(map(_local_disk, raw.local_disks)),
                "network_interfaces": [
                    _interface(each) for each in sorted(raw.network_interfaces, key=_index)
                ],
                "network_type": _enum_name(raw.network_settings, "type"),
                "placement_group_id": placement.placement_group_id,
                "placement_group_partition": placement.placement_group_partition,
                "host_affinity_rules": _in_order(
                    {"key": rule.key, "op": _enum_name(rule, "op"), "values": sorted(rule.values)}
                    for rule in placement.host_affinity_rules
                ),
                "host_group_id": raw.host_group_id,
                "reserved_instance_pool_id": raw.reserved_instance_pool_id,
                "maintenance_policy": _enum_name(raw, "maintenance_policy"),
                "maintenance_grace_period_seconds": raw.maintenance_grace_period.seconds,
            }
        )
    )


def _given(fields: Fields) -> Fields:
    """Protobuf gives 0 and "" for what is not set. Left out, they are null and cost nothing."""
    return {name: value for name, value in fields.items() if value or value is False}


def _in_order(items: Iterable[Fields]) -> list[Fields]:
    return sorted(items, key=repr)


def _index(interface: NetworkInterface) -> tuple[int, str]:
    """Indexes are numbers in strings: "10" comes after "2"."""
    return len(interface.index), interface.index


def _hardware(raw: Instance) -> Fields:
    hardware = raw.hardware_generation
    if hardware.HasField("legacy_features"):
        return {
            "hardware_generation": 1,
            "pci_topology": _enum_name(hardware.legacy_features, "pci_topology"),
        }
    if hardware.HasField("generation2_features"):
        return {
            "hardware_generation": 2,
            "secure_boot_template_id": hardware.generation2_features.secure_boot_template_id,
            "vtpm_enabled": hardware.generation2_features.vtpm_enabled,
        }
    return {}


def _volume(id: str, attached: Any) -> Fields:
    return {"id": id, "device_name": attached.device_name, "mode": _enum_name(attached, "mode")}


def _disk(disk: AttachedDisk) -> Fields:
    return _volume(disk.disk_id, disk) | {"auto_delete": disk.auto_delete}


def _local_disk(disk: AttachedLocalDisk) -> Fields:
    key = disk.physical_local_disk.kms_key
    return _given({"device_name": disk.device_name, "size_bytes": disk.size, "kms_key_id": key.key_id})


def _interface(interface: NetworkInterface) -> Fields:
    v4, v6 = interface.primary_v4_address, interface.primary_v6_address
    public_v4, public_v6 = v4.one_to_one_nat, v6.one_to_one_nat
    records = (v4.dns_records, public_v4.dns_records, v6.dns_records, public_v6.dns_records)
    return _given(
        {
            "index": interface.index,
            "mac_address": interface.mac_address,
            "subnet_id": interface.subnet_id,
            "security_group_ids": interface.security_group_ids[:],
            "ipv4_address": v4.address,
            "public_ipv4_address": public_v4.address,
            "ipv6_address": v6.address,
            "public_ipv6_address": public_v6.address,
            "dns_names": {record.fqdn for some in records if some for record in some},
        }
    )
