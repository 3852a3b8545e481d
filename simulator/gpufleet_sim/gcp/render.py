"""The world as Google's JSON.

Traits read here:
- cluster: `kind`; `zone`; `orchestrator`, if it is not Slurm; `json`, merged over the cluster.
- group: `max_dynamic`; `reservation`, merged over its reservation; `has_reservation`.
- node: `vm_name`; `vm` and `slot`, merged over its VM and its entry in the nodes API; `busy`.
- reservation: `zone`; `shared_with`, a project; `json` and `future_json`, merged over it and its request.

In what is merged, None removes a key. A node whose `instance_id` is None is a slot with no VM.
"""

from datetime import UTC, datetime, timedelta, timezone
from typing import Any, NamedTuple

from gpufleet_sim.world import CANARY, SimCluster, SimGroup, SimNode, SimReservation

Json = dict[str, Any]

COMPUTE = "https://www.googleapis.com/compute/v1"
MACHINE_KINDS = ("gke", "slurm", "instance_group", "unclustered")
ACCELERATORS = {
    "a4-highgpu-8g": ("nvidia-b200", 8),
    "a4x-highgpu-4g": ("nvidia-gb200", 4),
    "a3-ultragpu-8g": ("nvidia-h200-141gb", 8),
    "a3-megagpu-8g": ("nvidia-h100-mega-80gb", 8),
    "a3-highgpu-8g": ("nvidia-h100-80gb", 8),
}
_PACIFIC = timezone(timedelta(hours=-8))
_SCRIPT = f"#!/bin/bash\nexport TOKEN={CANARY}"
_PURCHASE = {
    "on_demand": ("newOnDemandInstances", "STANDARD"),
    "spot": ("newSpotInstances", "SPOT"),
    "reserved": ("newReservedInstances", "RESERVATION_BOUND"),
    "flex_start": ("newFlexStartInstances", "FLEX_START"),
}
# The VM's status, the node's state and Slurm's flags. A GPU fault leaves the VM running.
_STATES = {
    "provisioning": ("STAGING", "CREATING", ["IDLE", "POWERING_UP", "NOT_RESPONDING"]),
    "ready": ("RUNNING", "ACTIVE", ["IDLE"]),
    "maintenance": ("RUNNING", "ACTIVE", ["IDLE", "MAINTENANCE"]),
    "failed": ("RUNNING", "ACTIVE", ["DOWN"]),
    "stopped": ("TERMINATED", "SUSPENDED", ["DOWN", "NOT_RESPONDING"]),
    "terminating": ("STOPPING", "DELETING", ["IDLE", "POWERING_DOWN"]),
}
_VERBS = {"provisioning": "create", "updating": "update", "terminating": "delete"}


class Placed(NamedTuple):
    cluster: SimCluster
    group: SimGroup
    node: SimNode


def tidy(fields: Json) -> Json:
    """Google leaves out what is empty, false or zero."""
    return {name: value for name, value in fields.items() if value}


def kind_of(cluster: SimCluster) -> str | None:
    """The owner of its plain machines; None for a Cluster Director cluster."""
    kind: str | None = cluster.traits.get("kind")
    return kind if kind in MACHINE_KINDS else None


def _merged(base: Json, extra: Json | None) -> Json:
    for name, value in (extra or {}).items():
        both = isinstance(value, dict) and isinstance(base.get(name), dict)
        base = base | {name: _merged(base[name], value) if both else value}
        if value is None:
            del base[name]
    return base


def compute_time(time: datetime) -> str:
    return time.astimezone(_PACIFIC).isoformat(timespec="milliseconds")


def _director_time(time: datetime, nanoseconds: int = 0) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%dT%H:%M:%S.%f}{nanoseconds:03d}Z"


def _path(cluster: SimCluster) -> str:
    return f"projects/{cluster.account}/locations/{cluster.region}/clusters/{cluster.name}"


def _zone_path(cluster: SimCluster) -> str:
    return f"projects/{cluster.account}/zones/{cluster.traits['zone']}"


def reservation_path(cluster: SimCluster, group: SimGroup) -> str:
    return f"{_zone_path(cluster)}/reservations/{cluster.name}-{group.name}"


def base_name(cluster: SimCluster, group: SimGroup) -> str:
    if kind_of(cluster) == "gke":
        return f"gke-{cluster.name}-{group.name}-{cluster.serial:08x}"
    return cluster.name if kind_of(cluster) == "instance_group" else f"{cluster.name}-{group.name}"


def _vm_name(cluster: SimCluster, group: SimGroup, node: SimNode) -> str:
    if kind_of(cluster) or cluster.traits.get("orchestrator"):
        return str(node.traits.get("vm_name", f"{base_name(cluster, group)}-{node.serial:04d}"))
    tail = f"login-{node.index + 1:03d}" if group.role == "login" else f"{group.name}-{node.index}"
    return str(node.traits.get("vm_name", f"{cluster.name}-{tail}"))


def cluster_json(cluster: SimCluster) -> Json:
    nodesets = [group for group in cluster.groups if group.role != "login"]
    login = next((group for group in cluster.groups if group.role == "login"), None)
    network = {
        "network": f"projects/{cluster.account}/global/networks/default",
        "subnetwork": f"projects/{cluster.account}/regions/{cluster.region}/subnetworks/default",
    }
    bucket = {"bucket": f"{cluster.name}-data"}
    slurm = {
        "loginNodes": login and _login_nodes(cluster, login),
        "nodeSets": [_nodeset(group) for group in nodesets],
        "partitions": [tidy({"id": "batch", "nodeSetIds": [group.name for group in nodesets]})],
        "defaultPartition": "batch",
        "prologBashScripts": [_SCRIPT],
    }
    fields = {
        "name": _path(cluster),
        "labels": cluster.labels,
        # No two clusters are created in the same nanosecond, even while the world's clock stands still.
        "createTime": _director_time(cluster.created_at, cluster.serial % 997),
        "updateTime": _director_time(cluster.created_at),
        "reconciling": cluster.state in _VERBS,
        "networkResources": {"net": {"network": network, "config": {"existingNetwork": network}}},
        "storageResources": {"data": {"bucket": bucket, "config": {"existingBucket": bucket}}},
        "computeResources": {group.name: _compute_resource(cluster, group) for group in nodesets},
        "orchestrator": None if cluster.traits.get("orchestrator") else {"slurm": tidy(slurm)},
    }
    return _merged(tidy(fields), cluster.traits.get("json"))


def _compute_resource(cluster: SimCluster, group: SimGroup) -> Json:
    machines = {"zone": cluster.traits["zone"], "machineType": group.machine_type}
    if group.purchase_option == "reserved":
        machines = {"reservation": reservation_path(cluster, group)}
    if group.purchase_option == "flex_start":
        machines["maxDuration"] = "604800s"
    return {"config": {_PURCHASE[group.purchase_option][0]: machines}}


def _nodeset(group: SimGroup) -> Json:
    dynamic = group.traits.get("max_dynamic", 100 if any(node.dynamic for node in group.nodes) else 0)
    return tidy(
        {
            "id": group.name,
            "computeId": group.name,
            "staticNodeCount": group.desired and str(group.desired),
            "maxDynamicNodeCount": dynamic and str(dynamic),
            "storageConfigs": [{"id": "data", "localMount": "/data"}],
            "computeInstance": {"startupScript": _SCRIPT, "bootDisk": {"sizeGb": "100", "type": "pd-ssd"}},
        }
    )


def _login_nodes(cluster: SimCluster, group: SimGroup) -> Json:
    names = [_vm_name(cluster, group, node) for node in group.nodes if node.instance_id]
    return tidy(
        {
            "count": group.desired and str(group.desired),
            "zone": cluster.traits["zone"],
            "machineType": group.machine_type,
            "startupScript": _SCRIPT,
            "enableOsLogin": True,
            "instances": [{"instance": f"{_zone_path(cluster)}/instances/{name}"} for name in names],
        }
    )


def operation_json(cluster: SimCluster) -> Json:
    """The cluster's latest operation."""
    about = {
        "@type": "type.googleapis.com/google.cloud.hypercomputecluster.v1.OperationMetadata",
        "target": _path(cluster),
        "verb": _VERBS.get(cluster.state, "create"),
    }
    name = f"projects/{cluster.account}/locations/{cluster.region}/operations/operation-{cluster.serial}"
    return tidy({"name": name, "metadata": about, "done": cluster.state not in _VERBS})


def slot_json(placed: Placed, now: datetime) -> Json:
    cluster, group, node = placed
    name, busy = _vm_name(*placed), node.traits.get("busy", False)
    _, state, flags = _STATES.get(node.state, ("", node.state.upper(), []))
    machine = {"instance": f"{_zone_path(cluster)}/instances/{name}", "machineType": group.machine_type}
    slurm = {
        "nodeset": group.name,
        "partitions": ["batch"],
        "states": ["ALLOCATED" if busy and flag == "IDLE" else flag for flag in flags] + ["CLOUD"],
        "reason": node.reason,
    }
    fields = {
        "name": f"{_path(cluster)}/nodes/{name}",
        "zone": cluster.traits["zone"],
        "state": state if node.instance_id or node.state == "provisioning" else "UNPROVISIONED",
        "createTime": _director_time(node.launched_at),
        "updateTime": _director_time(now),
        "runningJobs": busy,
        "acceptingJobs": node.state == "ready" and not busy,
        "slurmDetails": tidy(slurm),
        "computeEngineDetails": node.instance_id and machine,
    }
    return _merged(tidy(fields), node.traits.get("slot"))


def vm_json(placed: Placed, reservation: SimReservation | None = None) -> Json:
    cluster, group, node = placed
    zone = f"{COMPUTE}/{_zone_path(cluster)}"
    topology = {
        "cluster": f"{cluster.region}-cluster-sim",
        "block": f"{cluster.serial:032x}",
        "subblock": f"{cluster.serial:016x}{node.index // 18:016x}",
        "host": f"{int(node.instance_id or 0):032x}",
    }
    status = {
        "physicalHostTopology": topology,
        "upcomingMaintenance": _fault(placed) or _maintenance(node),
        "reservationConsumptionInfo": reservation and {"consumedReservation": _url_of(reservation)},
    }
    fields = {
        "kind": "compute#instance",
        "id": node.instance_id,
        "name": _vm_name(*placed),
        "zone": zone,
        "status": _STATES.get(node.state, (node.state.upper(),))[0],
        "machineType": f"{zone}/machineTypes/{group.machine_type}",
        "creationTimestamp": compute_time(node.launched_at),
        "lastStartTimestamp": compute_time(node.launched_at),
        "labels": _owner_labels(cluster, group) | node.labels,
        "guestAccelerators": accelerators(group.machine_type, f"{zone}/acceleratorTypes/"),
        "networkInterfaces": [{"name": "nic0", "networkIP": node.private_ip}],
        "scheduling": {"provisioningModel": _PURCHASE[group.purchase_option][1]},
        "resourceStatus": tidy(status),
        "metadata": {"items": [{"key": "startup-script", "value": _SCRIPT}]},
    }
    return _merged(tidy(fields), node.traits.get("vm"))


def _owner_labels(cluster: SimCluster, group: SimGroup) -> Json:
    gke = {
        "goog-gke-node": "",
        "goog-k8s-cluster-name": cluster.name,
        "goog-k8s-cluster-location": cluster.region,
        "goog-k8s-node-pool-name": group.name,
    }
    slurm = {"slurm_cluster_name": cluster.name, "slurm_instance_role": group.role}
    own: dict[str, Json] = {"gke": gke, "slurm": slurm}
    kind = kind_of(cluster)
    return cluster.labels | own.get(kind, {}) if kind else {}


def accelerators(machine_type: str, prefix: str = "") -> list[Json]:
    if machine_type not in ACCELERATORS:
        return []
    name, count = ACCELERATORS[machine_type]
    return [{"acceleratorType": prefix + name, "acceleratorCount": count}]


def _fault(placed: Placed) -> Json | None:
    """With no nodes API to tell of it, a fault shows as the repair that Google schedules."""
    if placed.node.state != "failed" or not kind_of(placed.cluster):
        return None
    return {"type": "UNSCHEDULED", "maintenanceStatus": "PENDING", "maintenanceReasons": ["FAILURE_GPU_XID"]}


def _maintenance(node: SimNode) -> Json | None:
    if node.state != "maintenance" and not node.maintenance_at:
        return None
    return tidy(
        {
            "type": "SCHEDULED",
            "maintenanceStatus": "ONGOING" if node.state == "maintenance" else "PENDING",
            "maintenanceReasons": ["PLANNED_UPDATE"],
            "windowStartTime": node.maintenance_at and compute_time(node.maintenance_at),
        }
    )


def reservation_json(cluster: SimCluster, group: SimGroup) -> Json:
    fields = {
        "kind": "compute#reservation",
        "name": f"{cluster.name}-{group.name}",
        "status": "READY",
        "deploymentType": "DENSE",
        "specificReservation": {
            "count": "256",
            "inUseCount": str(len(group.nodes)),
            "instanceProperties": _reserved_machine(group.machine_type),
        },
    }
    return _merged(fields, group.traits.get("reservation"))


def _reserved_machine(machine_type: str) -> Json:
    return tidy({"machineType": machine_type, "guestAccelerators": accelerators(machine_type)})


def zone_of(reservation: SimReservation) -> str:
    return str(reservation.traits.get("zone", f"{reservation.region}-a"))


def _url_of(reservation: SimReservation, collection: str = "reservations") -> str:
    zone = f"projects/{reservation.account}/zones/{zone_of(reservation)}"
    return f"{COMPUTE}/{zone}/{collection}/{reservation.name}"


def held_reservation_json(reservation: SimReservation) -> Json:
    fields = {
        "kind": "compute#reservation",
        "name": reservation.name,
        "selfLink": _url_of(reservation),
        "status": "READY",
        "creationTimestamp": compute_time(reservation.starts_at),
        "deleteAtTime": reservation.ends_at and compute_time(reservation.ends_at),
        "specificReservation": {
            "count": str(reservation.nodes),
            "inUseCount": str(reservation.used),
            "instanceProperties": _reserved_machine(reservation.machine_type),
        },
    }
    return _merged(tidy(fields), reservation.traits.get("json"))


def future_reservation_json(reservation: SimReservation, now: datetime) -> Json:
    """It stays listed after it has made its reservation."""
    window = {"startTime": reservation.starts_at, "endTime": reservation.ends_at}
    made = {"procurementStatus": "FULFILLED", "autoCreatedReservations": [_url_of(reservation)]}
    fields = {
        "kind": "compute#futureReservation",
        "name": f"{reservation.name}-request",
        "selfLink": _url_of(reservation, "futureReservations") + "-request",
        "reservationName": reservation.name,
        "status": made if reservation.starts_at <= now else {"procurementStatus": "APPROVED"},
        "timeWindow": {name: compute_time(time) for name, time in window.items() if time},
        "specificSkuProperties": {
            "totalCount": str(reservation.nodes),
            "instanceProperties": _reserved_machine(reservation.machine_type),
        },
    }
    return _merged(fields, reservation.traits.get("future_json"))
