"""With no bus, `sync` serves the subscriptions itself, each on a thread of its own."""

from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING

from gpufleet.config import Config
from gpufleet.config.subscription import DIRECT_TARGETS, Subscription
from gpufleet.delivery.filter import EventFilter, sample_event
from gpufleet.errors import GpufleetError, RefusedObjectError, StoreError, UsageError
from gpufleet.model.head import Head
from gpufleet.store.damage import Damage
from gpufleet.store.ledger import Ledger
from gpufleet.support.deadlines import deadline, remaining
from gpufleet.support.failures import OutOfTime, as_bug
from gpufleet.support.threads import result_within, run_each, start_each
from gpufleet.support.values import counted
from gpufleet_schemas import Event

if TYPE_CHECKING:
    from gpufleet.delivery.subscriber import Subscriber

_LOOKING_SHARE = 0.25


class Courier:
    def __init__(self, config: Config, ledger: Ledger, clock: Callable[[], datetime]) -> None:
        self._config, self._ledger, self._now = config, ledger, clock
        self.subscriptions = [
            s for s in config.subscriptions if not config.bus and s.target in DIRECT_TARGETS
        ]
        """Those that it serves, in any scope that no stack syncs."""

    def enrol(self, head: Head) -> None:
        def enrol(subscriber: "Subscriber") -> None:
            with suppress(RefusedObjectError):  # Delivering reports it, and the sync must go on.
                subscriber.enrol(head)

        run_each(enrol, self._serving(head))

    def deliver(self, head: Head, since: int) -> tuple[int, int, list[str]]:
        """How many events were sent, how many wait, and the errors."""
        subscribers, sent, waiting, errors = self._serving(head), 0, 0, []
        futures = start_each(lambda each: each.deliver(head, since), subscribers, len(subscribers))
        for subscriber, future in zip(subscribers, futures, strict=True):
            try:
                taken, left, problem, _ = result_within(future, remaining())
            except Exception as error:
                is_known = isinstance(error, GpufleetError | OutOfTime)
                taken, left, problem = 0, set(), str(error if is_known else as_bug(error))
            sent, waiting = sent + taken, waiting + len(left)
            backlog = f"{counted(len(left), 'event')} undelivered, to be retried by the next sync: "
            if problem:
                errors.append(f"subscription {subscriber.subscription.name}: {backlog * bool(left)}{problem}")
        return sent, waiting, errors

    def waiting(self, head: Head) -> dict[str, int]:
        """How many of the scope's events each subscription that it serves has yet to take."""
        return {each.subscription.name: each.waiting(head) for each in self._serving(head)}

    def give_up(self, head: Head) -> list[str]:
        """Says what was dropped. A stack's cursors are in the store too, so this also serves for them."""
        if not self._config.subscriptions:
            return []
        from gpufleet.delivery.subscriber import give_up

        return [
            f"gave up delivering event {each.number} ({each.event.name}) to {subscription.name}."
            for subscription in self._config.subscriptions
            for each in give_up(self._ledger, subscription, head, self._now())
        ]

    def unserved(self) -> dict[str, str]:
        """Why nothing would deliver a subscription, by its name."""
        found = {each.name: why for each in self._config.subscriptions if (why := self._why_unserved(each))}
        return {} if found and self.has_stack() else found

    def has_stack(self) -> bool:
        """Whether a deployed stack syncs this store, and so serves the subscriptions."""
        with suppress(StoreError), deadline(self._config.deadline.total_seconds() * _LOOKING_SHARE):
            return any(head.stack_settings for head in self._ledger.sound_heads(Damage()))
        return False  # Whoever asks goes on to report the store's failure.

    def send_test(self, matching: EventFilter, subscription: Subscription | None) -> Event:
        """To that subscription, or else to each that matches the event, as a bus would."""
        from gpufleet.delivery.targets import open_target

        event = sample_event(matching, self._now())
        matched = [each for each in self.subscriptions if EventFilter.of(each).matches(event)]
        if not (subscription or matched):
            raise UsageError("there is no `bus` in the config, and no subscription would get this test event")
        run_each(lambda each: open_target(each).send([event]), [subscription] if subscription else matched)
        return event

    def _why_unserved(self, subscription: Subscription) -> str | None:
        if self._config.bus and not subscription.is_deployable:
            return (
                "nothing delivers it: with a `bus` only a deployed stack does, which reads no env: "
                "or file:. Use secret:NAME and deploy, or take out `bus`."
            )
        if not self._config.bus and subscription.target not in DIRECT_TARGETS:
            return (
                f"nothing delivers it: `{subscription.target}` needs a `bus` and a deployed stack. "
                f"Without them, `sync` delivers to {', '.join(DIRECT_TARGETS)}."
            )
        return None

    def _serving(self, head: Head) -> list["Subscriber"]:
        # The stack's next sync publishes what this one commits.
        return self._subscribers if self.subscriptions and not head.stack_settings else []

    @cached_property
    def _subscribers(self) -> list["Subscriber"]:
        from gpufleet.delivery.subscriber import Subscriber
        from gpufleet.delivery.targets import open_target

        return [Subscriber(self._ledger, each, open_target(each), self._now) for each in self.subscriptions]
