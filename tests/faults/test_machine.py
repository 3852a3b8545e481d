import gc
from collections import Counter

import pytest

from gpufleet.clouds import cloud_named, cloud_names
from tests.faults.deliveries import Deliveries
from tests.faults.guards import GUARDS, disabled, marked
from tests.faults.history_machine import SyncsAndHistory
from tests.faults.mishaps import TwoScopes
from tests.faults.pools import Pools
from tests.faults.rig import open_rig
from tests.faults.runs import run, with_only

WITH_MACHINES = [name for name in cloud_names() if cloud_named(name).machine_kinds]


@pytest.fixture(scope="module")
def rig():
    with open_rig() as opened:
        gc.freeze()  # or each full collection walks the SDKs
        yield opened
        gc.unfreeze()


@pytest.mark.parametrize(("seed", "cloud"), list(enumerate(cloud_names())))
def test_the_guarantees_hold_among_faults(rig, seed, cloud):
    done = run(TwoScopes, rig, cloud, runs=3, steps=15, seed_number=seed)
    assert done["syncs"] > 10 and done["events"]


@pytest.mark.parametrize(("pick", "cloud"), list(enumerate(WITH_MACHINES)))
def test_the_guarantees_hold_for_machines_outside_managed_clusters(rig, pick, cloud):
    """A short random run would miss most of these rules, so each is taken once."""
    machine = Pools(rig, cloud, Counter())
    machine.start()
    machine.resize_while_the_sizes_call_fails(pick, "denied", [4])
    machine.lose_machines_of_a_pool(pick, lost=2, is_unsized=False)
    machine.churn(pick, is_spot=pick % 2, is_unsized=pick < 2)
    machine.change_the_owner_of_a_failed_machine(pick, joins=pick % 2)
    machine.sync_while_the_pages_of_machines_shift(pick, look=2)
    machine.teardown()


def test_the_guarantees_hold_through_compactions(rig):
    """A compaction is slow and knows no cloud, so the random runs on each are left to the soak."""
    machine = SyncsAndHistory(rig, "yandex", done := Counter())
    machine.start()
    machine.lose_machines_of_a_pool(0, lost=1, is_unsized=False)
    machine.hours_pass(3)
    machine.compact(("PUT tables", 2), "crash after")
    machine.sync_overtaken_by_a_compaction(("PUT heads", 0), pick=0)
    machine.choose_the_final_loss("changes", pick=1, is_deleted=False)
    machine.teardown()
    assert done["compactions"] and done["figures"] and done["repairs"]


def test_subscriptions_get_what_they_are_owed_among_faults(rig):
    own = [each.function.__name__ for each in Deliveries.setup_state().rules]
    machine = with_only(Deliveries, "sync", *(name for name in own if name in vars(Deliveries)))
    done = run(machine, rig, "yandex", runs=3, steps=8, seed_number=1)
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
