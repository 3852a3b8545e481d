"""What it costs to start: each Lambda function's imports, and `status` against `--help`."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial

from benchmarks.measure import GPUFLEET, print_table, run, side_by_side
from benchmarks.stage import staged

_RUNS = 15
_FUNCTIONS = {
    "aws": "gpufleet.clouds.aws.reader",
    "yandex": "gpufleet.clouds.yandex.reader",
    "oci": "gpufleet.clouds.oci.reader",
    "gcp": "gpufleet.clouds.gcp.reader, requests",
}
_THIRD_PARTY = (
    "print(*(n for n, m in list(sys.modules.items()) if 'site-packages' in str(vars(m).get('__file__'))))"
)


def cold_imports() -> Iterator[tuple[object, ...]]:
    """The floor imports every third-party module that the function ends up with, and none of ours."""
    for cloud, adapter in _FUNCTIONS.items():
        ours = f"import sys, boto3, gpufleet.handlers.sync, gpufleet.sync.engine, {adapter}"
        modules = subprocess.check_output(
            [sys.executable, "-c", f"{ours}; {_THIRD_PARTY}"], text=True
        ).split()
        floor = f"for name in {modules}:\n try: __import__(name)\n except ImportError: pass"
        taken, least = side_by_side(
            [partial(run, sys.executable, "-c", code) for code in (ours, floor)], runs=_RUNS
        )
        yield f"import the {cloud} function / its libraries alone", taken, least, taken / least


def status() -> Iterator[tuple[object, ...]]:
    with staged("aws", 100, 100) as stage:
        config = stage.config("store")
        run(GPUFLEET, "sync", "-c", config)
        commands = [partial(run, GPUFLEET, "status", "-c", config), partial(run, GPUFLEET, "--help")]
        taken, least = side_by_side(commands, runs=_RUNS)
        yield "`status` on 10,000 nodes / `--help`", taken, least, taken / least


if __name__ == "__main__":
    print_table(
        ("What / against", "Seconds", "Against", "Ratio"),
        (r for rows in (cold_imports(), status()) for r in rows),
    )
