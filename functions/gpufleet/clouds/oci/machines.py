"""Reads the GPU machines of a compartment that no managed cluster holds."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

from gpufleet.adapter.caller import Caller
from gpufleet.adapter.catalogue import Catalogue
from gpufleet.adapter.interface import ClusterRead, Machine
from gpufleet.adapter.last_known import Known
from gpufleet.adapter.owners import Owners
from gpufleet.clouds.oci.lookups import Lookups
from gpufleet.clouds.oci.nesting import Nesting
from gpufleet.clouds.oci.normalize import (
    KINDS,
    OKE,
    Json,
    is_accelerated,
    is_dead,
    is_in_transit,
    record_id,
    tag,
)
from gpufleet.clouds.oci.normalize.claims import KARPENTER_TAG, Claims, known_instance_pools
from gpufleet.clouds.oci.normalize.membership import MEMBER_TAG
from gpufleet.clouds.oci.normalize.nodes import node_record
from gpufleet.clouds.oci.normalize.pools import POOL_TAG, Pools, compute_cluster_of, node_pool_of, pool_ids
from gpufleet.clouds.oci.permissions import KUBERNETES_CLUSTERS
from gpufleet.clouds.oci.pools import PoolLookups
from gpufleet.model.scope import Scope
from gpufleet.support.failures import CloudError

# Addresses are listed for all of a compartment's instances, which among this many others is rarely worth it.
_CROWD = 1000


class Machines:
    def __init__(
        self,
        scope: Scope,
        caller: Caller,
        catalogue: Catalogue,
        lookups: Lookups,
        pools: PoolLookups,
        nesting: Nesting,
    ) -> None:
        self._scope, self._caller, self._catalogue = scope, caller, catalogue
        self._lookups, self._pools, self._nesting = lookups, pools, nesting
        self.listed_by: dict[str, str] = {}
        """The managed cluster that has just listed an instance, whether or not it then kept it."""
        self.clusters_read: set[str] = set()

    def listing(self) -> list[Machine]:
        """OCI cannot filter on the shape."""
        return [
            Machine(id, each, is_dead(each))
            for id, each in self._lookups.instances(self._scope.account).items()
            if is_accelerated(each.get("shape"), self._catalogue, each.get("shapeConfig"))
        ]

    def read(self, machines: Sequence[Machine], known: Known) -> list[ClusterRead]:
        holders = self._holders(known)
        instances = [m.raw for m in machines if not self._is_managed(m.raw, holders, known)]
        around = self._lookups.instances(self._scope.account)
        last = {each["id"]: known.node(record_id(each["id"])) for each in instances}
        needs_addresses = len(around) - len(instances) < _CROWD or not all(
            node and node.private_ip for node in last.values()
        )
        sightings = self._caller.start(
            lambda: self._lookups.sightings(instances, with_instances=False, with_addresses=needs_addresses)
        )
        had_kubernetes = bool(known.clusters_of([OKE]))
        in_kubernetes = had_kubernetes or any(node_pool_of(e) or tag(e, KARPENTER_TAG) for e in instances)
        kubernetes = self._caller.start(
            lambda: self._pools.listing(KUBERNETES_CLUSTERS) if in_kubernetes else {}
        )
        pools = self._pools.pools(instances, {id for _, id in known_instance_pools(known)}, had_kubernetes)
        # A node pool that is placed in one of these compute clusters is a group of that cluster.
        inside = {id for id, pool in (pools.node_pools or {}).items() if compute_cluster_of(pool) in holders}
        if pools.node_pools:
            rest = {id: pool for id, pool in pools.node_pools.items() if id not in inside}
            pools = Pools(rest, pools.instance_pools)
        seen = [
            each
            for each in self._caller.result(sightings)
            if node_pool_of(each.member) not in inside and not _is_foreign(each.member, holders, pools, known)
        ]
        claims = Claims([each.member for each in seen], pools, self._caller.result(kubernetes), known)
        sized = claims.pools(around, self._scope.account, self._catalogue)
        owners = Owners(self._scope, known, self._catalogue, sized, claims.unanswered)
        nodes = []
        for each in seen:
            id, its_claims = each.member["id"], claims.on(each.member)
            place = owners.place(id, each.member.get("shape"), its_claims)
            node = node_record(each, place, last[id], self._catalogue)
            if its_claims and its_claims[0].kind == OKE:  # OKE names a node by its address.
                node = node.model_copy(update={"hostname": node.private_ip})
            nodes.append(node)
        return owners.clusters(nodes)

    def _is_managed(self, instance: Json, holders: dict[str, str], known: Known) -> bool:
        """Whether it points to a managed cluster here, which may lack it only by accident."""
        signs = (tag(instance, MEMBER_TAG), node_pool_of(instance), tag(instance, POOL_TAG))
        holder = next((holders[s] for s in signs if s in holders), self.listed_by.get(instance["id"]))
        if holder is None:
            return False
        was_there = (known.group_of(instance["id"]) or ("",))[0] == holder
        return was_there or is_in_transit(instance) or holder not in self.clusters_read

    def _holders(self, known: Known) -> dict[str, str]:
        """The ids of the scope's managed clusters, by their own OCIDs and those of their pools."""
        holders: dict[str, str] = {}
        for kind in KINDS:
            for held in known.clusters_of([kind]):
                id = held.cluster.id
                pools = (pool for group in known.groups(id) for pool in pool_ids(group))
                holders |= dict.fromkeys([held.cluster.record().native_id, *pools], id)
            with suppress(CloudError):  # The listing reports its own failure.
                for _, resource in self._nesting.listing(kind):
                    ocids = (each["id"] for each in [resource, *resource.get("instancePools", ())])
                    holders |= dict.fromkeys(ocids, record_id(resource["id"]))
        return holders


def _is_foreign(instance: Json, holders: dict[str, str], pools: Pools, known: Known) -> bool:
    """Whether it is in a GPU memory cluster or a cluster network of another compartment, which counts it."""
    rack = tag(instance, MEMBER_TAG)
    pool = None if node_pool_of(instance) else pools.instance_pool_of(instance)
    if pools.instance_pools is None:
        is_pool_here = known.group_of(instance["id"]) is not None
    else:
        is_pool_here = pool in pools.instance_pools
    if (rack is None or rack in holders) and (pool is None or is_pool_here):
        return False
    return known.is_another_scopes(instance["id"], datetime.fromisoformat(instance["timeCreated"]))
