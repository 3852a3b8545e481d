"""Turns a tick, or a cloud's own event, into one queue message for each scope to sync."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

from gpufleet.errors import GpufleetError, StoreError
from gpufleet.fleet import Fleet
from gpufleet.handlers.deployment import TICKS, UNSYNCED
from gpufleet.handlers.messages import SyncRequest
from gpufleet.handlers.telemetry import count, logger
from gpufleet.model.scope import Scope
from gpufleet.support.aws import aws_errors, explain, own_client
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

    def tick(self, requested_at: datetime) -> None:
        engine, sources = self._fleet.engine, self._fleet.config.sources
        targets, failures = engine.targets(sources)
        for failure in failures:
            logger.error("no scopes found", scope=failure.scope, errors=failure.errors)
        due = [t for t, is_due in zip(targets, run_each(engine.is_due, targets), strict=True) if is_due]
        lags = dict(zip((target.scope for target in due), run_each(self._lag, due), strict=True))
        # Furthest behind first, so that an overloaded queue does not always drop the same scopes as late.
        due.sort(key=lambda target: lags[target.scope], reverse=True)
        self._send([SyncRequest.of(target, requested_at, scheduled=True) for target in due])
        unsynced = [str(scope) for scope, lag in lags.items() if lag > _OVERDUE_INTERVALS]
        logger.info("tick", scopes=len(targets), due=len(due), unsynced=unsynced)
        count(UNSYNCED, len(failures) + len(unsynced))
        count(TICKS, 1, cloud=sources[0].cloud)

    def request_sync(self, scope: Scope, requested_at: datetime) -> None:
        """Ask for this scope now, even an idle one, if the config leads to it."""
        sources = [source for source in self._fleet.config.sources if source.may_cover(scope)]
        targets = [target for target in self._fleet.engine.targets(sources)[0] if target.scope == scope]
        if not targets:
            logger.info("event ignored: no source leads to its scope", scope=str(scope))
        self._send([SyncRequest.of(target, requested_at, scheduled=False) for target in targets])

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

    def _send(self, requests: Sequence[SyncRequest]) -> None:
        """If one fails, the tick or event comes again, and FIFO drops the repeats of those that were sent."""

        def send(request: SyncRequest) -> None:
            body, group = request.model_dump_json(), request.scope[-_MAX_GROUP_ID:]
            self._sqs.send_message(QueueUrl=self._queue_url, MessageBody=body, MessageGroupId=group)

        try:
            run_each(send, requests)
        except aws_errors() as error:
            raise GpufleetError(f"cannot queue a sync request: {explain(error)}") from None
