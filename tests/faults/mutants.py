"""Shows that the machines can fail: `python -m tests.faults.mutants [NAME ...]`.

Each guard is disabled in turn, in a temporary copy of the source, and a machine must break an invariant.
"""

import os
import shutil
import subprocess
import sys
from collections import Counter
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

from gpufleet_sim.environment import sealed
from tests.faults.guards import GUARDS, SOURCE, disabled

_ROUNDS = 48
_BROKEN = 3


def hunt(guard):
    """Runs in a process whose `gpufleet` is the edited copy."""
    from gpufleet.clouds import cloud_names
    from tests.faults.history_machine import SyncsAndHistory
    from tests.faults.machine import Syncs, run
    from tests.faults.mishaps import Mishaps, TwoScopes
    from tests.faults.rig import open_rig

    machine = {each.__name__: each for each in (Syncs, Mishaps, TwoScopes, SyncsAndHistory)}[guard.machine]
    tally = Counter()
    with open_rig() as rig:
        try:
            for seed, cloud in zip(range(_ROUNDS), cycle(cloud_names())):
                run(machine, rig, cloud, runs=4, steps=50, seed_number=seed, tally=tally)
        except* AssertionError as broken:
            print(f"within {tally['steps']:,} steps: {str(broken.exceptions[0]).splitlines()[0]}")
            sys.exit(_BROKEN)
    print(f"after {tally['steps']:,} steps")


def is_caught(name):
    with TemporaryDirectory() as folder:
        copy = shutil.copytree(SOURCE, Path(folder) / "gpufleet")
        file, text = disabled(name)
        (copy / file).write_text(text, encoding="utf-8")
        code = f"from tests.faults.mutants import GUARDS, hunt; hunt(GUARDS[{name!r}])"
        environment = sealed(os.environ) | {"PYTHONPATH": folder}
        done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    # A crash is no catch: the edit itself may be at fault.
    verdict = {_BROKEN: "caught", 0: "SURVIVED"}.get(done.returncode, f"CRASHED\n{done.stderr}")
    print(f"{name}: {verdict} {done.stdout.strip()}", flush=True)
    return done.returncode == _BROKEN


if __name__ == "__main__":
    verdicts = [is_caught(name) for name in sys.argv[1:] or GUARDS]
    print(f"{sum(verdicts)} of {len(verdicts)} caught")
    sys.exit(not all(verdicts))
