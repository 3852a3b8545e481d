"""The world as Yandex's messages.

A cluster's traits: `zone`, and `proto`, fields merged into its GpuCluster.
A node's traits: `proto`, fields merged into its Instance; `maintenances`, each one's status by its start.
"""

from yandex.cloud.compute.v1.gpu_cluster_pb2 import INFINIBAND, GpuCluster
from yandex.cloud.compute.v1.instance_pb2 import Instance
from yandex.cloud.compute.v1.maintenance_pb2 import RESTART
from yandex.cloud.maintenance.v2.common_pb2 import Maintenance

from gpufleet_sim.world import CANARY, SimCluster, SimGroup, SimNode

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


def group_template(cluster: SimCluster, group: SimGroup) -> Instance:
    """What a group's instances have in common."""
    platform = group.machine_type
    gpus = 8 if platform.startswith("gpu-") else int("-t4" in platform)
    message = Instance(
        folder_id=cluster.account,
        zone_id=_zone(cluster),
        platform_id=platform,
        metadata={"user-data": f"#cloud-config\npassword: {CANARY}"},
        reserved_instance_pool_id="fhmpool0000000000001" if group.purchase_option == "reserved" else "",
        maintenance_policy=RESTART,
    )
    message.resources.gpus, message.resources.core_fraction = gpus, 100
    message.resources.cores, message.resources.memory = 28 * gpus or 2, (119 * gpus or 4) << 30
    message.boot_disk.mode, message.boot_disk.auto_delete = message.boot_disk.READ_WRITE, True
    message.network_interfaces.add(
        index="0", subnet_id="e9bsubnet00000000001", security_group_ids=["enpgroup000000000001"]
    )
    message.network_settings.type = message.network_settings.STANDARD
    message.scheduling_policy.preemptible = group.purchase_option == "spot"
    message.gpu_settings.gpu_cluster_id = cluster_id(cluster)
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
    if node.labels:
        message.labels.update(node.labels)
    if "proto" in node.traits:
        message.MergeFrom(Instance(**node.traits["proto"]))


def folder_of(cluster: SimCluster, node: SimNode) -> str:
    return str(node.traits.get("proto", {}).get("folder_id", cluster.account))


def maintenances(cluster: SimCluster, node: SimNode, cloud_id: str) -> list[Maintenance]:
    statuses = {node.maintenance_at: "SCHEDULED"} if node.maintenance_at else {}
    path = {
        "compute.instance": node.instance_id or "",
        "resource-manager.folder": folder_of(cluster, node),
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
    return str(cluster.traits.get("zone", "ru-central1-a"))
