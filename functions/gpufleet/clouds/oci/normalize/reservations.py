"""Turns a capacity reservation into one record for each GPU shape in it."""

from collections.abc import Iterator

from gpufleet.adapter.catalogue import Catalogue
from gpufleet.clouds.oci.normalize import Json, is_accelerated, labels_of, reservation_id, state_of
from gpufleet.model.scope import Scope
from gpufleet_schemas import Reservation

_STATES = {"CREATING": "scheduled", "DELETING": "ended", "DELETED": "ended"}


def reservation_records(scope: Scope, resource: Json, catalogue: Catalogue) -> Iterator[Reservation]:
    """A shape has a configuration for each fault domain that it is reserved in."""
    configs = resource.get("instanceReservationConfigs") or ()
    for shape in sorted({each["instanceShape"] for each in configs}):
        if not is_accelerated(shape, catalogue):
            continue
        own, gpus = [each for each in configs if each["instanceShape"] == shape], catalogue.gpus(shape)
        yield Reservation(
            id=reservation_id(resource["id"], shape),
            cloud=scope.cloud,
            account=scope.account,
            region=scope.region,
            zone=resource.get("availabilityDomain"),
            name=resource.get("displayName"),
            kind="capacity_reservation",
            native_id=resource["id"],
            state=_STATES.get(state_of(resource), "active"),
            machine_type=shape,
            gpu_model=gpus["gpu_model"],
            gpus_per_node=gpus["gpu_count"],
            reserved_nodes=sum(each["reservedCount"] for each in own),
            used_nodes=sum(each["usedCount"] for each in own),
            starts_at=resource.get("timeCreated"),
            labels=labels_of(resource),
        )
