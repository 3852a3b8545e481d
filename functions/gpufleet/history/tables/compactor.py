"""Merges committed change sets into the Parquet tables, then cleans the store.

Athena needs each object at a fixed key, so runs that overlap are fenced:
1. A run claims the manifest, and only then reads the heads, so a later claim never has older data.
2. To replace an object it reads the object's version, checks that the claim is still its own, and swaps over
   that version. So a run that has lost its claim cannot write over its successor.
3. It moves the manifest's `compacted_through` last. After a crash, the next run starts from the old value.
"""

import os
import time
from collections.abc import Sequence
from datetime import date, datetime, timedelta
from math import inf
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, NamedTuple

from gpufleet.config.history import HistorySettings
from gpufleet.errors import StoreError
from gpufleet.history import tables
from gpufleet.history.tables import TABLES, TIME, Table, text
from gpufleet.history.tables.cleaning import certain_time, clean, days_to_come
from gpufleet.history.tables.database import Database, open_database
from gpufleet.history.tables.manifest import KEY, HeadNote, Manifest, load_manifest
from gpufleet.history.tables.merge import ALWAYS_CURRENT, Merge
from gpufleet.history.tables.uncompacted import Uncompacted, horizon_of
from gpufleet.model.head import Head
from gpufleet.store.chain import ChainReader
from gpufleet.store.damage import Damage
from gpufleet.store.folder import FolderObjects
from gpufleet.store.ledger import Ledger
from gpufleet.store.objects import Objects
from gpufleet.support.times import DAY, midnight

_ATTEMPTS = 4
_MAX_STEP_DAYS = 32
# With statistics, DuckDB would mark a column as required on each day that has no null in it, and other
# readers refuse a table whose days differ.
_DUCKDB_SETTINGS = {"memory_limit": "1GB", "disabled_optimizers": "statistics_propagation"}
_MAX_UNVOUCHED = 7 * DAY


class Compacted(NamedTuple):
    outcome: Literal["current", "behind", "superseded"]
    """`behind`: the next run has to go on from here. `superseded`: a later run took over."""
    written: int
    deleted: int


class _SupersededError(Exception):
    pass


def compact(
    ledger: Ledger, settings: HistorySettings, now: datetime, *, seconds: float = 150, rebuild: bool = False
) -> Compacted:
    """Once `seconds` have passed it starts no further step; it always takes one. A rebuild runs to its end.

    If a scope is damaged, the others are compacted, and then `PartialAnswerError` is raised.
    """
    run = _Run(ledger, ledger.objects, time.monotonic() + seconds)
    try:
        if rebuild:
            run.rebuild(now)
        run.claim()
        heads = ledger.sound_heads(run.damage)
        # A clock that is years behind would have to write every day from its date on.
        is_too_early = (_first_sync(ledger, heads) or now) > horizon_of(heads, now) + DAY
        if is_too_early or not run.catch_up(heads, now, settings.retention):
            return run.damage.checked(Compacted("behind", run.written, 0))
        swept, deleted = clean(ledger, run.manifest, heads, now, run.stop_at, run.damage)
        # A folder is compacted again at each sync for as long as a scope's time is ahead.
        is_ahead = any(head.time and head.time > horizon_of(heads, now) for head in heads)
        run.save(swept=swept, finished_at=None if is_ahead else now)
    except _SupersededError:
        return run.damage.checked(Compacted("superseded", run.written, 0))
    return run.damage.checked(Compacted("current", run.written, deleted))


def rebuild_tables(ledger: Ledger, now: datetime) -> None:
    """Make the tables anew, and clean nothing."""
    try:
        _Run(ledger, ledger.objects, inf).rebuild(now)
    except _SupersededError:
        raise StoreError("a compaction began while the tables were being replaced. Run this again.") from None


def _first_sync(ledger: Ledger, heads: Sequence[Head]) -> datetime | None:
    times = (ChainReader(ledger, h).name_of(h.chain.baseline).time for h in heads if h.chain.baseline)
    return min(times, default=None)


def _bounded_horizon(heads: Sequence[Head], now: datetime, first_sync: datetime | None) -> datetime:
    """Days are written only a little past what the syncs vouch for, as this clock may be years ahead."""
    trusted = [head.trusted_time for head in heads if head.trusted_time]
    vouched = max(trusted, default=first_sync or now)
    return min(horizon_of(heads, now), vouched + _MAX_UNVOUCHED)


class _Run:
    manifest: Manifest

    def __init__(self, ledger: Ledger, objects: Objects, stop_at: float) -> None:
        """`objects` is where the tables are."""
        self.stop_at, self.written, self.damage = stop_at, 0, Damage()
        self._ledger, self._objects, self._id = ledger, objects, os.urandom(8).hex()

    def claim(self) -> None:
        for _ in range(_ATTEMPTS):
            found, version = load_manifest(self._objects)
            self.manifest = found.model_copy(update={"run_id": self._id})
            if self.manifest.save(self._objects, version):
                return
        raise _SupersededError

    def rebuild(self, now: datetime) -> None:
        """Builds in a scratch folder, so that a failure leaves the tables as they were."""
        with TemporaryDirectory(prefix="gpufleet-") as folder:
            scratch = FolderObjects(Path(folder))
            draft = _Run(self._ledger, scratch, inf)

            def catch_up() -> None:
                draft.save(is_replacing=True)
                draft.catch_up(self._ledger.sound_heads(draft.damage), now, None)

            draft.claim()
            draft.save(kept_from=load_manifest(self._objects)[0].kept_from)
            catch_up()
            # The claim comes late, or the next scheduled run would take it from a long rebuild.
            self.claim()
            catch_up()
            for entry in scratch.entries(tables.PREFIX):
                if entry.key != KEY:
                    self._replace(entry.key, (scratch.root / entry.key).read_bytes())
            self.save(**dict(draft.manifest) | {"run_id": self._id})
        self._drop_days_to_come()

    def save(self, **update: Any) -> None:
        self.manifest = self.manifest.model_copy(update=update)
        if not any(self.manifest.save(self._objects, self._own_version()) for _ in range(_ATTEMPTS)):
            raise StoreError(f"the tables' manifest refused {_ATTEMPTS} writes in a row")

    def catch_up(self, heads: Sequence[Head], now: datetime, retention: timedelta | None) -> bool:
        """Works through whole days, oldest first, and saves after each step."""
        first_sync = _first_sync(self._ledger, heads)
        horizon, certain = _bounded_horizon(heads, now, first_sync), certain_time(heads, now)
        if (corrected := self.manifest.without_wrong_times(heads, horizon)) != self.manifest:
            self.save(**dict(corrected))
        if retention and certain and not self.damage.found:
            self.manifest = self.manifest.model_copy(
                update={"kept_from": max(self.manifest.kept_from or date.min, (certain - retention).date())}
            )
        done = self.manifest.last_day or (first_sync or horizon).date() - DAY
        step_days = 1
        while True:
            began = time.monotonic()
            # A day before `kept_from` is not written, so it could not carry rows to the next.
            day = max(done + DAY * step_days, self.manifest.kept_from or date.min)
            if day >= horizon.date():
                self._step(heads, horizon, None)
                self._drop_days_to_come()
                return True
            done = self._step(heads, horizon, day)
            left, took = self.stop_at - time.monotonic(), time.monotonic() - began
            if left < took:
                return False
            step_days = min(2 * step_days, _MAX_STEP_DAYS) if left > 8 * took else max(1, step_days // 2)

    def _step(self, heads: Sequence[Head], horizon: datetime, last_day: date | None) -> date:
        """Merge everything up to the end of a day, or without one, all there is."""
        through = midnight(last_day + DAY) - timedelta.resolution if last_day else None
        with open_database(self._objects, **_DUCKDB_SETTINGS) as database:
            uncompacted = Uncompacted(
                self._ledger, self.manifest, heads, database.scratch, horizon, self.damage, through
            )
            if self.damage.found and self.manifest.is_replacing:
                # The tables that would be written over may be all that is left of the damaged scope.
                self.damage.checked(Compacted("behind", 0, 0))
            if last_day and uncompacted.kept_from and uncompacted.kept_from > last_day:
                # A rebuild has met a retention boundary, and must take in every scope's changes up to it.
                self.save(kept_from=uncompacted.kept_from)
                return last_day
            merge = Merge(database, self.manifest, uncompacted, last_day or horizon.date())
            for table in TABLES.values():  # `scopes` comes last, as it tells Athena's views how far to read
                if table.daily:
                    for day in merge.changed_days(table):
                        self._write(database, table, table.key(day), merge.select(table, [day]))
                elif uncompacted.is_whole or table not in ALWAYS_CURRENT:
                    self._write(database, table, table.key(), merge.select(table))
        days = merge.days
        self.save(
            compacted_through=uncompacted.compacted_through,
            first_day=days[0],
            last_day=days[-1],
            kept_from=uncompacted.kept_from,
            heads=self.manifest.heads
            | {h.scope: HeadNote.of(h) for h in heads if h.scope not in self.damage.found},
            has_current=self.manifest.has_current or uncompacted.is_whole,
            is_replacing=self.manifest.is_replacing and not uncompacted.is_whole,
        )
        return days[-1]

    def _drop_days_to_come(self) -> None:
        if keys := days_to_come(self._objects, self.manifest.last_day or date.max):
            self._own_version()  # A later run may have reached one of these days.
            self._objects.delete(keys)

    def _write(self, database: Database, table: Table, key: str, rows: str) -> None:
        file = database.scratch / "out.parquet"
        # The day is left out, since it is in the key.
        columns = (f'"{c}"' + f'::TIMESTAMP_MS AS "{c}"' * (t == TIME) for c, t in table.columns.items())
        order = ", ".join(c for c in ("scope", "cluster_id", "id", "valid_from") if c in table.columns)
        # The run id makes the bytes, and so the version, differ from those of every other run.
        database.connection.execute(
            f"""COPY (SELECT {", ".join(columns)} FROM ({rows}) ORDER BY {order}) TO {text(file)}
            (FORMAT parquet, COMPRESSION zstd, KV_METADATA {{run_id: '{self._id}'}})"""
        )
        self._replace(key, file.read_bytes())

    def _replace(self, key: str, body: bytes) -> None:
        for _ in range(_ATTEMPTS):
            stored = self._objects.get(key)
            self._own_version()
            if self._objects.swap(key, body, stored.version if stored else None):
                self.written += 1
                return
        raise StoreError(f"{self._objects.address(key)} refused {_ATTEMPTS} writes in a row")

    def _own_version(self) -> str | None:
        """The manifest's version, if the claim on it is still this run's."""
        found, version = load_manifest(self._objects)
        if found.run_id != self._id:
            raise _SupersededError
        return version
