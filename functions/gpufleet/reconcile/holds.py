"""Decides what a read is allowed to change, and records how each cluster was observed.

Guarantee 1: an unread cluster keeps its last known records, and a node that may have moved into it is kept.
Guarantee 2: what vanishes in bulk with no sign of deletion is held until it has been missing from every read
for half an interval. In bulk means a cluster, all of its several nodes, or over a quarter of a group.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, NamedTuple

from gpufleet.model.change_set import Gap
from gpufleet.model.head import Reads, ReadStatus
from gpufleet.model.kinds import MACHINE_KINDS
from gpufleet.model.observation import Observation, Run
from gpufleet.model.snapshot import ENDS_EARLY_BY, Packed, PackedCluster, Snapshot, nodes_by_id
from gpufleet.support.values import counted
from gpufleet_schemas import Node

if TYPE_CHECKING:
    from gpufleet.support.failures import CloudError

_BULK_SHARE = 0.25
_BULK_NODES = 3
# A cluster may stay unreadable for good, and a node that is really gone must not be billed for ever.
_KEPT_FOR = timedelta(days=1)


class Accepted(NamedTuple):
    snapshot: Snapshot
    listing: ReadStatus
    clusters: Mapping[str, ReadStatus]
    observed: Mapping[str, timedelta]
    """The clusters whose read was accepted, and the observed time that each read ends."""
    missing: Mapping[str, datetime]
    gaps: Sequence[Gap] = ()
    warnings: Sequence[str] = ()
    vanished: Set[str] = frozenset()
    """The clusters that are removed although nothing showed that they were being deleted."""


def accept(run: Run, last: Reads, previous: Snapshot, found: Observation, interval: timedelta) -> Accepted:
    now = run.time
    if found.error:
        # Guard: a failed read starts each hold afresh.
        missing: dict[str, datetime] = {}
        return Accepted(previous, failing(last.listing, found.error, now), last.clusters, {}, missing)
    # Guard: a sudden vanishing is held.
    confirmed = {id for id, since in last.missing.items() if now - since >= interval / 2}
    present, accounted_for = nodes_by_id(found.read).keys(), found.dead | confirmed
    snapshot, statuses, observed, missing = {}, {}, {}, {}
    # An empty scope is read less often, and its first cluster must not turn that last wait into a gap.
    listing_interval = interval if last.ever_held_clusters else timedelta.max
    listing, gaps, warnings = fresh(last.listing, now, interval), [], []
    if found.failed_listings:  # The list of clusters is not whole, so it has not been observed.
        listing = replace(last.listing, error=None, failing_since=None)
    else:
        gaps += gap_until(None, last.listing, last.listing.observed_until(now, listing_interval), now)

    for id in sorted(previous.keys() | found.read.keys() | found.unread.keys()):
        status, before, after = last.clusters.get(id, ReadStatus()), previous.get(id), found.read.get(id)
        gone = [node for node in before.nodes.values() if node.id not in present] if before else []
        is_left_out = id in found.excluded or id in found.moved
        # Guard: an unread cluster keeps its records.
        if id in found.unread:
            name, error = found.unread[id]
            statuses[id] = replace(failing(status, error, now), name=name, held_since=None)
        elif before and not is_left_out and (what := _vanished(before, after, gone, accounted_for, now)):
            ids = [node.id for node in gone] + [id] * (after is None)
            # Guard: a hold ends.
            missing |= {each: last.missing.get(each, now) for each in ids}
            statuses[id] = replace(
                status, held_since=min(map(missing.__getitem__, ids)), error=None, failing_since=None
            )
            warnings.append(
                f"{what} {before.cluster.name or id} vanished with no sign of deletion; "
                "the removal is held until a later sync confirms it."
            )
        else:
            until = status.observed_until(now, interval)
            if until and status.read_at and id in found.moved:  # From then on, the other scope counts it.
                until = min(until, max(status.read_at, found.moved[id].since))
            # Guard: a gap is recorded.
            gaps += gap_until(id, status, until, now)
            if after:
                untraced = [node for node in gone if _may_last(node) and node.id not in found.dead]
                # Guard: a node that may be in an unread cluster is kept.
                kept = (
                    _kept(before, after, untraced, last, now)
                    if _may_move_unseen(run, after, previous, found)
                    else {}
                )
                missing |= {node: last.missing.get(node, now) for node in kept}
                warnings += [_kept_warning(after, len(kept))] * bool(kept)
                snapshot[id] = replace(after, nodes={**after.nodes, **kept}) if kept else after
                statuses[id] = fresh(status, now, interval, after.cluster.name)
                observed[id] = (until or now) - (status.read_at or now)

    if not found.is_retirement:
        gaps += _never_read(last, last.clusters.keys() - statuses.keys() - found.excluded, now, interval)

    elsewhere = nodes_by_id(snapshot)
    for id in statuses.keys() & previous.keys() - snapshot.keys():
        staying = {node.id: node for node in previous[id].nodes.values() if node.id not in elsewhere}
        snapshot[id] = replace(previous[id], nodes=staying)
    # A held cluster takes no newcomer, so a node that has moved into one stays where it was.
    unplaced = present - nodes_by_id(snapshot).keys() if missing else set()
    for id in observed.keys() & previous.keys():
        left = (previous[id].nodes[node] for node in unplaced & previous[id].nodes.keys())
        if waiting := {node.id: node for node in left if node.group in snapshot[id].groups}:
            snapshot[id] = replace(snapshot[id], nodes={**snapshot[id].nodes, **waiting})
            missing |= dict.fromkeys(waiting, now)
    vanished = (
        (confirmed & previous.keys()) - snapshot.keys() - found.dead - found.excluded - found.moved.keys()
    )
    return Accepted(snapshot, listing, statuses, observed, missing, gaps, warnings, vanished)


def _never_read(last: Reads, gone: Set[str], now: datetime, interval: timedelta) -> Iterator[Gap]:
    """The gaps of clusters that went unread. One that failed only briefly was just being deleted."""
    for id in sorted(gone):
        status = last.clusters[id]
        if status.read_at is None and status.failing_since and status.is_overdue(now, interval):
            yield Gap(cluster_id=id, start=status.failing_since, end=now, never_read=status.name or id)


def _vanished(
    before: PackedCluster,
    after: PackedCluster | None,
    gone: Sequence[Packed[Node]],
    accounted_for: Set[str],
    now: datetime,
) -> str | None:
    """Words for what is missing in bulk with no sign of deletion, if anything is."""
    latest = after or before
    if latest.cluster.state == "terminating" or (after is None and before.cluster.id in accounted_for):
        return None
    unwanted = {
        n
        for n, g in latest.groups.items()
        if g.desired_nodes == 0 or latest.is_ending(n, now + ENDS_EARLY_BY)
    }
    if after is None:
        # An autoscaled group is in use even at a desired size of 0.
        staying = [node for node in before.nodes.values() if node.state != "terminating"]
        in_use = any(n.dynamic or (n.group not in unwanted and n.id not in accounted_for) for n in staying)
        return (
            "cluster"
            if in_use or not (before.nodes or (unwanted and unwanted == before.groups.keys()))
            else None
        )
    lost = [
        n for n in gone if n.state != "terminating" and n.id not in accounted_for and n.group not in unwanted
    ]
    if lost and len(gone) == len(before.nodes) > 1:
        return f"all {len(gone):,} nodes of cluster"
    sizes = Counter(node.group for node in before.nodes.values()) if lost else Counter()
    for group, count in Counter(node.group for node in lost if _may_last(node)).items():
        unexplained = count - _given_up(before, after, group)
        # Guard: a quarter of a group is held.
        if unexplained >= _BULK_NODES and unexplained > _BULK_SHARE * sizes[group]:
            return f"{count:,} of the {sizes[group]:,} nodes of group {group} in cluster"
    return None


def _may_move_unseen(run: Run, held: PackedCluster, previous: Snapshot, found: Observation) -> bool:
    if run.traits.lists_managed_machines:
        return run.traits.nodes_can_move and bool(found.unread)
    unread = {id in previous and previous[id].cluster.kind in MACHINE_KINDS for id in found.unread}
    return run.traits.nodes_can_move and (held.cluster.kind in MACHINE_KINDS) in unread


def _may_last(node: Packed[Node]) -> bool:
    return node.state != "terminating" and not node.dynamic


def _given_up(before: PackedCluster, after: PackedCluster, group: str) -> int:
    """How many of the nodes that a group had it no longer wants."""
    had = sum(node.group == group and node.state != "terminating" for node in before.nodes.values())
    if group not in after.groups or "terminating" in (after.cluster.state, after.groups[group].state):
        return had
    desired = after.groups[group].desired_nodes
    return 0 if desired is None else max(0, had - desired)


def _kept(
    before: PackedCluster | None,
    after: PackedCluster,
    untraced: Sequence[Packed[Node]],
    last: Reads,
    now: datetime,
) -> dict[str, Packed[Node]]:
    """Of the nodes that may have moved into an unread cluster, those whose going nothing else explains."""
    if before is None:
        return {}
    counts = Counter(node.group for node in untraced)
    unexplained = {group for group, count in counts.items() if count > _given_up(before, after, group)}
    return {
        node.id: node
        for node in untraced
        if node.group in unexplained and now - last.missing.get(node.id, now) < _KEPT_FOR
    }


def _kept_warning(held: PackedCluster, count: int) -> str:
    return (
        f"{counted(count, 'node')} left cluster {held.cluster.name or held.cluster.id}, perhaps for one that "
        "cannot be read. The removal is held until all can be read, for at most a day."
    )


def fresh(last: ReadStatus, now: datetime, interval: timedelta, name: str | None = None) -> ReadStatus:
    return ReadStatus(
        name, now, interval.total_seconds(), first_read_at=last.first_read_at or last.read_at or now
    )


def failing(status: ReadStatus, error: "CloudError", now: datetime) -> ReadStatus:
    since, cause = status.failing_since or now, " ".join(filter(None, [error.operation, error.kind]))
    return replace(status, error=str(error), failing_since=since, cause=cause)


def gap_until(
    cluster_id: str | None, status: ReadStatus, observed_until: datetime | None, now: datetime
) -> list[Gap]:
    # A cluster that was listed before it could first be read existed, unobserved, from then on.
    start = observed_until or (status.failing_since if cluster_id else None)
    return [Gap(cluster_id=cluster_id, start=start, end=now)] if start and start < now else []
