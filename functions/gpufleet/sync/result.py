"""What one scope's sync came to."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Literal

from gpufleet.model.change_set import PackedEvent
from gpufleet_schemas import Event


@dataclass(frozen=True)
class SyncResult:
    scope: str
    outcome: Literal["synced", "partial", "failed", "superseded", "skipped"]
    """`partial`: some clusters were unread. `superseded`: another sync won. `skipped`: not due."""
    clusters: int = 0
    nodes: int = 0
    packed_events: Sequence[PackedEvent] = field(default=(), repr=False)
    published: int = 0
    unpublished: int = 0
    errors: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    stale: bool = False
    """A `sync.stale` alert is open."""
    seconds: float = 0.0

    @property
    def ok(self) -> bool:
        return not self.errors

    @cached_property
    def events(self) -> tuple[Event, ...]:
        """The events that this sync committed."""
        return tuple(packed.event() for packed in self.packed_events)

    def summary(self) -> dict[str, Any]:
        """Its fields, with the events counted."""
        names = Counter(packed.name for packed in self.packed_events)
        values = {each.name: getattr(self, each.name) for each in fields(self)} | {
            "packed_events": names.total()
        }
        renamed = {name.removeprefix("packed_"): value for name, value in values.items()}
        return renamed | {"seconds": round(self.seconds, 2), "event_names": names}
