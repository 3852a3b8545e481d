"""Asks for the pools that some instances are in. A call that can tell nothing of them is not made."""

from collections.abc import Sequence, Set
from functools import partial

from gpufleet.adapter.caller import Caller, Operation
from gpufleet.clouds.oci import permissions as may
from gpufleet.clouds.oci.api import Api
from gpufleet.clouds.oci.normalize import Index, Json, by_id, is_dead, tag
from gpufleet.clouds.oci.normalize.pools import POOL_TAG, Pools, node_pool_of


class PoolLookups:
    """Clusters share no answer, since a size must be no older than the members that it is set against."""

    def __init__(self, api: Api, caller: Caller, compartment: str) -> None:
        self._api, self._caller, self._compartment = api, caller, compartment

    def pools(self, instances: Sequence[Json], known_ids: Set[str], had_kubernetes: bool = False) -> Pools:
        """`known_ids` has the pools that had a group before, and may have lost every member since."""
        outside = [each for each in instances if not node_pool_of(each)]
        known = {id for id in known_ids if not id.startswith("ocid1.nodepool.")}
        in_kubernetes = had_kubernetes or len(outside) < len(instances) or known != known_ids
        node_pools = self._caller.start(lambda: self.listing(may.NODE_POOLS) if in_kubernetes else {})
        instance_pools = self._instance_pools(outside, known)
        return Pools(self._caller.result(node_pools), instance_pools)

    def listing(self, operation: Operation) -> Index | None:
        fetch = partial(self._api.listing, operation, compartment_id=self._compartment)
        return self._caller.optional(operation, lambda: by_id(fetch()))

    def _instance_pools(self, instances: Sequence[Json], known_ids: Set[str]) -> Index | None:
        # A pool does not name its shape. A member names its pool, or at least their common configuration.
        signs = {tag(each, POOL_TAG) for each in instances} | known_ids
        signs = (signs | {each.get("instanceConfigurationId") for each in instances}) - {None}
        if not (listed := self.listing(may.INSTANCE_POOLS) if signs else {}):
            return listed
        # A pool of GPU memory clusters counts those, not instances.
        pools = [
            pool
            for id, pool in listed.items()
            if {id, pool.get("instanceConfigurationId")} & signs and pool.get("poolType") != "GMC"
        ]
        fetch = partial(self._caller.map, self._with_members, pools)
        return self._caller.optional(may.INSTANCE_POOL_MEMBERS, lambda: by_id(fetch()))

    def _with_members(self, pool: Json) -> Json:
        ask = partial(self._api.listing, may.INSTANCE_POOL_MEMBERS, compartment_id=self._compartment)
        return pool | {"members": {} if is_dead(pool) else by_id(ask(instance_pool_id=pool["id"]))}
