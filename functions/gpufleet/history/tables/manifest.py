"""How far the tables have come: the commit point of a compaction.

Every table object holds at least what the manifest says. One that holds more, after a crash, does no harm,
because merging starts again from `compacted_through`.
"""

from collections.abc import Sequence
from datetime import date, datetime, timedelta
from functools import cache
from hashlib import sha256

from pydantic import Field

from gpufleet.errors import DamageError
from gpufleet.history.tables import PREFIX, TABLES
from gpufleet.model.change_set import FORMAT, Versioned
from gpufleet.model.clock import Clock
from gpufleet.model.head import Cursor, Head
from gpufleet.store.formats import decode
from gpufleet.store.layout import CommitName
from gpufleet.store.objects import Objects
from gpufleet_schemas.base import Model, Time

KEY = f"{PREFIX}manifest.json"
_LAYOUT = 2
"""Raise it when the files change in a way that their columns do not show."""


class TablesDamageError(DamageError):
    """The change sets can still answer."""


class HeadNote(Model):
    """What only a head knows, as of the last compaction. A lost head is rebuilt with it."""

    sequence: int
    last_event: int
    complete_at: Time | None
    retired: bool
    clock: Clock
    cursors: dict[str, Cursor]

    @classmethod
    def of(cls, head: Head) -> "HeadNote":
        return cls(
            sequence=head.chain.sequence,
            last_event=head.chain.last_event,
            complete_at=head.reads.complete_at,
            retired=head.retired,
            clock=head.clock,
            cursors=dict(head.cursors),
        )


class Manifest(Versioned):
    columns: str = ""
    """A digest of the tables' columns and layout. Tables with another are rebuilt."""
    run_id: str = ""
    """The only compaction that may write."""
    finished_at: Time | None = None
    """When a compaction last caught up and cleaned, or a sync gave one up. The next is timed from it."""
    compacted_through: dict[str, str] = Field(default_factory=dict, alias="marks")
    """The key of each scope's last compacted change set."""
    first_day: date | None = None
    last_day: date | None = None
    kept_from: date | None = None
    """Retention has dropped the days before this one."""
    swept: dict[str, int] = Field(default_factory=dict)
    """For each scope, the sequence up to which no orphan is left."""
    heads: dict[str, HeadNote] = Field(default_factory=dict)
    has_current: bool = False
    """A compaction has caught up, and so has written the tables of the present."""
    is_replacing: bool = False
    """Older tables are being written over, and may hold rows that these do not have yet."""

    def has_day(self, day: date) -> bool:
        return bool(self.first_day and self.last_day and self.first_day <= day <= self.last_day)

    def emptied(self) -> "Manifest":
        """The manifest from which the tables are rebuilt."""
        return Manifest(
            format=FORMAT,
            columns=_digest(),
            run_id=self.run_id,
            kept_from=self.kept_from,
            heads=self.heads,
            is_replacing=self.is_replacing or self.last_day is not None,
        )

    def without_wrong_times(self, heads: Sequence[Head], horizon: datetime) -> "Manifest":
        """Gives up what a clock that was ahead has put in the tables."""
        last_day = horizon.date()
        for head in heads:
            if key := self.compacted_through.get(head.scope):
                name, note = CommitName.parse(key), self.heads.get(head.scope)
                latest = name.time + timedelta(seconds=1, microseconds=-1)
                used, true = (
                    min(latest, clock.latest_time_of(name.sequence) or latest)
                    for clock in (note.clock if note else Clock(), head.clock)
                )
                if used != true or used.date() > last_day:
                    return self.emptied()
        if self.first_day and self.first_day > last_day:
            return self.emptied()
        return self.model_copy(update={"last_day": self.last_day and min(self.last_day, last_day)})

    def save(self, objects: Objects, version: str | None) -> str | None:
        return objects.swap(KEY, self.model_dump_json(by_alias=True).encode(), version)


def load_manifest(objects: Objects) -> tuple[Manifest, str | None]:
    """The manifest and its version, which is None if the store has none."""
    stored = objects.get(KEY)
    if stored is None:
        return Manifest(format=FORMAT).emptied(), None
    manifest = decode(Manifest, stored.body, objects.address(KEY))
    return manifest if manifest.columns == _digest() else manifest.emptied(), stored.version


@cache
def _digest() -> str:
    layout = [(table.name, table.daily, [*map(str, table.columns.items())]) for table in TABLES.values()]
    return sha256(repr((_LAYOUT, layout)).encode()).hexdigest()[:16]
