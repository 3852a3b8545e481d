"""SageMaker's replies as cluster and group records. Nothing here makes a call."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from gpufleet.adapter.catalogue import Catalogue
from gpufleet.clouds.aws.regions import partition_of
from gpufleet.model.scope import Scope
from gpufleet.support.values import only
from gpufleet_schemas import Cluster, Group
from gpufleet_schemas.details.aws import AwsCluster, AwsGroup

Json = dict[str, Any]

_STATES = {
    "Creating": "provisioning",
    "InService": "ready",
    # A degraded group still runs; its nodes and its shortfall say what is missing.
    "Degraded": "ready",
    "Updating": "updating",
    "SystemUpdating": "updating",
    "RollingBack": "updating",
    "Failed": "failed",
    "Deleting": "terminating",
}
_ROLES = {"Compute": "compute", "Login": "login", "Controller": "controller"}
_MAPS = {"CurrentLabels", "DesiredLabels", "ActiveOperations"}


@lru_cache(maxsize=1024)
def _snake(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name.replace("FSx", "Fsx").replace("GiB", "Gib")).lower()


def renamed(value: Any) -> Any:
    """A reply under the field names of the details models, which keep only what they declare."""
    if isinstance(value, dict):
        return {
            _snake(name): item if name in _MAPS else renamed(item)
            for name, item in value.items()
            if item is not None
        }
    return [renamed(item) for item in value] if isinstance(value, list) else value


def cluster_id(scope: Scope, arn: str) -> str:
    """Names are reused; the id that ends the ARN is not."""
    return f"aws:{scope.account}:{scope.region}:{arn.split('/', 1)[1]}"


def cluster_arn(id: str) -> str:
    _, account, region, own_id = id.split(":", 3)
    return f"arn:{partition_of(region)}:sagemaker:{region}:{account}:cluster/{own_id}"


def has_logical_ids(cluster: Cluster) -> bool:
    return isinstance(cluster.details, AwsCluster) and cluster.details.node_provisioning_mode == "Continuous"


def cluster_record(scope: Scope, summary: Json, described: Json, tags: dict[str, str]) -> Cluster:
    status = described["ClusterStatus"]
    uses_efa = any(
        (group.get("NetworkInterface") or {}).get("InterfaceType") for group in described["InstanceGroups"]
    )
    return Cluster(
        id=cluster_id(scope, described["ClusterArn"]),
        cloud="aws",
        account=scope.account,
        region=scope.region,
        name=described.get("ClusterName") or summary.get("ClusterName"),
        kind="hyperpod",
        native_id=described["ClusterArn"],
        state=_STATES.get(status, "unknown"),
        native_state=status,
        state_reason=described.get("FailureMessage"),
        # Older Slurm clusters have no Orchestrator at all.
        orchestrator="eks" if (described.get("Orchestrator") or {}).get("Eks") else "slurm",
        interconnect="efa" if uses_efa else None,
        labels=tags,
        created_at=described.get("CreationTime") or summary.get("CreationTime"),
        details=AwsCluster.model_validate(renamed(summary | described)),
    )


def groups_in(described: Json, summaries: Sequence[Json]) -> dict[str, Json]:
    """Ordinary and restricted groups by name, and a bare one for any that only its nodes still name."""
    names = dict.fromkeys(summary["InstanceGroupName"] for summary in summaries)
    groups = [
        *({"InstanceGroupName": name} for name in names),
        *described["InstanceGroups"],
        *(group | {"Restricted": True} for group in described.get("RestrictedInstanceGroups") or ()),
    ]
    return {group["InstanceGroupName"]: group for group in groups}


def group_record(
    cluster: Cluster, group: Json, plan: Json | None, ultra_servers: Sequence[Json], catalogue: Catalogue
) -> Group:
    types = _machine_types(group)
    gpus = [catalogue.gpus(machine_type) for machine_type in types]
    status = group.get("Status")
    slurm_role = _ROLES.get((group.get("SlurmConfig") or {}).get("NodeType", ""))
    return Group(
        id=f"{cluster.id}/{group['InstanceGroupName']}",
        cloud="aws",
        account=cluster.account,
        region=cluster.region,
        name=group["InstanceGroupName"],
        cluster_id=cluster.id,
        cluster_name=cluster.name,
        state=_STATES.get(status, "unknown") if status else None,
        role="compute" if cluster.orchestrator == "eks" else slurm_role,
        machine_type=only(types),
        gpu_model=only({each["gpu_model"] for each in gpus}),
        gpus_per_node=only({each["gpu_count"] for each in gpus}),
        desired_nodes=group.get("TargetCount"),
        purchase_option=_purchase_option(group),
        capacity_ends_at=plan.get("EndTime") if plan else None,
        details=AwsGroup.model_validate(
            renamed(group | {"TrainingPlan": plan, "UltraServers": list(ultra_servers)})
        ),
    )


def ultra_capacities(plan: Json) -> list[str]:
    """The ARNs of the plan's reservations that hold UltraServers now."""
    return [
        capacity["ReservedCapacityArn"]
        for capacity in plan.get("ReservedCapacitySummaries") or ()
        if capacity.get("ReservedCapacityType") == "UltraServer" and capacity.get("Status") == "Active"
    ]


def _machine_types(group: Json) -> set[str]:
    flexible = group.get("InstanceRequirements") or {}
    listed = {*(flexible.get("CurrentInstanceTypes") or ()), *(flexible.get("DesiredInstanceTypes") or ())}
    return listed or set(filter(None, [group.get("InstanceType")]))


def _purchase_option(group: Json) -> str | None:
    # Spot is marked by an empty object.
    if (group.get("CapacityRequirements") or {}).get("Spot") is not None:
        return "spot"
    if group.get("TrainingPlanArn"):
        return "reserved"
    return "on_demand" if "TargetCount" in group else None
