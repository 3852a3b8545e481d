"""One cloud's function. Its queue brings ticks, the cloud's own events, and the sync requests made from both.

A cloud's failure is acknowledged, since the next tick is the retry. Only a crash goes back to the queue.
"""

import json
import os
from datetime import UTC, datetime
from functools import cache

from aws_lambda_powertools.utilities.batch import SqsFifoPartialProcessor, process_partial_response
from aws_lambda_powertools.utilities.batch.types import PartialItemFailureResponse
from aws_lambda_powertools.utilities.data_classes.sqs_event import SQSRecord
from aws_lambda_powertools.utilities.typing import LambdaContext

from gpufleet.fleet import Fleet
from gpufleet.handlers.deployment import QUEUE_VARIABLE, STALE, UNPUBLISHED, deployed_config
from gpufleet.handlers.dispatch import Dispatcher
from gpufleet.handlers.messages import SyncRequest, hyperpod_scope
from gpufleet.handlers.telemetry import count, logger, reporting_failure
from gpufleet.support.aws import HYPERPOD_SOURCE


class Worker:
    def __init__(self, fleet: Fleet, queue_url: str) -> None:
        self._fleet, self._dispatcher = fleet, Dispatcher(fleet, queue_url)
        self._processor = SqsFifoPartialProcessor()
        self._processor.raise_on_entire_batch_failure = False  # Raising slows the whole queue's polling.

    def handle(self, event: dict[str, object], context: LambdaContext) -> PartialItemFailureResponse:
        return process_partial_response(event, self._handle_record, self._processor, context)

    def _handle_record(self, record: SQSRecord, lambda_context: LambdaContext) -> None:
        with reporting_failure("message failed", message_id=record.message_id):
            self._route(record, lambda_context)

    def _route(self, record: SQSRecord, context: LambdaContext) -> None:
        body = json.loads(record.body)
        sent = datetime.fromtimestamp(int(record.attributes.sent_timestamp) / 1000, UTC)
        if body.get("source") == HYPERPOD_SOURCE:
            self._dispatcher.take_event(hyperpod_scope(body), body, sent)
        elif "tick" in body:
            if not self._is_late(record, sent):
                self._dispatcher.tick(sent)
        else:
            request = SyncRequest.model_validate(body)
            if not (request.scheduled and self._is_late(record, sent)):
                self._sync(request, context)

    def _is_late(self, record: SQSRecord, sent: datetime) -> bool:
        """A redelivery never is: dropping it would keep a message that crashes out of the dead letters."""
        is_first = record.attributes.approximate_receive_count == "1"
        if late := is_first and self._fleet.now() - sent > self._fleet.config.interval:
            logger.warning("late tick dropped", body=record.body)
        return late

    def _sync(self, request: SyncRequest, context: LambdaContext) -> None:
        target = request.target(self._fleet.config.sources)
        if target is None:
            logger.info("request dropped: a deploy changed its sources", scope=request.scope)
            return
        # The engine stops fetching early enough to commit within these seconds.
        seconds = context.get_remaining_time_in_millis() / 1000 * 0.9
        result = self._fleet.engine.sync(
            target, requested_at=request.requested_at, seconds=seconds, role="stack"
        )
        log = logger.error if result.errors else logger.warning if result.warnings else logger.info
        log("sync", extra=result.summary())
        count(STALE, int(result.stale))
        count(UNPUBLISHED, result.unpublished)


@cache
def _worker() -> Worker:
    queue_url = os.environ[QUEUE_VARIABLE]
    return Worker(Fleet(deployed_config(), stack=queue_url), queue_url)


@logger.inject_lambda_context
def handler(event: dict[str, object], context: LambdaContext) -> PartialItemFailureResponse:
    with reporting_failure("message failed"):
        return _worker().handle(event, context)
