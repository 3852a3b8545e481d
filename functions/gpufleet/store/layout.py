"""Object keys. Each prefix starts with the cloud's name, so a role can be confined to its own."""

from datetime import UTC, datetime
from typing import NamedTuple

from gpufleet.model.scope import Scope

HEADS = "heads/"
SNAPSHOTS = "snapshots/"
CHANGES = "changes/"
OVERFLOW = "overflow/"
DISCOVERY = "discovery/"
STARTED = "started/"
EVIDENCE = "evidence/"
LOANS = "loans/"
SYNC_PREFIXES = (HEADS, SNAPSHOTS, CHANGES, OVERFLOW, DISCOVERY, EVIDENCE, LOANS, STARTED)
"""All that a sync writes."""
RETENTION = "retention/"
DAMAGED = "damaged/"
HISTORY_TABLES = "tables/"
CURSORS = "cursors/"
SILENCES = "silences.json"
CLEANED_PREFIXES = (SNAPSHOTS, CHANGES, CURSORS, OVERFLOW, HISTORY_TABLES)
"""All that a compaction deletes from."""

_STAMP = "%Y%m%dT%H%M%SZ"


def head_key(scope: Scope) -> str:
    return f"{HEADS}{scope}.json"


def evidence_key(scope: Scope) -> str:
    return f"{EVIDENCE}{scope}.json"


def loans_key(holder: Scope) -> str:
    return f"{LOANS}{holder}.json"


def started_key(scope: Scope) -> str:
    """An empty object, which tells a committed first change set from that of a first sync that crashed."""
    return f"{STARTED}{scope}"


def discovery_key(cloud: str, fingerprint: str) -> str:
    return f"{DISCOVERY}{cloud}/{fingerprint}.json"


def retention_key(scope: Scope) -> str:
    return f"{RETENTION}{scope}.json"


def cursor_key(scope: Scope, subscription: str) -> str:
    return f"{CURSORS}{scope}/{subscription.lower()}.json"


def sequence_prefix(prefix: str, scope: Scope, sequence: int) -> str:
    """Sorts before every key of this sequence, and after those of earlier ones."""
    return f"{prefix}{scope}/{sequence:012d}"


class CommitName(NamedTuple):
    """Names a commit's snapshot and change set. The run id keeps rival writers' objects apart."""

    scope: Scope
    sequence: int
    time: datetime
    run_id: str

    def key(self, prefix: str) -> str:
        start = sequence_prefix(prefix, self.scope, self.sequence)
        return f"{start}-{self.time.strftime(_STAMP)}-{self.run_id}.jsonl.gz"

    @classmethod
    def parse(cls, key: str) -> "CommitName":
        """The time comes back in whole seconds. Raises ValueError for a key that is not a commit's."""
        scope, _, name = key.partition("/")[2].rpartition("/")
        sequence, stamp, run_id = name.removesuffix(".jsonl.gz").split("-")
        return cls(Scope.parse(scope), int(sequence), datetime.fromisoformat(stamp).astimezone(UTC), run_id)


def sequence_of(key: str | None) -> int:
    return CommitName.parse(key).sequence if key else 0
