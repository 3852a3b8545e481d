"""Real processes that are killed, that race, and that run out of disk."""

import json
import signal
import threading
from datetime import timedelta

import pytest
from filelock import FileLock

from tests.faults.commands import PATIENCE, files_in, finished, in_a_process, started, wait_until


def names(harness):
    return [event.name for event in harness.fleet.events()]


def kill(process):
    process.kill()
    assert process.wait() == -signal.SIGKILL


@pytest.mark.parametrize("moment", ["commit", "publish"])
def test_a_sync_killed_on_s3_loses_no_event_and_renames_none(synced, world, cluster, backplane, moment):
    synced.configure(store=f"s3://{backplane.bucket}", bus="gpufleet")
    synced.sync()
    world.fail(cluster.nodes[0])
    with started(synced, "sync") as process:
        # The request that the process died in still takes effect.
        if moment == "commit":
            backplane.on_write = lambda key: kill(process) if key.startswith("heads/") else None
        else:
            backplane.on_entry = lambda event: kill(process)
        assert finished(process).returncode == -signal.SIGKILL
    backplane.on_write = backplane.on_entry = lambda _: None

    assert synced.sync(minutes=10).ok
    assert names(synced) == ["sync.baseline", "node.failed", "cluster.incident"]
    assert {entry["Detail"]["id"] for entry in backplane.delivered} == {e.id for e in synced.fleet.events()}


def test_a_sync_killed_before_its_commit_leaves_a_folder_as_it_was(synced, world, cluster, store):
    world.fail(cluster.nodes[0])
    with FileLock(store / ".lock"), started(synced, "sync") as process:
        wait_until(lambda: len(list(store.glob("changes/**/*.gz"))) == 2, process)
        kill(process)
    assert names(synced) == ["sync.baseline"]
    assert synced.fleet.nodes(state="failed") == []
    assert synced.names(minutes=15) == ["node.failed", "cluster.incident"]


def test_of_two_commands_on_one_folder_one_commits(synced, world, cluster):
    world.fail(cluster.nodes[0])
    both_have_read_the_head = threading.Barrier(2, timeout=PATIENCE)
    synced.weather.before_call = lambda call: (
        call == synced.server.list_call and both_have_read_the_head.wait()
    )
    with started(synced, "sync", "-o", "json") as one, started(synced, "sync", "-o", "json") as other:
        runs = [finished(one), finished(other)]
    assert [run.returncode for run in runs] == [0, 0]
    assert sorted(json.loads(run.stdout)[0]["outcome"] for run in runs) == ["superseded", "synced"]
    assert names(synced) == ["sync.baseline", "node.failed", "cluster.incident"]


def test_a_full_disk_fails_the_sync_and_damages_nothing(synced, world, cluster, store):
    world.resize(cluster, 200)
    before = files_in(store)
    run = in_a_process(synced, "sync", max_file_bytes=2048)
    assert run.returncode == 1 and f"cannot write {store}" in run.stderr
    assert {path: body for path, body in files_in(store).items() if path.parent.name != "tmp"} == before
    assert synced.names(minutes=15) == ["node.added"] * 196


@pytest.fixture
def due_for_compaction(harness_for, world, cluster):
    """Three days of history that no compaction has seen, and a question about them."""
    world.now -= timedelta(days=3)
    harness, since = harness_for("yandex"), world.now
    for size in (4, 60, 7):
        world.resize(cluster, size)
        harness.events()
    harness.events()  # So many nodes at once are removed only by a second read.
    until, world.now = world.now + timedelta(hours=1), world.now + timedelta(days=3)
    return harness, lambda: harness.fleet.report("gpu-hours", since=since, until=until)


def test_a_compaction_that_is_killed_changes_no_figure(due_for_compaction, store):
    harness, figures = due_for_compaction
    before, manifest = figures(), store / "tables" / "manifest.json"
    assert before[0]["held_gpu_hours"] == pytest.approx((4 + 60 + 60 + 7) * 8 / 12, abs=0.01)
    last_finished = json.loads(manifest.read_text())["finished_at"]
    with started(harness, "sync") as process:
        wait_until(lambda: any(store.rglob("*.parquet")), process)
        kill(process)
    assert json.loads(manifest.read_text())["finished_at"] == last_finished
    assert figures() == before
    harness.events()
    assert json.loads(manifest.read_text())["finished_at"] != last_finished
    assert figures() == before


def test_a_disk_too_full_to_compact_fails_no_sync(due_for_compaction):
    run = in_a_process(due_for_compaction[0], "sync", max_file_bytes=8192)
    assert run.returncode == 0 and "the store was not compacted" in run.stderr
