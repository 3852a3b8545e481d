import pytest

from tests.faults.guards import GUARDS, disabled, marked
from tests.faults.machine import Syncs, SyncsAndHistory, run
from tests.faults.rig import open_rig


@pytest.fixture(scope="module")
def rig():
    with open_rig() as opened:
        yield opened


def test_the_guarantees_hold_among_faults(rig):
    done = run(Syncs, rig, runs=18, steps=50)
    assert done["backplane faults"] and done["overlaps"] and done["events"]


def test_the_guarantees_hold_through_compactions(rig):
    done = run(SyncsAndHistory, rig, runs=3, steps=25)
    assert done["compactions"] and done["figures"]


def test_every_marked_guard_has_an_edit_that_applies():
    assert marked().keys() == GUARDS.keys()
    for name in GUARDS:
        file, text = disabled(name)
        compile(text, file, "exec")
