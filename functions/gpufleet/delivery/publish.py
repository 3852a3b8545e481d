"""Sends a scope's committed events to a bus, then moves that bus's cursor.

Guarantee 4: events come only from the head's chain, byte for byte, so nothing uncommitted goes out and a
repeat has the same id. An event counts as published only once a bus that exists has accepted it.
Guarantee 8: an event that the bus refuses is set aside in the cursor, so those after it go only once.
Guarantee 10: each bus has its own cursor, so a sync to another bus takes nothing from this one.
Guarantee 11: alerts go first.
"""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import replace
from typing import NamedTuple

from gpufleet.delivery.bus import TRANSIENT, Bus, fitted, has_room
from gpufleet.errors import BusError, StoreError
from gpufleet.model.change_set import ChangeSet, PackedEvent
from gpufleet.model.head import FIRST_BUS, Cursor, Head, is_same_bus
from gpufleet.store.chain import ChainReader
from gpufleet.store.ledger import HeadAt, Ledger
from gpufleet.support import deadlines
from gpufleet.support.failures import as_bug
from gpufleet.support.threads import run_each, start_each
from gpufleet_schemas.events import RESOLUTIONS

_ALERTS = {*RESOLUTIONS, *RESOLUTIONS.values()}
_PARALLEL_CALLS = 4
_CURSOR_ATTEMPTS = 4
# The rest of the time is for recording what was sent.
_SENDING_SHARE = 0.8
# An event is tried this often in a sync. A try counts three times if the bus took nothing else either.
_TRIES = 12
_MAX_FRUITLESS_ROUNDS = 12
_ADVICE = " `gpufleet resend` tries again now, and `gpufleet resend --give-up` stops trying."


class Published(NamedTuple):
    sent: int = 0
    waiting: int = 0
    error: str | None = None


class Unsent(NamedTuple):
    number: int
    change_set: str
    place: int
    """Its place in that change set, from 0."""
    event: PackedEvent


def publish(ledger: Ledger, bus: Bus, at: HeadAt) -> Published:
    """What the current deadline leaves no time for waits for the next sync."""
    head, last = at.head, at.head.chain.last_event
    if not any(cursor.unpublished(last) for cursor in head.cursors.values()):
        return Published()
    arn = bus.name
    try:
        arn = bus.arn()
        cursor = head.cursor(arn)
        if not (cursor and cursor.unpublished(last)):
            return Published()
        events = unsent_events(ledger, head, cursor)
        accepted, problem = _send(bus, events, cursor)
        if accepted or not events:  # There are none if retention has deleted them all.
            # Guard: a bus that was deleted meanwhile has dropped them.
            bus.verify()
            _move_cursor(ledger, at, arn, lambda latest: _without(latest, events, accepted, last))
        return Published(len(accepted), len(events) - len(accepted), problem)
    except Exception as error:
        cause = error if isinstance(error, BusError | StoreError) else as_bug(error)
        return Published(0, head.unpublished(arn), str(cause))


def give_up_set_aside(ledger: Ledger, bus: Bus, at: HeadAt) -> list[Unsent]:
    """Stop offering the events that the bus has refused, and return them. They stay in the store."""
    cursor = at.head.cursor(bus.arn())
    if not (cursor and cursor.set_aside):
        return []
    events = [each for each in unsent_events(ledger, at.head, cursor) if each.number <= cursor.through]
    numbers = {each.number for each in events}
    _move_cursor(ledger, at, bus.arn(), lambda latest: _without(latest, events, numbers, 0))
    return events


def unsent_events(ledger: Ledger, head: Head, cursor: Cursor) -> list[Unsent]:
    """In order. Retention spares them for as long as their bus is in use."""
    chain = ChainReader(ledger, head, skims=True)
    found = run_each(chain.change_set, cursor.set_aside)
    if cursor.through < head.chain.last_event:
        for change_set in chain.newest_first():
            found += [change_set] * (change_set.key not in cursor.set_aside)
            if change_set.header.first_event <= cursor.through + 1:
                break

    def unsent_in(change_set: ChangeSet) -> Iterator[Unsent]:
        refused = cursor.set_aside.get(change_set.key, 0)
        for place, line in enumerate(change_set.events):
            if (number := change_set.header.first_event + place) > cursor.through or refused >> place & 1:
                yield Unsent(number, change_set.key, place, PackedEvent.of(line))

    return sorted(each for change_set in found for each in unsent_in(change_set))


def _send(bus: Bus, events: Sequence[Unsent], cursor: Cursor) -> tuple[set[int], str | None]:
    """The numbers of the events that were accepted, and why any other was not."""
    # Guard: alerts go first.
    queue = deque(sorted(events, key=lambda e: (e.event.name not in _ALERTS, e.number <= cursor.through)))
    accepted, tries, fruitless, problem = set[int](), Counter[int](), 0, None
    with deadlines.deadline(deadlines.remaining() * _SENDING_SHARE):
        while queue and fruitless < _MAX_FRUITLESS_ROUNDS:
            if not deadlines.remaining():
                return accepted, problem or "the deadline passed."
            batches = [_next_batch(queue) for _ in range(_PARALLEL_CALLS) if queue]
            codes, failure = _offer(bus, batches)
            # Guard: a refused entry stays unpublished.
            taken = {each.number for each, code in codes if code is None}
            accepted |= taken
            if failure:
                return accepted, failure
            again = []
            for each, code in codes:
                tries[each.number] += 1 if taken else 3
                if code in TRANSIENT and tries[each.number] < _TRIES:
                    again.append(each)
                elif code:
                    problem = problem or f"the bus {bus.name} refused event {each.number}: {code}.{_ADVICE}"
            queue.extendleft(reversed(again))
            fruitless = 0 if taken else fruitless + bool(again)
            time.sleep(min(0.02 * 2**fruitless, 0.5, deadlines.remaining()) if fruitless else 0)
    return accepted, problem or (f"the bus {bus.name} takes no event for now." if queue else None)


def _next_batch(queue: deque[Unsent]) -> list[tuple[Unsent, bytes]]:
    batch: list[tuple[Unsent, bytes]] = []
    while queue and has_room([body for _, body in batch], body := fitted(queue[0].event.line)):
        batch.append((queue.popleft(), body))
    return batch


def _offer(
    bus: Bus, batches: Sequence[Sequence[tuple[Unsent, bytes]]]
) -> tuple[list[tuple[Unsent, str | None]], str | None]:
    """Each event that the bus answered for, with its error code; and why a whole call failed, if one did."""
    codes: list[tuple[Unsent, str | None]] = []
    failure = None
    calls = start_each(lambda batch: bus.send([body for _, body in batch]), batches, _PARALLEL_CALLS)
    for batch, call in zip(batches, calls, strict=True):
        try:
            codes += zip((each for each, _ in batch), call.result(), strict=True)
        except BusError as error:
            failure = str(error)
    return codes, failure


def _without(cursor: Cursor, events: Sequence[Unsent], done: Set[int], last_event: int) -> Cursor:
    """The cursor once these of the events are done with. Those that it passes over are set aside."""
    through = max(cursor.through, last_event if len(done) == len(events) else max(done, default=0))
    set_aside = Counter(cursor.set_aside)
    for each in events:
        if each.number in done:
            set_aside[each.change_set] &= ~(1 << each.place)
        elif cursor.through < each.number <= through:
            # Guard: an event that the cursor passes over is set aside.
            set_aside[each.change_set] |= 1 << each.place
    return replace(cursor, through=through, set_aside=dict(+set_aside))


def _move_cursor(ledger: Ledger, at: HeadAt, arn: str, move: Callable[[Cursor], Cursor]) -> None:
    began = at.head.cursor(arn) or Cursor(0)
    for _ in range(_CURSOR_ATTEMPTS):
        moved = replace(move(at.head.cursors.get(arn, began)), used_at=at.head.time)
        others = {
            bus: each
            for bus, each in at.head.cursors.items()
            if bus != FIRST_BUS and not is_same_bus(bus, arn)
        }
        head = replace(at.head, cursors={**others, arn: moved})
        if ledger.swap_head(head, at.version):
            return
        # Guard: the cursor is moved on the latest head.
        at = ledger.head(at.head.where)
        if at.version is None:
            break
    raise StoreError(f"could not record in the head of {at.head.scope} that its events were published.")
