"""Questions about the past. Answers include the latest sync, and need only read access to the store."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

from gpufleet.config.history import HistorySettings
from gpufleet.errors import DamageError, PartialAnswerError, UsageError
from gpufleet.filters import Filter
from gpufleet.history.diff import diff_rows
from gpufleet.history.lens import through_lens
from gpufleet.history.reports import REPORTS, report_name, views
from gpufleet.history.reports.answer import Report, answer, parse_share, settled_window
from gpufleet.history.reports.dialect import encodable, matching, node_names
from gpufleet.history.reports.question import Question, Window, parse_dimensions
from gpufleet.history.tables import timestamp
from gpufleet.history.tables.manifest import Manifest, TablesDamageError, load_manifest
from gpufleet.history.tables.uncompacted import horizon_of
from gpufleet.model.change_set import FORMAT
from gpufleet.model.head import Head
from gpufleet.model.names import Patterns
from gpufleet.model.snapshot import Contents, PackedCluster
from gpufleet.store.chain import ChainReader
from gpufleet.store.damage import Damage
from gpufleet.store.ledger import Ledger
from gpufleet.support.config_table import parse_duration
from gpufleet.support.times import (
    DAY,
    DEFAULT_WINDOW,
    When,
    in_words,
    midnight,
    parse_month,
    parse_time,
    parse_window,
)

if TYPE_CHECKING:
    from gpufleet.history.reports.reading import Reading

__all__ = ["REPORTS", "History", "Report"]

R = TypeVar("R")
Rows = list[dict[str, Any]]

_CLOCKS_DIFFER_BY = timedelta(minutes=1)
_LATEST = datetime.max.replace(tzinfo=UTC) - DEFAULT_WINDOW
_LIFE = """
    SELECT min(changed_at) AS valid_from, nullif(max(valid_to), {end}) AS valid_to, event, cloud,
        cluster_name, "group", name, state, state_reason, instance_id, hostname, private_ip,
        arg_min_null(coalesce({owner}, cluster_owner), valid_from) AS owner, id,
        coalesce(bool_or({is_match}), false) AS matches
    FROM (FROM node_history WHERE id IN (SELECT id FROM node_history WHERE {is_match})) n ASOF LEFT JOIN (
        SELECT scope, id AS cluster_id, valid_from, {owner} AS cluster_owner FROM cluster_history
    ) c USING (scope, cluster_id, valid_from)
    GROUP BY scope, id, change_set, event, cloud, cluster_name, "group", name, state, state_reason,
        instance_id, hostname, private_ip
    ORDER BY min(min(changed_at)) OVER (PARTITION BY id), id, 1"""


class History:
    """The store as it is when first asked. Make another to see later syncs."""

    def __init__(self, ledger: Ledger, settings: HistorySettings, now: datetime) -> None:
        self._ledger, self.settings, self._now = ledger, settings, now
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
        zone = self.settings.zone
        moment = parse_time(time, self._now, zone)
        if moment - _CLOCKS_DIFFER_BY > self._horizon:
            raise UsageError(
                f"{in_words(zone, moment)} is in the future; it is now {in_words(zone, self._now)}"
            )
        found = [
            (
                head,
                through_lens(held, self.settings),
                {id: self._stale_by_head(head, id, moment) for id in chain(*held)},
            )
            for head, held in self._contents(moment)
        ]
        in_gap = self._in_ended_gap(moment) if any(None in each[2].values() for each in found) else set()
        return [
            (scope, held, {id for id, v in verdicts.items() if v or (v is None and (scope, id) in in_gap)})
            for head, held, verdicts in found
            if (scope := head.scope) not in self._damage.found
        ]

    def diff(self, t1: When, t2: When, wanted: Filter | None = None) -> Rows:
        """A row for each record or reservation that differs between two times, and is wanted at either."""
        before, after = map(self._contents, parse_window(t1, t2, self._now, self.settings.zone))
        earlier, wanted = {head.scope: held for head, held in before}, wanted or Filter.of({})
        return self._checked(
            [row for head, new in after for row in diff_rows(earlier[head.scope], new, wanted)]
        )

    def find(self, text: str) -> Rows:
        """Each version of each node that ever had this id, name, instance id, hostname or IP."""
        if not text.strip():
            raise UsageError("give a node's id, name, instance id, hostname or IP address to find")
        last_day = max(self._horizon.date(), self._state[0].last_day or self._horizon.date())
        end, owner = timestamp(midnight(last_day + DAY)), Question(self.settings).owner
        is_match = matching(Patterns.typed("node", [text]), *node_names("id"))
        return self._checked(self._rows(_LIFE.format(end=end, owner=owner, is_match=is_match)))

    def report(
        self,
        name: str,
        since: When | None = None,
        until: When | None = None,
        by: Iterable[str] | str = (),
        *,
        month: str | None = None,
        below: str | float | None = None,
        wanted: Filter | None = None,
    ) -> Report:
        """The window defaults to the last 30 days of history; for `upcoming`, to the next 30."""
        name, dimensions = report_name(name), parse_dimensions(by)
        if below is not None and name != "sla":
            raise UsageError(f"`below` is an uptime, which only the sla report has, and not {name}")
        limit, is_ahead = None if below is None else parse_share(below), name == "upcoming"
        start, end = self._window(since, until, month, is_ahead)

        def ask(reading: "Reading") -> list[Report]:
            is_default = since is None and month is None and not is_ahead
            window = settled_window(reading, start, end, self._horizon, is_default)
            question = Question(self.settings, window, dimensions, wanted)
            return [answer(reading, name, question, self._state[1], limit)]

        [report] = self._read(ask)
        return self._checked(report)

    def rows_within(self, window: Window, sql: str) -> Rows:
        """For SQL that is made of the reports' parts."""
        return self._checked(list(self._read(lambda reading: reading.rows(sql, is_needed=window.needs))))

    def sql(self, query: str) -> Rows:
        """One SELECT in DuckDB's dialect, on the tables and views. It cannot reach files or the network."""
        rows: Rows = []
        with suppress(PartialAnswerError):  # It is raised again, with the rows.
            rows += self.stream_sql(query)
        return self._checked(rows)

    def stream_sql(self, query: str) -> Generator[dict[str, Any], None, None]:
        """The rows of `sql`, a few at a time. Close it if you stop early, since it holds scratch files."""
        sql, known = encodable(query), views(self.settings)
        yield from self._read(lambda reading: reading.answer_user(sql, known))
        self._checked(None)

    def _checked(self, answer: R) -> R:
        return self._damage.checked(answer) if self._refuses_partial else answer

    def _rows(self, sql: str) -> Rows:
        return list(self._read(lambda reading: reading.rows(sql)))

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

    def _window(
        self, since: When | None, until: When | None, month: str | None, is_ahead: bool
    ) -> tuple[datetime, datetime]:
        """If it `is_ahead`, so is a span such as `7d`."""
        now, zone = self._now, self.settings.zone

        def ahead(when: When) -> datetime:
            with suppress(ValueError):
                return now + parse_duration(when)
            return parse_time(when, now, zone)

        if month is not None:
            if since is not None or until is not None:
                raise UsageError("`month` is a whole window; leave out `since` and `until`")
            return parse_month(month, now, zone)
        if is_ahead:
            since = now if since is None else ahead(since)
            until = min(since, _LATEST) + DEFAULT_WINDOW if until is None else ahead(until)
        start, end = parse_window(since, until, now, zone)
        # A sync at this very moment counts.
        return start, max(end, self._horizon) + timedelta(milliseconds=1) if until is None else end
