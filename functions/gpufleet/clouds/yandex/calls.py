"""How each call of a folder's read is made, and what its refusals mean."""

from functools import partial

from yandex.cloud.compute.v1.gpu_cluster_service_pb2 import (
    GetGpuClusterRequest,
    ListGpuClusterInstancesRequest,
    ListGpuClustersRequest,
)
from yandex.cloud.compute.v1.gpu_cluster_service_pb2_grpc import GpuClusterServiceStub
from yandex.cloud.compute.v1.instance_service_pb2 import ListInstancesRequest
from yandex.cloud.compute.v1.instance_service_pb2_grpc import InstanceServiceStub
from yandex.cloud.compute.v1.instancegroup.instance_group_service_pb2 import (
    ListInstanceGroupInstancesRequest,
    ListInstanceGroupsRequest,
)
from yandex.cloud.compute.v1.instancegroup.instance_group_service_pb2_grpc import InstanceGroupServiceStub
from yandex.cloud.compute.v1.maintenance_service_pb2_grpc import MaintenanceServiceStub
from yandex.cloud.compute.v1.reserved_instance_pool_service_pb2 import ListReservedInstancePoolsRequest
from yandex.cloud.compute.v1.reserved_instance_pool_service_pb2_grpc import ReservedInstancePoolServiceStub
from yandex.cloud.maintenance.v2.common_pb2 import ListMaintenancesRequest

from gpufleet.clouds.yandex import permissions
from gpufleet.clouds.yandex.api import Rpc
from gpufleet.support.failures import Denied, Gone, Meaning

# An unknown parent is never proof of a deletion: its ID may be mistyped, or belong to the other installation.
UNKNOWN_PARENT: dict[int, Meaning] = dict.fromkeys(
    (400, 404),
    partial(
        Denied, advice="Check the ID and `installation`. `gpufleet retire` ends a deleted folder's scope."
    ),
)
_NEEDS_A_ROLE = partial(
    Denied,
    advice=f"If `{permissions.LIST_MAINTENANCES.grant}` is granted on the folder, try `compute.viewer`, "
    "which also shows instance metadata.",
)

CLUSTERS = Rpc(
    permissions.LIST_CLUSTERS,
    "compute",
    GpuClusterServiceStub,
    ListGpuClustersRequest,
    UNKNOWN_PARENT,
    "gpu_clusters",
)
CLUSTER = Rpc(permissions.GET_CLUSTER, "compute", GpuClusterServiceStub, GetGpuClusterRequest, {404: Gone})
# A cluster's members can live in other folders, so the folder's own instances would not do.
MEMBERS = Rpc(
    permissions.LIST_MEMBERS,
    "compute",
    GpuClusterServiceStub,
    ListGpuClusterInstancesRequest,
    {404: Gone},
    "instances",
)
INSTANCES = Rpc(
    permissions.LIST_INSTANCES,
    "compute",
    InstanceServiceStub,
    ListInstancesRequest,
    UNKNOWN_PARENT,
    "instances",
)
GROUPS = Rpc(
    permissions.LIST_GROUPS,
    "compute",
    InstanceGroupServiceStub,
    ListInstanceGroupsRequest,
    UNKNOWN_PARENT,
    "instance_groups",
)
GROUP_MEMBERS = Rpc(
    permissions.LIST_GROUP_MEMBERS,
    "compute",
    InstanceGroupServiceStub,
    ListInstanceGroupInstancesRequest,
    {404: Gone},
    "instances",
)
MAINTENANCES = Rpc(
    permissions.LIST_MAINTENANCES,
    "compute",
    MaintenanceServiceStub,
    ListMaintenancesRequest,
    dict.fromkeys((403, 404), _NEEDS_A_ROLE),
    "maintenances",
)
RESERVED_POOLS = Rpc(
    permissions.LIST_RESERVED_POOLS,
    "compute",
    ReservedInstancePoolServiceStub,
    ListReservedInstancePoolsRequest,
    UNKNOWN_PARENT,
    "reserved_instance_pools",
)


def kubernetes_clusters() -> Rpc:
    """Kubernetes' stubs are loaded only for a folder that has a node group."""
    from yandex.cloud.k8s.v1.cluster_service_pb2 import ListClustersRequest
    from yandex.cloud.k8s.v1.cluster_service_pb2_grpc import ClusterServiceStub

    return Rpc(
        permissions.LIST_KUBERNETES,
        "mks",
        ClusterServiceStub,
        ListClustersRequest,
        UNKNOWN_PARENT,
        "clusters",
    )


def node_groups() -> Rpc:
    from yandex.cloud.k8s.v1.node_group_service_pb2 import ListNodeGroupsRequest
    from yandex.cloud.k8s.v1.node_group_service_pb2_grpc import NodeGroupServiceStub

    return Rpc(
        permissions.LIST_NODE_GROUPS,
        "mks",
        NodeGroupServiceStub,
        ListNodeGroupsRequest,
        UNKNOWN_PARENT,
        "node_groups",
    )
