"""`silence`."""

from typing import TYPE_CHECKING, Annotated

import typer

from gpufleet.cli import options
from gpufleet.cli.output import Format, print_rows, say
from gpufleet.errors import UsageError

if TYPE_CHECKING:
    from gpufleet.filters import FilterArguments
    from gpufleet.store.silences import Silence

commands = typer.Typer()


@commands.command(
    epilog=options.examples(
        "silence --for 4h --reason 'firmware update' --cluster train",
        "silence --list",
        "silence --end 3fa9c1d2",
    )
)
@options.with_filters
def silence(
    filters: "FilterArguments",
    duration: Annotated[
        str | None, typer.Option("--for", metavar="DURATION", help="How long, such as 30m, 4h or 2d.")
    ] = None,
    reason: Annotated[str | None, typer.Option(metavar="TEXT", help="Why. --list shows it.")] = None,
    list_them: Annotated[bool, typer.Option("--list", help="Show the silences in force.")] = False,
    end: Annotated[str | None, typer.Option(metavar="ID", help="End a silence now.")] = None,
    output: options.Output = Format.table,
    config: options.ConfigFile = None,
) -> None:
    """Keep alerts from people for a time. What is still open afterwards is delivered then."""
    is_new = bool(duration or reason or any(filters.values()))
    if is_new + list_them + bool(end) != 1 or (is_new and not (duration and reason)):
        raise UsageError("give --for and --reason with any filters, or only --list, or only --end ID")
    fleet = options.load_store(config, filters, strict=True)
    if duration and reason:
        silences = [fleet.silence(duration, reason, **filters)]
    else:
        silences = [fleet.end_silence(end)] if end else fleet.silences()
    if silences or output is not Format.table:
        print_rows([_row(each, output) for each in silences], output)
    else:
        say("No silence is in force.")


def _row(silence: "Silence", output: Format) -> dict[str, object]:
    words = (f"{key}={','.join(values)}" for key, values in silence.filters.items())
    return vars(silence) | ({} if output is Format.json else {"filters": " ".join(words) or "everything"})
