"""SageMaker's replies as records. Nothing here makes a call."""

import re
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any

from pydantic import TypeAdapter

from gpufleet.adapter.catalogue import Catalogue
from gpufleet.adapter.last_known import Known, keep_supplied, last_value, mark_pending
from gpufleet.clouds.aws.permissions import DESCRIBE_NODE, DESCRIBED_DETAILS, LIST_NODES
from gpufleet.clouds.aws.reservations import plan_id
from gpufleet.clouds.aws.source import partition_of
from gpufleet.model.scope import Scope
from gpufleet.support.failures import Malformed
from gpufleet.support.values import only
from gpufleet_schemas import Cluster, Group, Node
from gpufleet_schemas.base import Time
from gpufleet_schemas.details.aws import AwsCluster, AwsGroup, AwsNode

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
_NODE_STATES = {
    "Pending": "provisioning",
    "Running": "ready",
    "SystemUpdating": "maintenance",
    "DeepHealthCheckInProgress": "maintenance",
    "DetachInProgress": "maintenance",
    "AttachInProgress": "maintenance",
    "Failure": "failed",
    "ShuttingDown": "terminating",
}
_PATCHING = ("InProgress", "RollbackInProgress")
_ROLES = {"Compute": "compute", "Login": "login", "Controller": "controller"}
_MAPS = {"CurrentLabels", "DesiredLabels", "ActiveOperations"}
_time = TypeAdapter[datetime | None](Time | None).validate_python


@lru_cache(maxsize=1024)
def _snake(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name.replace("FSx", "Fsx").replace("GiB", "Gib")).lower()


def _renamed(value: Any) -> Any:
    """A reply under the field names of the details models, which keep only what they declare."""
    if isinstance(value, dict):
        return {
            _snake(name): item if name in _MAPS else _renamed(item)
            for name, item in value.items()
            if item is not None
        }
    return [_renamed(item) for item in value] if isinstance(value, list) else value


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
        details=AwsCluster.model_validate(_renamed(summary | described)),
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
            _renamed(group | {"TrainingPlan": plan, "UltraServers": list(ultra_servers)})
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


def node_record(
    summary: Json, group: Group, logical_ids: bool, known: Known, catalogue: Catalogue
) -> Node | None:
    """The node, with its last described values, and pending a describe if it is new or has changed.

    A slot with no instance has nothing to describe, so it is never pending.
    """
    columns, details = _summarized(summary, logical_ids)
    key = details["node_logical_id"] or columns["instance_id"]
    if key is None:
        if columns["native_state"] == "Pending":
            return None  # It has no identity until its instance arrives.
        raise Malformed("a node has no id", operation=LIST_NODES.name)
    id = f"{group.cluster_id}/nodes/{key}"
    last = known.node(id, columns["instance_id"])
    state = _node_state(columns["native_state"], group, last)
    # These can change while the summary does not, and so call for no describe.
    derived = {
        "id": id,
        "state": state,
        "state_reason": None if state == "ready" else details["status_message"],
        "cluster_id": group.cluster_id,
        "cluster_name": group.cluster_name,
        "role": group.role,
        "purchase_option": group.purchase_option,
        "reservation_id": plan_id(plan) if (plan := last_value(group, "details.training_plan_arn")) else None,
        **catalogue.gpus(columns["machine_type"]),
    }
    same_summary = last is not None and _holds(last, columns) and _holds(last.details, details)
    if last is not None and same_summary and _holds(last, derived):
        return last  # Nearly every node of a steady sync ends here, which is far cheaper than building it.

    place = {"cloud": "aws", "account": group.account, "region": group.region}
    node = Node.model_validate({**place, **derived, **columns, "details": {"cloud": "aws", **details}})
    if node.instance_id is None:
        return node
    hostname = node.hostname
    node = keep_supplied(node, last, DESCRIBE_NODE)
    if hostname and hostname != node.hostname:
        node = node.model_copy(update={"hostname": hostname})
    return node if same_summary or node.pending else mark_pending(node, DESCRIBE_NODE)


def described_node(node: Node, reply: Json) -> Node:
    """The node with the fields that only a describe has. Its state stays that of the listing."""
    if reply["InstanceId"] != node.instance_id:
        return node
    placement = reply.get("Placement") or {}
    found = _renamed(reply | placement)
    details = {name: value for name, value in vars(node.details).items() if name not in DESCRIBED_DETAILS}
    details |= {name: found[name] for name in DESCRIBED_DETAILS if name in found}
    return Node.model_validate(
        vars(node)
        | {
            "zone": placement.get("AvailabilityZone"),
            "private_ip": reply.get("PrivatePrimaryIp"),
            # Not every summary has it.
            "hostname": node.hostname or reply.get("PrivateDnsHostname"),
            "image_id": reply.get("CurrentImageId"),
            "labels": (reply.get("KubernetesConfig") or {}).get("CurrentLabels") or {},
            "details": AwsNode.model_validate(details),
            "pending": [name for name in node.pending if name != DESCRIBE_NODE.name],
        }
    )


def _node_state(status: str, group: Group, last: Node | None) -> str:
    """A patch retries through a brief Failure. A node that had failed before the patch began stays failed."""
    if status == "Failure" and getattr(group.details, "software_update_status", None) in _PATCHING:
        return "failed" if last and (last.state, last.native_state) == ("failed", status) else "maintenance"
    return _NODE_STATES.get(status, "unknown")


def _summarized(summary: Json, logical_ids: bool) -> tuple[Json, Json]:
    """The columns and details that a summary gives, in the form that a record holds them."""
    status = summary["InstanceStatus"]
    instance_id = summary.get("InstanceId") or None
    logical_id = (summary.get("NodeLogicalId") or None) if logical_ids else None
    ultra_server = summary.get("UltraServerInfo") or {}
    # The model requires a launch time even of a slot that has launched nothing.
    machine = summary if instance_id else {}
    columns = {
        "name": instance_id or logical_id,
        "group": summary["InstanceGroupName"],
        "instance_id": instance_id,
        "native_state": status["Status"] or None,
        "machine_type": summary.get("InstanceType") or None,
        "fabric_id": ultra_server.get("Id") or None,
        "launched_at": _time(machine.get("LaunchTime") or None),
    }
    if hostname := machine.get("PrivateDnsHostname"):
        columns["hostname"] = hostname
    return columns, {
        "node_logical_id": logical_id,
        "status_message": status.get("Message") or None,
        "last_software_update_time": _time(machine.get("LastSoftwareUpdateTime") or None),
        "current_image_release_version": summary.get("CurrentImageReleaseVersion") or None,
        "image_version_status": summary.get("ImageVersionStatus") or None,
        "ultra_server_type": ultra_server.get("Type") or None,
    }


def _holds(model: object, values: Json) -> bool:
    return model is not None and values.items() <= vars(model).items()
