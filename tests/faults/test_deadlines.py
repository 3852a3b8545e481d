"""Guarantee 11: `deadline` bounds a sync, and what it abandons is closed.

The limits on time here are far above the deadline. A call that is not ended drips for ten minutes.
"""

import threading
import time

import pytest

from gpufleet.clouds import cloud_named
from gpufleet.support.threads import start
from tests.support.harness import clouds_with_several_clusters


def busy_threads():
    return [thread for thread in threading.enumerate() if thread.name == "gpufleet-worker"]


def wait_until_idle():
    stop_at = time.monotonic() + 10
    while busy_threads() and time.monotonic() < stop_at:
        time.sleep(0.05)
    assert busy_threads() == []


@pytest.mark.parametrize(
    ("call", "skip"),
    [("GetObject", 0), ("GetObject", 1), ("PutObject", 0), ("DescribeEventBus", 0), ("PutEvents", 0)],
)
def test_a_store_or_bus_that_drips_ends_the_sync_and_loses_nothing(harness_for, world, backplane, call, skip):
    cluster = world.add_cluster("yandex", "train", 2)
    harness = harness_for("yandex", store=f"s3://{backplane.bucket}", bus="gpufleet")
    harness.events()
    world.fail(cluster.nodes[0])
    harness.configure(deadline="2s")
    backplane.weather.inject("drip", call, skip=skip)
    [result] = start(harness.sync_all).result(timeout=30)
    assert "deadline" in result.errors[0]
    wait_until_idle()
    backplane.weather.clear()
    harness.configure(deadline=None)
    harness.events()
    assert {"node.failed", "cluster.incident"} <= {entry["DetailType"] for entry in backplane.delivered}


@pytest.mark.parametrize("cloud", clouds_with_several_clusters())
def test_calls_that_drip_are_closed_and_starve_no_other_cluster(harness_for, world, cloud):
    dripping = [world.add_cluster(cloud, f"a{n}", 1) for n in range(cloud_named(cloud).concurrency)]
    world.add_cluster(cloud, "sound", 1)
    harness = harness_for(cloud)
    harness.events()
    members = harness.server.members_call
    # Google lists VMs by zone, so only its optional nodes API can drip for one cluster alone.
    for cluster in dripping:
        harness.weather.inject("drip", "ListNodes" if cloud == "gcp" else members, cluster=cluster.name)
    harness.configure(deadline="4s")
    harness.sync()
    wait_until_idle()
    assert [cluster.stale for cluster in harness.fleet.clusters(cluster="sound")] == [False]


def test_a_throttled_optional_call_slows_no_other_and_is_soon_given_up(harness_for, world):
    for number in range(20):
        world.add_cluster("aws", f"train-{number}", 2)
    harness = harness_for("aws")
    harness.weather.inject("throttled", "ListTags")
    result = harness.sync()
    assert (result.ok, result.nodes) == (True, 40) and "ListTags" in result.warnings[0]
    assert harness.weather.calls["ListTags"] < 40
    assert not any("DescribeClusterNode" in node.pending for node in harness.fleet.nodes())
