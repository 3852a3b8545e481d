"""What Yandex does to an instance in real life, one step at a time."""

from datetime import datetime

from gpufleet_sim.world import SimNode


def show(node: SimNode, status: str) -> None:
    """Any of an instance's statuses, such as CRASHED or STARTING."""
    node.traits.setdefault("proto", {})["status"] = status


def set_maintenance(node: SimNode, status: str, start: datetime) -> None:
    """Moves on the maintenance that starts then, or adds it. One that is over stays in the listing."""
    node.traits.setdefault("maintenances", {})[start] = status
