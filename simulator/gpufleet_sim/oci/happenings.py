"""What happens to an instance in real life, beyond the unhealthy host that `World.fail` gives it."""

from gpufleet_sim.world import SimNode


def impact_component(node: SimNode) -> None:
    """OCI finds a bad part, and goes on calling the host healthy."""
    node.traits["host"] = {"hasImpactedComponents": True}


def tag_unhealthy(node: SimNode) -> None:
    """An operator tells OCI to repair the host once the instance is terminated."""
    tags = {"ComputeInstanceHostActions": {"CustomerReportedHostStatus": "unhealthy"}}
    node.traits["instance"] = {"definedTags": tags}


def maintain(node: SimNode, state: str, category: str = "MANDATORY", reason: str = "FIRMWARE_UPDATE") -> None:
    """Its maintenance event reaches this state."""
    node.traits["event"] = {
        "lifecycleState": state,
        "maintenanceCategory": category,
        "maintenanceReason": reason,
    }


def enter(node: SimNode, state: str) -> None:
    """The instance reaches this lifecycle state. A TERMINATED one stays listed."""
    node.traits["state"] = state
