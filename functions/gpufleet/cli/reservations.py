"""`reservations`."""

from typing import TYPE_CHECKING

import typer

from gpufleet.cli import options
from gpufleet.cli.listings import At
from gpufleet.cli.output import Format, asked_layout, print_rows, printable, say

if TYPE_CHECKING:
    from gpufleet.filters import FilterArguments

commands = typer.Typer()

_COUNTS = ["reserved_gpus", "used_gpus", "idle_gpus"]
_BRIEF = ["cloud", "region", "name", "kind", "state", "gpu_model", *_COUNTS, "ends_at", "owner", "stale"]
_SPARE = ["kind", "region", "owner", "used_gpus"]


@commands.command(
    epilog=options.examples("reservations", "reservations --state active -o csv", "reservations --at 7d")
)
@options.with_filters
def reservations(
    filters: "FilterArguments",
    at: At = None,
    output: options.Output = Format.table,
    config: options.ConfigFile = None,
) -> None:
    """List reservations: the GPUs that are reserved, used and idle, and when each ends."""
    from gpufleet.filters import RESERVATION_STATES, Filter
    from gpufleet.inventory.reservations import ReservationRow, unread_scopes

    fleet = options.load_store(config, filters)
    with options.answer_to(lambda: fleet.reservations(at, **filters)) as found:
        rows = [vars(row) for row in found]
        if output is Format.table and not asked_layout().wide:
            unknown = [{count: "?" for count in _COUNTS if row[count] is None} for row in rows]
            rows = [r | {"name": r["name"] or r["native_id"]} | u for r, u in zip(rows, unknown, strict=True)]
        nothing = options.none_found("reservations", {**filters, "at": at})
        print_rows(rows, output, list(ReservationRow.model_fields), _BRIEF, spare=_SPARE, nothing=nothing)
        unread = {} if at else unread_scopes(fleet.ledger, Filter.of(filters, RESERVATION_STATES))
        for reason, scopes in unread.items():
            where = scopes[0] if len(scopes) == 1 else f"{len(scopes):,} scopes"
            say(printable(f"warning: reservations may be missing in {where}: {reason}"))
