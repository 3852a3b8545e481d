"""Lists a scope's clusters and their members, and settles whose each instance is."""

from collections.abc import Callable
from concurrent.futures import wait
from functools import partial

from gpufleet.adapter.caller import Caller, Shared
from gpufleet.adapter.last_known import Known
from gpufleet.clouds.oci.api import Api
from gpufleet.clouds.oci.normalize import (
    COMPUTE_CLUSTER,
    MEMORY_CLUSTER,
    NETWORK,
    Json,
    Summary,
    is_dead,
    record_id,
)
from gpufleet.clouds.oci.normalize.clusters import (
    parent_of,
)
from gpufleet.clouds.oci.normalize.membership import InnerClusters
from gpufleet.support.failures import CloudError, Denied, OutOfTime
from gpufleet.support.threads import start_each
from gpufleet_schemas import Node


class Nesting:
    """Gives each instance one cluster, the innermost, though the clusters around that one list it too.

    An outer cluster takes a new instance only when every inner member list, read after its own, lacks it.
    It never takes one known to be another's. Filters play no part, and in doubt the outer one is unreadable.
    A listing that is refused leaves no doubt, unless it has shown a cluster inside this one before.
    """

    def __init__(self, api: Api, caller: Caller, compartment: str) -> None:
        self._api = api
        self._caller = caller
        self._compartment = compartment
        self._shared = Shared(caller)

    def listing(self, kind: str) -> list[Summary]:
        """The scope's clusters of one kind, as first listed."""
        return self._shared.get(kind, partial(self._clusters, kind))

    def members(self, cluster: Summary) -> list[Json]:
        """All that the cluster lists, read once for it and the cluster around it."""
        return self._shared.get(cluster.resource["id"], partial(self._members_now, cluster))

    def own_members(self, outer: Summary, listed: list[Json], known: Known) -> list[Json]:
        outer_id = outer.resource["id"]
        inside = {"compute_cluster_id": outer_id} if outer.kind == COMPUTE_CLUSTER else {}
        records = [known.node(record_id(instance["id"])) for instance in listed]
        failed = self._failed_listings(outer)
        doubts = _doubts(failed, records, known)
        clusters = [] if MEMORY_CLUSTER in failed else self._clusters(MEMORY_CLUSTER, **inside)
        may_hold_networks = outer.kind == COMPUTE_CLUSTER and NETWORK not in failed
        # A network that is seen for the first time takes back the nodes that this cluster held meanwhile.
        networks = self.listing(NETWORK) if may_hold_networks else []
        unknown = [each for each in networks if not known.cluster(record_id(each.resource["id"]))]
        inner = self._read(clusters, self.members)
        inner.members |= self._read(unknown, self.members).members
        kept, new = [], []
        for instance, before in zip(listed, records, strict=True):
            if before is None:
                new.append(instance)
            elif before.cluster_id == record_id(outer_id) and instance["id"] not in inner.members:
                kept.append(instance)
        if all(map(inner.may_own, new)):
            return kept
        # The shared member lists may be older than `listed`, so newcomers, which are rare, get fresh ones.
        networks = self._networks_in(outer) if may_hold_networks else []
        inner = self._read([*clusters, *networks], self._members_now)
        new = [instance for instance in new if not inner.may_own(instance)]
        if new and doubts:
            raise doubts[0]
        if new and inner.unread:
            id, error = min(inner.unread.items())
            cause = f"its new instances may belong to {id}, which cannot be read: {error.cause}"
            raise type(error)(cause, advice=error.advice, operation=error.operation)
        return kept + new

    def _failed_listings(self, outer: Summary) -> dict[str, CloudError]:
        """By the kinds of cluster that may be inside this one."""
        failed = {}
        for kind in (MEMORY_CLUSTER, NETWORK) if outer.kind == COMPUTE_CLUSTER else (MEMORY_CLUSTER,):
            try:
                self.listing(kind)
            except CloudError as error:
                failed[kind] = error
        return failed

    def _networks_in(self, outer: Summary) -> list[Summary]:
        live = [network for network in self._clusters(NETWORK) if not is_dead(network.resource)]
        described = self._caller.map(lambda network: self._api.described(*network), live)
        return [
            Summary(NETWORK, resource)
            for resource in described
            if parent_of(resource) == outer.resource["id"]
        ]

    def _read(self, clusters: list[Summary], members_of: Callable[[Summary], list[Json]]) -> InnerClusters:
        futures = start_each(
            lambda c: [] if is_dead(c.resource) else members_of(c), clusters, self._caller.concurrency
        )
        # Half the time left, so that a list that hangs does not take the outer cluster with it.
        wait(futures, self._caller.remaining / 2)
        inner = InnerClusters()
        for cluster, future in zip(clusters, futures, strict=True):
            error = future.exception() if future.done() else OutOfTime("no answer came in time")
            if isinstance(error, CloudError):
                future.cancel()
                inner.unread[cluster.resource["id"]] = error
            else:
                inner.members.update(member["id"] for member in future.result())
                inner.read.add(cluster.resource["id"])
        return inner

    def _clusters(self, kind: str, **filters: str) -> list[Summary]:
        return [
            Summary(kind, resource) for resource in self._api.clusters(kind, self._compartment, **filters)
        ]

    def _members_now(self, cluster: Summary) -> list[Json]:
        return self._api.members(cluster.kind, cluster.resource["id"], self._compartment)


def _doubts(failed: dict[str, CloudError], listed: list[Node | None], known: Known) -> list[CloudError]:
    """The errors of the failed listings that may hide a cluster around some of these known nodes."""
    ids = {node.cluster_id for node in listed if node} if failed else ()
    kinds = {cluster.kind for cluster in map(known.cluster, ids) if cluster}
    return [error for kind, error in failed.items() if kind in kinds or not isinstance(error, Denied)]
