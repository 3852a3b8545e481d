"""Delivers one subscription's events from its queue to Slack, a webhook or e-mail.

It raises on any failure, so the queue offers the event again and in the end moves it to the dead letters.
"""

import json
import os
from typing import Any

from aws_lambda_powertools.utilities.data_classes import SQSEvent

from gpufleet.delivery.targets import ADDRESS_VARIABLE, DELIVERIES, TARGET_VARIABLE
from gpufleet.handlers.telemetry import logger, reporting_failure


@reporting_failure("delivery failed")
def handler(batch: dict[str, Any], context: object) -> None:
    target = os.environ[TARGET_VARIABLE]
    for message in SQSEvent(batch).records:
        event = json.loads(message.body)["detail"]
        DELIVERIES[target](os.environ[ADDRESS_VARIABLE], event)
        logger.info("delivered", target=target, event_id=event["id"], event_type=event["type"])
