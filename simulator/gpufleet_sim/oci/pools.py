"""The world's pools, Kubernetes clusters and reservations as OCI's JSON, and the tags of their machines."""

from gpufleet_sim.oci.clusters import (
    INSTANCE_POOL,
    MEMORY_CLUSTER,
    NETWORK,
    OKE,
    SLURM,
    Json,
    domain_of,
    id_of,
    instance_pool,
    kind_of,
    ocid,
    pool_summary,
    timestamp,
)
from gpufleet_sim.world import CANARY, SimCluster, SimGroup, SimReservation

_OKE_STATES = {
    "provisioning": "CREATING",
    "updating": "UPDATING",
    "failed": "FAILED",
    "terminating": "DELETING",
}


def has_instance_pool(cluster: SimCluster) -> bool:
    return kind_of(cluster) in (INSTANCE_POOL, NETWORK) or bool(cluster.traits.get("pooled"))


def has_node_pools(cluster: SimCluster) -> bool:
    """Karpenter launches its instances itself."""
    return kind_of(cluster) == OKE and not cluster.traits.get("autoscaled")


def freeform_tags(cluster: SimCluster, group: SimGroup) -> dict[str, str]:
    kind, tags = kind_of(cluster), {}
    if kind == MEMORY_CLUSTER:
        tags["oci:compute:gpumemorycluster"] = id_of(cluster)
    if has_instance_pool(cluster):
        tags["oci:compute:instancepool"] = ocid("instancepool", cluster.serial)
    if kind == SLURM:
        tags |= {"controller_name": cluster.name, "cluster_name": group.name}
    if kind == OKE and not has_node_pools(cluster):
        tags |= {"karpenterNodepool": group.name, "orcl-containerengine/cluster-id": id_of(cluster)}
    return tags


def system_tags(cluster: SimCluster, group: SimGroup) -> Json:
    tags = {"Cluster": id_of(cluster), "NodePool": _node_pool_id(cluster, group)}
    return {"orcl-containerengine": tags} if has_node_pools(cluster) else {}


def instance_pools(cluster: SimCluster) -> list[Json]:
    return [pool_summary(instance_pool(cluster))] if has_instance_pool(cluster) else []


def kubernetes_clusters(cluster: SimCluster) -> list[Json]:
    row = {
        "id": id_of(cluster),
        "name": cluster.name,
        "compartmentId": cluster.account,
        "kubernetesVersion": "v1.33.1",
        "lifecycleState": _OKE_STATES.get(cluster.state, "ACTIVE"),
        "metadata": {"timeCreated": timestamp(cluster.created_at)},
        "freeformTags": cluster.labels,
        "definedTags": {},
    }
    return [row | cluster.traits.get("cluster", {})] if kind_of(cluster) == OKE else []


def node_pools(cluster: SimCluster) -> list[Json]:
    parent = cluster.traits.get("parent")
    placement = {"availabilityDomain": domain_of(cluster), "subnetId": ocid("subnet", 0)}
    return [
        {
            "id": _node_pool_id(cluster, group),
            "name": group.name,
            "compartmentId": cluster.account,
            "clusterId": id_of(cluster),
            "lifecycleState": "DELETING" if cluster.state == "terminating" else "ACTIVE",
            "kubernetesVersion": "v1.33.1",
            "nodeShape": group.machine_type,
            "sshPublicKey": f"ssh-rsa {CANARY}",
            "nodeConfigDetails": {
                "size": group.desired,
                "computeClusterId": id_of(parent) if parent else None,
                "placementConfigs": [placement],
            },
            **group.traits.get("pool", {}),
        }
        for group in (cluster.groups if has_node_pools(cluster) else ())
    ]


def _node_pool_id(cluster: SimCluster, group: SimGroup) -> str:
    return ocid("nodepool", f"{cluster.serial}{group.name}")


def reservation(held: SimReservation) -> Json:
    own = {"instanceShape": held.machine_type, "reservedCount": held.nodes, "usedCount": held.used}
    configs = [own, *held.traits.get("configs", ())]
    return {
        "id": ocid("capacityreservation", held.serial),
        "compartmentId": held.account,
        "displayName": held.name,
        "availabilityDomain": domain_of(held),
        "lifecycleState": held.traits.get("state", "ACTIVE"),
        "isDefaultReservation": False,
        "instanceReservationConfigs": configs,
        "reservedInstanceCount": sum(config["reservedCount"] for config in configs),
        "usedInstanceCount": sum(config["usedCount"] for config in configs),
        "timeCreated": timestamp(held.starts_at),
        "freeformTags": held.labels,
        "definedTags": {},
    }


def reservation_summary(held: SimReservation) -> list[Json]:
    return [{key: value for key, value in reservation(held).items() if key != "instanceReservationConfigs"}]
