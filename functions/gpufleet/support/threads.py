"""Concurrency on daemon threads: unlike a pool's, one stuck on a dripping socket cannot block exit."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextvars import copy_context
from typing import TypeVar

from gpufleet.support.deadlines import deadline
from gpufleet.support.failures import OutOfTime

T = TypeVar("T")
R = TypeVar("R")


def start_each(work: Callable[[T], R], items: Iterable[T], workers: int) -> list[Future[R]]:
    """Start `work` on the items in order, `workers` at a time. A cancelled future's item is skipped."""
    jobs = deque((item, Future[R]()) for item in items)
    futures = [future for _, future in jobs]

    def drain() -> None:
        with deadline():  # The starter's deadline holds, but this thread answers for its own sockets.
            work_through()

    def work_through() -> None:
        while True:
            try:
                item, future = jobs.popleft()
            except IndexError:
                return
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work(item))
                except BaseException as error:
                    future.set_exception(error)

    for _ in range(min(workers, len(futures))):
        threading.Thread(target=copy_context().run, args=[drain], name="gpufleet-worker", daemon=True).start()
    return futures


def start(work: Callable[[], R]) -> Future[R]:
    """Run `work` beside the caller."""
    return start_each(lambda job: job(), [work], 1)[0]


def result_within(future: Future[R], seconds: float) -> R:
    try:
        return future.result(seconds)
    except TimeoutError:
        raise OutOfTime("no answer came in time") from None


def run_each(work: Callable[[T], R], items: Iterable[T], workers: int = 16) -> list[R]:
    return results_of(start_each(work, items, workers))


def results_of(futures: list[Future[R]]) -> list[R]:
    """In order; the first error is raised."""
    try:
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()
