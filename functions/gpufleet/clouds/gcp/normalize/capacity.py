"""When a nodeset's capacity has yet to start and when it is over, since it wants no nodes at either time."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import NamedTuple

from gpufleet.adapter.last_known import last_value
from gpufleet_schemas import Cluster, Group, Node
from gpufleet_schemas.details.gcp import GcpReservation

AWAITING_CAPACITY = "No compute node seen yet: its capacity has not started, or is over"


class Booking(NamedTuple):
    """What is known of a nodeset's reservation."""

    reservation: GcpReservation | None = None
    """The last one that was read."""
    exists: bool | None = None
    """None when there is none to look for, or Google would not say."""


def awaits_first_capacity(
    nodesets: Iterable[tuple[Group, Booking]], nodes: Iterable[Node], before: Cluster | None
) -> bool:
    """`nodes` are the present and the last known. A cluster that has left `provisioning` never returns."""
    if before and before.state != "provisioning":
        return False
    awaited = [
        _is_awaited(group, booking, was_waiting=before is not None)
        for group, booking in nodesets
        if group.role == "compute" and group.desired_nodes
    ]
    has_had_nodes = (node.role == "compute" and node.state != "provisioning" for node in nodes)
    return bool(awaited) and all(awaited) and not any(has_had_nodes)


def _is_awaited(group: Group, booking: Booking, was_waiting: bool) -> bool:
    if group.purchase_option != "reserved":
        return group.purchase_option == "flex_start"
    if booking.exists and booking.reservation:
        # A future reservation is empty until it starts. An aggregate one has neither a count nor a type.
        count = booking.reservation.count
        return count == 0 or (count is None and bool(booking.reservation.machine_type))
    return booking.exists is False or was_waiting


def has_lost_its_reservation(
    booking: Booking, desired: int | None, nodes: Sequence[Node], known: Group | None
) -> bool:
    """A VM can outlive an ordinary reservation, and while one does, its faults still count."""
    if not desired or not booking.reservation:
        return False
    is_gone = last_value(known, "state") == "terminating" if booking.exists is None else not booking.exists
    return is_gone and all(node.state in ("stopped", "terminating") for node in nodes)


def end_of_run(desired: int | None, nodes: Sequence[Node], known: Group | None) -> datetime | None:
    """When Google takes the first of the static VMs back. That time stays until the group is whole again."""
    if not desired:
        return None
    running = [node for node in nodes if not node.dynamic and node.state != "provisioning"]
    ends = [last_value(node, "details.termination_time") for node in running]
    if len(running) < desired:
        ends.append(last_value(known, "capacity_ends_at"))
    return min(filter(None, ends), default=None)
