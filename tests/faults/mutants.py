"""Shows that the machines can fail: `python -m tests.faults.mutants [NAME ...]`.

Each guard is disabled in turn, in a temporary copy of the source, and a machine must break an invariant
in a round that the true source passes.
"""

import gc
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from gpufleet_sim.environment import sealed
from tests.faults.guards import GUARDS, SOURCE, disabled

_ROUNDS = 48
_BROKEN = 3


def hunt(guard, seeds):
    """Runs in a process of its own, whose `gpufleet` may be the edited copy."""
    from tests.faults.deliveries import Deliveries
    from tests.faults.history_machine import SyncsAndHistory
    from tests.faults.machine import Syncs
    from tests.faults.mishaps import Mishaps, TwoScopes
    from tests.faults.pools import Pools
    from tests.faults.rig import open_rig
    from tests.faults.runs import run, with_only

    machines = (Syncs, Pools, Mishaps, TwoScopes, SyncsAndHistory, Deliveries)
    machine = {each.__name__: each for each in machines}[guard.machine]
    machine, tally = with_only(machine, "sync", *guard.rules), Counter()
    with open_rig(guard.cloud) as rig:
        gc.freeze()  # or each full collection walks the SDKs
        try:
            for seed in seeds:
                run(machine, rig, guard.cloud, runs=4, steps=8, seed_number=seed, tally=tally)
        except* AssertionError as broken:
            print(f"{seed} within {tally['steps']:,} steps: {str(broken.exceptions[0]).splitlines()[0]}")
            sys.exit(_BROKEN)
    print(f"after {tally['steps']:,} steps")


def _hunted(name, seeds, source):
    code = f"from tests.faults.mutants import GUARDS, hunt; hunt(GUARDS[{name!r}], {seeds!r})"
    environment = sealed(os.environ) | {"PYTHONPATH": str(source.parent)}
    return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)


def is_caught(name, sound_rounds):
    with TemporaryDirectory() as folder:
        copy = shutil.copytree(SOURCE, Path(folder) / "gpufleet")
        file, text = disabled(name)
        (copy / file).write_text(text, encoding="utf-8")
        done = _hunted(name, range(_ROUNDS), copy)
    # A crash is no catch: the edit itself may be at fault.
    verdict = {_BROKEN: "caught by seed", 0: "SURVIVED"}.get(done.returncode, f"CRASHED\n{done.stderr}")
    caught = done.returncode == _BROKEN
    if caught and (round := (*GUARDS[name][1:], int(done.stdout.split()[0]))) not in sound_rounds:
        if caught := not _hunted(name, [round[-1]], SOURCE).returncode:
            sound_rounds.add(round)
        else:
            verdict = "THE TRUE SOURCE FAILS TOO, at seed"
    print(f"{name}: {verdict} {done.stdout.strip()}", flush=True)
    return caught


if __name__ == "__main__":
    passed = set()
    verdicts = [is_caught(name, passed) for name in sys.argv[1:] or GUARDS]
    print(f"{sum(verdicts)} of {len(verdicts)} caught")
    sys.exit(not all(verdicts))
