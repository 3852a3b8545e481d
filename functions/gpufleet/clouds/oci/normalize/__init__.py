"""Turns OCI's JSON into records, with no I/O. This file reads what all its resources have in common."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from gpufleet.adapter.catalogue import Catalogue

Json = dict[str, Any]
Index = dict[str, Any]

MEMORY_CLUSTER = "gpu_memory_cluster"
COMPUTE_CLUSTER = "compute_cluster"
NETWORK = "cluster_network"
KINDS = {
    MEMORY_CLUSTER: "GPU memory clusters",
    COMPUTE_CLUSTER: "compute clusters",
    NETWORK: "cluster networks",
}
"""Each has a listing of its own, which a person knows by these words."""
OKE, SLURM, INSTANCE_POOL = "oke", "slurm", "instance_pool"
_STATES = {
    "CREATING": "provisioning",
    "PROVISIONING": "provisioning",
    "ACTIVE": "ready",
    "RUNNING": "ready",
    "STOPPED": "ready",  # Nothing is wrong or under way; its nodes say that they are stopped.
    "UPDATING": "updating",
    "SCALING": "updating",
    "STARTING": "updating",
    "STOPPING": "updating",
    "FAILED": "failed",
    "DELETING": "terminating",
    "TERMINATING": "terminating",
    "DELETED": "terminating",
    "TERMINATED": "terminating",
}


class Summary(NamedTuple):
    """A cluster as its listing shows it."""

    kind: str
    resource: Json


def record_id(ocid: str) -> str:
    return f"oci:{ocid}"


def reservation_id(ocid: str, shape: str | None) -> str:
    """One of OCI's reservations may hold several shapes, and each has a record of its own."""
    return f"{record_id(ocid)}/{shape}"


def native_state(resource: Json) -> str | None:
    return resource.get("lifecycleState") or resource.get("state")


def state_of(resource: Json) -> str:
    """Pool members say `Running` where everything else says `RUNNING`."""
    return (native_state(resource) or "").upper()


def lifecycle_of(resource: Json) -> str:
    """The `state` of a cluster or a pool."""
    return _STATES.get(state_of(resource), "unknown")


def is_in_transit(instance: Json) -> bool:
    """One list may gain such an instance later, or lose it sooner, than another."""
    return state_of(instance) in ("PROVISIONING", "TERMINATING")


def is_accelerated(shape: str | None, catalogue: Catalogue, config: Json | None = None) -> bool:
    """Every GPU shape has GPU in its name, so one that is too new for the catalogue is kept too."""
    count = catalogue.gpus(shape, (config or {}).get("gpus"))["gpu_count"]
    return ".GPU" in (shape or "") if count is None else count > 0


def is_dead(resource: Json) -> bool:
    """OCI goes on listing what was deleted, for hours."""
    return state_of(resource) in ("TERMINATED", "DELETED")


def by_id(resources: Iterable[Json]) -> Index:
    return {resource["id"]: resource for resource in resources}


def tag(resource: Json, key: str) -> str | None:
    """A free-form tag."""
    return (resource.get("freeformTags") or {}).get(key) or None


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
