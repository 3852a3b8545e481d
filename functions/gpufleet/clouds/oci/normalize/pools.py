"""Which node pool or instance pool an instance is in, and what that pool says of its group."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gpufleet.adapter.last_known import Known, last_value
from gpufleet.clouds.oci.normalize import Index, Json, is_dead, is_in_transit, lifecycle_of, state_of, tag
from gpufleet.support.values import only
from gpufleet_schemas import Group
from gpufleet_schemas.details.oci import OciGroup

POOL_TAG = "oci:compute:instancepool"


def oke_tag(instance: Json, key: str) -> str | None:
    """A system tag, which nobody can edit."""
    value: str | None = ((instance.get("systemTags") or {}).get("orcl-containerengine") or {}).get(key)
    return value


def node_pool_of(instance: Json) -> str | None:
    return oke_tag(instance, "NodePool")


def pool_ids(group: Group | None) -> tuple[str, ...]:
    return (
        *(last_value(group, "details.instance_pool_ids") or ()),
        *(last_value(group, "details.node_pool_ids") or ()),
    )


def compute_cluster_of(node_pool: Json) -> str | None:
    id: str | None = (node_pool.get("nodeConfigDetails") or {}).get("computeClusterId")
    return id


@dataclass(frozen=True)
class Pools:
    """Each kind is None if its calls did not answer. An instance pool has its `members`, by id."""

    node_pools: Index | None
    instance_pools: Index | None

    def instance_pool_of(self, instance: Json) -> str | None:
        if instance["id"] in self._memberships:
            return self._memberships[instance["id"]]
        # The tag can be edited, so a list of members overrules it.
        named = tag(instance, POOL_TAG)
        return None if named in (self.instance_pools or {}) and not is_in_transit(instance) else named

    @cached_property
    def _memberships(self) -> dict[str, str]:
        return {member: id for id, pool in (self.instance_pools or {}).items() for member in pool["members"]}


def last_groups(instances: Iterable[Json], known: Known, clusters: Container[str]) -> dict[str, str]:
    """The group that each pool's instances had in these clusters, for when nothing names the pool."""
    places = ((node_pool_of(each) or tag(each, POOL_TAG), known.group_of(each["id"])) for each in instances)
    return {pool: place[1] for pool, place in places if pool and place and place[0] in clusters}


def members_elsewhere(
    pool: Json, here: Container[str], around: Mapping[str, Json], compartment: str, zone: str | None = None
) -> int:
    """How many of a pool's members are not `here` for a reason other than their loss.

    They are in another compartment or zone, or they run among the instances `around` under another owner.
    """
    return sum(
        member.get("compartmentId", compartment) != compartment
        or zone not in (None, member.get("availabilityDomain"))
        or (id in around and not (is_dead(around[id]) or is_in_transit(around[id])))
        for id, member in pool.get("members", {}).items()
        if id not in here and not (is_dead(member) or is_in_transit(member))
    )


def group_fields(pools: Sequence[Json], elsewhere: int) -> dict[str, Any]:
    """The fields of `Group` that these pools give. Several pools may have one name."""
    sizes = list(map(_size, pools))
    return {
        "desired_nodes": None if None in sizes else max(0, sum(filter(None, sizes)) - elsewhere),
        "state": only(map(_state, pools)),
        "details": OciGroup(
            instance_configuration_id=only(pool.get("instanceConfigurationId") for pool in pools),
            instance_pool_ids=tuple(sorted(pool["id"] for pool in pools if "members" in pool)),
            node_pool_ids=tuple(sorted(pool["id"] for pool in pools if "members" not in pool)),
        ),
    }


def _state(pool: Json) -> str:
    """An `updating` group is forgiven its losses, and a pool also scales when it replaces a lost node."""
    state, cycling = lifecycle_of(pool), pool.get("nodePoolCyclingDetails") or {}
    return "ready" if state == "updating" and not cycling.get("isNodeCyclingEnabled") else state


def _size(pool: Json) -> int | None:
    if state_of(pool) in ("STOPPING", "STOPPED"):
        return 0
    size: int | None = (pool.get("nodeConfigDetails") or pool).get("size")
    return size
