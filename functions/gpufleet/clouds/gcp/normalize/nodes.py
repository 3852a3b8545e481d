"""Node records, from VMs and the nodes API's entries.

Both are cut down as each page arrives, since a large zone's raw JSON would take several times the memory.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime
from functools import lru_cache
from sys import intern
from typing import NamedTuple

from gpufleet.adapter.catalogue import Catalogue, Gpus
from gpufleet.adapter.last_known import if_same, last_value, pending_if
from gpufleet.adapter.owners import Place
from gpufleet.clouds.gcp.normalize import (
    SHUTTING_DOWN,
    Json,
    accelerators,
    last,
    number_of,
    reservation_id,
    snake_keys,
    zone_in,
)
from gpufleet.clouds.gcp.normalize.clusters import GroupSpec
from gpufleet.clouds.gcp.permissions import LIST_NODES
from gpufleet_schemas import Cluster, Node
from gpufleet_schemas.details.gcp import GcpGroup, GcpMaintenance, GcpNode, GcpSlot, GcpTopology

_PURCHASE_OPTIONS = {
    "STANDARD": "on_demand",
    "SPOT": "spot",
    "RESERVATION_BOUND": "reserved",
    "FLEX_START": "flex_start",
}
_VM_STATES = {
    **dict.fromkeys(("PENDING", "PROVISIONING", "STAGING"), "provisioning"),
    "RUNNING": "ready",
    "REPAIRING": "failed",
    # If it turns out to be a deletion, the core reads a node that was stopped only briefly as lost.
    **dict.fromkeys(SHUTTING_DOWN, "stopped"),
    # TERMINATED is a stopped VM that still exists.
    **dict.fromkeys(("SUSPENDING", "SUSPENDED", "STOPPED", "TERMINATED"), "stopped"),
}
_SLOT_STATES = {
    # A slot can lag behind its VM, which has just been created for it.
    **dict.fromkeys(("CREATING", "UNPROVISIONED"), "provisioning"),
    "ACTIVE": "ready",
    **dict.fromkeys(("REPAIRING", "FAILED"), "failed"),
    **dict.fromkeys(("SUSPENDING", "SUSPENDED"), "stopped"),
    "DELETING": "terminating",
}
# The first flag present decides: Slurm also shows a node as DOWN while it boots or reboots.
_SLURM_STATES = {
    "POWERING_DOWN": "terminating",
    "POWERING_UP": "provisioning",
    **dict.fromkeys(("REBOOT_ISSUED", "MAINTENANCE"), "maintenance"),
    **dict.fromkeys(("DOWN", "FAIL", "ERROR", "INVALID_REG"), "failed"),
    "DRAIN": "maintenance",
}
_KEPT_FLAGS = {*_SLURM_STATES, "NOT_RESPONDING", "REBOOT_REQUESTED"}
# Some of these differ only in whether a job is still running.
_SAME_FLAG = {"DRAINING": "DRAIN", "DRAINED": "DRAIN", "FAILING": "FAIL", "MAINT": "MAINTENANCE"}
# The words in capitals are Cluster Toolkit's; a person's "performance test" is no fault.
_DRAINED_FOR_A_FAULT = re.compile(
    r"(?i:(pro|epi)log (error|fail)|health.?check|kill task failed|\bxid\b)|\b(SDC|PERFORMANCE)\b"
)
_PREEMPTED = re.compile(r"preempt", re.I)
_WAS_STOPPED = re.compile(r"instance stopped", re.I)

# Most nodes have these in common, so they share one object.
_topology = lru_cache(4096)(GcpTopology)
_slot_details = lru_cache(4096)(GcpSlot)
_NO_GROUP = GroupSpec("", GcpGroup())


class Vm(NamedTuple):
    id: str
    name: str
    zone: str
    status: str | None
    status_message: str | None
    machine_type: str
    accelerator_count: int | None
    accelerator_type: str | None
    hostname: str | None
    private_ip: str | None
    provisioning_model: str | None
    reservation: str | None
    reservation_parts: tuple[str, ...]
    """That reservation, and the block and sub-block of it."""
    labels: dict[str, str]
    created_at: str | None
    ends_at: str | None
    stopped_since_start: bool
    host: str | None
    topology: GcpTopology | None
    maintenance_at: str | None
    maintenance: GcpMaintenance | None


class Slot(NamedTuple):
    vm_name: str
    zone: str | None
    nodeset: str | None
    details: GcpSlot


class Verdict(NamedTuple):
    state: str
    native_state: str | None
    reason: str | None = None


def to_vm(zone: str, raw: Json) -> Vm:
    status, scheduling = raw.get("resourceStatus", {}), raw.get("scheduling", {})
    place, upcoming = status.get("physicalHostTopology") or {}, status.get("upcomingMaintenance") or {}
    subblock = place.get("subblock") or place.get("subBlock")  # The schema and the docs disagree.
    count, accelerator = accelerators(raw.get("guestAccelerators"))
    consumed = status.get("reservationConsumptionInfo", {})
    return Vm(
        id=raw["id"],
        name=raw["name"],
        zone=zone,
        status=raw.get("status"),
        status_message=raw.get("statusMessage"),
        machine_type=intern(last(raw.get("machineType"))),
        accelerator_count=count,
        accelerator_type=accelerator,
        hostname=raw.get("hostname"),
        private_ip=(raw.get("networkInterfaces") or [{}])[0].get("networkIP"),
        provisioning_model="SPOT" if scheduling.get("preemptible") else scheduling.get("provisioningModel"),
        reservation=consumed.get("consumedReservation"),
        reservation_parts=tuple(consumed.values()),
        labels=raw.get("labels", {}),
        created_at=raw.get("creationTimestamp"),
        ends_at=status.get("scheduling", {}).get("terminationTimestamp"),
        stopped_since_start=_stopped_since_start(raw),
        host=place.get("host"),
        topology=_topology(cluster=place.get("cluster"), block=place.get("block"), subblock=subblock)
        if place
        else None,
        maintenance_at=upcoming.get("windowStartTime"),
        maintenance=GcpMaintenance.model_validate(snake_keys(upcoming)) if upcoming else None,
    )


def _stopped_since_start(raw: Json) -> bool:
    stop, start = raw.get("lastStopTimestamp"), raw.get("lastStartTimestamp")
    return bool(stop and start and datetime.fromisoformat(stop) > datetime.fromisoformat(start))


def to_slot(raw: Json) -> Slot:
    slurm, machine, state = raw.get("slurmDetails", {}), raw.get("computeEngineDetails", {}), raw.get("state")
    details = _slot_details(
        state=None if state == "STATE_UNSPECIFIED" else state,
        # An active node's message may tell of its jobs.
        state_message=None if state == "ACTIVE" else raw.get("stateMessage"),
        slurm_flags=_health_flags(slurm.get("states", ())),
        slurm_reason=slurm.get("reason"),
        slurm_comment=slurm.get("comment"),
        partitions=tuple(slurm.get("partitions", ())),
        instance_group_manager=machine.get("instanceGroupManager"),
    )
    zone = zone_in(machine.get("instance")) or last(raw.get("zone")) or None
    return Slot(last(machine.get("instance") or raw["name"]), zone, slurm.get("nodeset"), details)


def _health_flags(flags: Iterable[str]) -> tuple[str, ...]:
    """Slurm's flags without those that follow jobs, such as IDLE, MIXED and COMPLETING."""
    words = (word for flag in flags for word in re.findall(r"\w+", flag.upper()))
    return tuple({_SAME_FLAG.get(word, word) for word in words} & _KEPT_FLAGS)


def node_id(cluster_id: str, vm_name: str) -> str:
    return f"{cluster_id}/nodes/{vm_name}"


def gpus_of_vm(vm: Vm, catalogue: Catalogue) -> Gpus:
    return gpus_of(catalogue, vm.machine_type, vm.accelerator_count, vm.accelerator_type)


def gpus_of_machine_type(machine_type: Json, catalogue: Catalogue) -> Gpus:
    built_in = machine_type.get("accelerators", ())
    count = sum(entry.get("guestAcceleratorCount", 0) for entry in built_in)
    accelerator = built_in[0].get("guestAcceleratorType") if built_in else None
    return gpus_of(catalogue, machine_type["name"], count, accelerator)


def gpus_of(catalogue: Catalogue, machine_type: str, count: int | None, accelerator: str | None) -> Gpus:
    if count is None and machine_type.startswith(("n1-", "custom-")):
        count = 0  # These have only the GPUs that are attached to them.
    is_tpu = machine_type.startswith(("ct", "tpu"))
    return catalogue.gpus(machine_type) if is_tpu else catalogue.gpus(machine_type, count, accelerator)


def to_node(
    cluster: Cluster, group: GroupSpec, vm: Vm, listed: Slot | None, gpus: Gpus, known: Node | None
) -> Node:
    """`listed` is the VM's entry in the nodes API. Without one, its last entry holds for the same machine."""
    known = if_same(known, "instance_id", vm.id)
    slot = listed.details if listed else last_value(known, "details.slot")
    place = Place(
        cloud="gcp",
        account=cluster.account,
        region=cluster.region,
        cluster_id=cluster.id,
        cluster_name=cluster.name,
        group=group.name,
        dynamic=_is_dynamic(group, vm.name),
    )
    pending = pending_if(slot is None and group.role == "compute", LIST_NODES)
    return _node(node_id(cluster.id, vm.name), place, group, vm, slot, gpus, known, pending)


def to_machine(id: str, place: Place, vm: Vm, gpus: Gpus, known: Node | None) -> Node:
    """A VM outside Cluster Director."""
    role = vm.labels.get("slurm_instance_role")
    group = replace(_NO_GROUP, role=role) if role in ("login", "controller") else _NO_GROUP
    if vm.reservation:
        group = replace(group, purchase_option="reserved")
    return _node(id, place, group, vm, None, gpus, if_same(known, "instance_id", vm.id))


def _node(
    id: str,
    place: Place,
    group: GroupSpec,
    vm: Vm,
    slot: GcpSlot | None,
    gpus: Gpus,
    known: Node | None,
    pending: tuple[str, ...] = (),
) -> Node:
    purchase_option = _purchase_option(vm, group)
    notice = vm.maintenance or _lasting_notice(vm, slot, known)
    reclaimable = purchase_option in ("spot", "flex_start")
    verdict = _node_state(vm, slot, notice, reclaimable)
    if vm.status in SHUTTING_DOWN and verdict[:2] == ("stopped", vm.status):
        if reclaimable or _is_being_given_up(group, vm.name, slot):
            verdict = verdict._replace(state="terminating")
    elif verdict.state == "provisioning" and _was_stopped_unseen(vm, verdict, known):
        verdict = verdict._replace(state="maintenance")
    return Node(
        id=id,
        **place,
        name=vm.name,
        pending=pending,
        role=group.role,
        instance_id=vm.id,
        zone=vm.zone,
        state=verdict.state,
        native_state=verdict.native_state,
        state_reason=verdict.reason,
        machine_type=vm.machine_type,
        **gpus,
        hostname=vm.hostname or vm.name,
        private_ip=vm.private_ip,
        purchase_option=purchase_option,
        reservation_id=vm.reservation and reservation_id(vm.reservation),
        fabric_id=vm.topology.subblock if vm.topology else None,
        physical_host_id=vm.host,
        maintenance_at=vm.maintenance_at,
        labels=vm.labels,
        launched_at=vm.created_at,
        details=GcpNode(
            vm_status=vm.status,
            accelerator_type=vm.accelerator_type,
            reservation=vm.reservation,
            termination_time=vm.ends_at,
            topology=vm.topology,
            maintenance=notice,
            slot=slot,
        ),
    )


def _purchase_option(vm: Vm, group: GroupSpec) -> str | None:
    own = _PURCHASE_OPTIONS.get(vm.provisioning_model or "")
    # A VM that consumes an ordinary reservation is STANDARD too.
    return group.purchase_option or own if own in (None, "on_demand") else own


def _is_beyond_static(group: GroupSpec, vm_name: str) -> bool:
    return group.is_numbered and group.desired is not None and (number_of(vm_name) or 0) >= group.desired


def _is_dynamic(group: GroupSpec, vm_name: str) -> bool:
    return bool(group.details.max_dynamic_node_count) and _is_beyond_static(group, vm_name)


def _is_being_given_up(group: GroupSpec, vm_name: str, slot: GcpSlot | None) -> bool:
    return _is_beyond_static(group, vm_name) or (slot is not None and "POWERING_DOWN" in slot.slurm_flags)


def _is_fault(notice: GcpMaintenance) -> bool:
    return any(reason.startswith("FAILURE_") for reason in notice.maintenance_reasons)


def _is_in_repair_or_starting(vm: Vm, slot: GcpSlot | None) -> bool:
    return vm.status in ("REPAIRING", "PROVISIONING", "STAGING") or bool(slot and slot.state == "REPAIRING")


def _lasting_notice(vm: Vm, slot: GcpSlot | None, known: Node | None) -> GcpMaintenance | None:
    """A maintenance's notice may go before its VM is back, and nothing else says why the VM is away."""
    notice: GcpMaintenance | None = last_value(known, "details.maintenance")
    if not (known and notice and (_is_in_repair_or_starting(vm, slot) or vm.status in SHUTTING_DOWN)):
        return None
    # Planned work does not explain a failure that came before it.
    return notice if _is_fault(notice) or known.state != "failed" else None


def _was_stopped_unseen(vm: Vm, verdict: Verdict, known: Node | None) -> bool:
    """A stop and a start between two reads are a reboot, and must not look like a ready node dropping out."""
    was_up = known is not None and known.state in ("ready", "maintenance")
    return was_up and (vm.stopped_since_start or bool(_WAS_STOPPED.search(verdict.reason or "")))


def _is_under_way(notice: GcpMaintenance, vm: Vm, slot: GcpSlot | None) -> bool:
    if vm.maintenance is None:
        return _is_in_repair_or_starting(vm, slot)
    # A node may be drained ahead of its maintenance. A VM in repair before then has had a host error.
    is_prepared = vm.status != "REPAIRING" and slot is not None and slot.state == "REPAIRING"
    return notice.maintenance_status == "ONGOING" or is_prepared


def _node_state(
    machine: Vm, slot: GcpSlot | None, notice: GcpMaintenance | None, reclaimable: bool
) -> Verdict:
    """One state from what the VM, its maintenance notice, the nodes API and Slurm each say."""
    vm = Verdict(_VM_STATES.get(machine.status or "", "unknown"), machine.status, machine.status_message)
    if slot and slot.state == "DELETING":
        return Verdict("terminating", slot.state, slot.state_message)
    if notice and (_is_fault(notice) or _is_under_way(notice, machine, slot)):
        reason = ", ".join(notice.maintenance_reasons) or machine.status_message
        return Verdict("failed" if _is_fault(notice) else "maintenance", machine.status, reason)
    said = _slot_state(slot) if slot else None
    if said is None or said.state == "ready":
        return vm
    if vm.state == "ready":
        is_reclaimed = reclaimable and (
            said.native_state == "REPAIRING" or _PREEMPTED.search(said.reason or "")
        )
        # Slurm's DOWN outlasts the stop that caused it.
        is_back = is_reclaimed or _WAS_STOPPED.search(said.reason or "")
        return said._replace(state="provisioning") if is_back else said
    if machine.status in SHUTTING_DOWN and said.state == "stopped":
        return said
    # Slurm marks any absent VM as DOWN, so only the nodes API itself can call a halted VM failed.
    if slot and slot.state in ("FAILED", "REPAIRING") and vm.state != "provisioning" and not reclaimable:
        return said
    return vm._replace(reason=vm.reason or said.reason)


def _slot_state(slot: GcpSlot) -> Verdict:
    reason = slot.slurm_reason or slot.state_message
    state = _SLOT_STATES.get(slot.state, "unknown") if slot.state else "ready"
    if state != "ready":
        return Verdict(state, slot.state, reason)
    flag = next((flag for flag in _SLURM_STATES if flag in slot.slurm_flags), None)
    if flag is None:
        return Verdict("ready", slot.state)
    faulty = flag == "DRAIN" and _DRAINED_FOR_A_FAULT.search(reason or "")
    return Verdict("failed" if faulty else _SLURM_STATES[flag], flag, reason)
