"""The world's nodes as OCI's JSON, in each listing that shows them."""

import re
from base64 import b64encode
from datetime import timedelta
from typing import NamedTuple

from gpufleet_sim.oci import pools
from gpufleet_sim.oci.clusters import (
    MACHINE_KINDS,
    MEMORY_CLUSTER,
    TENANCY,
    Json,
    domain_of,
    kind_of,
    ocid,
    state_of,
    timestamp,
    topology,
)
from gpufleet_sim.world import CANARY, SimCluster, SimGroup, SimNode, SimReservation

_SHORT_REGIONS = {"us-ashburn-1": "iad", "us-phoenix-1": "phx"}
_METADATA = {
    "ssh_authorized_keys": f"ssh-rsa {CANARY}",
    "user_data": b64encode(f"#!/bin/sh\necho {CANARY}".encode()).decode(),
}


class Machine(NamedTuple):
    cluster: SimCluster
    group: SimGroup
    node: SimNode
    reservation: SimReservation | None

    @property
    def compartment(self) -> str:
        return str(self.node.traits.get("compartment", self.cluster.account))

    @property
    def subnet(self) -> str:
        return ocid("subnet", self.node.traits.get("subnet", self.cluster.account.rpartition(".")[2]))

    @property
    def state(self) -> str:
        return state_of(self.node)

    @property
    def name(self) -> str:
        return f"inst-{self.node.serial}"


def _summary(machine: Machine) -> Json:
    cluster, node = machine.cluster, machine.node
    is_configured = kind_of(cluster) == MEMORY_CLUSTER or pools.has_instance_pool(cluster)
    return {
        "id": node.instance_id,
        "compartmentId": machine.compartment,
        "availabilityDomain": domain_of(cluster),
        "faultDomain": f"FAULT-DOMAIN-{node.serial % 3 + 1}",
        "region": _SHORT_REGIONS.get(str(cluster.region), cluster.region),
        "displayName": f"{cluster.name}-{node.index}",
        "instanceConfigurationId": ocid("instanceconfiguration", cluster.serial) if is_configured else None,
        "timeCreated": timestamp(node.launched_at),
    }


def memory_cluster_member(machine: Machine) -> list[Json]:
    return [
        _summary(machine) | {"instanceShape": machine.group.machine_type, "lifecycleState": machine.state}
    ]


def pool_member(machine: Machine) -> list[Json]:
    return [_summary(machine) | {"shape": machine.group.machine_type, "state": machine.state.capitalize()}]


def _shape_config(shape: str) -> Json:
    gpus = re.fullmatch(r"[BV]M\.GPU.*\.(\d+)", shape)
    device = re.search(r"GPU\.((?:GB|[ABH])\d+)", shape)
    return {
        "ocpus": 144.0,
        "memoryInGBs": 960.0,
        "gpus": int(gpus[1]) if gpus else None,
        "gpuDescription": f"NVIDIA® {device[1]}" if device else None,
    }


def instance(machine: Machine) -> list[Json]:
    cluster, group, node, reservation = machine
    tags = pools.freeform_tags(cluster, group) | (cluster.labels if kind_of(cluster) in MACHINE_KINDS else {})
    preemptible = {"preemptionAction": {"type": "TERMINATE"}} if group.purchase_option == "spot" else None
    is_reserved = group.purchase_option == "reserved"
    reservation_id = ocid("capacityreservation", (reservation or cluster).serial)
    row = {
        **_summary(machine),
        "shape": group.machine_type,
        "shapeConfig": _shape_config(group.machine_type),
        "lifecycleState": machine.state,
        "imageId": ocid("image", 0),
        "sourceDetails": {"sourceType": "image", "imageId": ocid("image", 0)},
        "launchMode": "NATIVE",
        "launchOptions": {"bootVolumeType": "ISCSI", "firmware": "UEFI_64", "networkType": "VFIO"},
        "agentConfig": {"isMonitoringDisabled": False, "isManagementDisabled": False},
        "capacityReservationId": reservation_id if is_reserved else None,
        "preemptibleInstanceConfig": preemptible,
        "freeformTags": tags | node.labels,
        "definedTags": {},
        "systemTags": pools.system_tags(cluster, group),
        "metadata": _METADATA,
        "extendedMetadata": {"token": CANARY},
        "ipxeScript": f"#!ipxe\necho {CANARY}",
        "timeMaintenanceRebootDue": None,
    }
    return [row | node.traits.get("instance", {})]


def host(machine: Machine) -> list[Json]:
    cluster, group, node, _ = machine
    on_fabric = kind_of(cluster) == MEMORY_CLUSTER
    row = {
        "id": ocid("computebaremetalhost", node.serial),
        "compartmentId": TENANCY,
        "availabilityDomain": domain_of(cluster),
        "instanceId": node.instance_id,
        "shape": group.machine_type,
        "lifecycleState": "OCCUPIED",
        "health": "UNHEALTHY" if node.state == "failed" else "HEALTHY",
        "hasImpactedComponents": node.state == "failed",
        "gpuMemoryFabricId": ocid("computegpumemoryfabric", cluster.serial) if on_fabric else None,
        **topology(cluster),
        "timeCreated": timestamp(cluster.created_at),
    }
    return [row | node.traits.get("host", {})]


def has_event(machine: Machine) -> bool:
    node = machine.node
    return node.state == "maintenance" or node.maintenance_at is not None or "event" in node.traits


def event(machine: Machine) -> list[Json]:
    node = machine.node
    row = {
        "id": ocid("instancemaintenanceevent", node.serial),
        "compartmentId": machine.compartment,
        "instanceId": node.instance_id,
        "lifecycleState": "PROCESSING" if node.state == "maintenance" else "SCHEDULED",
        "maintenanceCategory": "MANDATORY",
        "maintenanceReason": "FIRMWARE_UPDATE",
        "instanceAction": "STOP",
        "canReschedule": True,
        "timeWindowStart": timestamp(node.maintenance_at or node.launched_at),
        "timeCreated": timestamp(node.launched_at),
    }
    return [row | node.traits.get("event", {})]


def _vnics(machine: Machine) -> list[int]:
    """Newest first, so that the primary cannot be found by its place."""
    return [1, 0] if machine.node.traits.get("second_vnic") else [0]


def attachments(machine: Machine) -> list[Json]:
    cluster, node = machine.cluster, machine.node
    return [
        {
            "id": ocid("vnicattachment", f"{node.serial}n{number}"),
            "compartmentId": machine.compartment,
            "availabilityDomain": domain_of(cluster),
            "instanceId": node.instance_id,
            "lifecycleState": "ATTACHED",
            "nicIndex": 0,
            "subnetId": machine.subnet,
            "vnicId": ocid("vnic", f"{node.serial}n{number}"),
            "timeCreated": timestamp(node.launched_at + timedelta(minutes=number)),
        }
        for number in _vnics(machine)
    ]


def addresses(machine: Machine) -> list[Json]:
    node = machine.node
    return [
        {
            "id": ocid("privateip", f"{node.serial}n{number}"),
            "compartmentId": machine.compartment,
            "subnetId": machine.subnet,
            "vnicId": ocid("vnic", f"{node.serial}n{number}"),
            "isPrimary": True,
            "ipAddress": node.private_ip.replace("10.", "100.", 1) if number else node.private_ip,
            "hostnameLabel": None if number else machine.name,
        }
        for number in _vnics(machine)
    ]
