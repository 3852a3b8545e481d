"""Reservations. They are no lines of a snapshot, since subscribers read each of those as a `Record`.

The head holds the current ones, and each snapshot's header has a copy, from which the past is worked out.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime

from gpufleet.model.clock import CLOUDS_TIME
from gpufleet_schemas import Reservation
from gpufleet_schemas.base import Quantity

Reservations = Mapping[str, Reservation]
"""By id."""
ANY_OPERATION = ""
"""Stands for the operation that lists a reservation, where a repair has lost which it is."""


@dataclass(frozen=True)
class Reserved:
    reservation: Reservation = field(metadata=CLOUDS_TIME)
    operation: str = ANY_OPERATION
    """The one that lists it, and that alone can prove its absence."""


def reserved_anyhow(reservations: Reservations) -> dict[str, Reserved]:
    """As a head holds them, but without knowing which operation lists each."""
    return {id: Reserved(reservations[id]) for id in sorted(reservations)}


def as_of(reservation: Reservation, time: datetime) -> Reservation:
    """Past its end it has ended, whatever its cloud last said."""
    is_over = reservation.ends_at is not None and reservation.ends_at <= time
    return reservation.model_copy(update={"state": "ended"}) if is_over else reservation


def gpus_in(reservation: Reservation, nodes: int | None) -> Quantity | None:
    """Those of so many of its nodes; None if either number is unknown."""
    if nodes is None or reservation.gpus_per_node is None:
        return 0 if nodes == 0 else None
    return nodes * reservation.gpus_per_node
