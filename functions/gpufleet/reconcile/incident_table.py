"""All that can happen to a node's incident, as one table of states and signals.

An incident follows one node at a time: the one that was lost, then each successor, until one is ready.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from enum import Enum, auto
from typing import NamedTuple

from gpufleet.model.head import OpenIncident
from gpufleet.model.observation import Run
from gpufleet.model.snapshot import Packed
from gpufleet.reconcile.groups import is_staying
from gpufleet_schemas import Incident, Node, Replaced

_MINUTE = timedelta(minutes=1)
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
    DROPS_OUT = auto()
    """It was expected to last, but goes from ready back to provisioning, or is not found."""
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


@dataclass(frozen=True, slots=True)
class Track:
    """One node, on its way through the table in one sync."""

    before: Packed[Node] | None
    after: Packed[Node] | None
    """Both are None for a node that this sync found unchanged."""
    since: datetime | None
    """When it was first seen not ready; None if it is unproven."""
    machine: str | None
    open: OpenIncident | None
    is_planned: bool = False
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
        return is_staying(self.before) and not is_staying(self.after)

    @property
    def is_newcomer(self) -> bool:
        return not self.before and is_staying(self.after) and not (self.node.dynamic or self.open)


def _open_reported(track: Track, run: Run) -> Track:
    return _opened(track, run, "reported", track.node, track.node.instance_id, run.time)


def _open_found(track: Track, run: Run) -> Track:
    return _opened(track, run, "found", track.node, track.node.instance_id, run.time)


def _open_for_dropout(track: Track, run: Run) -> Track:
    assert track.before
    return _opened(track, run, "inferred", track.before, track.machine, run.time)


def _open_for_old_machine(track: Track, run: Run) -> Track:
    assert track.before and track.since and track.story.replaces
    return _opened(track, run, "inferred", track.before, track.story.replaces.instance_id, track.since)


def _open_for_departure(track: Track, run: Run) -> Track:
    assert track.before and track.since
    since = run.time if track.is_planned else track.since
    return _vacate(_opened(track, run, "inferred", track.before, track.machine, since), run)


def _vacate(track: Track, run: Run) -> Track:
    return replace(track, open=replace(track.incident, vacant_since=run.time))


def _follow(track: Track, run: Run) -> Track:
    """The incident goes where the node is, and names it as the successor if it is another machine."""
    was, node, changed = track.incident, track.node, track.changed
    if not _is_same_machine(was, node):
        successor = {"replacement_node_id": node.id, "replacement_instance_id": node.instance_id}
        changed = was.incident.model_copy(update=successor)
    machine = node.instance_id or was.instance_id
    open = replace(
        was,
        incident=changed or was.incident,
        instance_id=machine,
        vacant_since=None,
        cluster_id=node.cluster_id,
        group=node.group,
        node_id=node.id,
    )
    return replace(track, open=open, changed=changed)


def _take_over(track: Track, run: Run) -> Track:
    was, story = track.incident, NodeStory(track.incident.incident.incident_id)
    if _is_same_machine(was, track.node):
        # A slot that returns with no machine yet is announced as replaced when it gets one.
        return _follow(replace(track, since=None, machine=was.instance_id, story=story), run)
    story = story._replace(replaces=Replaced(id=was.node_id, instance_id=was.instance_id))
    return _follow(replace(track, since=None, machine=track.node.instance_id, story=story), run)


def _let_go(track: Track, run: Run) -> Track:
    return replace(track, since=None, machine=track.incident.instance_id, open=None, changed=None)


def _close_unrepaired(track: Track, run: Run) -> Track:
    closed = track.incident.incident.model_copy(update={"closed_at": run.time})
    return replace(_let_go(track, run), changed=closed)


def _close_repaired(track: Track, run: Run) -> Track:
    open, incident = track.incident, track.incident.incident
    # A standby that was ready before the lost node left ended the outage then.
    back_at = open.standby_ready_at if open.standby == open.node_id else None
    # When a found node failed is not known, so neither is how long its repair took.
    minutes = None if incident.kind == "found" else ((back_at or run.time) - incident.opened_at) / _MINUTE
    closed = incident.model_copy(update={"closed_at": run.time, "repair_minutes": minutes})
    return replace(_let_go(track, run), changed=closed, story=track.story._replace(repaired=True))


# A signal with no row for a node's state changes nothing.
TRANSITIONS: dict[tuple[State, Signal], tuple[Callable[[Track, Run], Track], State]] = {
    (State.UNPROVEN, Signal.FAILS): (_open_found, State.DOWN),
    (State.IN_SERVICE, Signal.FAILS): (_open_reported, State.DOWN),
    (State.IN_SERVICE, Signal.DROPS_OUT): (_open_for_dropout, State.DOWN),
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


def advanced(track: Track, run: Run, *signals: Signal) -> Track:
    for signal in signals:
        if (track.state, signal) in TRANSITIONS:
            action, next_state = TRANSITIONS[track.state, signal]
            track = action(track, run)
            assert track.state is next_state
    return track


def _opened(
    track: Track, run: Run, kind: str, lost: Packed[Node], machine: str | None, since: datetime
) -> Track:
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


def _is_same_machine(open: OpenIncident, node: Packed[Node]) -> bool:
    return node.id == open.node_id and node.instance_id in (None, open.instance_id)
