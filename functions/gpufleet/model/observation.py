"""What one sync brings to `reconcile`: its circumstances, and what it learned from the cloud."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, NamedTuple
from uuid import NAMESPACE_URL, uuid5

from gpufleet.model.evidence import Evidence, Loan
from gpufleet.model.head import BlindSpot
from gpufleet.model.scope import Scope
from gpufleet.model.snapshot import Snapshot
from gpufleet_schemas import Cluster, Node, Reservation

if TYPE_CHECKING:
    from gpufleet.support.failures import CloudError


@dataclass(frozen=True)
class Traits:
    """How one cloud differs from the others, in what reconciling must know."""

    nodes_can_move: bool = True
    """A machine can leave one cluster for another."""
    lists_managed_machines: bool = True
    """Its listing of machines has the managed clusters' nodes too, and a machine can pass between the two."""
    borrows_machines: bool = False
    """Its machines may be another cloud's, whose record is then the only one."""
    not_found_states: tuple[str, ...] = ()
    """The native states of a node whose machine the cloud cannot find."""
    self_sizing_kinds: tuple[str, ...] = ()
    """In clusters of these kinds the desired size falls by itself when a node is terminated."""
    rolling_kinds: tuple[str, ...] = ()
    """In clusters of these kinds a group that is `updating` replaces its machines on purpose."""
    sign_in_operations: tuple[str, ...] = ()
    """The calls that enter an account. If one is denied, it is denied in all of the account's regions."""
    takes_evidence: bool = False
    """Something outside the cloud's API reports on its machines' health."""
    repairs_itself: Callable[[Cluster], bool] = lambda cluster: False
    """Whether the cluster acts on a reported fault without a person."""


@dataclass(frozen=True)
class Run:
    """One attempt to sync a scope."""

    scope: Scope
    id: str
    time: datetime
    """The scope's time: the clock's, unless an earlier sync was later."""
    clock_time: datetime
    interval: timedelta
    idle_interval: timedelta
    """The interval for as long as the scope has never held a cluster."""
    shortfall_after: timedelta
    shortfall_tolerance: float
    critical_share: float
    maintenance_after: timedelta
    warn_before: timedelta
    supplies: Mapping[str, Sequence[str]]
    """The fields that each of the cloud's optional operations supplies."""
    traits: Traits
    console_url: Callable[[Scope, Cluster | None, Node | None], str | None]
    store_address: str
    snapshot_key: str
    change_set_key: str
    """Where this run's objects go, if it makes any."""

    def new_id(self, what: str) -> str:
        return str(uuid5(NAMESPACE_URL, f"gpufleet:{self.scope}:{self.id}:{what}"))


class Unread(NamedTuple):
    name: str | None
    error: "CloudError"


class Move(NamedTuple):
    """Another scope has a cluster, and has read it since this time."""

    scope: str
    since: datetime


class ForeignCluster(NamedTuple):
    """Another scope's cluster, to which some of this scope's machines are left."""

    cluster_id: str
    kind: str
    scope: Scope | None
    """The cluster's own, if the cloud tells."""
    blind_spot: BlindSpot
    """What to report if nothing reads the cluster."""


class Lockout(NamedTuple):
    """An account of several scopes cannot be entered."""

    is_spoken_for: bool
    """Another of its scopes raises the alert."""
    clusters: tuple[str, ...] = ()
    owners: tuple[str, ...] = ()
    """Those of all its scopes."""


@dataclass(frozen=True)
class Observation:
    """What was read completely is kept apart from what was not."""

    error: "CloudError | None" = None
    """Why the scope's clusters could not be listed. Nothing else is then known."""
    read: Snapshot = field(default_factory=dict)
    unread: Mapping[str, Unread] = field(default_factory=dict)
    excluded: Set[str] = frozenset()
    """Clusters that the config leaves out."""
    dead: Set[str] = frozenset()
    """Clusters and nodes that the cloud lists as deleted."""
    moved: Mapping[str, Move] = field(default_factory=dict)
    """The clusters and machines that are missing here because another scope has them."""
    declared: Set[str] = frozenset()
    """Groups whose desired size comes from the config."""
    listed_kinds: Set[str] = frozenset()
    """Where a scope has several listings, the kinds of cluster whose listing answered."""
    unwanted_kinds: Set[str] = frozenset()
    """Those that the config leaves out."""
    failed_listings: Mapping[str, "CloudError"] = field(default_factory=dict)
    """Those that failed, by what they list. Their known clusters are in `unread`."""
    reservations: Mapping[str, "Sequence[Reservation] | CloudError"] = field(default_factory=dict)
    """What each operation that lists them answered, or why it did not. Empty if the config wants none."""
    blind_spots: tuple[BlindSpot, ...] = ()
    foreign_clusters: Sequence[ForeignCluster] = ()
    evidence: Sequence[Evidence] = ()
    providers: Mapping[str, str] = field(default_factory=dict)
    """For a node whose machine is another cloud's, that cloud's name."""
    left_to: tuple[str, ...] = ()
    handed_over: Set[str] = frozenset()
    """The records that come or go only because another scope lets go of their machines, or takes them."""
    handed_on: Set[str] = frozenset()
    """The other scopes' clusters that take them."""
    loans: Mapping[str, Loan] = field(default_factory=dict)
    """What other scopes say of this one's machines."""
    lockout: Lockout | None = None
    is_retirement: bool = False
    """The cloud was not asked: the scope is being ended, or that is being undone."""
    is_abandonment: bool = False
    """The cloud was not asked: the config that synced the scope no longer leads to it."""
    warnings: tuple[str, ...] = ()
    described_through: datetime | None = None
    undescribed: tuple[str, ...] | None = None
    """These two are None unless the per-node calls were made."""

    @property
    def holds_any(self) -> bool:
        """Whether the scope has a cluster or a reservation."""
        answers = (each for each in self.reservations.values() if not isinstance(each, Exception))
        return bool(self.read or self.unread or any(answers))
