"""What is held, what is broken, short or coming up, and how fresh each scope is."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from typing import Literal

from gpufleet.config import Config
from gpufleet.filters import Filter
from gpufleet.inventory.alerts import AlertRow, alerts_in
from gpufleet.inventory.known_names import KnownNames
from gpufleet.inventory.listing import ClusterView, read_scopes, views_of
from gpufleet.inventory.reservations import ReservationRow, ReservationView, chosen, reservation_views
from gpufleet.model.head import Head
from gpufleet.model.names import Patterns
from gpufleet.model.snapshot import ENDS_EARLY_BY, Packed, PackedCluster, Snapshot
from gpufleet.store.damage import Damage
from gpufleet.store.ledger import Ledger
from gpufleet.support.values import distinct
from gpufleet_schemas import Node
from gpufleet_schemas.base import Model, Quantity


class GpuTotal(Model):
    cloud: str
    gpu_model: str | None
    nodes: int
    held_gpus: Quantity
    ready_gpus: Quantity
    stale_gpus: Quantity


class Broken(Model):
    scope: str
    cloud: str
    cluster_name: str | None
    record_type: Literal["cluster", "node"]
    id: str
    name: str | None
    reason: str | None
    stale: bool
    cluster_id: str
    since: datetime | None = None
    gpus: Quantity | None = None


class Short(Model):
    scope: str
    cloud: str
    cluster_name: str | None
    group: str
    ready_nodes: int
    desired_nodes: int
    alerting: bool
    stale: bool
    cluster_id: str
    group_id: str
    since: datetime | None
    """By observed time, so it is later than the truth if there were gaps."""
    gpus: Quantity | None
    """Those of the nodes that it lacks."""


class Upcoming(Model):
    """The end of a reservation or of a group's capacity, or a cluster's maintenance of one day."""

    due_at: datetime
    kind: Literal["reservation_ends", "capacity_ends", "maintenance"]
    scope: str
    cloud: str
    cluster_name: str | None
    group: str | None = None
    reservation: str | None = None
    subject: str
    """The id of the reservation, group or cluster."""
    covers: tuple[str, ...] = ()
    """The ids of the groups that end with a reservation, or of the reservations that a group ends with."""
    used_by: tuple[str, ...] = ()
    """The names of the clusters that end with a reservation."""
    nodes: int
    gpus: Quantity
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
    complete_at: datetime | None
    """When every cluster was last read."""
    overdue: bool
    """No sync has read it for three intervals."""
    stale_gpus: Quantity


class Status(Model):
    time: datetime
    held_gpus: Quantity
    ready_gpus: Quantity
    """Of fresh records only."""
    stale_gpus: Quantity
    """Held when last seen, in whatever state."""
    uncounted_nodes: int
    """Held nodes of an unrecognised machine type, which the totals leave out."""
    idle_gpus: Quantity
    """Reserved and not in use. Of fresh reservations only."""
    open_incidents: int
    gpus: list[GpuTotal]
    broken: list[Broken]
    short: list[Short]
    idle: list[ReservationRow]
    """The reservations that are not known to be in full use, the most idle first."""
    scopes: list[ScopeStatus]
    blind_spots: list[ScopeBlindSpot]
    alerts: list[AlertRow]
    upcoming: list[Upcoming]
    config_problems: list[str]
    """Tables of the config that name what does not exist."""


def is_held(node: Packed[Node]) -> bool:
    waiting = node.state == "provisioning" and node.instance_id is not None
    return waiting or node.state in ("ready", "maintenance", "failed")


def read_status(ledger: Ledger, config: Config, now: datetime, wanted: Filter, known: KnownNames) -> Status:
    damage = Damage()
    read = [
        (head, snapshot)
        for head, snapshot in read_scopes(ledger, wanted, damage)
        if not head.is_over and wanted.allows_scope(head.where)
    ]
    shown: list[tuple[Head, ClusterView]] = []
    short: list[Short] = []
    scopes, incidents = [], 0
    for head, snapshot in read:
        views = []
        for whole in views_of(head, snapshot, now):
            if packed := wanted.narrow(whole.packed):
                views.append(whole._replace(packed=packed))
                short += (group for group in _short(head, whole, now) if group.group in packed.groups)
        ids = {view.packed.cluster.id for view in views}
        incidents += sum(open.cluster_id in ids for open in head.health.incidents)
        shown += ((head, view) for view in views)
        scopes.append(_scope_status(head, snapshot, views, config, now))
    gpus = _totals(shown)
    reserved = [view for view in chosen(reservation_views(read, now), wanted) if view.row.state != "ended"]
    idle = [row for row, *_ in reserved if row.idle_gpus != 0 or (row.stale and row.state == "active")]
    upcoming = [due for view in reserved for due in _ending(view, now, config.warn_before)]
    covered = {id for due in upcoming for id in due.covers}
    upcoming += (
        due
        for head, view in shown
        for due in _upcoming(head, view, now, config.warn_before)
        if due.subject not in covered
    )
    heads = [head for head, _ in read]
    status = Status(
        time=now,
        held_gpus=sum(total.held_gpus for total in gpus),
        ready_gpus=sum(total.ready_gpus for total in gpus),
        stale_gpus=sum(total.stale_gpus for total in gpus),
        uncounted_nodes=sum(node.gpu_count is None for _, view in shown for node in _held(view.packed)),
        idle_gpus=sum(row.idle_gpus or 0 for row in idle if not row.stale),
        open_incidents=incidents,
        gpus=gpus,
        broken=[each for head, view in shown for each in _broken(head, view)],
        short=short,
        idle=sorted(idle, key=lambda row: -(row.idle_gpus or 0)),
        scopes=scopes,
        blind_spots=[
            ScopeBlindSpot(scope=head.scope, **vars(each))
            for head in heads
            for each in head.reads.blind_spots
        ],
        alerts=alerts_in(ledger, heads, now, replace(wanted, states=Patterns()), damage),
        upcoming=sorted(upcoming, key=lambda due: due.due_at),
        config_problems=[f"{table}: {problem}" for table, problem in known.config_problems(config)],
    )
    return damage.checked(status)


def _held(packed: PackedCluster) -> Iterator[Packed[Node]]:
    return filter(is_held, packed.nodes.values())


def _totals(shown: Sequence[tuple[Head, ClusterView]]) -> list[GpuTotal]:
    counts: dict[tuple[str, str], dict[str, Quantity]] = defaultdict(lambda: defaultdict(int))
    for head, view in shown:
        cloud = head.where.cloud
        for node in _held(view.packed):
            if node.gpu_count:
                count = counts[cloud, node.gpu_model or ""]
                count["nodes"] += 1
                count["held"] += node.gpu_count
                count["stale" if view.is_stale(node) else str(node.state)] += node.gpu_count
    return [
        GpuTotal(
            cloud=cloud,
            gpu_model=model or None,
            nodes=count["nodes"],
            held_gpus=count["held"],
            ready_gpus=count["ready"],
            stale_gpus=count["stale"],
        )
        for (cloud, model), count in sorted(counts.items())
    ]


def _broken(head: Head, view: ClusterView) -> Iterator[Broken]:
    cluster = view.packed.cluster
    broken = partial(
        Broken,
        scope=head.scope,
        cloud=head.where.cloud,
        cluster_name=cluster.name,
        cluster_id=cluster.id,
        stale=view.stale,
    )
    if cluster.state == "failed":
        reason = cluster.record().state_reason
        yield broken(record_type="cluster", id=cluster.id, name=cluster.name, reason=reason)
    for node in (each.record() for each in view.packed.nodes.values() if each.state == "failed"):
        yield broken(
            record_type="node",
            id=node.id,
            name=node.name or node.instance_id,
            reason=node.state_reason,
            since=view.down_since.get(node.id),
            gpus=node.gpu_count,
        )


def _short(head: Head, view: ClusterView, now: datetime) -> Iterator[Short]:
    packed = view.packed
    ready = Counter(node.group for node in packed.nodes.values() if node.state == "ready")
    alerting = {alert.subject for alert in head.health.alerts if alert.name == "group.short"}
    for name, group in packed.groups.items():
        if (missing := (packed.wanted(name, now + ENDS_EARLY_BY) or 0) - ready[name]) > 0:
            seconds, per_node = head.health.short_seconds.get(group.id), group.record().gpus_per_node
            yield Short(
                scope=head.scope,
                cloud=head.where.cloud,
                cluster_name=packed.cluster.name,
                group=name,
                ready_nodes=ready[name],
                desired_nodes=group.desired_nodes or 0,
                alerting=group.id in alerting,
                stale=view.stale,
                cluster_id=packed.cluster.id,
                group_id=group.id,
                since=None if seconds is None else (head.time or now) - timedelta(seconds=seconds),
                gpus=per_node and missing * per_node,
            )


def _ending(view: ReservationView, now: datetime, warn_before: timedelta) -> Iterator[Upcoming]:
    row, clusters = view.row, view.snapshot.values()
    if row.ends_at and row.ends_at - now <= warn_before:
        users = [g for held in clusters for g in held.groups.values() if held.ends_with(g, row)]
        yield Upcoming(
            due_at=row.ends_at,
            kind="reservation_ends",
            scope=view.scope,
            cloud=row.cloud,
            cluster_name=None,
            reservation=row.name or row.native_id,
            subject=row.id,
            covers=tuple(group.id for group in users),
            used_by=distinct(view.snapshot[group.cluster_id].cluster.name for group in users),
            nodes=row.reserved_nodes or 0,
            gpus=row.reserved_gpus or 0,
            stale=row.stale,
        )


def _upcoming(head: Head, view: ClusterView, now: datetime, warn_before: timedelta) -> Iterator[Upcoming]:
    """Maintenance that is late or under way is included for as long as the cloud shows its date."""
    packed = view.packed

    def due(nodes: Sequence[Packed[Node]], **fields: object) -> Upcoming:
        where = {"cloud": head.where.cloud, "cluster_name": packed.cluster.name, "stale": view.stale}
        size = {"nodes": len(nodes), "gpus": sum(node.gpu_count or 0 for node in nodes)}
        return Upcoming.model_validate(where | size | fields | {"scope": head.scope})

    for name, group in packed.groups.items():
        ends_at = group.capacity_ends_at
        if ends_at and ends_at - now <= warn_before and not packed.is_ending(name, now):
            members = [node for node in _held(packed) if node.group == name]
            held = [id for id, each in head.known_reservations.items() if packed.ends_with(group, each)]
            yield due(
                members, due_at=ends_at, kind="capacity_ends", group=name, subject=group.id, covers=held
            )
    by_day = defaultdict(list)
    for node in _held(packed):
        if node.maintenance_at:
            by_day[node.maintenance_at.date()].append(node)
    for nodes in by_day.values():
        first = min(node.maintenance_at for node in nodes if node.maintenance_at)
        yield due(nodes, due_at=first, kind="maintenance", subject=packed.cluster.id)


def _scope_status(
    head: Head, snapshot: Snapshot, shown: Sequence[ClusterView], config: Config, now: datetime
) -> ScopeStatus:
    return ScopeStatus(
        scope=head.scope,
        read_at=head.reads.listing.read_at,
        stale=head.reads.has_stale(now),
        clusters=len(snapshot),
        nodes=sum(len(packed.nodes) for packed in snapshot.values()),
        unpublished=head.unpublished(config.bus),
        configured=not config.sources or any(source.may_cover(head.where) for source in config.sources),
        errors=list(head.reads.errors),
        warnings=list(head.reads.warnings),
        complete_at=head.reads.complete_at,
        overdue=head.reads.listing.observed_until(now) != now,
        stale_gpus=sum(n.gpu_count or 0 for view in shown for n in _held(view.packed) if view.is_stale(n)),
    )
