"""Runs SQL on the tables as they would be if compacted now. It only reads the store."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import date, datetime
from typing import Any

import duckdb

from gpufleet.errors import UsageError
from gpufleet.history.reports import Query
from gpufleet.history.reports.dialect import MACROS, for_duckdb
from gpufleet.history.tables import TABLES
from gpufleet.history.tables.database import Database, open_database
from gpufleet.history.tables.manifest import Manifest
from gpufleet.history.tables.merge import Merge
from gpufleet.history.tables.uncompacted import Uncompacted
from gpufleet.model.head import Head
from gpufleet.store.damage import Damage
from gpufleet.store.ledger import Ledger
from gpufleet.support.values import did_you_mean

DayTest = Callable[[date], bool]

_CATALOGUE_WORDS = {"tables", "information_schema", "duckdb_views", "duckdb_columns"}


def _every_day(day: date) -> bool:
    return True


class Reading:
    def __init__(self, database: Database, merge: Merge) -> None:
        self.database, self._merge = database, merge
        self._declared: set[str] = set()

    def rows(
        self, sql: str, parameters: Sequence[str] = (), is_needed: DayTest = _every_day
    ) -> list[dict[str, Any]]:
        """A daily table keeps the days that were needed when it was first named."""
        self._declare_tables(sql, is_needed)
        return self.database.rows(for_duckdb(sql), parameters)

    def answer_user(self, sql: str, views: Mapping[str, Query]) -> Iterator[dict[str, Any]]:
        with _blaming_the_query([*TABLES, *views]):
            statements = self.database.connection.extract_statements(sql)
        if [statement.type for statement in statements] != [duckdb.StatementType.SELECT]:
            raise UsageError("sql is read-only, and runs one SELECT; `SHOW TABLES` lists what it can read")
        words = _words(sql)
        if words & _CATALOGUE_WORDS:
            words |= {*TABLES, *views}
        used = {name: view.sql for name, view in views.items() if name in words}
        self._declare_tables(" ".join([*words, *used.values()]), _every_day)
        for name, rows in used.items():
            self._declare(name, for_duckdb(rows))
        self.database.confine()
        with _blaming_the_query([*TABLES, *views]):
            yield from self.database.stream(sql)

    def _declare_tables(self, sql: str, is_needed: DayTest) -> None:
        """Make a view of each table that the SQL may name, so that no other is fetched."""
        days = list(filter(is_needed, self._merge.days))
        for name in _words(sql) & TABLES.keys() - self._declared:
            rows = self._merge.select(TABLES[name], days)
            self._declare(name, f"FROM ({rows}) WHERE NOT {self._merge.is_damaged()}")

    def _declare(self, name: str, rows: str) -> None:
        self._declared.add(name)
        self.database.connection.execute(f'CREATE VIEW "{name}" AS {rows}')


@contextmanager
def open_reading(
    ledger: Ledger, manifest: Manifest, heads: list[Head], horizon: datetime, damage: Damage
) -> Iterator[Reading]:
    """The manifest must have been read before the heads, or it could be ahead of them."""
    with open_database(ledger.objects) as database:
        database.connection.execute(MACROS)
        uncompacted = Uncompacted(ledger, manifest, heads, database.scratch, horizon, damage)
        yield Reading(database, Merge(database, manifest, uncompacted, horizon.date()))


def _words(sql: str) -> set[str]:
    return set(re.findall(r"\w+", sql.lower()))


@contextmanager
def _blaming_the_query(tables: list[str]) -> Iterator[None]:
    try:
        yield
    except duckdb.PermissionException as error:
        raise UsageError("sql reads only gpufleet's tables, not files or the network") from error
    except duckdb.Error as error:
        if "data.parquet" in str(error) or "TProtocolException" in str(error):
            raise  # A table is at fault, and not the query.
        if unknown := re.search(r'Table with name "?(.+?)"? does not exist', str(error)):
            raise UsageError(
                f"there is no table {unknown[1]!r}; {did_you_mean(unknown[1], tables)}"
            ) from error
        raise UsageError(str(error)) from error
