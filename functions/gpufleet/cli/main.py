"""The `gpufleet` command. Exit 0: done; 1: something was not read or published; 2: bad usage or config."""

import gc
import io
import os
import sys
from contextlib import ExitStack, suppress
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from gpufleet.cli import (
    alerts,
    demo,
    events,
    export,
    history,
    listings,
    repair,
    reservations,
    setup,
    silence,
    status,
    sync,
)
from gpufleet.cli.options import Command, ConfigFile, examples, with_layout, with_options
from gpufleet.cli.output import say, showing_debug_lines
from gpufleet.errors import GpufleetError, UsageError


class _Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_bare_flags(super().get_params(ctx))


class _Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_bare_flags(super().get_params(ctx))


def _with_bare_flags(parameters: list[Any]) -> list[Any]:
    """Typer's help would show a flag as if it took a `<bool>`."""
    for each in parameters:
        if isinstance(each, TyperOption) and each.is_flag:
            each.metavar = ""
    return parameters


app = typer.Typer(
    cls=_Group,
    help="One true, current record of your GPU clusters and nodes across clouds.",
    epilog=examples("demo", "sync", "status"),
    no_args_is_help=True,
    # A pretty traceback would print local variables, which may hold credentials.
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_Verbose = Annotated[
    bool, typer.Option("--verbose", "-v", help="Show each call on stderr, with its time and outcome.")
]
_until_exit = ExitStack()
_INTERRUPTED = 130
_PIPE_CLOSED = 141


def _with_verbose(command: Command) -> Command:
    def run(verbose: bool, **arguments: Any) -> None:
        if verbose:
            _until_exit.close()  # `-v` may come both before and after the command's name.
            _until_exit.enter_context(showing_debug_lines())
        command(**arguments)

    return with_options(command, run, {"verbose": _Verbose})


for module in (
    demo,
    setup,
    sync,
    status,
    alerts,
    listings,
    reservations,
    events,
    silence,
    history,
    repair,
    export,
):
    for each in module.commands.registered_commands:
        each.callback = each.callback and _with_verbose(with_layout(each.callback))
        each.cls = _Command
    app.add_typer(module.commands, name="export" if module is export else None, cls=_Group)
export.commands.callback()(_with_verbose(lambda: None))


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"gpufleet {version('gpufleet')}")
        raise typer.Exit


@app.callback()
@_with_verbose
def _before_any_command(
    config: ConfigFile = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    if config:
        os.environ["GPUFLEET_CONFIG"] = str(config)


def run(arguments: list[str]) -> int:
    """Run one command, and return its exit code."""
    try:
        app(arguments, prog_name="gpufleet")
    except GpufleetError as error:
        say(f"error: {error}")
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    except SystemExit as exit:
        # For a closed pipe Typer exits with 1, which here means that something was not read.
        return _PIPE_CLOSED if isinstance(exit.__context__, BrokenPipeError) else int(exit.code or 0)
    except Exception as error:
        from gpufleet.support.failures import as_bug

        # A traceback ends with the error's own text, which may quote a secret.
        say(f"error: {as_bug(error)}")
        return 1
    finally:
        _until_exit.close()
    return 0


def main() -> None:
    gc.set_threshold(100_000)  # Records hold no cycles, so frequent collection would only cost time.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")  # Looking for them reads every package.
    if isinstance(sys.stdout, io.TextIOWrapper):  # A console may lack the letters of a name.
        sys.stdout.reconfigure(errors="backslashreplace")
    code = run(sys.argv[1:])
    if code != _INTERRUPTED:  # A reader that has stopped reading would block the flush.
        with suppress(BrokenPipeError, KeyboardInterrupt):
            sys.stdout.flush()
    # Tearing down the interpreter is slow, and aborts it if a call that missed its deadline is still in gRPC.
    os._exit(code)
