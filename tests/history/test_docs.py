"""The tables, reports, rates and queries in the docs are the product's."""

import re
import tomllib
from datetime import timedelta
from pathlib import Path

from gpufleet.config.history import HistorySettings
from gpufleet.history.reports import REPORTS, views
from gpufleet.history.tables import FLAG, JSON, TABLES, TIME
from tests.history.story import DAY, HOUR, START

DOCS = Path(__file__).parents[2] / "docs"
HISTORY, TABLE_PAGE = ((DOCS / name).read_text(encoding="utf-8") for name in ("history.md", "tables.md"))


def quoted(text):
    return re.findall(r"`(.+?)`", text)


def rows_of(markdown):
    """The rows of tables that begin with a quoted word: that word, and the other quoted ones."""
    return {
        row[0]: row[1:] for row in (quoted(line) for line in markdown.splitlines() if line.startswith("| `"))
    }


def test_every_table_is_listed_with_its_columns_and_their_types():
    documented = {}
    for section in TABLE_PAGE.split("\n## ")[1:]:
        for name in quoted(section.partition("\n")[0]):
            documented[name] = {
                column: type for type, columns in rows_of(section).items() for column in columns
            }
    for kind in ("cluster", "group", "node", "reservation"):  # the page names these once for all
        documented[f"{kind}s"]["stale"] = FLAG.glue
        documented[f"{kind}_history"] |= {"valid_from": TIME.glue, "valid_to": TIME.glue}
    real = TABLES | {
        name: view for name, view in views(HistorySettings()).items() if not name.startswith("report_")
    }
    assert documented == {
        name: {column: "json" if type == JSON else type.glue for column, type in table.columns.items()}
        for name, table in real.items()
    }
    for table in TABLES.values():
        assert f"| `{table.name}` | {table.description[:-1]} | {'`dt`' * table.daily} |" in TABLE_PAGE


def test_every_report_is_listed_with_its_columns_and_the_rates_load():
    section = HISTORY.split("\n## Reports")[1].split("\n## ")[0]
    assert rows_of(section) == {name: list(columns) for name, columns in REPORTS.items()}
    [rates] = re.findall(r"```toml\n(.*?)```", section, re.S)
    assert [rate.per_gpu_hour for rate in HistorySettings(**tomllib.loads(rates)).rates] == [6.88, 3.93, 4.2]


def test_the_ten_queries_answer_their_questions(story):
    """Two nodes. One fails at 03:00 and is back at 05:00 with a new image; 07:00 to 10:00 is a gap."""
    day = START + DAY
    site = story.site(now=day + 2 * HOUR)
    _, [node, other] = site.add_cluster("train", labels={"team": "red"})
    site.change(other, image_id="old")
    site.sync()
    site.change(node, state="failed", state_reason="Xid 79")
    site.sync()
    site.change(node, state="ready", state_reason=None, image_id="new")
    for hours in (2, 1, 4):
        site.sync(timedelta(hours=hours))
    instance = site.records[node].instance_id
    answers = [
        [tuple(row.values()) for row in story.history().sql(query)]
        for query in re.findall(r"```sql\n(.*?)```", HISTORY, re.S)
    ]
    happened = answers.pop(1)
    assert [row[:2] for row in happened] == [
        (day + 3 * HOUR, "node.failed"),
        (day + 3 * HOUR, "cluster.incident"),
    ]
    assert answers == [
        [("aws", "H100", 16, 16)],
        [("train", "host-2", instance, "red")],
        [("red", None, 16 * 5)],
        [("aws", instance, "Xid 79", day + 3 * HOUR, 120, 16)],
        [("H100", "Xid 79", 1, 120)],
        [("train", "failed", 16)],
        [("2027-01-02", "train", "workers", 1)],
        [("train", 2)],
        [(str(site.scope), "train", day + 7 * HOUR, day + 10 * HOUR)],
    ]
