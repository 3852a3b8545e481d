"""A member VM as a node record. Pure."""

from gpufleet.adapter.catalogue import Catalogue, Gpus
from gpufleet.clouds.gcp.machines import Vm
from gpufleet.clouds.gcp.membership import Member, number_of
from gpufleet.clouds.gcp.permissions import LIST_NODES
from gpufleet.clouds.gcp.spec import GroupSpec
from gpufleet.clouds.gcp.states import node_state
from gpufleet.clouds.gcp.wire import Json
from gpufleet_schemas import Cluster, Node
from gpufleet_schemas.details.gcp import GcpNode, GcpSlot

_PURCHASE_OPTIONS = {
    "STANDARD": "on_demand",
    "SPOT": "spot",
    "RESERVATION_BOUND": "reserved",
    "FLEX_START": "flex_start",
}


def node_id(cluster_id: str, vm_name: str) -> str:
    return f"{cluster_id}/nodes/{vm_name}"


def gpus_of_vm(vm: Vm, catalogue: Catalogue) -> Gpus:
    count = vm.accelerator_count
    if count is None and vm.machine_type.startswith(("n1-", "custom-")):
        count = 0  # these have only the GPUs that are attached to them
    return _counted(catalogue, vm.machine_type, count, vm.accelerator_type)


def gpus_of_machine_type(machine_type: Json, catalogue: Catalogue) -> Gpus:
    built_in = machine_type.get("accelerators", ())
    count = sum(entry.get("guestAcceleratorCount", 0) for entry in built_in)
    accelerator = built_in[0].get("guestAcceleratorType") if built_in else None
    return _counted(catalogue, machine_type["name"], count, accelerator)


def _counted(catalogue: Catalogue, machine_type: str, count: int | None, accelerator: str | None) -> Gpus:
    is_tpu = machine_type.startswith(("ct", "tpu"))
    return catalogue.gpus(machine_type) if is_tpu else catalogue.gpus(machine_type, count, accelerator)


def to_node(cluster: Cluster, group: GroupSpec, member: Member, gpus: Gpus, known: Node | None) -> Node:
    vm = member.vm
    slot = member.slot.details if member.slot else _last_slot(known, vm.id)
    purchase_option = _purchase_option(vm, group)
    reclaimable = purchase_option in ("spot", "flex_start")
    verdict = node_state(vm.status, vm.status_message, vm.maintenance, slot, reclaimable)
    return Node(
        id=node_id(cluster.id, vm.name),
        cloud="gcp",
        account=cluster.account,
        region=cluster.region,
        name=vm.name,
        pending=(LIST_NODES.name,) if slot is None and group.role == "compute" else (),
        cluster_id=cluster.id,
        cluster_name=cluster.name,
        group=group.name,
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
        dynamic=_is_dynamic(group, vm.name),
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
            maintenance=vm.maintenance,
            slot=slot,
        ),
    )


def _last_slot(known: Node | None, instance_id: str) -> GcpSlot | None:
    """What the nodes API last said holds for as long as the machine is the same."""
    if known and known.instance_id == instance_id and isinstance(known.details, GcpNode):
        return known.details.slot
    return None


def _purchase_option(vm: Vm, group: GroupSpec) -> str | None:
    own = _PURCHASE_OPTIONS.get(vm.provisioning_model or "")
    # A VM that consumes an ordinary reservation is STANDARD too.
    return group.purchase_option or own if own in (None, "on_demand") else own


def _is_dynamic(group: GroupSpec, vm_name: str) -> bool:
    """Slurm numbers a nodeset's static nodes first, from 0."""
    return bool(group.details.max_dynamic_node_count) and (number_of(vm_name) or 0) >= (group.desired or 0)
