"""Turns a GPU cluster and its members into records. Pure."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

from yandex.cloud.compute.v1.gpu_cluster_pb2 import GpuCluster
from yandex.cloud.compute.v1.instance_pb2 import Instance

from gpufleet.adapter.catalogue import Catalogue
from gpufleet.adapter.interface import ClusterRead
from gpufleet.adapter.last_known import Known
from gpufleet.clouds.yandex.node_details import enum_name, node_details
from gpufleet.support.values import only
from gpufleet_schemas import Cluster, Group, Node
from gpufleet_schemas.details.yandex import YandexCluster, YandexGroup

GROUP = "default"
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
# A group's fields, and the members' fields that they come from.
_SHARED_BY_MEMBERS = {
    "machine_type": "machine_type",
    "gpu_model": "gpu_model",
    "gpus_per_node": "gpu_count",
    "purchase_option": "purchase_option",
}


def record_id(native_id: str) -> str:
    return f"yandex:{native_id}"


def normalize(
    folder: str, raw: GpuCluster, members: Iterable[Instance], catalogue: Catalogue, known: Known
) -> ClusterRead:
    cluster = _cluster(folder, raw)
    nodes = [_node(cluster, member, catalogue) for member in members]
    return ClusterRead(cluster, [_group(cluster, nodes, known)], nodes)


def _cluster(folder: str, raw: GpuCluster) -> Cluster:
    status = enum_name(raw, "status")
    return Cluster(
        id=record_id(raw.id),
        cloud="yandex",
        account=folder,
        region=_region(raw.zone_id),
        name=raw.name,
        kind="gpu_cluster",
        native_id=raw.id,
        zone=raw.zone_id,
        description=raw.description,
        state=_CLUSTER_STATES.get(status, "unknown"),
        native_state=status,
        interconnect=(enum_name(raw, "interconnect_type") or "").lower(),
        labels=dict(raw.labels),
        created_at=_created(raw),
        details=YandexCluster(subnets=raw.subnets or None),
    )


def _group(cluster: Cluster, nodes: Sequence[Node], known: Known) -> Group:
    group_id = f"{cluster.id}/{GROUP}"
    shared: dict[str, Any] = {}
    if nodes:
        for field, member_field in _SHARED_BY_MEMBERS.items():
            shared[field] = only(getattr(node, member_field) for node in nodes)
    elif last := known.group(group_id):
        # Only members tell what a cluster is made of, and its shortfall still needs a size in GPUs.
        shared = {field: getattr(last, field) for field in _SHARED_BY_MEMBERS}
    return Group(
        id=group_id,
        cloud="yandex",
        account=cluster.account,
        region=cluster.region,
        name=GROUP,
        cluster_id=cluster.id,
        cluster_name=cluster.name,
        role="compute",
        details=YandexGroup(),
        **shared,
    )


def _node(cluster: Cluster, raw: Instance, catalogue: Catalogue) -> Node:
    status, details = enum_name(raw, "status"), node_details(raw)
    addresses = (interface.ipv4_address for interface in details.network_interfaces)
    return Node(
        id=record_id(raw.id),
        cloud="yandex",
        account=cluster.account,
        region=_region(raw.zone_id) or cluster.region,
        name=raw.name,
        cluster_id=cluster.id,
        cluster_name=cluster.name,
        group=GROUP,
        role="compute",
        instance_id=raw.id,
        zone=raw.zone_id,
        state=_NODE_STATES.get(status, "unknown"),
        native_state=status,
        machine_type=raw.platform_id,
        **catalogue.gpus(raw.platform_id, raw.resources.gpus if raw.HasField("resources") else None),
        hostname=raw.fqdn,
        private_ip=next(filter(None, addresses), None),
        purchase_option=_purchase_option(raw),
        fabric_id=cluster.native_id,
        physical_host_id=raw.host_id,
        labels=dict(raw.labels),
        launched_at=_created(raw),
        details=details,
    )


def _purchase_option(raw: Instance) -> str:
    if raw.scheduling_policy.preemptible:
        return "spot"
    return "reserved" if raw.reserved_instance_pool_id else "on_demand"


def _region(zone: str) -> str:
    return zone.rpartition("-")[0]


def _created(raw: GpuCluster | Instance) -> datetime | None:
    return raw.created_at.ToDatetime(UTC) if raw.HasField("created_at") else None
