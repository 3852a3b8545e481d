"""A scope's head: the one object that is ever rewritten, and the root of all that is committed."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Annotated

from pydantic import BeforeValidator, PlainSerializer

from gpufleet.model.clock import CLOUDS_TIME, Clock
from gpufleet.model.evidence import Verdict
from gpufleet.model.reservations import Reservations, Reserved
from gpufleet.model.scope import Scope
from gpufleet_schemas import EventData, Incident
from gpufleet_schemas.base import Time

FRESH_INTERVALS = 3
"""A read counts as observed until the next one if that comes within this many intervals."""
FIRST_BUS = ""
"""The key of a cursor whose bus is not known. The next sync that has a bus takes it over."""
_IN_USE = timedelta(days=1)

_Bits = Annotated[
    int,
    BeforeValidator(lambda bits: int(bits, 16) if isinstance(bits, str) else bits),
    PlainSerializer(lambda bits: f"{bits:x}"),
]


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
    """When its removal, or that of many of its nodes, was first seen and held."""
    first_read_at: Time | None = None
    cause: str | None = None
    """The call and the kind of its error, which reads that fail alike have in common."""

    def observed_until(
        self, next_read: datetime, next_interval: timedelta = timedelta.max
    ) -> datetime | None:
        """Until when the last read counts as observed, if the next comes at `next_read`."""
        if self.read_at is None:
            return None
        # Guard: the shorter of two intervals applies.
        interval = min(timedelta(seconds=self.interval_seconds), next_interval)
        is_in_time = next_read - self.read_at <= FRESH_INTERVALS * interval
        return next_read if is_in_time else self.read_at + interval

    def is_overdue(self, now: datetime, interval: timedelta) -> bool:
        """Whether it has failed for long enough to alert."""
        return self.failing_since is not None and now - self.failing_since >= FRESH_INTERVALS * interval

    def is_stale(self, now: datetime) -> bool:
        return bool(self.error or self.held_since) or self.observed_until(now) != now


@dataclass(frozen=True)
class BlindSpot:
    """Something that gpufleet cannot see, and that must not pass for healthy or absent."""

    operation: str
    what: str
    fix: str

    def __str__(self) -> str:
        return f"blind spot: {self.what} without {self.operation}. {self.fix}"


@dataclass(frozen=True)
class Reads:
    """How reading the cloud has gone."""

    complete_at: Time | None = None
    """When the last sync began that read every cluster."""
    listing: ReadStatus = field(default_factory=ReadStatus)
    clusters: Mapping[str, ReadStatus] = field(default_factory=dict)
    by_format_1: bool = False
    """The last read was made by the version that wrote that format."""
    listed_kinds: tuple[str, ...] = ()
    """Where a scope has several listings, the kinds of cluster whose listing has ever answered."""
    failed_listings: Mapping[str, ReadStatus] = field(default_factory=dict)
    """Those of several listings that fail, by what they list."""
    reservation_reads: Mapping[str, ReadStatus] = field(default_factory=dict)
    """By the operation that lists them."""
    blind_spots: tuple[BlindSpot, ...] = ()
    excluded: tuple[str, ...] = ()
    """Clusters that exist but that filters leave out."""
    declared: tuple[str, ...] = ()
    """Groups whose desired size comes from the config."""
    left_to: tuple[str, ...] = ()
    """For a Kubernetes scope, the clouds' scopes that hold its machines."""
    missing: Mapping[str, Time] = field(default_factory=dict)
    """Clusters and nodes that are kept although every read since this time has lacked them."""
    ever_held_clusters: bool = False
    """Or reservations."""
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
        of_listings = [status.error for status in self.failed_listings.values() if status.error]
        of_clusters = (
            (s.name or id, s.error) for id, s in self.clusters.items() if s.error not in of_listings
        )
        return (*of_listings, *(f"cluster {name}: {error}" for name, error in of_clusters if error))

    def is_stale(self, now: datetime, cluster_id: str | None = None) -> bool:
        """Of a cluster's records, or without one, of the scope's list of clusters."""
        if cluster_id is None and self.failed_listings:
            return True
        status = self.listing if cluster_id is None else self.clusters[cluster_id]
        return bool(self.listing.error) or status.is_stale(now)

    def has_stale(self, now: datetime) -> bool:
        """Whether anything in the scope is stale."""
        return bool(self.missing) or any(self.is_stale(now, id) for id in (None, *self.clusters))


@dataclass(frozen=True, slots=True)
class NotReady:
    """What incidents must remember of a node that is not ready."""

    since: Time | None
    """When it was first seen not ready; None if it has never been ready."""
    instance_id: str | None
    """The last machine it had."""
    is_planned: bool = False
    """It left service for maintenance or a stop."""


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
    standby: str | None = None
    """A node that joined the group since, and that succeeds this one if it leaves and is not missed."""
    standby_ready_at: Time | None = None


@dataclass(frozen=True, slots=True)
class EndedIncident:
    """What tells a node that keeps failing from one that fails for the first time."""

    node_id: str
    opened_at: Time
    closed_at: Time

    @classmethod
    def of(cls, incident: Incident) -> "EndedIncident":
        return cls(incident.node_id, incident.opened_at, incident.closed_at or incident.opened_at)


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
    summary: str = ""
    """Empty for an alert that format 1 stored."""
    due_at: Time | None = field(default=None, metadata=CLOUDS_TIME)
    covers: tuple[str, ...] = ()
    """What else it speaks for: flapping nodes, clusters that fail alike, days, or a reservation's groups."""

    @classmethod
    def of(
        cls, name: str, subject: str, raised_at: datetime, told: EventData, covers: Iterable[str] = ()
    ) -> "OpenAlert":
        about = told.clusters, told.owners, told.incidents, told.summary, told.due_at
        return cls(told.alert_id or "", name, subject, told.severity, raised_at, *about, tuple(covers))


@dataclass(frozen=True)
class Health:
    """What is wrong with the fleet, and who has been told."""

    not_ready: Mapping[str, NotReady] = field(default_factory=dict)
    incidents: tuple[OpenIncident, ...] = ()
    short_seconds: Mapping[str, float] = field(default_factory=dict)
    """For each group that is short, for how much observed time it has been."""
    alerts: tuple[OpenAlert, ...] = ()
    verdicts: Mapping[str, Verdict] = field(default_factory=dict)
    """What outside evidence says of machines, by instance id."""
    ended: tuple[EndedIncident, ...] = ()
    """Those of the last week, of the nodes that are still there."""
    maintenance_since: Mapping[str, Time] = field(default_factory=dict)
    """When each node that is in maintenance was first seen so."""


@dataclass(frozen=True)
class Cursor:
    """Which of a scope's events a bus has accepted."""

    through: int
    """It has every event up to this number, except those that are set aside."""
    set_aside: Mapping[str, _Bits] = field(default_factory=dict)
    """For the key of a change set, a bit for each of its events that the bus lacks, the first one lowest."""
    used_at: Time | None = None

    def has_all_before(self, change_set: str, first_event: int) -> bool:
        return self.through >= first_event - 1 and all(key >= change_set for key in self.set_aside)

    def unpublished(self, last_event: int) -> int:
        return last_event - self.through + sum(bits.bit_count() for bits in self.set_aside.values())


@dataclass(frozen=True)
class Head:
    scope: str
    run_id: str = ""
    """The sync that last committed. Publishing does not change it."""
    time: Time | None = None
    """When that sync began."""
    retired: bool = False
    left_out: bool = False
    """Discovery no longer finds the scope, and it never held anything. Its next sync, if any, undoes this."""
    chain: Chain = field(default_factory=Chain)
    reads: Reads = field(default_factory=Reads)
    health: Health = field(default_factory=Health)
    reservations: Mapping[str, Reserved] = field(default_factory=dict)
    """By id."""
    clock: Clock = field(default_factory=Clock)
    cursors: Mapping[str, Cursor] = field(default_factory=dict)
    """By each bus's ARN, or its name until it is reached. A scope that has never had a bus has none."""
    stack_settings: Mapping[str, str] | None = None
    """If a deployed stack syncs the scope, the settings that any other sync must share."""
    writer: str | None = None
    """Stands for the stack, or the config file and its machine, that syncs the scope."""
    overflow: str | None = None
    """The key of the object that holds what grows with the number of nodes, if that is large."""

    @property
    def where(self) -> Scope:
        return Scope.parse(self.scope)

    @property
    def is_over(self) -> bool:
        """No sync of it is expected, so it is not stale."""
        return self.retired or self.left_out

    @property
    def trusted_time(self) -> datetime | None:
        """A time that has certainly come: the scope's own, or that from before an unconfirmed leap."""
        return self.clock.leap.start if self.clock.leap else self.time

    @property
    def known_reservations(self) -> Reservations:
        return {id: each.reservation for id, each in self.reservations.items()}

    def status_of(self, id: str) -> ReadStatus | None:
        """How reading a cluster or a reservation has gone."""
        if id in self.reservations:
            return self.reads.reservation_reads.get(self.reservations[id].operation)
        return self.reads.clusters.get(id)

    def is_stale(self, now: datetime, id: str) -> bool:
        """Of a cluster or a reservation."""
        status = self.status_of(id)
        return bool(self.reads.listing.error) or status is None or status.is_stale(now)

    def cursor(self, bus: str | None = None) -> Cursor | None:
        """The cursor of the bus with this ARN or name.

        A bus that has none starts where the one furthest behind stands, of those lately in use. So what
        was waiting goes to a bus whose name has been corrected.
        """
        named = [each for key, each in self.cursors.items() if bus and is_same_bus(bus, key)]
        candidates = named or list(self.cursors.values())
        latest = max((each.used_at for each in candidates if each.used_at), default=None)
        in_use = (
            each for each in candidates if not (latest and each.used_at) or latest - each.used_at < _IN_USE
        )
        return max(in_use, key=lambda each: each.unpublished(self.chain.last_event), default=None)

    def unpublished(self, bus: str | None = None) -> int:
        cursor = self.cursor(bus)
        return cursor.unpublished(self.chain.last_event) if cursor else 0


def is_same_bus(one: str, other: str) -> bool:
    return one in (other, other.rpartition("/")[2]) or other == one.rpartition("/")[2]
