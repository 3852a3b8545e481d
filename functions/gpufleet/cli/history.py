"""`diff`, `find`, `report`, `sql` and `compact`."""

from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from gpufleet.cli.options import (
    ConfigFile,
    Output,
    Since,
    Until,
    answer_to,
    doubt_about,
    examples,
    in_words,
    load_store,
    streamed,
)
from gpufleet.cli.output import Format, print_rows, say
from gpufleet.errors import UsageError

commands = typer.Typer()

_SPARE_OF_A_LIFE = "id matches owner group cloud event hostname private_ip"
_SPARE_IN_REPORTS = {
    "incidents": "incident_id node_id replacement_instance_id cloud kind closed_at repair_minutes",
    "repeat-offenders": "cloud physical_host_id machines last_opened_at",
    "upcoming": "cloud gpu_model group",
}


@commands.command(epilog=examples("diff '2027-01-02 03:00' '2027-01-02 03:30'", "diff 1d now -o json"))
def diff(
    before: Annotated[str, typer.Argument(metavar="T1", help="A time, or a span ago such as 2h.")],
    after: Annotated[str, typer.Argument(metavar="[T2]")] = "now",
    output: Output = Format.table,
    config: ConfigFile = None,
) -> None:
    """Compare the fleet at two times."""
    from gpufleet.support.times import parse_window

    fleet = load_store(config)
    with answer_to(lambda: fleet.diff(before, after)) as rows:
        nothing = ""
        if output is Format.table:
            rows = [row | {"changes": _in_brief(row["changes"])} for row in rows]
        if output is Format.table and not rows:
            window = in_words(*parse_window(before, after, fleet.now()))
            nothing = f"No difference {window}.{doubt_about(fleet, {})}"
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
        "report gpu-hours --since 2027-01-01 --until 2027-02-01 --by owner",
        "report reliability --by cloud --by gpu-model",
        "report --html fleet.html --since 7d",
    )
)
def report(
    name: Annotated[
        str | None,
        typer.Argument(help="gpu-hours, shortfall, reliability, incidents, repeat-offenders or upcoming."),
    ] = None,
    since: Since = None,
    until: Until = None,
    by: Annotated[
        list[str] | None,
        typer.Option(
            metavar="DIMENSION",
            help="cloud, account, region, cluster, group, gpu-model, owner, label:KEY or day. Repeatable.",
        ),
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write one self-contained page instead.")
    ] = None,
    output: Output = Format.table,
    config: ConfigFile = None,
) -> None:
    """Figures over a window of time, each with the share of it that was observed."""
    from gpufleet.history.reports import REPORTS, report_name
    from gpufleet.support.times import parse_window

    fleet = load_store(config)
    if html:
        with answer_to(lambda: fleet.html_report(since, until)) as page:
            try:
                html.write_text(page, encoding="utf-8")
            except OSError as error:
                raise UsageError(f"cannot write {html}: {error.strerror}") from None
            say(f"Wrote {html}")
        return
    if name is None:
        raise UsageError(f"name a report ({', '.join(REPORTS)}), or give --html FILE")
    name = report_name(name)
    with answer_to(partial(fleet.report, name, since, until, by)) as rows:
        nothing = f"Nothing is due from {since or 'now'} until {until or '30 days later'}."
        if output is Format.table and name != "upcoming":
            window = in_words(*parse_window(since, until, fleet.now()))
            nothing = f"The {name} report has no rows {window}."
            if rows:
                say(f"{name}, {window.removeprefix('from ')}")
        nothing += doubt_about(fleet, {}) if output is Format.table and not rows else ""
        spare = [column for column in _SPARE_IN_REPORTS.get(name, "").split() if column not in (by or ())]
        print_rows(rows, output, [*(by or ()), *REPORTS[name]], spare=spare, nothing=nothing)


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
