"""The options that commands share."""

import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import update_wrapper
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from gpufleet.cli.output import Format, Layout, laid_out, say
from gpufleet.errors import NoSuchStoreError, PartialAnswerError, UsageError

if TYPE_CHECKING:
    from gpufleet.filters import FilterArguments
    from gpufleet.fleet import Fleet


R = TypeVar("R")
Command = Callable[..., None]


def _filter(flag: str, metavar: str, help: str) -> object:
    panel = "Filters (each may be repeated, and may be a glob)"
    return Annotated[list[str] | None, typer.Option(flag, metavar=metavar, help=help, rich_help_panel=panel)]


ConfigFile = Annotated[
    Path | None,
    typer.Option("--config", "-c", help="The config file. Default: $GPUFLEET_CONFIG, else gpufleet.toml."),
]
Output = Annotated[
    Format, typer.Option("--output", "-o", case_sensitive=False, help="How to print the data.")
]
Since = Annotated[
    str | None,
    typer.Option(metavar="TIME", help="03:12, '2027-01-02 03:12', 2027-01 or 7d. Default: 30 days back."),
]
Until = Annotated[str | None, typer.Option(metavar="TIME", help="The end, which is left out. Default: now.")]
_FILTERS = {
    "cloud": _filter("--cloud", "NAME", "aws, gcp, kubernetes, oci or yandex."),
    "account": _filter("--account", "ID", "An account, compartment, folder or project."),
    "region": _filter("--region", "NAME", "A region."),
    "kind": _filter("--kind", "KIND", "A kind of cluster, such as hyperpod."),
    "cluster": _filter("--cluster", "NAME", "A cluster's name or id."),
    "group": _filter("--group", "NAME", "A group's name."),
    "node": _filter("--node", "NAME", "A node's name, id, hostname or IP."),
    "state": _filter("--state", "STATE", "ready, failed, provisioning and so on."),
    "gpu_model": _filter("--gpu-model", "MODEL", "H100, GB200 and so on."),
    "owner": _filter("--owner", "NAME", "An owner."),
    "label": _filter("--label", "KEY=VALUE", "A label; all that are given must match."),
}
_LAYOUT = {
    "columns": Annotated[
        list[str] | None, typer.Option("--columns", metavar="A,B", help="Only these columns, in this order.")
    ],
    "wide": Annotated[bool, typer.Option("--wide", help="A table of every column, with nothing shortened.")],
}


def examples(*commands: str) -> str:
    return "Examples:\n\n" + "\n\n".join(f"  gpufleet {command}" for command in commands)


def load(config: Path | None) -> "Fleet":
    # Imported here so that `--help` stays quick.
    from gpufleet.fleet import Fleet

    return Fleet.load(config)


def load_store(
    config: Path | None, filters: "FilterArguments | None" = None, strict: bool = False
) -> "Fleet":
    """For a command that asks the store. The wrong folder or a typo would give an empty, healthy answer.

    A cluster, group or owner that the store has never held is refused. So is any other value, if `strict`.
    """
    fleet = load(config)
    try:
        exists = fleet.ledger.exists()
    except NoSuchStoreError as error:
        raise UsageError(str(error)) from None
    if not exists:
        where = f"of {fleet.path}" if fleet.path else "(there is no gpufleet.toml here)"
        raise UsageError(
            f"nothing has been synced to the store {fleet.config.store} {where}. "
            "Run `gpufleet sync`, name another config with --config, or try `gpufleet demo`."
        )
    for filter, problem in fleet.known_names().unknown_in(filters or {}):
        if strict or filter in ("cluster", "group", "owner"):
            raise UsageError(problem)
        say(f"warning: {problem}")
    return fleet


def none_found(what: str, given: Mapping[str, Any], when: str = "") -> str:
    """Says what was looked for. `given` are the values of filters and other options, by their names."""
    words = []
    for name, values in given.items():
        if isinstance(values, Mapping):
            values = [f"{key}={value}" for key, value in values.items()]
        for value in [values] if isinstance(values, str) else values or ():
            words.append(f"--{name.replace('_', '-')} {shlex.quote(value)}")
    return " ".join(filter(None, ["No", what, "with" * bool(words), *words, when])) + "."


def doubt_about(fleet: "Fleet", filters: "FilterArguments") -> str:
    """A sentence to follow `none_found`, if what was not found may only be unread."""
    from gpufleet.filters import Filter
    from gpufleet.inventory.listing import stale_heads

    stale = stale_heads(fleet.ledger, fleet.now(), Filter.of(filters | {"state": None}))
    which = f"{stale[0].scope} is" if len(stale) == 1 else f"{len(stale):,} scopes are"
    return f" But {which} stale; see `gpufleet status`." if stale else ""


def window_in_words(fleet: "Fleet", since: str | None, until: str | None) -> str:
    from gpufleet.support.times import in_words, parse_window

    zone = fleet.config.zone
    return f"from {in_words(zone, *parse_window(since, until, fleet.now(), zone))}"


@contextmanager
def answer_to(ask: Callable[[], R]) -> Iterator[R]:
    """If a scope is damaged, the command prints what there is for the others, and then fails."""
    try:
        answer = ask()
    except PartialAnswerError as error:
        yield error.partial
        raise
    yield answer


@contextmanager
def streamed(items: Iterable[R]) -> Iterator[Iterator[R]]:
    """Like `answer_to`, for a stream that tells of damage at its end. The output can then be finished."""
    errors: list[PartialAnswerError] = []

    def sound() -> Iterator[R]:
        try:
            yield from items
        except PartialAnswerError as error:
            errors.append(error)

    yield sound()
    if errors:
        raise errors[0]


def with_filters(command: Command) -> Command:
    """Gives a command the filter options, which it receives as one argument, `filters`."""

    def run(**arguments: Any) -> None:
        filters = {name: arguments.pop(name) for name in _FILTERS}
        command(filters=filters | {"label": _labels(filters["label"] or ())}, **arguments)

    return with_options(command, run, _FILTERS, instead_of="filters")


def with_layout(command: Command) -> Command:
    """Gives `--columns` and `--wide` to a command that has `--output`. `print_rows` obeys them."""

    def run(columns: list[str] | None, wide: bool, **arguments: Any) -> None:
        words = ",".join(columns or ()).split(",")
        with laid_out(Layout([word.strip() for word in words if word.strip()], wide)):
            command(**arguments)

    return with_options(command, run, _LAYOUT) if "output" in signature(command).parameters else command


def with_options(
    command: Command, run: Command, options: Mapping[str, object], instead_of: str = ""
) -> Command:
    """Makes `run` look to Typer like `command` with more options, each given as an annotation."""
    kept = [each for each in signature(command).parameters.values() if each.name != instead_of]
    added = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=a) for name, a in options.items()
    ]
    update_wrapper(run, command)
    run.__annotations__ = {each.name: each.annotation for each in kept + added}
    vars(run)["__signature__"] = Signature(kept + added)
    return run


def _labels(pairs: Iterable[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not (key and equals):
            raise UsageError(f"--label {pair!r}: write KEY=VALUE")
        if labels.setdefault(key, value) != value:
            raise UsageError(f"--label {key} has two values, and every label must match; use one, or a glob")
    return labels
