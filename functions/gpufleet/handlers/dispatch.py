"""Turns a tick, or a cloud's own event, into one queue message for each scope to sync."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from gpufleet.clouds import cloud_named
from gpufleet.errors import GpufleetError, StoreError
from gpufleet.fleet import Fleet
from gpufleet.handlers.deployment import TICKS, UNSYNCED
from gpufleet.handlers.messages import SyncRequest
from gpufleet.handlers.telemetry import count, logger
from gpufleet.model.scope import Scope
from gpufleet.store.evidence import add_evidence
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
        for result in engine.end_abandoned(targets, failures, sources[0].cloud):
            logger.warning("scope left the config", extra=result.summary())

    def take_event(self, scope: Scope, event: dict[str, Any], arrived_at: datetime) -> None:
        """If the config leads to the scope, keep the event's evidence and ask for a sync, even if idle."""
        # Evidence from the future would outrank every report that follows it.
        evidence = [
            replace(each, time=min(each.time, arrived_at))
            for each in cloud_named(scope.cloud).evidence_in(event)
        ]
        sources = [source for source in self._fleet.config.sources if source.may_cover(scope)]
        targets, failures = self._fleet.engine.targets(sources)
        target = next((each for each in targets if each.scope == scope), None)
        if target is None:
            # The next tick makes up for a lost wake-up, but nothing repeats evidence.
            if evidence and failures and self._fleet.ledger.head(scope).head.reads.ever_held_clusters:
                raise GpufleetError(f"cannot tell whether a source leads to {scope}: {failures[0].errors[0]}")
            logger.info("event ignored: no source leads to its scope", scope=str(scope))
            return
        # The evidence goes first, so that the sync finds it. If either step fails, the event comes again.
        if evidence and not target.dropped:
            add_evidence(self._fleet.ledger.objects, scope, evidence, self._fleet.now())
        self._send([SyncRequest.of(target, arrived_at, scheduled=False)])

    def _lag(self, target: Target) -> float:
        """Intervals since a sync was last recorded. Even one that the cloud fails is recorded.

        Judged from the head, so that it also shows what no sync can report: a store that refuses writes,
        a function that crashes, a queue that never drains.
        """
        try:
            head = self._fleet.ledger.head(target.scope).head
        except StoreError:
            return float("inf")
        if head.is_over:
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
