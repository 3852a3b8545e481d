"""What a sync must know of the store's other scopes."""

from collections.abc import Sequence, Set
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property

from gpufleet.adapter.source import Source
from gpufleet.clouds import cloud_named
from gpufleet.errors import StoreError
from gpufleet.model.head import FRESH_INTERVALS, BlindSpot, Head
from gpufleet.model.kinds import MACHINE_KINDS
from gpufleet.model.observation import ForeignCluster, Lockout, Move, Observation, Run
from gpufleet.model.scope import Scope
from gpufleet.model.snapshot import Snapshot, groups_by_id, nodes_by_id
from gpufleet.store.damage import Damage
from gpufleet.store.ledger import Ledger
from gpufleet.support.failures import CloudError, is_lockout
from gpufleet.support.threads import run_each
from gpufleet.support.values import counted, distinct
from gpufleet.sync.discover import leads_to


def moved_clusters(ledger: Ledger, head: Head, absent: Set[str]) -> dict[str, Move]:
    """Those of the absent clusters that another scope has read since this one last did."""

    def moves_to(scope: Scope) -> dict[str, Move]:
        with suppress(StoreError):  # That scope reports its own damage, and the removal is held as usual.
            return {
                id: Move(str(scope), there.first_read_at)
                for id, there in ledger.head(scope).head.reads.clusters.items()
                if id in absent and there.first_read_at and there.read_at and not there.held_since
                if there.read_at >= (head.reads.clusters[id].read_at or there.read_at)
            }
        return {}

    others = [s for s in ledger.scopes() if s.cloud == head.where.cloud and s != head.where] if absent else []
    return {id: move for moves in run_each(moves_to, others) for id, move in moves.items()}


def with_moved_machines(ledger: Ledger, head: Head, previous: Snapshot, found: Observation) -> Observation:
    """Accounts for the missing machines that another scope has read since this one last did.

    Their clusters' ids name the scope, so `moved_clusters` cannot find them.
    """
    here, present = head.where, nodes_by_id(found.read).keys() | found.dead
    pools = {id for id, group in groups_by_id(found.read).items() if group.desired_nodes is not None}
    own = [
        held for id, held in previous.items() if held.cluster.kind in MACHINE_KINDS and id not in found.unread
    ]
    # Other snapshots cost much to read, so leave out what cannot have moved under its id, and a pool's churn.
    last_read = {
        id: head.reads.clusters[node.cluster_id].read_at
        for held in own
        for id, node in held.nodes.items()
        if id not in present and here.account not in id and node.state != "terminating" and node.is_steady
        if f"{node.cluster_id}/{node.group}" not in pools
    }

    def moves_to(scope: Scope) -> dict[str, Move]:
        with suppress(StoreError):  # That scope reports its own damage, and the removal is held as usual.
            other = ledger.head(scope).head
            return {
                id: Move(str(scope), read_at)
                for id, node in nodes_by_id(ledger.snapshot(other)).items()
                if id in last_read and id not in other.reads.missing
                if (read_at := other.reads.clusters[node.cluster_id].read_at)
                if read_at >= (last_read[id] or read_at)
            }
        return {}

    others = _other_accounts(ledger, here) if last_read else []
    # Guard: a machine that another scope has is not lost.
    moved = {id: move for moves in run_each(moves_to, others) for id, move in moves.items()}
    emptied = {held.cluster.id for held in own if held.nodes and held.nodes.keys() <= moved.keys()}
    return replace(found, moved={**found.moved, **moved}, dead={*found.dead, *moved, *emptied})


def _other_accounts(ledger: Ledger, here: Scope) -> list[Scope]:
    """The other scopes of this cloud and region."""
    return [s for s in ledger.scopes() if s != here and s._replace(account=here.account) == here]


class OtherScopes:
    """A managed cluster may have members in another scope, whose listing of machines shows them too."""

    def __init__(self, ledger: Ledger, run: Run, head: Head) -> None:
        self._ledger, self._run, self._head = ledger, run, head
        self._waiting: set[str] = set()

    def may_hold(self, instance_id: str, launched_at: datetime | None) -> bool:
        """Scopes sync side by side, so the other gets time to record a machine before this one takes it."""
        if instance_id in self._managed:
            return True
        is_new = launched_at is not None and self._run.time - launched_at < 2 * self._run.interval
        if is_new or self._head.chain.snapshot is None:
            self._waiting.add(instance_id)
        return instance_id in self._waiting

    @property
    def warnings(self) -> list[str]:
        what = f"{counted(len(self._waiting), 'machine')} may belong to a cluster in another scope"
        return [f"{what}, and will be counted here if none turns out to."] if self._waiting else []

    @cached_property
    def _managed(self) -> set[str | None]:
        """A store that fails here fails the listing of machines, since it cannot say whose they are."""
        damage = Damage()  # Each scope reports its own damage.
        scopes = _other_accounts(self._ledger, self._run.scope)
        snapshots = damage.each(self._ledger.snapshot, self._ledger.heads_of(scopes, damage))
        clusters = (held for each in snapshots for held in each.values())
        managed = (held for held in clusters if held.cluster.kind not in MACHINE_KINDS)
        return {node.instance_id for held in managed for node in held.nodes.values()}


def unread_foreign_clusters(
    ledger: Ledger, scope: Scope, now: datetime, sources: Sequence[Source], clusters: Sequence[ForeignCluster]
) -> list[BlindSpot]:
    """A blind spot for each cluster that machines were left to, and that nothing reads."""
    cloud = cloud_named(scope.cloud)

    def is_configured(cluster: ForeignCluster) -> bool:
        """Its scope may be having its first sync just now, and reports its own failures."""
        with suppress(StoreError):  # Discovery reports its own damage.
            return cluster.scope is not None and any(
                leads_to(ledger, source, cluster.scope) and cluster.kind in cloud.kinds_of(source)
                for source in sources
            )
        return False

    doubtful = [cluster for cluster in clusters if not is_configured(cluster)]
    scopes = [each for each in ledger.scopes() if each.cloud == cloud.name] if doubtful else []
    reads = [head.reads for head in ledger.heads_of(scopes, Damage()) if not head.is_over]
    fresh = {id for each in reads for id in each.clusters if not each.is_stale(now, id)}
    return [cluster.blind_spot for cluster in doubtful if cluster.cluster_id not in fresh]


def account_lockout(ledger: Ledger, run: Run, head: Head, error: CloudError) -> Lockout | None:
    """If this scope is about to alert that its account cannot be entered, what the account's others say.

    The scope that has failed longest speaks for all, so they agree without a lock.
    """
    is_due = head.reads.listing.is_overdue(run.time, run.interval) and not _has_alerted(head)
    if not (is_due and is_lockout(error, run.traits.sign_in_operations)):
        return None
    damage, account = Damage(), (run.scope.cloud, run.scope.account)  # Each scope reports its own damage.
    scopes = [each for each in ledger.scopes() if (each.cloud, each.account) == account and each != run.scope]
    others = [other for other in ledger.heads_of(scopes, damage) if not other.is_over]

    def comes_first(other: Head) -> bool:
        theirs, ours = other.reads.listing, head.reads.listing
        is_synced = other.time is not None and run.time - other.time <= FRESH_INTERVALS * run.interval
        is_earlier = (
            (theirs.failing_since, other.scope) < (ours.failing_since, head.scope) if theirs.error else False
        )
        return is_synced and theirs.error == str(error) and (is_earlier or _has_alerted(other))

    if any(map(comes_first, others)):
        return Lockout(is_spoken_for=True)
    if not any(other.reads.listing.error == str(error) for other in others):
        return None
    clusters = [held for found in damage.each(ledger.snapshot, [head, *others]) for held in found.values()]
    owners = distinct(record.owner for held in clusters for record in held)
    return Lockout(False, distinct(held.cluster.name for held in clusters), owners)


def _has_alerted(head: Head) -> bool:
    return any(alert.name == "sync.stale" and alert.subject == head.scope for alert in head.health.alerts)
