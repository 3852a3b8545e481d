"""`events`."""

import sys
import time
from collections.abc import Iterable
from itertools import count
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpufleet.cli import options
from gpufleet.cli.output import Format, as_json, asked_columns, asked_layout, peek, print_rows, say
from gpufleet.errors import PartialAnswerError, UsageError

if TYPE_CHECKING:
    from gpufleet.delivery.filter import EventFilter
    from gpufleet.filters import FilterArguments
    from gpufleet.fleet import Fleet
    from gpufleet.inventory.event_log import EventLog
    from gpufleet_schemas import Event

commands = typer.Typer()

_POLL_SECONDS = 2
_BRIEF = ("time", "severity", "event", "cloud", "summary")
_COLUMNS = (
    *("time", "event", "id", "source", "sequence", "subject", "severity", "cause", "summary", "cloud"),
    *("cluster_name", "group", "owner", "instance_id", "alert_id", "changes"),
)


@commands.command(
    epilog=options.examples(
        "events --since 1h",
        "events --event 'node.*' --min-severity warning --follow",
        "events --subscription on-call --since 7d",
        "events --subscription on-call --send-test",
    )
)
@options.with_filters
def events(
    filters: "FilterArguments",
    since: options.Since = None,
    until: options.Until = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Print events as they come, from now or from --since.")
    ] = False,
    event: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A name, a glob, 'alerts' or 'critical'. May be repeated."),
    ] = None,
    min_severity: Annotated[
        str | None, typer.Option(metavar="LEVEL", help="info, warning or critical.")
    ] = None,
    subscription: Annotated[
        str | None, typer.Option(metavar="NAME", help="What this subscription gets.")
    ] = None,
    send_test: Annotated[
        bool, typer.Option("--send-test", help="Send one labelled test event that these filters match.")
    ] = False,
    output: options.Output = Format.table,
    config: options.ConfigFile = None,
) -> None:
    """Print events, oldest first. With -o json, as CloudEvents in JSON Lines."""

    if follow and until:
        raise UsageError("--follow has no end; leave out --until")
    # What follows may well be started before the first sync.
    is_early = send_test or (follow and not options.load(config).ledger.exists())
    fleet = options.load(config) if is_early else options.load_store(config, filters)
    keys: dict[str, Any] = {"events": event or (), "min_severity": min_severity}
    if send_test:
        keys |= {f"{name}s": filters.get(name) or () for name in ("cloud", "cluster", "owner")}
    matching = _event_filter(fleet, subscription, keys)
    if send_test:
        print_events([fleet.send_test_event(matching, subscription)], output)
        return
    log = fleet.event_log(since, until, **filters)
    if follow:
        if since is None:
            log.skip(fleet.now())
        _follow(log, matching, output, f"{fleet.config.store}{', which has never been synced' * is_early}")
    with options.streamed(log.stream(matching)) as stream:
        first, found = peek(stream)
        print_events(found, output)
    if first is None and output is Format.table:
        given = {**filters, "event": event, "min_severity": min_severity, "subscription": subscription}
        window = options.window_in_words(fleet, since, until)
        say(options.none_found("events", given, window) + options.doubt_about(fleet, filters))


def _follow(log: "EventLog", matching: "EventFilter", output: Format, store: str) -> None:
    """It ends only by Ctrl-C or a store that fails. Damage is named once, and the other scopes go on."""
    has_header, told = False, dict[str, str]()
    for round in count():
        try:
            with options.streamed(log.stream(matching)) as stream:
                first, found = peek(stream)
                needs_header, has_header = not has_header, has_header or bool(first) or output is Format.csv
                print_events(found, output, header=needs_header)
            damaged = {}
        except PartialAnswerError as error:
            damaged = error.damaged
        for scope, problem in sorted(damaged.items() - told.items()):
            say(f"error: {scope} is not being followed: {problem}")
        told = damaged
        if round == 0 and output is Format.table:
            say(f"Waiting for events in {store}...")
        sys.stdout.flush()
        time.sleep(_POLL_SECONDS)


def print_events(events: Iterable["Event"], output: Format, header: bool = True) -> None:
    if output is Format.json and not asked_layout().columns:
        sys.stdout.writelines(f"{as_json(event)}\n" for event in events)
        return
    fields = (vars(event.data) | vars(event) | {"event": event.name} for event in events)
    rows = ({column: each[column] for column in _COLUMNS} for each in fields)
    if output is Format.json:
        picked = asked_columns(_COLUMNS)
        sys.stdout.writelines(f"{as_json({column: row[column] for column in picked})}\n" for row in rows)
    else:
        print_rows(rows, output, _COLUMNS, _BRIEF, spare=["cloud"], nothing="", header=header)


def _event_filter(fleet: "Fleet", subscription: str | None, keys: dict[str, Any]) -> "EventFilter":
    from pydantic import ValidationError

    from gpufleet.delivery.filter import EventFilter
    from gpufleet.support.values import did_you_mean

    if subscription is None:
        try:
            return EventFilter.model_validate(keys)
        except ValidationError as error:
            raise UsageError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None
    if any(keys.values()):
        raise UsageError("a subscription has its own filters; give either --subscription or those")
    known = {each.name: each for each in fleet.config.subscriptions}
    if subscription not in known:
        hint = did_you_mean(subscription, known) if known else "the config has none"
        raise UsageError(f"unknown subscription {subscription!r}; {hint}")
    return EventFilter.of(known[subscription])
