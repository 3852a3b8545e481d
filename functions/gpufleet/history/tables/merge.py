"""Each table as DuckDB SQL: its stored rows, brought up to date with what is uncompacted.

The compactor writes these results and a query reads them, so both see the same tables. Stored rows from
beyond the manifest's `compacted_through` are dropped and made again, which makes merging safe to repeat.
"""

from collections.abc import Sequence
from datetime import date

from gpufleet.history import tables
from gpufleet.history.tables import INTEGER, JSON, PARTITION, TEXT, TIME, Columns, Table, text, timestamp
from gpufleet.history.tables.database import Database, path_literal
from gpufleet.history.tables.manifest import Manifest
from gpufleet.history.tables.uncompacted import COMPACTED_THROUGH, STALE, Uncompacted
from gpufleet.support.times import DAY, days_between, midnight

_FOREVER = "TIMESTAMP '9999-12-31'"
ALWAYS_CURRENT = (tables.CLUSTERS, tables.GROUPS, tables.NODES, tables.RESERVATIONS, tables.SCOPES)
"""These are written only by a compaction that catches up."""
_HISTORY_BEHIND = {
    tables.CLUSTERS.name: (tables.CLUSTER_HISTORY, "id"),
    tables.GROUPS.name: (tables.GROUP_HISTORY, "cluster_id"),
    tables.NODES.name: (tables.NODE_HISTORY, "cluster_id"),
}
"""For each current table, where its rows come from and which column names their cluster."""


class Merge:
    def __init__(
        self, database: Database, manifest: Manifest, uncompacted: Uncompacted, last_day: date
    ) -> None:
        self._database, self._manifest, self._uncompacted = database, manifest, uncompacted
        self._loaded: set[str] = set()
        last_day = max(last_day, manifest.last_day or last_day, uncompacted.kept_from or last_day)
        first_day = min([manifest.first_day or last_day, *uncompacted.first_days.values()])
        self.days = days_between(max(first_day, uncompacted.kept_from or first_day), last_day)
        """Every day that the tables have once merged."""
        self._floor = timestamp(midnight(uncompacted.kept_from or date.min))

    def changed_days(self, table: Table) -> list[date]:
        since = self._uncompacted.first_days.get(table.name, date.max)
        return [day for day in self.days if day >= since or not self._manifest.has_day(day)]

    def select(self, table: Table, days: Sequence[date] | None = None) -> str:
        """The whole table, or some days of a daily one."""
        if table.daily:
            rows = self._daily(table, self.days if days is None else days)
        elif table.name in _HISTORY_BEHIND:
            rows = self._current(*_HISTORY_BEHIND[table.name])
        else:
            rows = {
                tables.RESERVATIONS.name: self._reservations,
                tables.INCIDENTS.name: self._incidents,
                tables.ALERTS.name: self._alerts,
                tables.GAPS.name: self._gaps,
                tables.BASELINES.name: self._baselines,
                tables.SCOPES.name: self._scopes,
            }[table.name]()
        return f"SELECT {_names(table)} FROM ({rows})"

    def is_damaged(self, column: str = "scope") -> str:
        """An SQL condition. A damaged scope's stored rows are kept as they are."""
        scopes = ", ".join(map(text, self._uncompacted.damaged))
        return f"({column} IN ({scopes}))" if scopes else "false"

    def _daily(self, table: Table, days: Sequence[date]) -> str:
        changed = set(self.changed_days(table))
        parts = [f"SELECT *, '' AS {PARTITION} FROM ({_nothing(table.columns)})"]
        if unchanged := [day for day in days if day not in changed]:
            parts.append(f"FROM {self._stored_days(table, unchanged)}")
        if merged := [day for day in days if day in changed]:
            parts.append(self._events(merged) if table is tables.EVENTS else self._history(table, merged))
        return _union(parts)

    def _history(self, table: Table, days: list[date]) -> str:
        new, last = self._new(table), self._manifest.last_day
        earlier = [f"FROM ({_nothing(table.columns)})"]
        if stored := [day for day in days if self._manifest.has_day(day)]:
            earlier.append(f"SELECT * EXCLUDE ({PARTITION}) FROM {self._stored_days(table, stored)}")
        if last and days[-1] > last:
            end = timestamp(midnight(last + DAY))
            earlier.append(
                f"""SELECT * EXCLUDE ({PARTITION}) REPLACE ({end} AS valid_from, {_FOREVER} AS valid_to)
                FROM {self._stored_days(table, [last])} WHERE valid_to = {end}"""
            )
        starts = ", ".join(timestamp(midnight(day)) for day in days)
        return f"""
            SELECT versions.* REPLACE (
                greatest(valid_from, day) AS valid_from, least(valid_to, day + INTERVAL 1 DAY) AS valid_to
            ), strftime(day, '%Y-%m-%d') AS {PARTITION}
            FROM (
                SELECT earlier.* REPLACE (least(valid_to, ended) AS valid_to)
                FROM ({self._compacted(f"({_union(earlier)})")}) earlier
                LEFT JOIN (SELECT scope, id, min(changed_at) AS ended FROM {new} GROUP BY ALL)
                    USING (scope, id)
                UNION ALL BY NAME
                SELECT * REPLACE (
                    changed_at AS valid_from,
                    lead(changed_at, 1, {_FOREVER}) OVER (PARTITION BY scope, id ORDER BY change_set)
                        AS valid_to
                ) FROM {new} QUALIFY event NOT LIKE '%.removed'
            ) versions
            JOIN (SELECT unnest([{starts}]) AS day) ON valid_from < day + INTERVAL 1 DAY AND day < valid_to
            WHERE valid_from < valid_to"""

    def _events(self, days: list[date]) -> str:
        parts = [
            f"""SELECT *, strftime(time, '%Y-%m-%d') AS {PARTITION} FROM {self._new(tables.EVENTS)}
            WHERE CAST(time AS DATE) IN ({", ".join(f"DATE {text(day)}" for day in days)})"""
        ]
        if stored := [day for day in days if self._manifest.has_day(day)]:
            parts.append(self._compacted(self._stored_days(tables.EVENTS, stored)))
        return _union(parts)

    def _current(self, history: Table, cluster_column: str) -> str:
        today = self.days[-1]
        stale = self._load(STALE, {"scope": TEXT, "cluster_id": TEXT})
        return f"""
            SELECT h.*, s.scope IS NOT NULL OR {self.is_damaged("h.scope")} AS stale
            FROM ({self._daily(history, [today])}) h
            LEFT JOIN {stale} s ON s.scope = h.scope AND s.cluster_id = h.{cluster_column}
            WHERE valid_to = {timestamp(midnight(today + DAY))}"""

    def _reservations(self) -> str:
        state = f"CASE WHEN ends_at <= {timestamp(self._uncompacted.horizon)} THEN 'ended' ELSE state END"
        return f"SELECT * REPLACE ({state} AS state) FROM ({self._current(tables.RESERVATION_HISTORY, 'id')})"

    def _incidents(self) -> str:
        """The latest word on each, with the machine as it was when the incident opened."""
        table = tables.INCIDENTS
        kept = "".join(f"first({c}) OVER opening AS {c}, " for c in ("region", *tables.LOST_MACHINE))
        return f"""
            WITH RECURSIVE latest AS (
                SELECT * EXCLUDE (first_node_id) REPLACE ({kept}
                    list_sort(list_distinct(flatten(list(successor_ids) OVER (PARTITION BY incident_id))))
                        AS successor_ids)
                FROM (SELECT *, 0 AS age FROM {self._stored(table)} UNION ALL BY NAME
                    SELECT *, change_set AS age FROM {self._new(table)})
                WINDOW opening AS (PARTITION BY incident_id ORDER BY age)
                QUALIFY row_number() OVER (PARTITION BY incident_id ORDER BY change_set DESC) = 1
                    AND (opened_at >= {self._floor} OR coalesce(closed_at, {_FOREVER}) > {self._floor})),
            parents AS (
                SELECT i.incident_id, arg_min(p.incident_id, (p.opened_at, p.incident_id)) AS parent
                FROM latest i JOIN (
                    SELECT scope, incident_id, opened_at, unnest(successor_ids) AS node_id FROM latest
                ) p ON p.scope = i.scope AND p.node_id = i.node_id AND p.opened_at < i.opened_at
                GROUP BY ALL),
            lines AS (
                SELECT incident_id, node_id AS first_node_id FROM latest ANTI JOIN parents USING (incident_id)
                UNION ALL
                SELECT p.incident_id, l.first_node_id FROM parents p JOIN lines l ON l.incident_id = p.parent)
            FROM latest JOIN lines USING (incident_id)"""

    def _alerts(self) -> str:
        """An alert's event, its resolution and its head each give some columns, and they do not disagree."""
        table = tables.ALERTS
        columns = (f'max("{name}") AS "{name}"' for name in table.columns if name != "alert_id")
        return f"""
            FROM (
                SELECT alert_id, {", ".join(columns)}
                FROM ({_union([f"FROM {self._stored(table)}", f"FROM {self._new(table)}"])}) GROUP BY alert_id
            ) WHERE raised_at IS NOT NULL AND coalesce(resolved_at, {_FOREVER}) > {self._floor}"""

    def _gaps(self) -> str:
        stored, new = self._stored(tables.GAPS), self._new(tables.GAPS)
        parts = [self._compacted(stored), f"FROM {new}"]
        if not self._uncompacted.is_whole:
            # The heads are far ahead, so what was open stays open until it ends.
            parts.append(
                f"""SELECT s.* FROM {stored} s ANTI JOIN {new} n
                ON n.scope = s.scope AND n.cluster_id IS NOT DISTINCT FROM s.cluster_id
                WHERE s.ended_at IS NULL"""
            )
        elif self._uncompacted.damaged:
            # What a damaged scope last held is carried from day to day, and must not count as observed.
            parts.append(
                f"""SELECT scope, cluster_id, min(started_at) AS started_at FROM (
                    SELECT scope, cluster_id, started_at FROM {stored} WHERE ended_at IS NULL UNION ALL
                    SELECT scope, id, as_of FROM (
                        SELECT scope, id FROM {self._stored(tables.CLUSTERS)} UNION ALL
                        SELECT scope, id FROM {self._stored(tables.RESERVATIONS)} WHERE state != 'ended'
                    ) c JOIN {self._stored(tables.SCOPES)} s USING (scope)
                ) WHERE {self.is_damaged()} GROUP BY ALL"""
            )
        return f"""
            SELECT * REPLACE (greatest(started_at, {self._floor}) AS started_at) FROM ({_union(parts)})
            WHERE coalesce(ended_at, {_FOREVER}) > {self._floor}"""

    def _baselines(self) -> str:
        """A row that has not ended comes from a head, each time anew."""
        table, ended = tables.BASELINES, "coalesce(known_from, listed_until)"
        rows = _union([f"FROM {self._stored(table)} WHERE {ended} IS NOT NULL", f"FROM {self._new(table)}"])
        parts = [
            f"FROM ({rows}) WHERE coalesce({ended}, {_FOREVER}) > {self._floor}",
            f"""SELECT * REPLACE ({self._floor} AS known_from) FROM ({rows})
            WHERE cluster_id IS NULL AND known_from <= {self._floor}""",
        ]
        if self._uncompacted.kept_from == self.days[0]:
            parts.append(
                f"""SELECT scope, cloud, account, region, id AS cluster_id, name AS cluster_name,
                    valid_from AS known_from
                FROM ({self._daily(tables.CLUSTER_HISTORY, self.days[:1])})
                WHERE valid_from = {self._floor}"""
            )
        return f"SELECT DISTINCT * FROM ({_union(parts)})"

    def _scopes(self) -> str:
        parts = [f"FROM {self._new(tables.SCOPES)}"]
        if self._uncompacted.damaged:
            parts.append(
                f"""SELECT * REPLACE ('damaged; run gpufleet repair' AS error)
                FROM {self._stored(tables.SCOPES)} WHERE {self.is_damaged()}"""
            )
        return _union(parts)

    def _compacted(self, rows: str) -> str:
        through = self._load(COMPACTED_THROUGH, {"scope": TEXT, "change_set": INTEGER})
        return f"""SELECT r.* FROM {rows} r JOIN {through} m
            ON m.scope = r.scope AND r.change_set <= m.change_set"""

    def _stored(self, table: Table) -> str:
        if self._manifest.last_day is None or (table in ALWAYS_CURRENT and not self._manifest.has_current):
            return f"({_nothing(table.columns)})"
        return self._database.parquet([table.key()])

    def _stored_days(self, table: Table, days: Sequence[date]) -> str:
        last = self._manifest.last_day
        if last in days:
            # This day is copied, as a compaction may replace it in mid-query.
            self._database.parquet([table.key(last)])
        files = self._database.parquet([table.key(day) for day in days], settled=True)
        day = f"substr(filename, -{len('2027-01-02/data.parquet')}, 10)"
        return f"(SELECT *, {day} AS {PARTITION} FROM {files})"

    def _new(self, table: Table) -> str:
        return self._load(table.name, table.columns)

    def _load(self, name: str, columns: Columns) -> str:
        """The name of a table that holds one file of uncompacted rows."""
        if name not in self._loaded:
            rows, file = _nothing(columns), self._uncompacted.file(name)
            if file.exists():
                types = ", ".join(f"{text(column)}: {text(type.duckdb)}" for column, type in columns.items())
                forms = {TIME: """date_trunc('millisecond', "{}")""", JSON: 'CAST("{}" AS VARCHAR)'}
                values = (forms.get(t, '"{}"').format(c) + f' AS "{c}"' for c, t in columns.items())
                rows = f"""SELECT {", ".join(values)} FROM read_json(
                    {path_literal(file)}, format = 'newline_delimited', columns = {{{types}}},
                    hive_partitioning = false)"""
            self._database.connection.execute(
                f"CREATE SCHEMA IF NOT EXISTS uncompacted; CREATE TABLE uncompacted.{name} AS {rows}"
            )
            self._loaded.add(name)
        return f"uncompacted.{name}"


def _names(table: Table) -> str:
    return ", ".join(f'"{name}"' for name in (*table.columns, *[PARTITION] * table.daily))


def _nothing(columns: Columns) -> str:
    nulls = (f'CAST(NULL AS {(TEXT if t == JSON else t).duckdb}) AS "{name}"' for name, t in columns.items())
    return f"SELECT {', '.join(nulls)} WHERE false"


def _union(parts: Sequence[str]) -> str:
    return " UNION ALL BY NAME ".join(f"({part})" for part in parts)
