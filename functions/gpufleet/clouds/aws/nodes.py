"""Node records from summaries, and what a describe adds to them. Nothing here makes a call."""

from datetime import datetime

from pydantic import TypeAdapter

from gpufleet.adapter.catalogue import Catalogue
from gpufleet.adapter.last_known import Known, keep_supplied, mark_pending
from gpufleet.clouds.aws.normalize import Json, renamed
from gpufleet.clouds.aws.permissions import DESCRIBE_NODE, DESCRIBED_DETAILS, LIST_NODES
from gpufleet.support.failures import Malformed
from gpufleet_schemas import Group, Node
from gpufleet_schemas.base import Time
from gpufleet_schemas.details.aws import AwsNode

_STATES = {
    "Pending": "provisioning",
    "Running": "ready",
    "SystemUpdating": "maintenance",
    "DeepHealthCheckInProgress": "maintenance",
    "DetachInProgress": "maintenance",
    "AttachInProgress": "maintenance",
    "Failure": "failed",
    "ShuttingDown": "terminating",
}
_time = TypeAdapter[datetime | None](Time | None).validate_python


def node_record(
    summary: Json, group: Group, logical_ids: bool, known: Known, catalogue: Catalogue
) -> Node | None:
    """The node, with its last described values, and pending a describe if it is new or has changed.

    A slot with no instance has nothing to describe, so it is never pending.
    """
    columns, details = _summarized(summary, logical_ids)
    key = details["node_logical_id"] or columns["instance_id"]
    if key is None:
        if columns["state"] == "provisioning":
            return None  # it has no identity until its instance arrives
        raise Malformed("a node has no id", operation=LIST_NODES.name)
    derived = {
        "id": f"{group.cluster_id}/nodes/{key}",
        "cluster_id": group.cluster_id,
        "cluster_name": group.cluster_name,
        "role": group.role,
        "purchase_option": group.purchase_option,
        **catalogue.gpus(columns["machine_type"]),
    }
    last = known.node(str(derived["id"]), columns["instance_id"])
    same_summary = last is not None and _holds(last, columns) and _holds(last.details, details)
    if last is not None and same_summary and _holds(last, derived):
        return last  # nearly every node of a steady sync, at a fraction of the cost of building it

    place = {"cloud": "aws", "account": group.account, "region": group.region}
    node = Node.model_validate({**place, **derived, **columns, "details": {"cloud": "aws", **details}})
    if node.instance_id is None:
        return node
    hostname = node.hostname
    node = keep_supplied(node, last, DESCRIBE_NODE)
    if hostname and hostname != node.hostname:
        node = node.model_copy(update={"hostname": hostname})
    return node if same_summary or node.pending else mark_pending(node, DESCRIBE_NODE)


def described(node: Node, reply: Json) -> Node:
    """The node with the fields that only a describe has. Its state stays that of the listing."""
    if reply["InstanceId"] != node.instance_id:
        return node
    placement = reply.get("Placement") or {}
    found = renamed(reply | placement)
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


def _summarized(summary: Json, logical_ids: bool) -> tuple[Json, Json]:
    """The columns and details that a summary gives, in the form that a record holds them."""
    status = summary["InstanceStatus"]
    state = _STATES.get(status["Status"], "unknown")
    message = status.get("Message") or None
    instance_id = summary.get("InstanceId") or None
    logical_id = (summary.get("NodeLogicalId") or None) if logical_ids else None
    ultra_server = summary.get("UltraServerInfo") or {}
    # The model requires a launch time even of a slot that has launched nothing.
    machine = summary if instance_id else {}
    columns = {
        "name": instance_id or logical_id,
        "group": summary["InstanceGroupName"],
        "instance_id": instance_id,
        "state": state,
        "native_state": status["Status"] or None,
        "state_reason": None if state == "ready" else message,
        "machine_type": summary.get("InstanceType") or None,
        "fabric_id": ultra_server.get("Id") or None,
        "launched_at": _time(machine.get("LaunchTime") or None),
    }
    if hostname := machine.get("PrivateDnsHostname"):
        columns["hostname"] = hostname
    return columns, {
        "node_logical_id": logical_id,
        "status_message": message,
        "last_software_update_time": _time(machine.get("LastSoftwareUpdateTime") or None),
        "current_image_release_version": summary.get("CurrentImageReleaseVersion") or None,
        "image_version_status": summary.get("ImageVersionStatus") or None,
        "ultra_server_type": ultra_server.get("Type") or None,
    }


def _holds(model: object, values: Json) -> bool:
    return model is not None and values.items() <= vars(model).items()
