"""What Google does to a VM and to a reservation in real life, one step at a time.

Steps set the traits that `render` reads. A Slurm reason or a node's state shows only through the nodes API.
"""

from datetime import datetime

from gpufleet_sim.gcp.render import Json
from gpufleet_sim.world import SimGroup, SimNode

_ABSENT = "Instance stopped/deleted"


def _show(node: SimNode, status: str, slot: str, *flags: str, reason: str | None = None) -> None:
    node.traits.setdefault("vm", {})["status"] = status
    node.traits["slot"] = {"state": slot, "slurmDetails": {"states": [*flags, "CLOUD"]}}
    node.reason = reason


def _resource_status(node: SimNode) -> Json:
    status: Json = node.traits.setdefault("vm", {}).setdefault("resourceStatus", {})
    return status


def announce_maintenance(node: SimNode, reason: str) -> None:
    """The VM goes on running, even when the reason is a fault."""
    kind = "UNSCHEDULED" if reason.startswith("FAILURE_") else "SCHEDULED"
    upcoming = {"type": kind, "maintenanceStatus": "PENDING", "maintenanceReasons": [reason]}
    _resource_status(node)["upcomingMaintenance"] = upcoming


def begin_maintenance(node: SimNode) -> None:
    _resource_status(node)["upcomingMaintenance"]["maintenanceStatus"] = "ONGOING"
    repair(node)


def clear_maintenance(node: SimNode) -> None:
    """The notice may go before the VM is back."""
    del _resource_status(node)["upcomingMaintenance"]


def repair(node: SimNode) -> None:
    """A host error looks the same as maintenance, but comes with no notice."""
    _show(node, "REPAIRING", "REPAIRING", "DOWN", "NOT_RESPONDING")


def drain(node: SimNode, reason: str) -> None:
    _show(node, "RUNNING", "ACTIVE", "IDLE", "DRAIN", reason=reason)


def shut_down(node: SimNode) -> None:
    """The first step of a stop, of a deletion and of a reclaim alike."""
    _show(node, "STOPPING", "ACTIVE", "IDLE")


def halt(node: SimNode, now: datetime) -> None:
    _show(node, "TERMINATED", "ACTIVE", "DOWN", "NOT_RESPONDING", reason=_ABSENT)
    node.traits["vm"]["lastStopTimestamp"] = now.isoformat()


def queue(node: SimNode) -> None:
    """A flex-start VM waits for capacity."""
    _show(node, "PENDING", "CREATING", "IDLE", "POWERING_UP")


def start(node: SimNode) -> None:
    _show(node, "STAGING", "ACTIVE", "DOWN", "NOT_RESPONDING", reason=_ABSENT)


def boot(node: SimNode, now: datetime) -> None:
    """The VM runs, and Slurm has yet to hear from it."""
    _show(node, "RUNNING", "ACTIVE", "DOWN", reason=_ABSENT)
    node.traits["vm"]["lastStartTimestamp"] = now.isoformat()


def serve(node: SimNode, now: datetime) -> None:
    boot(node, now)
    _show(node, "RUNNING", "ACTIVE", "IDLE")


def limit_run(node: SimNode, end: datetime) -> None:
    _resource_status(node)["scheduling"] = {"terminationTimestamp": end.isoformat()}


def delete(node: SimNode) -> None:
    """Its slot stays, with no VM."""
    node.instance_id, node.reason, node.traits = None, None, {}


def reserve(group: SimGroup, *, count: int = 256, end: datetime | None = None) -> None:
    """A future reservation holds no machines until it starts."""
    group.purchase_option = "reserved"
    group.traits["reservation"] = {"specificReservation": {"count": str(count)}}
    if end:
        group.traits["reservation"]["deleteAtTime"] = end.isoformat()
    group.traits["has_reservation"] = True


def delete_reservation(group: SimGroup) -> None:
    group.traits["has_reservation"] = False
