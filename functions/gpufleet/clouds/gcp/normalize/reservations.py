"""Reservation records, from Compute Engine's reservations and its future reservations."""

from collections.abc import Iterable
from datetime import datetime, timedelta

from gpufleet.adapter.catalogue import Catalogue
from gpufleet.clouds.gcp.normalize import Json, accelerators, last, relative, reservation_id, zone_in
from gpufleet.clouds.gcp.normalize.nodes import gpus_of
from gpufleet.model.scope import Scope
from gpufleet_schemas import Reservation

_STATES = {"CREATING": "scheduled", "DELETING": "ended"}
# Google has agreed to these. The others are drafts and requests, or are over.
_PROMISED = ("APPROVED", "COMMITTED", "PENDING_AMENDMENT_APPROVAL", "PROCURING", "PROVISIONING")


def own_reservations(scope: Scope, items: Iterable[Json], catalogue: Catalogue) -> list[Reservation]:
    """Those of GPU machines that the project owns. An aggregate reservation, which is of TPUs, has none."""
    found = []
    for raw in items:
        path = relative(raw["selfLink"])
        held = raw.get("specificReservation") or raw.get("specificSkuProperties")
        if not held or not path.startswith(f"projects/{scope.account}/"):
            continue
        fields = _held(raw, held) if "specificReservation" in raw else _promised(raw, held)
        machine = held.get("instanceProperties", {})
        machine_type = last(machine.get("machineType"))
        gpus = gpus_of(catalogue, machine_type, *accelerators(machine.get("guestAccelerators")))
        if fields and gpus["gpu_count"] != 0:
            common = {
                "id": reservation_id(path),
                "cloud": "gcp",
                "account": scope.account,
                "region": scope.region,
                "zone": zone_in(path),
                "name": raw["name"],
                "native_id": path,
                "machine_type": machine_type,
                "gpu_model": gpus["gpu_model"],
                "gpus_per_node": gpus["gpu_count"],
            }
            found.append(Reservation.model_validate(common | fields))
    return found


def _held(raw: Json, held: Json) -> Json:
    return {
        "kind": "reservation",
        "state": _STATES.get(raw.get("status", ""), "active"),
        "reserved_nodes": held.get("count", 0),
        "used_nodes": held.get("inUseCount", 0),
        "starts_at": raw.get("creationTimestamp"),
        "ends_at": raw.get("deleteAtTime"),
    }


def _promised(raw: Json, held: Json) -> Json | None:
    """A future reservation counts until it has made its reservations, which then count in its place."""
    status, window = raw.get("status", {}), raw.get("timeWindow", {})
    if status.get("procurementStatus") not in _PROMISED or status.get("autoCreatedReservations"):
        return None
    start, end = window.get("startTime"), window.get("endTime")
    if start and not end and (seconds := window.get("duration", {}).get("seconds")):
        end = datetime.fromisoformat(start) + timedelta(seconds=int(seconds))
    fields = {"kind": "future_reservation", "state": "scheduled", "starts_at": start, "ends_at": end}
    if name := raw.get("reservationName"):  # It is one record with the reservation that it becomes.
        zone = relative(raw["selfLink"]).partition("/futureReservations/")[0]
        fields |= {"id": reservation_id(f"{zone}/reservations/{name}"), "name": name}
    return fields | {"reserved_nodes": held.get("totalCount"), "used_nodes": 0}
