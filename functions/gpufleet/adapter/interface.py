"""What a cloud must provide. Adapters fetch and normalize; they never retry, diff, store or publish."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from gpufleet.adapter.caller import Caller, Operation
from gpufleet.adapter.catalogue import Catalogue
from gpufleet.adapter.last_known import Known
from gpufleet.adapter.source import Source
from gpufleet.model.evidence import Evidence
from gpufleet.model.kinds import RESERVATION
from gpufleet.model.observation import ForeignCluster, Traits
from gpufleet.model.scope import Scope
from gpufleet.support.failures import CloudError
from gpufleet_schemas import Cluster, Group, Node, Reservation

S = TypeVar("S", bound=Source)


@dataclass(frozen=True)
class Listed:
    """A cluster as a listing shows it."""

    id: str
    """The id that its record will have."""
    name: str | None
    raw: Any = None
    dead: bool = False
    """Listed as deleted: proof of removal, and never read."""


@dataclass(frozen=True)
class FailedListing:
    """One of a scope's several listings did not answer, so nothing is known of the clusters of its kinds."""

    kinds: tuple[str, ...]
    what: str
    """Its clusters in words, such as "GPU memory clusters"."""
    error: CloudError


@dataclass(frozen=True)
class ClusterRead:
    """One cluster, whole. The core sets `owner` and `alias_id`, and drops repeated ids."""

    cluster: Cluster
    groups: Sequence[Group]
    nodes: Sequence[Node]
    dead_nodes: frozenset[str] = frozenset()
    """The ids of nodes listed as deleted."""
    providers: Mapping[str, str] = field(default_factory=dict)
    """With `Traits.borrows_machines`: by a node's id, the name of the cloud whose machine it is."""
    undivided: Group | None = None
    """Where Kubernetes pools give a managed cluster its groups, the `default` group that all its nodes
    would share otherwise. A size that the config declares for `default` is the whole cluster's, so the
    core then uses this in their place."""


@dataclass(frozen=True, slots=True)
class Machine:
    """A machine with an accelerator, as the scope's listing of instances shows it."""

    instance_id: str
    """As a managed cluster's node would have it."""
    raw: Any = None
    dead: bool = False
    """Listed as deleted: proof of removal, and never read."""


class Reader(ABC):
    """Reads one scope once, from several threads. Reading it again takes a new reader."""

    @abstractmethod
    def list_clusters(self) -> Sequence[Listed | FailedListing]:
        """Every cluster in the scope, or a `CloudError`. Of several listings, each fails alone."""

    @abstractmethod
    def read_cluster(self, listed: Listed, known: Known) -> ClusterRead:
        """The cluster with all its groups and nodes, or a `CloudError`: never a part.

        A second reader may be asked this of a `Listed` from the first, without listing again.
        """

    def list_machines(self) -> Sequence[Machine]:
        """Every machine in the scope that has or may have an accelerator, or a `CloudError`.

        It runs beside `list_clusters`, if the cloud has `machine_kinds`.
        """
        raise NotImplementedError

    def read_machines(self, machines: Sequence[Machine], known: Known) -> Sequence[ClusterRead]:
        """The clusters that `adapter.owners` makes of those machines that no managed cluster holds.

        Ask for sizes here, after the listing, so that nodes which a scale-down took meet the new size.
        """
        raise NotImplementedError

    def foreign_clusters(self, own: Set[str]) -> Sequence[ForeignCluster]:
        """The clusters, other than these, to which `list_machines` has left some of the scope's machines."""
        return ()

    def list_reservations(self, operation: Operation) -> Sequence[Reservation]:
        """The scope's own reservations of accelerated types, by one of `Cloud.reservation_operations`.

        The core makes the call optional, and sets `owner`.
        """
        raise NotImplementedError

    def selects(self, listed: Listed, source: Source) -> bool:
        """Whether the source's filters let the cluster through."""
        return True

    def describe_node(self, node: Node) -> Node:
        """The node with what `Cloud.node_operation` supplies filled in, and that call no longer pending."""
        return node


class Session(ABC):
    """One source's clients and tokens, kept between syncs for as long as its secret is the same."""

    @abstractmethod
    def scopes(self, caller: Caller) -> list[Scope]:
        """Every scope of the source, or a `CloudError`. `PartlyDiscovered` brings those that were found."""

    def found_empty(self, scope: Scope) -> bool:
        """Whether the last `scopes` left this one out only because nothing is in it."""
        return False

    @abstractmethod
    def reader(self, scope: Scope, caller: Caller, catalogue: Catalogue) -> Reader: ...


class Cloud(ABC, Generic[S]):
    """A cloud's declarations. Its package exports one as `CLOUD`, and imports no SDK until `connect`."""

    name: ClassVar[str]
    short_name: ClassVar[str | None] = None
    """Stands for a `name` of over 8 characters in the name of its IAM role, which would be too long."""
    title: ClassVar[str]
    other_names: ClassVar[tuple[str, ...]] = ()
    """What people may write for `name`, so that the config's error can suggest the right one."""
    source_model: type[S]
    example: ClassVar[dict[str, Any]]
    """The keys of a minimal source, for `gpufleet init`."""
    operations: ClassVar[tuple[Operation, ...]]
    concurrency: ClassVar[int] = 16
    traits: ClassVar[Traits] = Traits()
    may_be_private: ClassVar[bool] = False
    """Its API may be on a private network, so its Lambda function joins the subnets of `[deploy]`."""
    kinds: ClassVar[tuple[str, ...]] = ()
    """Its kinds of managed cluster, if it has several listings."""
    clusters_in_words: ClassVar[str] = "clusters"
    """What is not seen while `list_clusters` fails."""
    machine_kinds: ClassVar[tuple[str, ...]] = ()
    """The kinds that `read_machines` gives."""
    reservation_operations: ClassVar[tuple[Operation, ...]] = ()
    """Each lists some of a scope's reservations. They are among `operations` too."""
    node_operation: ClassVar[Operation | None] = None
    """A per-node call. The core makes it for nodes that have it pending, and for each node once a day."""

    @abstractmethod
    def connect(self, source: S, secret: str | None) -> Session:
        """Make no call yet. `secret` is the text behind `credentials`; without it, the local convention."""

    @abstractmethod
    def detect(self) -> dict[str, Any] | None:
        """A source table for the credentials on this machine, found without a network call."""

    @abstractmethod
    def policy(self, sources: Sequence[S]) -> str:
        """The least-privilege grants for these sources, ready to apply."""

    @abstractmethod
    def console_url(self, scope: Scope, cluster: Cluster | None, node: Node | None) -> str | None:
        """The console page of the node, else the cluster, else the scope. None if it has no console."""

    def detect_all(self) -> list[dict[str, Any]]:
        """What `detect` finds, and then any other sources that `gpufleet init` should offer."""
        return list(filter(None, [self.detect()]))

    def kinds_of(self, source: S) -> frozenset[str]:
        """What the source reads. Cluster filters choose managed clusters, and so leave out all else."""
        reserved = [RESERVATION] if self.reservation_operations else []
        known = self.kinds if source.cluster_filters else (*self.kinds, *self.machine_kinds, *reserved)
        return frozenset(source.kinds or known).intersection(known)

    def evidence_in(self, event: dict[str, Any]) -> list[Evidence]:
        """What one of the cloud's own events says of its machines' health. Needs `traits.takes_evidence`."""
        return []

    def operations_of(self, source: S) -> tuple[Operation, ...]:
        """The operations that this source may call."""
        return tuple(each for each in self.operations if source.discovers or not each.discovery)

    def member_template(self, sources: Sequence[S], caller_role: str) -> str | None:
        """A CloudFormation template for each account that the stack's role of this name reads."""
        return None

    def role_statements(self, source: S) -> list[dict[str, Any]]:
        """IAM statements that a Lambda role needs for this source, apart from reading its secret."""
        return []
