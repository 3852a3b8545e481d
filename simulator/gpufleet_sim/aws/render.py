"""The world in SageMaker's shapes.

Cluster traits: `continuous=False` (the older kind, with no logical ids), `orchestrator="eks"`, and
`summary` or `describe`, whose members are laid over the reply's.
Group traits: `restricted`, `machine_types` (a flexible group), `plan_ends_at`, `plan_status`, `describe`,
and `ultra_servers`, a map of id to health. A `reserved` group has a training plan.
Node traits: `status`, `machine_type`, `ultra_server`, `summary` and `describe`.
"""

from collections import Counter
from datetime import timedelta
from typing import Any

from gpufleet_sim.world import CANARY, SimCluster, SimGroup, SimNode

Json = dict[str, Any]

_CLUSTER_STATUS = {
    "provisioning": "Creating",
    "ready": "InService",
    "updating": "Updating",
    "failed": "Failed",
    "terminating": "Deleting",
}
_NODE_STATUS = {
    "provisioning": "Pending",
    "ready": "Running",
    "maintenance": "SystemUpdating",
    "failed": "Failure",
    "terminating": "ShuttingDown",
    "stopped": "NotFound",  # HyperPod cannot stop a node
}
_LIFE_CYCLE = {"SourceS3Uri": "s3://sagemaker-simulated/lifecycle/", "OnCreate": "on_create.sh"}
_STORAGE = [{"EbsVolumeConfig": {"VolumeSizeInGB": 500}}]
_IMAGE = "ami-0123456789abcdef0"
_ULTRA_SERVER_TYPE = "ml.u-p6e-gb200x72"


def _arn(cluster: SimCluster, resource: str) -> str:
    return f"arn:aws:sagemaker:{cluster.region}:{cluster.account}:{resource}"


def cluster_arn(cluster: SimCluster) -> str:
    return _arn(cluster, f"cluster/sim{cluster.serial:09d}")


def plan_arn(cluster: SimCluster, group: SimGroup) -> str:
    return _arn(cluster, f"training-plan/plan-{cluster.serial}-{group.name}")


def capacity_arn(cluster: SimCluster, group: SimGroup) -> str:
    return _arn(cluster, f"reserved-capacity/capacity-{cluster.serial}-{group.name}")


def logical_id(node: SimNode) -> str:
    return f"{node.serial:08x}-0000-4000-8000-{node.serial:012x}"


def is_continuous(cluster: SimCluster) -> bool:
    return bool(cluster.traits.get("continuous", True))


def planned(cluster: SimCluster) -> list[SimGroup]:
    return [group for group in cluster.groups if group.purchase_option == "reserved"]


def tags(cluster: SimCluster) -> list[Json]:
    return [{"Key": key, "Value": value} for key, value in cluster.labels.items()]


def _on_eks(cluster: SimCluster) -> bool:
    return cluster.traits.get("orchestrator") == "eks"


def _overlaid(reply: Json, traits: Json, name: str) -> Json:
    """A member set to None is left out."""
    if name not in traits:
        return reply
    return {key: value for key, value in (reply | traits[name]).items() if value is not None}


def _cluster(cluster: SimCluster) -> Json:
    return {
        "ClusterArn": cluster_arn(cluster),
        "ClusterName": cluster.name,
        "CreationTime": cluster.created_at.timestamp(),
        "ClusterStatus": _CLUSTER_STATUS.get(cluster.state, cluster.state),
    }


def cluster_summary(cluster: SimCluster) -> Json:
    plans = [plan_arn(cluster, group) for group in planned(cluster)]
    return _overlaid(_cluster(cluster) | {"TrainingPlanArns": plans}, cluster.traits, "summary")


def cluster_description(cluster: SimCluster) -> Json:
    eks = {"Eks": {"ClusterArn": f"arn:aws:eks:{cluster.region}:{cluster.account}:cluster/{cluster.name}"}}
    reply = _cluster(cluster) | {
        "FailureMessage": cluster.reason or "",
        "InstanceGroups": [_group(cluster, g) for g in cluster.groups if not g.traits.get("restricted")],
        "RestrictedInstanceGroups": [
            _group(cluster, g) for g in cluster.groups if g.traits.get("restricted")
        ],
        "VpcConfig": {"SecurityGroupIds": ["sg-0123456789abcdef0"], "Subnets": ["subnet-0123456789abcdef0"]},
        "Orchestrator": eks if _on_eks(cluster) else {"Slurm": {"SlurmConfigStrategy": "Managed"}},
        "NodeRecovery": "Automatic",
    }
    if is_continuous(cluster):
        reply["NodeProvisioningMode"] = "Continuous"
    return _overlaid(reply, cluster.traits, "describe")


def _group(cluster: SimCluster, group: SimGroup) -> Json:
    reserved = group.purchase_option == "reserved"
    reply: Json = {
        "InstanceGroupName": group.name,
        "InstanceType": group.machine_type,
        "CurrentCount": sum(node.instance_id is not None for node in group.nodes),
        "TargetCount": group.desired,
        "Status": "Deleting" if cluster.state == "terminating" else "InService",
        "ExecutionRole": f"arn:aws:iam::{cluster.account}:role/hyperpod",
        "ThreadsPerCore": 1,
        "InstanceStorageConfigs": _STORAGE,
        "TrainingPlanArn": plan_arn(cluster, group) if reserved else "",
        "TrainingPlanStatus": group.traits.get("plan_status", "Active") if reserved else "NotApplicable",
    }
    if not group.traits.get("restricted"):
        reply["LifeCycleConfig"] = _LIFE_CYCLE
        if group.purchase_option == "spot":
            reply["CapacityRequirements"] = {"Spot": {}}
        if not _on_eks(cluster):
            reply["SlurmConfig"] = {"NodeType": group.role.title()}
    if types := group.traits.get("machine_types"):
        del reply["InstanceType"]
        counts = Counter(_machine_type(group, node) for node in group.nodes if node.instance_id)
        reply["InstanceRequirements"] = {"CurrentInstanceTypes": types, "DesiredInstanceTypes": types}
        reply["InstanceTypeDetails"] = [{"InstanceType": t, "CurrentCount": n} for t, n in counts.items()]
    return _overlaid(reply, group.traits, "describe")


def _machine_type(group: SimGroup, node: SimNode) -> str:
    return str(node.traits.get("machine_type", group.machine_type))


def _node(group: SimGroup, node: SimNode, logical_ids: bool) -> Json:
    status = node.traits.get("status") or _NODE_STATUS.get(node.state, node.state)
    reply: Json = {
        "InstanceGroupName": group.name,
        "InstanceType": _machine_type(group, node),
        "InstanceStatus": {"Status": status, "Message": node.reason or ""},
    }
    if logical_ids:
        reply["NodeLogicalId"] = logical_id(node)
    if node.instance_id:
        reply["InstanceId"] = node.instance_id
        reply["LaunchTime"] = reply["LastSoftwareUpdateTime"] = node.launched_at.timestamp()
        reply["PrivateDnsHostname"] = f"ip-{node.private_ip.replace('.', '-')}.ec2.internal"
    if server := node.traits.get("ultra_server"):
        reply["UltraServerInfo"] = {"Id": server, "Type": _ULTRA_SERVER_TYPE}
    return reply


def node_summary(group: SimGroup, node: SimNode, logical_ids: bool) -> Json:
    return _overlaid(_node(group, node, logical_ids), node.traits, "summary")


def node_description(cluster: SimCluster, group: SimGroup, node: SimNode) -> Json:
    reply = _node(group, node, is_continuous(cluster)) | {
        "LifeCycleConfig": _LIFE_CYCLE,
        "ThreadsPerCore": 1,
        "InstanceStorageConfigs": _STORAGE,
        "CurrentImageId": _IMAGE,
        "DesiredImageId": _IMAGE,
        "CapacityType": "Spot" if group.purchase_option == "spot" else "OnDemand",
    }
    if node.instance_id:
        reply["PrivatePrimaryIp"] = node.private_ip
        reply["Placement"] = {"AvailabilityZone": f"{cluster.region}a", "AvailabilityZoneId": "sim1-az1"}
    if node.labels:
        reply["KubernetesConfig"] = {"CurrentLabels": node.labels, "DesiredLabels": node.labels}
    return _overlaid(reply, node.traits, "describe")


def plan(cluster: SimCluster, group: SimGroup) -> Json:
    term = {
        "Status": group.traits.get("plan_status", "Active"),
        "StartTime": cluster.created_at.timestamp(),
        "EndTime": group.traits.get("plan_ends_at", cluster.created_at + timedelta(days=90)).timestamp(),
        "TotalInstanceCount": group.desired,
    }
    capacity = term | {
        "ReservedCapacityArn": capacity_arn(cluster, group),
        "ReservedCapacityType": "UltraServer" if group.traits.get("ultra_servers") else "Instance",
        "InstanceType": group.machine_type,
    }
    return term | {
        "TrainingPlanArn": plan_arn(cluster, group),
        "TrainingPlanName": plan_arn(cluster, group).rpartition("/")[2],
        # HyperPod returns no script or metadata; the fee is what must not be kept.
        "UpfrontFee": CANARY,
        "InUseInstanceCount": sum(node.instance_id is not None for node in group.nodes),
        "TargetResources": ["hyperpod-cluster"],
        "ReservedCapacitySummaries": [capacity],
    }


def ultra_servers(cluster: SimCluster, group: SimGroup) -> list[Json]:
    failed = Counter(node.traits.get("ultra_server") for node in group.nodes if node.state == "failed")
    return [
        {
            "UltraServerId": server,
            "UltraServerType": _ULTRA_SERVER_TYPE,
            "AvailabilityZone": f"{cluster.region}a",
            "InstanceType": group.machine_type,
            "TotalInstanceCount": 18,
            "UnhealthyInstanceCount": failed[server],
            "HealthStatus": health,
        }
        for server, health in group.traits.get("ultra_servers", {}).items()
    ]
