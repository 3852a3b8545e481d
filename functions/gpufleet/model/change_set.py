"""What one commit changed: its events, and the gaps and incidents that history needs."""

import re
import zlib
from collections.abc import Collection
from typing import NamedTuple

from gpufleet_schemas import Event, Incident
from gpufleet_schemas.base import Model, Time

FORMAT = 2
"""Raise it for any change that an older version would misread, or lose by rewriting a head."""

_TYPE = re.compile(rb'"type": ?"gpufleet\.([^"]+)"')


class Versioned(Model):
    """Every stored object carries the format it was written in."""

    format: int


class PackedEvent(NamedTuple):
    name: str
    body: bytes

    @property
    def line(self) -> bytes:
        """The CloudEvent as JSON."""
        return self.body if self.body.startswith(b"{") else zlib.decompress(self.body)

    def compressed(self) -> "PackedEvent":
        """The same event in a third of the memory."""
        return self._replace(body=zlib.compress(self.line, 1))

    @classmethod
    def of(cls, line: bytes) -> "PackedEvent":
        """The name is found without parsing the rest. An event's own `type` comes before its data."""
        found = _TYPE.search(line)
        return cls(found[1].decode() if found else "", line)

    def event(self) -> Event:
        return Event.model_validate_json(self.line)


class Gap(Model):
    """Time in which a cluster or a reservation was not observed; with no id, the list of clusters."""

    cluster_id: str | None
    start: Time
    end: Time
    never_read: str | None = None
    """The name of a cluster that went without ever being read, and so has no record."""


class ChangeSetHeader(Versioned):
    scope: str
    sequence: int
    time: Time
    parent: str | None
    """The key of the change set before it."""
    snapshot: str | None
    """The key of the snapshot in force after it."""
    baseline: bool
    """Its snapshot is the scope's first, and stands in for `added` events."""
    first_event: int
    events: int
    gaps: tuple[Gap, ...]
    """The gaps that this commit's reads ended."""
    handed_on: tuple[str, ...] = ()
    """Another scope's clusters, whose machines this scope has counted until now."""
    incidents: tuple[Incident, ...]
    """Each incident that opened, got a successor or ended, as it now stands. `skim` needs it to be last."""


class ChangeSet(NamedTuple):
    key: str
    header: ChangeSetHeader
    events: Collection[bytes]
    """CloudEvents as JSON, in sequence."""
