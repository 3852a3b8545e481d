"""Questions about the past. Answers include the latest sync, and need only read access to the store."""

import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, date, datetime, timedelta
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

from gpufleet.config.history import HistorySettings
from gpufleet.errors import DamageError, PartialAnswerError, UsageError
from gpufleet.history.reports import REPORTS, report_name, report_query, views
from gpufleet.history.reports.question import Window, encodable
from gpufleet.history.tables import timestamp
from gpufleet.history.tables.manifest import Manifest, TablesDamageError, load_manifest
from gpufleet.history.tables.uncompacted import horizon_of
from gpufleet.model.change_set import FORMAT
from gpufleet.model.head import Head
from gpufleet.model.snapshot import Contents, PackedCluster, Snapshot
from gpufleet.reconcile.diff import Difference, compare
from gpufleet.store.chain import ChainReader
from gpufleet.store.damage import Damage
from gpufleet.store.ledger import Ledger
from gpufleet.support.config_table import parse_duration
from gpufleet.support.times import DAY, DEFAULT_WINDOW, When, midnight, parse_time, parse_window
from gpufleet_schemas import Cluster, Group, Node

if TYPE_CHECKING:
    from gpufleet.history.reports.reading import Reading

__all__ = ["REPORTS", "History"]

R = TypeVar("R")
Rows = list[dict[str, Any]]

_CLOCKS_DIFFER_BY = timedelta(minutes=1)
_LATEST = datetime.max.replace(tzinfo=UTC) - DEFAULT_WINDOW
_WITH_DOMAIN = re.compile(r"([A-Za-z][\w-]*)\.[\w.-]+")
# The names of `model.names.names_of`.
_IS_MATCH = """(lower($1) IN (lower(id), lower(alias_id), lower(name), lower(instance_id), lower(private_ip),
        lower(hostname), lower(split_part(hostname, '.', 1)))
    OR starts_with(instance_id, 'i-')
        AND lower($1) IN ('hyperpod-' || instance_id, 'ip-' || replace(private_ip, '.', '-')))"""
_LIFE = f"""
    SELECT min(changed_at) AS valid_from, nullif(max(valid_to), {{end}}) AS valid_to, event, cloud,
        cluster_name, "group", name, state, state_reason, instance_id, hostname, private_ip, owner, id,
        coalesce(bool_or({_IS_MATCH}), false) AS matches
    FROM node_history WHERE id IN (SELECT id FROM node_history WHERE {_IS_MATCH})
    GROUP BY scope, id, change_set, event, cloud, cluster_name, "group", name, state, state_reason,
        instance_id, hostname, private_ip, owner
    ORDER BY min(min(changed_at)) OVER (PARTITION BY id), id, 1"""


class History:
    """The store as it is when first asked. Make another to see later syncs."""

    def __init__(self, ledger: Ledger, settings: HistorySettings, now: datetime) -> None:
        self._ledger, self._settings, self._now = ledger, settings, now
        self._damage, self._has_tables, self._refuses_partial = Damage(), True, True

    def gathered(self, ask: Callable[[], R]) -> R:
        """For an answer that is made of several: `PartialAnswerError` comes only once it is complete."""
        self._refuses_partial = False
        try:
            return self._damage.checked(ask())
        finally:
            self._refuses_partial = True

    def at(self, time: When) -> list[tuple[PackedCluster, bool]]:
        """Each cluster as last known at a time, and whether it was stale then."""
        scopes = self.contents_at(time)
        return self._checked(
            [(held, id in stale) for _, (snapshot, _), stale in scopes for id, held in snapshot.items()]
        )

    def contents_at(self, time: When) -> list[tuple[str, Contents, set[str]]]:
        """Each scope, what it was last known to hold at a time, and the ids of what was stale then."""
        moment = parse_time(time, self._now)
        if moment - _CLOCKS_DIFFER_BY > self._horizon:
            raise UsageError(
                f"{moment:%Y-%m-%d %H:%M} UTC is in the future; it is now {self._now:%Y-%m-%d %H:%M} UTC"
            )
        found = [
            (head, held, {id: self._stale_by_head(head, id, moment) for id in chain(*held)})
            for head, held in self._contents(moment)
        ]
        in_gap = self._in_ended_gap(moment) if any(None in each[2].values() for each in found) else set()
        return [
            (scope, held, {id for id, v in verdicts.items() if v or (v is None and (scope, id) in in_gap)})
            for head, held, verdicts in found
            if (scope := head.scope) not in self._damage.found
        ]

    def diff(self, t1: When, t2: When) -> Rows:
        """A row for each record that differs between two times."""
        before, after = map(self._snapshots, parse_window(t1, t2, self._now))
        earlier = {head.scope: snapshot for head, snapshot in before}
        return self._checked([row for head, new in after for row in _diff_rows(earlier[head.scope], new)])

    def find(self, text: str) -> Rows:
        """Each version of each node that ever had this id, name, instance id, hostname or IP."""
        if not text.strip():
            raise UsageError("give a node's id, name, instance id, hostname or IP address to find")
        last_day = max(self._horizon.date(), self._state[0].last_day or self._horizon.date())
        sql = _LIFE.format(end=timestamp(midnight(last_day + DAY)))
        rows = self._rows(sql, [encodable(text.strip())])
        if not rows and (host := _WITH_DOMAIN.fullmatch(text.strip())):
            # Some clouds give a hostname without its domain. One with another domain is another machine.
            rows = self._rows(sql, [host[1]])
            found = {row["id"] for row in rows if row["matches"] and "." not in (row["hostname"] or "")}
            rows = [row for row in rows if row["id"] in found]
        return self._checked(rows)

    def report(
        self, name: str, since: When | None = None, until: When | None = None, by: Iterable[str] | str = ()
    ) -> Rows:
        """The window defaults to the last 30 days; for `upcoming`, to the next 30."""
        is_ahead = report_name(name) == "upcoming"
        start, end = self._window_ahead(since, until) if is_ahead else parse_window(since, until, self._now)
        if until is None and not is_ahead:
            end = max(end, self._horizon) + timedelta(milliseconds=1)  # A sync at this very moment counts.
        query = report_query(name, Window(start, end, self._horizon), by or (), self._settings.rates)
        rows = self._rows(query.for_duckdb, query.parameters, start.date(), end.date())
        return self._checked([dict(zip(query.columns, row.values(), strict=True)) for row in rows])

    def sql(self, query: str, first: date = date.min, last: date = date.max) -> Rows:
        """One SELECT in DuckDB's dialect, on the tables and views. It cannot reach files or the network.

        Daily tables hold only the days from `first` to `last`, so no others are fetched.
        """
        rows: Rows = []
        with suppress(PartialAnswerError):  # It is raised again, with the rows.
            rows += self.stream_sql(query, first, last)
        return self._checked(rows)

    def stream_sql(
        self, query: str, first: date = date.min, last: date = date.max
    ) -> Generator[dict[str, Any], None, None]:
        """The rows of `sql`, a few at a time. Close it if you stop early, since it holds scratch files."""
        sql, known = encodable(query), views(self._settings.rates)
        yield from self._read(lambda reading: reading.answer_user(sql, known, first, last))
        self._checked(None)

    def _checked(self, answer: R) -> R:
        return self._damage.checked(answer) if self._refuses_partial else answer

    def _rows(
        self, sql: str, parameters: Sequence[str] = (), first: date = date.min, last: date = date.max
    ) -> Rows:
        def ask(reading: "Reading") -> Rows:
            reading.declare_tables(sql, first, last)
            return reading.database.rows(sql, parameters)

        return list(self._read(ask))

    def _read(self, ask: Callable[["Reading"], Iterable[R]]) -> Iterator[R]:
        """If the tables prove damaged before any row has been given, the change sets alone answer."""
        may_start_again = self._has_tables
        try:
            with self._reading() as reading:
                for row in ask(reading):
                    may_start_again = False
                    yield row
        except TablesDamageError as error:
            if not may_start_again:
                raise
            self._damage.found["tables"], self._has_tables = str(error), False
            yield from self._read(ask)

    @cached_property
    def _state(self) -> tuple[Manifest, list[Head]]:
        try:
            manifest = load_manifest(self._ledger.objects)[0]
        except DamageError as error:
            self._damage.found["tables"], manifest = str(error), Manifest(format=FORMAT)
        heads = self._ledger.sound_heads(self._damage)
        return manifest.without_wrong_times(heads, horizon_of(heads, self._now)), heads

    @property
    def _horizon(self) -> datetime:
        return horizon_of(self._state[1], self._now)

    @contextmanager
    def _reading(self) -> Iterator["Reading"]:
        from gpufleet.history.reports.reading import open_reading  # DuckDB is slow to import.

        manifest, heads = self._state
        manifest = manifest if self._has_tables else manifest.emptied()
        with open_reading(self._ledger, manifest, heads, self._horizon, self._damage) as reading:
            yield reading

    def _snapshots(self, moment: datetime) -> list[tuple[Head, Snapshot]]:
        return [(head, held.snapshot) for head, held in self._contents(moment)]

    def _contents(self, moment: datetime) -> list[tuple[Head, Contents]]:
        manifest, heads = self._state
        if manifest.kept_from and moment.date() < manifest.kept_from:
            raise UsageError(f"retention has deleted the history before {manifest.kept_from} 00:00 UTC")
        sound = [head for head in heads if head.scope not in self._damage.found]
        return self._damage.each(
            lambda head: (head, ChainReader(self._ledger, head).contents_at(moment)), sound
        )

    def _stale_by_head(self, head: Head, id: str, moment: datetime) -> bool | None:
        """Of a cluster or a reservation. None if it has been read since, so that only a gap can tell."""
        status = head.status_of(id)
        if status is None or status.read_at is None or moment < status.read_at:
            return None
        latest = max(moment, self._now)
        observed_until = status.observed_until(latest) or latest
        is_overdue = observed_until <= moment and observed_until < latest
        return is_overdue or bool(head.time and moment >= head.time and head.is_stale(moment, id))

    def _in_ended_gap(self, moment: datetime) -> set[tuple[str, str]]:
        time = timestamp(moment)
        sql = f"SELECT scope, cluster_id FROM gaps WHERE started_at <= {time} AND {time} < ended_at"
        return {(row["scope"], row["cluster_id"]) for row in self._rows(sql)}

    def _window_ahead(self, since: When | None, until: When | None) -> tuple[datetime, datetime]:
        """Here a span such as `7d` lies ahead."""

        def ahead(when: When) -> datetime:
            with suppress(ValueError):
                return self._now + parse_duration(when)
            return parse_time(when, self._now)

        start = self._now if since is None else ahead(since)
        end = min(start, _LATEST) + DEFAULT_WINDOW if until is None else ahead(until)
        return parse_window(start, end, self._now)


def _diff_rows(before: Snapshot, after: Snapshot) -> Iterator[dict[str, Any]]:
    """A row for each record that differs, with `changes` as events have them."""
    found = compare(before, after)[1]
    differences: list[Difference[Cluster | Group | Node]] = [*found.clusters, *found.groups, *found.nodes]
    for difference in differences:
        record = difference.latest.record()
        yield {
            "change": "changed" if difference.changes else "added" if difference.after else "removed",
            "record_type": record.record_type,
            "cloud": record.cloud,
            "cluster_name": record.name if isinstance(record, Cluster) else record.cluster_name,
            "name": record.name,
            "id": record.id,
            "changes": {path: dict(difference.changes[path]) for path in sorted(difference.changes)},
        }
