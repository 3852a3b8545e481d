"""`export prometheus`, `export ansible` and `export metrics`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpufleet.cli import options
from gpufleet.cli.output import as_json, say
from gpufleet.errors import UsageError

if TYPE_CHECKING:
    from gpufleet.filters import FilterArguments
    from gpufleet.inventory.listing import NodeRow

commands = typer.Typer(
    help="Print nodes as targets for other tools, or metrics.",
    epilog=options.examples("export prometheus", "export ansible", "export metrics"),
    no_args_is_help=True,
)

File = Annotated[Path | None, typer.Option(help="Replace this file in one step, instead of printing.")]

_RUNNING = ["provisioning", "ready", "maintenance", "failed", "unknown"]


@commands.command(epilog=options.examples("export prometheus --port 9100 --file /etc/prometheus/gpus.json"))
@options.with_filters
def prometheus(
    filters: "FilterArguments",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The exporter's port; 9400 is DCGM's.")] = 9400,
    cpu_nodes: Annotated[
        bool, typer.Option("--cpu-nodes", help="Also nodes with no GPU, for an exporter that they all run.")
    ] = False,
    file: File = None,
    config: options.ConfigFile = None,
) -> None:
    """Prometheus file service discovery, of GPU nodes that are not stopped or terminating."""
    from gpufleet.inventory.exports import prometheus_targets

    _export(lambda nodes: prometheus_targets(nodes, port), filters, file, config, cpu_nodes)


@commands.command(epilog=options.examples("export ansible --state ready --file inventory.json"))
@options.with_filters
def ansible(filters: "FilterArguments", file: File = None, config: options.ConfigFile = None) -> None:
    """An Ansible inventory, grouped by cloud, cluster, group, GPU model and owner."""
    from gpufleet.inventory.exports import ansible_inventory

    _export(ansible_inventory, filters, file, config)


@commands.command(epilog=options.examples("export metrics", "export metrics --file textfiles/gpufleet.prom"))
def metrics(file: File = None, config: options.ConfigFile = None) -> None:
    """Prometheus metrics: GPUs by state, shortfall, open alerts and freshness."""
    from gpufleet.cli.metrics import export

    export(options.load_store(config), file)


def _export(
    render: Callable[[list["NodeRow"]], Any],
    filters: "FilterArguments",
    file: Path | None,
    config: Path | None,
    cpu_nodes: bool = True,
) -> None:
    from gpufleet.inventory.exports import address_of

    def text_of(nodes: list["NodeRow"]) -> str:
        nodes = [node for node in nodes if cpu_nodes or node.gpu_count != 0]
        if not any(map(address_of, nodes)):
            what = f"{'' if filters['state'] else 'running '}{'' if cpu_nodes else 'GPU '}nodes"
            say(f"warning: {options.none_found(what, filters, 'have an address')}")
        return as_json(render(nodes), indent=2)

    # A typo must not empty a file that another program watches.
    fleet = options.load_store(config, filters, strict=file is not None)
    wanted = filters | {"state": filters["state"] or _RUNNING}
    if file is None:
        with options.answer_to(lambda: fleet.nodes(**wanted)) as nodes:
            return print(text_of(nodes))
    # Damage ends the command here, so a file is never replaced by a partial one.
    text = text_of(fleet.nodes(**wanted))
    draft = file.with_name(f".{file.name}.tmp")
    try:
        draft.write_text(f"{text}\n", encoding="utf-8")
        draft.replace(file)
    except OSError as error:
        raise UsageError(f"cannot write {file}: {error.strerror}") from None
