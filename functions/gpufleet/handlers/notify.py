"""Delivers one subscription's events from its queue to Slack, a webhook or e-mail.

It raises on any failure, so the queue offers the event again and in the end moves it to the dead letters.
"""

import json
import os
from typing import Any

from aws_lambda_powertools.utilities.data_classes import SQSEvent

from gpufleet.config.subscription import Subscription
from gpufleet.delivery.targets import ADDRESS_VARIABLE, TARGET_VARIABLE, Email, open_target
from gpufleet.handlers.telemetry import logger, reporting_failure
from gpufleet_schemas import parse_event


@reporting_failure("delivery failed")
def handler(batch: dict[str, Any], context: object) -> None:
    target, address = os.environ[TARGET_VARIABLE], os.environ[ADDRESS_VARIABLE]
    keys = {"name": target, target: address}
    subscriber = Email(address) if target == "email" else open_target(Subscription.model_validate(keys))
    for message in SQSEvent(batch).records:
        event = json.loads(message.body)["detail"]
        subscriber.send([parse_event(event)])
        logger.info("delivered", target=target, event_id=event["id"], event_type=event["type"])
