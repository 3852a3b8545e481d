"""A cache for one short-lived credential."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from copy import copy
from typing import Generic, TypeVar

from gpufleet.support.failures import CloudError
from gpufleet.support.threads import result_within, start

T = TypeVar("T")

# Tokens last up to 12 hours, but their issuers advise a new one every hour.
_MAX_AGE_SECONDS = 3600
_SHARE_OF_LIFETIME = 0.75


class TokenCache(Generic[T]):
    """Safe to share between threads and scopes: one request renews the token while the others wait for it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._token: Future[tuple[T, float]] | None = None
        self._identity: object = None

    def get(self, issue: Callable[[], tuple[T, float]], timeout: float, identity: object = None) -> T:
        """`issue` makes a token and says how many seconds it lasts. A new `identity` gets a new token."""

        def issue_with_renewal_time() -> tuple[T, float]:
            token, seconds = issue()
            # This is the wall clock, since the monotonic one stops while a laptop sleeps.
            return token, time.time() + min(_MAX_AGE_SECONDS, seconds * _SHARE_OF_LIFETIME)

        with self._lock:
            if self._token is None or self._identity != identity or _is_spent(self._token):
                self._token, self._identity = start(issue_with_renewal_time), identity
            future = self._token
        try:
            return result_within(future, timeout)[0]
        except CloudError as error:
            raise copy(error) from None  # Each waiter puts its own call's name on it.
        finally:
            if not future.done():  # A request that hangs must not hold up later syncs.
                self._forget(future)

    def drop(self, refused: T) -> None:
        """Forget a token that was refused, unless it has been replaced already."""
        future = self._token
        if future and future.done() and not _is_spent(future) and future.result()[0] == refused:
            self._forget(future)

    def _forget(self, future: Future[tuple[T, float]]) -> None:
        with self._lock:
            if self._token is future:
                self._token = None


def _is_spent(token: Future[tuple[T, float]]) -> bool:
    return token.done() and (token.exception() is not None or time.time() >= token.result()[1])
