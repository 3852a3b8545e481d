"""The long run: `python -m tests.faults.soak`."""

import argparse
import gc
import time
from collections import Counter
from itertools import count

from gpufleet.clouds import cloud_names
from gpufleet_sim.environment import seal_this_process
from tests.faults.deliveries import Deliveries
from tests.faults.history_machine import SyncsAndHistory
from tests.faults.mishaps import TwoScopes
from tests.faults.rig import open_rig
from tests.faults.runs import run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=1, help="the first; each round takes the next")
    options = parser.parse_args()
    seal_this_process()
    tally, began = Counter(), time.monotonic()
    with open_rig() as rig:
        gc.freeze()  # or each full collection walks the SDKs
        for seed in count(options.seed):
            for place, cloud in enumerate(cloud_names()):
                chosen = {"seed_number": seed * 100 + place, "tally": tally}
                run(TwoScopes, rig, cloud, runs=6, steps=80, **chosen)
                run(Deliveries, rig, cloud, runs=3, steps=60, **chosen)
                run(SyncsAndHistory, rig, cloud, runs=2, steps=30, **chosen)
            done = ", ".join(f"{number:,} {what}" for what, number in tally.items())
            took = f"{time.monotonic() - began:.0f} s, {time.process_time():.0f} s of CPU"
            print(f"through seed {seed}: {done}; {took}", flush=True)
            if tally["steps"] >= options.steps:
                return


if __name__ == "__main__":
    main()
