"""What a cluster's own description says: its identity, its details and the groups it wants. Pure."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime
from hashlib import sha256

from gpufleet.clouds.gcp.wire import Json, digest, last, snake_keys, zone_in
from gpufleet.model.scope import Scope
from gpufleet_schemas.details.gcp import GcpCluster, GcpGroup

_PURCHASE_OPTIONS = {
    "newOnDemandInstances": "on_demand",
    "newSpotInstances": "spot",
    "newReservedInstances": "reserved",
    "newFlexStartInstances": "flex_start",
}
# Up to the reservation: a block or sub-block may follow.
_RESERVATION = re.compile(r"projects/[\w:-][\w.:-]*/zones/[\w-]+/reservations/[\w-]+")


@dataclass(frozen=True)
class GroupSpec:
    name: str
    details: GcpGroup
    role: str = "compute"
    vm_prefix: str | None = None
    """Its VMs are named this, a hyphen and a number."""
    desired: int | None = None
    machine_type: str | None = None
    purchase_option: str | None = None

    @property
    def max_nodes(self) -> int | None:
        return None if self.desired is None else self.desired + (self.details.max_dynamic_node_count or 0)


def cluster_id(scope: Scope, raw: Json) -> str:
    """A name can be reused and `uid` is not always sent, so the creation time tells clusters apart."""
    created = raw["createTime"]
    second = datetime.fromisoformat(created).astimezone(UTC).replace(microsecond=0)
    fraction = "".join(re.findall(r"\.(\d+)", created)).rstrip("0")
    life = sha256(f"{second.isoformat()}.{fraction}".encode()).hexdigest()[:8]
    return f"gcp:{scope.account}/{scope.region}/{last(raw['name'])}-{life}"


def slurm_of(raw: Json) -> Json | None:
    slurm: Json | None = raw.get("orchestrator", {}).get("slurm")
    return slurm


def cluster_details(raw: Json) -> GcpCluster:
    slurm = slurm_of(raw) or {}

    def resources(key: str) -> Json:
        return {id: snake_keys(resource) for id, resource in raw.get(key, {}).items()}

    def digests(key: str) -> tuple[str, ...]:
        return tuple(filter(None, map(digest, slurm.get(key, ()))))

    return GcpCluster(
        uid=raw.get("uid"),
        update_time=raw.get("updateTime"),
        reconciling=raw.get("reconciling", False),
        network_resources=resources("networkResources"),
        storage_resources=resources("storageResources"),
        compute_resources=resources("computeResources"),
        partitions={part["id"]: part.get("nodeSetIds", ()) for part in slurm.get("partitions", ())},
        default_partition=slurm.get("defaultPartition"),
        prolog_scripts_sha256=digests("prologBashScripts"),
        epilog_scripts_sha256=digests("epilogBashScripts"),
    )


def group_specs(raw: Json) -> dict[str, GroupSpec]:
    slurm = slurm_of(raw)
    if slurm is None:
        return {"default": GroupSpec("default", GcpGroup())}
    groups = {nodeset["id"]: _nodeset(raw, slurm, nodeset) for nodeset in slurm.get("nodeSets", ())}
    if login := slurm.get("loginNodes"):
        name = "login-nodes" if "login" in groups else "login"
        groups[name] = _login(name, last(raw["name"]), login)
    return groups


def _nodeset(raw: Json, slurm: Json, nodeset: Json) -> GroupSpec:
    name, instance = nodeset["id"], nodeset.get("computeInstance", {})
    config = raw.get("computeResources", {}).get(nodeset.get("computeId"), {}).get("config", {})
    kind = min(config, key=lambda key: key not in _PURCHASE_OPTIONS, default="")
    machines = config.get(kind, {})
    source = (
        machines.get("reservation") or machines.get("reservationBlock") or machines.get("reservationSubBlock")
    )
    reservation = _RESERVATION.search(source or "")
    details = snake_keys(nodeset | instance) | {
        "zone": machines.get("zone") or zone_in(source),
        "reservation_name": reservation and reservation[0],
        "partitions": [p["id"] for p in slurm.get("partitions", ()) if name in p.get("nodeSetIds", ())],
        "startup_script_sha256": digest(instance.get("startupScript")),
    }
    return GroupSpec(
        name,
        GcpGroup.model_validate(details),
        vm_prefix=f"{last(raw['name'])}-{name}",
        desired=int(nodeset.get("staticNodeCount", 0)),
        machine_type=last(machines.get("machineType")) or None,
        purchase_option=_PURCHASE_OPTIONS.get(kind),
    )


def _login(name: str, cluster: str, login: Json) -> GroupSpec:
    details = {"enable_os_login": False, "enable_public_ips": False} | snake_keys(login)
    details["instances"] = [entry["instance"] for entry in login.get("instances", ()) if "instance" in entry]
    details["startup_script_sha256"] = digest(login.get("startupScript"))
    return GroupSpec(
        name,
        GcpGroup.model_validate(details),
        role="login",
        vm_prefix=f"{cluster}-login",
        desired=int(login.get("count", 0)),
        machine_type=last(login.get("machineType")) or None,
        purchase_option="on_demand",
    )
