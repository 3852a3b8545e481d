"""The SQL of the reports and views that list things."""

from collections.abc import Iterable

from gpufleet.history.reports import intervals
from gpufleet.history.reports.dialect import label_value, listed
from gpufleet.history.reports.intervals import HELD, HOUR
from gpufleet.history.reports.question import LAST, Question

_OF_AN_INCIDENT = [
    *("incident_id", "kind", "cloud", "account", "region", "cluster_name", "node_id", "instance_id"),
    *("replacement_instance_id", "physical_host_id", "reason", "opened_at", "closed_at", "repair_minutes"),
]
_WITHIN_GAPS = f"""JOIN gaps g ON g.scope = m.scope AND g.cluster_id = m.cluster_id
            AND g.started_at < m.t1 AND m.t0 < coalesce(g.ended_at, {LAST})"""
_GAP_LENGTH = """sum(date_diff(
            'millisecond', greatest(m.t0, g.started_at), least(m.t1, coalesce(g.ended_at, m.t1))))"""


def incidents(q: Question) -> str:
    columns = [
        "incident_id",
        "kind",
        "cloud",
        "cluster_name",
        "node_id",
        "instance_id",
        "replacement_instance_id",
        "reason",
    ]
    return f"""WITH {_costed_outages(q)}
    SELECT {q.shown_keys.replace('AS "kind"', "AS cluster_kind")}{listed(not_keys(q, columns, "kind"))}
        opened_at, closed_at, repair_minutes, lost_gpu_hours
    FROM costed ORDER BY {listed(q.keys)}opened_at, node_id, incident_id"""


def repeat_offenders(q: Question) -> str:
    """A host where the cloud names one, since a bad host outlives its nodes; else a node."""
    latest = not_keys(q, ("cloud", "cluster_name", "node_id", "physical_host_id"))
    return f"""WITH {_costed_outages(q)},
    numbered AS (
        SELECT *, row_number() OVER (ORDER BY opened_at, node_id, incident_id) AS place
        FROM costed WHERE t0 = opened_at)
    SELECT {q.shown_keys}{listed(f"max_by({column}, place) AS {column}" for column in latest)}
        count(*) AS incidents, count(DISTINCT instance_id) AS machines, sum(lost_gpu_hours) AS lost_gpu_hours,
        max(opened_at) AS last_opened_at,
        max_by(reason, CASE WHEN reason IS NOT NULL THEN place END) AS last_reason
    FROM numbered GROUP BY {listed(q.keys)}scope, coalesce(physical_host_id, node_id)
    HAVING count(*) > 1 ORDER BY {listed(q.keys)}count(*) DESC, max(place) DESC"""


def group_readiness(q: Question) -> str:
    q = q.needing("gpu_model")
    return f"""WITH {intervals.held_nodes(q)},
    {intervals.levels(q)}
    SELECT * FROM (
        SELECT scope, cloud, cluster_id, cluster_name, "group", gpu_model, gpu_count AS gpus_per_node,
            desired_nodes, ready_nodes, t0 AS valid_from, least(t1, {q.end}) AS valid_to, dt
        FROM levels) clipped
    WHERE valid_from < valid_to"""


def node_hours(q: Question) -> str:
    """A label's key is there in lower case, and a node's own as it was written too."""
    keys = "array_distinct(transform(map_keys(labels), written -> lower(trim(written))))"
    folded = f"map_from_entries(transform({keys}, folded -> ROW(folded, {label_value('folded')})))"
    columns = 'id, cloud, account, region, cluster_name, "group", state, machine_type, purchase_option'
    return f"""WITH versions AS (
        SELECT n.scope, n.cluster_id, n.dt, {columns}, gpu_model, gpu_count, held,
            coalesce(n.owner, c.owner) AS owner, map_concat(c.labels, n.labels) AS labels,
            greatest(n.valid_from, c.valid_from) AS t0, least(n.valid_to, c.valid_to, {q.end}) AS t1
        FROM (
            SELECT scope, cluster_id, dt, {columns}, {q.gpu_model} AS gpu_model, {q.gpus()} AS gpu_count,
                {HELD} AS held, {q.owner} AS owner, map_concat(labels, {folded}) AS labels,
                valid_from, valid_to
            FROM node_history
        ) n JOIN (
            SELECT scope, id AS cluster_id, dt, {q.owner} AS owner, {folded} AS labels, valid_from, valid_to
            FROM cluster_history
        ) c ON c.scope = n.scope AND c.cluster_id = n.cluster_id AND c.dt = n.dt
            AND c.valid_from < n.valid_to AND n.valid_from < c.valid_to),
    unobserved AS (
        SELECT m.scope, m.cluster_id, m.dt, m.t0, m.t1, {_GAP_LENGTH} AS length
        FROM (SELECT DISTINCT scope, cluster_id, dt, t0, t1 FROM versions) m {_WITHIN_GAPS}
        GROUP BY 1, 2, 3, 4, 5)
    SELECT scope, id, cloud, account, region, cluster_id, cluster_name, "group", state, machine_type,
        gpu_model, gpu_count, purchase_option, owner, labels, held, t0 AS valid_from, t1 AS valid_to,
        (date_diff('millisecond', t0, t1) - coalesce(length, 0)) / {HOUR} AS observed_hours, dt
    FROM versions LEFT JOIN unobserved USING (scope, cluster_id, dt, t0, t1) WHERE t0 < t1"""


def outages(q: Question) -> str:
    """`outages`, from `lives`: the wanted incidents with their keys, once in each period that they touch."""
    kept = [*_OF_AN_INCIDENT, *q.trait_names, "scope", "cluster_id"]
    rows = intervals.in_periods(q, intervals.incidents_within(q, _OF_AN_INCIDENT), kept, keep_moments=True)
    # An incident may outlive its cluster, if its node has moved.
    own = {name: f'm."{name}"' for name in ("cloud", "account", "region", "cluster_id", *q.periods)}
    own["cluster"] = "coalesce(s.cluster, m.cluster_name, m.cluster_id)"
    return f"""outages AS (
        SELECT {q.key_columns(**own)}m.* FROM ({rows}) m LEFT JOIN lives s
            ON s.scope = m.scope AND s.cluster_id = m.cluster_id
            AND s.dt = CAST(CAST(m.t0 AS date) AS varchar) AND s.t0 <= m.t0 AND m.t0 < s.t1
        WHERE {q.allows(**own)})"""


def not_keys(q: Question, columns: Iterable[str], but: str = "") -> list[str]:
    """A column that the report is split by comes first, and only once."""
    return [f'"{column}"' for column in columns if column not in q.by or column == but]


def _costed_outages(q: Question) -> str:
    """`costed`: `outages`, with the observed GPU-hours that each has lost."""
    return f"""{intervals.lives(q)},
    {outages(q)},
    unobserved AS (
        SELECT m.incident_id AS id, m.t0 AS since, {_GAP_LENGTH} AS length
        FROM outages m {_WITHIN_GAPS} GROUP BY 1, 2),
    costed AS (
        SELECT outages.*,
            gpu_count * (date_diff('millisecond', t0, t1) - coalesce(length, 0)) / {HOUR} AS lost_gpu_hours
        FROM outages LEFT JOIN unobserved ON id = incident_id AND since = t0)"""
