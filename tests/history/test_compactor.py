import re
import shutil
from datetime import timedelta

import duckdb
import pytest

from gpufleet.errors import StoreError
from gpufleet.history.tables import NODE_HISTORY, TABLES, TIME, manifest
from tests.history.story import DAY, HOUR, START


@pytest.fixture
def site(story):
    """Compacted late on one day, with a change on each side of midnight since."""
    site = story.site(now=START + 21 * HOUR)
    _, [site.node, _] = site.add_cluster("train")
    site.sync()
    site.flap(site.node, 1)
    story.compact()
    site.flap(site.node, 3)
    return site


def totals(story):
    return story.history().report("reliability", START)


def test_a_crash_half_way_changes_no_answer_and_the_next_run_mends_it(story, site, tmp_path):
    expected = totals(story)
    shutil.copytree(story.folder, tmp_path / "before")
    files = story.rebuilt_files()
    for writes in (7, 12, 14):  # between a table's days, between tables, and just before the manifest
        shutil.rmtree(story.folder)
        shutil.copytree(tmp_path / "before", story.folder)
        assert story.crash_compacting(writes)
        assert totals(story) == expected
        story.compact()
        assert story.files() == files


@pytest.mark.parametrize(
    "pause",
    [("get", "tables/nodes/data.parquet"), ("swap", "tables/nodes/data.parquet"), ("swap", manifest.KEY)],
)
def test_a_slow_old_run_cannot_write_over_a_later_one(story, site, pause):
    later, has_begun = [], []

    def before(verb, key):
        if (verb, key) == pause and has_begun and not later:
            site.flap(site.node, 1)
            later.append(story.compact())
        if key.endswith(".parquet"):
            has_begun.append(True)

    assert story.compact(before=before).outcome == "superseded"
    assert later[0].outcome == "current"
    assert list(manifest.load_manifest(story.ledger.objects)[0].compacted_through.values()) == [
        story.ledger.heads()[0].chain.change_set
    ]
    assert story.files() == story.rebuilt_files()


def test_a_run_reads_only_new_change_sets_and_a_second_changes_no_row(story, site):
    touched = []
    story.compact(before=lambda verb, key: touched.append(key))
    assert {key for key in touched if key.startswith(("changes/", "snapshots/"))} == set(
        story.stored("changes/")[2:]
    )
    files, touched = story.files(), []
    story.compact(before=lambda verb, key: touched.append(f"{verb} {key}"))
    assert [call for call in touched if re.match("get changes/|swap .*dt=", call)] == []
    assert story.files() == files


def test_after_days_down_each_run_that_is_out_of_time_still_makes_progress(story, site):
    site.flap(site.node, 3, after=DAY)
    expected = totals(story)
    assert [story.compact(seconds=0).outcome for _ in range(2)] == ["behind", "behind"]
    assert totals(story) == expected
    assert [story.compact(seconds=0).outcome for _ in range(2)] == ["behind", "current"]
    assert totals(story) == expected


def test_a_lost_table_is_an_error_until_the_tables_are_rebuilt(story, site):
    expected = totals(story)
    story.ledger.objects.delete([NODE_HISTORY.key(START.date())])
    with pytest.raises(StoreError, match=r"data.parquet is missing. Run `gpufleet repair`"):
        totals(story)
    story.compact(rebuild=True)
    assert totals(story) == expected


def test_a_corrupt_table_is_the_stores_fault_even_in_free_sql(story, site):
    story.ledger.objects.put("tables/gaps/data.parquet", b"not Parquet")
    with pytest.raises(StoreError, match="cannot use the tables"):
        story.history().sql("SELECT * FROM gaps")


def test_tables_made_with_other_columns_are_not_read(story, site):
    expected = totals(story)
    found, version = manifest.load_manifest(story.ledger.objects)
    found.model_copy(update={"columns": "older"}).save(story.ledger.objects, version)
    story.ledger.objects.put(NODE_HISTORY.key(START.date()), b"of another version")
    assert totals(story) == expected


def test_tables_that_are_ahead_of_a_restored_head_are_refused(story, site):
    [key] = story.stored("heads/")
    backup = story.ledger.objects.get(key).body
    site.flap(site.node, 1)
    story.compact()
    story.ledger.objects.put(key, backup)
    with pytest.raises(StoreError, match="another history"):
        totals(story)


def test_the_files_have_the_declared_columns_with_times_in_milliseconds(story, site):
    with duckdb.connect() as connection:
        for table in TABLES.values():
            path = str(story.folder / story.stored(table.prefix)[0])
            found = connection.read_parquet(path, hive_partitioning=False)
            declared = {name: type.duckdb.replace("JSON", "VARCHAR") for name, type in table.columns.items()}
            assert dict(zip(found.columns, map(str, found.types), strict=True)) == declared
            units = connection.sql(
                f"SELECT name FROM parquet_schema('{path}') WHERE logical_type LIKE '%MILLIS=M%'"
            )
            assert {name for (name,) in units.fetchall()} == {
                c for c, t in table.columns.items() if t == TIME
            }


def test_commits_that_share_a_moment_keep_their_order(story):
    site = story.site(now=START + timedelta(microseconds=100))
    _, [node, _] = site.add_cluster("train")
    site.sync()
    site.flap(node, 1, after=timedelta(microseconds=200))
    story.compact()
    site.flap(node, 2, after=timedelta(0))
    history = story.history(START + HOUR)
    for micros, state in ((299, "ready"), (300, "failed")):
        [(rows, _)] = history.at(START + timedelta(microseconds=micros))
        assert rows.nodes[node].state == state
    assert history.report("gpu-hours", START, START + HOUR)[0]["ready_gpu_hours"] == 8
