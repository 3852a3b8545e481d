"""Opens, hands on and closes incidents, the same way on every cloud.

This works out which signals each node gets in a sync. `incident_table.py` says what they do.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from datetime import datetime, timedelta
from typing import NamedTuple

from gpufleet.model.clock import Leap, waited
from gpufleet.model.head import Health, NotReady, OpenIncident
from gpufleet.model.observation import Run
from gpufleet.model.snapshot import Packed, Snapshot
from gpufleet.reconcile.diff import Difference
from gpufleet.reconcile.groups import GroupKey, Groups, group_of, is_staying
from gpufleet.reconcile.incident_table import NodeStory, Signal, State, Track, advanced
from gpufleet_schemas import Incident, Node, Replaced

# Where a group has no desired size, a lost node with no successor for this long is no longer wanted.
_PATIENCE = timedelta(days=1)
# A deletion begins with a stop on some clouds. A node stopped for longer was stopped on purpose.
_LONGEST_SHUTDOWN = timedelta(minutes=15)


class Progress(NamedTuple):
    not_ready: Mapping[str, NotReady]
    open: tuple[OpenIncident, ...]
    opened: Sequence[Incident]
    changed: Mapping[str, Incident]
    """Every incident that opened, got a successor or ended, by id."""
    stories: Mapping[str, NodeStory]


def track_incidents(
    run: Run,
    last: Health,
    previous: Snapshot,
    current: Snapshot,
    observed: Set[str],
    differences: Sequence[Difference[Node]],
    leap: Leap | None,
) -> Progress:
    """`observed` holds the clusters whose read was accepted."""
    groups = Groups(previous, current, run)
    began = dict(_tracks(last, differences, run.time))
    # A node's own change comes first. The groups' counts then tell who is missed, succeeded or unwanted.
    own = {id: advanced(track, run, *_own_signals(track, groups, run)) for id, track in began.items()}
    counted = own | {id: advanced(own[id], run, Signal.IS_MISSED) for id in _missed(own, groups, run.time)}
    handed_on = counted | dict(_successions(counted, run))
    watched = handed_on | dict(_standbys(handed_on, groups, run.time))
    filled = watched | dict(_standby_successions(watched, groups, run))
    # Guard: an unwanted node's incident ends.
    unwanted = set(_unwanted(filled, groups, observed, run.time, leap))
    ended = {
        id: advanced(track, run, *_last_signals(track, groups, id in unwanted))
        for id, track in filled.items()
    }

    not_ready = {
        **last.not_ready,
        **{id: NotReady(t.since, t.machine, t.is_planned) for id, t in ended.items()},
    }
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
) -> Iterator[tuple[str, Track]]:
    """The nodes that differ or have an incident, by id."""
    incidents = {open.node_id: open for open in last.incidents}
    differing = {each.latest.id: (each.before, each.after) for each in differences}
    for id in sorted(differing.keys() | incidents.keys()):
        (before, after), open = differing.get(id, (None, None)), incidents.get(id)
        past = last.not_ready.get(id) or NotReady(None, before.instance_id if before else None)
        if before and before.state == "ready":
            past = NotReady(
                now, before.instance_id, is_planned=bool(after and after.state in ("maintenance", "stopped"))
            )
        machine = (after.instance_id if after else None) or past.instance_id
        is_replaced = before and past.instance_id not in (None, machine)
        story = NodeStory(
            incident_id=open.incident.incident_id if open else None,
            replaces=Replaced(id=id, instance_id=past.instance_id) if is_replaced else None,
        )
        yield id, Track(before, after, past.since, machine, open, past.is_planned, story=story)


def _own_signals(track: Track, groups: Groups, run: Run) -> Iterator[Signal]:
    before, after = track.before, track.after
    if before and after:
        is_lasting = groups.expect_to_last(before)
        is_unplanned = not track.is_planned or _was_shutting_down(track, run.time)
        if track.story.replaces and is_lasting and is_unplanned:
            yield Signal.IS_REPLACED
        elif _turns_failed(track, groups):
            yield Signal.FAILS
        elif is_lasting and _drops_out(before, after, run):
            yield Signal.DROPS_OUT
    elif after:
        yield Signal.SUCCEEDS
    if before or after:
        yield Signal.STAYS if is_staying(after) else Signal.LEAVES


def _last_signals(track: Track, groups: Groups, is_unwanted: bool) -> Iterator[Signal]:
    if is_unwanted:
        yield Signal.IS_UNWANTED
    elif track.after and track.after.state == "ready":
        yield Signal.IS_READY
    # This comes last, since a newcomer that is a successor has an incident already.
    elif not track.before and _turns_failed(track, groups):
        yield Signal.FAILS


def _drops_out(before: Packed[Node], after: Packed[Node], run: Run) -> bool:
    is_not_found = (
        after.native_state in run.traits.not_found_states and after.native_state != before.native_state
    )
    return is_not_found or (before.state, after.state) == ("ready", "provisioning")


def _was_shutting_down(track: Track, now: datetime) -> bool:
    was_stopped = track.before is not None and track.before.state == "stopped"
    return was_stopped and track.since is not None and now - track.since <= _LONGEST_SHUTDOWN


def _turns_failed(track: Track, groups: Groups) -> bool:
    return Difference(track.before, track.after).turns_failed and not groups.is_ending(group_of(track.node))


def _missed(tracks: Mapping[str, Track], groups: Groups, now: datetime) -> Iterator[str]:
    """As many of each group's leaving nodes as it now lacks, beyond the vacancies it has already."""
    leaving: dict[GroupKey, list[tuple[datetime, str]]] = defaultdict(list)
    for id, track in tracks.items():
        if track.is_leaving and track.since and not track.open and groups.expect_to_last(track.node):
            was_stopped = track.before and track.before.state == "stopped"
            if not was_stopped or _was_shutting_down(track, now):
                leaving[group_of(track.node)].append((track.since, id))
    vacancies = _vacancies(tracks)
    # A node that came in this very sync is a successor, and no sign that the group had enough.
    newcomers = Counter(group_of(track.node) for track in tracks.values() if track.is_newcomer)
    for group, candidates in leaving.items():
        lacking = (groups.lacking(group) or 0) + newcomers[group] - len(vacancies[group])
        # When a scale-down and a failure coincide, the nodes that were already unwell are the failures.
        yield from (id for _, id in sorted(candidates)[: max(0, lacking)])


def _successions(tracks: Mapping[str, Track], run: Run) -> Iterator[tuple[str, Track]]:
    """A group's new nodes succeed its lost ones, the first launched taking the oldest incident."""
    vacancies, newcomers = _vacancies(tracks), defaultdict(list)
    for id, track in tracks.items():
        if track.is_newcomer and (group := group_of(track.node)) in vacancies:
            newcomers[group].append((track.node.record().launched_at or run.time, id))
    for group, arrivals in newcomers.items():
        for vacancy, (_, id) in zip(vacancies[group], sorted(arrivals), strict=False):
            yield vacancy.node_id, advanced(tracks[vacancy.node_id], run, Signal.IS_SUCCEEDED)
            yield id, advanced(replace(tracks[id], open=vacancy), run, Signal.SUCCEEDS)


def _standbys(tracks: Mapping[str, Track], groups: Groups, now: datetime) -> Iterator[tuple[str, Track]]:
    """Gives newcomers that found no vacancy to their group's incidents, and notes when they are ready."""
    spare = defaultdict(list)
    for id, track in sorted(tracks.items(), reverse=True):
        if track.is_newcomer:
            spare[group_of(track.node)].append(id)
    for open in _oldest_first(track.open for track in tracks.values() if track.open):
        standby, ready_at, group = (
            groups.member(open.standby, group_of(open)),
            open.standby_ready_at,
            group_of(open),
        )
        if standby is None:
            standby, ready_at = groups.member(spare[group].pop(), group) if spare[group] else None, None
        if standby and standby.state == "ready":
            ready_at = ready_at or now
        if standby or open.standby:
            noted = replace(open, standby=standby.id if standby else None, standby_ready_at=ready_at)
            yield open.node_id, replace(tracks[open.node_id], open=noted)


def _standby_successions(
    tracks: Mapping[str, Track], groups: Groups, run: Run
) -> Iterator[tuple[str, Track]]:
    """A vacancy that its group has no room for was filled in advance, if it has a standby."""
    for group, vacancies in _vacancies(tracks).items():
        surplus = len(vacancies) - max(0, groups.lacking(group) or 0)
        for vacancy in [each for each in vacancies if each.standby != each.node_id and each.standby][
            : max(0, surplus)
        ]:
            node = groups.member(vacancy.standby, group)
            assert node is not None
            successor = tracks.get(node.id) or Track(node, node, None, node.instance_id, None)
            if successor.open is None:
                yield vacancy.node_id, advanced(tracks[vacancy.node_id], run, Signal.IS_SUCCEEDED)
                yield node.id, advanced(replace(successor, open=vacancy), run, Signal.SUCCEEDS)


def _unwanted(
    tracks: Mapping[str, Track], groups: Groups, observed: Set[str], now: datetime, leap: Leap | None
) -> Iterator[str]:
    """The nodes of a group that is being deleted, and the vacancies that a group has no room for."""
    for id, track in tracks.items():
        if track.open and groups.is_ending(group_of(track.open)):
            yield id
    for group, vacancies in _vacancies(tracks).items():
        if group[0] not in observed:
            continue
        surplus = vacancies[max(0, groups.lacking(group) or 0) :]
        # Where the size does not tell whether a node is still wanted, only time does.
        is_told = groups.size_tells(group)
        yield from (
            each.node_id for each in surplus if is_told or waited(each.vacant_since, now, leap) >= _PATIENCE
        )


def _vacancies(tracks: Mapping[str, Track]) -> dict[GroupKey, list[OpenIncident]]:
    """Each group's, oldest first."""
    vacant = (t.incident for t in tracks.values() if t.state is State.VACANT)
    by_group = defaultdict(list)
    for open in _oldest_first(vacant):
        by_group[group_of(open)].append(open)
    return by_group


def _oldest_first(incidents: Iterable[OpenIncident]) -> list[OpenIncident]:
    return sorted(incidents, key=lambda open: (open.incident.opened_at, open.node_id))
