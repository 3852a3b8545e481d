"""`demo`: the real pipeline against four simulated clouds and a Kubernetes cluster."""

import os
import shutil
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpufleet.cli.events import print_events
from gpufleet.cli.options import examples
from gpufleet.cli.output import Format, print_text, printable, say
from gpufleet.cli.status import print_status
from gpufleet.errors import UsageError

if TYPE_CHECKING:
    from gpufleet.fleet import Fleet

commands = typer.Typer()

_MARKER = ".simulated"


@commands.command(epilog=examples("demo", "demo --folder /tmp/demo"))
def demo(
    folder: Annotated[Path, typer.Option(help="Where to leave the config and the store.")] = Path(
        "gpufleet-demo"
    ),
) -> None:
    """Run the whole pipeline against simulated clouds and Kubernetes. Needs no credentials or network."""
    from gpufleet.fleet import Fleet
    from gpufleet_sim.config_file import source_table, write_config
    from gpufleet_sim.environment import seal_this_process
    from gpufleet_sim.story import SETTINGS, Story

    _start_afresh(folder)
    seal_this_process()
    story = Story(ending=datetime.now(UTC))
    with ExitStack() as stack:
        secrets = Path(stack.enter_context(TemporaryDirectory()))
        sources = [source_table(stack.enter_context(server), secrets) for server in story.servers.values()]
        fleet = Fleet.load(write_config(folder, sources, **SETTINGS), clock=story.world.clock)
        say(f"Everything below is SIMULATED. Syncing {story.past_days} days of five sources on loopback...\n")
        for _ in story.past():
            fleet.sync()
        print_status(fleet.status(), {})
        for scene in story.scenes():
            print_text(f"\n>>> {scene}")
            while story.health_events:
                _keep_evidence(fleet, story.health_events.pop())
            results = fleet.sync()
            events = [event for result in results for event in result.events]
            print_events(events, Format.table, header=False)
            if not any(result.events or result.errors for result in results):
                print("No events.")
            for result in results:
                for error in result.errors:
                    print_text(printable(f"{result.scope}: {error}"))
                    print(f"{len(result.events)} events; its {result.nodes} nodes are kept, marked stale.")
    config = write_config(folder, [], **SETTINGS)  # The servers are gone, so nothing is left to sync.
    say(
        f"\nExplore the simulated store:\n  export GPUFLEET_CONFIG={os.fspath(config)}\n"
        "  gpufleet status\n  gpufleet events --event alerts\n  gpufleet nodes --state failed\n"
        "  gpufleet report gpu-hours --since 3d --by owner\n  gpufleet report --since 3d --html fleet.html"
    )


def _keep_evidence(fleet: "Fleet", event: dict[str, Any]) -> None:
    """Stands in for the deployed function, which alone receives HyperPod's events."""
    from gpufleet.clouds import cloud_named
    from gpufleet.model.scope import Scope
    from gpufleet.store.evidence import add_evidence

    scope = Scope("aws", event["account"], event["region"])
    add_evidence(fleet.ledger.objects, scope, cloud_named(scope.cloud).evidence_in(event), fleet.now())


def _start_afresh(folder: Path) -> None:
    """Only an earlier demo's store is ever deleted."""
    try:
        if (folder / _MARKER).exists():
            shutil.rmtree(folder / ".gpufleet", ignore_errors=True)
        elif folder.exists() and any(folder.iterdir()):
            raise UsageError(f"{folder} is not empty and is not a demo's; choose another with --folder")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _MARKER).touch()
    except OSError as error:
        raise UsageError(f"cannot use {folder}: {error.strerror}") from None
