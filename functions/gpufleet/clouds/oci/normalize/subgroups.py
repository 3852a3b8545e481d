"""Divides a compute cluster into the pools inside it. What is in no pool stays in `default`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from gpufleet.adapter.catalogue import Catalogue
from gpufleet.adapter.last_known import Known
from gpufleet.clouds.oci.normalize import Json, by_id, is_dead, tag
from gpufleet.clouds.oci.normalize.clusters import group_record
from gpufleet.clouds.oci.normalize.pools import (
    POOL_TAG,
    Pools,
    compute_cluster_of,
    group_fields,
    last_groups,
    members_elsewhere,
    node_pool_of,
    pool_ids,
)
from gpufleet.model.kinds import DEFAULT_GROUP
from gpufleet_schemas import Cluster, Group, Node


class Subgroups:
    def __init__(self, cluster: Cluster, instances: Sequence[Json], pools: Pools, known: Known) -> None:
        self._cluster, self._known = cluster, known
        self._last = {group.name: group for group in known.groups(cluster.id)}
        self._pools: dict[str, dict[str, Json]] = defaultdict(dict)
        self._unanswered: set[str] = set()
        for name, group in self._last.items():
            self._recall(name, group, pools)
        for pool in (pools.node_pools or {}).values():
            if compute_cluster_of(pool) == cluster.native_id and not is_dead(pool):
                self._add(pool)
        is_blind = pools.node_pools is None or pools.instance_pools is None
        last = last_groups(instances, known, [cluster.id]) if is_blind else {}
        self.names = {each["id"]: self._name_for(each, pools, last) for each in instances}
        """The group of each instance."""

    def groups(self, nodes: Sequence[Node], listed: Sequence[Json], catalogue: Catalogue) -> list[Group]:
        """`listed` has the inner clusters' instances too."""
        members: dict[str, list[Node]] = {name: [] for name in (*self._pools, *self._unanswered)}
        for node in nodes:
            members.setdefault(node.group, []).append(node)
        around = by_id(listed)
        found = (self._group(name, its, around, catalogue) for name, its in members.items())
        return list(filter(None, found))

    def _recall(self, name: str, group: Group, pools: Pools) -> None:
        """An instance pool that has lost every member is known only by the group that it had."""
        for id in pool_ids(group):
            of_its_kind = pools.node_pools if id.startswith("ocid1.nodepool.") else pools.instance_pools
            if of_its_kind is None:
                self._unanswered.add(name)
            elif (pool := (pools.instance_pools or {}).get(id)) and not is_dead(pool):
                self._add(pool)

    def _add(self, pool: Json) -> str:
        name: str = pool.get("name") or pool.get("displayName") or pool["id"]
        self._pools[name][pool["id"]] = pool
        return name

    def _name_for(self, instance: Json, pools: Pools, last: Mapping[str, str]) -> str:
        id, of_its_kind = node_pool_of(instance), pools.node_pools
        if id is None:
            id, of_its_kind = pools.instance_pool_of(instance), pools.instance_pools
        if of_its_kind is not None:
            return self._add(of_its_kind[id]) if id in of_its_kind else DEFAULT_GROUP
        cluster_id, name = self._known.group_of(instance["id"]) or ("", DEFAULT_GROUP)
        return (
            name
            if cluster_id == self._cluster.id
            else last.get(id or tag(instance, POOL_TAG) or "", DEFAULT_GROUP)
        )

    def _group(
        self, name: str, nodes: list[Node], around: Mapping[str, Json], catalogue: Catalogue
    ) -> Group | None:
        cluster, last = self._cluster, self._last.get(name)
        if last and name in self._unanswered:
            # A size that nodes may have left behind is dropped, or a scale-down would read as their loss.
            is_whole = sum(n.state != "terminating" for n in nodes) >= self._known.staying(cluster.id, name)
            size = last.desired_nodes if is_whole else None
            fields = {"desired_nodes": size, "state": last.state, "details": last.details}
        elif pools := list(self._pools.get(name, {}).values()):
            here = {node.instance_id or "" for node in nodes}
            elsewhere = sum(members_elsewhere(p, here, around, cluster.account, cluster.zone) for p in pools)
            if elsewhere and not nodes:
                return None
            fields = group_fields(pools, elsewhere)
        else:
            return self._plain(name, {}, nodes, catalogue)
        details = fields["details"]
        template = {
            "instanceConfigurationId": getattr(details, "instance_configuration_id", None),
            "nodeShape": next((pool.get("nodeShape") for pool in self._pools.get(name, {}).values()), None),
        }
        return self._plain(name, template, nodes, catalogue).model_copy(update=fields)

    def _plain(self, name: str, template: Json, nodes: list[Node], catalogue: Catalogue) -> Group:
        return group_record(self._cluster, template, nodes, self._last.get(name), catalogue, name)
