"""The world's clusters as OCI's JSON."""

from datetime import UTC, datetime
from typing import Any

from gpufleet_sim.world import SimCluster, SimNode, SimReservation

Json = dict[str, Any]

TENANCY = "ocid1.tenancy.oc1..simulated"
MEMORY_CLUSTER, COMPUTE_CLUSTER, NETWORK = "gpu_memory_cluster", "compute_cluster", "cluster_network"
OKE, SLURM, INSTANCE_POOL, UNCLUSTERED = MACHINE_KINDS = "oke", "slurm", "instance_pool", "unclustered"
_TYPES = {
    MEMORY_CLUSTER: "computegpumemorycluster",
    COMPUTE_CLUSTER: "computecluster",
    NETWORK: "clusternetwork",
    OKE: "cluster",
    INSTANCE_POOL: "instancepool",
}
# No OCI cluster has a failed state: it stays active, on a fabric that is down.
_STATES = {
    MEMORY_CLUSTER: {"provisioning": "CREATING", "updating": "UPDATING", "terminating": "DELETING"},
    COMPUTE_CLUSTER: {},
    NETWORK: {"provisioning": "PROVISIONING", "updating": "SCALING", "terminating": "TERMINATING"},
}
# An instance runs on through a failure or maintenance; only its host or an event says otherwise.
_INSTANCE_STATES = {"provisioning": "PROVISIONING", "stopped": "STOPPED", "terminating": "TERMINATING"}
_RACK_HOSTS = 18
_ELSEWHERE = "ocid1.computecluster.oc1.iad.elsewhere"
_ONLY_IN_GET = {
    "computeClusterId",
    "instanceConfigurationId",
    "gpuMemoryClusterScaleConfig",
    "privateIpIds",
    "hpcIslandId",
    "networkBlockIds",
    "placementConfiguration",
}


def ocid(type: str, serial: int | str) -> str:
    return f"ocid1.{type}.oc1.iad.sim{serial}"


def timestamp(time: datetime) -> str:
    return time.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def kind_of(cluster: SimCluster) -> str:
    return str(cluster.traits.get("kind", MEMORY_CLUSTER))


def id_of(cluster: SimCluster) -> str:
    return ocid(_TYPES.get(kind_of(cluster), "none"), cluster.serial)


def state_of(node: SimNode) -> str:
    return str(node.traits.get("state") or _INSTANCE_STATES.get(node.state, "RUNNING"))


def domain_of(placed: SimCluster | SimReservation) -> str:
    return f"Simu:{str(placed.region).removesuffix('-1').upper()}-AD-1"


def topology(cluster: SimCluster) -> Json:
    return {
        "hpcIslandId": ocid("hpcisland", 0),
        "networkBlockId": ocid("computenetworkblock", 0),
        "localBlockId": ocid("computelocalblock", cluster.serial),
    }


def _common(cluster: SimCluster, kind: str) -> Json:
    return {
        "id": id_of(cluster),
        "compartmentId": cluster.account,
        "displayName": cluster.name,
        "lifecycleState": _STATES[kind].get(cluster.state, "RUNNING" if kind == NETWORK else "ACTIVE"),
        "timeCreated": timestamp(cluster.created_at),
        "freeformTags": cluster.labels,
        "definedTags": {},
    }


def described(cluster: SimCluster) -> Json:
    kind = kind_of(cluster)
    if kind == NETWORK:
        own = _network(cluster)
    else:
        own = _memory_cluster(cluster) if kind == MEMORY_CLUSTER else {}
        own["availabilityDomain"] = domain_of(cluster)
    return {**_common(cluster, kind), **own, **cluster.traits.get("cluster", {})}


def summary(cluster: SimCluster) -> Json:
    row = {name: value for name, value in described(cluster).items() if name not in _ONLY_IN_GET}
    if "instancePools" in row:
        row["instancePools"] = list(map(pool_summary, row["instancePools"]))
    return row


def pool_summary(pool: Json) -> Json:
    row = dict(pool)
    row["availabilityDomains"] = [each["availabilityDomain"] for each in row.pop("placementConfigurations")]
    return row


def fabric(cluster: SimCluster) -> Json:
    nodes, is_down = cluster.nodes, cluster.state == "failed"
    return {
        "id": ocid("computegpumemoryfabric", cluster.serial),
        "compartmentId": TENANCY,
        "displayName": f"fabric-{cluster.serial}",
        **{f"compute{name[0].upper()}{name[1:]}": id for name, id in topology(cluster).items()},
        "lifecycleState": "UNAVAILABLE" if is_down else "OCCUPIED",
        "fabricHealth": "UNHEALTHY" if is_down else "HEALTHY",
        "totalHostCount": max(_RACK_HOSTS, len(nodes)),
        "availableHostCount": max(0, _RACK_HOSTS - len(nodes)),
        "healthyHostCount": max(_RACK_HOSTS, len(nodes)) - sum(node.state == "failed" for node in nodes),
        "timeCreated": timestamp(cluster.created_at),
        **cluster.traits.get("fabric", {}),
    }


def _memory_cluster(cluster: SimCluster) -> Json:
    parent = cluster.traits.get("parent")
    return {
        # Each is in a compute cluster; without `parent`, that is in some other compartment.
        "computeClusterId": id_of(parent) if parent and kind_of(parent) == COMPUTE_CLUSTER else _ELSEWHERE,
        "gpuMemoryFabricId": ocid("computegpumemoryfabric", cluster.serial),
        "instanceConfigurationId": ocid("instanceconfiguration", cluster.serial),
        # It counts running and launching instances, so it falls as soon as one is terminated.
        "size": sum(not state_of(node).startswith("TERMINAT") for node in cluster.nodes),
        "gpuMemoryClusterScaleConfig": {
            "isUpsizeEnabled": True,
            "isDownsizeEnabled": True,
            # A ceiling, which Oracle advises to set as high as one will ever want.
            "targetSize": max(_RACK_HOSTS, sum(group.desired for group in cluster.groups)),
        },
        "privateIpIds": [],
        "systemTags": {},
    }


def _placement(cluster: SimCluster) -> Json:
    return {"availabilityDomain": domain_of(cluster), "primarySubnetId": ocid("subnet", 0)}


def instance_pool(cluster: SimCluster) -> Json:
    placement, parent = _placement(cluster), cluster.traits.get("parent")
    return {
        **_common(cluster, NETWORK),  # A pool has the same states.
        "id": ocid("instancepool", cluster.serial),
        "instanceConfigurationId": ocid("instanceconfiguration", cluster.serial),
        "placementConfigurations": [placement | {"computeClusterId": id_of(parent) if parent else None}],
        "size": sum(group.desired for group in cluster.groups),
        **cluster.traits.get("pool", {}),
    }


def _network(cluster: SimCluster) -> Json:
    return {
        "instancePools": [instance_pool(cluster)],
        "placementConfiguration": _placement(cluster),
        "hpcIslandId": topology(cluster)["hpcIslandId"],
        "networkBlockIds": [topology(cluster)["networkBlockId"]],
        "timeUpdated": timestamp(cluster.created_at),
    }
