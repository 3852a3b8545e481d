"""The SQL of the `sla` report. A node and its successors are one `line`.

A line is expected to be up while it is held or has an open incident, and is down during the incident.
"""

from gpufleet.history.reports import intervals
from gpufleet.history.reports.dialect import listed
from gpufleet.history.reports.intervals import END, HELD, HOUR, OVERLAPS_SPAN, START
from gpufleet.history.reports.listings import not_keys
from gpufleet.history.reports.question import FIRST, LAST, NO_TEXT, Question

_CITED = ("cloud", "account", "region", "zone", "cluster_name", "group", "machine_type")
_OF_AN_INCIDENT = ["node_id", "instance_id", "incident_id", "replacement_instance_id", "reason"]


def sla(q: Question) -> str:
    q = q.needing("zone", "machine_type")
    tests = q.tests()
    # These two choose lines. If they chose time, a successor's or an outage's would be lost.
    is_chosen = " AND ".join(tests.pop(name) for name in ("node", "state") if name in tests) or "true"
    cited = listed(f'{q.values(cluster_name="s.cluster")[name]} AS "{name}"' for name in _CITED)
    grouped = listed([*q.keys, "scope", "line", *(f'"{name}"' for name in _CITED), *_OF_AN_INCIDENT])
    first = listed(f"min_by({name}, place) AS {name}" for name in not_keys(q, [*_CITED, "node_id"]))
    start, end = (f"replace(substr(CAST({time} AS varchar), 1, 19), ' ', 'T')" for time in ("t0", "t1"))
    outage = (
        f"{start} || 'Z/' || {end} || 'Z' || coalesce(' ' || instance_id, '') || coalesce(' ' || reason, '')"
    )
    machines = "array_agg(instance_id) || array_agg(replacement_instance_id)"
    return f"""WITH {intervals.spans(q)},
    {_long_spans(q)},
    {_stretches(q)},
    shares AS (
        SELECT {grouped}min(t0) AS t0, max(t1) AS t1, bool_or(is_chosen) AS is_chosen,
            sum(length) AS elapsed, sum(CASE WHEN is_observed THEN length ELSE 0 END) AS observed
        FROM (
            SELECT {q.key_columns()}{cited}{listed(f"m.{name}" for name in _OF_AN_INCIDENT)}m.scope, m.line,
                {START} AS t0, {END} AS t1, m.weight * date_diff('millisecond', {START}, {END}) AS length,
                s.is_observed, {is_chosen} AS is_chosen
            FROM stretches m JOIN long_spans s ON {OVERLAPS_SPAN}
            WHERE {" AND ".join(["coalesce(m.gpu_count, 1) > 0", *tests.values()])}) counted
        GROUP BY {grouped.removesuffix(", ")}),
    totals AS (
        SELECT {listed(q.keys)}{first}sum(observed) AS observed, sum(elapsed) AS elapsed,
            sum(CASE WHEN incident_id IS NULL THEN 0 ELSE observed END) AS down,
            count(DISTINCT incident_id) AS incidents,
            array_sort(array_distinct(filter({machines}, id -> id IS NOT NULL))) AS instance_ids,
            array_sort(filter(
                array_agg(CASE WHEN incident_id IS NOT NULL THEN {outage} END), line -> line IS NOT NULL
            )) AS outages
        FROM (
            SELECT *, row_number() OVER (
                PARTITION BY {listed(q.keys)}scope, line ORDER BY t0, node_id, instance_id, incident_id
            ) AS place
            FROM shares WHERE elapsed > 0 OR incident_id IS NOT NULL) numbered
        GROUP BY {listed(q.keys)}scope, line HAVING bool_or(is_chosen))
    SELECT {q.shown_keys}{listed(not_keys(q, [*_CITED, "node_id"]))}instance_ids,
        observed / {HOUR} AS expected_hours, down / {HOUR} AS down_hours,
        CAST(observed - down AS double) / nullif(observed, 0) AS uptime, incidents,
        CAST(observed AS double) / nullif(elapsed, 0) AS coverage, outages
    FROM totals ORDER BY {listed(q.keys)}uptime, cluster_name, node_id"""


def _long_spans(q: Question) -> str:
    """`long_spans`: `spans`, joined across midnights. A row for each node and day would be millions."""
    alike = listed(f'"{name}"' for name in [*q.cluster_traits(), *q.periods, "anchor"]) + "is_observed"
    in_order = f"OVER (PARTITION BY {alike} ORDER BY t0)"
    return f"""long_spans AS (
        SELECT {alike}, min(t0) AS t0, max(t1) AS t1 FROM (
            SELECT *, sum(is_first) {in_order} AS run
            FROM (SELECT *, CASE WHEN lag(t1) {in_order} = t0 THEN 0 ELSE 1 END AS is_first FROM spans) marked
        ) numbered GROUP BY {alike}, run)"""


def _stretches(q: Question) -> str:
    """`stretches`: a line's held time and its incidents, and with weight -1, the time that is both.

    A successor may arrive early, so its own time begins once the incident that it ends has closed.
    """
    of_a_node = f"{q.traits()}id AS node_id, instance_id, scope, cluster_id, dt, valid_from, valid_to"
    held = f"node_history WHERE {q.days} AND {HELD}"
    version = "scope, id, change_set"
    first_day = f"(SELECT min(dt) FROM cluster_history WHERE {q.days})"
    no_incident = listed([NO_TEXT] * 3)
    return f"""lines AS (
        SELECT scope, id AS node_id, first_node_id AS line,
            CASE WHEN id = node_id THEN {FIRST} ELSE coalesce(closed_at, {LAST}) END AS joined_at
        FROM (
            SELECT *, row_number() OVER (PARTITION BY scope, id ORDER BY opened_at, incident_id) AS place
            FROM ({intervals.NODES_OF_INCIDENTS}) involved) numbered
        WHERE place = 1),
    {intervals.outage_days(q, _OF_AN_INCIDENT)},
    stretches AS (
        SELECT {q.trait_columns()}{listed(_OF_AN_INCIDENT)}scope, cluster_id, dt, weight,
            coalesce(line, node_id) AS line, greatest(t0, coalesce(joined_at, t0)) AS t0, t1
        FROM (
            SELECT {q.trait_columns()}{listed(_OF_AN_INCIDENT)}scope, cluster_id, dt, t0, t1, 1 AS weight
            FROM outage_days
            UNION ALL
            SELECT {q.traits()}id, instance_id, {no_incident}scope, cluster_id, dt, valid_from, ended_at, 1
            FROM (
                SELECT * FROM {held} AND (valid_from = changed_at OR dt = {first_day})
            ) first_rows JOIN (
                SELECT {version}, max(valid_to) AS ended_at FROM node_history WHERE {q.days}
                GROUP BY {version}
            ) ends USING ({version})
            UNION ALL
            SELECT {q.trait_columns("n.")}n.node_id, n.instance_id, {no_incident}n.scope, n.cluster_id, n.dt,
                greatest(valid_from, t0), least(valid_to, t1), -1
            FROM (SELECT {of_a_node} FROM {held} AND state <> 'ready') n JOIN outage_days o
                ON o.scope = n.scope AND o.node_id = n.node_id AND o.dt = n.dt
                AND valid_from < t1 AND t0 < valid_to
        ) parts LEFT JOIN lines USING (scope, node_id)
        WHERE coalesce(joined_at, t0) < t1 OR t0 = t1)"""
