"""The one policy that every call to a cloud goes through: deadline, concurrency, retries and paging."""

import random
import threading
import time
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

from gpufleet.adapter.pacing import Pacer
from gpufleet.support import deadlines
from gpufleet.support.failures import (
    CloudError,
    Denied,
    Malformed,
    OutOfTime,
    Throttled,
    Unavailable,
    as_cloud_error,
)
from gpufleet.support.logs import log_call
from gpufleet.support.threads import result_within, start, start_each

T = TypeVar("T")
R = TypeVar("R")

MAX_PAGES = 5_000
MAX_ITEMS = 200_000
CALL_TIMEOUT_SECONDS = 20.0
_MAX_CALL_SECONDS = 45.0
_ATTEMPTS: dict[type[CloudError], int] = {Throttled: 6, Unavailable: 3}


@dataclass(frozen=True)
class Operation:
    """An API operation, declared once for the policy, the Lambda role, `gpufleet check` and the docs."""

    name: str
    grant: str
    """The permission or policy statement that allows it."""
    supplies: tuple[str, ...] = ()
    """The dotted record fields lost without it. An operation that names none is required."""
    discovery: bool = False
    """Called only by a source that discovers its scopes."""
    blind_spot: str | None = None
    """For an optional operation without which a broken fleet looks well: what cannot be seen, in words."""
    lists_machines: bool = False
    """Only the managed clusters can do without it: the other machines are not read if it fails."""

    @property
    def required(self) -> bool:
        return self.lists_machines or not self.supplies


class Caller:
    """Makes one scope's calls in one sync. Safe to share between threads."""

    def __init__(
        self, seconds: float, concurrency: int = 16, label: str = "", now: datetime | None = None
    ) -> None:
        """`label` names the scope or source in the log. `now` is the sync's time."""
        self.now = now or datetime.now(UTC)
        self.concurrency = concurrency
        self.answered: set[str] = set()
        self.failures: dict[str, CloudError] = {}
        self.warnings: dict[str, str] = {}
        self._label = label
        self._deadline = time.monotonic() + seconds
        self._slots = threading.Semaphore(concurrency)
        self._pacers: dict[str, Pacer] = {}
        # One reply that drips must leave its slot to others well before the deadline.
        self._call_seconds = min(seconds / 2, _MAX_CALL_SECONDS)

    @property
    def remaining(self) -> float:
        return max(0.0, min(self._deadline - time.monotonic(), deadlines.remaining()))

    @property
    def timeout(self) -> float:
        """The timeout to give the next request."""
        return max(0.05, min(CALL_TIMEOUT_SECONDS, self.remaining))

    def call(self, operation: Operation, request: Callable[[], T]) -> T:
        """Make a request, which raises a `CloudError` if it fails, and retry what is worth retrying."""
        attempt = 1
        while True:
            try:
                return self._attempt(operation, request, attempt)
            except CloudError as error:
                pause = random.uniform(0.05, 0.1) * 2 ** (attempt - 1)
                if attempt >= _ATTEMPTS.get(type(error), 1) or pause >= self.remaining:
                    raise self._failed(operation, error) from None
            time.sleep(pause)
            attempt += 1

    def pages(
        self, operation: Operation, page: Callable[[str | None], tuple[Iterable[T], str | None]]
    ) -> list[T]:
        """Every item of a listing, or an error: never a part. `page` maps a token to items and the next."""
        items: list[T] = []
        tokens: set[str] = set()
        token: str | None = None
        while True:
            # Guard: a lost page fails its listing.
            found, token = self.call(operation, partial(page, token))
            items.extend(found)
            if len(items) > MAX_ITEMS or len(tokens) >= MAX_PAGES:
                limit = f"the listing passed the limit of {MAX_PAGES:,} pages or {MAX_ITEMS:,} items"
                raise self._failed(operation, Malformed(limit))
            if not token:
                return items
            if token in tokens:
                raise self._failed(operation, Malformed("the listing repeated a page token"))
            tokens.add(token)

    def optional(self, operation: Operation, fetch: Callable[[], T]) -> T | None:
        """What `fetch` returns, or None and a warning. The adapter then keeps the values it had."""
        try:
            # It gets half the time left, so that if it hangs the required calls can still be made.
            return result_within(self.start(fetch), self.remaining / 2)
        except Exception as raised:
            self.warn(operation, as_cloud_error(raised))
            return None

    def warn(self, operation: Operation, error: CloudError) -> None:
        self._failed(operation, error)
        kept = ", ".join(dict.fromkeys(field.partition(".")[0] for field in operation.supplies))
        self.warnings.setdefault(operation.name, f"{error} Keeping the last known {kept}.")

    def start(self, work: Callable[[], T]) -> Future[T]:
        """Run `work` on another thread; `result` collects it."""
        return start(work)

    def result(self, future: Future[T]) -> T:
        try:
            return result_within(future, self.remaining)
        finally:
            future.cancel()

    def map(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Run `work` on all items at once. The first error is raised."""
        return [self.result(future) for future in start_each(work, items, self.concurrency)]

    def _attempt(self, operation: Operation, request: Callable[[], T], attempt: int) -> T:
        # Each operation has its own limit, and one that waits for its turn must not hold a slot meanwhile.
        pacer = self._pacers.get(operation.name) or self._pacers.setdefault(operation.name, Pacer())
        if not pacer.wait_turn(self._deadline, may_give_up=not operation.required):
            raise Throttled("it is throttled at any pace")
        with self._slots, deadlines.deadline(min(self.remaining, self._call_seconds)):
            began = time.monotonic()
            if not self.remaining:
                raise OutOfTime("the deadline passed")
            try:
                reply = request()
            except Exception as raised:
                error = (
                    as_cloud_error(raised) if deadlines.remaining() else OutOfTime("no answer came in time")
                )
                log_call(self._label, operation.name, began, attempt, f"{error.kind} ({error.cause})")
                if isinstance(error, Throttled):
                    pacer.throttled(began)
                raise error from None
        log_call(self._label, operation.name, began, attempt, "ok")
        pacer.succeeded()
        self.answered.add(operation.name)
        return reply

    def _failed(self, operation: Operation, error: CloudError) -> CloudError:
        error.operation = error.operation or operation.name
        if isinstance(error, Denied) and error.advice == Denied.default_advice:
            error.advice = f"Grant `{operation.grant}`; `gpufleet policy` prints the whole policy."
        self.failures.setdefault(operation.name, error)
        return error


class Shared:
    """Look-ups that several clusters need, each made once. A failure is shared too."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._futures: dict[Hashable, Future[Any]] = {}
        self._lock = threading.Lock()

    def start(self, key: Hashable, fetch: Callable[[], T]) -> Future[T]:
        with self._lock:
            if key not in self._futures:
                self._futures[key] = self._caller.start(fetch)
            return self._futures[key]

    def get(self, key: Hashable, fetch: Callable[[], T]) -> T:
        return self._caller.result(self.start(key, fetch))
