"""`clusters`, `groups` and `nodes`."""

from typing import TYPE_CHECKING, Annotated

import typer

from gpufleet.cli import options
from gpufleet.cli.output import Format, print_rows

if TYPE_CHECKING:
    from gpufleet.inventory.filters import FilterArguments

commands = typer.Typer()

At = Annotated[str | None, typer.Option(metavar="TIME", help="As they were then; in a gap, the last known.")]


def _add_listing(name: str, brief: str, *examples: str) -> None:
    @commands.command(
        name, help=f"List {name}, now or at a past time.", epilog=options.examples(name, *examples)
    )
    @options.with_filters
    def listing(
        filters: "FilterArguments",
        at: At = None,
        output: options.Output = Format.table,
        config: options.ConfigFile = None,
    ) -> None:
        from gpufleet.inventory.listing import ClusterRow, GroupRow, NodeRow

        columns = {
            "clusters": ClusterRow.model_fields,
            "groups": GroupRow.model_fields,
            "nodes": NodeRow.model_fields,
        }
        with options.answer_to(
            lambda: getattr(options.load_store(config, filters), name)(at, **filters)
        ) as rows:
            print_rows([vars(row) for row in rows], output, list(columns[name]), brief.split())


_add_listing(
    "clusters",
    "cloud region name kind state owner created_at stale",
    "clusters --cloud aws --at 7d",
)
_add_listing(
    "groups",
    "cloud cluster_name name role machine_type gpu_model desired_nodes purchase_option stale",
    "groups --gpu-model H100 -o csv",
)
_add_listing(
    "nodes",
    "cloud cluster_name group name state gpu_model gpu_count private_ip owner stale",
    "nodes --state failed",
    "nodes --cluster pretrain --at '2027-01-02 03:12' -o json",
)
