"""Whole-process time and peak memory as the fleet grows, with no latency."""

import os
import sys
from collections.abc import Iterator
from itertools import chain, product

from benchmarks.measure import GPUFLEET, print_table, run
from benchmarks.stage import staged
from gpufleet import Fleet
from gpufleet_schemas.events import RESOLUTIONS


def one_scope() -> Iterator[tuple[object, ...]]:
    for cloud in ("aws", "oci", "yandex", "gcp"):
        for clusters, nodes in ((20, 100), (200, 100), (4, 5000)):
            with staged(cloud, clusters, nodes) as stage:
                config = stage.config("store")
                run(GPUFLEET, "sync", "-c", config)
                stage.churn()
                cost = run(GPUFLEET, "sync", "-c", config)
                yield (
                    f"{cloud}, {clusters} x {nodes:,} nodes, 1% changed",
                    cost.seconds,
                    round(cost.megabytes),
                )


def many_scopes() -> Iterator[tuple[object, ...]]:
    accounts = tuple(f"{111122220000 + number}" for number in range(100))
    with staged("aws", 10, 100, accounts) as stage:
        source = stage.source | {"role": "reader"}
        stage.source = source | {"accounts": accounts}
        every = stage.config("every")
        fleet = Fleet.load(every)
        for target in fleet.engine.targets(fleet.sources)[
            0
        ]:  # one at a time, as each gets a Lambda of its own
            assert fleet.engine.sync(target).nodes == 1000
        first = run(GPUFLEET, "compact", "-c", every)
        stage.churn()
        cost = run(GPUFLEET, "sync", "-c", every)
        yield "100 scopes x 1,000 nodes, 1% changed, all in one process", cost.seconds, round(cost.megabytes)
        later = run(GPUFLEET, "compact", "-c", every)
        yield "their first compaction", first.seconds, round(first.megabytes)
        yield "their next compaction", later.seconds, round(later.megabytes)
        stage.source = source | {"accounts": accounts[:1]}
        stage.weather(latency=0.05)
        cost = run(GPUFLEET, "sync", "-c", stage.config("one"))
        yield "the first sync of one of them, at 50 ms a call", cost.seconds, round(cost.megabytes)


def storms() -> Iterator[tuple[object, ...]]:
    """25,000 nodes fail at once, stay failed for a sync, and recover. The store is on S3, with a bus."""
    alerts = {*RESOLUTIONS, *RESOLUTIONS.values()}
    for cloud, (clusters, nodes) in product(("aws", "oci"), ((250, 100), (5, 5000))):
        with staged(cloud, clusters, nodes) as stage:
            os.environ["AWS_ENDPOINT_URL"] = stage.backplane
            config = stage.config("store", store="s3://fleet-bucket/fleet", bus="gpufleet")
            run(GPUFLEET, "sync", "-c", config)
            stage.take_deliveries()
            for what in ("all fail", "steady", "all recover"):
                if what != "steady":
                    stage.churn(1)
                cost, names = run(GPUFLEET, "sync", "-c", config), stage.take_deliveries()
                places = [place for place, name in enumerate(names, 1) if name in alerts]
                yield (
                    f"{cloud}, {clusters} x {nodes:,} nodes, {what}",
                    cost.seconds,
                    round(cost.megabytes),
                    f"{len(names):,}",
                    f"{len(places)} in the first {places[-1]}" if places else "-",
                    round(stage.largest_head() / 1000),
                )


if __name__ == "__main__":
    columns = ("What", "Seconds", "Peak MB")
    if sys.argv[1:] != ["storms"]:
        print_table(columns, chain(one_scope(), many_scopes()))
        print()
    print_table((*columns, "Published", "Alerts", "Head KB"), storms())
