"""Tells a fault from planned work, by a node's host, tags and maintenance events."""

from gpufleet_schemas import Node
from gpufleet_schemas.details.oci import OciHost, OciMaintenanceEvent, OciNode

_UNHEALTHY_TAG = "ComputeInstanceHostActions.CustomerReportedHostStatus"
# The SDK's model lacks IN_PROGRESS, but one of Oracle's own stacks expects it.
_UNDER_WAY = ("STARTED", "PROCESSING", "IN_PROGRESS")


def condition(node: Node, details: OciNode) -> tuple[str, str | None]:
    """The state and its reason, for a node whose `state` is so far only that of its lifecycle."""
    if node.state in ("terminating", "unknown"):
        return node.state, None
    disruptive = [event for event in details.maintenance_events if event.action != "NONE"]
    if repair := next(filter(_is_repair, disruptive), None):
        words = ", ".join(filter(None, (repair.category, repair.reason)))
        return "failed", f"A repair is {'under way' if repair.state in _UNDER_WAY else 'due'}: {words}"
    # Planned work comes before the host, which may well look unhealthy while its firmware is replaced.
    if work := next((event for event in disruptive if event.state in _UNDER_WAY), None):
        return "maintenance", f"Maintenance is under way: {work.reason or 'no reason given'}"
    if node.state == "ready" and (fault := _host_fault(details.host) or _tagged_fault(node)):
        return "failed", fault
    return node.state, None


def _is_repair(event: OciMaintenanceEvent) -> bool:
    """Until the work begins the node runs on, so only hardware that cannot wait is a fault by then."""
    signs = (event.category == "EMERGENCY", event.reason == "HARDWARE_REPLACEMENT")
    return any(signs) if event.state in _UNDER_WAY else all(signs)


def _host_fault(host: OciHost | None) -> str | None:
    if host and host.health == "UNHEALTHY":
        impact = ", with impacted components" if host.has_impacted_components else ""
        return f"OCI reports its host unhealthy{impact}"
    return "OCI reports impacted components on its host" if host and host.has_impacted_components else None


def _tagged_fault(node: Node) -> str | None:
    is_tagged = node.labels.get(_UNHEALTHY_TAG, "").lower() == "unhealthy"
    return f"It is tagged {_UNHEALTHY_TAG}=unhealthy" if is_tagged else None
