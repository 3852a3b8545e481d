"""The intervals of time that reports add up, as named parts of a WITH clause.

A cluster's time is cut into `spans`, each observed or not. Its members' rows are counted over those spans, so
time that was not observed never enters an observed figure (guarantee 7). Every interval is `t0` to `t1`.
"""

from collections.abc import Iterable
from itertools import pairwise

from gpufleet.history.reports.dialect import listed, quoted
from gpufleet.history.reports.question import FIRST, LAST, NO_TEXT, PLACES, Question
from gpufleet.history.tables import timestamp

HELD = "(state IN ('ready', 'maintenance', 'failed') OR (state = 'provisioning' AND instance_id IS NOT NULL))"
HOUR = "3600000e0"
OVERLAPS_SPAN = """s.scope = m.scope AND s.cluster_id = m.cluster_id
    AND (m.t0 = s.anchor OR s.anchor IS NULL AND m.t0 < s.t1 AND (s.t0 < m.t1 OR s.t0 = m.t0))"""
WITHIN_SPANS = f"JOIN spans s ON s.dt = m.dt AND {OVERLAPS_SPAN}"
START = "CASE WHEN s.anchor IS NULL THEN greatest(m.t0, s.t0) ELSE s.t0 END"
END = "CASE WHEN s.anchor IS NULL THEN least(m.t1, s.t1) ELSE s.t1 END"
"""With `START`, the part of a span for which a member counts."""
WANTS = "s.cluster_state NOT IN ('provisioning', 'terminating')"
"""The cluster's part of `PackedCluster.wanted`. `levels` has the group's."""
MEMBER = "scope, cluster_id, dt, t0, t1"

ARRIVALS = f"""arrivals AS (
        SELECT b.*, CASE WHEN b.cluster_id IN (SELECT cluster_id FROM baselines WHERE handed_on) THEN NULL
            WHEN coalesce(listed_from, known_from, {FIRST}) <= scope_known_from THEN {FIRST}
            ELSE coalesce(g.started_at, listed_from) END AS unseen_from
        FROM (
            SELECT *, coalesce(min(known_from) OVER (PARTITION BY scope), {LAST}) AS scope_known_from
            FROM baselines
        ) b LEFT JOIN gaps g ON g.scope = b.scope AND g.cluster_id IS NULL AND g.ended_at = b.listed_from)"""
"""Each cluster that existed before it was first read, and since when it can have gone unseen.

One that another scope handed on was seen there."""
NODES_OF_INCIDENTS = """SELECT incidents.*, id FROM incidents
    CROSS JOIN UNNEST(successor_ids || ARRAY[node_id]) AS ids (id)"""
"""Each incident, once for its lost node and once for each successor, which is `id`."""

_STEPS = {"day": "INTERVAL '1' DAY", "week": "INTERVAL '7' DAY", "month": "INTERVAL '1' MONTH"}


def lives(q: Question) -> str:
    """`lives`: each version of a cluster within a UTC day."""
    return f"""lives AS (
        SELECT {listed(f"{value} AS {name}" for name, value in q.cluster_traits().items())}
            created_at, dt, valid_from AS t0, valid_to AS t1
        FROM cluster_history WHERE {q.days})"""


def spans(q: Question, priced: bool = False) -> str:
    """`spans`, within the window and each in one period. If `priced`, no rate changes within one.

    A span before a cluster's first read has an `anchor`: the start of the rows that stand in for it.
    """
    kept = [*q.cluster_traits(), "dt"]
    own = listed(f"l.{name}" for name in kept)
    rows = f"""SELECT {listed(kept)}anchor, is_observed,
            greatest(p0, {q.since}) AS t0, least(p1, {q.end}) AS t1
        FROM (
            SELECT {listed(kept)}CAST(NULL AS timestamp) AS anchor, NOT is_covered AS is_observed, p0, p1
            FROM ({around_gaps("lives", "m.cluster_id", "scope, cluster_id")}) pieces
            UNION ALL
            SELECT {own}l.t0, false, greatest(a.unseen_from, coalesce(l.created_at, {FIRST})), l.t0
            FROM lives l JOIN arrivals a
                ON a.scope = l.scope AND a.cluster_id = l.cluster_id AND a.known_from = l.t0
            WHERE a.unseen_from IS NOT NULL) uncut"""
    cut = in_periods(q, rows, [*kept, "anchor", "is_observed"], priced=priced)
    return f"{lives(q)},\n    {ARRIVALS},\n    spans AS ({cut})"


def unread(q: Question) -> str:
    """`unread`: the time of each cluster, or whole scope, that has never been read and may be asked about."""
    own = {name: name for name in (*PLACES[:3], "cluster_id")} | {"native_id": NO_TEXT}
    tests = q.tests(**own, cluster="cluster_name")
    unknown = {"cluster": "cluster_id"}
    may_match = (f" AND ({unknown.get(n, n)} IS NULL OR {tests[n]})" for n in PLACES if n in tests)
    rows = f"""SELECT scope, cloud, account, region, coalesce(cluster_name, cluster_id) AS cluster,
            greatest(coalesce(unseen_from, {FIRST}), {q.start}) AS t0,
            least(coalesce(listed_until, {LAST}), {q.end}) AS t1
        FROM arrivals WHERE known_from IS NULL{"".join(may_match)}"""
    return f"unread AS ({in_periods(q, rows, ['scope', *PLACES])})"


def held_nodes(q: Question, names_unready: bool = False) -> str:
    """`held_nodes`: those alike in all that is asked are one row. Most last all day, so few remain.

    With `names_unready`, a node that is not ready has its `id`. Only such a node can have an open incident.
    """
    id = "CASE WHEN state <> 'ready' THEN id END" if names_unready else NO_TEXT
    return f"""held_nodes AS (
        SELECT {q.trait_columns()}{MEMBER}, id, count(*) AS members FROM (
            SELECT {q.traits()}scope, cluster_id, dt, valid_from AS t0, valid_to AS t1, {id} AS id
            FROM node_history WHERE {q.days} AND {HELD}) versions
        GROUP BY {q.trait_columns()}{MEMBER}, id)"""


def incidents_within(q: Question, columns: Iterable[str]) -> str:
    """The incidents that overlap the window, cut to it, with their lost nodes' traits."""
    return f"""SELECT {listed(columns)}{q.trait_columns()}scope, cluster_id, t0, greatest(t0, t1) AS t1 FROM (
            SELECT {listed(columns)}{q.traits("node_id")}scope, cluster_id, opened_at AS began,
                greatest(opened_at, {q.start}) AS t0, least(coalesce(closed_at, {LAST}), {q.end}) AS t1
            FROM incidents WHERE opened_at < {q.until}) clipped
        WHERE t0 < t1 OR t0 = began"""


def outage_days(q: Question, columns: list[str]) -> str:
    """`outage_days`: `incidents_within`, cut at midnight UTC as the tables are."""
    kept = [*columns, *q.trait_names, "scope", "cluster_id"]
    return f"outage_days AS ({_cut(incidents_within(q, columns), kept, 'day', 'UTC', 'dt')})"


def members(q: Question) -> str:
    """`members`: all that a group is expected to have. `role` is `held`, `lost` or `unfilled`.

    A lost node awaits a successor while its incident is open, and neither it nor a successor is held.
    """
    covered = f"""SELECT m.*, greatest(m.t0, coalesce(valid_from, m.t1)) AS c0,
            least(m.t1, coalesce(valid_to, m.t1)) AS c1
        FROM outage_days m LEFT JOIN (
            SELECT incident_id, dt, t0 AS valid_from, t1 AS valid_to FROM held_nodes n
            JOIN ({NODES_OF_INCIDENTS}) i ON i.scope = n.scope AND i.id = n.id
        ) c ON c.incident_id = m.incident_id AND c.dt = m.dt AND valid_from < m.t1 AND m.t0 < valid_to"""
    stateless = listed(NO_TEXT if name == "state" else f'"{name}"' for name in q.trait_names)
    return f"""{held_nodes(q, names_unready=True)},
    {outage_days(q, ["incident_id"])},
    present AS (
        SELECT {q.trait_columns()}{MEMBER}, members, 'held' AS role FROM held_nodes
        UNION ALL
        SELECT {stateless}scope, cluster_id, dt, p0, p1, 1, 'lost'
        FROM ({_pieces(covered, "incident_id")}) pieces WHERE NOT is_covered),
    {levels(q, "present", has_names=False)},
    members AS (
        SELECT * FROM present
        UNION ALL
        SELECT {stateless}{MEMBER}, wanted_nodes - filled, 'unfilled'
        FROM levels WHERE wanted_nodes > filled)"""


def levels(q: Question, source: str = "held_nodes", has_names: bool = True) -> str:
    """`levels`: what each group has and wants, in intervals over which none of that changes.

    If it `has_names`, a group answers to those of its nodes, as it does in the listing of groups.
    """
    group = 'scope, cluster_id, "group", dt'
    counts = {
        "filled": "members",
        "ready_nodes": "CASE WHEN state = 'ready' THEN members ELSE 0 END",
        "held_gpus": "members * CAST(coalesce(gpu_count, 0) AS decimal(18, 8))",
        "named_nodes": "0",
    }
    named = f"""UNION ALL
            SELECT 0, 0, 0, 1, {group}, valid_from, valid_to
            FROM node_history WHERE {q.days} AND {q.is_named()}"""
    capacity_ends = "least(valid_to, greatest(valid_from, coalesce(capacity_ends_at, valid_to)))"
    in_order = f"OVER (PARTITION BY {group} ORDER BY t0)"
    return f"""steps AS (
        SELECT {listed(f"sum(side * {name}) AS {name}" for name in counts)}
            {group}, CASE WHEN side = 1 THEN t0 ELSE t1 END AS t0
        FROM (
            SELECT {listed(f"{value} AS {name}" for name, value in counts.items())}{group}, t0, t1
            FROM {source}
            UNION ALL
            SELECT {"0, " * len(counts)}scope, cluster_id, name, dt, valid_from, t1
            FROM group_history CROSS JOIN UNNEST(ARRAY[valid_to, {capacity_ends}]) AS ends (t1) WHERE {q.days}
            {named if q.wanted.nodes and has_names else ""}
        ) versions CROSS JOIN (VALUES (1), (-1)) AS sides (side)
        GROUP BY {group}, CASE WHEN side = 1 THEN t0 ELSE t1 END),
    levels AS (
        SELECT {q.group_traits("named_nodes > 0")}{MEMBER}, cloud, cluster_name, desired_nodes,
            CAST(filled AS bigint) AS filled, CAST(ready_nodes AS bigint) AS ready_nodes,
            CAST(held_gpus AS double) AS held_gpus,
            CASE WHEN desired_nodes IS NOT NULL AND (state = 'terminating' OR capacity_ends_at <= t0) THEN 0
                ELSE desired_nodes END AS wanted_nodes
        FROM (
            SELECT {listed(f"sum({name}) {in_order} AS {name}" for name in counts)}
                {group}, t0, lead(t0) {in_order} AS t1
            FROM steps
        ) sums JOIN (
            SELECT scope, cluster_id, name AS "group", dt, cloud, cluster_name, state, machine_type,
                gpu_model, gpus_per_node, purchase_option, desired_nodes, capacity_ends_at,
                valid_from, valid_to
            FROM group_history WHERE {q.days}
        ) versions USING ({group})
        WHERE valid_from <= t0 AND t0 < valid_to)"""


def around_gaps(source: str, subject: str, key: str) -> str:
    """`_pieces` of each row `m` of `source`, whose covers are the gaps of the cluster id `subject`."""
    rows = f"""SELECT m.*, greatest(m.t0, coalesce(g.started_at, m.t1)) AS c0,
            least(m.t1, coalesce(g.ended_at, m.t1)) AS c1
        FROM {source} m LEFT JOIN gaps g ON g.scope = m.scope AND g.cluster_id = {subject}
            AND g.started_at < m.t1 AND m.t0 < coalesce(g.ended_at, {LAST})"""
    return _pieces(rows, key)


def in_periods(
    q: Question, rows: str, kept: list[str], *, priced: bool = False, keep_moments: bool = False
) -> str:
    """Cuts intervals wherever a period of the question begins, and names the periods. Empty ones go."""
    rows = rows if keep_moments else f"SELECT * FROM ({rows}) clipped WHERE t0 < t1"
    times = {time for rate in q.settings.rates for time in rate.period(q.settings.zone)}
    if priced and len(times) > 2:
        edges = [FIRST, *map(timestamp, sorted(times)), LAST]
        eras = ", ".join(f"({start}, {end})" for start, end in pairwise(edges))
        rows = f"""SELECT {_names(kept)}greatest(t0, e0) AS t0, least(t1, e1) AS t1
            FROM ({rows}) whole JOIN (VALUES {eras}) AS eras (e0, e1) ON greatest(t0, e0) < least(t1, e1)"""
    for done, period in enumerate(q.periods):
        rows = _cut(rows, [*kept, *q.periods[:done]], period, q.settings.timezone, period)
    return rows


def _cut(rows: str, kept: list[str], period: str, zone: str, name: str) -> str:
    def moved(time: str, source: str, target: str) -> str:
        there = f"CAST(at_timezone(with_timezone({time}, {quoted(source)}), {quoted(target)}) AS timestamp)"
        return time if source == target else there

    first, last = (f"date_trunc('{period}', {moved(time, 'UTC', zone)})" for time in ("t0", "t1"))
    start, end = moved("begins", zone, "UTC"), moved(f"begins + {_STEPS[period]}", zone, "UTC")
    day = "CAST(CAST(begins AS date) AS varchar)"
    return f"""SELECT {_names(kept)}{f"substr({day}, 1, 7)" if period == "month" else day} AS "{name}",
            greatest(t0, {start}) AS t0, least(t1, {end}) AS t1
        FROM (
            SELECT whole.*, n, {first} + n * {_STEPS[period]} AS begins FROM ({rows}) whole
            CROSS JOIN UNNEST(sequence(0, date_diff('{period}', {first}, {last}))) AS numbers (n)) dated
        WHERE n = 0 OR {start} < t1"""


def _pieces(rows: str, key: str) -> str:
    """Cuts each interval into pieces, `p0` to `p1`, and says of each whether it `is_covered`.

    `rows` has each interval once for each of its covers, `c0` to `c1`, which may overlap or be empty.
    """
    in_order = f"PARTITION BY {key}, t0 ORDER BY c0, c1"
    return f"""SELECT * FROM (
            SELECT covers.*, piece = 1 AS is_covered,
                CASE piece WHEN 0 THEN reached WHEN 1 THEN greatest(reached, c0)
                    ELSE greatest(reached, c1) END AS p0,
                CASE piece WHEN 0 THEN c0 WHEN 1 THEN c1 ELSE t1 END AS p1
            FROM (
                SELECT *, lead(c0) OVER ({in_order}) AS following, coalesce(
                    max(c1) OVER ({in_order} ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING), t0) AS reached
                FROM ({rows}) joined
            ) covers CROSS JOIN (VALUES (0), (1), (2)) AS numbers (piece)
            WHERE piece < 2 OR following IS NULL) cut
        WHERE p0 < p1"""


def _names(columns: Iterable[str]) -> str:
    return listed(f'"{column}"' for column in columns)
