"""`repair`."""

from typing import Annotated

import typer

from gpufleet.cli.options import ConfigFile, Output, examples, load_store
from gpufleet.cli.output import Format, print_rows, print_text, printable, say

commands = typer.Typer()


@commands.command(epilog=examples("repair", "repair --apply"))
def repair(
    apply: Annotated[bool, typer.Option("--apply", help="Mend it. Otherwise nothing is written.")] = False,
    output: Output = Format.table,
    config: ConfigFile = None,
) -> None:
    """Verify the store, and say what mends it and what is lost."""
    faults = load_store(config).repair(apply)
    if output is Format.table:
        for fault in faults:
            remedy = f"{'mended' if fault.mended else 'remedy'}: {fault.remedy}"
            lines = (f"{fault.subject}: {fault.problem}", f"  {remedy}", f"  lost: {fault.lost}")
            print_text("\n".join(map(printable, lines)))
    else:
        print_rows(
            [vars(fault) for fault in faults], output, ("subject", "problem", "remedy", "lost", "mended")
        )
    if not faults:
        say("The store is sound.")
    elif not apply:
        say("Nothing was changed. To mend it, run `gpufleet repair --apply`.")
    raise typer.Exit(0 if all(fault.mended for fault in faults) else 1)
