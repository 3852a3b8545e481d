"""Instance groups, Managed Kubernetes and reserved pools as Yandex's messages.

A cluster of the kind `instance_group` is one instance group. Each group of a `managed_kubernetes` cluster
is a node group, with an instance group behind it, and so is a GPU cluster's with the trait `node_group`.
A group's trait `instance_group` has fields that are merged into its InstanceGroup.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from yandex.cloud.compute.v1.instancegroup.instance_group_pb2 import InstanceGroup, ManagedInstance
from yandex.cloud.compute.v1.reserved_instance_pool_pb2 import ReservedInstancePool
from yandex.cloud.k8s.v1.cluster_pb2 import Cluster
from yandex.cloud.k8s.v1.node_group_pb2 import NodeGroup

from gpufleet_sim.world import CANARY, SimCluster, SimGroup, SimNode, SimReservation
from gpufleet_sim.yandex import render

_MAX_AUTOSCALED = 100
_GROUP_STATUS = {"provisioning": InstanceGroup.STARTING, "terminating": InstanceGroup.DELETING}
_KUBERNETES_STATUS = {
    "provisioning": Cluster.PROVISIONING,
    "updating": Cluster.RECONCILING,
    "terminating": Cluster.DELETING,
}
_MEMBER_STATUS = {
    "provisioning": ManagedInstance.CREATING_INSTANCE,
    "ready": ManagedInstance.RUNNING_ACTUAL,
    "maintenance": ManagedInstance.UPDATING_INSTANCE,
    "failed": ManagedInstance.CHECKING_HEALTH,
    "stopped": ManagedInstance.STOPPED,
    "terminating": ManagedInstance.DELETING_INSTANCE,
}


class Pool(NamedTuple):
    """An instance group."""

    cluster: SimCluster
    groups: list[SimGroup]

    @property
    def id(self) -> str:
        return f"cl1{render.group_serial(self.cluster, self.groups[0])}"

    @property
    def folder(self) -> str:
        return render.folder_of_group(self.cluster, self.groups[0])

    @property
    def kubernetes_labels(self) -> dict[str, str]:
        return render.kubernetes_labels(self.cluster, self.groups[0])

    @property
    def nodes(self) -> list[SimNode]:
        return [node for group in self.groups for node in group.nodes]


def pools_of(clusters: Iterable[SimCluster]) -> Iterator[Pool]:
    for cluster in clusters:
        if cluster.traits.get("kind") == "instance_group" and cluster.groups:
            yield Pool(cluster, cluster.groups)
        yield from (Pool(cluster, [g]) for g in cluster.groups if render.kubernetes_labels(cluster, g))


def instance_group(pool: Pool) -> InstanceGroup:
    cluster, first, labels = pool.cluster, pool.groups[0], pool.kubernetes_labels
    message = InstanceGroup(
        id=pool.id,
        folder_id=pool.folder,
        name=f"k8s-{labels[render.NODE_GROUP_LABEL]}" if labels else cluster.name,
        labels=labels or cluster.labels,
        status=_GROUP_STATUS.get(cluster.state, InstanceGroup.ACTIVE),
    )
    message.created_at.FromDatetime(cluster.created_at)
    template, size = message.instance_template, sum(group.desired for group in pool.groups)
    template.platform_id, template.resources_spec.gpus = first.machine_type, render.gpus(first.machine_type)
    template.scheduling_policy.preemptible = first.purchase_option == "spot"
    message.variables.add(key="token", value=CANARY)
    # Kubernetes' autoscaler sets a fixed size, so only the node group tells of it.
    if cluster.traits.get("autoscaled") and not labels:
        message.scale_policy.auto_scale.max_size = _MAX_AUTOSCALED
    else:
        message.scale_policy.fixed_scale.size = size
    counts, states = message.managed_instances_state, [node.state for node in pool.nodes]
    counts.target_size, counts.running_actual_count = size, states.count("ready")
    counts.processing_count = len(states) - states.count("ready") - states.count("stopped")
    message.MergeFrom(InstanceGroup(**first.traits.get("instance_group", {})))
    return message


def managed_instance(node: SimNode) -> ManagedInstance:
    return ManagedInstance(
        id=f"cl1m{node.serial:016d}", instance_id=node.instance_id or "", status=_MEMBER_STATUS[node.state]
    )


def kubernetes_cluster(pool: Pool) -> Cluster:
    cluster = pool.cluster
    message = Cluster(
        id=pool.kubernetes_labels[render.CLUSTER_LABEL],
        folder_id=pool.folder,
        name=cluster.name,
        labels=cluster.labels,
        status=_KUBERNETES_STATUS.get(cluster.state, Cluster.RUNNING),
    )
    message.created_at.FromDatetime(cluster.created_at)
    return message


def node_group(pool: Pool) -> NodeGroup:
    [group], labels = pool.groups, pool.kubernetes_labels
    message = NodeGroup(
        id=labels[render.NODE_GROUP_LABEL],
        cluster_id=labels[render.CLUSTER_LABEL],
        name=group.name,
        status=NodeGroup.DELETING if pool.cluster.state == "terminating" else NodeGroup.RUNNING,
        instance_group_id=pool.id,
    )
    message.node_template.platform_id = group.machine_type
    message.node_template.metadata["ssh-keys"] = CANARY
    if pool.cluster.traits.get("autoscaled"):
        message.scale_policy.auto_scale.max_size = _MAX_AUTOSCALED
    else:
        message.scale_policy.fixed_scale.size = group.desired
    return message


def reserved_pool(reservation: SimReservation) -> ReservedInstancePool:
    """Its traits `pending` and `unavailable` count slots beyond its `nodes`. It has no end."""
    pending, unavailable = (reservation.traits.get(name, 0) for name in ("pending", "unavailable"))
    message = ReservedInstancePool(
        id=render.reservation_id(reservation),
        folder_id=reservation.account,
        zone_id=render.ZONE,
        name=reservation.name,
        labels=reservation.labels,
        platform_id=reservation.machine_type,
        size=reservation.nodes + unavailable + pending,
        committed_size=reservation.nodes + unavailable,
        status=ReservedInstancePool.READY,
    )
    message.created_at.FromDatetime(reservation.starts_at)
    message.resources_spec.gpus = render.gpus(reservation.machine_type)
    slots = message.slot_stats
    slots.total, slots.pending, slots.unavailable = message.size, pending, unavailable
    slots.used = min(reservation.used, reservation.nodes)
    slots.available = reservation.nodes - slots.used
    return message
