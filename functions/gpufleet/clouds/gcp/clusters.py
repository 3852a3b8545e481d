"""Cluster and group records. Pure."""

from collections.abc import Mapping, Sequence

from gpufleet.adapter.catalogue import Catalogue
from gpufleet.clouds.gcp.permissions import GET_RESERVATION, LIST_NODES
from gpufleet.clouds.gcp.spec import GroupSpec, cluster_details, cluster_id, slurm_of
from gpufleet.clouds.gcp.wire import Json, accelerators, last
from gpufleet.model.scope import Scope
from gpufleet.support.values import only
from gpufleet_schemas import Cluster, Group, Node
from gpufleet_schemas.details.gcp import GcpGroup, GcpReservation

NODES_API = "nodes_api"


def to_cluster(
    scope: Scope, raw: Json, groups: Mapping[str, GroupSpec], has_nodes_api: bool, lookalikes: tuple[str, ...]
) -> Cluster:
    """A reconciling cluster is `updating` here; its operation and its nodes can say more."""
    details = cluster_details(raw)
    unreadable = slurm_of(raw) is None and not has_nodes_api
    membership = {"membership": NODES_API if has_nodes_api else "vm_names", "lookalike_vms": lookalikes}
    return Cluster(
        id=cluster_id(scope, raw),
        cloud="gcp",
        account=scope.account,
        region=scope.region,
        name=last(raw["name"]),
        pending=() if has_nodes_api else (LIST_NODES.name,),
        kind="cluster_director",
        native_id=raw["name"],
        zone=only(filter(None, (group.details.zone for group in groups.values()))),
        description=raw.get("description"),
        state="updating" if details.reconciling else "unknown" if unreadable else "ready",
        native_state="RECONCILING" if details.reconciling else None,
        state_reason="Its nodes are unknown: it does not use Slurm" if unreadable else None,
        orchestrator="slurm" if slurm_of(raw) is not None else min(raw.get("orchestrator", ()), default=None),
        labels=raw.get("labels", {}),
        created_at=raw["createTime"],
        details=details.model_copy(update=membership),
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


def last_reservation(spec: GroupSpec, known: Group | None) -> GcpReservation | None:
    if known and isinstance(known.details, GcpGroup):
        same = known.details.reservation_name == spec.details.reservation_name
        return known.details.reservation if same else None
    return None


def to_group(
    cluster: Cluster,
    spec: GroupSpec,
    nodes: Sequence[Node],
    reservation: GcpReservation | None,
    known: Group | None,
    catalogue: Catalogue,
) -> Group:
    reserved = reservation or GcpReservation()
    machine_type = spec.machine_type or only(node.machine_type for node in nodes) or reserved.machine_type
    if known and not nodes and known.purchase_option == spec.purchase_option:
        # Dynamic nodes come and go with jobs; what was learned from them stays.
        machine_type = machine_type or known.machine_type
    gpus = catalogue.gpus(machine_type, reserved.accelerator_count, reserved.accelerator_type)
    model, count = gpus["gpu_model"], gpus["gpu_count"]
    if count is None and nodes:
        model, count = only((node.gpu_model, node.gpu_count) for node in nodes) or (None, None)
    elif count is None and known and known.machine_type == machine_type:
        model, count = known.gpu_model, known.gpus_per_node
    return Group(
        id=f"{cluster.id}/{spec.name}",
        cloud="gcp",
        account=cluster.account,
        region=cluster.region,
        name=spec.name,
        pending=(GET_RESERVATION.name,) if spec.details.reservation_name and not reservation else (),
        cluster_id=cluster.id,
        cluster_name=cluster.name,
        role=spec.role,
        machine_type=machine_type,
        gpu_model=model,
        gpus_per_node=count,
        desired_nodes=spec.desired,
        max_nodes=spec.max_nodes,
        purchase_option=spec.purchase_option,
        capacity_ends_at=reserved.delete_at_time,
        details=spec.details.model_copy(update={"reservation": reservation}),
    )
