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
from typing import Any, Literal, NamedTuple

from gpufleet.config.history import HistorySettings
from gpufleet.errors import StoreError
from gpufleet.history import tables
from gpufleet.history.tables import TABLES, TIME, Table, text
from gpufleet.history.tables.cleaning import clean
from gpufleet.history.tables.database import Database, open_database
from gpufleet.history.tables.manifest import Manifest, load_manifest
from gpufleet.history.tables.merge import Merge
from gpufleet.history.tables.uncompacted import Uncompacted, horizon_of
from gpufleet.model.head import Head
from gpufleet.store.chain import ChainReader
from gpufleet.store.ledger import Ledger
from gpufleet.support.times import DAY, midnight

_ATTEMPTS = 4
_MAX_STEP_DAYS = 32
_MEMORY = "1GB"
_ALWAYS_CURRENT = (tables.CLUSTERS, tables.GROUPS, tables.NODES, tables.SCOPES)


class Compacted(NamedTuple):
    outcome: Literal["current", "behind", "superseded"]
    """`behind`: time ran out, and the next run goes on from here. `superseded`: a later run took over."""
    written: int
    deleted: int


class _SupersededError(Exception):
    pass


def compact(
    ledger: Ledger, settings: HistorySettings, now: datetime, *, seconds: float = 150, rebuild: bool = False
) -> Compacted:
    """Once `seconds` have passed it starts no further step; it always takes one."""
    run = _Run(ledger, time.monotonic() + seconds)
    try:
        run.claim(now, settings.retention, rebuild)
        heads = ledger.heads()
        if not run.catch_up(heads, horizon_of(heads, now)):
            return Compacted("behind", run.written, 0)
        swept, deleted = clean(ledger, run.manifest, heads, now, run.stop_at)
        run.save(swept=swept, finished_at=now)
    except _SupersededError:
        return Compacted("superseded", run.written, 0)
    return Compacted("current", run.written, deleted)


class _Run:
    manifest: Manifest

    def __init__(self, ledger: Ledger, stop_at: float) -> None:
        self.stop_at, self.written = stop_at, 0
        self._ledger, self._objects, self._id = ledger, ledger.objects, os.urandom(8).hex()

    def claim(self, now: datetime, retention: timedelta | None, rebuild: bool) -> None:
        for _ in range(_ATTEMPTS):
            found, version = load_manifest(self._objects)
            kept_from = max(
                filter(None, (found.kept_from, retention and (now - retention).date())), default=None
            )
            update = {"run_id": self._id, "kept_from": kept_from}
            self.manifest = (found.emptied() if rebuild else found).model_copy(update=update)
            if self.manifest.save(self._objects, version):
                return
        raise _SupersededError

    def save(self, **update: Any) -> None:
        self.manifest = self.manifest.model_copy(update=update)
        if not any(self.manifest.save(self._objects, self._own_version()) for _ in range(_ATTEMPTS)):
            raise StoreError(f"the tables' manifest refused {_ATTEMPTS} writes in a row")

    def catch_up(self, heads: Sequence[Head], horizon: datetime) -> bool:
        """Works through whole days, oldest first, and saves after each step."""
        baselines = [
            ChainReader(self._ledger, head).name_of(head.chain.baseline).time.date()
            for head in heads
            if head.chain.baseline
        ]
        done = self.manifest.last_day or min(baselines, default=horizon.date()) - DAY
        step_days = 1
        while True:
            began = time.monotonic()
            # A day before `kept_from` is not written, so it could not carry rows to the next.
            day = max(done + DAY * step_days, self.manifest.kept_from or date.min)
            if day >= horizon.date():
                self._step(heads, horizon, None)
                return True
            done = self._step(heads, horizon, day)
            left, took = self.stop_at - time.monotonic(), time.monotonic() - began
            if left < took:
                return False
            step_days = min(2 * step_days, _MAX_STEP_DAYS) if left > 8 * took else max(1, step_days // 2)

    def _step(self, heads: Sequence[Head], horizon: datetime, last_day: date | None) -> date:
        """Merge everything up to the end of a day, or without one, all there is."""
        through = midnight(last_day + DAY) - timedelta.resolution if last_day else None
        with open_database(self._objects, memory_limit=_MEMORY) as database:
            uncompacted = Uncompacted(self._ledger, self.manifest, heads, database.scratch, horizon, through)
            if last_day and uncompacted.kept_from and uncompacted.kept_from > last_day:
                # A rebuild has met a retention boundary, and must take in every scope's changes up to it.
                self.save(kept_from=uncompacted.kept_from)
                return last_day
            merge = Merge(database, self.manifest, uncompacted, last_day or horizon.date())
            for table in TABLES.values():  # `scopes` comes last, as it tells Athena's views how far to read
                if table.daily:
                    for day in merge.changed_days(table):
                        self._write(database, table, table.key(day), merge.select(table, [day]))
                elif uncompacted.is_whole or table not in _ALWAYS_CURRENT:
                    self._write(database, table, table.key(), merge.select(table))
        days = merge.days
        self.save(
            compacted_through=uncompacted.compacted_through,
            first_day=days[0],
            last_day=days[-1],
            kept_from=uncompacted.kept_from,
        )
        return days[-1]

    def _write(self, database: Database, table: Table, key: str, rows: str) -> None:
        file = database.scratch / "out.parquet"
        times = (f'CAST("{c}" AS TIMESTAMP_MS) AS "{c}"' for c, type in table.columns.items() if type == TIME)
        order = ", ".join(c for c in ("scope", "cluster_id", "id", "valid_from") if c in table.columns)
        # The run id makes the bytes, and so the version, differ from those of every other run.
        database.connection.execute(
            f"""COPY (SELECT * REPLACE ({", ".join(times)}) FROM ({rows}) ORDER BY {order}) TO {text(file)}
            (FORMAT parquet, COMPRESSION zstd, KV_METADATA {{run_id: '{self._id}'}})"""
        )
        body = file.read_bytes()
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
