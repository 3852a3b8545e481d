"""The SQL of `reservations` and `upcoming`: capacity that is paid for, and the dates on which it changes."""

from gpufleet.history.reports import intervals, money
from gpufleet.history.reports.dialect import listed, matching
from gpufleet.history.reports.intervals import HOUR
from gpufleet.history.reports.listings import not_keys
from gpufleet.history.reports.question import FIRST, NO_TEXT, Question
from gpufleet.history.tables import text
from gpufleet.model.head import FRESH_INTERVALS
from gpufleet.model.kinds import RESERVATION
from gpufleet.model.snapshot import ENDS_EARLY_BY

OF_USERS = ("cluster", "group", "node")
"""A reservation has none of these itself. As filters, they choose those that such nodes use."""
_OWN = [
    "scope",
    "id",
    "name",
    "kind",
    "cloud",
    "account",
    "region",
    "reserved_nodes",
    "used_nodes",
    "ends_at",
]
_LENGTH = "date_diff('millisecond', s.t0, s.t1)"
_IDLE = "greatest(0, coalesce(reserved_nodes - used_nodes, 0))"
_IS_MEASURED = "gpu_count IS NOT NULL AND reserved_nodes IS NOT NULL AND used_nodes IS NOT NULL"


def reservations(q: Question) -> str:
    """One is paid for from its start to its end. Time before its first read counts as not observed."""
    q = q.needing("gpu_model", "purchase_option", "owner")
    kept, own = [*_OWN, *q.trait_names], _own_values(q)
    names = listed(f'"{name}"' for name in kept)
    late = round(FRESH_INTERVALS * q.settings.interval.total_seconds())
    rows = f"""SELECT {names}is_observed, greatest(p0, {q.since}) AS t0, least(p1, {q.end}) AS t1 FROM (
            SELECT {names}NOT is_covered AS is_observed, p0, p1
            FROM ({intervals.around_gaps("(SELECT * FROM paid WHERE t0 < t1)", "m.id", "scope, id")}) pieces
            UNION ALL
            SELECT {names}false, coalesce(starts_at, {FIRST}), least(t0, t1) FROM paid
            WHERE t0 = changed_at AND (event = 'sync.baseline'
                OR event = 'reservation.added' AND date_diff('second', starts_at, t0) > {late})
                OR t0 = (SELECT min(known_from) FROM baselines)) uncut"""
    rate, seen = money.rate(q, **own), "CASE WHEN is_observed THEN {} END"
    told = ("name", "cloud", "account", "region", "gpu_model", "owner")
    users = f"(SELECT * FROM node_history WHERE {q.days} AND valid_from < {q.until} AND {q.since} < valid_to)"
    clusters = f"cluster_history WHERE {q.days}"
    return f"""WITH paid AS (
        SELECT {_traits(q)}{listed(_OWN)}event, changed_at, starts_at,
            greatest(valid_from, coalesce(starts_at, valid_from)) AS t0,
            least(valid_to, coalesce(ends_at, valid_to)) AS t1
        FROM reservation_history
        WHERE {q.days} AND (state = 'active' OR state = 'scheduled' AND starts_at IS NOT NULL)),
    totals AS (
        SELECT {listed(q.keys)}id, {listed(f"max_by({name}, t0) AS {name}" for name in (*told, "ends_at"))}
            coalesce(sum({seen.format("gpu_count * reserved_nodes * length")}), 0) AS reserved,
            coalesce(sum({seen.format(f"gpu_count * {_IDLE} * length")}), 0) AS unused,
            sum({seen.format(money.amount("gpu_count", f"{_IDLE} * length", "rate"))}) AS wasted,
            bool_and(gpu_count IS NOT NULL AND reserved_nodes IS NOT NULL)
                AND max(t1) > {q.start} AS is_sized,
            bool_and({_IS_MEASURED} OR NOT is_observed) AND max(t1) > {q.start} AS is_measured,
            bool_and(rate IS NOT NULL OR {_IDLE} = 0 OR NOT is_observed) AS is_priced,
            sum(CASE WHEN is_observed THEN coalesce(reserved_nodes, 1) * length ELSE 0 END) AS observed,
            sum(coalesce(reserved_nodes, 1) * length) AS elapsed
        FROM (
            SELECT {q.key_columns(**own)}s.*, {_LENGTH} AS length, {rate} AS rate
            FROM ({intervals.in_periods(q, rows, [*kept, "is_observed"], priced=True)}) s
            WHERE coalesce(gpu_count, 1) > 0 AND {_allows(q, users, clusters)}) counted
        GROUP BY {listed(q.keys)}id)
    SELECT {q.shown_keys}id AS reservation_id, {listed(not_keys(q, told))}
        CASE WHEN is_sized THEN reserved END / {HOUR} AS reserved_gpu_hours,
        CASE WHEN is_measured THEN reserved - unused END / {HOUR} AS used_gpu_hours,
        CASE WHEN is_measured THEN unused END / {HOUR} AS unused_gpu_hours,
        {_idle_cost(q)} AS unused_cost,
        {money.currency(q)}, ends_at, CAST(observed AS double) / nullif(elapsed, 0) AS coverage
    FROM totals ORDER BY {listed(q.keys)}unused DESC, id"""


def upcoming(q: Question) -> str:
    """A reservation stands for the groups that end with it, by the rule of `PackedCluster.ends_with`."""
    q = q.needing("gpu_model", "machine_type", "purchase_option")
    clusters = listed(f"{value} AS {name}" for name, value in q.cluster_traits().items())
    in_cluster = (
        f"JOIN (SELECT {clusters}name FROM clusters) s ON s.scope = m.scope AND s.cluster_id = m.cluster_id"
    )
    rate = money.rate(q, **_own_values(q))
    to_come = f"""SELECT {q.trait_columns()}{listed(_OWN)}
        greatest({q.horizon}, coalesce(starts_at, {FIRST})) AS t0, ends_at AS t1 FROM plans"""
    nothing = f"{NO_TEXT}, {NO_TEXT}, CAST(NULL AS double), CAST(NULL AS double)"
    return f"""WITH present AS (
        SELECT {q.traits()}scope, cluster_id, id, reservation_id, maintenance_at, stale FROM nodes),
    ending AS (
        SELECT m.*, s.cloud, s.name AS cluster_name, {q.allows()} AS is_wanted FROM (
            SELECT {q.group_traits("coalesce(has_named, false)")}scope, cluster_id, id, capacity_ends_at,
                desired_nodes, held_gpus, used, stale
            FROM (SELECT *, name AS "group" FROM "groups" WHERE capacity_ends_at IS NOT NULL) g LEFT JOIN (
                SELECT scope, cluster_id, "group", sum(gpu_count) AS held_gpus,
                    {"bool_or(named)" if q.wanted.nodes else "false"} AS has_named,
                    array_agg(DISTINCT reservation_id) FILTER (WHERE reservation_id IS NOT NULL) AS used
                FROM present GROUP BY 1, 2, 3
            ) sizes USING (scope, cluster_id, "group")
        ) m {in_cluster}),
    plans AS (
        SELECT {_traits(q)}{listed(_OWN)}starts_at, stale FROM reservations
        WHERE ends_at IS NOT NULL AND state <> 'ended'),
    pairs AS (
        SELECT p.id, g.id AS group_id, g.cluster_name, g."group", g.is_wanted FROM plans p JOIN ending g
            ON g.scope = p.scope
            AND abs(date_diff('second', capacity_ends_at, ends_at)) <= {round(ENDS_EARLY_BY.total_seconds())}
            AND coalesce(contains(used, p.id), (g.machine_type IS NOT DISTINCT FROM p.machine_type))),
    costs AS (
        SELECT id, sum({money.amount("gpu_count", f"{_IDLE} * {_LENGTH}", rate)}) AS wasted,
            bool_and({_IS_MEASURED}) AS is_measured, bool_and({rate} IS NOT NULL OR {_IDLE} = 0) AS is_priced
        FROM ({intervals.in_periods(q, to_come, [*_OWN, *q.trait_names], priced=True)}) s
        GROUP BY id),
    due AS (
        SELECT ends_at AS due_at, 'capacity_ends' AS kind, cloud, cluster_name, user_group AS "group",
            {NO_TEXT} AS node_id, gpu_model, gpu_count * reserved_nodes AS gpus, stale,
            s.id AS reservation_id, name AS reservation_name,
            CASE WHEN {_IS_MEASURED} THEN gpu_count * {_IDLE} END AS idle_gpus, idle_cost
        FROM plans s LEFT JOIN (
            SELECT id, {_idle_cost(q)} AS idle_cost FROM costs
        ) c ON c.id = s.id LEFT JOIN (
            SELECT id, bool_or(is_wanted) AS is_wanted,
                CASE WHEN count(DISTINCT cluster_name) = 1 THEN max(cluster_name) END AS cluster_name,
                CASE WHEN count(*) = 1 THEN max("group") END AS user_group
            FROM pairs GROUP BY id
        ) users ON users.id = s.id
        WHERE is_wanted OR {_allows(q, "nodes", "clusters")}
        UNION ALL
        SELECT capacity_ends_at, 'capacity_ends', cloud, cluster_name, "group", {NO_TEXT}, gpu_model,
            coalesce(held_gpus, gpu_count * desired_nodes), stale, {nothing}
        FROM ending WHERE is_wanted AND id NOT IN (SELECT group_id FROM pairs)
        UNION ALL
        SELECT maintenance_at, 'maintenance', s.cloud, s.name, m."group", id, gpu_model, gpu_count, stale,
            {nothing}
        FROM present m {in_cluster} WHERE {q.allows()})
    SELECT *, {money.currency(q)} FROM due
    WHERE due_at >= {q.since if q.window else FIRST} AND due_at < {q.until}
    ORDER BY due_at, cloud, cluster_name, "group", node_id, reservation_id"""


def _traits(q: Question) -> str:
    """It is priced as a node that was bought as reserved."""
    lacking = {"group": NO_TEXT, "named": "false"}
    return q.traits(**lacking, purchase_option="'reserved'", gpu_count=q.gpus("gpus_per_node"))


def _own_values(q: Question) -> dict[str, str]:
    """A reservation is in no cluster, so it is both `m` and `s`."""
    return {name: f's."{name}"' for name in q.trait_names}


def _idle_cost(q: Question) -> str:
    is_whole = "is_measured AND is_priced" if q.settings.rates else "false"
    return money.if_whole(q, is_whole, money.shared_out(q, "wasted", "id"))


def _allows(q: Question, nodes: str, clusters: str) -> str:
    """`Filter.allows_reservation`, of `s`. The arguments say where its users' rows are."""
    tests = {name: test for name, test in q.tests(**_own_values(q)).items() if name not in OF_USERS}
    if q.wanted.kinds:
        tests["kind"] = matching(q.wanted.kinds, "s.kind", text(RESERVATION))
    if of_users := [test for name, test in q.tests().items() if name in OF_USERS]:
        tests["users"] = f"""s.id IN (
            SELECT reservation_id
            FROM (SELECT "group", {q.is_named()} AS named, cluster_id, reservation_id FROM {nodes} n) m
            JOIN (SELECT DISTINCT id AS cluster_id, name AS cluster, native_id FROM {clusters}) s
                ON s.cluster_id = m.cluster_id
            WHERE reservation_id IS NOT NULL AND {" AND ".join(of_users)})"""
    return " AND ".join(tests.values()) or "true"
