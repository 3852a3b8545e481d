"""One machine has one record: the cloud's, where a cloud's scope holds a Kubernetes node's machine.

The Kubernetes scope then keeps none, and lends its word on the machine's health to the cloud's next sync.
It leaves to that cloud its other machines too, or a new node would be counted twice until the cloud saw it.
"""

from collections.abc import Collection, Iterable, Mapping, Set
from dataclasses import replace
from datetime import datetime, timedelta
from typing import NamedTuple

from gpufleet.errors import RefusedObjectError
from gpufleet.model.evidence import LentState, Loan
from gpufleet.model.head import BlindSpot, Head
from gpufleet.model.observation import Observation
from gpufleet.model.scope import Scope
from gpufleet.model.snapshot import Packed, Snapshot, nodes_by_id, without_nodes
from gpufleet.store.ledger import Ledger
from gpufleet.store.loans import read_loans, set_loan
from gpufleet.support.threads import run_each
from gpufleet.support.values import counted, distinct
from gpufleet_schemas import Node

_PARALLEL_SCOPES = 4
_MAX_NAMED = 3


class _Holder(NamedTuple):
    """A cloud's scope, as far as it concerns one Kubernetes scope's machines."""

    head: Head
    nodes: Mapping[str, Packed[Node]]
    """By instance id: the machines that it holds, of those that are or were lent."""
    loan: Loan | None


class Handover(NamedTuple):
    found: Observation
    """Without the nodes that are left to a cloud."""
    nodes: Collection[str] = ()
    """The ids of those of them that the Kubernetes scope still has records of."""
    clusters: Set[str] = frozenset()
    """The cloud's, which hold them."""
    since: datetime | None = None
    """From when the cloud has counted them."""


def lend(
    ledger: Ledger, head: Head, previous: Snapshot, found: Observation, now: datetime, interval: timedelta
) -> Handover:
    """A read that failed lends nothing new, so an unreachable API server neither fails nor heals a node."""
    is_read, had = not (found.error or found.unread), nodes_by_id(previous)
    nodes = nodes_by_id(found.read) if is_read else had
    clouds = set(found.providers.values())
    scopes = [each for each in ledger.scopes() if each.cloud != head.where.cloud] if nodes else []
    scopes = [each for each in scopes if each.cloud in clouds or not is_read]
    machines = {node.instance_id: node for node in nodes.values() if node.instance_id}
    holders = list(
        filter(None, run_each(lambda s: _holder(ledger, s, head.scope, machines), scopes, _PARALLEL_SCOPES))
    )
    held = {machine for holder in holders for machine in holder.nodes}
    handed = [id for id, node in had.items() if node.instance_id in held]
    reads = {
        n.cluster_id: each.head.reads.clusters[n.cluster_id] for each in holders for n in each.nodes.values()
    }
    clusters = reads.keys()
    since = min((status.first_read_at for status in reads.values() if status.first_read_at), default=None)
    if not is_read:
        return Handover(found, handed, clusters, since)

    partners, unseen = [], []
    for holder in holders:
        its = [nodes[id] for id, cloud in found.providers.items() if cloud == holder.head.where.cloud]
        missed = [node for node in its if node.instance_id not in held and _is_missed(node, now, interval)]
        # A scope that has no machines for the moment is still the one to get the next, unless it misses them.
        is_partner = bool(holder.nodes) or not missed
        set_loan(
            ledger.objects, holder.head.where, head.scope, _loan(holder, machines) if is_partner else None
        )
        if is_partner:
            partners.append(holder.head)
            unseen += missed
    left = {
        id for id, cloud in found.providers.items() if any(cloud == each.where.cloud for each in partners)
    }
    taken_back = found.providers.keys() - left if head.reads.left_to else ()
    found = replace(
        found,
        read=without_nodes(found.read, left),
        left_to=distinct(each.scope for each in partners),
        handed_over={*taken_back, *(f"{nodes[id].cluster_id}/{nodes[id].group}" for id in taken_back)},
        blind_spots=(*found.blind_spots, *_blind_spots(partners, unseen, now)),
    )
    return Handover(found, {*handed, *(had.keys() & left)}, clusters, since)


def withdraw_loans(ledger: Ledger, head: Head) -> None:
    """Ends all that a scope lends or is lent, since it will not be synced again."""
    for holder in head.reads.left_to:
        set_loan(ledger.objects, Scope.parse(holder), head.scope, None)
    for lender in read_loans(ledger.objects, head.where):
        set_loan(ledger.objects, head.where, lender, None)


def _holder(ledger: Ledger, scope: Scope, lender: str, machines: Collection[str]) -> _Holder | None:
    loan = read_loans(ledger.objects, scope).get(lender)
    try:
        head = ledger.head(scope).head
        held = nodes_by_id(ledger.snapshot(head)).values()
    except RefusedObjectError:
        if loan:
            raise  # Which machines it holds cannot be told, and none may be counted twice.
        return None  # It reports its own damage.
    unwell = loan.unwell if loan else {}
    nodes = {id: node for node in held if (id := node.instance_id) and (id in machines or id in unwell)}
    return _Holder(head, nodes, loan) if nodes or loan else None


def _is_missed(node: Packed[Node], now: datetime, interval: timedelta) -> bool:
    """Whether a machine that the cloud lacks is at work, and too old to be waiting for its sync."""
    return node.state == "ready" and now - (node.record().launched_at or now) > 2 * interval


def _loan(holder: _Holder, machines: Mapping[str, Packed[Node]]) -> Loan:
    before, unwell = holder.loan.unwell if holder.loan else {}, {}
    for id, theirs in holder.nodes.items():
        ours = machines.get(id)
        state = ours.state if ours else None
        if id in before and before[id].state == "failed" and state not in ("ready", "failed"):
            # A fault stands while its Node is cordoned, deleted or starting, until it is seen to be over.
            unwell[id] = before[id]
        # A machine that its cloud has stopped is not Ready either, and that is no fault.
        elif (
            ours
            and state in ("failed", "maintenance")
            and (theirs.state in ("ready", "failed") or id in before)
        ):
            unwell[id] = LentState(state, ours.record().state_reason)
    return Loan(distinct(node.cluster_id for node in holder.nodes.values()), unwell)


def _blind_spots(
    partners: Iterable[Head], unseen: Collection[Packed[Node]], now: datetime
) -> Iterable[BlindSpot]:
    if names := distinct(node.name or node.id for node in unseen):
        some = ", ".join(names[:_MAX_NAMED]) + (" and more" if len(names) > _MAX_NAMED else "")
        yield BlindSpot(
            "a source for them",
            f"{counted(len(names), 'node')} ({some}), left to a cloud that lacks them, cannot be counted",
            "Let that cloud's source read their account, region and kind.",
        )
    for partner in partners:
        if partner.reads.listing.observed_until(now) != now:
            yield BlindSpot(
                "a sync of it",
                f"the nodes that are left to {partner.scope} cannot be watched",
                f"Sync it again, or run `gpufleet retire {partner.scope}` to count them here.",
            )
