"""Who claims each machine outside the managed clusters, and what its pool says of that owner."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gpufleet.adapter.caller import Operation
from gpufleet.adapter.catalogue import Catalogue
from gpufleet.adapter.last_known import Known
from gpufleet.adapter.owners import Claim, Pool
from gpufleet.clouds.oci import permissions as may
from gpufleet.clouds.oci.normalize import (
    INSTANCE_POOL,
    OKE,
    SLURM,
    Index,
    Json,
    is_accelerated,
    is_dead,
    labels_of,
    lifecycle_of,
    native_state,
    tag,
)
from gpufleet.clouds.oci.normalize.pools import (
    Pools,
    group_fields,
    last_groups,
    members_elsewhere,
    node_pool_of,
    oke_tag,
    pool_ids,
)

KARPENTER_TAG = "karpenterNodepool"


class Claims:
    def __init__(
        self, instances: Sequence[Json], pools: Pools, kubernetes: Index | None, known: Known
    ) -> None:
        """`kubernetes` has the OKE clusters, and is None if their listing did not answer."""
        self._instances, self._pools, self._kubernetes, self._known = instances, pools, kubernetes, known
        clusters = [held.cluster.id for held in known.clusters_of([OKE])]
        self._last_groups = last_groups(instances, known, clusters) if pools.node_pools is None else {}

    @property
    def unanswered(self) -> dict[str, Operation]:
        failed = {OKE: may.NODE_POOLS} if self._pools.node_pools is None else {}
        if self._kubernetes is None:
            failed[OKE] = may.KUBERNETES_CLUSTERS
        if self._pools.instance_pools is None:
            failed |= dict.fromkeys((SLURM, INSTANCE_POOL), may.INSTANCE_POOLS)
        return failed

    def on(self, instance: Json) -> list[Claim]:
        pool = self._pools.instance_pool_of(instance)
        claims = (self._of_kubernetes(instance), _of_slurm(instance), self._of_pool(pool) if pool else None)
        return list(filter(None, claims))

    def pools(self, around: Mapping[str, Json], compartment: str, catalogue: Catalogue) -> list[Pool]:
        """`around` has all the compartment's instances."""
        return [*self._kubernetes_pools(catalogue), *self._instance_pools(around, compartment)]

    def _of_kubernetes(self, instance: Json) -> Claim | None:
        cluster = oke_tag(instance, "Cluster") or tag(instance, "orcl-containerengine/cluster-id")
        if name := tag(instance, KARPENTER_TAG):
            return self._in_kubernetes(cluster or "karpenter", name, dynamic=True)
        pool = node_pool_of(instance)
        return self._of_node_pool(cluster, pool) if cluster and pool else None

    def _of_node_pool(self, cluster: str, id: str) -> Claim:
        name = (self._pools.node_pools or {}).get(id, {}).get("name")
        return self._in_kubernetes(cluster, name or self._last_groups.get(id, id))

    def _in_kubernetes(self, cluster: str, group: str, dynamic: bool = False) -> Claim:
        return Claim(OKE, cluster, (self._kubernetes or {}).get(cluster, {}).get("name"), group, dynamic)

    def _of_pool(self, id: str) -> Claim:
        return Claim(INSTANCE_POOL, id, (self._pools.instance_pools or {}).get(id, {}).get("displayName"))

    def _kubernetes_pools(self, catalogue: Catalogue) -> Iterator[Pool]:
        """Karpenter's groups are among them, for the sake of their cluster's fields."""
        pools: dict[Claim, list[Json]] = {
            claim: [] for claim in map(self._of_kubernetes, self._instances) if claim
        }
        for id, pool in (self._pools.node_pools or {}).items():
            claim = self._of_node_pool(pool["clusterId"], id)
            if claim in pools or (is_accelerated(pool.get("nodeShape"), catalogue) and not is_dead(pool)):
                pools.setdefault(claim, []).append(pool)
        for claim, its in pools.items():
            cluster = _cluster_fields((self._kubernetes or {}).get(claim.native_id))
            if its:
                group = group_fields(its, 0) | {"machine_type": its[0].get("nodeShape")}
                yield Pool(claim, group, cluster)
            elif claim.dynamic or self._pools.node_pools is not None:
                yield Pool(claim, cluster=cluster)

    def _instance_pools(self, around: Mapping[str, Json], compartment: str) -> Iterator[Pool]:
        """A pool also sizes the Slurm nodeset that it backs."""
        listed = self._pools.instance_pools or {}
        pools: dict[Claim, set[str]] = defaultdict(set)
        here: dict[Claim, set[str]] = defaultdict(set)
        for claim, id in known_instance_pools(self._known):
            if id in listed and not is_dead(listed[id]):
                pools[claim if claim.kind == SLURM else self._of_pool(id)].add(id)
        for instance in self._instances:
            id_of_pool = self._pools.instance_pool_of(instance)
            if id_of_pool in listed and (claim := self.on(instance)[0]).kind != OKE:
                pools[claim].add(str(id_of_pool))
                here[claim].add(instance["id"])
        for claim, ids in pools.items():
            its = [listed[id] for id in sorted(ids)]
            elsewhere = sum(members_elsewhere(pool, here[claim], around, compartment) for pool in its)
            if here[claim] or not elsewhere:
                cluster = _cluster_fields(its[0] if claim.kind == INSTANCE_POOL else None)
                yield Pool(claim, group_fields(its, elsewhere), cluster)


def known_instance_pools(known: Known) -> Iterator[tuple[Claim, str]]:
    """Nothing else tells that a pool which has lost every member launches GPUs."""
    for held in known.clusters_of((SLURM, INSTANCE_POOL)):
        cluster = held.cluster.record()
        for group in known.groups(cluster.id):
            claim = Claim(cluster.kind, cluster.native_id, group=group.name)
            yield from ((claim, id) for id in (pool_ids(group) if claim.kind == SLURM else [claim.native_id]))


def _of_slurm(instance: Json) -> Claim | None:
    """In Oracle's HPC stack a controller runs several sets of nodes, each of which it calls a cluster."""
    controller, nodeset = tag(instance, "controller_name"), tag(instance, "cluster_name")
    return Claim(SLURM, controller, group=nodeset) if controller and nodeset else None


def _cluster_fields(resource: Json | None) -> dict[str, Any]:
    if resource is None:
        return {}
    return {
        "state": lifecycle_of(resource),
        "native_state": native_state(resource),
        "labels": labels_of(resource),
        "created_at": resource.get("timeCreated"),
    }
