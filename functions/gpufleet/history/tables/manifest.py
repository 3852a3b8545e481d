"""How far the tables have come: the commit point of a compaction.

Every table object holds at least what the manifest says. One that holds more, after a crash, does no harm,
because merging starts again from `compacted_through`.
"""

from datetime import date
from functools import cache
from hashlib import sha256

from pydantic import Field

from gpufleet.history.tables import PREFIX, TABLES
from gpufleet.model.change_set import FORMAT, Versioned
from gpufleet.store.formats import decode
from gpufleet.store.objects import Objects
from gpufleet_schemas.base import Time

KEY = f"{PREFIX}manifest.json"


class Manifest(Versioned):
    columns: str = ""
    """A digest of the tables' columns. Tables with other columns are rebuilt."""
    run_id: str = ""
    """The only compaction that may write."""
    finished_at: Time | None = None
    """When a compaction last caught up and cleaned."""
    compacted_through: dict[str, str] = Field(default_factory=dict, alias="marks")
    """The key of each scope's last compacted change set."""
    first_day: date | None = None
    last_day: date | None = None
    kept_from: date | None = None
    """Retention has dropped the days before this one."""
    swept: dict[str, int] = Field(default_factory=dict)
    """For each scope, the sequence up to which no orphan is left."""

    def has_day(self, day: date) -> bool:
        return bool(self.first_day and self.last_day and self.first_day <= day <= self.last_day)

    def emptied(self) -> "Manifest":
        """The manifest from which the tables are rebuilt."""
        return Manifest(format=FORMAT, columns=_digest(), kept_from=self.kept_from)

    def save(self, objects: Objects, version: str | None) -> str | None:
        return objects.swap(KEY, self.model_dump_json(by_alias=True).encode(), version)


def load_manifest(objects: Objects) -> tuple[Manifest, str | None]:
    """The manifest and its version, which is None if the store has none."""
    stored = objects.get(KEY)
    if stored is None:
        return Manifest(format=FORMAT).emptied(), None
    manifest = decode(Manifest, stored.body, objects.address(KEY))
    return manifest if manifest.columns == _digest() else manifest.emptied(), stored.version


def rebuild_advice(objects: Objects) -> str:
    return f"Delete {objects.address(KEY)}, and the tables are rebuilt from the change sets."


@cache
def _digest() -> str:
    layout = [(table.name, table.daily, [*map(str, table.columns.items())]) for table in TABLES.values()]
    return sha256(repr(layout).encode()).hexdigest()[:16]
