"""The month-end job, and the options of `report`."""

import csv
import io
from datetime import UTC, datetime

import pytest

from tests.history.story import HOUR, Story

CONFIG = """
store = "store"
interval = "1d"
timezone = "Asia/Tokyo"
currency = "eur"
owner_labels = ["squad"]

[[rate]]
gpu_model = "H100"
per_gpu_hour = 2.5
since = 2025-12-01
"""


@pytest.fixture(autouse=True)
def december(tmp_path):
    """In Tokyo, it is watched from 09:00 on 30 November to New Year's Day. A node is down for ten hours."""
    (tmp_path / "gpufleet.toml").write_text(CONFIG)
    site = Story(tmp_path / "store").site(now=datetime(2025, 11, 30, tzinfo=UTC), interval=999 * HOUR)
    _, [node, _] = site.add_cluster("train", labels={"Squad": "=Größe"})
    site.add_cluster("tune", 1, labels={"squad": "vision"})
    site.sync()
    site.flap(node, 1, after=50 * HOUR), site.flap(node, 1, after=10 * HOUR)
    site.sync(720 * HOUR)


def test_the_month_end_job_is_one_command_whose_csv_names_its_window(gpufleet):
    ran = gpufleet("report", "gpu-hours", "--month", "2025-12", "--by", "owner", "-o", "csv")
    assert (ran.code, ran.err) == (0, "") and ran.out.startswith("\ufeffowner,")
    rows = list(csv.DictReader(io.StringIO(ran.out[1:])))
    assert [(row["owner"], row["cost"], row["currency"]) for row in rows] == [
        ("'=Größe", "29760.00", "EUR"),
        ("vision", "14880.00", "EUR"),
    ]
    assert (rows[0]["window_start"], rows[0]["window_end"]) == (
        "2025-12-01T00:00:00+09:00",
        "2026-01-01T00:00:00+09:00",
    )
    ran = gpufleet(
        "report", "gpu-hours", "--since", "2025-12", "--until", "2026-01", "--owner", "vision", "-o", "csv"
    )
    assert ran.out.startswith("held_gpu_hours,") and ",14880.00," in ran.out


def test_a_table_names_its_window_and_notes_go_to_stderr(gpufleet):
    ran = gpufleet("report", "sla", "--month", "2025-12", "--below", "99.5%", "--by", "label:sqad")
    assert len(ran.out.splitlines()) == 2 and "98.656%" in ran.out
    assert ran.err.splitlines() == [
        "sla, 2025-12-01 00:00 to 2026-01-01 00:00 Asia/Tokyo",
        "note: No row has the label 'sqad'; did you mean 'squad'?",
    ]


def test_every_command_reads_a_typed_time_in_the_configs_zone(gpufleet):
    before, at = "2025-12-02 10:59", "2025-12-02 11:00"
    failed = [
        len(gpufleet("nodes", "--at", time, "--state", "failed", "-o", "json").json) for time in (before, at)
    ]
    assert failed == [0, 1]
    assert len(gpufleet("diff", before, at, "-o", "json").json) == 1
    assert "node.failed" in gpufleet("events", "--since", at, "--until", "2025-12-02 11:01").out


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("sla --html page.html", "leave out the report sla"),
        ("--html page.html -o csv", "leave out --output"),
        ("--html page.html --below 99%", "leave out --below"),
        ("--html page.html --wide", "leave out --wide"),
        ("gpu-hours --below 99%", "only the sla report"),
        ("sla --below high", "not a share"),
        ("sla --month 2025-13", "not a time"),
        ("sla --month 2025-12-01", "not a month"),
        ("sla --month 2025-12 --since 7d", "leave out `since`"),
        ("sla --cluster trian", "did you mean 'train'"),
        ("reservations --by cluster", "belongs to no cluster"),
    ],
)
def test_no_option_is_ignored(gpufleet, arguments, complaint):
    ran = gpufleet("report", *arguments.split())
    assert (ran.code, ran.out) == (2, "") and complaint in ran.err
