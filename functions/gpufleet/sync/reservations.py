"""Lists a scope's reservations, beside its other reads. Each operation is optional, and fails alone.

Guarantee 2: if an answer lacks a reservation that had not ended, it is asked for again, and whatever either
answer had is kept.
"""

from collections.abc import Callable, Mapping, Sequence

from gpufleet.adapter.caller import Caller, Operation
from gpufleet.adapter.interface import Reader
from gpufleet.config.sync import Settings
from gpufleet.model.reservations import ANY_OPERATION, Reserved
from gpufleet.support.failures import CloudError, Malformed
from gpufleet.support.threads import run_each
from gpufleet_schemas import Reservation

# An event may hold one three times (itself, before, after), and must still fit the bus.
_MAX_BYTES = 80_000


def read_reservations(
    operations: Sequence[Operation],
    reader: Reader,
    second_reader: Callable[[], Reader],
    known: Mapping[str, Reserved],
    caller: Caller,
    settings: Settings,
) -> dict[str, Sequence[Reservation] | CloudError]:
    """By the name of each operation, its answer or why there is none."""

    def listed(operation: Operation) -> list[Reservation]:
        found = {each.id: each for each in reader.list_reservations(operation)}
        own = (
            each.reservation for each in known.values() if each.operation in (operation.name, ANY_OPERATION)
        )
        # Guard: a missing reservation is listed again.
        if any(each.state != "ended" and each.id not in found for each in own):
            found |= {each.id: each for each in second_reader().list_reservations(operation)}
        return [_with_owner(each, settings) for each in found.values()]

    def answer(operation: Operation) -> Sequence[Reservation] | CloudError:
        found = caller.optional(operation, lambda: listed(operation))
        return caller.failures[operation.name] if found is None else found

    return dict(zip((each.name for each in operations), run_each(answer, operations), strict=True))


def _with_owner(reservation: Reservation, settings: Settings) -> Reservation:
    if (size := len(reservation.model_dump_json().encode())) > _MAX_BYTES:
        problem = f"{reservation.id[:200]} is {size:,} bytes; the limit is {_MAX_BYTES:,}"
        raise Malformed(problem, advice="Shorten its labels.")
    return reservation.model_copy(update={"owner": settings.owner_in(reservation.labels)})
