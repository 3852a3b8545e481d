"""Turns what OCI says of a cluster into a cluster and its one group. Pure."""

from collections.abc import Mapping, Sequence
from typing import Any

from gpufleet.adapter.catalogue import Catalogue
from gpufleet.adapter.last_known import keep_supplied, mark_pending
from gpufleet.clouds.oci.nodes import GROUP
from gpufleet.clouds.oci.permissions import FABRICS, INSTANCES
from gpufleet.clouds.oci.rows import (
    COMPUTE_CLUSTER,
    MEMORY_CLUSTER,
    Row,
    flat_tags,
    is_dead,
    labels_of,
    native_state,
    record_id,
    state_of,
)
from gpufleet.model.scope import Scope
from gpufleet.support.values import only
from gpufleet_schemas import Cluster, Group, Node
from gpufleet_schemas.details.oci import OciCluster, OciFabric, OciGroup

_STATES = {
    "CREATING": "provisioning",
    "PROVISIONING": "provisioning",
    "ACTIVE": "ready",
    "RUNNING": "ready",
    "STOPPED": "ready",  # nothing is wrong or under way; its nodes say that they are stopped
    "UPDATING": "updating",
    "SCALING": "updating",
    "STARTING": "updating",
    "STOPPING": "updating",
    "DELETING": "terminating",
    "TERMINATING": "terminating",
}


def cluster_record(
    scope: Scope, kind: str, row: Row, fabrics: Mapping[str, Row] | None, known: Cluster | None
) -> Cluster:
    """`fabrics` is None if their listing did not answer."""
    fabric_id, parent = row.get("gpuMemoryFabricId"), parent_of(row)
    fabric = (fabrics or {}).get(fabric_id or "")
    cluster = Cluster(
        id=record_id(row["id"]),
        cloud=scope.cloud,
        account=scope.account,
        region=scope.region,
        name=row.get("displayName"),
        kind=kind,
        native_id=row["id"],
        zone=_zone(row),
        state=_STATES.get(state_of(row), "unknown"),
        native_state=native_state(row),
        interconnect="nvlink" if kind == MEMORY_CLUSTER else "rdma",
        parent_id=record_id(parent) if parent else None,
        labels=labels_of(row),
        created_at=row.get("timeCreated"),
        details=OciCluster(
            compute_cluster_id=parent,
            gpu_memory_fabric_id=fabric_id,
            instance_configuration_id=row.get("instanceConfigurationId"),
            size=row.get("size"),
            private_ip_ids=row.get("privateIpIds") or (),
            hpc_island_id=row.get("hpcIslandId"),
            network_block_ids=row.get("networkBlockIds") or (),
            system_tags=flat_tags(row, "systemTags"),
            fabric=_fabric(fabric) if fabric else None,
        ),
    )
    # A fabric outlives its cluster, so one that a listing skips has not recovered.
    if fabric_id and not fabric and (fabrics is None or _fabric_of(known)):
        cluster = keep_supplied(cluster, known, FABRICS)
    return _with_fabric_health(cluster)


def _with_fabric_health(cluster: Cluster) -> Cluster:
    """A degraded fabric still runs, and its bad hosts fail their own nodes. Only a dead one is a failure."""
    fabric = _fabric_of(cluster)
    if not fabric or not (fabric.health == "UNHEALTHY" or fabric.state in ("DEGRADED", "UNAVAILABLE")):
        return cluster
    is_down = (fabric.state, fabric.health) == ("UNAVAILABLE", "UNHEALTHY")
    return cluster.model_copy(
        update={
            "state": "failed" if is_down and cluster.state in ("ready", "updating") else cluster.state,
            "state_reason": f"Its GPU memory fabric is {fabric.state} and {fabric.health}",
        }
    )


def group_record(
    cluster: Cluster, row: Row, nodes: Sequence[Node], known: Group | None, catalogue: Catalogue
) -> Group:
    pools = _pools(row)
    scale = row.get("gpuMemoryClusterScaleConfig") or {}
    details = OciGroup(
        instance_configuration_id=_instance_configuration(row),
        instance_pool_ids=tuple(pool["id"] for pool in pools),
        target_size=scale.get("targetSize"),
        is_upsize_enabled=scale.get("isUpsizeEnabled"),
        is_downsize_enabled=scale.get("isDownsizeEnabled"),
    )
    described = [node for node in nodes if INSTANCES.name not in node.pending]
    shape = only(node.machine_type for node in nodes)
    count = only(node.gpu_count for node in described)
    purchase_option = only(node.purchase_option for node in described)
    # Only members name a shape, and a group that has lost them all is the one whose shortfall matters most.
    if known and not described and _launches_alike(known, details):
        shape = shape if nodes else known.machine_type
        count = known.gpus_per_node if shape == known.machine_type else None
        purchase_option = known.purchase_option
    gpus = catalogue.gpus(shape, count if shape else None)
    group = Group(
        id=group_id(cluster),
        cloud=cluster.cloud,
        account=cluster.account,
        region=cluster.region,
        name=GROUP,
        cluster_id=cluster.id,
        cluster_name=cluster.name,
        state=only(_STATES.get(state_of(pool), "unknown") for pool in pools),
        role="compute",
        machine_type=shape,
        gpu_model=gpus["gpu_model"],
        gpus_per_node=gpus["gpu_count"],
        desired_nodes=_desired(row, details),
        purchase_option=purchase_option,
        details=details,
    )
    return mark_pending(group, INSTANCES) if nodes and not described and not purchase_option else group


def group_id(cluster: Cluster) -> str:
    return f"{cluster.id}/{GROUP}"


def parent_of(row: Row) -> str | None:
    """The compute cluster that a GPU memory cluster is in, or that a cluster network's pool is placed in."""
    placements = [place for pool in _pools(row) for place in pool.get("placementConfigurations") or ()]
    return only(holder.get("computeClusterId") for holder in placements or [row])


def holds_memory_clusters(row: Row) -> bool:
    return any(pool.get("poolType") == "GMC" for pool in _pools(row))


def filter_fields(kind: str, row: Row) -> dict[str, Any]:
    """A cluster under the names that filters use."""
    tags = {
        "freeform_tags": row.get("freeformTags") or {},
        "defined_tags": flat_tags(row, "definedTags"),
        "system_tags": flat_tags(row, "systemTags"),
    }
    return {
        "availability_domain": _zone(row),
        "compartment_id": row.get("compartmentId"),
        "compute_cluster_id": row["id"] if kind == COMPUTE_CLUSTER else parent_of(row),
        "display_name": row.get("displayName"),
        "gpu_memory_fabric_id": row.get("gpuMemoryFabricId"),
        "id": row["id"],
        "instance_configuration_id": _instance_configuration(row),
        "kind": kind,
        "size": row.get("size", _pool_size(row)),
        "state": native_state(row),
        "time_created": row.get("timeCreated"),
        **{f"{name}.{key}": value for name, values in tags.items() for key, value in values.items()},
    }


def _desired(row: Row, scale: OciGroup) -> int | None:
    # A target of 0 that nothing may shrink to is one that was never set.
    if scale.target_size or (scale.target_size == 0 and scale.is_downsize_enabled):
        return scale.target_size
    size: int | None = row.get("size", _pool_size(row))
    return size


def _pool_size(row: Row) -> int | None:
    """A pool of GPU memory clusters counts those, not nodes."""
    pools = _pools(row)
    return sum(pool["size"] for pool in pools) if pools and not holds_memory_clusters(row) else None


def _pools(row: Row) -> list[Row]:
    return [pool for pool in row.get("instancePools") or () if not is_dead(pool)]


def _instance_configuration(row: Row) -> str | None:
    return only(holder.get("instanceConfigurationId") for holder in _pools(row) or [row])


def _launches_alike(known: Group, details: OciGroup) -> bool:
    return getattr(known.details, "instance_configuration_id", None) == details.instance_configuration_id


def _zone(row: Row) -> str | None:
    placement = row.get("placementConfiguration") or row
    of_pools = (domain for pool in _pools(row) for domain in pool.get("availabilityDomains") or ())
    return placement.get("availabilityDomain") or only(of_pools)


def _fabric_of(cluster: Cluster | None) -> OciFabric | None:
    return cluster.details.fabric if cluster and isinstance(cluster.details, OciCluster) else None


def _fabric(row: Row) -> OciFabric:
    """Counts of healthy and free hosts are left out: they would change the cluster with every node."""
    return OciFabric(
        name=row.get("displayName"),
        state=row.get("lifecycleState"),
        health=row.get("fabricHealth"),
        total_host_count=row.get("totalHostCount"),
        hpc_island_id=row.get("computeHpcIslandId"),
        network_block_id=row.get("computeNetworkBlockId"),
        local_block_id=row.get("computeLocalBlockId"),
        current_firmware_bundle_id=row.get("currentFirmwareBundleId"),
        target_firmware_bundle_id=row.get("targetFirmwareBundleId"),
        firmware_update_state=row.get("firmwareUpdateState"),
    )
