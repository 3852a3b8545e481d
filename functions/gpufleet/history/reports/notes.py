"""What a report's rows leave out or only estimate, and why, in sentences."""

from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

from gpufleet.adapter.catalogue import known_models
from gpufleet.clouds import cloud_names
from gpufleet.history.reports import intervals
from gpufleet.history.reports.question import LABEL, Question, Window
from gpufleet.model.head import FRESH_INTERVALS, Head
from gpufleet.support.times import in_brief, in_words
from gpufleet.support.values import did_you_mean

Rows = list[dict[str, Any]]
Ask = Callable[[str], Rows]

_MAX_NAMED = 5


def notes_on(report: str, rows: Rows, q: Question, ask: Ask, heads: Sequence[Head]) -> Iterator[str]:
    """`ask` runs SQL."""
    window = q.window
    assert window is not None
    is_of_capacity = report in ("reservations", "upcoming")
    if report != "upcoming":
        yield from _outside_history(window, q)
    if not is_of_capacity and (window.began is None or window.has_history):
        yield from _never_read(q, ask)
    if not is_of_capacity and window.has_history and {row.get("coverage") for row in rows} != {1}:
        yield from _unobserved(q, ask)
    yield from _unknown_labels(rows, q, ask)
    yield from _uncounted(rows)
    yield from _unmatched_rates(rows, q, ask)
    for head in (head for head in heads if not head.is_over and q.wanted.allows_scope(head.where)):
        yield from (f"{head.scope} has a {spot}" for spot in head.reads.blind_spots)
        reads = [head.reads.listing, *head.reads.reservation_reads.values()]
        if is_of_capacity and any(status.error and not status.read_at for status in reads):
            yield f"Some reservations of {head.scope} have never been read. `gpufleet check` says why."
    for old in sorted(q.wanted.owners & q.settings.owners.keys()):
        yield f"The owner {old!r} counts as {q.settings.owners[old]!r}, since it is under [owners]."


def _outside_history(window: Window, q: Question) -> Iterator[str]:
    if window.began is None:
        yield "No sync has read a cluster yet, so there are no figures."
    elif window.since < window.began:
        outcome = "what came before is only estimated" if window.has_history else "this window has no figures"
        yield f"History begins at {in_words(q.settings.zone, window.began)}, so {outcome}."
    elif not window.has_history:
        yield "This window is still to come, so it has no figures."


def _never_read(q: Question, ask: Ask) -> Iterator[str]:
    sql = f"WITH {intervals.ARRIVALS}, {intervals.unread(q)} SELECT DISTINCT scope, cluster FROM unread"
    for row in ask(f"{sql} ORDER BY ALL"):
        what = f"The cluster {row['cluster']} in" if row["cluster"] else "The list of clusters of"
        yield (
            f"{what} {row['scope']} has never been read, so the figures lack it, "
            "and a row that could hold it has no coverage. `gpufleet check` says why."
        )


def _unobserved(q: Question, ask: Ask) -> Iterator[str]:
    """A cluster whose gaps have only one read between them is synced less often than its interval says."""
    tests = [test for name, test in q.tests().items() if name in ("cloud", "account", "region", "cluster")]
    found = ask(
        f"""WITH {intervals.spans(Question(q.settings, q.window))},
        unseen AS (
            SELECT scope, cluster_id, max(cluster) AS cluster, sum(epoch(t1 - t0)) AS seconds FROM spans s
            WHERE {" AND ".join(["NOT is_observed", f"t1 > {q.start}", *tests])} GROUP BY ALL),
        rhythms AS (
            SELECT scope, cluster_id, median(period) AS period, median(held) AS held, count(held) AS gaps
            FROM (
                SELECT *, epoch(ended_at - lag(ended_at) OVER in_order) AS period,
                    epoch(started_at - lag(ended_at) OVER in_order) AS held
                FROM gaps WHERE started_at < {q.end} AND ended_at > {q.start}
                WINDOW in_order AS (PARTITION BY scope, cluster_id ORDER BY started_at))
            GROUP BY ALL)
        FROM unseen LEFT JOIN rhythms USING (scope, cluster_id) WHERE seconds >= 60
        ORDER BY seconds DESC, cluster"""
    )
    if not found:
        return
    named = [f"{row['cluster']} for {in_brief(timedelta(seconds=row['seconds']))}" for row in found]
    more = f", and {len(named) - _MAX_NAMED:,} more" if len(named) > _MAX_NAMED else ""
    yield f"Not observed: {', '.join(named[:_MAX_NAMED])}{more}. That time is only in the estimates."
    interval = q.settings.interval.total_seconds()
    periods = [row["period"] for row in found if (row["gaps"] or 0) > 1 and row["held"] <= interval]
    if periods and min(periods) > FRESH_INTERVALS * interval:
        period = in_brief(timedelta(minutes=round(min(periods) / 60))).removesuffix(" 0m")
        yield (
            f"Reads came about {period} apart, but `interval` is {in_brief(q.settings.interval)}, so each "
            f'counts for only that long. Sync more often, or set interval = "{period}".'
        )


def _unknown_labels(rows: Rows, q: Question, ask: Ask) -> Iterator[str]:
    for name in q.by:
        if name.startswith(LABEL) and rows and all(row[name] is None for row in rows):
            selects = (
                f"SELECT DISTINCT lower(trim(unnest(map_keys(labels)))) AS key FROM {table} WHERE {q.days}"
                for table in ("cluster_history", "node_history")
            )
            key = name.removeprefix(LABEL)
            others = {row["key"] for row in ask(" UNION ".join(selects))}
            advice = f"; {did_you_mean(key.lower(), others)}" if others and key.lower() not in others else "."
            yield f"No row has the label {key!r}{advice}"


def _uncounted(rows: Rows) -> Iterator[str]:
    if any(row.get("uncounted_node_hours") for row in rows):
        yield (
            "Some nodes are of an unrecognised machine type, and add no GPU-hours. "
            "`--by machine-type` names it; add it under `machine_types`."
        )
    if any(row.get("unpriced_gpu_hours") for row in rows):
        yield (
            "Some GPUs have no [[rate]], so their rows have no cost. "
            "`--by gpu-model --by cloud --by purchase-option` names them."
        )


def _unmatched_rates(rows: Rows, q: Question, ask: Ask) -> Iterator[str]:
    """A rate with a mistyped model would let a more general one apply."""
    if not (rows and "currency" in rows[0]):
        return
    known = {model.lower() for cloud in cloud_names() for model in known_models(cloud)}
    if unknown := {rate.gpu_model for rate in q.settings.rates if rate.gpu_model.lower() not in known}:
        held = ask(f"SELECT DISTINCT lower({q.gpu_model}) AS model FROM node_history WHERE {q.days}")
        for model in sorted(unknown):
            if {"model": model.lower()} not in held:
                yield f"The [[rate]] for {model!r} fits no GPU; {did_you_mean(model, known)}"
