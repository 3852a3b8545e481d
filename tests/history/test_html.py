"""The HTML report: what it says, what it draws, and what a browser makes of it."""

import os
import re
import shutil
import subprocess
from datetime import UTC, timedelta
from html.parser import HTMLParser
from pathlib import Path
from xml.etree.ElementTree import fromstring

import pytest

from gpufleet import Fleet
from gpufleet.config import parse_config
from gpufleet.history.html import charts
from gpufleet.history.html.timeline import read_timeline
from gpufleet.history.reports.question import Question
from gpufleet_sim.config_file import write_config
from tests.history.story import DAY, HOUR, START

HOSTILE = "</script></title></svg><img src=x onerror=alert(1)>&amp;\"'"
ACTIVE = {"script", "img", "a", "link", "iframe", "object", "foreignobject"}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.texts += [data] * bool(data.strip())

    def after(self, text, count):
        start = self.texts.index(text) + 1
        return self.texts[start : start + count]

    @property
    def is_inert(self):
        loading = [name for name in self.attributes if re.match("on|src|style|.*href", name)]
        return not loading and not ACTIVE & set(self.tags)


def minutes(count):
    return timedelta(minutes=count)


def timeline_of(fleet, since, until):
    history = fleet.history()
    return read_timeline(history, Question(fleet.config, history.report("upcoming", since, until).window))


def gpus_chart(cloud, model):
    return charts.gpus_chart([{"cloud": cloud, "gpu_model": model, "held": 16, "ready": 8}])


@pytest.fixture
def example(harness_for, world):
    """Two hours of two nodes: one is down from 00:20 to 00:50, and nobody looks from 01:00 to 01:30."""
    start, node = world.now, world.add_cluster("aws", "train", 2).nodes[0]
    fleet = harness_for("aws").fleet
    for minute in [0, 10, 20, 35, 50, 55, 90, 105, 120]:
        world.now = start + minutes(minute)
        if minute in (20, 50):
            (world.fail if minute == 20 else world.recover)(node)
        fleet.sync()
    return fleet, start, world.now


@pytest.fixture
def browse(tmp_path):
    """Gives the page as Chromium holds it once loaded, and what its console said."""
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH; run `make browser`")

    def browse(html):
        (file := tmp_path / "page.html").write_text(html, encoding="utf-8")
        command = [
            *(chromium, "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
            *("--disable-background-networking", "--disable-component-update", "--enable-logging=stderr"),
            "--host-resolver-rules=MAP * ~NOTFOUND",
            *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
            *(f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", file.as_uri()),
        ]
        done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=90, check=True)
        return Page(done.stdout), [line for line in done.stderr.splitlines() if ":CONSOLE" in line]

    return browse


def test_the_page_names_its_window_and_shows_each_figure_with_its_coverage(example):
    fleet, since, until = example
    page = Page(fleet.html_report(since, until))
    assert "2027-01-01 00:00 to 2027-01-01 02:00 UTC" in page.texts
    headlines = ("Availability", "GPU-hours held", "Shortfall", "Incidents", "Median repair")
    assert [page.after(name, 3)[::2] for name in headlines] == [
        [figure, "75.0% coverage"] for figure in ("83.3%", "24", "4", "1", "30 min")
    ]
    assert page.after("aws H100", 3) == ["24", "83.3%", "75.0%"]
    assert page.after("GPU fell off the bus", 2) == ["30 min", "4"]
    assert "There is no earlier period to compare with." in page.texts
    assert "1 opened from 2027-01-01 00:20 to 2027-01-01 00:22 UTC" in page.texts
    assert "Last known at the end: 16 ready of 16 held" in page.texts


def test_the_page_shows_owners_spend_reservations_and_the_month_before_as_the_options_ask(story):
    site = story.site(now=START - 61 * DAY, interval=31 * DAY)
    site.add_cluster("train", 2, labels={"team": "red"})
    site.add_cluster("other", 1, labels={"team": "blue"})
    site.reserve("plan", 3, 2, labels={"team": "red"}, ends_at=START + 10 * HOUR)
    site.sync(), site.sync(61 * DAY)
    config = parse_config({"rate": [{"gpu_model": "H100", "per_gpu_hour": 2}], "store": "."}, story.folder)
    page = Page(Fleet(config, clock=lambda: START).html_report(month="last month", by="group", owner="red"))
    assert {"Only owner red", "Before is 2026-11-01 00:00 to 2026-12-01 00:00 UTC."} <= set(page.texts)
    assert page.after("Spend, USD", 4) == ["23,808", "0 more estimated", "100% coverage", "Before: 23,040"]
    assert page.after("red", 4) == page.after("workers", 4) == ["11,904", "100%", "100%", "23,808.00"]
    assert page.after("plan", 4) == ["aws H100", "17,856", "5,952", "11,904.00"]
    assert page.after("2027-01-01 10:00", 4) == ["aws H100", "24", "8", "160.00"]
    assert "blue" not in page.texts


def test_a_gap_breaks_the_lines_and_a_failure_lowers_only_ready(example):
    fleet, since, until = example
    steps = timeline_of(fleet, since, until).fleet
    well, down, unseen = (16, 16, 0), (8, 16, 0), (None, None, 1)
    assert [step[2:] for step in steps] == [well] * 20 + [down] * 30 + [well] * 10 + [unseen] * 30 + [
        well
    ] * 30
    assert len(selected(fromstring(charts.readiness_chart("", steps, UTC, 500, 200)), ".serie-3 path")) == 2


def test_a_step_averages_what_happened_within_it(example):
    fleet, since, until = example
    steps = timeline_of(fleet, since - timedelta(days=15), until - minutes(15)).fleet
    assert [step[2:] for step in steps[-3:]] == [(None, None, 1), (12, 16, 0), (16, 16, 2 / 3)]


def test_a_cloud_that_is_unobserved_or_not_yet_watched_is_no_dip_in_the_fleet(harness_for, world):
    world.add_cluster("aws", "train", 2)
    world.add_cluster("gcp", "tune", 1)
    since, harness = world.now, harness_for("aws", "gcp")
    google = harness.servers[1].weather
    for minute in range(0, 70, 10):
        google.clear()
        if minute in (0, 30, 40):
            google.inject("denied")
        harness.sync_all(10 if minute else 0)
    timeline = timeline_of(harness.fleet, since, world.now)
    assert {(step.ready, step.expected) for step in timeline.fleet} == {(24, 24)}
    assert [step.unobserved for step in timeline.fleet] == [1 / 3] * 10 + [0] * 15 + [1 / 3] * 25 + [0] * 10
    assert [step.ready for step in timeline.clouds["gcp"]] == [None] * 10 + [8] * 15 + [None] * 25 + [8] * 10


def test_an_empty_store_gives_a_page_that_says_so(tmp_path):
    page = Page(Fleet.load(write_config(tmp_path, [])).html_report())
    assert "No cluster was observed in this window" in page.texts and "svg" not in page.tags


def test_a_fleet_with_no_gpus_and_a_window_that_runs_into_the_future_give_a_page(harness_for, world):
    world.add_cluster("aws", "cpus", 1, machine_type="ml.m5.xlarge")
    since, harness = world.now, harness_for("aws")
    harness.sync(0), harness.sync()
    page = Page(harness.fleet.html_report(since, since + timedelta(days=9)))
    assert page.after("Availability", 3)[::2] == ["n/a", "100% coverage"]
    assert "svg" not in page.tags


def test_the_page_stays_small_for_years_and_for_many_incidents(harness_for, world):
    cluster, harness = world.add_cluster("aws", "train", 60), harness_for("aws")
    harness.sync()
    for node in cluster.nodes:
        world.fail(node, "x" * 1000)
    harness.sync(), harness.sync()
    html = harness.fleet.html_report("0001-01-01")
    assert "And 50 more: " in Page(html).texts and len(html) < 40_000


def test_a_clouds_text_stays_text_in_a_browser(harness_for, world, browse):
    cluster = world.add_cluster("aws", HOSTILE, 2, labels={"team": HOSTILE})
    harness = harness_for("aws")
    harness.sync()
    world.fail(cluster.nodes[0], f"{HOSTILE}\x1b\u202e!")
    harness.sync(), harness.sync()
    page, console = browse(harness.fleet.html_report("1h"))
    assert {f"aws {HOSTILE}", f"{HOSTILE}  !"} <= set(page.texts)
    assert page.is_inert and page.tags.count("svg") == 5
    assert console == []  # so the policy refused nothing of the page's own


def test_chart_labels_and_tooltips_stay_text_and_the_policy_would_stop_a_script_anyway(browse, example):
    html = example[0].html_report().replace("</main>", f"{gpus_chart(HOSTILE, chr(0))}</main>")
    assert Page(html).is_inert
    page, console = browse(html.replace("</body>", "<script>document.body.append('ran')</script></body>"))
    assert f"{HOSTILE}  : 8 not ready" in page.texts and "img" not in page.tags
    assert any(text.startswith("</script>") and text.endswith("… (16)") for text in page.texts)
    assert "ran" not in page.texts and "Content Security Policy" in "".join(console)


def test_pygal_still_uses_the_classes_that_the_stylesheet_colours(example):
    fleet, since, until = example
    steps = timeline_of(fleet, since, until).fleet
    steps[0] = steps[0]._replace(unobserved=0.5)
    timed = charts.readiness_chart("", steps, UTC, 500, 200) + charts.incidents_chart(
        [since], steps, UTC, 500
    )
    drawn = fromstring(f"<body>{timed}{gpus_chart('aws', 'H100')}</body>")
    rules = re.findall(r"(?m)^(svg.*?) \{", (Path(charts.__file__).parent / "style.css").read_text())
    selectors = [selector for rule in rules for selector in rule.split(", ")]
    assert len(selectors) > 15
    assert [selector for selector in selectors if not selected(drawn, selector)] == []


def test_pygal_still_puts_tooltips_in_bars_and_shortens_labels(example):
    fleet, since, until = example
    incidents = fromstring(charts.incidents_chart([since], timeline_of(fleet, since, until).fleet, UTC, 500))
    gpus = fromstring(gpus_chart("x" * 25, "H100"))
    assert [title.text[:8] for title in selected(incidents, ".histbar title")] == ["1 opened"]
    assert [title.text[30:] for title in selected(gpus, ".bar title")] == [": 8 ready", ": 8 not ready"]
    assert [text.text for text in selected(gpus, ".axis.y text")] == ["x" * 15 + "… (16)"]


def test_pygal_still_keeps_its_scripts_and_styles_where_they_are_removed():
    chart = fromstring(drawn := gpus_chart("aws", "H100"))
    assert {element.tag for element in chart.iter()} == {"svg", "g", "rect", "path", "text", "title"}
    assert Page(drawn).is_inert and chart.get("viewBox") == "0 0 330 72"


def selected(root, selector):
    """The elements that a CSS selector of tags, classes and descendants finds."""
    found = [root]
    for step in selector.split():
        name, *classes = step.split(".")
        inside = (element for parent in found for element in parent.iterfind(f".//{name or '*'}"))
        found = [each for each in dict.fromkeys(inside) if set(classes) <= set(each.get("class", "").split())]
    return found
