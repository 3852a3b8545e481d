"""What a cloud's queue carries besides ticks: HyperPod's own events, and requests to sync one scope."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, Self

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from gpufleet.adapter.source import Source
from gpufleet.model.scope import Scope
from gpufleet.sync.discover import Target

HYPERPOD_CLOUD = "aws"


def hyperpod_scope(event: dict[str, Any]) -> Scope:
    """From the envelope, which AWS fills in and forwarding keeps."""
    return Scope(HYPERPOD_CLOUD, event["account"], event["region"])


class SyncRequest(BaseModel):
    """Its JSON keys are fixed, since messages stay in the queue across an upgrade or a rollback."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    scope: str
    sources: tuple[str, ...]
    """The fingerprints of the sources that lead to the scope."""
    dropped: bool
    requested_at: AwareDatetime = Field(alias="cue")
    """When the tick or the cloud's event reached the queue. It also keeps FIFO from seeing a duplicate."""
    scheduled: bool
    """A tick asked for it, so the next tick will ask again."""

    @classmethod
    def of(cls, target: Target, requested_at: datetime, *, scheduled: bool) -> Self:
        sources = tuple(source.fingerprint for source in target.sources)
        return cls(
            scope=str(target.scope),
            sources=sources,
            dropped=target.dropped,
            requested_at=requested_at,
            scheduled=scheduled,
        )

    def target(self, configured: Sequence[Source]) -> Target | None:
        """None if a deploy has changed any of its sources: with only the rest, clusters would seem gone."""
        known = {source.fingerprint: source for source in configured}
        if not known.keys() >= set(self.sources):
            return None
        return Target(Scope.parse(self.scope), tuple(known[name] for name in self.sources), self.dropped)
