"""A scope's head: the one object that is ever rewritten, and the root of all that is committed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from gpufleet.model.scope import Scope
from gpufleet_schemas import Incident
from gpufleet_schemas.base import Time

FRESH_INTERVALS = 3
"""A read counts as observed until the next one if that comes within this many intervals."""


@dataclass(frozen=True)
class Chain:
    """Where the scope's committed objects are."""

    sequence: int = 0
    """How many change sets are committed."""
    change_set: str | None = None
    snapshot: str | None = None
    baseline: str | None = None
    """The first snapshot."""
    last_event: int = 0
    """The number of the last committed event."""


@dataclass(frozen=True)
class ReadStatus:
    """How reading a scope's list of clusters, or one cluster, has gone."""

    name: str | None = None
    read_at: Time | None = None
    """When the last complete read began."""
    interval_seconds: float = 0
    """The interval in force at that read."""
    error: str | None = None
    failing_since: Time | None = None
    held_since: Time | None = None
    """When its removal, or that of all its nodes, was first seen and held."""

    def observed_until(self, next_read: datetime) -> datetime | None:
        """Until when the last read counts as observed, if the next comes at `next_read`."""
        if self.read_at is None:
            return None
        interval = timedelta(seconds=self.interval_seconds)
        is_in_time = next_read - self.read_at <= FRESH_INTERVALS * interval
        return next_read if is_in_time else self.read_at + interval

    def is_stale(self, now: datetime) -> bool:
        return bool(self.error or self.held_since) or self.observed_until(now) != now


@dataclass(frozen=True)
class Reads:
    """How reading the cloud has gone."""

    complete_at: Time | None = None
    """When the last sync began that read every cluster."""
    listing: ReadStatus = field(default_factory=ReadStatus)
    clusters: Mapping[str, ReadStatus] = field(default_factory=dict)
    excluded: tuple[str, ...] = ()
    """Clusters that exist but that filters leave out."""
    ever_held_clusters: bool = False
    described_through: Time | None = None
    """When the daily round of per-node calls last moved on."""
    undescribed: tuple[str, ...] = ()
    """Nodes whose per-node call was due again, and has yet to answer."""
    warnings: tuple[str, ...] = ()

    @property
    def errors(self) -> tuple[str, ...]:
        """What the last sync could not read."""
        if self.listing.error:
            return (self.listing.error,)
        return tuple(f"cluster {s.name or id}: {s.error}" for id, s in self.clusters.items() if s.error)

    def is_stale(self, now: datetime, cluster_id: str | None = None) -> bool:
        """Of a cluster's records, or without one, of the scope's list of clusters."""
        status = self.listing if cluster_id is None else self.clusters[cluster_id]
        return bool(self.listing.error) or status.is_stale(now)


@dataclass(frozen=True, slots=True)
class NotReady:
    """What incidents must remember of a node that is not ready."""

    since: Time | None
    """When it was first seen not ready; None if it has never been ready."""
    instance_id: str | None
    """The last machine it had."""


@dataclass(frozen=True, slots=True)
class OpenIncident:
    incident: Incident
    cluster_id: str
    group: str
    node_id: str
    """The node whose readiness would close it: the one that was lost, or its latest successor."""
    instance_id: str | None
    vacant_since: Time | None = None
    """When that node was first seen terminating or gone."""


@dataclass(frozen=True)
class OpenAlert:
    alert_id: str
    name: str
    subject: str
    severity: str
    raised_at: Time
    clusters: tuple[str, ...] = ()
    owners: tuple[str, ...] = ()
    incidents: tuple[Incident, ...] = ()


@dataclass(frozen=True)
class Health:
    """What is wrong with the fleet, and who has been told."""

    not_ready: Mapping[str, NotReady] = field(default_factory=dict)
    incidents: tuple[OpenIncident, ...] = ()
    short_seconds: Mapping[str, float] = field(default_factory=dict)
    """For each group that is short, for how much observed time it has been."""
    alerts: tuple[OpenAlert, ...] = ()


@dataclass(frozen=True)
class Head:
    scope: str
    run_id: str = ""
    """The sync that last committed. Publishing does not change it."""
    time: Time | None = None
    """When that sync began."""
    retired: bool = False
    published_through: int | None = None
    """The number up to which events have reached the bus; None if the scope has never had one."""
    chain: Chain = field(default_factory=Chain)
    reads: Reads = field(default_factory=Reads)
    health: Health = field(default_factory=Health)

    @property
    def where(self) -> Scope:
        return Scope.parse(self.scope)

    @property
    def unpublished(self) -> int:
        return 0 if self.published_through is None else self.chain.last_event - self.published_through
