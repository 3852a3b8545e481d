"""What the page shows. `page.html` lays it out, with a bounded number of rows whatever the fleet's size."""

from base64 import b64encode
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, timedelta, tzinfo
from functools import partial
from hashlib import sha256
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from gpufleet.filters import Filter, FilterArguments, choices
from gpufleet.history.html import charts, wording
from gpufleet.history.html.timeline import read_timeline
from gpufleet.history.queries import History, Report, Rows
from gpufleet.history.reports import intervals
from gpufleet.history.reports.question import Question, Window
from gpufleet.history.tables import timestamp
from gpufleet.support.threads import run_each
from gpufleet.support.times import When, in_words, on_the_clock, parse_month

_PARALLEL_QUERIES = 3
_MAX_ROWS = 10
_HEADLINES = ("gpu-hours", "shortfall", "reliability")


def render_page(
    history: History,
    since: When | None,
    until: When | None,
    by: Iterable[str] | str,
    month: str | None,
    filters: FilterArguments,
) -> str:
    wanted, zone = Filter.of(filters), history.settings.zone
    split = history.report("gpu-hours", since, until, by, month=month, wanted=wanted)
    window = split.window
    facts = _read_facts(history, window, wanted, _period_before(window, month, zone))
    notes = [note for each in (split, *facts.values()) if isinstance(each, Report) for note in each.notes]
    return _render(
        zone,
        window=in_words(zone, window.since, window.until),
        filters=_filters_in_words(filters),
        notes=list(dict.fromkeys(notes)),
        split=split,
        currency=history.settings.currency.upper() if history.settings.rates else None,
        **facts,
    )


def _render(zone: tzinfo, **values: Any) -> str:
    """Every value is escaped, and the page's policy admits nothing but its own style."""
    style, text = (
        files(__package__).joinpath(name).read_text("utf-8") for name in ("style.css", "page.html")
    )
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= wording.FILTERS | {"time": partial(wording.time, zone=zone)}
    return environment.from_string(text).render(
        values,
        zone=zone,
        charts=charts,
        max_rows=_MAX_ROWS,
        style=Markup(style),
        style_digest=b64encode(sha256(style.encode()).digest()).decode(),
    )


def _read_facts(
    history: History, window: Window, wanted: Filter, before: tuple[datetime, datetime] | None
) -> dict[str, Any]:
    """`hours` is None, and all else is missing, if the window has no history."""

    def report(name: str, *by: str) -> Report:
        return history.report(name, window.since, window.until, by, wanted=wanted)

    def earlier() -> dict[str, Any] | None:
        if not (before and window.began and window.began < before[1]):
            return None
        rows = {name: history.report(name, *before, wanted=wanted)[0] for name in _HEADLINES}
        return rows | {
            "window": in_words(history.settings.zone, *before),
            "is_partial": before[0] < window.began,
        }

    if not window.has_history:
        return {"hours": None}
    q = Question(history.settings, window, (), wanted, ["gpu_model"])
    readers: dict[str, Callable[[], Any]] = {
        "timeline": lambda: read_timeline(history, q),
        "hours": lambda: report("gpu-hours"),
        "shortfall": lambda: report("shortfall"),
        "reliability": lambda: report("reliability"),
        "owners": lambda: report("gpu-hours", "owner"),
        "models": lambda: report("gpu-hours", "cloud", "gpu_model"),
        "incidents": lambda: report("incidents"),
        "reservations": lambda: report("reservations"),
        "upcoming": lambda: history.report("upcoming", wanted=wanted),
        "gpus_at_end": lambda: _gpus_at_end(history, q, window),
        "before": earlier,
    }
    return dict(
        zip(readers, run_each(lambda read: read(), list(readers.values()), _PARALLEL_QUERIES), strict=True)
    )


def _gpus_at_end(history: History, q: Question, window: Window) -> Rows:
    end = timestamp(min(window.until - timedelta(milliseconds=1), window.horizon))
    return history.rows_within(
        window,
        f"""WITH {intervals.lives(q)}, {intervals.held_nodes(q)}
        SELECT s.cloud, m.gpu_model, sum(m.members * m.gpu_count) AS held,
            sum(CASE WHEN m.state = 'ready' THEN m.members * m.gpu_count ELSE 0 END) AS ready
        FROM held_nodes m JOIN lives s USING (scope, cluster_id, dt)
        WHERE {end} >= greatest(m.t0, s.t0) AND {end} < least(m.t1, s.t1) AND m.gpu_count > 0 AND {q.allows()}
        GROUP BY ALL ORDER BY held DESC, 1, 2""",
    )


def _period_before(window: Window, month: str | None, zone: tzinfo) -> tuple[datetime, datetime] | None:
    """The month before a whole one, else as long a time as the window has lasted."""
    if not window.has_history or window.since.year < 1970:
        return None
    if month and window.until <= window.horizon:
        return parse_month("last month", on_the_clock(window.since, zone), zone)
    return window.since - (min(window.until, window.horizon) - window.since), window.since


def _filters_in_words(filters: FilterArguments) -> list[str]:
    given: Mapping[str, Any] = filters
    labels = [f"label {key}={value}" for key, value in (filters.get("label") or {}).items()]
    others = {name.replace("_", " "): choices(given[name]) for name in given if name != "label"}
    return [f"{name} {' or '.join(values)}" for name, values in others.items() if values] + labels
