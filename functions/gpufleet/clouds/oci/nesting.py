"""Gives each instance one cluster, the innermost, though the clusters around that one list it too.

An outer cluster takes a new instance only when every inner member list, read after its own, lacks it. It
never takes one known to be another's. No filter plays a part, and a doubt makes the outer one unreadable.
"""

from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import dataclass, field
from functools import partial

from gpufleet.adapter.caller import Caller, Shared
from gpufleet.adapter.last_known import Known
from gpufleet.clouds.oci.api import Api
from gpufleet.clouds.oci.clusters import parent_of
from gpufleet.clouds.oci.rows import (
    COMPUTE_CLUSTER,
    MEMORY_CLUSTER,
    NETWORK,
    Row,
    Summary,
    is_dead,
    record_id,
    state_of,
)
from gpufleet.support.failures import CloudError, OutOfTime
from gpufleet.support.threads import start_each

_MEMBER_TAG = "oci:compute:gpumemorycluster"


@dataclass
class _Inner:
    """The clusters inside one cluster, by OCID."""

    members: set[str] = field(default_factory=set)
    read: set[str] = field(default_factory=set)
    unread: dict[str, CloudError] = field(default_factory=dict)

    def may_own(self, instance: Row) -> bool:
        if instance["id"] in self.members:
            return True
        # The tag can be edited, so it counts only where the list that it points to was not read.
        tag = (instance.get("freeformTags") or {}).get(_MEMBER_TAG) or ""
        if tag.startswith("ocid1.") and tag not in self.read:
            return True
        # A member list may gain an instance later, or lose it sooner, than the outer one.
        return bool(self.read or self.unread) and state_of(instance) in ("PROVISIONING", "TERMINATING")


class Nesting:
    def __init__(self, api: Api, calls: Caller, compartment: str) -> None:
        self._api = api
        self._calls = calls
        self._compartment = compartment
        self._shared = Shared(calls)

    def members(self, cluster: Summary) -> list[Row]:
        """All that the cluster lists, read once for it and the cluster around it."""
        return self._shared.get(cluster.row["id"], partial(self._members_now, cluster))

    def own_members(self, outer: Summary, listed: list[Row], known: Known) -> list[Row]:
        outer_id = outer.row["id"]
        inside = {"compute_cluster_id": outer_id} if outer.kind == COMPUTE_CLUSTER else {}
        clusters = self._clusters(MEMORY_CLUSTER, **inside)
        inner = self._read(clusters, self.members)
        kept, new = [], []
        for instance in listed:
            before = known.node(record_id(instance["id"]))
            if before is None:
                new.append(instance)
            elif before.cluster_id == record_id(outer_id) and instance["id"] not in inner.members:
                kept.append(instance)
        if all(map(inner.may_own, new)):
            return kept
        # The shared member lists may be older than `listed`, so newcomers, which are rare, get fresh ones.
        inner = self._read([*clusters, *self._networks_in(outer)], self._members_now)
        new = [instance for instance in new if not inner.may_own(instance)]
        if new and inner.unread:
            id, error = min(inner.unread.items())
            cause = f"its new instances may belong to {id}, which cannot be read: {error.cause}"
            raise type(error)(cause, advice=error.advice, operation=error.operation)
        return kept + new

    def _networks_in(self, outer: Summary) -> list[Summary]:
        listed = self._clusters(NETWORK) if outer.kind == COMPUTE_CLUSTER else []
        live = [network for network in listed if not is_dead(network.row)]
        described = self._calls.map(lambda network: self._api.described(*network), live)
        return [Summary(NETWORK, row) for row in described if parent_of(row) == outer.row["id"]]

    def _read(self, clusters: list[Summary], members_of: Callable[[Summary], list[Row]]) -> _Inner:
        futures = start_each(
            lambda c: [] if is_dead(c.row) else members_of(c), clusters, self._calls.concurrency
        )
        # Half the time left, so that a list that hangs does not take the outer cluster with it.
        wait(futures, self._calls.remaining / 2)
        inner = _Inner()
        for cluster, future in zip(clusters, futures, strict=True):
            error = future.exception() if future.done() else OutOfTime("no answer came in time")
            if isinstance(error, CloudError):
                future.cancel()
                inner.unread[cluster.row["id"]] = error
            else:
                inner.members.update(member["id"] for member in future.result())
                inner.read.add(cluster.row["id"])
        return inner

    def _clusters(self, kind: str, **filters: str) -> list[Summary]:
        return [Summary(kind, row) for row in self._api.clusters(kind, self._compartment, **filters)]

    def _members_now(self, cluster: Summary) -> list[Row]:
        return self._api.members(cluster.kind, cluster.row["id"], self._compartment)
