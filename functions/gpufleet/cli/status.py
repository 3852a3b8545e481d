"""`status`."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING

import typer

from gpufleet.cli import options
from gpufleet.cli.output import (
    Format,
    ValuesByColumn,
    as_json,
    asked_layout,
    is_fitting,
    print_rows,
    print_table,
    print_text,
    printable,
    say,
)
from gpufleet.support.values import counted

if TYPE_CHECKING:
    from gpufleet.filters import FilterArguments
    from gpufleet.inventory.status import ScopeStatus, Status

commands = typer.Typer()

_MAX_EMPTY_SCOPES = 5


@commands.command(epilog=options.examples("status", "status --owner vision", "status -o json"))
@options.with_filters
def status(
    filters: "FilterArguments", output: options.Output = Format.table, config: options.ConfigFile = None
) -> None:
    """What needs a person, what is coming up, the GPUs held and ready, and how fresh each scope is."""
    from gpufleet.inventory.status import GpuTotal

    fleet = options.load_store(config, filters)
    with options.answer_to(lambda: fleet.status(**filters)) as found:
        if output is Format.csv or asked_layout().columns:
            nothing = options.none_found("GPUs", filters)
            print_rows(
                [vars(total) for total in found.gpus], output, list(GpuTotal.model_fields), nothing=nothing
            )
        elif output is Format.json:
            print(as_json(found, indent=2))
        else:
            print_status(found, filters)


def print_status(status: "Status", filters: "FilterArguments") -> None:
    from gpufleet.cli.attention import lines_of
    from gpufleet.support.times import in_brief

    def age(time: datetime | None) -> str | None:
        return in_brief(status.time - time) if time else None

    wrong, coming = lines_of(status)
    print_text(_headline(status, filters), style="heading")
    _section(
        "Needs attention",
        [{"severity": e.severity, "since": e.time, "age": age(e.time), "what": e.text} for e in wrong],
        spare="since",
    )
    _section(
        "Coming up",
        [
            {
                "due": e.time,
                "in": in_brief(e.time - status.time) if e.time > status.time else "now",
                "what": e.text,
            }
            for e in coming
            if e.time
        ],
    )
    _section(
        "Reserved but idle",
        [
            {"cloud": r.cloud, "reservation": r.name or r.native_id, "gpu_model": r.gpu_model}
            | {"idle_gpus": "?" if r.stale or r.idle_gpus is None else r.idle_gpus}
            | {"reserved_gpus": r.reserved_gpus, "owner": r.owner, "ends_at": r.ends_at}
            for r in status.idle
        ],
        spare="owner ends_at",
    )
    _section("", [vars(total) for total in status.gpus])
    # An organisation's empty regions would push all the rest off the screen.
    listed = [s for s in status.scopes if s.clusters or _state(s) != "fresh" or not is_fitting()]
    if is_fitting() and sum(not s.clusters for s in listed) > _MAX_EMPTY_SCOPES:
        listed = [s for s in listed if s.clusters]
    _section(
        "",
        [
            {"scope": s.scope, "clusters": s.clusters, "nodes": s.nodes, "last_read": s.read_at}
            | {"state": _state(s), "age": age(s.read_at)}
            for s in listed
        ],
        spare="last_read",
    )
    shown = {s.scope for s in listed}
    if empty := Counter("stale" if s.stale else "fresh" for s in status.scopes if s.scope not in shown):
        counts = " and ".join(counted(count, f"{state} scope") for state, count in sorted(empty.items()))
        print_text(f"\n{counts} with no known clusters; see --wide.")
    for scope in status.scopes:
        for message in (*scope.errors[1:], *scope.warnings):  # The first error has its line above.
            say(printable(f"{scope.scope}: {message}"))


def _headline(status: "Status", filters: "FilterArguments") -> str:
    text = f"{status.ready_gpus:,} of {status.held_gpus:,} GPUs ready"
    if not status.held_gpus:
        text = options.none_found("GPUs", filters).removesuffix(".")
    if status.stale_gpus:
        text += f", {status.stale_gpus:,} stale"
    if status.uncounted_nodes:
        text += f", and {counted(status.uncounted_nodes, 'node')} of unknown type"
    # A scope that cannot be read may hold GPUs that were never seen.
    unread = sum(scope.stale and not scope.stale_gpus for scope in status.scopes)
    limits = {"blind spot": len(status.blind_spots), "stale scope": unread}
    if seen := ", ".join(counted(count, what) for what, count in limits.items() if count):
        text += f", as far as can be seen ({seen})"
    if status.idle_gpus:
        text += f"; {counted(status.idle_gpus, 'reserved GPU')} idle"
    return text + (f"; {counted(len(status.alerts), 'open alert')}" if status.alerts else "")


def _state(scope: "ScopeStatus") -> str:
    notes = ["stale" if scope.stale else "fresh"]
    if scope.unpublished:
        notes.append(f"{scope.unpublished:,} events unpublished")
    if not scope.configured:
        notes.append("not in config")
    return ", ".join(notes)


def _section(title: str, rows: Sequence[ValuesByColumn], spare: str = "") -> None:
    """The spare columns are the first to go on a narrow screen."""
    if rows:
        print()
        if title:
            print_text(f"{title}:", style="heading")
        print_table(rows, list(rows[0]), spare=spare.split())
