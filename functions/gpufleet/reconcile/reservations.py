"""What a sync makes of the reservations that it was told of, and the events that say so.

Guarantee 1: an operation that fails keeps what it last gave, and that time is a gap of each reservation.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple

from gpufleet.model.change_set import Gap
from gpufleet.model.head import Head, ReadStatus
from gpufleet.model.observation import Observation, Run
from gpufleet.model.reservations import ANY_OPERATION, Reserved, as_of
from gpufleet.reconcile.diff import changes_between, only_learned
from gpufleet.reconcile.events import Context, Draft, changes_in_words, reservation_in_words
from gpufleet.reconcile.holds import failing, fresh, gap_until
from gpufleet_schemas import Change, Reservation
from gpufleet_schemas.events import Cause


class _Difference(NamedTuple):
    verb: str
    reservation: Reservation
    cause: Cause
    changes: Mapping[str, Change] = {}


class AcceptedReservations(NamedTuple):
    held: Mapping[str, Reserved]
    reads: Mapping[str, ReadStatus]
    """By operation."""
    gaps: Sequence[Gap] = ()
    differences: Sequence[_Difference] = ()

    @classmethod
    def unchanged(cls, head: Head) -> "AcceptedReservations":
        return cls(head.reservations, head.reads.reservation_reads)


def accept_reservations(
    run: Run, head: Head, found: Observation, interval: timedelta
) -> AcceptedReservations:
    if found.error:
        return AcceptedReservations.unchanged(head)
    now, last = run.time, head.reads.reservation_reads
    # A clock that has leapt may be wrong, and must end no reservation.
    certain_time = (head.clock.leap and head.clock.leap.start) or now
    listed, reads = dict[str, Reserved](), dict[str, ReadStatus]()
    for operation, answer in found.reservations.items():
        status = last.get(operation, ReadStatus())
        if isinstance(answer, Exception):
            reads[operation] = failing(status, answer, now)
        else:
            reads[operation] = fresh(status, now, interval)
            listed |= {each.id: Reserved(as_of(_whole(each), certain_time), operation) for each in answer}
    failed = {operation for operation, status in reads.items() if status.error}

    held, gaps, differences = {}, [], []
    for id in sorted(listed.keys() | head.reservations.keys()):
        before, after = head.reservations.get(id), listed.get(id)
        if before:
            status, operation = last.get(before.operation, ReadStatus()), before.operation
            # Guard: an unread reservation is kept.
            if not after and (operation in failed or (failed and operation not in found.reservations)):
                held[id] = before
                reads.setdefault(operation, replace(status, error=reads[min(failed)].error))
                continue
            if before.reservation.state != "ended":
                gaps += gap_until(id, status, status.observed_until(now, interval), now)
        if before and after:
            changes = changes_between(before.reservation, after.reservation)
            held[id] = after if changes else Reserved(before.reservation, after.operation)
            differences += [_Difference("changed", after.reservation, _cause(changes), changes)] * bool(
                changes
            )
        elif after:
            held[id] = after
            was_watched = any(
                last.get(each, ReadStatus()).read_at for each in (after.operation, ANY_OPERATION)
            )
            differences.append(_Difference("added", after.reservation, "cloud" if was_watched else "config"))
        elif before:
            cause: Cause = "cloud" if found.reservations else "config"
            differences.append(_Difference("removed", before.reservation, cause))
    return AcceptedReservations(held, reads, gaps, differences)


def reservation_drafts(context: Context, accepted: AcceptedReservations) -> Iterator[Draft]:
    for verb, reservation, cause, changes in accepted.differences:
        summary = f"{reservation_in_words(reservation)} {verb}{changes_in_words(changes)}"
        yield context.draft(f"reservation.{verb}", summary, reservation, cause=cause, changes=changes)


def _whole(reservation: Reservation) -> Reservation:
    """A field that was left to its default would pass for one that the stored form predates."""
    return Reservation.model_validate(dict(reservation))


def _cause(changes: Mapping[str, Change]) -> Cause:
    if changes.keys() == {"owner"}:
        return "config"
    return "enrichment" if only_learned(changes.keys(), ()) else "cloud"
