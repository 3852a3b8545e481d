"""The tables' files, as other programs read them and as an upgrade finds them."""

import json

import duckdb
import pandas
import polars
import pyarrow.dataset
import pyarrow.parquet

from gpufleet.history.tables import TABLES, manifest
from tests.history.story import DAY, HOUR, START


def test_pandas_pyarrow_and_polars_read_every_table_whole(story):
    """The days differ in which columns have nulls, and one has no events."""
    site = story.site(interval=DAY)
    _, [node, _] = site.add_cluster("train", labels={"team": "red"})
    site.reserve("plan", 2)
    site.sync(), site.sync(DAY)
    site.change(node, state="failed", state_reason="Xid 79", hostname=None)
    site.sync(DAY)
    story.compact()
    counts = ", ".join(f'(SELECT count(*) FROM "{name}") AS "{name}"' for name in TABLES)
    [counts] = story.history().sql(f"SELECT {counts}")
    for table in TABLES.values():
        folder = story.folder / table.prefix
        shape = (counts[table.name], len(table.columns) + table.daily)
        assert len({pyarrow.parquet.read_schema(file) for file in folder.rglob("*.parquet")}) == 1
        assert pandas.read_parquet(folder).shape == shape
        assert pyarrow.dataset.dataset(folder, partitioning="hive").to_table().shape == shape
        assert polars.read_parquet(folder).shape == shape
    days = pandas.read_parquet(story.folder / "tables/node_history")["dt"]
    assert sorted(set(days)) == ["2027-01-01", "2027-01-02", "2027-01-03"]


def test_files_of_an_older_layout_are_replaced_and_lose_nothing_after_retention(story, monkeypatch):
    """One outage began before what is kept and goes on, and another ends within it."""
    site = story.site(interval=12 * HOUR)
    _, [lasting, mended] = site.add_cluster("train", labels={"team": "red"})
    site.sync()
    site.change(lasting, state="failed", labels={"team": "blue"})
    site.flap(mended, 1)
    for _ in range(7):
        site.sync(12 * HOUR)
    site.flap(mended, 1)
    story.configure(retention="1d")
    story.compact()
    assert story.stored("retention/")

    def answers():
        return {name: story.history().report(name, START, by="owner") for name in ("gpu-hours", "incidents")}

    expected, counts = answers(), {name: len(rows) for name, rows in story.files().items()}
    assert [(row["owner"], row["lost_gpu_hours"]) for row in expected["incidents"]] == [
        ("blue", 8 * 38),
        ("red", 8 * 38),
    ]
    for path in story.folder.glob("tables/*/dt=*/data.parquet"):
        older = (
            f"SELECT *, '{path.parent.name[3:]}' AS dt FROM read_parquet('{path}', hive_partitioning = false)"
        )
        pyarrow.parquet.write_table(duckdb.sql(older).to_arrow_table(), path)
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "_LAYOUT", 1)
        columns = manifest._digest.__wrapped__()
    path = story.folder / manifest.KEY
    path.write_text(json.dumps(json.loads(path.read_text()) | {"columns": columns}))

    assert answers() == expected
    story.compact()
    assert answers() == expected
    assert {name: len(rows) for name, rows in story.files().items()} == counts
    days = story.folder.glob("tables/*/dt=*/data.parquet")
    assert not any("dt" in pyarrow.parquet.read_schema(path).names for path in days)
