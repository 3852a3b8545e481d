"""Reservations as rows: how many GPUs each holds, and how many of those are used or idle."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from datetime import datetime
from typing import NamedTuple

from gpufleet.filters import Filter
from gpufleet.model.head import Head
from gpufleet.model.reservations import as_of, gpus_in
from gpufleet.model.snapshot import Contents, Snapshot
from gpufleet.store.damage import Damage
from gpufleet.store.ledger import Ledger
from gpufleet_schemas import Reservation
from gpufleet_schemas.base import Quantity


class ReservationRow(Reservation):
    stale: bool
    reserved_gpus: Quantity | None
    """Like the next two, null if the machine type is unrecognised or the cloud does not say."""
    used_gpus: Quantity | None
    idle_gpus: Quantity | None
    """Paid for and not in use, so 0 before its start and after its end."""

    @classmethod
    def of(cls, reservation: Reservation, stale: bool, time: datetime) -> "ReservationRow":
        held = as_of(reservation, time)
        reserved, used = held.reserved_nodes, held.used_nodes
        idle = None if reserved is None or used is None else max(0, reserved - used)
        if held.state in ("scheduled", "ended"):
            used = idle = 0
        return cls(
            **dict(held),
            stale=stale,
            reserved_gpus=gpus_in(held, reserved),
            used_gpus=gpus_in(held, used),
            idle_gpus=gpus_in(held, idle),
        )


class ReservationView(NamedTuple):
    row: ReservationRow
    scope: str
    snapshot: Snapshot
    """Its scope's, which has the nodes that use it."""


def read_reservations(ledger: Ledger, now: datetime, wanted: Filter) -> list[ReservationRow]:
    def with_snapshot(head: Head) -> tuple[Head, Snapshot]:
        return head, ledger.snapshot(head) if head.reservations and wanted.looks_at_users else {}

    damage = Damage()
    scopes = ledger.each_head(with_snapshot, damage, wanted.allows_cloud)
    return damage.checked([view.row for view in chosen(reservation_views(scopes, now), wanted)])


def past_reservations(
    scopes: Iterable[tuple[str, Contents, Set[str]]], time: datetime, wanted: Filter
) -> list[ReservationRow]:
    """Each scope comes with what it held then, and the ids of what was stale."""
    views = (
        ReservationView(ReservationRow.of(reservation, id in stale, time), scope, contents.snapshot)
        for scope, contents, stale in scopes
        for id, reservation in contents.reservations.items()
    )
    return [view.row for view in chosen(views, wanted)]


def reservation_views(scopes: Iterable[tuple[Head, Snapshot]], now: datetime) -> Iterator[ReservationView]:
    for head, snapshot in scopes:
        for id, reservation in head.known_reservations.items():
            yield ReservationView(
                ReservationRow.of(reservation, head.is_stale(now, id), now), head.scope, snapshot
            )


def chosen(views: Iterable[ReservationView], wanted: Filter) -> list[ReservationView]:
    """Those that have ended come last. One that has just moved, and so is in two scopes, counts once."""
    by_id = {view.row.id: view for view in sorted(views, key=lambda view: not view.row.stale)}
    allowed = (view for view in by_id.values() if wanted.allows_reservation(view.row, view.snapshot))
    return sorted(allowed, key=lambda v: (v.row.state == "ended", v.row.cloud, v.row.name or "", v.row.id))


def unread_scopes(ledger: Ledger, wanted: Filter) -> dict[str, list[str]]:
    """For each reason why reservations may be missing from an answer, the scopes where it holds."""
    scopes = defaultdict(list)
    for head in ledger.sound_heads(Damage()):
        if wanted.allows_scope(head.where) and not head.is_over:
            reads = head.reads.reservation_reads.values()
            errors = [head.reads.listing.error] if head.reads.listing.error else [s.error for s in reads]
            for reason in dict.fromkeys(filter(None, errors or ["the last sync did not ask for them."])):
                scopes[reason].append(head.scope)
    return scopes
