"""A simulated machine as a Node.

A cluster with the trait `on`, a cluster of another cloud, has that one's machines as its Nodes.

A node's trait `kubernetes` is what only Kubernetes sees of it: `dead gpu`, `not ready`, `cordoned`,
`plugin down` or `absent`. Its trait `node`, or its group's, is a JSON merge patch for the whole Node.
"""

import re
from datetime import datetime
from hashlib import md5
from typing import Any
from uuid import UUID

from gpufleet_sim.world import CANARY, SimCluster, SimGroup, SimNode

Json = dict[str, Any]

_TAINTS = {
    "provisioning": "node.cloudprovider.kubernetes.io/uninitialized",
    "stopped": "node.cloudprovider.kubernetes.io/shutdown",
    "terminating": "ToBeDeletedByClusterAutoscaler",
}
_POOL_LABELS = {
    "aws": "eks.amazonaws.com/nodegroup",
    "gcp": "cloud.google.com/gke-nodepool",
    "oci": "oke.oraclecloud.com/pool.name",
    "yandex": "yandex.cloud/node-group-id",
    "kubernetes": "compute.coreweave.com/node-pool",
}
_SPOT_LABELS = {"gcp": {"cloud.google.com/gke-spot": "true"}, "yandex": {"yandex.cloud/preemptible": "true"}}
# The simulated types that have not eight GPUs.
_GPUS = {
    r"(ml\.)?[cmrt]\d.*|[nec]2.*|.*Standard\..*|standard-v\d|cpu.*": 0,
    r".*[.-](\d)g?": None,
    r".*gb200.*": 4,
}


def stamp(time: datetime) -> str:
    return f"{time:%Y-%m-%dT%H:%M:%SZ}"


def uid(*parts: object) -> str:
    return str(UUID(bytes=md5(repr(parts).encode()).digest(), version=4))


def namespace_json(cluster: SimCluster) -> Json:
    about = {
        "name": "kube-system",
        "uid": uid(cluster.serial),
        "creationTimestamp": stamp(cluster.created_at),
    }
    return {"kind": "Namespace", "apiVersion": "v1", "metadata": about, "status": {"phase": "Active"}}


def members(cluster: SimCluster) -> list[tuple[SimCluster, SimGroup, SimNode]]:
    """Each Node's machine, with its own cloud's cluster and group."""
    return [
        (home, group, node)
        for home in filter(None, (cluster, cluster.traits.get("on")))
        for group in home.groups
        for node in group.nodes
        if node.instance_id and node.traits.get("kubernetes") != "absent"
    ]


def is_ready(node: SimNode) -> bool:
    return node.traits.get("kubernetes") != "not ready" and node.state not in ("provisioning", "stopped")


def node_json(home: SimCluster, group: SimGroup, node: SimNode, since: datetime, now: datetime) -> Json:
    """`since` is when it last became Ready, or ceased to be."""
    seen, gpus = node.traits.get("kubernetes"), _gpus_of(group.machine_type)
    name, is_own = f"node-{node.serial}", home.cloud == "kubernetes"
    is_cordoned = seen == "cordoned" or (is_own and node.state == "maintenance")
    taints = [_TAINTS.get(node.state), "node.kubernetes.io/unschedulable" if is_cordoned else None]
    conditions = [("MemoryPressure", "False", "KubeletHasSufficientMemory"), _ready(node)]
    if is_own and node.state == "failed":
        conditions.append(("SysLogsXIDError", "True", re.sub(r"\W", "", (node.reason or "Xid 79").title())))
    working = {"dead gpu": gpus - 1, "plugin down": 0}.get(seen or "", gpus)
    annotations = {"node.alpha.kubernetes.io/ttl": "0", "example.com/bootstrap": CANARY}
    if home.cloud == "gcp":
        annotations["container.googleapis.com/instance_id"] = str(node.instance_id)
    times = {"lastHeartbeatTime": stamp(now), "lastTransitionTime": stamp(since)}
    whole = {
        "metadata": {
            "name": name,
            "uid": uid(node.serial, node.instance_id),
            "resourceVersion": str(int(now.timestamp())),
            "creationTimestamp": stamp(node.launched_at),
            "labels": {"kubernetes.io/hostname": name, **_labels(home, group, node, gpus, now)},
            "annotations": annotations,
        },
        "spec": {
            "providerID": _provider_id(home, group, node),
            "unschedulable": is_cordoned or None,
            "taints": [{"key": key, "effect": "NoSchedule"} for key in taints if key] or None,
        },
        "status": {
            "capacity": {"cpu": "128", "pods": "110", "nvidia.com/gpu": str(gpus) if gpus else None},
            "allocatable": {"cpu": "127", "pods": "110", "nvidia.com/gpu": str(working) if gpus else None},
            "conditions": [
                {"type": kind, "status": status, **times, "reason": reason, "message": f"As of {now}"}
                for kind, status, reason in conditions
            ],
            "addresses": [{"type": "InternalIP", "address": node.private_ip}],
            "nodeInfo": {"systemUUID": uid(node.instance_id), "kubeletVersion": "v1.34.3"},
            "images": [{"names": [f"example.com/train:{now:%H%M}"], "sizeBytes": 9_000_000_000}],
        },
    }
    return patched(patched(patched({}, whole), group.traits.get("node", {})), node.traits.get("node", {}))


def patched(target: Json, patch: Json) -> Json:
    result = dict(target)
    for key, value in patch.items():
        result[key] = patched(result.get(key) or {}, value) if isinstance(value, dict) else value
    return {key: value for key, value in result.items() if value is not None}


def _gpus_of(machine_type: str) -> int:
    for form, gpus in _GPUS.items():
        if found := re.fullmatch(form, machine_type):
            return int(found[1]) if gpus is None else gpus
    return 8


def _ready(node: SimNode) -> tuple[str, str, str]:
    if is_ready(node):
        return "Ready", "True", "KubeletReady"
    if node.state == "provisioning":
        return "Ready", "False", "KubeletNotReady"
    return "Ready", "Unknown", "NodeStatusUnknown"


def _labels(home: SimCluster, group: SimGroup, node: SimNode, gpus: int, now: datetime) -> Json:
    pool = "karpenter.sh/nodepool" if node.dynamic else _POOL_LABELS[home.cloud]
    if group.machine_type.startswith("ml."):
        pool = "sagemaker.amazonaws.com/instance-group-name"
    labels = {
        "node.kubernetes.io/instance-type": group.machine_type,
        "topology.kubernetes.io/region": home.region,
        pool: group.name,
    }
    if group.purchase_option == "spot":
        labels |= _SPOT_LABELS.get(home.cloud, {"karpenter.sh/capacity-type": "spot"})
    if home.cloud != "kubernetes":
        return labels
    discovered = {
        "nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3",
        "nvidia.com/gpu.count": str(gpus),
        "nvidia.com/gpu.memory": "81559",
        "nvidia.com/gpu.replicas": "1",
        "nvidia.com/gfd.timestamp": str(int(now.timestamp())),
    }
    return labels | (discovered if gpus else {}) | node.labels


def _provider_id(home: SimCluster, group: SimGroup, node: SimNode) -> str:
    if group.machine_type.startswith("ml."):
        return f"aws:///use1-az4/sagemaker/cluster/hyperpod-{home.serial:012d}-{node.instance_id}"
    return {
        "aws": f"aws:///{home.region}a/{node.instance_id}",
        "gcp": f"gce://{home.account}/{home.region}-a/{home.name}-{group.name}-{node.index}",
        "oci": f"{node.instance_id}",
        "yandex": f"yandex://{node.instance_id}",
        "kubernetes": f"simulated://{node.instance_id}",
    }[home.cloud]
