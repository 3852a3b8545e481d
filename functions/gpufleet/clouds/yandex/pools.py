"""Finds the instance groups and Kubernetes node groups that own machines, by optional calls.

A node group's instances, and the instance group behind it, carry its ID and its cluster's as labels. So
Compute alone gives its members and size, and Kubernetes' API adds only names and autoscaling.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from yandex.cloud.compute.v1.instance_pb2 import Instance
from yandex.cloud.compute.v1.instancegroup.instance_group_pb2 import DeployPolicy, InstanceGroup

from gpufleet.adapter.caller import Caller, Operation, Shared
from gpufleet.adapter.catalogue import Catalogue
from gpufleet.adapter.last_known import Known, last_value
from gpufleet.adapter.owners import Claim, Pool
from gpufleet.clouds.yandex import calls
from gpufleet.clouds.yandex.api import Rpc
from gpufleet.clouds.yandex.normalize import (
    CLUSTER_LABEL,
    NODE_GROUP_LABEL,
    Fields,
    described,
    node_group_of,
    purchase_option,
)
from gpufleet.clouds.yandex.permissions import (
    GPU_CLUSTER,
    INSTANCE_GROUP,
    KUBERNETES,
    LIST_GROUP_MEMBERS,
    LIST_GROUPS,
    LIST_KUBERNETES,
    LIST_NODE_GROUPS,
)
from gpufleet.model.kinds import DEFAULT_GROUP
from gpufleet_schemas import Cluster, Group
from gpufleet_schemas.details.yandex import YandexCluster, YandexGroup

# Of instance groups and Kubernetes clusters. One that is stopped is as its owner wants it.
_STATES: dict[str | None, str] = {
    **dict.fromkeys(("PROVISIONING", "STARTING"), "provisioning"),
    **dict.fromkeys(("ACTIVE", "RUNNING", "PAUSED", "STOPPING", "STOPPED"), "ready"),
    "RECONCILING": "updating",
    "DELETING": "terminating",
}

_Owner = Instance | InstanceGroup
"""What tells of a machine's owner: its own labels, or else its instance group."""


class Ownership(NamedTuple):
    claims: Mapping[str, Claim]
    """By instance id."""
    pools: Sequence[Pool]
    unanswered: Mapping[str, Operation]


class PoolReader:
    def __init__(
        self,
        list_all: Callable[..., list[Any]],
        caller: Caller,
        catalogue: Catalogue,
        operations: Collection[Operation],
    ) -> None:
        self._list_all, self._catalogue = list_all, catalogue
        self._caller, self._shared = caller, Shared(caller)
        self._operations = operations

    def in_gpu_cluster(self, id: str, members: Sequence[Instance], known: Known) -> dict[str, Fields]:
        """The fields of `Group` for each node group in a GPU cluster, by its ID."""
        last = _by_node_group(known.groups(id))
        folders = {key: last_value(group, "details.folder_id") for key, group in last.items()}
        folders |= {key: member.folder_id for member in members if (key := node_group_of(member))}
        if not folders:
            return {}
        names = {folder: self._start_kubernetes(calls.node_groups, folder) for folder in folders.values()}
        # The sizes are not shared with another cluster's read, which may have asked before a scale-down.
        answers = dict(zip(names, self._caller.map(self._instance_groups, names), strict=True))
        backing = {node_group_of(raw): raw for answer in answers.values() for raw in (answer or {}).values()}
        staying = Counter(node_group_of(each) for each in members if each.status != each.DELETING)
        held = set(map(node_group_of, members))
        found: dict[str, Fields] = {}
        for key, folder in sorted(folders.items()):
            was = last.get(key)
            fields = _named(key, self._caller.result(names[folder]), was)
            if fields["name"] in (DEFAULT_GROUP, *(each["name"] for each in found.values())):
                fields["name"] = key
            if key in backing:
                found[key] = self._group(backing[key], was) | fields
            elif key in held or answers[folder] is None:
                # A size that nodes may have left behind is dropped, or a scale-down would read as their loss.
                if was and staying[key] >= known.staying(id, was.name):
                    found[key] = dict(was) | fields | {"pending": was.pending}
                else:
                    details = YandexGroup(folder_id=folder, node_group_id=key)
                    found[key] = fields | {"details": details, "pending": (LIST_GROUPS.name,)}
        return found

    def in_folder(self, folder: str, machines: Sequence[Instance], known: Known) -> Ownership:
        """`machines` has the members of GPU clusters too, whose node groups must not become clusters."""
        last = _last_groups(known)
        expected = {id for group in last.values() if (id := last_value(group, "details.instance_group_id"))}
        answer = self._instance_groups(folder, expected)
        groups = [raw for id, raw in (answer or {}).items() if _gpus(raw) or id in expected]
        members = self._members(groups, machines, known, last)
        unanswered = {INSTANCE_GROUP: LIST_GROUP_MEMBERS} if members is None else {}
        if answer is None:
            unanswered = dict.fromkeys((KUBERNETES, INSTANCE_GROUP), LIST_GROUPS)

        owners: dict[str, _Owner] = {}
        taken = {
            key
            for held in known.clusters_of({GPU_CLUSTER})
            for key in _by_node_group(known.groups(held.cluster.id))
        }
        for machine in machines:
            owner = machine if node_group_of(machine) else (members or {}).get(machine.id)
            if owner and machine.gpu_settings.gpu_cluster_id:
                taken.add(_key(owner))
            elif owner:
                owners[machine.id] = owner
        # Where members are not known, a size would make the newcomers among them look missing.
        sized = [raw for raw in groups if _gpus(raw) and (node_group_of(raw) or members is not None)]
        sized = [raw for raw in sized if _key(raw) not in taken]

        distinct = {_key(owner): owner for owner in (*owners.values(), *sized)}
        pools = self._kubernetes_pools(folder, list(filter(node_group_of, distinct.values())), known, last)
        pools |= {raw.id: _plain_pool(raw) for raw in groups if not node_group_of(raw)}
        return Ownership(
            {id: pools[_key(owner)].claim for id, owner in owners.items()},
            [
                replace(pool, group=self._group(raw, last.get(_key(raw))) | dict(pool.group))
                for raw in sized
                for pool in [pools[_key(raw)]]
            ],
            unanswered,
        )

    def _instance_groups(
        self, folder: str, expected: Set[str] = frozenset()
    ) -> dict[str, InstanceGroup] | None:
        listing = partial(self._whole, calls.GROUPS, "id", expected, folder_id=folder)
        return self._caller.optional(LIST_GROUPS, listing)

    def _members(
        self,
        groups: Sequence[InstanceGroup],
        machines: Sequence[Instance],
        known: Known,
        last: Mapping[str, Group],
    ) -> dict[str, InstanceGroup] | None:
        """By instance id, the group of each machine that no label places. None if that cannot be told."""
        labelled = Counter(map(node_group_of, machines))
        unplaced = [each for each in machines if not node_group_of(each)]
        asked = [
            raw
            for raw in groups
            if not (key := node_group_of(raw)) or labelled[key] < raw.managed_instances_state.target_size
        ]
        if not (unplaced and asked):
            return {}

        def members_of(raw: InstanceGroup) -> dict[str, InstanceGroup]:
            group = last.get(_key(raw))
            had = [m for m in unplaced if group and known.group_of(m.id) == (group.cluster_id, group.name)]
            # An instance that is being deleted may leave its group's list before it leaves the folder's.
            leaving = {each.id for each in had if each.status == each.DELETING}
            expected = {each.id for each in had} - leaving
            found = self._whole(calls.GROUP_MEMBERS, "instance_id", expected, instance_group_id=raw.id)
            return dict.fromkeys([*found, *leaving], raw)

        answers = self._caller.optional(LIST_GROUP_MEMBERS, lambda: self._caller.map(members_of, asked))
        return None if answers is None else {id: raw for answer in answers for id, raw in answer.items()}

    def _whole(self, rpc: Rpc, key: str, expected: Set[str], **parent: str) -> dict[str, Any]:
        """A listing by this field. Pages are no snapshot, so one that lacks something is made again."""
        found: dict[str, Any] = {}
        for _ in range(2):
            found |= {getattr(each, key): each for each in self._list_all(rpc, **parent)}
            if expected <= found.keys():
                break
        return found

    def _start_kubernetes(self, call: Callable[[], Rpc], folder: str) -> Future[dict[str, Any]]:
        """By ID. Whatever it lacks, as when it is refused, keeps its last known values."""

        def fetch() -> dict[str, Any]:
            rpc = call()
            if rpc.operation not in self._operations:
                return {}
            return (
                self._caller.optional(rpc.operation, partial(self._whole, rpc, "id", set(), folder_id=folder))
                or {}
            )

        return self._shared.start((call, folder), fetch)

    def _kubernetes_pools(
        self, folder: str, owners: Sequence[_Owner], known: Known, last: Mapping[str, Group]
    ) -> dict[str, Pool]:
        if not owners:
            return {}
        started = [
            self._start_kubernetes(call, folder) for call in (calls.kubernetes_clusters, calls.node_groups)
        ]
        answer, node_groups = map(self._caller.result, started)
        records = (held.cluster.record() for held in known.clusters_of({KUBERNETES}))
        clusters = {each.native_id: _kept(each) for each in records if each.native_state}
        clusters |= {id: described(raw, _STATES) for id, raw in answer.items()}
        pools = {}
        for owner in owners:
            key = _key(owner)
            id, group = owner.labels.get(CLUSTER_LABEL) or key, _named(key, node_groups, last.get(key))
            cluster: Fields = {
                **clusters.get(id, {"pending": (LIST_KUBERNETES.name,)}),
                "details": YandexCluster(),
            }
            claim = Claim(KUBERNETES, id, cluster.pop("name", None), group["name"], group["dynamic"])
            pools[key] = Pool(claim, group, cluster)
        return pools

    def _group(self, raw: InstanceGroup, last: Group | None) -> Fields:
        template, counts = raw.instance_template, raw.managed_instances_state
        state = described(raw, _STATES)["state"]
        # An instance that is being drained no longer counts as outdated, but the update is not over.
        is_outdated = (
            counts.running_outdated_count and raw.deploy_policy.strategy != DeployPolicy.OPPORTUNISTIC
        )
        is_finishing = counts.processing_count and last_value(last, "state") == "updating"
        return {
            "state": "updating" if raw.status == raw.ACTIVE and (is_outdated or is_finishing) else state,
            "desired_nodes": 0 if raw.status in (raw.STOPPING, raw.STOPPED) else counts.target_size,
            "machine_type": template.platform_id,
            "gpu_model": self._catalogue.gpus(template.platform_id, _gpus(raw))["gpu_model"],
            "gpus_per_node": _gpus(raw),
            "purchase_option": purchase_option(template),
            "details": YandexGroup(
                folder_id=raw.folder_id, instance_group_id=raw.id, node_group_id=node_group_of(raw)
            ),
        }


def _gpus(raw: InstanceGroup) -> int:
    return raw.instance_template.resources_spec.gpus


def _key(owner: _Owner) -> str:
    """The ID of a node group, or else of a plain instance group."""
    return node_group_of(owner) or owner.id


def _plain_pool(raw: InstanceGroup) -> Pool:
    cluster: Fields = {**described(raw, _STATES), "details": YandexCluster()}
    policy = raw.scale_policy
    claim = Claim(INSTANCE_GROUP, raw.id, cluster.pop("name"), dynamic=policy.HasField("auto_scale"))
    return Pool(claim, {"max_nodes": policy.auto_scale.max_size or None}, cluster)


def _named(key: str, node_groups: Mapping[str, Any], last: Group | None) -> Fields:
    """What only Kubernetes' API says of a node group. Until it has answered, the ID is the name."""
    if raw := node_groups.get(key):
        policy = raw.scale_policy
        return {
            "name": raw.name or key,
            "dynamic": policy.HasField("auto_scale"),
            "max_nodes": policy.auto_scale.max_size or None,
        }
    if last and last.name != key:
        return {"name": last.name, "dynamic": last.dynamic, "max_nodes": last.max_nodes}
    return {"name": key, "dynamic": False, "pending": (LIST_NODE_GROUPS.name,)}


def _kept(cluster: Cluster) -> Fields:
    return {name: getattr(cluster, name) for name in LIST_KUBERNETES.supplies}


def _by_node_group(groups: Iterable[Group]) -> dict[str, Group]:
    return {key: group for group in groups if (key := last_value(group, "details.node_group_id"))}


def _last_groups(known: Known) -> dict[str, Group]:
    """By `_key`."""
    found = {}
    for held in known.clusters_of({KUBERNETES, INSTANCE_GROUP}):
        for group in known.groups(held.cluster.id):
            # A group whose size is not known has no details, but its nodes have its label.
            keys = chain(
                (last_value(group, f"details.{name}") for name in ("node_group_id", "instance_group_id")),
                (
                    n.record().labels.get(NODE_GROUP_LABEL)
                    for n in held.nodes.values()
                    if n.group == group.name
                ),
            )
            if key := next(filter(None, keys), None):
                found[key] = group
    return found
