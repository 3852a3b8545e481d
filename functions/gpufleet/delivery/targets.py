"""The three targets that EventBridge cannot serve alone.

Slack's and a webhook's address must stay in Secrets Manager. E-mail needs rendering, and an input
transformer does not escape what it inserts, so one quote in a provider's reason would lose the message.
"""

import json
from collections.abc import Callable
from typing import Any

from gpufleet.delivery import render
from gpufleet.delivery.webhook import DeliveryError, post
from gpufleet.support.aws import aws_errors, explain, own_client, region_of
from gpufleet_schemas import parse_event

TARGET_VARIABLE = "GPUFLEET_NOTIFY_TARGET"
"""Holds a key of `DELIVERIES`."""
ADDRESS_VARIABLE = "GPUFLEET_NOTIFY_ADDRESS"
"""Holds `secret:NAME`, or for e-mail a topic's ARN."""


def _to_slack(secret: str, event: dict[str, Any]) -> None:
    post(secret, json.dumps(render.slack_message(parse_event(event))).encode(), "application/json")


def _to_webhook(secret: str, event: dict[str, Any]) -> None:
    post(secret, json.dumps(event).encode(), "application/cloudevents+json; charset=utf-8")


def _to_email(topic_arn: str, event: dict[str, Any]) -> None:
    subject, body = render.email(parse_event(event))
    try:
        own_client("sns", region_of(topic_arn)).publish(TopicArn=topic_arn, Subject=subject, Message=body)
    except aws_errors() as error:
        raise DeliveryError(f"cannot publish to {topic_arn}: {explain(error)}") from None


DELIVERIES: dict[str, Callable[[str, dict[str, Any]], None]] = {
    "slack": _to_slack,
    "webhook": _to_webhook,
    "email": _to_email,
}
"""Each takes an address and a decoded CloudEvent, and raises unless the event was accepted."""
