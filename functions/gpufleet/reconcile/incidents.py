"""Opens, hands on and closes incidents, the same way on every cloud.

An incident follows one node at a time: the one that was lost, then each successor, until one is ready.
`_TRANSITIONS` holds all that can happen to it. The rest of this file works out which signals a node gets.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from gpufleet.model.clock import Leap
from gpufleet.model.head import Health, NotReady, OpenIncident
from gpufleet.model.observation import Run
from gpufleet.model.snapshot import Packed, Snapshot, nodes_by_id
from gpufleet.reconcile.diff import Difference
from gpufleet_schemas import Incident, Node, Replaced

GroupKey = tuple[str, str]

# Where a group has no desired size, a lost node with no successor for this long is no longer wanted.
_PATIENCE = timedelta(days=1)
_COPIED_TO_INCIDENT = {
    *("cluster_id", "cluster_name", "group"),
    *("hostname", "private_ip", "owner", "gpu_model", "gpu_count"),
}


class State(Enum):
    UNPROVEN = auto()
    """It has never been ready, or not since its last incident ended."""
    IN_SERVICE = auto()
    """It has been ready, and has no incident."""
    DOWN = auto()
    """Its incident is open, and it is still in its group."""
    VACANT = auto()
    """Its incident is open, and it is terminating or gone."""


class Signal(Enum):
    FAILS = auto()
    IS_REPLACED = auto()
    """Its slot has another machine, though the old one was expected to last."""
    STAYS = auto()
    LEAVES = auto()
    IS_MISSED = auto()
    """It left while its group wants it."""
    SUCCEEDS = auto()
    """It takes a vacant place: its own slot's, or that of a node that its group lost."""
    IS_SUCCEEDED = auto()
    IS_UNWANTED = auto()
    IS_READY = auto()


class NodeStory(NamedTuple):
    """What incidents add to a node's event."""

    incident_id: str | None = None
    opens: bool = False
    repaired: bool = False
    replaces: Replaced | None = None


class Progress(NamedTuple):
    not_ready: Mapping[str, NotReady]
    open: tuple[OpenIncident, ...]
    opened: Sequence[Incident]
    changed: Mapping[str, Incident]
    """Every incident that opened, got a successor or ended, by id."""
    stories: Mapping[str, NodeStory]


@dataclass(frozen=True, slots=True)
class _Track:
    """One node, on its way through the table in one sync."""

    before: Packed[Node] | None
    after: Packed[Node] | None
    """Both are None for a node that this sync found unchanged."""
    since: datetime | None
    """When it was first seen not ready; None if it is unproven."""
    machine: str | None
    open: OpenIncident | None
    changed: Incident | None = None
    story: NodeStory = NodeStory()  # noqa: RUF009 - a tuple cannot be changed.

    @property
    def state(self) -> State:
        if self.open:
            return State.VACANT if self.open.vacant_since else State.DOWN
        return State.IN_SERVICE if self.since else State.UNPROVEN

    @property
    def node(self) -> Packed[Node]:
        node = self.after or self.before
        assert node is not None
        return node

    @property
    def incident(self) -> OpenIncident:
        assert self.open is not None
        return self.open

    @property
    def is_leaving(self) -> bool:
        return _is_staying(self.before) and not _is_staying(self.after)

    @property
    def is_newcomer(self) -> bool:
        return not self.before and _is_staying(self.after) and not (self.node.dynamic or self.open)


def _open_reported(track: _Track, run: Run) -> _Track:
    return _opened(track, run, "reported", track.node, track.node.instance_id, run.time)


def _open_for_old_machine(track: _Track, run: Run) -> _Track:
    assert track.before and track.since and track.story.replaces
    return _opened(track, run, "inferred", track.before, track.story.replaces.instance_id, track.since)


def _open_for_departure(track: _Track, run: Run) -> _Track:
    assert track.before and track.since
    return _vacate(_opened(track, run, "inferred", track.before, track.machine, track.since), run)


def _vacate(track: _Track, run: Run) -> _Track:
    return replace(track, open=replace(track.incident, vacant_since=run.time))


def _follow(track: _Track, run: Run) -> _Track:
    """The incident goes where the node is, and names it as the successor if it is another machine."""
    was, node, changed = track.incident, track.node, track.changed
    if not _is_same_machine(was, node):
        successor = {"replacement_node_id": node.id, "replacement_instance_id": node.instance_id}
        changed = was.incident.model_copy(update=successor)
    machine = node.instance_id or was.instance_id
    open = OpenIncident(changed or was.incident, node.cluster_id, node.group, node.id, machine)
    return replace(track, open=open, changed=changed)


def _take_over(track: _Track, run: Run) -> _Track:
    was, story = track.incident, NodeStory(track.incident.incident.incident_id)
    if _is_same_machine(was, track.node):
        # A slot that returns with no machine yet is announced as replaced when it gets one.
        return _follow(replace(track, since=None, machine=was.instance_id, story=story), run)
    story = story._replace(replaces=Replaced(id=was.node_id, instance_id=was.instance_id))
    return _follow(replace(track, since=None, machine=track.node.instance_id, story=story), run)


def _let_go(track: _Track, run: Run) -> _Track:
    return replace(track, since=None, machine=track.incident.instance_id, open=None, changed=None)


def _close_unrepaired(track: _Track, run: Run) -> _Track:
    closed = track.incident.incident.model_copy(update={"closed_at": run.time})
    return replace(_let_go(track, run), changed=closed)


def _close_repaired(track: _Track, run: Run) -> _Track:
    incident = track.incident.incident
    minutes = (run.time - incident.opened_at).total_seconds() / 60
    closed = incident.model_copy(update={"closed_at": run.time, "repair_minutes": minutes})
    return replace(_let_go(track, run), changed=closed, story=track.story._replace(repaired=True))


# A signal with no row for a node's state changes nothing.
_TRANSITIONS: dict[tuple[State, Signal], tuple[Callable[[_Track, Run], _Track], State]] = {
    (State.IN_SERVICE, Signal.FAILS): (_open_reported, State.DOWN),
    (State.IN_SERVICE, Signal.IS_REPLACED): (_open_for_old_machine, State.DOWN),
    (State.IN_SERVICE, Signal.IS_MISSED): (_open_for_departure, State.VACANT),
    (State.DOWN, Signal.STAYS): (_follow, State.DOWN),
    (State.DOWN, Signal.LEAVES): (_vacate, State.VACANT),
    (State.DOWN, Signal.IS_UNWANTED): (_close_unrepaired, State.UNPROVEN),
    (State.DOWN, Signal.IS_READY): (_close_repaired, State.UNPROVEN),
    (State.VACANT, Signal.STAYS): (_follow, State.DOWN),
    (State.VACANT, Signal.SUCCEEDS): (_take_over, State.DOWN),
    (State.VACANT, Signal.IS_SUCCEEDED): (_let_go, State.UNPROVEN),
    (State.VACANT, Signal.IS_UNWANTED): (_close_unrepaired, State.UNPROVEN),
}


def _after(track: _Track, run: Run, *signals: Signal) -> _Track:
    for signal in signals:
        if (track.state, signal) in _TRANSITIONS:
            action, next_state = _TRANSITIONS[track.state, signal]
            track = action(track, run)
            assert track.state is next_state
    return track


def track_incidents(
    run: Run,
    last: Health,
    current: Snapshot,
    observed: Set[str],
    differences: Sequence[Difference[Node]],
    leap: Leap | None,
) -> Progress:
    """`observed` holds the clusters whose read was accepted."""
    groups = _Groups(current)
    began = dict(_tracks(last, differences, run.time))
    # A node's own change comes first. The groups' counts then tell who is missed, succeeded or unwanted.
    own = {id: _after(track, run, *_own_signals(track, groups)) for id, track in began.items()}
    counted = own | {id: _after(own[id], run, Signal.IS_MISSED) for id in _missed(own, groups)}
    filled = counted | dict(_successions(counted, run))
    # Guard: an unwanted node's incident ends.
    unwanted = set(_unwanted(filled, groups, observed, run.time, leap))
    ended = {id: _after(track, run, *_last_signals(track, id in unwanted)) for id, track in filled.items()}

    not_ready = {**last.not_ready, **{id: NotReady(t.since, t.machine) for id, t in ended.items()}}
    changed = {track.changed.incident_id: track.changed for track in ended.values() if track.changed}
    return Progress(
        not_ready={id: past for id, past in not_ready.items() if groups.has_unready(id)},
        open=tuple(track.open for track in ended.values() if track.open),
        opened=[changed[track.story.incident_id or ""] for track in ended.values() if track.story.opens],
        changed=changed,
        stories={id: track.story for id, track in ended.items()},
    )


def _tracks(
    last: Health, differences: Sequence[Difference[Node]], now: datetime
) -> Iterator[tuple[str, _Track]]:
    """The nodes that differ or have an incident, by id."""
    incidents = {open.node_id: open for open in last.incidents}
    differing = {each.latest.id: (each.before, each.after) for each in differences}
    for id in sorted(differing.keys() | incidents.keys()):
        (before, after), open = differing.get(id, (None, None)), incidents.get(id)
        past = last.not_ready.get(id) or NotReady(None, before.instance_id if before else None)
        if before and before.state == "ready":
            past = NotReady(now, before.instance_id)
        machine = (after.instance_id if after else None) or past.instance_id
        is_replaced = before and past.instance_id not in (None, machine)
        story = NodeStory(
            incident_id=open.incident.incident_id if open else None,
            replaces=Replaced(id=id, instance_id=past.instance_id) if is_replaced else None,
        )
        yield id, _Track(before, after, past.since, machine, open, story=story)


def _own_signals(track: _Track, groups: "_Groups") -> Iterator[Signal]:
    before, after = track.before, track.after
    if before and after:
        if track.story.replaces and groups.expect_to_last(before):
            yield Signal.IS_REPLACED
        elif after.state == "failed" != before.state and not groups.is_being_deleted(_group_of(after)):
            yield Signal.FAILS
    elif after:
        yield Signal.SUCCEEDS
    if before or after:
        yield Signal.STAYS if _is_staying(after) else Signal.LEAVES


def _last_signals(track: _Track, is_unwanted: bool) -> Iterator[Signal]:
    if is_unwanted:
        yield Signal.IS_UNWANTED
    elif track.after and track.after.state == "ready":
        yield Signal.IS_READY


def _missed(tracks: Mapping[str, _Track], groups: "_Groups") -> Iterator[str]:
    """As many of each group's leaving nodes as it now lacks, beyond the vacancies it has already."""
    leaving: dict[GroupKey, list[tuple[datetime, str]]] = defaultdict(list)
    for id, track in tracks.items():
        if track.is_leaving and track.since and not track.open and groups.expect_to_last(track.node):
            leaving[_group_of(track.node)].append((track.since, id))
    vacancies = _vacancies(tracks)
    # A node that came in this very sync is a successor, and no sign that the group had enough.
    newcomers = Counter(_group_of(track.node) for track in tracks.values() if track.is_newcomer)
    for group, candidates in leaving.items():
        lacking = (groups.lacking(group) or 0) + newcomers[group] - len(vacancies[group])
        # When a scale-down and a failure coincide, the nodes that were already unwell are the failures.
        yield from (id for _, id in sorted(candidates)[: max(0, lacking)])


def _successions(tracks: Mapping[str, _Track], run: Run) -> Iterator[tuple[str, _Track]]:
    """A group's new nodes succeed its lost ones, the first launched taking the oldest incident."""
    vacancies, newcomers = _vacancies(tracks), defaultdict(list)
    for id, track in tracks.items():
        if track.is_newcomer and (group := _group_of(track.node)) in vacancies:
            newcomers[group].append((track.node.record().launched_at or run.time, id))
    for group, arrivals in newcomers.items():
        for vacancy, (_, id) in zip(vacancies[group], sorted(arrivals), strict=False):
            yield vacancy.node_id, _after(tracks[vacancy.node_id], run, Signal.IS_SUCCEEDED)
            yield id, _after(replace(tracks[id], open=vacancy), run, Signal.SUCCEEDS)


def _unwanted(
    tracks: Mapping[str, _Track], groups: "_Groups", observed: Set[str], now: datetime, leap: Leap | None
) -> Iterator[str]:
    """The nodes of a group that is being deleted, and the vacancies that a group has no room for."""
    for id, track in tracks.items():
        if track.open and groups.is_being_deleted(_group_of(track.open)):
            yield id
    for group, vacancies in _vacancies(tracks).items():
        if group[0] not in observed:
            continue
        if (lacking := groups.lacking(group)) is None:
            yield from (each.node_id for each in vacancies if _waited(each, now, leap) >= _PATIENCE)
        else:
            yield from (each.node_id for each in vacancies[max(0, lacking) :])


def _waited(vacancy: OpenIncident, now: datetime, leap: Leap | None) -> timedelta:
    """Time that the scope leapt over does not count, since a wrong clock must end no incident."""
    since = vacancy.vacant_since or now
    return now - since - (leap.length if leap and leap.start and since <= leap.start else timedelta())


def _vacancies(tracks: Mapping[str, _Track]) -> dict[GroupKey, list[OpenIncident]]:
    """Each group's, oldest first."""
    vacant = (t.incident for t in tracks.values() if t.state is State.VACANT)
    by_group = defaultdict(list)
    for open in sorted(vacant, key=lambda open: (open.incident.opened_at, open.node_id)):
        by_group[_group_of(open)].append(open)
    return by_group


def _opened(
    track: _Track, run: Run, kind: str, lost: Packed[Node], machine: str | None, since: datetime
) -> _Track:
    record, node = lost.record(), track.node
    incident = Incident(
        incident_id=run.new_id(f"incident {lost.id}"),
        kind=kind,
        node_id=lost.id,
        instance_id=machine,
        reason=record.state_reason or (None if node is lost else node.record().state_reason),
        opened_at=since,
        **record.model_dump(include=_COPIED_TO_INCIDENT),
    )
    return replace(
        track,
        open=OpenIncident(incident, node.cluster_id, node.group, lost.id, machine),
        changed=incident,
        story=track.story._replace(incident_id=incident.incident_id, opens=True),
    )


class _Groups:
    """What the scope's groups want and hold after this sync."""

    def __init__(self, current: Snapshot) -> None:
        self._current = current

    def lacking(self, group: GroupKey) -> int | None:
        """How many more nodes it wants than are staying in it; None if it has no desired size."""
        desired = self._desired(group)
        return None if desired is None else desired - self._staying[group]

    def is_being_deleted(self, group: GroupKey) -> bool:
        held = self._current.get(group[0])
        record = held.groups.get(group[1]) if held else None
        return held is None or record is None or "terminating" in (held.cluster.state, record.state)

    def expect_to_last(self, node: Packed[Node]) -> bool:
        """Whether its loss can be read as a failure when the cloud reports none."""
        group = _group_of(node)
        return node.is_steady and bool(self._desired(group)) and not self.is_being_deleted(group)

    def has_unready(self, node_id: str) -> bool:
        return node_id in self._nodes and self._nodes[node_id].state != "ready"

    def _desired(self, group: GroupKey) -> int | None:
        held = self._current.get(group[0])
        return held.groups[group[1]].desired_nodes if held and group[1] in held.groups else None

    @cached_property
    def _nodes(self) -> Mapping[str, Packed[Node]]:
        return nodes_by_id(self._current)

    @cached_property
    def _staying(self) -> Counter[GroupKey]:
        return Counter(_group_of(n) for n in self._nodes.values() if _is_staying(n) and not n.dynamic)


def _is_staying(node: Packed[Node] | None) -> bool:
    return node is not None and node.state != "terminating"


def _is_same_machine(open: OpenIncident, node: Packed[Node]) -> bool:
    return node.id == open.node_id and node.instance_id in (None, open.instance_id)


def _group_of(member: Packed[Node] | OpenIncident) -> GroupKey:
    return member.cluster_id, member.group
