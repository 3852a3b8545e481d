"""Delivers a scope's events to one subscription, from its cursor. `sync` and Lambda both run this.

Guarantee 4: events come only from the head's chain, and stay set aside until the target has taken them.
Guarantee 8: an event that the target always refuses holds up no other.
Guarantee 10: a subscription of the same name with another filter or target has a cursor of its own.
"""

import os
import time
from collections.abc import Callable, Set
from dataclasses import replace
from datetime import datetime, timedelta
from functools import cache
from hashlib import sha256
from typing import NamedTuple

from gpufleet.config.subscription import Subscription
from gpufleet.delivery.bus import fitted
from gpufleet.delivery.filter import EventFilter, reaches_people
from gpufleet.delivery.outbox import Message, Outbox, set_aside
from gpufleet.delivery.publish import Unsent, unsent_events
from gpufleet.delivery.targets import DeliveryError, Target
from gpufleet.errors import RefusedObjectError, StoreError
from gpufleet.model.head import Head, OpenAlert
from gpufleet.store.cursors import Progress, read_cursors, swap_cursors
from gpufleet.store.layout import cursor_key, sequence_of
from gpufleet.store.ledger import Ledger
from gpufleet.store.silences import silenced_in, silences_in_force
from gpufleet.support.deadlines import deadline, remaining
from gpufleet.support.times import midnight
from gpufleet_schemas import parse_event

# A claim outlasts the time between two saves and one send together.
_CLAIM = timedelta(seconds=30)
_SAVE_SECONDS = 5
_SEND_SECONDS = 20
_POLL_SECONDS = 0.2
# The rest of the time is for recording what was sent.
_SENDING_SHARE = 0.8
_SLOW_SECONDS = 5
_REST_SECONDS = 60
_VERSION_KEPT_FOR = timedelta(days=7)
_ADVICE = "; `gpufleet resend --give-up` stops trying"


class Delivered(NamedTuple):
    sent: int
    waiting: Set[int]
    """The numbers of the events that are due and were not taken."""
    error: str | None
    began_after: int
    """The cursor answers for no event up to this number."""


class _Cursor:
    """A subscription's progress as it was read, and the head that goes with it."""

    def __init__(self, ledger: Ledger, subscription: Subscription, head: Head, since: int) -> None:
        self._objects, self._key = ledger.objects, cursor_key(head.where, subscription.name)
        self._versions, self._version = read_cursors(self._objects, self._key)
        text = subscription.model_dump_json(exclude_defaults=True, exclude={"name"})
        # Guard: a subscription with another filter or target has its own cursor.
        self._own = sha256(text.encode()).hexdigest()[:12]
        # An edited subscription carries on from where it was, and so still gets its resolutions.
        latest = [Progress(since, began_after=since), *self._versions.values()][-1]
        found = self._versions.get(self._own, latest)
        self.head = (
            head if found.through <= head.chain.last_event else ledger.head_unless_lost(head.where).head
        )
        chain = self.head.chain
        self.progress = replace(
            found,
            # A bus may tell of an earlier event after a later one, and a head may come back from a backup.
            through=since if since < found.began_after else min(found.through, chain.last_event),
            began_after=min(since, found.began_after),
            set_aside={k: bits for k, bits in found.set_aside.items() if sequence_of(k) <= chain.sequence},
        )

    def save(self, progress: Progress, now: datetime) -> bool:
        """False if someone else has written it meanwhile. Of the time, only a new day is worth a write."""
        progress = replace(progress, used_at=midnight(now), overtaken_at=None)
        if progress == self._versions.get(self._own):
            return True
        certain = min(now, self.head.trusted_time or now)
        versions = {
            key: replace(each, overtaken_at=each.overtaken_at or certain)
            for key, each in self._versions.items()
            if key != self._own and certain - (each.overtaken_at or certain) < _VERSION_KEPT_FOR
        } | {self._own: progress}
        if version := swap_cursors(self._objects, self._key, versions, self._version):
            self._versions, self._version = versions, version
        return bool(version)

    def is_claimed(self, now: datetime) -> bool:
        until = self.progress.claimed_until
        return until is not None and now < until <= now + 2 * _CLAIM  # A later time is a wrong clock's.


class Subscriber:
    def __init__(
        self,
        ledger: Ledger,
        subscription: Subscription,
        target: Target,
        clock: Callable[[], datetime],
        *,
        may_have_earlier_alerts: bool = False,
    ) -> None:
        """`may_have_earlier_alerts`: it may have been served before it had a cursor."""
        self.subscription, self.target = subscription, target
        self._ledger, self._now, self._may_have_earlier_alerts = ledger, clock, may_have_earlier_alerts
        self._resting: tuple[datetime, datetime, str] | None = None

    def enrol(self, head: Head) -> None:
        """Call this before a commit, so that a crash after it cannot make a new subscription miss it."""
        cursor, now = _Cursor(self._ledger, self.subscription, head, head.chain.last_event), self._now()
        if not cursor.is_claimed(now):
            cursor.save(cursor.progress, now)

    def deliver(self, head: Head, since: int) -> Delivered:
        """A subscription that has no cursor yet begins after the event `since`. May raise `StoreError`."""
        stop_at = time.monotonic() + min(remaining() * _SENDING_SHARE, _CLAIM.total_seconds() + 1)
        while True:
            cursor = _Cursor(self._ledger, self.subscription, head, since)
            if not cursor.is_claimed(self._now()):
                outbox, problems = self._outbox(cursor)
                if cursor.save(self._progress(outbox, is_claimed=bool(outbox.owed)), self._now()):
                    sent, failure = self._send_all(cursor, outbox) if outbox.owed else (0, None)
                    error = failure or next(iter(problems), None)
                    return Delivered(sent, set(outbox.owed), error, cursor.progress.began_after)
            if time.monotonic() > stop_at:
                raise StoreError("another sync is still delivering to it")
            time.sleep(_POLL_SECONDS)

    def waiting(self, head: Head) -> int:
        """How many events are due and not yet taken. Writes nothing."""
        outbox, _ = self._outbox(_Cursor(self._ledger, self.subscription, head, head.chain.last_event))
        return sum(not outbox.is_repeat(each) for each in outbox.owed.values())

    def _outbox(self, cursor: _Cursor) -> tuple[Outbox, list[str]]:
        head, problems = cursor.head, []
        test = cache(
            lambda: silenced_in(self._ledger, head, silences_in_force(self._ledger.objects, self._now()))
        )

        def is_silenced(alert: OpenAlert) -> bool:
            try:
                return reaches_people(self.subscription) and test()(alert)
            except RefusedObjectError as error:  # A page too many is better than one too few.
                problems.append(f"silences were ignored: {error}")
                return False

        outbox = Outbox(head, cursor.progress, self.target.repeats)
        outbox.fill(
            unsent_events(self._ledger, head, cursor.progress),
            EventFilter.of(self.subscription),
            is_silenced,
            may_have_earlier_alerts=self._may_have_earlier_alerts,
        )
        return outbox, problems

    def _progress(self, outbox: Outbox, *, is_claimed: bool) -> Progress:
        until, claim = (self._now() + _CLAIM, os.urandom(8).hex()) if is_claimed else (None, "")
        return replace(outbox.progress(), claimed_until=until, claim=claim)

    def _send_all(self, cursor: _Cursor, outbox: Outbox) -> tuple[int, str | None]:
        """How many events were taken, and why any was not."""
        sent, problem, saved_at = 0, None, time.monotonic()

        def save(*, is_claimed: bool) -> None:
            if not cursor.save(self._progress(outbox, is_claimed=is_claimed), self._now()):
                raise StoreError("another sync took its cursor over, so some events may arrive twice")

        outbox.line_up(is_chat=self.target.is_chat)
        with deadline(remaining() * _SENDING_SHARE):
            while remaining() and not self._why_resting() and (message := outbox.next_message()):
                if time.monotonic() - saved_at > _SAVE_SECONDS:
                    save(is_claimed=True)
                    saved_at = time.monotonic()
                if error := self._send(message):
                    problem = str(error) + ("" if error.retryable else _ADVICE)
                    outbox.failed(message, is_refused=not error.retryable)
                else:
                    sent += outbox.taken(message)
        save(is_claimed=False)
        return sent, (problem or self._why_resting() or "the deadline passed") if outbox.owed else None

    def _send(self, message: Message) -> DeliveryError | None:
        began = time.monotonic()
        try:
            with deadline(_SEND_SECONDS):
                self.target.send([parse_event(fitted(each.event.line)) for each in message])
        except DeliveryError as error:
            # Every scope would wait for a target that hangs, and so hold up the scopes after it.
            if seconds := error.retry_after or _REST_SECONDS * (time.monotonic() - began > _SLOW_SECONDS):
                self._resting = self._now(), self._now() + timedelta(seconds=seconds), str(error)
            return error
        return None

    def _why_resting(self) -> str | None:
        resting = self._resting
        return resting[2] if resting and resting[0] <= self._now() < resting[1] else None


def give_up(ledger: Ledger, subscription: Subscription, head: Head, now: datetime) -> list[Unsent]:
    """Stop offering the events that could not be sent, and return them. They stay in the store."""
    cursor = _Cursor(ledger, subscription, head, head.chain.last_event)
    progress = cursor.progress
    if not progress.failures:
        return []
    events = [e for e in unsent_events(ledger, cursor.head, progress) if e.number <= progress.through]
    failed = [each for each in events if each.number in progress.failures]
    alerts = {each.event.event().data.alert_id for each in failed}
    rest = replace(
        progress,
        set_aside=set_aside([each for each in events if each.number not in progress.failures]),
        told=tuple(id for id in progress.told if id not in alerts),
        failures={},
    )
    if cursor.is_claimed(now) or not cursor.save(rest, now):
        raise StoreError(f"a sync is delivering to {subscription.name} just now. Run this again.")
    return failed
