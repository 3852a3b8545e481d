"""An embedded DuckDB that downloads nothing and writes only to its own scratch folder."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager
from datetime import datetime
from decimal import Decimal
from glob import escape
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar
from uuid import UUID

import duckdb

from gpufleet.errors import StoreError
from gpufleet.history.tables import text
from gpufleet.history.tables.manifest import TablesDamageError
from gpufleet.store.folder import FolderObjects
from gpufleet.store.objects import Objects
from gpufleet.support.threads import run_each, start
from gpufleet_schemas.base import in_utc

T = TypeVar("T")

_ZONED = "TIMESTAMP WITH TIME ZONE"
_BATCH_ROWS = 1000


class Database:
    def __init__(self, connection: duckdb.DuckDBPyConnection, objects: Objects, scratch: Path) -> None:
        self.connection, self.scratch = connection, scratch
        self._objects = objects
        self._paths: dict[str, Path] = {}

    def parquet(self, keys: Sequence[str], *, settled: bool = False) -> str:
        """SQL that reads these objects. They are copied first, unless in a folder and unlikely to change."""
        new = [key for key in keys if key not in self._paths]
        if settled and isinstance(self._objects, FolderObjects):
            self._paths |= {key: self._in_place(key) for key in new}
        else:
            self._paths |= zip(new, run_each(self._copy, new), strict=True)
        paths = ", ".join(path_literal(self._paths[key]) for key in keys)
        return f"read_parquet([{paths}], hive_partitioning = false)"

    def confine(self) -> None:
        """From here on, SQL reaches only the table objects that are already in use."""
        paths = {text(form) for path in self._paths.values() for form in (path, escape(str(path)))}
        self.connection.execute(
            f"SET allowed_paths = [{', '.join(paths)}];"
            "SET enable_external_access = false; SET lock_configuration = true"
        )

    def rows(self, sql: str, parameters: Sequence[str] = ()) -> list[dict[str, Any]]:
        relation = self.connection.sql(sql, params=list(parameters) or None)
        casts = _unzoned(relation)
        found = self._interruptibly((relation.project(casts) if casts else relation).fetchall)
        return list(_as_dicts(_told_apart(relation.columns), found))

    def stream(self, sql: str) -> Iterator[dict[str, Any]]:
        """A relation gathers all its rows before it gives the first, so here it only tells their types."""
        relation = self.connection.sql(sql)
        names, casts = _told_apart(relation.columns), _unzoned(relation)
        query = f"SELECT {casts} FROM query({text(sql)})" if casts else sql
        result = self._interruptibly(lambda: self.connection.execute(query))
        while batch := self._interruptibly(lambda: result.fetchmany(_BATCH_ROWS)):
            yield from _as_dicts(names, batch)

    def _interruptibly(self, work: Callable[[], T]) -> T:
        """A thread that is inside DuckDB does not notice Ctrl-C, so another does the work."""
        future = start(work)
        try:
            return future.result()
        finally:
            # An interrupt that comes just before the query starts is lost, so it is repeated.
            while not (future.cancel() or future.done()):
                self.connection.interrupt()
                wait([future], 0.05)

    def _in_place(self, key: str) -> Path:
        path = Path(self._objects.address(key)).absolute()
        if not path.exists():
            raise self._missing(key)
        return path

    def _copy(self, key: str) -> Path:
        stored = self._objects.get(key)
        if stored is None:
            raise self._missing(key)
        path = self.scratch / key.replace("/", "-")
        path.write_bytes(stored.body)
        return path

    def _missing(self, key: str) -> StoreError:
        return TablesDamageError(f"{self._objects.address(key)} is missing")


@contextmanager
def open_database(objects: Objects, **config: str) -> Iterator[Database]:
    with TemporaryDirectory(prefix="gpufleet-") as scratch:
        settings: dict[str, Any] = {
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            "temp_directory": f"{scratch}/spill",
        }
        try:
            with duckdb.connect(config=settings | config) as connection:
                connection.execute("SET GLOBAL TimeZone = 'UTC'; SET enable_progress_bar = false")
                yield Database(connection, objects, Path(scratch))
        except (duckdb.Error, OSError) as error:
            problem = f"cannot use the tables ({str(error).splitlines()[0]})"
            is_the_machine = isinstance(error, OSError | duckdb.OutOfMemoryException)
            raise (StoreError if is_the_machine else TablesDamageError)(problem) from error


def path_literal(path: Path) -> str:
    """DuckDB reads a path as a pattern."""
    return text(escape(str(path)))


def _unzoned(relation: duckdb.DuckDBPyRelation) -> str | None:
    """Its columns without time zones, if any has one. DuckDB needs pytz to return those."""
    types = [str(type) for type in relation.types]
    casts = (f"CAST(#{n} AS {type.replace(_ZONED, 'TIMESTAMP')})" for n, type in enumerate(types, 1))
    return ", ".join(casts) if any(_ZONED in type for type in types) else None


def _as_dicts(names: list[str], rows: list[tuple[Any, ...]]) -> Iterator[dict[str, Any]]:
    return (dict(zip(names, map(_plain, row), strict=True)) for row in rows)


def _told_apart(names: list[str]) -> list[str]:
    """A join may give two columns one name, and a dict would keep only the last."""
    distinct: list[str] = []
    for name in names:
        candidate, number = name, 1
        while candidate in distinct:
            candidate, number = f"{name}_{number}", number + 1
        distinct.append(candidate)
    return distinct


def _plain(value: Any) -> Any:
    if type(value) in (str, int, float):
        return value
    if isinstance(value, datetime):
        return in_utc(value)
    if isinstance(value, Decimal):
        return float(value)
    if isinstance(value, UUID):
        return str(value)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_plain, value)]
    return value
