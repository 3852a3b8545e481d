"""`status`."""

from typing import TYPE_CHECKING

import typer

from gpufleet.cli import options
from gpufleet.cli.output import Format, as_json, print_csv, print_table, printable, say
from gpufleet.support.values import counted

if TYPE_CHECKING:
    from gpufleet.inventory.filters import FilterArguments
    from gpufleet.inventory.status import ScopeStatus, Status

commands = typer.Typer()

_MAX_BROKEN = 25


@commands.command(epilog=options.examples("status", "status --owner vision", "status -o json"))
@options.with_filters
def status(
    filters: "FilterArguments", output: options.Output = Format.table, config: options.ConfigFile = None
) -> None:
    """GPUs held and ready, what is broken or short, and how fresh each scope is."""
    from gpufleet.inventory.status import GpuTotal

    fleet = options.load_store(config, filters)
    with options.answer_to(lambda: fleet.status(**filters)) as found:
        if output is Format.json:
            print(as_json(found, indent=2))
        elif output is Format.csv:
            print_csv(map(vars, found.gpus), list(GpuTotal.model_fields))
        elif found.scopes:
            print_status(found)
    if output is Format.table and not found.scopes:
        say(f"No scope in {fleet.config.store}. Run `gpufleet sync`, or try `gpufleet demo`.")


def print_status(status: "Status") -> None:
    uncounted = f", and {status.uncounted_nodes:,} nodes of unknown type" if status.uncounted_nodes else ""
    blind = f", as far as can be seen ({counted(len(status.blind_spots), 'blind spot')})" * bool(
        status.blind_spots
    )
    print(f"{status.ready_gpus:,} of {status.held_gpus:,} GPUs ready{uncounted}{blind}")
    for spot in status.blind_spots:
        print(printable(f"Blind spot in {spot.scope}: {spot.what} without {spot.operation}. {spot.fix}"))
    _section("", [vars(total) for total in status.gpus])
    _section(
        "Failed",
        [
            {
                "cloud": b.cloud,
                "cluster": b.cluster_name,
                "what": f"{b.record_type} {b.name or b.id}",
                "reason": b.reason,
            }
            for b in status.broken[:_MAX_BROKEN]
        ],
    )
    if len(status.broken) > _MAX_BROKEN:
        print(f"and {len(status.broken) - _MAX_BROKEN:,} more: gpufleet nodes --state failed")
    _section(
        "Short",
        [
            {
                "cloud": s.cloud,
                "cluster": s.cluster_name,
                "group": s.group,
                "ready": s.ready_nodes,
                "desired": s.desired_nodes,
            }
            for s in status.short
        ],
    )
    _section(
        "",
        [
            {
                "scope": s.scope,
                "clusters": s.clusters,
                "nodes": s.nodes,
                "last_read": s.read_at,
                "state": _state(s),
            }
            for s in status.scopes
        ],
    )
    for scope in status.scopes:
        for message in (*scope.errors, *scope.warnings):
            say(f"{scope.scope}: {message}")
        if not scope.configured:
            say(f"{scope.scope} is not in this config. To end it: gpufleet retire {scope.scope}")


def _state(scope: "ScopeStatus") -> str:
    notes = ["stale" if scope.stale else "fresh"]
    if scope.unpublished:
        notes.append(f"{scope.unpublished:,} events unpublished")
    if not scope.configured:
        notes.append("not in config")
    return ", ".join(notes)


def _section(title: str, rows: list[dict[str, object]]) -> None:
    if rows:
        print(f"\n{title}:" if title else "")
        print_table(rows, list(rows[0]))
