"""The queue message that asks for one scope's sync."""

from collections.abc import Sequence
from datetime import datetime
from typing import Self

from pydantic import AwareDatetime, BaseModel

from gpufleet.adapter.source import Source
from gpufleet.model.scope import Scope
from gpufleet.sync.discover import Target


class Job(BaseModel):
    scope: str
    sources: tuple[str, ...]
    """Fingerprints."""
    dropped: bool
    cue: AwareDatetime
    """When the tick or the cloud's event reached the queue. It also keeps FIFO from seeing a duplicate."""
    scheduled: bool
    """A tick asked for it, so the next tick will ask again."""

    @classmethod
    def of(cls, target: Target, cue: datetime, *, scheduled: bool) -> Self:
        sources = tuple(source.fingerprint for source in target.sources)
        return cls(
            scope=str(target.scope), sources=sources, dropped=target.dropped, cue=cue, scheduled=scheduled
        )

    def target(self, configured: Sequence[Source]) -> Target | None:
        """None if a deploy has changed any of its sources: with only the rest, clusters would seem gone."""
        known = {source.fingerprint: source for source in configured}
        if not known.keys() >= set(self.sources):
            return None
        return Target(Scope.parse(self.scope), tuple(known[name] for name in self.sources), self.dropped)
