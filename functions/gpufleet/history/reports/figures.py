"""The SQL of the reports that add things up."""

from collections.abc import Sequence
from typing import NamedTuple

from gpufleet.history.reports import intervals, money
from gpufleet.history.reports.dialect import listed
from gpufleet.history.reports.intervals import END, HOUR, START, WANTS, WITHIN_SPANS
from gpufleet.history.reports.listings import outages
from gpufleet.history.reports.question import NO_TEXT, PERIODS, PLACES, Question

_DAY = "86400000e0"
_LENGTH = f"date_diff('millisecond', {START}, {END})"
_AMOUNTS = ("spent", "estimated_spent")
_WHEN = ("seen", "unseen", "known")


class _Part(NamedTuple):
    """Rows to add up."""

    keys: str
    measures: dict[str, str]
    source: str


def gpu_hours(q: Question) -> str:
    is_priced = bool(q.settings.rates)
    q = q.needing("gpu_model", "purchase_option") if is_priced else q
    time = f"m.members * {_LENGTH}"
    gpu_time = f"m.gpu_count * {time}"
    seen, unseen = "s.is_observed AND m.role = 'held'", "NOT s.is_observed AND m.role = 'held'"
    measures = {
        "held": _if(seen, gpu_time),
        "estimated": _if(unseen, gpu_time),
        "ready": _if(f"{seen} AND m.state = 'ready'", gpu_time),
        "expected": _if("s.is_observed", gpu_time),
        "uncounted": _if(f"{seen} AND m.gpu_count IS NULL", time),
        "estimated_uncounted": _if(f"{unseen} AND m.gpu_count IS NULL", time),
    }
    counted = "is_known AND (held > 0 OR uncounted = 0)"
    estimable = "(seen + unseen > 0 OR is_known) AND (estimated > 0 OR estimated_uncounted = 0)"
    columns = f"""{_if(counted, "held")} / {HOUR} AS held_gpu_hours,
        {_if(counted, "ready")} / {HOUR} AS ready_gpu_hours,
        ready / nullif(expected, 0) AS availability, coverage,
        {_if("is_known", "uncounted")} / {HOUR} AS uncounted_node_hours,
        {_if(counted, "expected")} / {HOUR} AS expected_gpu_hours,
        {_if(estimable, "estimated")} / {HOUR} AS estimated_gpu_hours"""
    if is_priced:
        rate = money.rate(q)
        for prefix, when in (("", seen), ("estimated_", unseen)):
            measures[f"{prefix}spent"] = _if(when, money.amount("m.gpu_count", time, rate))
            measures[f"{prefix}unpriced"] = _if(f"{when} AND {rate} IS NULL", gpu_time)
        cost, estimate = (money.shared_out(q, name) for name in _AMOUNTS)
        is_estimated = f"{estimable} AND estimated_unpriced + estimated_uncounted = 0"
        columns += f""",
        {money.if_whole(q, "is_known AND unpriced + uncounted = 0", cost)} AS cost,
        {_if(counted, "unpriced")} / {HOUR} AS unpriced_gpu_hours,
        {money.if_whole(q, is_estimated, estimate)} AS estimated_cost,
        {_if("is_known", cost)} AS priced_cost, {money.currency(q)}"""
    counts = "CASE m.role WHEN 'held' THEN coalesce(m.gpu_count, 1) > 0 ELSE m.gpu_count > 0 END"
    part = _over_spans(q, "members", measures, f"{counts} AND (m.role <> 'unfilled' OR {WANTS})")
    return _totals(q, f"{intervals.spans(q, is_priced)},\n    {intervals.members(q)}", [part], columns)


def shortfall(q: Question) -> str:
    is_sized = "m.wanted_nodes IS NOT NULL AND m.gpu_count IS NOT NULL"
    is_short = f"s.is_observed AND {WANTS} AND m.wanted_nodes > m.ready_nodes"
    measures = _held_or_estimated(f"m.held_gpus * {_LENGTH}") | {
        "missing": _if(is_short, f"m.gpu_count * (m.wanted_nodes - m.ready_nodes) * {_LENGTH}"),
        "sized": _if(is_sized, "1"),
    }
    tables = ",\n    ".join([intervals.spans(q), intervals.held_nodes(q), intervals.levels(q)])
    columns = f"{_if('is_known AND sized > 0', 'missing')} / {HOUR} AS shortfall_gpu_hours, coverage"
    return _totals(q, tables, [_over_spans(q, "levels", measures, "true")], columns)


def reliability(q: Question) -> str:
    partition = f"PARTITION BY {', '.join(q.keys)}" if q.by else ""
    tables = f"""{intervals.spans(q)},
    {intervals.held_nodes(q)},
    {outages(q)},
    ranked AS (
        SELECT *, count(repair_minutes) OVER ({partition}) AS repaired,
            row_number() OVER ({partition} ORDER BY repair_minutes NULLS LAST) AS place
        FROM outages WHERE t0 = opened_at AND gpu_count > 0 AND kind <> 'found')"""
    nearest_rank = _if(
        "100 * place >= {0} * repaired AND 100 * (place - 1) < {0} * repaired", "repair_minutes"
    )
    incidents = {
        "failures": "1",
        "repairs": _if("repair_minutes IS NOT NULL", "1"),
        "seen": "1",
        "known": "1",
    }
    incidents |= {"p50": nearest_rank.format(50), "p90": nearest_rank.format(90)}
    measures = _held_or_estimated(f"m.gpu_count * m.members * {_LENGTH}")
    measures["uptime"] = _if("s.is_observed AND m.state = 'ready'", f"m.members * {_LENGTH}")
    parts = [
        _over_spans(q, "held_nodes", measures, "m.gpu_count > 0"),
        _Part(listed(q.keys), incidents, "ranked"),
    ]
    columns = f"""CAST({_if("is_known", "failures")} AS bigint) AS incidents,
        {_if("is_known", "uptime")} / {_DAY} AS ready_node_days,
        1000 * failures / (nullif(uptime, 0) / {_DAY}) AS incidents_per_1000_node_days,
        {_if("repairs > 0", "p50")} AS repair_minutes_median,
        {_if("repairs > 0", "p90")} AS repair_minutes_p90, coverage"""
    return _totals(q, tables, parts, columns)


def _held_or_estimated(gpu_time: str) -> dict[str, str]:
    return {"held": _if("s.is_observed", gpu_time), "estimated": _if("NOT s.is_observed", gpu_time)}


def _over_spans(q: Question, table: str, measures: dict[str, str], condition: str) -> _Part:
    source = f"{table} m {WITHIN_SPANS} WHERE {condition} AND {q.allows()}"
    return _Part(q.key_columns(), measures | _when(q), source)


def _when(q: Question) -> dict[str, str]:
    """Whether a row has observed time, unobserved time, and any time since history began."""
    tests = ("s.is_observed", "NOT s.is_observed", f"s.t1 > {q.start}" if q.window else "true")
    return {name: _if(test, "1") for name, test in zip(_WHEN, tests, strict=True)}


def _totals(q: Question, tables: str, parts: Sequence[_Part], columns: str) -> str:
    """The parts' measures summed for each key, with `coverage`, and whether a row `is_known` at all."""
    parts = list(parts)
    if q.is_about_clusters:  # A cluster with nothing to count still has a row.
        parts.append(_Part(q.key_columns(), _when(q), f"spans s WHERE {q.allows()}"))
    told = {key: name for key, name in zip(q.keys, q.by, strict=True) if name in (*PLACES, *PERIODS)}
    if "cluster" in q.by or len(told) == len(q.by):  # So has one that has never been read.
        keys = listed(f'"{told[key]}"' if key in told else NO_TEXT for key in q.keys)
        parts.append(_Part(keys, {}, "unread"))
    if not q.by and q.window and q.window.has_history:
        parts.append(_Part("", {"known": "1"}, "(VALUES (1)) AS one (n)"))
    types = {name: money.AMOUNT if name in _AMOUNTS else "double" for p in parts for name in p.measures}

    def select(part: _Part) -> str:
        values = (f"CAST({part.measures.get(name, 'NULL')} AS {types[name]}) AS {name}" for name in types)
        return f"SELECT {part.keys}{', '.join(values)} FROM {part.source}"

    rows = "\n        UNION ALL\n        ".join(map(select, parts))
    may_hold = " AND ".join(
        f'coalesce(u."{name}" = t.{key}, u."{name}" IS NULL)' for key, name in told.items()
    )
    grouped, ordered = (f"{clause} {', '.join(q.keys)}" * bool(q.by) for clause in ("GROUP BY", "ORDER BY"))
    return f"""WITH {tables},
    {intervals.unread(q)},
    sums AS (
        SELECT {listed(q.keys)}{", ".join(f"coalesce(sum({name}), 0) AS {name}" for name in types)}
        FROM ({rows}) measured {grouped}),
    totals AS (
        SELECT *, known > 0 AND (seen + unseen > 0 OR NOT lacks) AS is_known,
            CASE WHEN lacks THEN NULL WHEN held + estimated > 0 THEN held / (held + estimated)
                WHEN seen > 0 AND unseen = 0 THEN 1e0 END AS coverage
        FROM (SELECT *, EXISTS (SELECT 1 FROM unread u WHERE {may_hold or "true"}) AS lacks FROM sums t) sums)
    SELECT {q.shown_keys}{columns} FROM totals {ordered}"""


def _if(condition: str, value: str) -> str:
    return f"CASE WHEN {condition} THEN {value} END"
