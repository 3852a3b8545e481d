"""Turns what OCI says of a cluster into a cluster and its one group."""

from collections.abc import Mapping, Sequence
from typing import Any

from gpufleet.adapter.catalogue import Catalogue
from gpufleet.adapter.last_known import if_same, keep_supplied, last_value, pending_if, shared_or_last
from gpufleet.clouds.oci.normalize import (
    COMPUTE_CLUSTER,
    MEMORY_CLUSTER,
    Json,
    flat_tags,
    is_dead,
    labels_of,
    lifecycle_of,
    native_state,
    record_id,
)
from gpufleet.clouds.oci.permissions import FABRICS, HOSTS, INSTANCES
from gpufleet.model.kinds import DEFAULT_GROUP
from gpufleet.model.scope import Scope
from gpufleet.support.values import only
from gpufleet_schemas import Cluster, Group, Node
from gpufleet_schemas.details.oci import OciCluster, OciFabric, OciGroup


def cluster_record(
    scope: Scope, kind: str, resource: Json, fabrics: Mapping[str, Json] | None, known: Cluster | None
) -> Cluster:
    """`fabrics` is None if their listing did not answer."""
    fabric_id, parent = resource.get("gpuMemoryFabricId"), parent_of(resource)
    fabric = (fabrics or {}).get(fabric_id or "")
    cluster = Cluster(
        id=record_id(resource["id"]),
        cloud=scope.cloud,
        account=scope.account,
        region=scope.region,
        name=resource.get("displayName"),
        kind=kind,
        native_id=resource["id"],
        zone=_zone(resource),
        state=lifecycle_of(resource),
        native_state=native_state(resource),
        interconnect="nvlink" if kind == MEMORY_CLUSTER else "rdma",
        parent_id=record_id(parent) if parent else None,
        labels=labels_of(resource),
        created_at=resource.get("timeCreated"),
        details=OciCluster(
            compute_cluster_id=parent,
            gpu_memory_fabric_id=fabric_id,
            instance_configuration_id=resource.get("instanceConfigurationId"),
            size=resource.get("size"),
            private_ip_ids=resource.get("privateIpIds") or (),
            hpc_island_id=resource.get("hpcIslandId"),
            network_block_ids=resource.get("networkBlockIds") or (),
            system_tags=flat_tags(resource, "systemTags"),
            fabric=_fabric(fabric) if fabric else None,
        ),
    )
    # A fabric outlives its cluster, so one that a listing skips has not recovered.
    if fabric_id and not fabric and (fabrics is None or last_value(known, "details.fabric")):
        cluster = keep_supplied(cluster, known, FABRICS)
    return _with_fabric_health(cluster)


def _with_fabric_health(cluster: Cluster) -> Cluster:
    """A degraded fabric still runs, and its bad hosts fail their own nodes. Only a dead one is a failure."""
    fabric = last_value(cluster, "details.fabric")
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
    cluster: Cluster,
    resource: Json,
    nodes: Sequence[Node],
    known: Group | None,
    catalogue: Catalogue,
    name: str = DEFAULT_GROUP,
) -> Group:
    pools = _pools(resource)
    scale = resource.get("gpuMemoryClusterScaleConfig") or {}
    details = OciGroup(
        instance_configuration_id=_instance_configuration(resource),
        instance_pool_ids=tuple(pool["id"] for pool in pools),
        target_size=scale.get("targetSize"),
        is_upsize_enabled=scale.get("isUpsizeEnabled"),
        is_downsize_enabled=scale.get("isDownsizeEnabled"),
    )
    described = [node for node in nodes if INSTANCES.name not in node.pending]
    # Only members and node pools name a shape. The last one holds while the group launches the same machines.
    alike = if_same(known, "details.instance_configuration_id", details.instance_configuration_id)
    shape = (not nodes and resource.get("nodeShape")) or shared_or_last(nodes, alike, "machine_type")
    same_shape = if_same(alike, "machine_type", shape)
    count = shared_or_last(described, same_shape, "gpus_per_node")
    # A node that is launching may have no host yet, and so not be known for Dedicated Capacity.
    placed = [node for node in described if node.state != "provisioning"] or described
    purchase_option = shared_or_last(placed, alike, "purchase_option")
    may_be_dedicated = purchase_option == "on_demand" and all(HOSTS.name in node.pending for node in placed)
    gpus = catalogue.gpus(shape, count if shape else None)
    return Group(
        id=f"{cluster.id}/{name}",
        cloud=cluster.cloud,
        account=cluster.account,
        region=cluster.region,
        name=name,
        pending=pending_if(bool(placed) and may_be_dedicated, HOSTS)
        + pending_if(bool(nodes) and not described and not purchase_option, INSTANCES),
        cluster_id=cluster.id,
        cluster_name=cluster.name,
        state=only(map(lifecycle_of, pools)),
        role="compute",
        machine_type=shape,
        gpu_model=gpus["gpu_model"]
        or (shared_or_last(described, same_shape, "gpu_model") if shape else None),
        gpus_per_node=gpus["gpu_count"],
        desired_nodes=_desired(resource, nodes),
        max_nodes=_ceiling(details),
        purchase_option=purchase_option,
        details=details,
    )


def parent_of(resource: Json) -> str | None:
    """The compute cluster that a GPU memory cluster is in, or that a cluster network's pool is placed in."""
    placements = [place for pool in _pools(resource) for place in pool.get("placementConfigurations") or ()]
    return only(holder.get("computeClusterId") for holder in placements or [resource])


def holds_memory_clusters(resource: Json) -> bool:
    return any(pool.get("poolType") == "GMC" for pool in _pools(resource))


def filter_fields(kind: str, resource: Json) -> dict[str, Any]:
    """A cluster under the names that filters use."""
    tags = {
        "freeform_tags": resource.get("freeformTags") or {},
        "defined_tags": flat_tags(resource, "definedTags"),
        "system_tags": flat_tags(resource, "systemTags"),
    }
    return {
        "availability_domain": _zone(resource),
        "compartment_id": resource.get("compartmentId"),
        "compute_cluster_id": resource["id"] if kind == COMPUTE_CLUSTER else parent_of(resource),
        "display_name": resource.get("displayName"),
        "gpu_memory_fabric_id": resource.get("gpuMemoryFabricId"),
        "id": resource["id"],
        "instance_configuration_id": _instance_configuration(resource),
        "kind": kind,
        "size": resource.get("size", _pool_size(resource)),
        "state": native_state(resource),
        "time_created": resource.get("timeCreated"),
        **{f"{name}.{key}": value for name, values in tags.items() for key, value in values.items()},
    }


def _desired(resource: Json, nodes: Sequence[Node]) -> int | None:
    size: int | None = resource.get("size")
    if size is None:
        return _pool_size(resource)
    # A GPU memory cluster is shrunk by terminating instances, which its size may count until they are gone.
    staying = sum(node.state != "terminating" for node in nodes)
    return min(size, staying) if staying < len(nodes) else size


def _ceiling(scale: OciGroup) -> int | None:
    # A target of 0 that nothing may shrink to is one that was never set.
    return scale.target_size if scale.target_size or scale.is_downsize_enabled else None


def _pool_size(resource: Json) -> int | None:
    """A pool of GPU memory clusters counts those, not nodes."""
    pools = _pools(resource)
    return sum(pool["size"] for pool in pools) if pools and not holds_memory_clusters(resource) else None


def _pools(resource: Json) -> list[Json]:
    return [pool for pool in resource.get("instancePools") or () if not is_dead(pool)]


def _instance_configuration(resource: Json) -> str | None:
    return only(holder.get("instanceConfigurationId") for holder in _pools(resource) or [resource])


def _zone(resource: Json) -> str | None:
    placement = resource.get("placementConfiguration") or resource
    of_pools = (domain for pool in _pools(resource) for domain in pool.get("availabilityDomains") or ())
    return placement.get("availabilityDomain") or only(of_pools)


def _fabric(resource: Json) -> OciFabric:
    """Counts of healthy and free hosts are left out: they would change the cluster with every node."""
    return OciFabric(
        name=resource.get("displayName"),
        state=resource.get("lifecycleState"),
        health=resource.get("fabricHealth"),
        total_host_count=resource.get("totalHostCount"),
        hpc_island_id=resource.get("computeHpcIslandId"),
        network_block_id=resource.get("computeNetworkBlockId"),
        local_block_id=resource.get("computeLocalBlockId"),
        current_firmware_bundle_id=resource.get("currentFirmwareBundleId"),
        target_firmware_bundle_id=resource.get("targetFirmwareBundleId"),
        firmware_update_state=resource.get("firmwareUpdateState"),
    )
