"""Turns OCI's JSON into records, with no I/O. This file reads what all its resources have in common."""

from typing import Any, NamedTuple

Json = dict[str, Any]

MEMORY_CLUSTER = "gpu_memory_cluster"
COMPUTE_CLUSTER = "compute_cluster"
NETWORK = "cluster_network"
KINDS = {
    MEMORY_CLUSTER: "GPU memory clusters",
    COMPUTE_CLUSTER: "compute clusters",
    NETWORK: "cluster networks",
}
"""Each has a listing of its own, which a person knows by these words."""


class Summary(NamedTuple):
    """A cluster as its listing shows it."""

    kind: str
    resource: Json


def record_id(ocid: str) -> str:
    return f"oci:{ocid}"


def native_state(resource: Json) -> str | None:
    return resource.get("lifecycleState") or resource.get("state")


def state_of(resource: Json) -> str:
    """Pool members say `Running` where everything else says `RUNNING`."""
    return (native_state(resource) or "").upper()


def is_dead(resource: Json) -> bool:
    """OCI goes on listing what was deleted, for hours."""
    return state_of(resource) in ("TERMINATED", "DELETED")


def flat_tags(resource: Json, name: str) -> dict[str, str]:
    """Namespaced tags, keyed by `namespace.key`."""
    return {
        f"{namespace}.{key}": str(value)
        for namespace, tags in (resource.get(name) or {}).items()
        for key, value in (tags or {}).items()
        if value is not None
    }


def labels_of(resource: Json) -> dict[str, str]:
    return {**(resource.get("freeformTags") or {}), **flat_tags(resource, "definedTags")}
