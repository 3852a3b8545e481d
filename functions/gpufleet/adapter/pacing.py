"""Finds an API's rate limit by feel: no pacing until it throttles, then just under what it allows."""

import threading
import time
from collections import deque

_FLOOR = 1.0
_FIRST_GUESS = 4.0
_CUT = 0.7
_FAST_GROWTH = 1.15
# One cut is won back in about 36 calls, so about 3% of calls are throttled at the limit.
_SLOW_GROWTH = 1.01


class Pacer:
    def __init__(self) -> None:
        self._rate: float | None = None
        self._growth = _FAST_GROWTH
        self._cut_at = 0.0
        self._last_start = 0.0
        self._successes: deque[float] = deque(maxlen=1000)
        self._turn = threading.Lock()
        self._state = threading.Lock()

    def wait_turn(self, deadline: float) -> float:
        """Sleep until the next call may start, or the deadline, and return that time."""
        with self._turn:
            if self._rate is not None:
                time.sleep(max(0.0, min(self._last_start + 1 / self._rate, deadline) - time.monotonic()))
            self._last_start = time.monotonic()
            return self._last_start

    def succeeded(self) -> None:
        with self._state:
            self._successes.append(time.monotonic())
            if self._rate is not None:
                self._rate = min(self._rate * self._growth, 10_000.0)

    def throttled(self, started: float) -> None:
        with self._state:
            if started < self._cut_at:
                return  # it was in flight at the last cut, so it says nothing of the new rate
            self._cut_at = time.monotonic()
            if self._rate is None:
                self._rate = max(_FIRST_GUESS, sum(at > self._cut_at - 1 for at in self._successes))
            else:
                self._rate = max(_FLOOR, self._rate * _CUT)
                self._growth = _SLOW_GROWTH
