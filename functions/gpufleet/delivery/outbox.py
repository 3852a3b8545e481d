"""Decides which of a scope's events a subscription is owed, and in which messages and order. No I/O."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from gpufleet.config.subscription import CRITICAL
from gpufleet.delivery.filter import ALERT_OF, EventFilter
from gpufleet.delivery.publish import Unsent
from gpufleet.model.head import Head, OpenAlert
from gpufleet.store.cursors import Progress
from gpufleet_schemas.events import RESOLUTIONS, TYPE_PREFIX, Event

Message = list[Unsent]

# So many events that were refused before are offered again in one sync.
_MAX_REFUSALS = 20


@dataclass
class Outbox:
    """One subscription's events of one scope, while they are being sent."""

    head: Head
    start: Progress
    repeats: bool
    """The target must hear of an open alert at every sync."""
    owed: dict[int, Unsent] = field(default_factory=dict)
    kept: list[Unsent] = field(default_factory=list)
    """Open alerts that are not to be sent now: silenced, or to be repeated later."""

    def __post_init__(self) -> None:
        self.failures = dict(self.start.failures)
        self._told = set(self.start.told)
        self._open = {alert.alert_id: alert for alert in self.head.health.alerts}
        self._alert_ids: dict[int, str] = {}
        self._raised_by: dict[str, int] = {}
        self._queue = deque[Message]()
        self._behind: dict[int, Unsent] = {}
        """Resolutions that wait for their alerts, by the alert's number."""
        self._seems_down, self._refusals = False, 0

    def fill(
        self,
        events: Iterable[Unsent],
        filter: EventFilter,
        is_silenced: Callable[[OpenAlert], bool],
        *,
        may_have_earlier_alerts: bool,
    ) -> None:
        """`events` are all that the cursor has yet to pass, in order."""
        may_match = filter.sieve()
        for each in events:
            if each.event.name in RESOLUTIONS:
                self._take_alert(each, filter, is_silenced)
            elif each.event.name in ALERT_OF:
                self._take_resolution(each, filter, may_have_earlier_alerts)
            elif may_match(each.event.line) and filter.matches(event := each.event.event()):
                is_news = event.data.severity == CRITICAL and each.number > self.start.through
                if not (is_news and is_silenced(_as_open(event))):
                    self.owed[each.number] = each

    def _take_alert(
        self, each: Unsent, filter: EventFilter, is_silenced: Callable[[OpenAlert], bool]
    ) -> None:
        alert = _as_open(event := each.event.event())
        id = self._alert_ids[each.number] = alert.alert_id
        self._raised_by[id] = each.number
        if not filter.matches(event):
            self._told.discard(id)
            return
        if id not in self._told:
            # Guard: a silence holds an alert back.
            is_held = is_silenced(self._open.get(id, alert))
            if id not in self._open and (is_held or each.number <= self.start.through):
                return  # It came and went in a silence.
            if is_held:
                # Guard: a silenced alert is kept for later.
                self.kept.append(each)
                return
        self._told.add(id)
        self.owed[each.number] = each

    def _take_resolution(self, each: Unsent, filter: EventFilter, may_have_earlier_alerts: bool) -> None:
        event = each.event.event()
        id = self._alert_ids[each.number] = str(event.data.alert_id)
        is_unknown = id not in self._raised_by and filter.matches(event)
        # A filter may ask for resolutions alone.
        is_asked_for = is_unknown and (may_have_earlier_alerts or not filter.matches(_as_raised(event)))
        # Guard: a resolution goes only to whoever got its alert.
        if id in self._told or is_asked_for:
            self.owed[each.number] = each

    def line_up(self, *, is_chat: bool) -> None:
        """In order, but messages with alerts first. In chat, one sync's events are one message."""
        together = defaultdict[object, Message](list)
        for number, each in self.owed.items():
            is_repeated = self.repeats and each.event.name in RESOLUTIONS
            together["open" if is_repeated else each.change_set if is_chat else number].append(each)
        self._queue = deque(sorted(together.values(), key=self._has_no_alert))

    def next_message(self) -> Message | None:
        while self._queue:
            message, ready = self._queue.popleft(), []
            for each in message:
                alert = self._raised_by.get(self._alert_ids.get(each.number, ""), 0)
                # Guard: a resolution never overtakes its alert.
                if alert in self.owed and alert < message[0].number:
                    self._behind[alert] = each
                else:
                    ready.append(each)
            if ready:
                return ready
        return None

    def failed(self, message: Message, *, is_refused: bool) -> None:
        """A target that is down gets a call or two, and everything in order once it is back.

        After a message has failed before, the least tried go next. That tells a target that is down from one
        that chokes on a message.
        """
        if is_refused and len(message) > 1:
            self._queue.extendleft([each] for each in reversed(message))
            return
        is_first = not self._times_failed(message)
        self.failures |= {each.number: self.failures.get(each.number, 0) + 1 for each in message}
        self._refusals += is_refused and not is_first
        is_down = not is_refused and (is_first or self._seems_down)
        self._seems_down = not is_refused
        # Guard: a refused event holds up no other.
        if is_down or self._refusals >= _MAX_REFUSALS:
            self._queue.clear()
        self._queue = deque(sorted(self._queue, key=self._times_failed))

    def _times_failed(self, message: Message) -> int:
        return min(self.failures.get(each.number, 0) for each in message)

    def _has_no_alert(self, message: Message) -> bool:
        return not any(each.number in self._alert_ids for each in message)

    def taken(self, message: Message) -> int:
        """Returns how many of the events were no repeats."""
        self._seems_down = False
        if freed := [self._behind.pop(each.number) for each in message if each.number in self._behind]:
            self._queue.extendleft([each] for each in reversed(freed))
        for each in message:
            del self.owed[each.number]
            id = self._alert_ids.get(each.number)
            if self.repeats and each.event.name in RESOLUTIONS:
                self.kept += [each] * (id in self._open)
        return sum(not self.is_repeat(each) for each in message)

    def is_repeat(self, each: Unsent) -> bool:
        """Whether it raised an alert that the target already has."""
        is_told = each.event.name in RESOLUTIONS and self._alert_ids[each.number] in self.start.told
        return self.repeats and is_told and each.number not in self.failures

    def progress(self) -> Progress:
        # An alert that is neither open nor waiting has been resolved, or a repair has lost it.
        current = {*self._open, *(self._alert_ids.get(number) for number in self.owed)}
        # Guard: what a target has not taken is set aside.
        waiting = set_aside([*self.owed.values(), *self.kept])
        return replace(
            self.start,
            through=self.head.chain.last_event,
            set_aside=waiting,
            told=tuple(sorted(id for id in self._told if id in current)),
            failures={number: count for number, count in self.failures.items() if number in self.owed},
        )


def set_aside(events: Sequence[Unsent]) -> dict[str, int]:
    bits = defaultdict[str, int](int)
    for each in events:
        bits[each.change_set] |= 1 << each.place
    return dict(bits)


def _as_open(event: Event) -> OpenAlert:
    return OpenAlert.of(event.name, event.subject, event.time, event.data)


def _as_raised(resolution: Event) -> Event:
    data = resolution.data.model_copy(update={"severity": resolution.data.alert_severity})
    return resolution.model_copy(update={"type": TYPE_PREFIX + ALERT_OF[resolution.name], "data": data})
