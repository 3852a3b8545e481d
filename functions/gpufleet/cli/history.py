"""`diff`, `find`, `report`, `sql` and `compact`."""

from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpufleet.cli.options import (
    ConfigFile,
    Output,
    Since,
    Until,
    answer_to,
    doubt_about,
    examples,
    load_store,
    none_found,
    streamed,
    window_in_words,
    with_filters,
)
from gpufleet.cli.output import Format, asked_layout, mark_as_unicode, print_rows, say
from gpufleet.errors import UsageError

if TYPE_CHECKING:
    from gpufleet.filters import FilterArguments
    from gpufleet.fleet import Fleet
    from gpufleet.history.queries import Report

commands = typer.Typer()

_SPARE_OF_A_LIFE = "id matches owner group cloud event hostname private_ip valid_to name"
_SPARE_IN_REPORTS = {
    "incidents": "incident_id node_id replacement_instance_id cloud kind closed_at repair_minutes",
    "repeat-offenders": "cloud physical_host_id machines last_opened_at",
    "gpu-hours": "priced_cost ready_gpu_hours expected_gpu_hours estimated_gpu_hours",
    "sla": "outages account group machine_type zone region cloud node_id",
    "reservations": "reservation_id account region cloud gpu_model owner",
    "upcoming": "reservation_id currency cloud gpu_model group idle_cost node_id idle_gpus",
}


@commands.command(epilog=examples("diff '2027-01-02 03:00' '2027-01-02 03:30'", "diff 1d --cluster train"))
@with_filters
def diff(
    filters: "FilterArguments",
    before: Annotated[str, typer.Argument(metavar="T1", help="A time, or a span ago such as 2h.")],
    after: Annotated[str, typer.Argument(metavar="[T2]")] = "now",
    output: Output = Format.table,
    config: ConfigFile = None,
) -> None:
    """Compare the fleet at two times."""
    fleet = load_store(config, filters)
    with answer_to(lambda: fleet.diff(before, after, **filters)) as rows:
        nothing = ""
        if output is Format.table:
            rows = [row | {"changes": _in_brief(row["changes"])} for row in rows]
        if output is Format.table and not rows:
            nothing = none_found("difference", filters, window_in_words(fleet, before, after))
            nothing += doubt_about(fleet, filters)
        brief = ("change", "record_type", "cloud", "cluster_name", "name", "changes")
        print_rows(rows, output, brief=brief, spare=("cloud", "record_type"), nothing=nothing)


@commands.command(epilog=examples("find 10.0.4.17", "find i-0123456789abcdef0 -o json"))
def find(
    text: Annotated[
        str, typer.Argument(help="An id, name, instance id, IP, or a hostname as Slurm or Kubernetes has it.")
    ],
    output: Output = Format.table,
    config: ConfigFile = None,
) -> None:
    """Show the life of each node that ever had this id, hostname or IP."""
    with answer_to(lambda: load_store(config).find(text)) as rows:
        nothing = f"No node has had the id, name, instance id, hostname or IP {text!r}."
        print_rows(rows, output, spare=_SPARE_OF_A_LIFE.split(), nothing=nothing)


@commands.command(
    epilog=examples(
        "report gpu-hours --month 'last month' --by owner -o csv",
        "report sla --month 2026-12 --below 99.5%",
        "report reliability --by cloud --by gpu-model",
        "report --html fleet.html --since 7d",
    )
)
@with_filters
def report(
    filters: "FilterArguments",
    name: Annotated[
        str | None,
        typer.Argument(
            help="gpu-hours, shortfall, reliability, incidents, repeat-offenders, sla, reservations "
            "or upcoming."
        ),
    ] = None,
    since: Since = None,
    until: Until = None,
    month: Annotated[
        str | None, typer.Option("--month", metavar="MONTH", help="A whole month: 2026-12, or 'last month'.")
    ] = None,
    by: Annotated[
        list[str] | None,
        typer.Option(
            metavar="DIMENSION",
            help="cloud, account, region, zone, kind, cluster, group, node, gpu-model, machine-type, "
            "purchase-option, owner, label:KEY, day, week or month. Repeatable.",
        ),
    ] = None,
    below: Annotated[
        str | None, typer.Option(metavar="UPTIME", help="For sla: only the nodes under this, such as 99.5%.")
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write one self-contained page instead.")
    ] = None,
    output: Output = Format.table,
    config: ConfigFile = None,
) -> None:
    """Figures over a window of time, each with the share of it that was observed."""
    from gpufleet.history.reports import REPORTS, report_name

    fleet = load_store(config, filters)
    if html:
        layout = asked_layout()
        others = {f"the report {name}": name, "--below": below, "--output": output is not Format.table}
        for what, is_given in (others | {"--columns": layout.columns, "--wide": layout.wide}).items():
            if is_given:
                raise UsageError(f"--html writes a page of its own; leave out {what}")
        with answer_to(lambda: fleet.html_report(since, until, by, month=month, **filters)) as page:
            try:
                html.write_text(page, encoding="utf-8")
            except OSError as error:
                raise UsageError(f"cannot write {html}: {error.strerror}") from None
            say(f"Wrote {html}")
    elif name is None:
        raise UsageError(f"name a report ({', '.join(REPORTS)}), or give --html FILE")
    else:
        name = report_name(name)
        with answer_to(
            partial(fleet.report, name, since, until, by, month=month, below=below, **filters)
        ) as rows:
            _print_report(fleet, name, rows, output, filters, below)


def _print_report(
    fleet: "Fleet", name: str, report: "Report", output: Format, filters: "FilterArguments", below: str | None
) -> None:
    from gpufleet.support.times import in_words, on_the_clock

    zone, (since, until, *_) = fleet.config.zone, report.window
    window, columns, rows, nothing = in_words(zone, since, until), [*report.query.columns], [*report], ""
    if output is Format.csv:
        times = {"window_start": since, "window_end": until}
        named = {key: on_the_clock(time, zone).isoformat(timespec="seconds") for key, time in times.items()}
        columns, rows = [*columns, *named], [row | named for row in rows]
        mark_as_unicode(rows)
    elif output is Format.table and rows:
        say(f"{name}, {window}")
    elif output is Format.table:
        nothing = none_found(f"rows in the {name} report", {**filters, "below": below}, f"from {window}")
        nothing += doubt_about(fleet, filters)
    keys = columns[: len(report.by)]
    spare = [column for column in _SPARE_IN_REPORTS.get(name, "").split() if column not in keys]
    print_rows(rows, output, columns, spare=spare, nothing=nothing)
    for note in report.notes:
        say(f"note: {note}")


@commands.command(epilog=examples('sql "SELECT gpu_model, sum(gpu_count) FROM nodes GROUP BY 1"'))
def sql(
    query: Annotated[str, typer.Argument(help="One read-only query.")],
    output: Output = Format.table,
    config: ConfigFile = None,
) -> None:
    """Query the history tables."""
    with closing(load_store(config).history().stream_sql(query)) as stream, streamed(stream) as rows:
        print_rows(rows, output, nothing="The query gave no rows.")


@commands.command(epilog=examples("compact", "compact --rebuild"))
def compact(
    rebuild: Annotated[
        bool, typer.Option("--rebuild", help="Make the tables anew from the change sets.")
    ] = False,
    config: ConfigFile = None,
) -> None:
    """Update the history tables and clean an S3 store that has no deployed compactor."""
    with answer_to(lambda: load_store(config).compact(rebuild=rebuild)) as done:
        say(f"The tables are {done.outcome}: {done.written:,} objects written, {done.deleted:,} deleted.")


def _in_brief(changes: dict[str, dict[str, object]]) -> list[str]:
    """A table leaves details to `-o json`."""
    columns = [
        f"{f}: {c['before']} -> {c['after']}" for f, c in changes.items() if not f.startswith("details.")
    ]
    return columns + ["details"] * (len(columns) < len(changes))
