"""The fleet as it really is. Servers only render it; tests and the demo change it."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache
from importlib import import_module
from itertools import count
from typing import Any, NamedTuple

CANARY = "canary-7f3a9c1e5b2d"
"""Planted in every credential, script and piece of metadata, to show that none leaks."""


class Habits(NamedTuple):
    """What a simulated cluster has unless a test says otherwise. Each cloud's server declares its own."""

    account: str
    region: str | None
    machine_type: str
    instance_id: str
    has_slots: bool
    """A replacement keeps the node's identity."""
    is_one_cluster: bool = False
    """A scope is one cluster, has its name, and cannot be read once that is deleted."""
    has_console: bool = True


@cache
def habits_of(cloud: str) -> Habits:
    habits: Habits = import_module(f"gpufleet_sim.{cloud}").SERVER.habits
    return habits


@dataclass(eq=False)
class SimNode:
    serial: int
    """Unique in the world, and kept by a slot through replacements."""
    index: int
    """Its place in its group, from 0."""
    instance_id: str | None
    private_ip: str
    launched_at: datetime
    state: str = "ready"
    """provisioning, ready, maintenance, failed, stopped or terminating."""
    reason: str | None = None
    dynamic: bool = False
    maintenance_at: datetime | None = None
    labels: dict[str, str] = field(default_factory=dict)
    traits: dict[str, Any] = field(default_factory=dict)
    """What only one cloud has; its server says which keys it reads."""


@dataclass(eq=False)
class SimGroup:
    name: str
    machine_type: str
    desired: int
    role: str = "compute"
    purchase_option: str = "on_demand"
    nodes: list[SimNode] = field(default_factory=list)
    traits: dict[str, Any] = field(default_factory=dict)


@dataclass(eq=False)
class SimCluster:
    cloud: str
    account: str
    region: str | None
    name: str
    serial: int
    created_at: datetime
    state: str = "ready"
    """provisioning, ready, updating, failed or terminating."""
    reason: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    groups: list[SimGroup] = field(default_factory=list)
    traits: dict[str, Any] = field(default_factory=dict)

    @property
    def nodes(self) -> list[SimNode]:
        return [node for group in self.groups for node in group.nodes]

    def group_of(self, node: SimNode) -> SimGroup:
        return next(group for group in self.groups if node in group.nodes)


@dataclass(eq=False)
class SimReservation:
    cloud: str
    account: str
    region: str | None
    name: str
    serial: int
    machine_type: str
    nodes: int
    starts_at: datetime
    ends_at: datetime | None = None
    users: list[SimGroup] = field(default_factory=list)
    """The groups whose nodes use it."""
    labels: dict[str, str] = field(default_factory=dict)
    traits: dict[str, Any] = field(default_factory=dict)

    @property
    def used(self) -> int:
        return sum(node.state != "stopped" for group in self.users for node in group.nodes)


class World:
    def __init__(self, seed: int = 0, now: datetime = datetime(2027, 1, 1, tzinfo=UTC)) -> None:
        self.random = random.Random(seed)
        self.now = now
        self.clusters: list[SimCluster] = []
        self.reservations: list[SimReservation] = []
        self._serials = count(1)

    def clock(self) -> datetime:
        return self.now

    def add_cluster(
        self,
        cloud: str,
        name: str,
        nodes: int = 0,
        *,
        machine_type: str | None = None,
        account: str | None = None,
        region: str | None = None,
        labels: dict[str, str] | None = None,
        **traits: Any,
    ) -> SimCluster:
        """A ready cluster with one group, `workers`, which clouds without groups show as `default`.

        With `kind` set to one of its server's `machine_kinds`, its nodes are plain machines with that owner.
        They then carry its `labels`, and with `autoscaled=True` an autoscaler sets the size of its groups.
        """
        habits = habits_of(cloud)
        account = account or (name if habits.is_one_cluster else habits.account)
        cluster = SimCluster(cloud, account, region or habits.region, name, next(self._serials), self.now)
        cluster.labels, cluster.traits = labels or {}, traits
        self.add_group(cluster, "workers", nodes, machine_type=machine_type)
        self.clusters.append(cluster)
        return cluster

    def add_group(
        self, cluster: SimCluster, name: str, nodes: int, *, machine_type: str | None = None, **fields: Any
    ) -> SimGroup:
        group = SimGroup(name, machine_type or habits_of(cluster.cloud).machine_type, 0, **fields)
        cluster.groups.append(group)
        self.resize(cluster, nodes, group)
        return group

    def add_reservation(
        self, cloud: str, name: str, nodes: int, *, used_by: SimCluster | None = None, **fields: Any
    ) -> SimReservation:
        """An active one, in the cloud's usual place and of its usual type unless `fields` say otherwise."""
        habits, users = habits_of(cloud), list(used_by.groups) if used_by else []
        usual = {"account": habits.account, "region": habits.region, "starts_at": self.now}
        fields = usual | {"machine_type": users[0].machine_type if users else habits.machine_type} | fields
        for group in users:
            group.purchase_option = "reserved"
        serial = next(self._serials)
        self.reservations.append(
            SimReservation(cloud, name=name, serial=serial, nodes=nodes, users=users, **fields)
        )
        return self.reservations[-1]

    def add_node(self, cluster: SimCluster, group: SimGroup, state: str = "ready") -> SimNode:
        serial = next(self._serials)
        index = group.nodes[-1].index + 1 if group.nodes else 0
        address = f"10.{serial >> 16 & 255}.{serial >> 8 & 255}.{serial & 255}"
        node = SimNode(serial, index, self._instance_id(cluster), address, self.now, state)
        group.nodes.append(node)
        return node

    def resize(
        self, cluster: SimCluster, desired: int, group: SimGroup | None = None, state: str = "ready"
    ) -> None:
        """Set a group's desired size and meet it at once; new nodes start in `state`."""
        group = group or cluster.groups[0]
        group.desired = desired
        del group.nodes[desired:]
        while len(group.nodes) < desired:
            self.add_node(cluster, group, state)

    def fail(self, node: SimNode, reason: str = "GPU fell off the bus") -> None:
        node.state, node.reason = "failed", reason

    def recover(self, node: SimNode) -> None:
        node.state, node.reason = "ready", None

    def remove(self, cluster: SimCluster, node: SimNode) -> None:
        cluster.group_of(node).nodes.remove(node)

    def replace(self, cluster: SimCluster, node: SimNode, state: str = "ready") -> SimNode:
        """Swap the machine as its cloud would: in the same slot, or as a new node. Returns the successor."""
        if not habits_of(cluster.cloud).has_slots:
            successor = self.add_node(cluster, cluster.group_of(node), state)
            self.remove(cluster, node)
            return successor
        node.instance_id, node.launched_at = self._instance_id(cluster), self.now
        node.state, node.reason, node.maintenance_at = state, None, None
        return node

    def in_scope(self, cloud: str, account: str, region: str | None) -> list[SimCluster]:
        return [c for c in self.clusters if (c.cloud, c.account, c.region) == (cloud, account, region)]

    def nodes(self, cloud: str | None = None) -> Iterator[SimNode]:
        return (node for c in self.clusters if cloud in (None, c.cloud) for node in c.nodes)

    def _instance_id(self, cluster: SimCluster) -> str:
        return habits_of(cluster.cloud).instance_id.format(self.random.getrandbits(62))
