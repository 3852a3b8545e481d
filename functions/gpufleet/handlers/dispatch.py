"""Turns a tick, or a cloud's own event, into one queue message for each scope to sync."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING

from gpufleet.errors import StoreError
from gpufleet.fleet import Fleet
from gpufleet.handlers.deployment import TICKS, UNSYNCED
from gpufleet.handlers.jobs import Job
from gpufleet.handlers.telemetry import count, logger
from gpufleet.model.scope import Scope
from gpufleet.support.aws import own_client
from gpufleet.support.threads import run_each
from gpufleet.sync.discover import Target

if TYPE_CHECKING:
    from mypy_boto3_sqs import SQSClient

_MAX_GROUP_ID = 128
_OVERDUE_INTERVALS = 2


class Dispatcher:
    def __init__(self, fleet: Fleet, queue_url: str) -> None:
        self._fleet, self._queue_url = fleet, queue_url
        self._sqs: SQSClient = own_client("sqs")

    def tick(self, cue: datetime) -> None:
        engine, sources = self._fleet.engine, self._fleet.config.sources
        targets, failures = engine.targets(sources)
        for failure in failures:
            logger.error("no scopes found", scope=failure.scope, errors=failure.errors)
        due = [t for t, is_due in zip(targets, run_each(engine.is_due, targets), strict=True) if is_due]
        lags = dict(zip((target.scope for target in due), run_each(self._lag, due), strict=True))
        # Furthest behind first, so that an overloaded queue does not always drop the same scopes as late.
        due.sort(key=lambda target: lags[target.scope], reverse=True)
        self._send([Job.of(target, cue, scheduled=True) for target in due])
        unsynced = [str(scope) for scope, lag in lags.items() if lag > _OVERDUE_INTERVALS]
        logger.info("tick", scopes=len(targets), due=len(due), unsynced=unsynced)
        count(UNSYNCED, len(failures) + len(unsynced))
        count(TICKS, 1, cloud=sources[0].cloud)

    def cue(self, scope: Scope, cue: datetime) -> None:
        """Ask for this scope now, even an idle one, if the config leads to it."""
        sources = [source for source in self._fleet.config.sources if source.may_cover(scope)]
        targets = [target for target in self._fleet.engine.targets(sources)[0] if target.scope == scope]
        if not targets:
            logger.info("cue ignored: no source leads to its scope", scope=str(scope))
        self._send([Job.of(target, cue, scheduled=False) for target in targets])

    def _lag(self, target: Target) -> float:
        """Intervals since a sync was last recorded. Even one that the cloud fails is recorded.

        Judged from the head, so that it also shows what no sync can report: a store that refuses writes,
        a function that crashes, a queue that never drains.
        """
        try:
            head = self._fleet.ledger.head(target.scope).head
        except StoreError:
            return float("inf")
        if head.retired:
            return 0
        if head.time is None:
            return float("inf")
        interval = max(self._fleet.config.interval, timedelta(seconds=head.reads.listing.interval_seconds))
        return (self._fleet.now() - head.time) / interval

    def _send(self, jobs: Sequence[Job]) -> None:
        """If one fails, the cue is delivered again, and FIFO drops the repeats of those that got through."""
        send = partial(self._sqs.send_message, QueueUrl=self._queue_url)
        run_each(
            lambda job: send(MessageBody=job.model_dump_json(), MessageGroupId=job.scope[-_MAX_GROUP_ID:]),
            jobs,
        )
