"""The reference fleet, 20 clusters of 100 nodes at 50 ms a call, against each cloud's rival script."""

import os
import sys
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path

from benchmarks.measure import GPUFLEET, print_table, run, side_by_side
from benchmarks.stage import Stage, staged
from gpufleet import Fleet

HERE = Path(__file__).parent
CUSTODIAN = HERE.parent / ".tools/custodian/bin/custodian"


def compare(cloud: str, stage: Stage) -> Iterator[tuple[object, ...]]:
    stage.weather(latency=0.05)
    warm, steady, stores = Fleet.load(stage.config("warm")), stage.config("steady"), count()

    def sync_warm() -> None:
        [result] = warm.sync()
        assert result.ok and result.nodes == 2000, result.errors

    works: dict[str, Callable[[], object]] = {
        "rival script": lambda: run(
            sys.executable, HERE / f"rivals/{cloud}.py", stage.source["endpoint"], stage.secret_file
        ),
        "steady sync, warm process": sync_warm,
        "steady `gpufleet sync`": lambda: run(GPUFLEET, "sync", "-c", steady),
        "first `gpufleet sync`": lambda: run(GPUFLEET, "sync", "-c", stage.config(f"first-{next(stores)}")),
    }
    if cloud == "aws":
        os.environ["AWS_ENDPOINT_URL"] = stage.source["endpoint"]
        policy = stage.folder / "policy.yml"
        policy.write_text("policies: [{name: clusters, resource: aws.sagemaker-cluster}]")
        works["Cloud Custodian (no nodes)"] = lambda: run(
            CUSTODIAN, "run", "--cache-period", "0", "-s", stage.folder, policy
        )
    # Each store sees the changes of all the turns since its own, 1% in all.
    times = side_by_side(list(works.values()), before=lambda: stage.churn(0.01 / len(works)))
    for (name, work), taken in zip(works.items(), times, strict=True):
        stage.churn(0.01 / len(works))
        stage.take_counts()
        work()
        yield cloud, name, taken, stage.take_counts()[0], f"{times[0] / taken:.1f}"


def rows() -> Iterator[tuple[object, ...]]:
    for cloud in sys.argv[1:] or ("aws", "oci", "yandex", "gcp"):
        with staged(cloud, 20, 100) as stage:
            yield from compare(cloud, stage)


if __name__ == "__main__":
    print_table(("Cloud", "What", "Seconds", "Calls", "Times faster than the script"), rows())
