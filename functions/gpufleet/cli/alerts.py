"""`alerts`."""

from typing import TYPE_CHECKING

import typer

from gpufleet.cli import options
from gpufleet.cli.output import Format, print_rows, say, some_of

if TYPE_CHECKING:
    from gpufleet.filters import FilterArguments

commands = typer.Typer()

_BRIEF = ("severity", "open_for", "name", "silenced", "summary")


@commands.command(epilog=options.examples("alerts", "alerts --owner vision -o json"))
@options.with_filters
def alerts(
    filters: "FilterArguments", output: options.Output = Format.table, config: options.ConfigFile = None
) -> None:
    """List the open alerts, worst first. Exit 1 if a scope is not being read, since it may lack some."""
    from gpufleet.filters import Filter
    from gpufleet.inventory.alerts import AlertRow, unread_scopes
    from gpufleet.support.times import in_brief

    fleet = options.load_store(config, filters)
    now = fleet.now()
    with options.answer_to(lambda: fleet.alerts(**filters)) as found:
        rows = [vars(row) | {"open_for": in_brief(now - row.raised_at)} for row in found]
        columns = [*AlertRow.model_fields, "open_for"]
        nothing = options.none_found("open alerts", filters)
        print_rows(rows, output, columns, _BRIEF, spare=["name"], nothing=nothing)
    if stale := unread_scopes(fleet.ledger, now, Filter.of(filters)):
        say(f"Not read lately, so alerts may be missing: {some_of(stale)}. See `gpufleet status`.")
        raise typer.Exit(1)
