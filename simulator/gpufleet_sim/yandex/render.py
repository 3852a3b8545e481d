"""The world as Yandex's messages.

A cluster's traits: `zone`, and `proto`, fields merged into its GpuCluster.
A group's traits: `folder`, if its instances are not in its cluster's; `node_group` (see `pools`).
A node's traits: `proto`, fields merged into its Instance; `maintenances`, each one's status by its start;
`unlabelled`, if it lacks the labels of its node group.
"""

from collections.abc import Iterable
from zlib import crc32

from yandex.cloud.compute.v1.gpu_cluster_pb2 import INFINIBAND, GpuCluster
from yandex.cloud.compute.v1.instance_pb2 import Instance
from yandex.cloud.compute.v1.maintenance_pb2 import RESTART
from yandex.cloud.maintenance.v2.common_pb2 import Maintenance

from gpufleet_sim.world import CANARY, SimCluster, SimGroup, SimNode, SimReservation

ZONE = "ru-central1-a"
CLUSTER_LABEL = "managed-kubernetes-cluster-id"
NODE_GROUP_LABEL = "managed-kubernetes-node-group-id"
# A GPU cluster has no state for an update.
_CLUSTER_STATUS = {
    "provisioning": GpuCluster.CREATING,
    "ready": GpuCluster.READY,
    "updating": GpuCluster.READY,
    "failed": GpuCluster.ERROR,
    "terminating": GpuCluster.DELETING,
}
_NODE_STATUS = {
    "provisioning": Instance.PROVISIONING,
    "ready": Instance.RUNNING,
    "maintenance": Instance.RESTARTING,
    "failed": Instance.ERROR,
    "stopped": Instance.STOPPED,
    "terminating": Instance.DELETING,
}


def cluster_id(cluster: SimCluster) -> str:
    return f"fhmc{cluster.serial:016d}"


def is_gpu_cluster(cluster: SimCluster) -> bool:
    return bool(cluster.traits.get("kind", "gpu_cluster") == "gpu_cluster")


def group_serial(cluster: SimCluster, group: SimGroup) -> str:
    return f"{cluster.serial:09d}{crc32(group.name.encode()):08x}"


def reservation_id(reservation: SimReservation) -> str:
    return f"fhmr{reservation.serial:016d}"


def gpus(platform: str) -> int:
    return 8 if platform.startswith("gpu-") else int("-t4" in platform)


def kubernetes_labels(cluster: SimCluster, group: SimGroup) -> dict[str, str]:
    if cluster.traits.get("kind") != "managed_kubernetes" and not group.traits.get("node_group"):
        return {}
    return {
        CLUSTER_LABEL: f"catc{cluster.serial:016d}",
        NODE_GROUP_LABEL: f"cat{group_serial(cluster, group)}",
    }


def gpu_cluster(cluster: SimCluster) -> GpuCluster:
    message = GpuCluster(
        id=cluster_id(cluster),
        folder_id=cluster.account,
        name=cluster.name,
        labels=cluster.labels,
        status=_CLUSTER_STATUS[cluster.state],
        zone_id=_zone(cluster),
        interconnect_type=INFINIBAND,
        subnets=1,
    )
    message.created_at.FromDatetime(cluster.created_at)
    message.MergeFrom(GpuCluster(**cluster.traits.get("proto", {})))
    return message


def group_template(cluster: SimCluster, group: SimGroup, reservations: Iterable[SimReservation]) -> Instance:
    """What a group's instances have in common."""
    platform, count = group.machine_type, gpus(group.machine_type)
    pool = next(
        (reservation_id(each) for each in reservations if group in each.users), "fhmpool0000000000001"
    )
    message = Instance(
        folder_id=folder_of_group(cluster, group),
        labels=kubernetes_labels(cluster, group) | ({} if is_gpu_cluster(cluster) else cluster.labels),
        zone_id=_zone(cluster),
        platform_id=platform,
        metadata={"user-data": f"#cloud-config\npassword: {CANARY}"},
        reserved_instance_pool_id=pool if group.purchase_option == "reserved" else "",
        maintenance_policy=RESTART,
    )
    message.resources.gpus, message.resources.core_fraction = count, 100
    message.resources.cores, message.resources.memory = 28 * count or 2, (119 * count or 4) << 30
    message.boot_disk.mode, message.boot_disk.auto_delete = message.boot_disk.READ_WRITE, True
    message.network_interfaces.add(
        index="0", subnet_id="e9bsubnet00000000001", security_group_ids=["enpgroup000000000001"]
    )
    message.network_settings.type = message.network_settings.STANDARD
    message.scheduling_policy.preemptible = group.purchase_option == "spot"
    message.gpu_settings.gpu_cluster_id = cluster_id(cluster) if is_gpu_cluster(cluster) else ""
    message.hardware_generation.generation2_features.SetInParent()
    return message


def fill_instance(message: Instance, template: Instance, cluster: SimCluster, node: SimNode) -> None:
    message.CopyFrom(template)
    message.id = node.instance_id or ""
    message.name = f"{cluster.name}-{node.serial}"
    message.fqdn = f"{message.name}.{message.zone_id.rpartition('-')[0]}.internal"
    message.status = _NODE_STATUS[node.state]
    message.created_at.seconds = int(node.launched_at.timestamp())
    message.boot_disk.disk_id = message.boot_disk.device_name = f"fhmd{node.serial:016d}"
    interface = message.network_interfaces[0]
    interface.mac_address = f"d0:0d:{node.serial.to_bytes(4).hex(':')}"
    interface.primary_v4_address.address = node.private_ip
    if "unlabelled" in node.traits:
        del message.labels[CLUSTER_LABEL], message.labels[NODE_GROUP_LABEL]
    if node.labels:
        message.labels.update(node.labels)
    if "proto" in node.traits:
        message.MergeFrom(Instance(**node.traits["proto"]))


def folder_of_group(cluster: SimCluster, group: SimGroup) -> str:
    return str(group.traits.get("folder", cluster.account))


def folder_of(cluster: SimCluster, group: SimGroup, node: SimNode) -> str:
    return str(node.traits.get("proto", {}).get("folder_id") or folder_of_group(cluster, group))


def maintenances(node: SimNode, folder_id: str, cloud_id: str) -> list[Maintenance]:
    statuses = {node.maintenance_at: "SCHEDULED"} if node.maintenance_at else {}
    path = {
        "compute.instance": node.instance_id or "",
        "resource-manager.folder": folder_id,
        "resource-manager.cloud": cloud_id,
    }
    messages = []
    for start, status in (statuses | node.traits.get("maintenances", {})).items():
        message = Maintenance(
            id=f"fhmm{node.serial:06d}{int(start.timestamp())}",
            resource_path=[Maintenance.Resource(type=kind, id=id) for kind, id in path.items()],
            description="The instance will be restarted on another host",
            status=Maintenance.Status.Value(status),
        )
        message.start_scheduled_at.FromDatetime(start)
        messages.append(message)
    return messages


def _zone(cluster: SimCluster) -> str:
    return str(cluster.traits.get("zone", ZONE))
