"""`clusters`, `groups` and `nodes`."""

from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

from gpufleet.cli import options
from gpufleet.cli.output import Format, ValuesByColumn, asked_layout, print_rows

if TYPE_CHECKING:
    from gpufleet.filters import FilterArguments
    from gpufleet_schemas.records import BaseRecord

commands = typer.Typer()

At = Annotated[str | None, typer.Option(metavar="TIME", help="As they were then; in a gap, the last known.")]


def _add_listing(name: str, brief: str, spare: str, *examples: str) -> None:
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
        from gpufleet.support.times import in_words, parse_time

        models: dict[str, type[BaseRecord]] = {"clusters": ClusterRow, "groups": GroupRow, "nodes": NodeRow}
        fleet = options.load_store(config, filters)
        now = fleet.now()
        with options.answer_to(lambda: getattr(fleet, name)(at, **filters)) as found:
            rows, nothing = [vars(row) for row in found], ""
            if output is Format.table and not asked_layout().wide:
                rows = [row | (_of_a_node(row, now) if name == "nodes" else _of_members(row)) for row in rows]
            if output is Format.table and not rows:
                zone = fleet.config.zone
                when = f"at {in_words(zone, parse_time(at, now, zone))}" if at else ""
                nothing = options.none_found(name, filters, when) + options.doubt_about(fleet, filters)
            columns = list(models[name].model_fields)
            shown = brief.split()
            if name == "clusters" and len({(r["cloud"], r["region"], r["name"]) for r in rows}) < len(rows):
                shown.insert(1, "account")  # Nothing else tells some of them apart.
            print_rows(rows, output, columns, shown, spare=spare.split(), nothing=nothing)


def _of_members(row: ValuesByColumn) -> dict[str, str]:
    """Ready out of all. What is stale or uncounted is unknown, and not zero."""

    def share(ready: float | None, total: float | None) -> str:
        return "/".join("?" if n is None else f"{n:,.10g}" for n in (None if row["stale"] else ready, total))

    return {
        "nodes_ready": share(row["ready_nodes"], row["total_nodes"]),
        "gpus_ready": share(row["ready_gpus"], row["total_gpus"]),
    }


def _of_a_node(row: ValuesByColumn, now: datetime) -> dict[str, str | None]:
    from gpufleet.support.times import in_brief

    if row["state"] == "ready":
        return {"reason": None}
    since = (
        row["down_since"]
        and f"since {row['down_since']:%Y-%m-%d %H:%M} UTC ({in_brief(now - row['down_since'])})"
    )
    return {"reason": ", ".join(filter(None, [row["state_reason"], since]))}


_add_listing(
    "clusters",
    "cloud region name kind state owner created_at stale nodes_ready gpus_ready",
    "created_at kind owner region",
    "clusters --cloud aws --at 7d",
)
_add_listing(
    "groups",
    "cloud cluster_name name role machine_type gpu_model desired_nodes purchase_option stale"
    " nodes_ready gpus_ready",
    "role purchase_option machine_type cloud gpu_model",
    "groups --gpu-model H100 -o csv",
)
_add_listing(
    "nodes",
    "cloud cluster_name group name state gpu_model gpu_count private_ip owner stale reason",
    "owner gpu_count group cloud gpu_model private_ip",
    "nodes --state failed",
    "nodes --cluster 'pre*' --columns name,hostname,zone",
    "nodes --cluster pretrain --at '2027-01-02 03:12' -o json",
)
