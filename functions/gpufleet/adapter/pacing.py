"""Finds an API's rate limit by feel: no pacing until it throttles, then just under what it allows."""

import threading
import time
from collections import deque

_FLOOR = 1.0
_HOPELESS = 5
_FIRST_GUESS = 4.0
_SLOWDOWN = 0.7
_FAST_GROWTH = 1.15
# One slowdown is won back in about 36 calls, so about 3% of calls are throttled at the limit.
_SLOW_GROWTH = 1.01


class Pacer:
    def __init__(self) -> None:
        self._rate: float | None = None
        self._growth = _FAST_GROWTH
        self._slowed_at = 0.0
        self._slowdowns_in_a_row = 0
        self._last_start = 0.0
        self._successes: deque[float] = deque(maxlen=1000)
        self._turn = threading.Lock()
        self._state = threading.Lock()

    def wait_turn(self, deadline: float, *, may_give_up: bool) -> bool:
        """Sleep until the next call may start, or the deadline. False if it gives up on the API."""
        with self._turn:
            if may_give_up and self._slowdowns_in_a_row >= _HOPELESS:
                return False
            if self._rate is not None:
                time.sleep(max(0.0, min(self._last_start + 1 / self._rate, deadline) - time.monotonic()))
            self._last_start = time.monotonic()
            return True

    def succeeded(self) -> None:
        with self._state:
            self._slowdowns_in_a_row = 0
            self._successes.append(time.monotonic())
            if self._rate is not None:
                self._rate = min(self._rate * self._growth, 10_000.0)

    def throttled(self, started: float) -> None:
        with self._state:
            if started < self._slowed_at:
                return  # It was in flight at the last slowdown, so it says nothing of the new rate.
            self._slowed_at = time.monotonic()
            self._slowdowns_in_a_row += 1
            if self._rate is None:
                self._rate = max(_FIRST_GUESS, sum(at > self._slowed_at - 1 for at in self._successes))
            else:
                self._rate = max(_FLOOR, self._rate * _SLOWDOWN)
                self._growth = _SLOW_GROWTH
