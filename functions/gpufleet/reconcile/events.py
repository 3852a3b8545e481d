"""Words a sync's events, and fills in their context so that a subscriber needs no second look-up."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

from gpufleet.model.change_set import PackedEvent
from gpufleet.model.clock import Leap, waited
from gpufleet.model.kinds import MACHINE_KINDS, UNCLUSTERED
from gpufleet.model.observation import Move, Run
from gpufleet.model.reservations import gpus_in
from gpufleet.model.snapshot import ENDS_EARLY_BY, Contents, Packed, Snapshot, nodes_by_id
from gpufleet.reconcile.diff import Difference, Differences
from gpufleet.reconcile.incident_table import NodeStory
from gpufleet.support.values import counted, distinct, only
from gpufleet_schemas import Baseline, Change, Cluster, Event, EventData, Group, Node, Reservation
from gpufleet_schemas.events import TYPE_PREFIX

_MAX_PLAIN_EVENTS = 1000
_MAX_SUMMARY_CHARACTERS = 400
_MAX_BROKEN = 100
_MAX_FIELDS_NAMED = 4


Subject = Cluster | Group | Node | Reservation | None
"""What an event is about. None is the scope."""


class Draft(NamedTuple):
    """An event that has yet to get its number."""

    name: str
    subject: str
    data: EventData


def numbered(run: Run, drafts: Iterable[Draft], first: int) -> list[PackedEvent]:
    """Each is packed as it comes, since a storm's events would not fit in memory as models."""
    events, scope = list[PackedEvent](), str(run.scope)
    for number, (name, subject, data) in enumerate(drafts, first):
        event = Event(
            id=run.new_id(f"event {number}"),
            source=scope,
            type=TYPE_PREFIX + name,
            subject=subject,
            time=run.time,
            sequence=f"{number:016d}",
            data=data,
        )
        packed = PackedEvent(name, event.model_dump_json().encode())
        events.append(packed if len(events) < _MAX_PLAIN_EVENTS else packed.compressed())
    return events


class Context:
    """What is known of the scope in this sync, as events tell it."""

    def __init__(
        self, run: Run, before: Contents, after: Contents, moved: Mapping[str, Move], leap: Leap | None
    ) -> None:
        self.run, self.previous, self.current, self.moved = run, before.snapshot, after.snapshot, moved
        self.previous_reservations, self.reservations = before.reservations, after.reservations
        self.waited = partial(waited, now=run.time, leap=leap)
        self.known: Snapshot = {**self.previous, **self.current}
        """Every cluster of this sync, removed ones as they last were."""
        self.cluster = cache(self._cluster)

    def draft(
        self,
        name: str,
        summary: str,
        record: Subject = None,
        *,
        subject: str | None = None,
        severity: str = "info",
        **data: Any,
    ) -> Draft:
        summary = " ".join(summary.split())[:_MAX_SUMMARY_CHARACTERS]
        fields = self.run.scope._asdict() | {"record": record} | self._about(record) | data
        subject = subject or (record.id if record else str(self.run.scope))
        return Draft(name, subject, EventData(summary=summary, severity=severity, **fields))

    def cluster_in_words(self, name: str | None) -> str:
        """Every scope has an `unclustered`, so that name alone would not say where to look."""
        return f"{name} ({self.run.scope})" if name == UNCLUSTERED else str(name)

    def group_counts(self, cluster_id: str, name: str) -> dict[str, Any]:
        group = self.current[cluster_id].groups.get(name) if cluster_id in self.current else None
        desired = group.desired_nodes if group else None
        return {"group": name, "group_ready": self._ready[cluster_id, name], "group_desired": desired}

    def users_of(self, reservation: Reservation) -> Sequence[Packed[Node]]:
        return self._users.get(reservation.id, ())

    def _cluster(self, id: str) -> Cluster | None:
        return self.known[id].cluster.record() if id in self.known else None

    def _about(self, record: Subject) -> dict[str, Any]:
        scope, console_url = self.run.scope, self.run.console_url
        if record is None:
            return {
                "console_url": console_url(scope, None, None),
                "clusters": distinct(held.cluster.name for held in self.known.values()),
                "owners": distinct(each.owner for held in self.known.values() for each in held),
            }
        if isinstance(record, Reservation):
            return {
                "record": None,
                "reservation": record,
                "region": record.region,
                "console_url": console_url(scope, None, None),
                "clusters": distinct(self.known[n.cluster_id].cluster.name for n in self.users_of(record)),
                "owner": record.owner,
                "owners": distinct([record.owner]),
                "gpu_model": record.gpu_model,
                "gpus_affected": gpus_in(record, record.reserved_nodes),
            }
        cluster_id = record.id if isinstance(record, Cluster) else record.cluster_id
        held, node = self.known[cluster_id], record if isinstance(record, Node) else None
        move = self.moved.get(record.id) or self.moved.get(cluster_id)
        about = {
            "region": record.region,
            "cluster_id": cluster_id,
            "cluster_name": held.cluster.name,
            "clusters": distinct([held.cluster.name]),
            "console_url": console_url(scope, self.cluster(cluster_id), node),
            "moved_to": move.scope if move else None,
        }
        if node:
            return about | self.group_counts(cluster_id, node.group) | _about_node(node)
        members = [n for n in held.nodes.values() if isinstance(record, Cluster) or n.group == record.name]
        totals = {
            "owner": held.cluster.owner,
            "owners": distinct([held.cluster.owner, *(member.owner for member in members)]),
            "gpu_model": only(distinct(member.gpu_model for member in members)),
            "gpus_affected": _count_gpus(members),
        }
        if isinstance(record, Group):
            return about | totals | self.group_counts(cluster_id, record.name)
        return about | totals | {"reason": record.state_reason}

    @cached_property
    def nodes(self) -> Mapping[str, Packed[Node]]:
        return nodes_by_id(self.current)

    @cached_property
    def _users(self) -> Mapping[str | None, Sequence[Packed[Node]]]:
        users = defaultdict(list)
        for node in nodes_by_id(self.known).values():
            users[node.reservation_id].append(node)
        return users

    @cached_property
    def _ready(self) -> Counter[tuple[str, str]]:
        nodes = self.nodes.values()
        return Counter((node.cluster_id, node.group) for node in nodes if node.state == "ready")


def _about_node(node: Node) -> dict[str, Any]:
    return {
        "owner": node.owner,
        "owners": distinct([node.owner]),
        "node_id": node.id,
        "instance_id": node.instance_id,
        "hostname": node.hostname,
        "private_ip": node.private_ip,
        "reason": node.state_reason,
        "gpu_model": node.gpu_model,
        "gpus_affected": node.gpu_count,
    }


def _count_gpus(nodes: Iterable[Packed[Node]]) -> int | float:
    return sum(node.gpu_count or 0 for node in nodes)


def baseline_draft(context: Context) -> Draft:
    """The one event that stands in for all the `added` events of a first sync."""
    run, snapshot = context.run, context.current
    nodes = nodes_by_id(snapshot).values()
    failed_clusters = sorted(id for id, held in snapshot.items() if held.cluster.state == "failed")
    failed_nodes = sorted(node.id for node in nodes if node.state == "failed")
    baseline = Baseline(
        clusters=len(snapshot),
        groups=sum(len(held.groups) for held in snapshot.values()),
        nodes=len(nodes),
        gpus=_count_gpus(nodes),
        uncounted_nodes=sum(node.gpu_count is None for node in nodes),
        failed_clusters=len(failed_clusters),
        failed_nodes=len(failed_nodes),
        broken=tuple((failed_clusters + failed_nodes)[:_MAX_BROKEN]),
        reservations=len(context.reservations),
        snapshot=f"{run.store_address}/{run.snapshot_key}",
    )
    summary = (
        f"First sync of {run.scope}: {counted(baseline.clusters, 'cluster')}, "
        f"{counted(baseline.nodes, 'node')} ({baseline.failed_nodes} failed), {counted(baseline.gpus, 'GPU')}"
    )
    return context.draft("sync.baseline", summary, baseline=baseline)


def record_drafts(
    context: Context, differences: Differences, stories: Mapping[str, NodeStory], vanished: Set[str]
) -> Iterator[Draft]:
    """One event for each record that differs. Parents arrive before their children and leave after them."""
    parents: list[Difference[Cluster | Group]] = [*differences.clusters, *differences.groups]
    yield from (_parent_draft(context, parent, vanished) for parent in parents if parent.after)
    for node in sorted(differences.nodes, key=lambda difference: difference.before is None):
        yield _node_draft(context, node, stories[node.latest.id])
    yield from (_parent_draft(context, parent, vanished) for parent in reversed(parents) if not parent.after)


def _parent_draft(context: Context, difference: Difference[Cluster | Group], vanished: Set[str]) -> Draft:
    record = difference.latest.record()
    verb, detail = _plain_verb(difference)
    if isinstance(record, Group):
        summary, severity = f"Group {record.name} of {record.cluster_name} {verb}{detail}", "info"
    elif difference.turns_failed:
        summary, severity = f"Cluster {record.name or record.native_id} failed{_because(record)}", "critical"
    elif record.id in vanished and len(lost := _gpu_nodes_lost_with(context, record.id)) > 1:
        size = f"{counted(len(lost), 'node')} ({counted(_count_gpus(lost), 'GPU')})"
        summary = f"Cluster {record.name or record.native_id} vanished with {size}, and no sign of deletion"
        severity = "critical"
    else:
        move = context.moved.get(record.id)
        what = f"moved to {move.scope}" if move else verb + detail
        summary, severity = f"Cluster {record.name or record.native_id} {what}", "info"
    return _record_draft(context, difference, record, verb, summary, severity)


def _gpu_nodes_lost_with(context: Context, cluster_id: str) -> list[Packed[Node]]:
    """An unrecognised machine type may well have GPUs."""
    held, soon = context.previous[cluster_id], context.run.time + ENDS_EARLY_BY
    gone = (node for node in held.nodes.values() if node.id not in context.nodes and node.gpu_count != 0)
    lost = [node for node in gone if node.state != "terminating" and not held.is_ending(node.group, soon)]
    if held.cluster.kind in MACHINE_KINDS:  # Without a size, it is only its nodes, and goes when they do.
        return [node for node in lost if held.wanted(node.group, soon) and not held.is_routine(node.group)]
    return lost


def _node_draft(context: Context, difference: Difference[Node], story: NodeStory) -> Draft:
    node, before = difference.latest.record(), difference.before
    if story.replaces:
        verb, detail = "replaced", f" {story.replaces.instance_id or story.replaces.id}, and is {node.state}"
    elif difference.turns_failed:
        verb, detail = "failed", _because(node)
    elif story.repaired or (before and before.state == "failed" and node.state == "ready"):
        verb, detail = "recovered", ""
    else:
        verb, detail = _plain_verb(difference)
    summary = f"Node {node.name or node.instance_id or node.id} of {node.cluster_name} {verb}{detail}"
    severity = "warning" if story.opens else "info"
    data = {"incident_id": story.incident_id, "replaces": story.replaces}
    return _record_draft(context, difference, node, verb, summary, severity, **data)


def _record_draft(
    context: Context,
    difference: Difference[Cluster | Group | Node],
    record: Cluster | Group | Node,
    verb: str,
    summary: str,
    severity: str,
    **data: Any,
) -> Draft:
    return context.draft(
        f"{record.record_type}.{verb}",
        summary,
        record,
        severity=severity if difference.cause == "cloud" else "info",
        cause=difference.cause,
        changes=difference.changes,
        **data,
    )


def _plain_verb(difference: Difference[Cluster | Group | Node]) -> tuple[str, str]:
    if not difference.changes:
        return "added" if difference.after else "removed", ""
    return "changed", changes_in_words(difference.changes)


def changes_in_words(changes: Mapping[str, Change]) -> str:
    for field in ("state", "desired_nodes", "reserved_nodes", "used_nodes", "ends_at"):
        if change := changes.get(field):
            before, after = ("none" if each is None else each for each in (change.before, change.after))
            return f": {field} from {before} to {after}"
    named, more = ", ".join(list(changes)[:_MAX_FIELDS_NAMED]), len(changes) - _MAX_FIELDS_NAMED
    return named and f": {named}{f' and {more} more' if more > 0 else ''}"


def reservation_in_words(reservation: Reservation) -> str:
    gpus = gpus_in(reservation, reservation.reserved_nodes)
    size = f" ({counted(gpus, 'GPU')})" if gpus else ""
    return f"Reservation {reservation.name or reservation.native_id}{size}"


def _because(record: Cluster | Node) -> str:
    return f": {record.state_reason}" if record.state_reason else ""
