"""The page's sections. Each shows a bounded number of rows, so its size does not follow the fleet's."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

from gpufleet.history.html import charts
from gpufleet.history.html.markup import document, plain, tag
from gpufleet.history.html.timeline import Timeline, read_timeline
from gpufleet.history.queries import History, Rows
from gpufleet.history.reports.figures import HELD
from gpufleet.history.tables import text, timestamp
from gpufleet.support.threads import run_each

_PARALLEL_QUERIES = 3
_MAX_ROWS = 10
_UNKNOWN = "n/a"
_GAP_KEYS = {"unseen": "Not observed", "partly": "Partly observed"}


class Facts(NamedTuple):
    """All that the page shows."""

    hours: dict[str, Any]
    shortfall: dict[str, Any]
    reliability: dict[str, Any]
    hours_by_model: Rows
    gpus_at_end: Rows
    incidents: Rows
    timeline: Timeline


def render_page(history: History, since: datetime, until: datetime) -> str:
    """Times are in UTC."""
    window = f"{_time(since)} to {_time(until)} UTC"
    header = tag("header", tag("h1", "GPU fleet report"), tag("p", window))
    if facts := _read_facts(history, since, until):
        sections = [_headlines(facts), _readiness(facts.timeline), _models(facts), _incidents(facts)]
    else:
        advice = "Choose another window, or sync the fleet first."
        sections = [
            tag("section", tag("h2", "No cluster was observed in this window"), tag("p.note", advice))
        ]
    footer = tag(
        "footer",
        "Made by gpufleet. Coverage is the share of cluster-time that was observed; "
        "the figures count the rest as neither up nor down. All times are UTC.",
    )
    return document(f"GPU fleet report, {window}", header, tag("main", *sections), footer)


def _read_facts(history: History, since: datetime, until: datetime) -> Facts | None:
    """None if no cluster was observed in the window."""
    [hours] = history.report("gpu-hours", since, until)
    if not hours["coverage"]:
        return None
    [newest] = history.sql("SELECT max(as_of) AS time FROM scopes")
    end = min(until, newest["time"])
    gpus = f"""SELECT cloud, gpu_model, sum(gpu_count) AS held,
            sum(CASE WHEN state = 'ready' THEN gpu_count ELSE 0 END) AS ready
        FROM node_history WHERE dt = {text(end.date())} AND {HELD} AND gpu_count > 0
            AND valid_from <= {timestamp(end)} AND {timestamp(end)} < valid_to
        GROUP BY ALL ORDER BY held DESC, cloud, gpu_model"""
    readers: list[Callable[[], Any]] = [
        lambda: history.report("shortfall", since, until)[0],
        lambda: history.report("reliability", since, until)[0],
        lambda: history.report("gpu-hours", since, until, ["cloud", "gpu_model"]),
        lambda: history.sql(gpus, end.date(), end.date()),
        lambda: history.report("incidents", since, until),
        lambda: read_timeline(history, since, end),
    ]
    return Facts(hours, *run_each(lambda read: read(), readers, _PARALLEL_QUERIES))


def _headlines(facts: Facts) -> Element:
    hours, shortfall, reliability = facts.hours, facts.shortfall, facts.reliability
    rate, slow = reliability["incidents_per_1000_node_days"], reliability["repair_minutes_p90"]
    cards = [
        ("Availability", _share(hours["availability"]), "of GPU-hours held", hours),
        (
            "GPU-hours held",
            _number(hours["held_gpu_hours"]),
            f"{_number(hours['ready_gpu_hours'])} ready",
            hours,
        ),
        ("Shortfall", _number(shortfall["shortfall_gpu_hours"]), "GPU-hours below desired", shortfall),
        ("Incidents", _number(reliability["incidents"]), f"{_number(rate)} per 1,000 node-days", reliability),
        ("Median repair", _span(reliability["repair_minutes_median"]), f"p90 {_span(slow)}", reliability),
    ]
    if "cost" in hours:
        unpriced = f"{_number(hours['unpriced_gpu_hours'])} GPU-hours unpriced"
        cards.append(("Cost", _number(hours["cost"]), unpriced, hours))
    return tag("div.cards", *(_card(*card) for card in cards))


def _card(title: str, figure: str, detail: str, report: Mapping[str, Any]) -> Element:
    coverage = tag("p.coverage", f"{_share(report['coverage'])} coverage")
    return tag("div.card", tag("h2", title), tag("p.figure", figure), tag("p.note", detail), coverage)


def _readiness(timeline: Timeline) -> Element:
    title = "Ready against desired GPUs"
    clouds = [
        tag("div", tag("h3", plain(cloud)), charts.readiness_chart(plain(cloud), steps, charts.NARROW, 130))
        for cloud, steps in timeline.clouds.items()
        if len(timeline.clouds) > 1
    ]
    return tag(
        "section",
        _heading(title, ready="Ready", desired="Desired", **_GAP_KEYS),
        charts.readiness_chart(title, timeline.fleet, charts.WIDE, 230),
        tag("div.columns", *clouds),
        tag(
            "p.note",
            f"Averages over {_span(timeline.width.total_seconds() / 60)}; axes need not start at zero. Where "
            "time is partly observed, the shade rises with the unobserved share, and an unobserved "
            "cluster counts as it was last (or first) seen. A group with no desired size counts as "
            "wanting what is ready.",
        ),
    )


def _models(facts: Facts) -> Element:
    bars = [(_model(row), row["held"], row["ready"]) for row in facts.gpus_at_end]
    ready, held = (_number(sum(row[c] for row in facts.gpus_at_end)) for c in ("ready", "held"))
    rows = [
        (_model(row), _number(row["held_gpu_hours"]), _share(row["availability"]), _share(row["coverage"]))
        for row in sorted(facts.hours_by_model, key=lambda row: -(row["held_gpu_hours"] or 0))
    ]
    at_end = tag("div", tag("h3", f"Last known at the end: {ready} ready of {held} held"))
    if bars:
        at_end.extend([charts.gpus_chart(bars[:_MAX_ROWS]), *_the_rest(bars, "gpufleet status")])
    table = _table({"Cloud and model": "text", "GPU-hours": "n", "Availability": "n", "Coverage": "n"}, rows)
    rest = _the_rest(rows, "gpufleet report gpu-hours --by cloud --by gpu-model")
    return tag(
        "section",
        _heading("GPUs by cloud and model", ready="Ready", down="Held, not ready"),
        tag("div.columns", at_end, tag("div", tag("h3", "Over the window"), table, *rest)),
    )


def _incidents(facts: Facts) -> Element:
    if not facts.incidents:
        return tag("section", _heading("Incidents"), tag("p.note", "None opened in the observed time."))
    worst = sorted(facts.incidents, key=lambda row: (bool(row["closed_at"]), -(row["lost_gpu_hours"] or 0)))
    rows = [
        (
            _time(row["opened_at"]),
            plain(f"{row['cloud']} {row['cluster_name'] or ''}"),
            _machine(plain(row["instance_id"] or row["node_id"])),
            plain(row["reason"] or "No reason given"),
            _span(row["repair_minutes"]) if row["closed_at"] else tag("span.open", "open"),
            _number(row["lost_gpu_hours"]),
        )
        for row in worst[:_MAX_ROWS]
    ]
    columns = {"Opened (UTC)": "time", "Cluster": "text", "Machine": "text", "Reason": "text"}
    return tag(
        "section",
        _heading("Incidents", down="Opened", **_GAP_KEYS),
        charts.incidents_chart((row["opened_at"] for row in facts.incidents), facts.timeline.fleet),
        tag("h3", "Still open, then the costliest"),
        _table(columns | {"Repair": "n", "Lost GPU-hours": "n"}, rows),
        *_the_rest(worst, "gpufleet report incidents"),
    )


def _heading(title: str, **legend: str) -> Element:
    keys = (tag(f"span.key.{kind}", name) for kind, name in legend.items())
    return tag("div.heading", tag("h2", title), *keys)


def _table(columns: Mapping[str, str], rows: Sequence[Sequence[Element | str]]) -> Element:
    """`columns` gives each heading its class."""
    head = tag("tr", *(tag(f"th.{kind}", name) for name, kind in columns.items()))
    body = (
        tag("tr", *(tag(f"td.{kind}", cell) for kind, cell in zip(columns.values(), row, strict=True)))
        for row in rows[:_MAX_ROWS]
    )
    return tag("div.scrolls", tag("table", tag("thead", head), tag("tbody", *body)))


def _the_rest(rows: Sequence[object], command: str) -> Iterator[Element]:
    if len(rows) > _MAX_ROWS:
        yield tag("p.note", f"And {len(rows) - _MAX_ROWS:,} more: ", tag("code", command))


def _machine(id: str) -> Element:
    return tag("code.id", id, title=id)  # The style cuts a long one short.


def _model(row: Mapping[str, Any]) -> str:
    return plain(f"{row['cloud']} {row['gpu_model'] or 'unknown model'}")


def _time(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M}"


def _number(value: float | None) -> str:
    if value is None:
        return _UNKNOWN
    if value >= 1e7:
        return f"{value / 1e6:,.1f}M"
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}".removesuffix(".0")


def _share(value: float | None) -> str:
    """Only the whole is shown as 100%."""
    if value is None:
        return _UNKNOWN
    return "100%" if value > 1 - 1e-12 else f"{min(value, 0.999):.1%}"


def _span(minutes: float | None) -> str:
    if minutes is None:
        return _UNKNOWN
    size, unit = (1, "min") if minutes < 120 else (60, "h") if minutes < 48 * 60 else (24 * 60, "days")
    return f"{_number(minutes / size)} {unit}"
