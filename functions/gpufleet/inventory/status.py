"""What is held, what is broken or short, and how fresh each scope is."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import partial
from typing import Literal

from gpufleet.inventory.filters import Filter
from gpufleet.inventory.listing import read_scopes
from gpufleet.model.head import Head
from gpufleet.model.scope import Scope
from gpufleet.model.snapshot import Packed, PackedCluster
from gpufleet.store.damage import Damage
from gpufleet.store.ledger import Ledger
from gpufleet_schemas import Node
from gpufleet_schemas.base import Model, Quantity


class GpuTotal(Model):
    cloud: str
    gpu_model: str | None
    nodes: int
    held_gpus: Quantity
    ready_gpus: Quantity


class Broken(Model):
    cloud: str
    cluster_name: str | None
    record_type: Literal["cluster", "node"]
    id: str
    name: str | None
    reason: str | None
    stale: bool


class Short(Model):
    cloud: str
    cluster_name: str | None
    group: str
    ready_nodes: int
    desired_nodes: int
    alerting: bool
    stale: bool


class ScopeBlindSpot(Model):
    scope: str
    operation: str
    what: str
    fix: str


class ScopeStatus(Model):
    scope: str
    read_at: datetime | None
    stale: bool
    clusters: int
    nodes: int
    unpublished: int
    configured: bool
    errors: list[str]
    warnings: list[str]


class Status(Model):
    time: datetime
    held_gpus: Quantity
    ready_gpus: Quantity
    uncounted_nodes: int
    """Held nodes of an unrecognised machine type, which the totals leave out."""
    open_incidents: int
    gpus: list[GpuTotal]
    broken: list[Broken]
    short: list[Short]
    scopes: list[ScopeStatus]
    blind_spots: list[ScopeBlindSpot]


def is_held(node: Packed[Node]) -> bool:
    waiting = node.state == "provisioning" and node.instance_id is not None
    return waiting or node.state in ("ready", "maintenance", "failed")


def read_status(
    ledger: Ledger, now: datetime, wanted: Filter, configured: Callable[[Scope], bool], bus: str | None
) -> Status:
    held: dict[tuple[str, str], list[Packed[Node]]] = defaultdict(list)
    broken: list[Broken] = []
    short: list[Short] = []
    blind_spots: list[ScopeBlindSpot] = []
    scopes, uncounted, incidents = [], 0, 0
    damage = Damage()
    for head, snapshot in read_scopes(ledger, wanted, damage):
        if head.retired:
            continue
        cloud, shown = head.where.cloud, set()
        for id, whole in snapshot.items():
            packed, stale = wanted.narrow(whole), head.reads.is_stale(now, id)
            if packed is None:
                continue
            shown.add(id)
            for node in filter(is_held, packed.nodes.values()):
                uncounted += node.gpu_count is None
                if node.gpu_count:
                    held[cloud, node.gpu_model or ""].append(node)
            broken += _broken(cloud, packed, stale)
            short += (group for group in _short(head, whole, stale, now) if group.group in packed.groups)
        blind_spots += (ScopeBlindSpot(scope=head.scope, **vars(each)) for each in head.reads.blind_spots)
        incidents += sum(open.cluster_id in shown for open in head.health.incidents)
        nodes = sum(len(packed.nodes) for packed in snapshot.values())
        scopes.append(_scope_status(head, now, len(snapshot), nodes, configured(head.where), bus))
    gpus = [
        GpuTotal(
            cloud=cloud,
            gpu_model=model or None,
            nodes=len(members),
            held_gpus=sum(node.gpu_count or 0 for node in members),
            ready_gpus=sum(node.gpu_count or 0 for node in members if node.state == "ready"),
        )
        for (cloud, model), members in sorted(held.items())
    ]
    status = Status(
        time=now,
        held_gpus=sum(total.held_gpus for total in gpus),
        ready_gpus=sum(total.ready_gpus for total in gpus),
        uncounted_nodes=uncounted,
        open_incidents=incidents,
        gpus=gpus,
        broken=broken,
        short=short,
        scopes=scopes,
        blind_spots=blind_spots,
    )
    return damage.checked(status)


def _broken(cloud: str, packed: PackedCluster, stale: bool) -> Iterator[Broken]:
    broken = partial(Broken, cloud=cloud, cluster_name=packed.cluster.name, stale=stale)
    failed = [packed.cluster.record()] if packed.cluster.state == "failed" else []
    nodes = [node.record() for node in packed.nodes.values() if node.state == "failed"]
    for cluster in failed:
        yield broken(record_type="cluster", id=cluster.id, name=cluster.name, reason=cluster.state_reason)
    for node in nodes:
        yield broken(
            record_type="node", id=node.id, name=node.name or node.instance_id, reason=node.state_reason
        )


def _short(head: Head, packed: PackedCluster, stale: bool, now: datetime) -> Iterator[Short]:
    ready = Counter(node.group for node in packed.nodes.values() if node.state == "ready")
    alerting = {alert.subject for alert in head.health.alerts if alert.name == "group.short"}
    for name, group in packed.groups.items():
        if ready[name] < (packed.wanted(name, now) or 0):
            yield Short(
                cloud=head.where.cloud,
                cluster_name=packed.cluster.name,
                group=name,
                ready_nodes=ready[name],
                desired_nodes=group.desired_nodes or 0,
                alerting=group.id in alerting,
                stale=stale,
            )


def _scope_status(
    head: Head, now: datetime, clusters: int, nodes: int, configured: bool, bus: str | None
) -> ScopeStatus:
    return ScopeStatus(
        scope=head.scope,
        read_at=head.reads.listing.read_at,
        stale=head.reads.has_stale(now),
        clusters=clusters,
        nodes=nodes,
        unpublished=head.unpublished(bus),
        configured=configured,
        errors=list(head.reads.errors),
        warnings=list(head.reads.warnings),
    )
