"""The SQL of the reports and views that list things. One text runs on both Athena and DuckDB."""

from gpufleet.history.reports.figures import HELD, HOUR, opened, readiness
from gpufleet.history.reports.question import Question


def incidents(q: Question) -> str:
    cloud = "" if "cloud" in q.by else "cloud, "
    return f"""WITH {_outages(q)}
    SELECT {q.shown_keys}incident_id, kind, {cloud}cluster_name, node_id, instance_id,
        replacement_instance_id, reason, opened_at, closed_at, repair_minutes, lost_gpu_hours
    FROM outages ORDER BY {", ".join([*q.keys, "opened_at", "node_id", "incident_id"])}"""


def repeat_offenders(q: Question) -> str:
    """A host where the cloud names one, since a bad host outlives its nodes; else a node."""
    latest = [c for c in ("cloud", "cluster_name", "node_id", "physical_host_id") if c not in q.by]
    return f"""WITH {_outages(q)},
    numbered AS (SELECT *, row_number() OVER (ORDER BY opened_at, node_id, incident_id) AS place FROM outages)
    SELECT {q.shown_keys}{", ".join(f"max_by({column}, place) AS {column}" for column in latest)},
        count(*) AS incidents, count(DISTINCT instance_id) AS machines, sum(lost_gpu_hours) AS lost_gpu_hours,
        max(opened_at) AS last_opened_at,
        max_by(reason, CASE WHEN reason IS NOT NULL THEN place END) AS last_reason
    FROM numbered GROUP BY {", ".join([*q.keys, "scope", "coalesce(physical_host_id, node_id)"])}
    HAVING count(*) > 1 ORDER BY {", ".join([*q.keys, "count(*) DESC", "max(place) DESC"])}"""


def upcoming(q: Question) -> str:
    return f"""SELECT * FROM (
        SELECT capacity_ends_at AS due_at, 'capacity_ends' AS kind, cloud, cluster_name, name AS "group",
            CAST(NULL AS varchar) AS node_id, gpu_model,
            coalesce(present.gpus, gpus_per_node * desired_nodes) AS gpus, stale
        FROM "groups" g LEFT JOIN (
            SELECT scope, cluster_id, "group", sum(gpu_count) AS gpus FROM nodes GROUP BY 1, 2, 3
        ) present ON present.scope = g.scope AND present.cluster_id = g.cluster_id
            AND present."group" = g.name
        UNION ALL
        SELECT maintenance_at, 'maintenance', cloud, cluster_name, "group", id, gpu_model, gpu_count, stale
        FROM nodes) due
    WHERE due_at >= {q.since} AND due_at < {q.until} ORDER BY due_at, cloud, cluster_name, "group", node_id"""


def group_readiness(q: Question) -> str:
    return f"""WITH {readiness(q)}
    SELECT * FROM (
        SELECT scope, cloud, cluster_id, cluster_name, "group", gpu_model, gpus_per_node, desired_nodes,
            ready_nodes, t0 AS valid_from, least(t1, {q.horizon}) AS valid_to, day AS dt
        FROM readiness) intervals
    WHERE valid_from < valid_to"""


def node_hours(q: Question) -> str:
    columns = """scope, id, cloud, account, region, cluster_id, cluster_name, "group", state, machine_type,
        gpu_model, gpu_count, purchase_option, owner, labels"""
    return f"""WITH versions AS (
        SELECT {columns}, {HELD} AS held, dt, valid_from AS t0, least(valid_to, {q.horizon}) AS t1
        FROM node_history),
    unobserved AS (
        SELECT m.scope, m.cluster_id, m.dt, m.t0, m.t1, {_GAP_LENGTH} AS length
        FROM (SELECT DISTINCT scope, cluster_id, dt, t0, t1 FROM versions) m {_WITHIN_GAPS}
        GROUP BY 1, 2, 3, 4, 5)
    SELECT {columns}, held, t0 AS valid_from, t1 AS valid_to,
        (date_diff('millisecond', t0, t1) - coalesce(length, 0)) / {HOUR} AS observed_hours, dt
    FROM versions LEFT JOIN unobserved USING (scope, cluster_id, dt, t0, t1) WHERE t0 < t1"""


_WITHIN_GAPS = """JOIN gaps g ON g.scope = m.scope AND g.cluster_id = m.cluster_id
            AND g.started_at < m.t1 AND m.t0 < coalesce(g.ended_at, TIMESTAMP '9999-01-01 00:00:00')"""
_GAP_LENGTH = """sum(date_diff(
            'millisecond', greatest(m.t0, g.started_at), least(m.t1, coalesce(g.ended_at, m.t1))))"""


def _outages(q: Question) -> str:
    """`outages`: the window's incidents, with the observed GPU-hours that each has cost so far."""
    return f"""{opened(q)},
    lasting AS (
        SELECT *, opened_at AS t0, coalesce(closed_at, greatest(opened_at, {q.horizon})) AS t1 FROM opened),
    unobserved AS (
        SELECT m.incident_id AS id, {_GAP_LENGTH} AS length FROM lasting m {_WITHIN_GAPS} GROUP BY 1),
    outages AS (
        SELECT lasting.*,
            gpu_count * (date_diff('millisecond', t0, t1) - coalesce(length, 0)) / {HOUR} AS lost_gpu_hours
        FROM lasting LEFT JOIN unobserved ON id = incident_id)"""
