"""Sends a scope's committed events to the bus, then advances its cursor.

Guarantee 4: events come only from the head's chain, byte for byte, so nothing uncommitted goes out and a
repeat has the same id. The cursor passes an event only once a bus that exists has accepted it.
"""

import time
from dataclasses import replace
from typing import NamedTuple

from gpufleet.delivery.bus import Bus, batches
from gpufleet.errors import BusError, StoreError
from gpufleet.store.chain import ChainReader
from gpufleet.store.ledger import HeadAt, Ledger
from gpufleet.support.threads import run_each

_PARALLEL_CALLS = 4
_CURSOR_ATTEMPTS = 4


class Published(NamedTuple):
    sent: int = 0
    waiting: int = 0
    error: str | None = None


def publish(ledger: Ledger, bus: Bus, at: HeadAt, stop_at: float) -> Published:
    """`stop_at` is a time on the monotonic clock; what is left then waits for the next sync."""
    head = at.head
    if head.published_through is None or not head.unpublished:
        return Published()
    sent = 0
    try:
        bus.verify()
        accepted, problem = _send(bus, ChainReader(ledger, head).unpublished_events(), stop_at)
        if accepted:
            # Guard: a bus that was deleted meanwhile has dropped them.
            bus.verify()
            _advance(ledger, at, head.published_through + accepted)
            sent = accepted
    except (BusError, StoreError) as error:
        problem = str(error)
    return Published(sent, head.unpublished - sent, problem)


def _send(bus: Bus, events: list[bytes], stop_at: float) -> tuple[int, str | None]:
    """How many events were accepted before the first that was not, and why that one was not."""
    waiting, accepted, problem = list(batches(events)), 0, None
    for start in range(0, len(waiting), _PARALLEL_CALLS):
        # The first round always goes, so that a backlog shrinks however late each sync runs.
        if start and time.monotonic() > stop_at:
            return accepted, problem or "the deadline passed."
        round = waiting[start : start + _PARALLEL_CALLS]
        try:
            refusals = run_each(bus.send, round)
        except BusError as error:
            return accepted, problem or str(error)
        # A refused event holds the cursor back, but those behind it are still sent.
        for batch, refused in zip(round, refusals, strict=True):
            if problem is None:
                # Guard: a refused entry stays unpublished.
                accepted += min(refused, default=len(batch))
                if refused:
                    problem = f"the bus {bus.name} refused an event: {refused[min(refused)]}."
    return accepted, problem


def _advance(ledger: Ledger, at: HeadAt, through: int) -> None:
    for _ in range(_CURSOR_ATTEMPTS):
        if (at.head.published_through or 0) >= through:
            return
        if ledger.swap_head(replace(at.head, published_through=through), at.version):
            return
        # Guard: the cursor is moved on the latest head.
        at = ledger.head(at.head.where)
        if at.version is None:
            break
    raise StoreError(f"could not record in the head of {at.head.scope} that its events were published.")
