import os
import subprocess
import sys
import time
from datetime import timedelta

import pytest

from gpufleet.errors import StoreError, UsageError
from gpufleet.history.tables.upkeep import PERIOD, after_sync
from gpufleet.store.chain import ChainReader
from gpufleet.store.layout import CommitName
from gpufleet.sync.commit import write_commit
from tests.history.story import DAY, HOUR, START, Crash


@pytest.fixture
def site(story):
    site = story.site(interval=6 * HOUR)
    _, [site.node, _] = site.add_cluster("train")
    site.sync()
    return site


def hours_of(keys):
    return [(CommitName.parse(key).time - START) // HOUR for key in keys]


def state_at(story, site, hour):
    [(rows, _)] = story.history().at(START + hour * HOUR)
    return rows.nodes[site.node].state


def lose_a_race(story, site):
    """Both syncs see a change. Returns the loser's keys."""
    site.change(site.node, state_reason=f"reason {next(site.serials)}")
    site.now += HOUR
    start, loser = site.prepare()
    site.sync(timedelta(0))
    write_commit(story.ledger, start, loser, bus=None)
    return {loser.head.chain.change_set, loser.head.chain.snapshot}


def test_snapshots_older_than_a_day_are_thinned_to_the_baseline_and_each_days_last(story, site):
    site.flap(site.node, 13, after=6 * HOUR)
    story.compact()
    assert hours_of(story.stored("snapshots/")) == [0, 18, 42, 54, 60, 66, 72, 78]
    assert len(story.stored("changes/")) == 14
    assert [state_at(story, site, hour) for hour in (5, 6, 12, 30, 36)] == ["ready", "failed"] * 2 + ["ready"]


def test_a_losers_objects_are_deleted_and_the_winners_kept(story, site):
    orphans = lose_a_race(story, site) | lose_a_race(story, site)
    before = set(story.stored())
    story.compact()
    assert before - set(story.stored()) == orphans


def test_objects_that_a_sync_could_still_commit_stay_until_the_head_moves_on(story, site):
    for _ in range(4):  # A day of syncs vouches for the first one's clock.
        site.sync(6 * HOUR)
    site.now += HOUR
    site.change(site.node, state="failed")
    start, slow = site.prepare()
    for key in (slow.head.chain.change_set, slow.head.chain.snapshot):
        story.ledger.objects.put(key, b"written, and not yet committed")
    assert story.compact(now=site.now + 2 * DAY).deleted == 0
    site.change(site.node, state="ready")
    assert site.sync().change_set is None
    assert story.compact(now=site.now + 2 * DAY).deleted == 2
    assert write_commit(story.ledger, start, slow, bus=None).head.run_id != slow.head.run_id


def test_retention_drops_old_days_and_changes_no_later_answer_even_after_a_rebuild(story, site):
    site.flap(site.node, 15, after=6 * HOUR)
    story.compact()
    kept = story.history().report("gpu-hours", START + 2 * DAY)
    story.configure(retention="1d")

    def die_deleting(verb, key):
        if verb == "delete" and key.startswith("snapshots/"):
            raise Crash

    with pytest.raises(Crash):
        story.compact(before=die_deleting)
    story.compact()
    assert hours_of(story.stored("changes/")) == list(range(42, 91, 6))
    assert hours_of(story.stored("snapshots/"))[:2] == [0, 42]
    assert (
        hours_of(change.key for change in ChainReader(story.ledger, story.ledger.heads()[0]).newest_first())[
            -1
        ]
        == 42
    )
    assert [key.split("/")[2] for key in story.stored("tables/events/")] == ["dt=2027-01-03", "dt=2027-01-04"]
    assert state_at(story, site, 48) == "ready"
    with pytest.raises(UsageError, match="retention has deleted the history before 2027-01-03"):
        state_at(story, site, 47)
    for _ in ("as cleaned", "as rebuilt"):
        assert story.history().report("gpu-hours", START + 2 * DAY) == kept
        whole = kept[0] | {"coverage": 42 / 90, "estimated_gpu_hours": 16 * 48}
        assert story.history().report("gpu-hours", START) == [whole]
        story.configure()
        story.rebuilt_files()


def test_retention_spares_change_sets_that_are_unpublished(story, site):
    site.interval = 12 * HOUR  # So that a day is no leap.
    site.flap(site.node, 4, after=DAY, bus="gpufleet")
    story.configure(retention="1d")
    story.compact()
    assert len(story.stored("changes/")) == 5


def test_a_missing_change_set_is_an_error_with_or_without_retention(story, site):
    site.interval = 12 * HOUR  # So that a day is no leap.
    site.flap(site.node, 4, after=DAY)
    story.configure(retention="2d")
    for _ in ("whole", "cut"):
        key = story.stored("changes/")[-2]
        body = story.ledger.objects.get(key).body
        story.ledger.objects.delete([key])
        with pytest.raises(StoreError, match="committed but missing"):
            list(ChainReader(story.ledger, story.ledger.heads()[0]).newest_first())
        story.ledger.objects.put(key, body)
        story.compact()
    assert len(story.stored("changes/")) == 4


def test_only_old_temporary_files_are_deleted_and_never_a_strangers_file(story, site):
    notes = f"changes/{site.scope}/notes.txt"
    for key in ("tmp/old", "tmp/new", notes):
        (story.folder / key).write_text("x")
    os.utime(story.folder / "tmp/old", (time.time() - 90_000,) * 2)
    story.compact()
    assert story.stored("tmp/") == ["tmp/new"]
    assert notes in story.stored()


def test_upkeep_compacts_only_once_a_period_has_passed(story, site):
    for now in (START, START + PERIOD - HOUR):
        after_sync(story.ledger, story.settings, now)
        assert story.stored("tables/") == ["tables/manifest.json"]
    after_sync(story.ledger, story.settings, START + PERIOD)
    assert "tables/nodes/data.parquet" in story.stored()


def test_upkeep_with_nothing_due_and_the_definitions_load_no_duckdb(story, site):
    script = """
import sys
from datetime import UTC, datetime
from gpufleet.history import queries, reports, tables
from gpufleet.history.tables import upkeep
from gpufleet.config.history import HistorySettings
from gpufleet.store.ledger import Ledger
from gpufleet.store.objects import open_objects
for _ in range(2):
    upkeep.after_sync(Ledger(open_objects(sys.argv[1])), HistorySettings(), datetime.now(UTC))
reports.views(HistorySettings())
assert "duckdb" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, story.folder], check=True)
