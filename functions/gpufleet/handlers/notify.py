"""Serves subscriptions with one kind of target. It gets their events, a tick, and the stack's alarms.

For people, an event is only a nudge: what they are owed comes from the store, in order, as in `sync`.
A failure raises, so the queue offers the event again and in the end moves it to the dead letters.
"""

import json
import os
import random
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from functools import cache
from itertools import islice, product
from typing import Any

from aws_lambda_powertools.utilities.typing import LambdaContext

from gpufleet.config import Config
from gpufleet.config.subscription import CRITICAL
from gpufleet.delivery.filter import reaches_people
from gpufleet.delivery.subscriber import Subscriber
from gpufleet.delivery.targets import DeliveryError, open_target
from gpufleet.errors import GpufleetError, RefusedObjectError
from gpufleet.handlers.alarms import alarm_event
from gpufleet.handlers.deployment import ROUTES_VARIABLE, Route, deployed_config
from gpufleet.handlers.telemetry import logger, reporting_failure
from gpufleet.model.head import Head
from gpufleet.model.scope import Scope
from gpufleet.store.chain import ChainReader
from gpufleet.store.damage import Damage
from gpufleet.store.ledger import Ledger
from gpufleet.store.objects import open_objects
from gpufleet.support.deadlines import deadline
from gpufleet.support.threads import run_each
from gpufleet_schemas import Event, parse_event

# These were served before there were cursors, and a stack that is upgraded may have alerts open at them.
_OLDER_TARGETS = ("slack", "email", "webhook")
# An older event starts no cursor, or all since then would be sent again.
_RECENT = timedelta(minutes=15)
_QUIET_CURSORS_PER_TICK = 200
_SHARE_OF_TIME = 0.9


class Notifier:
    def __init__(self, config: Config, routes: Mapping[str, Route], clock: Callable[[], datetime]) -> None:
        self._ledger, self._routes, self._now = Ledger(open_objects(config.store)), routes, clock
        self._subscribers = {
            each.name: Subscriber(
                self._ledger,
                each,
                open_target(each, routes[each.name].get("topic")),
                clock,
                may_have_earlier_alerts=each.target in _OLDER_TARGETS,
            )
            for each in config.subscriptions
        }

    def handle(self, invocation: dict[str, Any]) -> None:
        if "Records" not in invocation:
            self._tick()
        for record in invocation.get("Records", ()):
            if "Sns" in record:
                self._tell_of_alarm(json.loads(record["Sns"]["Message"]))
            else:
                self._take(record["eventSourceARN"].rpartition(":")[2], json.loads(record["body"]))

    def _take(self, queue: str, envelope: dict[str, Any]) -> None:
        name = next((name for name, route in self._routes.items() if route["queue"] == queue), "")
        if name not in self._subscribers:
            raise GpufleetError(f"a deploy has taken the queue {queue} from this function")
        subscriber, event = self._subscribers[name], parse_event(envelope)
        # A replay is a wish to get events again, but a pager's could come in the wrong order.
        is_wanted_again = "replay-name" in envelope and subscriber.subscription.target in _OLDER_TARGETS
        is_nudge = reaches_people(subscriber.subscription) and not (event.data.test or is_wanted_again)
        if not (is_nudge and self._deliver_from_store(subscriber, event)):
            subscriber.target.send([event])
        logger.info("delivered", subscription=name, event_id=event.id, event_type=event.type)

    def _deliver_from_store(self, subscriber: Subscriber, event: Event) -> bool:
        """False if no cursor answers for the event, as for one that another store's sync put on the bus."""
        try:
            head, number = self._ledger.head(Scope.parse(event.source)).head, int(event.sequence)
            if (since := self._number_before_its_sync(head, event)) is None:
                return False
            is_recent = self._now() - event.time < _RECENT
            delivered = subscriber.deliver(head, since if is_recent else head.chain.last_event)
        except RefusedObjectError as error:
            logger.error("the store is damaged, so the event is sent as it came", errors=[str(error)])
            return False
        if number in delivered.waiting:
            raise DeliveryError(str(delivered.error))
        return number > delivered.began_after

    def _number_before_its_sync(self, head: Head, event: Event) -> int | None:
        for _, header, lines in ChainReader(self._ledger, head, skims=True).newest_first(since=event.time):
            if (place := int(event.sequence) - header.first_event) >= 0:
                line = next(islice(lines, place, None), b"")
                return header.first_event - 1 if event.id.encode() in line else None
        return None

    def _tick(self) -> None:
        """Sends what a silence has let go or a failure has left, and repeats open alerts."""
        people = [each for each in self._subscribers.values() if reaches_people(each.subscription)]
        heads = self._ledger.sound_heads(Damage())  # The syncs report damage.
        urgent, quiet = [h for h in heads if h.health.alerts], [h for h in heads if not h.health.alerts]
        random.shuffle(quiet)
        chosen = urgent + quiet[: _QUIET_CURSORS_PER_TICK // len(people)]

        def problem(pair: tuple[Head, Subscriber]) -> str | None:
            head, subscriber = pair
            try:
                found = subscriber.deliver(head, head.chain.last_event).error
            except GpufleetError as error:
                found = str(error)
            return found and f"subscription {subscriber.subscription.name}, {head.scope}: {found}"

        if problems := list(filter(None, run_each(problem, product(chosen, people)))):
            raise DeliveryError("\n".join(problems[:10]))

    def _tell_of_alarm(self, alarm: dict[str, Any]) -> None:
        event = alarm_event(alarm, self._now())
        for name, subscriber in self._subscribers.items():
            is_for_it = event and (subscriber.target.is_chat or event.data.alert_severity == CRITICAL)
            if event and is_for_it and self._routes[name].get("alarms"):
                subscriber.target.send([event])


@cache
def _notifier() -> Notifier:
    return Notifier(deployed_config(), json.loads(os.environ[ROUTES_VARIABLE]), lambda: datetime.now(UTC))


@reporting_failure("delivery failed")
def handler(invocation: dict[str, Any], context: LambdaContext) -> None:
    notifier = _notifier()
    with deadline(context.get_remaining_time_in_millis() / 1000 * _SHARE_OF_TIME, ends_stragglers=True):
        notifier.handle(invocation)
