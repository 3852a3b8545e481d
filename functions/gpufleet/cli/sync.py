"""`sync`, `resend` and `retire`."""

import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import datetime
from itertools import count
from typing import TYPE_CHECKING, Annotated

import typer

from gpufleet.cli.options import ConfigFile, Output, examples, load
from gpufleet.cli.output import Format, print_rows, print_text, printable, say, some_of
from gpufleet.errors import UsageError

if TYPE_CHECKING:
    from gpufleet.cli.metrics import Exporter
    from gpufleet.fleet import Fleet
    from gpufleet.sync.result import SyncResult

commands = typer.Typer()

_BRIEF = ("scope", "outcome", "clusters", "nodes", "events", "published", "seconds")
_SPARE = ("seconds", "clusters", "published")
_MAX_LOGGED = 20


@commands.command(
    epilog=examples("sync", "sync --watch --listen 127.0.0.1:9464", "sync --config prod.toml -o json")
)
def sync(
    watch: Annotated[bool, typer.Option("--watch", help="Keep syncing on the config's interval.")] = False,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="With --watch, serve Prometheus metrics here.")
    ] = None,
    take_over: Annotated[
        bool,
        typer.Option("--take-over", help="Sync a store whose deployed stack is gone, with other settings."),
    ] = False,
    output: Output = Format.table,
    config: ConfigFile = None,
) -> None:
    """Read every scope, commit what changed and publish its events."""
    if listen is not None and not watch:
        raise UsageError("--listen needs --watch; after a single sync, use `gpufleet export metrics`")
    fleet = load(config)
    with _exporter(fleet, listen) as exporter:
        for round in count():
            began = time.monotonic()
            results = _sync_once(fleet, only_due=watch, take_over=take_over)
            if not watch:
                raise typer.Exit(0 if _report(results, output) else 1)
            _log(results, output, fleet.now(), is_first=round == 0)
            if exporter:
                exporter.sync_errors = sum(len(result.errors) for result in results)
            sys.stdout.flush()
            time.sleep(max(0.0, began + fleet.config.interval.total_seconds() - time.monotonic()))


@commands.command(epilog=examples("resend", "resend --give-up"))
def resend(
    give_up: Annotated[
        bool, typer.Option("--give-up", help="Stop offering refused events. They stay in the store.")
    ] = False,
    output: Output = Format.table,
    config: ConfigFile = None,
) -> None:
    """Send the events that are waiting or were refused, without reading any cloud."""
    results = load(config).resend(give_up=give_up)
    raise typer.Exit(0 if _report(results, output, ("scope", "published", "unpublished")) else 1)


@commands.command(epilog=examples("retire aws/111122223333/us-east-1", "retire yandex/b1gexample --undo"))
def retire(
    scope: Annotated[str, typer.Argument(help="A scope, as `status` names it.")],
    undo: Annotated[bool, typer.Option("--undo", help="Let a retired scope be synced again.")] = False,
    output: Output = Format.table,
    config: ConfigFile = None,
) -> None:
    """End a scope: publish the removal of its records, and keep its history."""
    result = load(config).retire(scope, undo=undo)
    raise typer.Exit(0 if _report([result], output) else 1)


def _exporter(fleet: "Fleet", address: str | None) -> AbstractContextManager["Exporter | None"]:
    if address is None:
        return nullcontext()
    from gpufleet.cli.metrics import serving

    return serving(fleet, address)


def _sync_once(fleet: "Fleet", only_due: bool, take_over: bool) -> list["SyncResult"]:
    with _progress() as advance:
        results = fleet.sync(only_due=only_due, take_over=take_over, on_result=advance)
    if not results:
        say("warning: the sources lead to no scope; check their `include` and `exclude`.")
    return results


@contextmanager
def _progress() -> Iterator[Callable[["SyncResult", int], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn

    columns = (SpinnerColumn(), "Syncing scopes", MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("", total=None)
        yield lambda _, total: progress.update(task, advance=1, total=total)


def _report(results: list["SyncResult"], output: Format, brief: tuple[str, ...] = _BRIEF) -> bool:
    _say_problems(results)
    rows = [result.summary() for result in results]
    print_rows(rows, output, brief=brief, spare=_SPARE, nothing="There is no scope.")
    return all(result.ok for result in results)


def _log(results: list["SyncResult"], output: Format, now: datetime, is_first: bool) -> None:
    """One round of `--watch`. After the first, a table gives way to a line, and to the events if any."""
    from gpufleet.support.values import counted
    from gpufleet_schemas.events import RECORD_EVENTS, RESERVATION_EVENTS

    stamp = f"{now:%Y-%m-%d %H:%M:%S} UTC  "
    _say_problems(results, stamp)
    if is_first or output is not Format.table:
        rows = [result.summary() | {"time": now} for result in results]
        print_rows(rows, output, brief=_BRIEF, spare=_SPARE, nothing="")
    if output is Format.table:
        outcomes = ", ".join(f"{n:,} {word}" for word, n in Counter(each.outcome for each in results).items())
        events = [event for result in results for event in result.packed_events]
        changed = counted(len(events), "event") if events else "no change seen"
        print_text(f"{stamp}{counted(len(results), 'scope')} ({outcomes or 'none'}): {changed}")
        # Alerts must not be crowded out.
        events.sort(key=lambda event: event.name in RECORD_EVENTS + RESERVATION_EVENTS)
        for event in events[:_MAX_LOGGED]:
            print_text(printable(f"  {event.name}: {event.event().data.summary}"))
        if len(events) > _MAX_LOGGED:
            print_text(f"  and {len(events) - _MAX_LOGGED:,} more; see `gpufleet events`")


def _say_problems(results: list["SyncResult"], stamp: str = "") -> None:
    scopes = defaultdict(list)
    for result in results:
        for kind, messages in (("warning", result.warnings), ("error", result.errors)):
            for message in messages:
                scopes[kind, message].append(result.scope)
    for (kind, message), where in scopes.items():
        for each in [some_of(where)] if sys.stderr.isatty() else where:  # A log has a line for each.
            say(f"{stamp}{kind}: {each}: {message}")
