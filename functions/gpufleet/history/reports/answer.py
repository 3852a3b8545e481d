"""Settles a report's window, runs it, and says what its rows leave out."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from gpufleet.errors import UsageError
from gpufleet.history.reports import Query, report_query
from gpufleet.history.reports.intervals import ARRIVALS
from gpufleet.history.reports.notes import notes_on
from gpufleet.history.reports.question import Question, Window
from gpufleet.history.tables import timestamp
from gpufleet.model.head import Head

if TYPE_CHECKING:
    from gpufleet.history.reports.reading import Reading


class Report(list[dict[str, Any]]):
    """A report's rows. `notes` say what they leave out or only estimate, and why."""

    def __init__(self, rows: Iterable[dict[str, Any]], query: Query, q: Question, notes: list[str]) -> None:
        super().__init__(rows)
        assert q.window is not None
        self.query, self.window, self.by, self.notes = query, q.window, q.by, notes


def settled_window(
    reading: "Reading", since: datetime, until: datetime, horizon: datetime, is_default: bool
) -> Window:
    """A default start moves up to where history begins."""
    [found] = reading.rows(
        f"""WITH {ARRIVALS} SELECT min(known_from) AS began, list(DISTINCT CAST(known_from AS date)) FILTER (
            WHERE cluster_id IS NOT NULL AND known_from > {timestamp(until)}
                AND unseen_from < {timestamp(until)}
        ) AS later_days FROM arrivals"""
    )
    began = found["began"]
    if is_default and began and since < began < until:
        since = began
    return Window(since, until, began, horizon, tuple(sorted(found["later_days"] or ())))


def answer(reading: "Reading", name: str, q: Question, heads: Sequence[Head], below: float | None) -> Report:
    window, query = q.window, report_query(name, q)
    assert window is not None

    def ask(sql: str) -> list[dict[str, Any]]:
        return reading.rows(sql, is_needed=window.needs)

    rows = [dict(zip(query.columns, row.values(), strict=True)) for row in ask(query.sql)]
    notes = list(notes_on(name, rows, q, ask, heads))
    if below is not None:
        rows = [row for row in rows if row["uptime"] is not None and row["uptime"] < below]
    return Report(rows, query, q, notes)


def parse_share(share: str | float) -> float:
    """`99.5%`, `99.5` and `0.995` are the same."""
    with suppress(ArithmeticError):
        number = Decimal(str(share).strip().removesuffix("%"))
        number /= 100 if number > 1 or "%" in str(share) else 1
        if 0 <= number <= 1:
            return float(number)
    raise UsageError(f"{share!r} is not a share of time; write it as in 99.5%")
