"""Cluster and group records, and the groups that a cluster's description asks for."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from hashlib import sha256

from gpufleet.adapter.catalogue import Catalogue
from gpufleet.adapter.last_known import if_same, last_value, pending_if, shared_or_last
from gpufleet.clouds.gcp.normalize import SHUTTING_DOWN, Json, accelerators, digest, last, snake_keys, zone_in
from gpufleet.clouds.gcp.normalize.capacity import Booking, end_of_run, has_lost_its_reservation
from gpufleet.clouds.gcp.permissions import DIRECTOR, GET_RESERVATION, LIST_NODES
from gpufleet.model.scope import Scope
from gpufleet.support.values import only
from gpufleet_schemas import Cluster, Group, Node
from gpufleet_schemas.details.gcp import GcpCluster, GcpGroup, GcpReservation

# How a cluster's nodes are known.
NODES_API, VM_NAMES, COMPUTE_ENGINE = "nodes_api", "vm_names", "compute_engine"
_PURCHASE_OPTIONS = {
    "newOnDemandInstances": "on_demand",
    "newSpotInstances": "spot",
    "newReservedInstances": "reserved",
    "newFlexStartInstances": "flex_start",
}
# Up to the reservation: a block or sub-block may follow.
_RESERVATION = re.compile(r"projects/[\w:-][\w.:-]*/zones/[\w-]+/reservations/[\w-]+")
_STATES_BY_VERB = {"create": "provisioning", "delete": "terminating"}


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
    is_numbered: bool = False
    """Slurm numbers its nodes, the static ones first and from 0."""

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


def to_cluster(
    scope: Scope, raw: Json, groups: Mapping[str, GroupSpec], membership: str, lookalikes: tuple[str, ...]
) -> Cluster:
    """A reconciling cluster is `updating` here; its operation and its nodes can say more."""
    slurm, reconciling = slurm_of(raw), raw.get("reconciling", False)
    unreadable = slurm is None and membership == VM_NAMES
    other = (
        "computeEngine" if membership == COMPUTE_ENGINE else min(raw.get("orchestrator", ()), default=None)
    )
    return Cluster(
        id=cluster_id(scope, raw),
        cloud="gcp",
        account=scope.account,
        region=scope.region,
        name=last(raw["name"]),
        pending=pending_if(membership == VM_NAMES, LIST_NODES),
        kind=DIRECTOR,
        native_id=raw["name"],
        zone=only(filter(None, (group.details.zone for group in groups.values()))),
        description=raw.get("description"),
        state="updating" if reconciling else "unknown" if unreadable else "ready",
        native_state="RECONCILING" if reconciling else None,
        state_reason="Its nodes are unknown: it does not use Slurm" if unreadable else None,
        orchestrator="slurm" if slurm is not None else other,
        labels=raw.get("labels", {}),
        created_at=raw["createTime"],
        details=_cluster_details(raw, membership, lookalikes),
    )


def _cluster_details(raw: Json, membership: str, lookalikes: tuple[str, ...]) -> GcpCluster:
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
        membership=membership,
        lookalike_vms=lookalikes,
    )


def reconciling_state(verb: str | None, last_state: str | None, nodes: Sequence[Node]) -> str:
    """Creating, updating and deleting look alike on the cluster; `verb` is its running operation's."""
    if verb:
        return _STATES_BY_VERB.get(verb, "updating")
    if last_state in ("provisioning", "terminating"):
        return last_state
    if nodes and all(map(_may_be_leaving, nodes)):
        return "terminating"
    if last_state is None and all(node.state == "provisioning" for node in nodes):
        return "provisioning"
    return "updating"


def _may_be_leaving(node: Node) -> bool:
    return node.state == "terminating" or last_value(node, "details.vm_status") in SHUTTING_DOWN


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
    details = snake_keys(nodeset | instance) | {
        "partitions": [p["id"] for p in slurm.get("partitions", ()) if name in p.get("nodeSetIds", ())],
        "startup_script_sha256": digest(instance.get("startupScript")),
    }
    spec = compute_spec(raw, name, nodeset.get("computeId"), int(nodeset.get("staticNodeCount", 0)), details)
    return replace(spec, vm_prefix=f"{last(raw['name'])}-{name}", is_numbered=True)


def compute_spec(raw: Json, name: str, compute_id: str | None, desired: int, details: Json) -> GroupSpec:
    """A group of machines from one of the cluster's compute resources."""
    config = raw.get("computeResources", {}).get(compute_id, {}).get("config", {})
    kind = min(config, key=lambda key: key not in _PURCHASE_OPTIONS, default="")
    machines = config.get(kind, {})
    source = (
        machines.get("reservation") or machines.get("reservationBlock") or machines.get("reservationSubBlock")
    )
    reservation = _RESERVATION.search(source or "")
    details = details | {
        "compute_id": compute_id,
        "zone": machines.get("zone") or zone_in(source),
        "reservation_name": reservation and reservation[0],
    }
    return GroupSpec(
        name,
        GcpGroup.model_validate(details),
        desired=desired,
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


def to_reservation(raw: Json) -> GcpReservation:
    """One made from a template, or an aggregate one, may name no machine type."""
    specific = raw.get("specificReservation", {})
    machine = specific.get("instanceProperties", {})
    count, accelerator = accelerators(machine.get("guestAccelerators"))
    return GcpReservation(
        machine_type=last(machine.get("machineType")),
        accelerator_type=accelerator,
        accelerator_count=count,
        count=specific.get("count"),
        deployment_type=raw.get("deploymentType"),
        delete_at_time=raw.get("deleteAtTime"),
    )


def to_group(
    cluster: Cluster,
    spec: GroupSpec,
    nodes: Sequence[Node],
    booking: Booking,
    known: Group | None,
    catalogue: Catalogue,
) -> Group:
    reservation = booking.reservation
    reserved = reservation or GcpReservation()
    # Dynamic nodes come and go with jobs. What was learned from them stays, unless a reservation tells.
    learned = None if reserved.machine_type else if_same(known, "purchase_option", spec.purchase_option)
    machine_type = (
        spec.machine_type or shared_or_last(nodes, learned, "machine_type") or reserved.machine_type
    )
    gpus = catalogue.gpus(machine_type, reserved.accelerator_count, reserved.accelerator_type)
    model, count = gpus["gpu_model"], gpus["gpu_count"]
    same_type = if_same(known, "machine_type", machine_type)
    if count is None and (nodes or same_type):
        model, count = shared_or_last(nodes, same_type, "gpu_model", "gpus_per_node") or (None, None)
    ends_at = reserved.delete_at_time
    if spec.purchase_option == "flex_start" or (spec.purchase_option == "reserved" and not reservation):
        ends_at = end_of_run(spec.desired, nodes, learned)
    return Group(
        id=f"{cluster.id}/{spec.name}",
        cloud="gcp",
        account=cluster.account,
        region=cluster.region,
        name=spec.name,
        pending=pending_if(bool(spec.details.reservation_name) and not reservation, GET_RESERVATION),
        cluster_id=cluster.id,
        cluster_name=cluster.name,
        state="terminating" if has_lost_its_reservation(booking, spec.desired, nodes, known) else None,
        role=spec.role,
        machine_type=machine_type,
        gpu_model=model,
        gpus_per_node=count,
        desired_nodes=spec.desired,
        max_nodes=spec.max_nodes,
        purchase_option=spec.purchase_option,
        capacity_ends_at=ends_at,
        details=spec.details.model_copy(update={"reservation": reservation}),
    )
