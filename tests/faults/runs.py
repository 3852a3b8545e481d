"""Runs a state machine, with all of its rules or a few."""

from collections import Counter
from functools import partialmethod

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test


def run(machine, rig, cloud, *, runs, steps, seed_number=0, tally=None):
    """Raises on the first broken invariant, with the steps that led there. Returns what was done."""
    tally = Counter() if tally is None else tally
    chosen = settings(
        max_examples=runs,
        stateful_step_count=steps,
        deadline=None,
        database=None,
        # Threads race, so a replay may differ, and shrinking would be slow and unsure.
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
    )
    run_state_machine_as_test(seed(seed_number)(lambda: machine(rig, cloud, tally)), settings=chosen)
    return tally


def with_only(machine, *rules):
    """Its other rules become plain methods, since rules call one another."""
    functions = {each.function.__name__: each.function for each in machine.setup_state().rules}
    assert {*rules} <= functions.keys(), f"{machine.__name__} lacks some of {rules}"
    plain = {name: partialmethod(function) for name, function in functions.items() if name not in rules}
    return type(machine.__name__, (machine,), plain)
