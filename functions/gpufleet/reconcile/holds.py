"""Decides what a read is allowed to change, and records how each cluster was observed.

Guarantee 1: an unread cluster keeps its last known records.
Guarantee 2: a cluster, or all of its several nodes, that vanishes with no sign of deletion is held until a
complete read at least half an interval later.
"""

from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from datetime import datetime, timedelta
from typing import NamedTuple

from gpufleet.model.change_set import Gap
from gpufleet.model.head import Reads, ReadStatus
from gpufleet.model.observation import Observation
from gpufleet.model.snapshot import PackedCluster, Snapshot, nodes_by_id


class Accepted(NamedTuple):
    snapshot: Snapshot
    listing: ReadStatus
    clusters: Mapping[str, ReadStatus]
    observed: Mapping[str, timedelta]
    """The clusters whose read was accepted, and the observed time that each read ends."""
    gaps: Sequence[Gap] = ()
    warnings: Sequence[str] = ()


def accept(
    last: Reads, previous: Snapshot, found: Observation, now: datetime, interval: timedelta
) -> Accepted:
    if found.error:
        return Accepted(previous, _failing(last.listing, found.error, now), last.clusters, {})
    fresh = ReadStatus(read_at=now, interval_seconds=interval.total_seconds())
    present = nodes_by_id(found.read).keys()
    snapshot, statuses, observed, gaps, warnings = {}, {}, {}, _gap(None, last.listing, now), []

    for id in sorted(previous.keys() | found.read.keys() | found.unread.keys()):
        status, before, after = last.clusters.get(id, ReadStatus()), previous.get(id), found.read.get(id)
        # Guard: an unread cluster keeps its records.
        if id in found.unread:
            name, error = found.unread[id]
            statuses[id] = replace(_failing(status, error, now), name=name)
        elif (
            before
            and id not in found.excluded
            and _has_vanished(before, after, present, found.dead)
            and not _is_confirmed(status, now, interval)
        ):
            # Guard: a hold ends.
            held_since = status.held_since or now
            statuses[id] = replace(status, held_since=held_since, error=None, failing_since=None)
            what = f"all {len(before.nodes)} nodes of cluster" if after else "cluster"
            warnings.append(
                f"{what} {before.cluster.name or id} vanished with no sign of deletion; "
                "the removal is held until a later sync confirms it."
            )
        else:
            # Guard: a gap is recorded.
            gaps += _gap(id, status, now)
            if after:
                snapshot[id], statuses[id] = after, replace(fresh, name=after.cluster.name)
                observed[id] = (status.observed_until(now) or now) - (status.read_at or now)

    moved = nodes_by_id(snapshot)
    for id in statuses.keys() & previous.keys() - snapshot.keys():
        kept = {node.id: node for node in previous[id].nodes.values() if node.id not in moved}
        snapshot[id] = replace(previous[id], nodes=kept)
    return Accepted(snapshot, fresh, statuses, observed, gaps, warnings)


def _is_confirmed(status: ReadStatus, now: datetime, interval: timedelta) -> bool:
    # Guard: a sudden vanishing is held.
    return status.held_since is not None and now - status.held_since >= interval / 2


def _has_vanished(
    before: PackedCluster, after: PackedCluster | None, present: Set[str], dead: Set[str]
) -> bool:
    """Whether a cluster, or all of its several nodes, is missing with no sign of deletion."""
    latest = after or before
    if after and (len(before.nodes) < 2 or not present.isdisjoint(before.nodes)):
        return False
    if latest.cluster.state == "terminating" or (after is None and before.cluster.id in dead):
        return False
    unwanted = {name for name, g in latest.groups.items() if g.desired_nodes == 0 or g.state == "terminating"}
    if not before.nodes:
        return not unwanted or len(unwanted) < len(before.groups)
    if after is None and any(node.dynamic and node.state != "terminating" for node in before.nodes.values()):
        return True  # An autoscaled group is in use even at a desired size of 0.
    return not all(
        node.state == "terminating" or node.id in dead or node.group in unwanted
        for node in before.nodes.values()
    )


def _failing(status: ReadStatus, error: Exception, now: datetime) -> ReadStatus:
    return replace(status, error=str(error), failing_since=status.failing_since or now)


def _gap(cluster_id: str | None, status: ReadStatus, now: datetime) -> list[Gap]:
    # A cluster that was listed before it could first be read existed, unobserved, from then on.
    start = status.observed_until(now) or (status.failing_since if cluster_id else None)
    return [Gap(cluster_id=cluster_id, start=start, end=now)] if start and start < now else []
