import gc

import pytest

from gpufleet.clouds import cloud_names
from tests.faults.deliveries import Deliveries
from tests.faults.guards import GUARDS, disabled, marked
from tests.faults.history_machine import SyncsAndHistory
from tests.faults.machine import run
from tests.faults.mishaps import TwoScopes
from tests.faults.rig import open_rig


@pytest.fixture(scope="module")
def rig():
    with open_rig() as opened:
        gc.freeze()  # or each full collection walks the SDKs
        yield opened
        gc.unfreeze()


@pytest.mark.parametrize(("seed", "cloud"), list(enumerate(cloud_names())))
def test_the_guarantees_hold_among_faults(rig, seed, cloud):
    done = run(TwoScopes, rig, cloud, runs=3, steps=25, seed_number=seed)
    assert done["syncs"] > 10 and done["events"]


def test_the_guarantees_hold_through_compactions(rig):
    """A compaction is slow and knows no cloud, so only the soak takes each in turn."""
    done = run(SyncsAndHistory, rig, "yandex", runs=2, steps=10, seed_number=4)
    assert done["compactions"] and done["figures"] and done["repairs"]


def test_subscriptions_get_what_they_are_owed_among_faults(rig):
    done = run(Deliveries, rig, "yandex", runs=3, steps=22, seed_number=1)
    assert done["syncs with no bus"] > 10 and done["events delivered directly"]


@pytest.mark.parametrize("point", ["PUT damaged", "PUT changes"])
def test_a_repair_that_a_sync_overtakes_loses_nothing_of_that_sync(rig, point):
    rig.reset()
    harness, objects = rig.harnesses["yandex"], rig.backplane.objects
    cluster, committed = rig.world.add_cluster("yandex", "train", 2), []

    def grow():
        rig.world.resize(cluster, len(cluster.nodes) + 1)
        committed.extend(event.id for event in harness.events())

    for _ in range(3):
        grow()
    objects[sorted(key for key in objects if key.startswith("changes/"))[1]] = b"ruined"
    rig.backplane.arm((point, 0), grow)
    assert all(fault.mended for fault in harness.fleet.repair(apply=True))
    assert (harness.fleet.repair(), len(harness.fleet.nodes()), harness.names()) == ([], 6, [])
    assert [event.id for event in harness.fleet.events("1d")] == committed


def test_every_marked_guard_has_an_edit_that_applies():
    assert marked().keys() == GUARDS.keys()
    for name in GUARDS:
        file, text = disabled(name)
        compile(text, file, "exec")
