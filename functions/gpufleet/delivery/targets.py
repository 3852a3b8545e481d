"""The three targets that EventBridge cannot serve alone.

Slack's and a webhook's address must stay in Secrets Manager. E-mail needs rendering, and an input
transformer does not escape what it inserts, so one quote in a provider's reason would lose the message.
"""

import json
import logging
from collections.abc import Callable
from typing import Any

from gpufleet.delivery import render
from gpufleet.errors import GpufleetError
from gpufleet.support.aws import aws_errors, explain, own_client, region_of
from gpufleet.support.failures import Unavailable
from gpufleet.support.http import Http, checked_url
from gpufleet.support.secrets import read_secret, shown_reference
from gpufleet_schemas import parse_event

TARGET_VARIABLE = "GPUFLEET_NOTIFY_TARGET"
"""Holds a key of `DELIVERIES`."""
ADDRESS_VARIABLE = "GPUFLEET_NOTIFY_ADDRESS"
"""Holds `secret:NAME`, or for e-mail a topic's ARN."""

_TIMEOUT_SECONDS = 10
_BAD_ADDRESS = "must be one https:// URL with no user name or password, stored as plain text, not as JSON"


class DeliveryError(GpufleetError):
    """A subscriber did not take an event."""


def _to_slack(secret: str, event: dict[str, Any]) -> None:
    _post(secret, json.dumps(render.slack_message(parse_event(event))).encode(), "application/json")


def _to_webhook(secret: str, event: dict[str, Any]) -> None:
    _post(secret, json.dumps(event).encode(), "application/cloudevents+json; charset=utf-8")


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


def _post(secret: str, body: bytes, content_type: str) -> None:
    """`secret` is `secret:NAME`. It is read for every event, so a new address takes effect at once."""
    if problem := _problem_posting(read_secret(secret), body, content_type):
        raise DeliveryError(f"the address in {shown_reference(secret)} {problem}")


def _problem_posting(address: str, body: bytes, content_type: str) -> str | None:
    """The address is itself a secret, so this holds no part of it, and of the reply only the status.

    It is returned rather than raised, so that no exception that quotes the address is chained to ours.
    """
    try:
        checked_url(address)
    except ValueError:
        return _BAD_ADDRESS
    if len(address.split()) > 1:
        return _BAD_ADDRESS
    # urllib3 logs the whole address when a reply's headers are malformed.
    logging.getLogger("urllib3").setLevel(logging.CRITICAL)
    headers = {"Content-Type": content_type, "User-Agent": "gpufleet"}
    try:
        reply = Http().send("POST", address, timeout=_TIMEOUT_SECONDS, headers=headers, body=body, peer="it")
    except Unavailable as error:
        return f"could not be reached: {error.cause}"
    if 300 <= reply.status < 400:
        return f"answered HTTP {reply.status}; redirects are not followed, so store the final address"
    return None if 200 <= reply.status < 300 else f"answered HTTP {reply.status}"
