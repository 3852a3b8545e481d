"""Finds an instance in each of OCI's listings, and turns what they say into a node."""

from collections import defaultdict
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

from gpufleet.adapter.caller import Operation
from gpufleet.adapter.catalogue import Catalogue
from gpufleet.adapter.last_known import keep_supplied
from gpufleet.adapter.owners import Place
from gpufleet.clouds.oci.normalize import (
    Index,
    Json,
    by_id,
    flat_tags,
    labels_of,
    native_state,
    record_id,
    reservation_id,
    state_of,
)
from gpufleet.clouds.oci.normalize.health import condition
from gpufleet.clouds.oci.permissions import ATTACHMENTS, FABRICS, HOSTS, INSTANCES, MAINTENANCE, PRIVATE_IPS
from gpufleet_schemas import Cluster, Node
from gpufleet_schemas.details.oci import OciHost, OciMaintenanceEvent, OciNode

_STATES = {
    "PROVISIONING": "provisioning",
    "STARTING": "provisioning",
    "RUNNING": "ready",
    "MOVING": "maintenance",
    "CREATING_IMAGE": "maintenance",
    "STOPPING": "stopped",
    "STOPPED": "stopped",
    "SUSPENDING": "stopped",
    "SUSPENDED": "stopped",
    "TERMINATING": "terminating",
}


class Sightings(NamedTuple):
    """One instance in each listing; empty where a listing does not show it."""

    member: Json
    instance: Json
    host: Json
    events: list[Json]
    vnic: Json
    address: Json
    unanswered: list[Operation]


def _by_instance(hosts: list[Json]) -> Index:
    """Where two hosts name one instance, as during a move, the occupied one has it."""
    in_order = sorted(hosts, key=lambda host: (state_of(host) == "OCCUPIED", host["id"]))
    return {host.get("instanceId") or "": host for host in in_order}


def _open_events(events: list[Json]) -> Index:
    found = defaultdict(list)
    for _, event in sorted(by_id(events).items()):
        if state_of(event) not in ("SUCCEEDED", "FAILED", "CANCELED"):
            found[event["instanceId"]].append(event)
    return found


def _primary_attachments(attachments: list[Json]) -> Index:
    """Only a call per VNIC says which is primary. It is attached at launch, so it is the oldest."""

    def age(resource: Json) -> tuple[datetime, int, str]:
        return datetime.fromisoformat(resource["timeCreated"]), resource.get("nicIndex") or 0, resource["id"]

    return {resource["instanceId"]: resource for resource in sorted(attachments, key=age, reverse=True)}


def _primary_addresses(addresses: list[Json]) -> Index:
    return {
        resource["vnicId"]: resource
        for resource in addresses
        if resource.get("isPrimary") and resource.get("vnicId")
    }


INDEXES: dict[Operation, Callable[[list[Json]], Index]] = {
    FABRICS: by_id,
    HOSTS: _by_instance,
    MAINTENANCE: _open_events,
    ATTACHMENTS: _primary_attachments,
    PRIVATE_IPS: _primary_addresses,
}


def sightings_of(
    member: Json, found: dict[Operation, Index | None], vnic: Json | None, subnets: dict[str, Index | None]
) -> Sightings:
    id = member["id"]
    instance = (found[INSTANCES] or {}).get(id) if INSTANCES in found else member
    addresses = subnets.get(vnic.get("subnetId") or "", {}) if vnic else {}
    unanswered = [operation for operation in (HOSTS, MAINTENANCE, ATTACHMENTS) if found[operation] is None]
    if instance is None:  # It may have been launched after the listing.
        unanswered.append(INSTANCES)
    if addresses is None or found[ATTACHMENTS] is None:
        unanswered.append(PRIVATE_IPS)
    return Sightings(
        member=member,
        instance=instance or {},
        host=(found[HOSTS] or {}).get(id, {}),
        events=(found[MAINTENANCE] or {}).get(id, []),
        vnic=vnic or {},
        address=addresses.get(vnic.get("vnicId") or "", {}) if vnic and addresses else {},
        unanswered=unanswered,
    )


def place_in(cluster: Cluster, group: str) -> Place:
    return Place(
        cloud=cluster.cloud,
        account=cluster.account,
        region=cluster.region,  # A member's own may be a short name, such as iad.
        cluster_id=cluster.id,
        cluster_name=cluster.name,
        group=group,
        dynamic=False,
    )


def node_record(
    seen: Sightings, place: Place, known: Node | None, catalogue: Catalogue, rack: Json | None = None
) -> Node:
    """`rack` is its GPU memory cluster."""
    member, instance, details = seen.member, seen.instance, _details(seen)
    shape = member.get("instanceShape") or member.get("shape")
    reservation = details.capacity_reservation_id
    node = Node(
        id=record_id(member["id"]),
        **place,
        name=member.get("displayName"),
        role="compute",
        instance_id=member["id"],
        zone=member.get("availabilityDomain"),
        state=_lifecycle_state(member, known),
        native_state=native_state(member),
        machine_type=shape,
        **catalogue.gpus(shape, (instance.get("shapeConfig") or {}).get("gpus"), details.gpu_description),
        hostname=seen.address.get("hostnameLabel"),
        private_ip=seen.address.get("ipAddress"),
        reservation_id=reservation_id(reservation, shape) if reservation else None,
        image_id=instance.get("imageId"),
        fabric_id=seen.host.get("gpuMemoryFabricId"),
        physical_host_id=seen.host.get("id"),
        labels=labels_of(instance),
        launched_at=member.get("timeCreated"),
        details=details,
    )
    for operation in (*seen.unanswered, *_skipped(seen, known)):
        node = keep_supplied(node, known, operation)
    return _concluded(node, instance, rack)


def _lifecycle_state(member: Json, known: Node | None) -> str:
    # STARTING ends a launch, but also a reboot, and a ready node that is provisioning again counts as lost.
    if state_of(member) == "STARTING" and known and known.state != "provisioning":
        return "stopped"
    return _STATES.get(state_of(member), "unknown")


def _skipped(seen: Sightings, known: Node | None) -> list[Operation]:
    """Pages are not a snapshot. A live instance keeps its host and address, so a gap is no news."""
    if known is None:
        return []
    lost = [HOSTS] if known.physical_host_id and not seen.host else []
    if known.private_ip and not seen.address:
        lost.append(PRIVATE_IPS if seen.vnic else ATTACHMENTS)
    return lost


def _concluded(node: Node, instance: Json, rack: Json | None) -> Node:
    """Works from the record's details, which are the last known ones where a call did not answer."""
    details = node.details
    assert isinstance(details, OciNode)
    state, reason = condition(node, details)
    # Only Dedicated Capacity has GPU memory clusters, or shows a tenancy its hosts.
    is_dedicated = rack is not None or details.host is not None
    due = [details.reboot_due_at, *(event.window_starts_at for event in details.maintenance_events)]
    return node.model_copy(
        update={
            "state": state,
            "state_reason": reason,
            "maintenance_at": min(filter(None, due), default=None),
            "fabric_id": (rack or {}).get("gpuMemoryFabricId") or node.fabric_id,
            "purchase_option": _purchase_option(instance, is_dedicated) if instance else node.purchase_option,
        }
    )


def _purchase_option(instance: Json, is_dedicated: bool) -> str:
    if instance.get("preemptibleInstanceConfig"):
        return "spot"
    return "reserved" if is_dedicated or instance.get("capacityReservationId") else "on_demand"


def _details(seen: Sightings) -> OciNode:
    member, instance = seen.member, seen.instance
    shape = instance.get("shapeConfig") or {}
    return OciNode(
        compartment_id=member.get("compartmentId"),
        fault_domain=member.get("faultDomain"),
        instance_configuration_id=member.get("instanceConfigurationId"),
        capacity_reservation_id=instance.get("capacityReservationId"),
        gpu_description=shape.get("gpuDescription"),
        ocpus=shape.get("ocpus"),
        memory_gb=shape.get("memoryInGBs"),
        reboot_due_at=instance.get("timeMaintenanceRebootDue"),
        system_tags=flat_tags(instance, "systemTags"),
        vnic_id=seen.vnic.get("vnicId"),
        subnet_id=seen.vnic.get("subnetId"),
        host=_host(seen.host) if seen.host else None,
        maintenance_events=tuple(map(_event, seen.events)),
    )


# The hosts of a rack are mostly alike, so their nodes share one model.
_shared_host = lru_cache(maxsize=4096)(OciHost)


def _host(host: Json) -> OciHost:
    return _shared_host(
        state=host.get("lifecycleState"),
        health=host.get("health"),
        has_impacted_components=host.get("hasImpactedComponents"),
        host_group_id=host.get("computeHostGroupId"),
        hpc_island_id=host.get("hpcIslandId"),
        network_block_id=host.get("networkBlockId"),
        local_block_id=host.get("localBlockId"),
    )


def _event(event: Json) -> OciMaintenanceEvent:
    return OciMaintenanceEvent(
        id=event["id"],
        state=event.get("lifecycleState"),
        category=event.get("maintenanceCategory"),
        reason=event.get("maintenanceReason"),
        action=event.get("instanceAction"),
        window_starts_at=event.get("timeWindowStart"),
        hard_due_at=event.get("timeHardDueDate"),
        can_reschedule=event.get("canReschedule"),
    )
