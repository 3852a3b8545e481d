"""A sync compacts an S3 store, unless a stack does."""

import json
import time
from fnmatch import fnmatchcase

import pytest

from gpufleet.access.policy import policies
from gpufleet.history.tables.compactor import compact

NODES = "fleet/tables/nodes/data.parquet"
HOURS = 60


@pytest.fixture
def harness(harness_for, world, backplane):
    world.add_cluster("aws", "train", 2)
    harness = harness_for("aws", store=f"s3://{backplane.bucket}/fleet")
    harness.events()
    return harness


def sync_as_the_stack(harness):
    engine = harness.fleet.engine
    [target], _ = engine.targets(harness.fleet.sources)
    harness.world.now += harness.fleet.config.interval
    assert engine.sync(target, role="stack").ok


def table_writes(harness, backplane, minutes):
    written = []
    backplane.on_write = written.append
    harness.events(minutes)
    return [key for key in written if key.startswith("fleet/tables/")]


def grow_twice(harness):
    """Leaves a snapshot for cleaning to delete, once a day has passed and later syncs vouch for that."""
    for size in (3, 4):
        harness.world.resize(harness.world.clusters[0], size)
        harness.events()
    for _ in range(3):
        harness.events(25 * HOURS)


def test_syncs_alone_compact_and_clean_it_once_a_period_within_the_printed_grants(harness, backplane):
    assert table_writes(harness, backplane, 5 * HOURS) == []
    assert NODES in table_writes(harness, backplane, 2 * HOURS)
    assert table_writes(harness, backplane, 5) == []

    seen = set()
    backplane.on_write = seen.add
    grow_twice(harness)
    deleted = seen - backplane.objects.keys()
    statements = json.loads(policies(harness.fleet.config, [])["store"].text)["Statement"]
    [allowed] = (each["Resource"] for each in statements if "s3:DeleteObject" in each["Action"])

    def may_delete(key):
        return any(fnmatchcase(f"arn:aws:s3:::{backplane.bucket}/{key}", pattern) for pattern in allowed)

    assert deleted and all(map(may_delete, deleted))
    assert not any(may_delete(key) for key in backplane.objects if "/heads/" in key)


def test_a_stacks_compactor_is_left_alone_even_while_it_is_behind_and_relieved_once_it_is_gone(
    harness, backplane, world
):
    world.now += 3 * 288 * harness.fleet.config.interval
    sync_as_the_stack(harness)
    sync_as_the_stack(harness)
    assert compact(harness.fleet.ledger, harness.fleet.config, world.now, seconds=0).outcome == "behind"
    assert table_writes(harness, backplane, 20) == []
    assert NODES in table_writes(harness, backplane, 2 * HOURS)


def test_a_sync_never_applies_its_own_retention_to_a_stacks_store(harness, backplane, harness_for, caplog):
    sync_as_the_stack(harness)
    harness.world.add_cluster("oci", "other", 1)
    stray = harness_for("oci", store=harness.settings["store"], retention="1d")
    assert table_writes(stray, backplane, 7 * HOURS) == []
    assert "retention" in caplog.text


def test_without_the_right_to_delete_syncs_succeed_and_try_again_only_a_period_later(
    harness, backplane, caplog
):
    backplane.weather.inject("denied", "DeleteObjects")
    grow_twice(harness)
    assert table_writes(harness, backplane, 7 * HOURS)
    assert "the store was not compacted" in caplog.text and "s3:DeleteObject" in caplog.text
    assert table_writes(harness, backplane, 5) == []


def test_a_slow_compaction_ends_with_the_syncs_deadline(harness, backplane, caplog):
    harness.configure(deadline="1s")
    backplane.on_write = lambda key: time.sleep(5) if "/tables/" in key else None
    began = time.monotonic()
    harness.events(7 * HOURS)
    assert time.monotonic() - began < 3
    assert "the store was not compacted" in caplog.text
