"""The SQL of the reports that add things up. One text runs on both Athena and DuckDB.

Time is counted over `spans`: each version of a cluster with weight 1, and each gap within it with weight -1.
So a weighted sum never covers time that was not observed (guarantee 7).
"""

from collections.abc import Iterable, Sequence

from gpufleet.history.reports.question import Question

HELD = "(state IN ('ready', 'maintenance', 'failed') OR (state = 'provisioning' AND instance_id IS NOT NULL))"
NULL = "NULL"
HOUR = "3600000e0"
_DAY = "86400000e0"
_OBSERVED = "s.weight * date_diff('millisecond', greatest(m.t0, s.t0), least(m.t1, s.t1))"
_WITHIN_SPANS = """JOIN spans s
    ON s.scope = m.scope AND s.cluster_id = m.cluster_id AND s.day = m.day AND s.t0 < m.t1 AND m.t0 < s.t1"""

Part = tuple[str, dict[str, str], str]
"""Rows to add up: their key columns, their measures by name, and the FROM clause, which has an `m`."""


def gpu_hours(q: Question) -> str:
    measures = {"held": f"m.gpus * {_OBSERVED}", "ready": f"m.ready_gpus * {_OBSERVED}"}
    measures["uncounted"] = f"m.uncounted * {_OBSERVED}"
    known = "CASE WHEN coalesce(held, 0) > 0 OR coalesce(uncounted, 0) = 0 THEN coalesce({}, 0) END"
    columns = f"""{known.format("held")} / {HOUR} AS held_gpu_hours,
        {known.format("ready")} / {HOUR} AS ready_gpu_hours,
        ready / nullif(held, 0) AS availability, coverage,
        coalesce(uncounted, 0) / {HOUR} AS uncounted_node_hours"""
    if q.rates:
        measures["spent"] = f"m.gpus * m.rate * {_OBSERVED}"
        measures["unpriced"] = f"CASE WHEN m.rate IS NULL THEN m.gpus * {_OBSERVED} END"
        columns += f""",
        CASE WHEN coalesce(unpriced, 0) = 0 AND coalesce(uncounted, 0) = 0
            THEN coalesce(spent, 0) / {HOUR} END AS cost,
        {known.format("unpriced")} / {HOUR} AS unpriced_gpu_hours"""
    sums = """sum(gpu_count) AS gpus, sum(CASE WHEN state = 'ready' THEN gpu_count ELSE 0 END) AS ready_gpus,
        count(*) - count(gpu_count) AS uncounted"""
    nodes = _alike_nodes(q, sums, f"{HELD} AND coalesce(gpu_count, 1) > 0", priced=bool(q.rates))
    return _totals(q, nodes, [(q.key_columns("s", "m"), measures, f"alike m {_WITHIN_SPANS}")], columns)


def shortfall(q: Question) -> str:
    # This is `PackedCluster.wanted` in SQL.
    is_wanted = """s.cluster_state NOT IN ('provisioning', 'terminating')
        AND coalesce(m.state, '') <> 'terminating' AND m.desired_nodes > m.ready_nodes"""
    missing = f"CASE WHEN {is_wanted} THEN m.desired_nodes - m.ready_nodes ELSE 0 END"
    start, end = "greatest(m.t0, s.t0)", "least(m.t1, s.t1, coalesce(m.capacity_ends_at, m.t1))"
    observed = f"s.weight * date_diff('millisecond', {start}, greatest({start}, {end}))"
    known = "m.desired_nodes IS NOT NULL"
    measures = {"missing": f"CASE WHEN {known} THEN m.gpus_per_node * {missing} * {observed} END"}
    # A group has no owner or labels of its own.
    keys = q.key_columns(
        "s", "m", owner="s.owner", **{n: f"s.label_{i}" for i, n in enumerate(q.by) if ":" in n}
    )
    part = (keys, measures, f"readiness m {_WITHIN_SPANS}")
    return _totals(q, readiness(q), [part], f"missing / {HOUR} AS shortfall_gpu_hours, coverage")


def reliability(q: Question) -> str:
    partition = f"PARTITION BY {', '.join(q.keys)}" if q.by else ""
    tables = f"""{_alike_nodes(q, "count(*) AS members", "state = 'ready' AND gpu_count > 0")},
    {opened(q)},
    ranked AS (
        SELECT *, count(repair_minutes) OVER ({partition}) AS repaired,
            row_number() OVER ({partition} ORDER BY repair_minutes NULLS LAST) AS place
        FROM opened WHERE gpu_count > 0 AND kind <> 'found')"""
    nearest_rank = """CASE WHEN 100 * place >= {0} * repaired AND 100 * (place - 1) < {0} * repaired
        THEN repair_minutes END"""
    incidents = {"failures": "1", "p50": nearest_rank.format(50), "p90": nearest_rank.format(90)}
    parts = [
        (q.key_columns("s", "m"), {"uptime": f"m.members * {_OBSERVED}"}, f"alike m {_WITHIN_SPANS}"),
        (_listed(q.keys), incidents, "ranked m"),
    ]
    columns = f"""CAST(coalesce(failures, 0) AS bigint) AS incidents,
        coalesce(uptime, 0) / {_DAY} AS ready_node_days,
        1000 * coalesce(failures, 0) / (nullif(uptime, 0) / {_DAY}) AS incidents_per_1000_node_days,
        p50 AS repair_minutes_median, p90 AS repair_minutes_p90, coverage"""
    return _totals(q, tables, parts, columns)


def opened(q: Question) -> str:
    """`opened`: the incidents that opened in the window, with their keys."""
    day = "CAST(CAST(opened_at AS date) AS varchar)"
    join = f"""LEFT JOIN (
            SELECT {q.label_columns()}scope, id, dt, valid_from, valid_to FROM cluster_history WHERE {q.days}
        ) c ON c.scope = i.scope AND c.id = i.cluster_id AND c.dt = i.day
            AND c.valid_from <= i.opened_at AND i.opened_at < c.valid_to"""
    own = {name: f"i.{name}" for name in ("cloud", "account", "region", "cluster", "day")}
    return f"""opened AS (
        SELECT {q.key_columns("c", "i", **own)}i.* FROM (
            SELECT {q.label_columns()}coalesce(cluster_name, cluster_id) AS cluster, {day} AS day, incidents.*
            FROM incidents WHERE opened_at >= {q.since} AND opened_at < {q.until}
        ) i {join if q.labels else ""})"""


def readiness(q: Question) -> str:
    """`readiness`: each group's ready and desired nodes, in intervals over which neither changes."""
    group = 'scope, cluster_id, "group", dt'
    return f"""steps AS (
        SELECT {group}, CASE WHEN side = 1 THEN valid_from ELSE valid_to END AS t0,
            sum(side * members) AS step
        FROM (
            SELECT {group}, valid_from, valid_to, count(*) AS members FROM node_history
            WHERE {q.days} AND state = 'ready' GROUP BY {group}, valid_from, valid_to
            UNION ALL
            SELECT scope, cluster_id, name, dt, valid_from, valid_to, 0 FROM group_history WHERE {q.days}
        ) versions CROSS JOIN (VALUES (1), (-1)) AS sides (side)
        GROUP BY 1, 2, 3, 4, 5),
    levels AS (
        SELECT {group}, t0, lead(t0) OVER (PARTITION BY {group} ORDER BY t0) AS t1,
            CAST(sum(step) OVER (PARTITION BY {group} ORDER BY t0) AS bigint) AS ready_nodes
        FROM steps),
    readiness AS (
        SELECT l.scope, g.cloud, l.cluster_id, g.cluster_name, l."group", g.gpu_model, g.gpus_per_node,
            g.state, g.capacity_ends_at, g.desired_nodes, l.ready_nodes, l.t0, l.t1, l.dt AS day
        FROM levels l JOIN (SELECT * FROM group_history WHERE {q.days}) g
            ON g.scope = l.scope AND g.cluster_id = l.cluster_id AND g.name = l."group" AND g.dt = l.dt
            AND g.valid_from <= l.t0 AND l.t0 < g.valid_to)"""


def _alike_nodes(q: Question, sums: str, condition: str, priced: bool = False) -> str:
    """`alike`: nodes that differ in nothing asked about, as one row. Most last all day, so few remain."""
    own = [f'"{name}"' for name in q.by if name in ("group", "gpu_model", "owner")]
    kept = ["scope", "cluster_id", "dt AS day", "valid_from AS t0", "valid_to AS t1", *own]
    kept += [f"{q.rate} AS rate"] * priced
    places = ", ".join(str(n + 1) for n in range(len(q.labels) + len(kept)))
    return f"""alike AS (
        SELECT {q.label_columns()}{_listed(kept)}{sums}
        FROM node_history WHERE {q.days} AND {condition} GROUP BY {places})"""


def _cluster_time(q: Question) -> str:
    """`spans`, and `cluster_time`, which adds the time before a cluster's first read with weight 0."""
    kept = _listed(f"l.{c}" for c in ("scope", "cluster_id", "cloud", "account", "region", "cluster", "day"))
    kept += _listed(f"l.{column}" for column in ("owner", "cluster_state", *q.labels))
    since, until, days = q.since, q.end, ""
    if "day" in q.by:
        days = "CROSS JOIN (SELECT DISTINCT day, CAST(CAST(day AS date) AS timestamp) AS t0 FROM lives) d"
        since, until = f"greatest({since}, d.t0)", f"least({until}, d.t0 + INTERVAL '1' DAY)"
    return f"""lives AS (
        SELECT * FROM (
            SELECT {q.label_columns()}scope, id AS cluster_id, cloud, account, region, owner,
                coalesce(name, id) AS cluster, state AS cluster_state, dt AS day,
                greatest(valid_from, {q.since}) AS t0, least(valid_to, {q.end}) AS t1
            FROM cluster_history WHERE {q.days}) versions
        WHERE t0 < t1),
    spans AS (
        SELECT {kept}l.t0, l.t1, 1 AS weight FROM lives l
        UNION ALL
        SELECT {kept}greatest(l.t0, g.started_at), least(l.t1, coalesce(g.ended_at, l.t1)), -1
        FROM lives l JOIN gaps g ON g.scope = l.scope AND g.cluster_id = l.cluster_id
            AND g.started_at < l.t1 AND l.t0 < coalesce(g.ended_at, TIMESTAMP '9999-01-01 00:00:00')),
    cluster_time AS (
        SELECT scope, cluster_id, cloud, account, region, cluster, day, weight,
            date_diff('millisecond', t0, t1) AS length
        FROM spans
        UNION ALL
        SELECT * FROM (
            SELECT scope, cluster_id, cloud, account, region, coalesce(cluster_name, cluster_id) AS cluster,
                {"d.day" if days else "'' AS day"}, 0 AS weight,
                date_diff('millisecond', greatest(coalesce(listed_from, {since}), {since}),
                    least(coalesce(known_from, {until}), {until})) AS length
            FROM baselines {days}) unread
        WHERE length > 0)"""


def _totals(q: Question, tables: str, parts: Sequence[Part], columns: str) -> str:
    """The parts' measures summed for each key, beside the coverage of the clusters that the key touches."""
    if q.by_cluster_alone:  # A cluster with nothing to count still has a row, and weighs on coverage.
        parts = [*parts, (q.key_columns("m"), {}, "cluster_time m")]
    names = [name for _, measures, _ in parts for name in measures]
    rows = "\n        UNION ALL\n        ".join(
        f"SELECT {keys}{_listed(f'CAST({measures.get(n, NULL)} AS double) AS {n}' for n in names)}"
        f"m.scope, m.cluster_id FROM {source}"
        for keys, measures, source in parts
    )
    # With fractional GPUs, a gap that cancels a span leaves a rounding error instead of zero.
    total = "CASE WHEN abs(sum({0})) < 1e-6 THEN 0 ELSE sum({0}) END AS {0}"
    keys, day = _listed(q.keys), ", day" * ("day" in q.by)
    same_day = f"AND w.day = p.{q.keys[q.by.index('day')]}" if day else ""
    grouped, ordered = (f"{clause} {', '.join(q.keys)}" * bool(q.by) for clause in ("GROUP BY", "ORDER BY"))
    return f"""WITH {_cluster_time(q)},
    {tables},
    parts AS (
        SELECT {keys}{_listed(f"sum({n}) AS {n}" for n in names)}scope, cluster_id FROM (
        {rows}) measured
        GROUP BY {keys}scope, cluster_id),
    watched AS (
        SELECT scope, cluster_id{day}, sum(weight * length) AS observed,
            sum(CASE WHEN weight >= 0 THEN length END) AS elapsed
        FROM cluster_time GROUP BY scope, cluster_id{day}),
    totals AS (
        SELECT {keys}{_listed(total.format(name) for name in names)}
            CAST(sum(observed) AS double) / nullif(sum(elapsed), 0) AS coverage
        FROM parts p LEFT JOIN watched w ON w.scope = p.scope AND w.cluster_id = p.cluster_id {same_day}
        {grouped})
    SELECT {q.shown_keys}{columns} FROM totals {ordered}"""


def _listed(columns: Iterable[str]) -> str:
    return "".join(f"{column}, " for column in columns)
