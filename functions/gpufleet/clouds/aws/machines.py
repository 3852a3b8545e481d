"""EC2's instances as nodes, under the owners that their tags name."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from gpufleet.adapter.caller import Caller
from gpufleet.adapter.catalogue import Catalogue
from gpufleet.adapter.interface import ClusterRead
from gpufleet.adapter.last_known import Known, keep_supplied, last_value, mark_pending
from gpufleet.adapter.owners import Claim, Owners, Place, Pool
from gpufleet.clouds.aws.ec2 import CapacityReservation, Ec2, Instance, ScalingGroup, Status, is_accelerated
from gpufleet.clouds.aws.permissions import DESCRIBE_RESERVATIONS, DESCRIBE_SCALING_GROUPS, DESCRIBE_STATUS
from gpufleet.clouds.aws.reservations import reservation_id
from gpufleet.model.kinds import MACHINE_KINDS
from gpufleet.model.scope import Scope
from gpufleet.support.values import only
from gpufleet_schemas import Group, Node
from gpufleet_schemas.details.aws import AwsGroup

Reservations = Mapping[str, CapacityReservation]

_SCALING_GROUP = "aws:autoscaling:groupName"
_EKS_CLUSTER = ("aws:eks:cluster-name", "eks:cluster-name", "eks:eks-cluster-name")
_KUBERNETES_CLUSTER = "kubernetes.io/cluster/"
_AUTO_MODE_POOL = "eks:kubernetes-node-pool-name"
_KARPENTER_POOL = (_AUTO_MODE_POOL, "karpenter.sh/nodepool", "karpenter.sh/provisioner-name")
_AUTOSCALERS = {"k8s.io/cluster-autoscaler/enabled", "AmazonECSManaged"}
_ROLES = {"HeadNode": "controller", "LoginNode": "login"}
_STATES = {
    "pending": "provisioning",
    "running": "ready",
    "stopping": "stopped",
    "stopped": "stopped",
    "shutting-down": "terminating",
}
_ULTRA_SERVERS = ("p6e-", "trn2u.")


def claims_on(instance: Instance) -> Iterator[Claim]:
    tags = instance.tags

    def tag(*keys: str) -> str | None:
        return next(filter(None, map(tags.get, keys)), None)

    named_by_key = (
        key.removeprefix(_KUBERNETES_CLUSTER) for key in tags if key.startswith(_KUBERNETES_CLUSTER)
    )
    if name := tag(*_EKS_CLUSTER) or min(named_by_key, default=None):
        pool = tag(*_KARPENTER_POOL)
        group = pool or tag("eks:nodegroup-name", _SCALING_GROUP) or instance.type
        yield Claim("eks", name, group=group, dynamic=bool(pool))
    launchers = {
        "parallelcluster": (
            tag("parallelcluster:cluster-name"),
            tag("parallelcluster:queue-name", "parallelcluster:node-type"),
        ),
        "pcs": (tag("aws:pcs:cluster-id"), tag("aws:pcs:compute-node-group-id")),
        "ray": (tag("skypilot-cluster-name", "ray-cluster-name"), None),
    }
    for kind, (name, queue) in launchers.items():
        if name:
            yield Claim(kind, name, group=queue or instance.type, dynamic=True)
    if name := tag(_SCALING_GROUP):
        yield Claim("auto_scaling_group", name)


class Machines:
    """One read of a scope's live instances, with the optional calls that they need."""

    def __init__(
        self, scope: Scope, instances: Sequence[Instance], known: Known, catalogue: Catalogue
    ) -> None:
        self._scope, self._instances, self._known, self._catalogue = scope, instances, known, catalogue
        self._claims = {each.id: list(claims_on(each)) for each in instances}
        self._backed = self._groups_backed()
        """The group that each Auto Scaling group backs, by its name."""

    def read(
        self, ec2: Ec2, caller: Caller, reserved: Callable[[], Reservations | None]
    ) -> list[ClusterRead]:
        """`reserved` is the optional listing of reservations."""
        backed, instances = self._backed, self._instances
        sizing = caller.start(
            lambda: (
                caller.optional(DESCRIBE_SCALING_GROUPS, lambda: ec2.scaling_groups(backed)) if backed else {}
            )
        )
        checking = caller.start(
            lambda: (
                caller.optional(DESCRIBE_STATUS, ec2.statuses)
                if any(each.state == "running" for each in instances)
                else {}
            )
        )
        had_blocks = (_blocks_of(group) for _, group in self._known_groups())
        reservations = reserved() if any(each.reservation for each in instances) or any(had_blocks) else {}
        scaling, statuses = caller.result(sizing), caller.result(checking)

        unanswered = {claim.kind: DESCRIBE_SCALING_GROUPS for claim in backed.values() if scaling is None}
        owners = Owners(self._scope, self._known, self._catalogue, self._pools(scaling or {}), unanswered)
        nodes = []
        for each in instances:
            # An instance whose tags are late goes where the rest of its Auto Scaling group is.
            of_its_group = backed.get(each.tags.get(_SCALING_GROUP, ""))
            place = owners.place(each.id, each.type, filter(None, [*self._claims[each.id], of_its_group]))
            nodes.append(self._node(each, place, scaling, statuses, reservations))
        return [
            replace(read, groups=self._with_blocks(read, reservations)) for read in owners.clusters(nodes)
        ]

    def _known_groups(self) -> Iterator[tuple[Claim, Group]]:
        for held in self._known.clusters_of(MACHINE_KINDS):
            cluster = held.cluster.record()
            for name, group in held.groups.items():
                yield Claim(cluster.kind, cluster.native_id, group=name), group.record()

    def _groups_backed(self) -> dict[str, Claim]:
        claims = defaultdict(set)
        for each in self._instances:
            if name := each.tags.get(_SCALING_GROUP):
                claims[name].add(self._claims[each.id][0])
        # One that has lost every instance is in no listing of them, just when it is most short.
        emptied = {name: claim for claim, group in self._known_groups() for name in _scaling_groups_of(group)}
        first = partial(
            min, key=lambda claim: (MACHINE_KINDS.index(claim.kind), claim.native_id, claim.group)
        )
        return emptied | {name: first(its) for name, its in claims.items()}

    def _pools(self, scaling: Mapping[str, ScalingGroup]) -> Iterator[Pool]:
        backers = defaultdict(list)
        for name, group in sorted(scaling.items()):
            # One that has turned to CPU machines is no longer a pool of GPUs.
            if name in self._backed and (not group.members or _cpu_members(group) < len(group.members)):
                backers[self._backed[name]].append(group)
        last = {name: group for _, group in self._known_groups() for name in _scaling_groups_of(group)}
        for claim, groups in backers.items():
            yield _pool(claim, groups, last.get(groups[0].name))

    def _node(
        self,
        instance: Instance,
        place: Place,
        scaling: Mapping[str, ScalingGroup] | None,
        statuses: Mapping[str, Status] | None,
        reservations: Reservations | None,
    ) -> Node:
        tags, id = instance.tags, f"aws:{self._scope.account}:{self._scope.region}:{instance.id}"
        state = _STATES.get(instance.state, "unknown")
        last = partial(self._known.node, id)
        status = (statuses or {}).get(instance.id, Status()) if state == "ready" else Status()
        member = (
            group.members.get(instance.id)
            if (group := (scaling or {}).get(tags.get(_SCALING_GROUP, "")))
            else None
        )
        is_interruptible = instance.lifecycle == "interruptible-capacity-reservation"
        fields: dict[str, Any] = {
            **place,
            **self._catalogue.gpus(instance.type),
            "id": id,
            # The machines of a cluster often share one name.
            "name": instance.id if self._claims[instance.id] else tags.get("Name") or instance.id,
            "instance_id": instance.id,
            "role": _ROLES.get(tags.get("parallelcluster:node-type", ""), "compute"),
            "zone": instance.zone,
            "state": state,
            "native_state": instance.state,
            "state_reason": instance.state_reason if state in ("stopped", "terminating") else None,
            "machine_type": instance.type,
            "hostname": instance.id if _AUTO_MODE_POOL in tags else instance.dns_name,
            "private_ip": instance.private_ip,
            "purchase_option": _purchase_option(instance),
            "reservation_id": self._reservation_id(instance, reservations, last),
            "dynamic": place["dynamic"] or is_interruptible,
            "image_id": instance.image,
            "fabric_id": instance.block
            if instance.type.startswith(_ULTRA_SERVERS)
            else instance.placement_group,
            "physical_host_id": instance.host,
            "maintenance_at": status.next_event,
            "labels": tags,
            "launched_at": instance.launched_at,
            "details": {
                "cloud": "aws",
                "availability_zone_id": instance.zone_id,
                "capacity_type": instance.lifecycle,
                "impairment": status.impairment,
                "in_standby": member.lifecycle.endswith("Standby") if member else None,
            },
        }
        node = Node.model_validate(fields)
        if statuses is None and state == "ready":
            node = keep_supplied(node, last(), DESCRIBE_STATUS)
        if scaling is None and _SCALING_GROUP in tags:
            node = keep_supplied(node, last(), DESCRIBE_SCALING_GROUPS)
        if state != "ready":
            return node
        if impairment := last_value(node, "details.impairment"):
            return node.model_copy(update={"state": "failed", "state_reason": impairment})
        return (
            node.model_copy(update={"state": "maintenance"})
            if last_value(node, "details.in_standby")
            else node
        )

    def _reservation_id(
        self, instance: Instance, reservations: Reservations | None, last: Callable[[], Node | None]
    ) -> str | None:
        """The id holds the owner's account, which only the listing of reservations tells."""
        if not (native_id := instance.reservation):
            return None
        _, account, region = self._scope
        if listed := (reservations or {}).get(native_id):
            return reservation_id(listed.owner or account, region, native_id)
        known: str = last_value(last(), "reservation_id") or ""
        return known if known.endswith(native_id) else reservation_id(account, region, native_id)

    def _with_blocks(self, read: ClusterRead, reservations: Reservations | None) -> list[Group]:
        """Its groups, each with the first end of the Capacity Blocks that it runs in."""
        members = defaultdict(list)
        for node in read.nodes:
            members[node.group].append(node)
        return [self._group(group, members[group.name], reservations) for group in read.groups]

    def _group(self, group: Group, nodes: Sequence[Node], reservations: Reservations | None) -> Group:
        last = self._known.group(group.id)
        in_blocks = (node for node in nodes if last_value(node, "details.capacity_type") == "capacity-block")
        blocks = {node.reservation_id.rpartition(":")[2] for node in in_blocks if node.reservation_id}
        # A block still counts in the read that shows its nodes gone, and for as long as no others come.
        left = (
            set(_blocks_of(last)) if not nodes or self._known.staying(group.cluster_id, group.name) else set()
        )
        listed = [(reservations or {}).get(id) for id in blocks | left]
        ends = [each.ends_at if each else last_value(last, "capacity_ends_at") for each in listed]
        is_unsized = DESCRIBE_SCALING_GROUPS.name in group.pending
        backers = AwsGroup(auto_scaling_groups=_scaling_groups_of(last) if is_unsized else ())
        details = (group.details or backers).model_copy(
            update={"capacity_blocks": tuple(sorted(blocks if nodes else left))}
        )
        group = group.model_copy(
            update={
                "role": only(node.role for node in nodes) or group.role,
                "capacity_ends_at": min(filter(None, ends), default=None),
                "details": details,
                "pending": tuple(name for name in group.pending if name != DESCRIBE_RESERVATIONS.name),
            }
        )
        is_unknown = listed and reservations is None and not group.capacity_ends_at
        return mark_pending(group, DESCRIBE_RESERVATIONS) if is_unknown else group


def _pool(claim: Claim, groups: Sequence[ScalingGroup], last: Group | None) -> Pool:
    versions = frozenset[str]().union(*(each.versions for each in groups))
    # An upgrade may begin and end between two reads.
    recent = versions.union(last_value(last, "details.launch_template_versions") or ())
    is_updating = len(recent) > sum(each.templates for each in groups)
    is_deleting = all(each.is_deleting for each in groups)
    fields: dict[str, Any] = {
        "state": "terminating" if is_deleting else "updating" if is_updating else "ready",
        "details": AwsGroup(
            auto_scaling_groups=tuple(each.name for each in groups), launch_template_versions=tuple(versions)
        ),
    }
    if all(each.counts_instances for each in groups):
        fields["desired_nodes"] = sum(max(0, each.desired - _cpu_members(each)) for each in groups)
        fields["max_nodes"] = sum(each.most for each in groups)
    # EKS gives every managed node group an autoscaler's tag, so the tag alone says nothing.
    is_autoscaled = any(each.least < each.most and _AUTOSCALERS & each.tags.keys() for each in groups)
    is_the_cluster = claim.kind == "auto_scaling_group"
    return Pool(
        claim._replace(dynamic=claim.dynamic or is_autoscaled),
        fields,
        {"state": "terminating"} if is_the_cluster and is_deleting else {},
    )


def _cpu_members(group: ScalingGroup) -> int:
    return sum(bool(each.type) and not is_accelerated(each.type) for each in group.members.values())


def _scaling_groups_of(group: Group | None) -> tuple[str, ...]:
    return last_value(group, "details.auto_scaling_groups") or ()


def _blocks_of(group: Group | None) -> tuple[str, ...]:
    return last_value(group, "details.capacity_blocks") or ()


def _purchase_option(instance: Instance) -> str:
    if instance.lifecycle == "spot":
        return "spot"
    return "reserved" if instance.lifecycle or instance.reservation else "on_demand"
