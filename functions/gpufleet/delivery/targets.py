"""The targets that gpufleet serves itself, from Lambda and from `sync` alike.

An address or a key is a secret. It is read for every send, so a new one takes effect at once, and no error
or log holds it, nor more of a reply than its status.
"""

import json
import logging
import re
from abc import ABC, abstractmethod
from base64 import b64encode
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import cached_property
from typing import Any, ClassVar
from urllib.parse import unquote, urlsplit

from gpufleet.config.subscription import Subscription, checked_alertmanager_url, is_reference
from gpufleet.delivery import pages, render
from gpufleet.errors import GpufleetError, UsageError
from gpufleet.support.aws import aws_errors, explain, own_client, region_of
from gpufleet.support.certificates import BadCertificate
from gpufleet.support.deadlines import remaining
from gpufleet.support.failures import CloudError, Unavailable
from gpufleet.support.http import Http, Response, checked_url
from gpufleet.support.secrets import read_secret, shown_reference
from gpufleet_schemas import Event
from gpufleet_schemas.base import in_utc

_PAGERDUTY = "https://events.pagerduty.com"
_TIMEOUT_SECONDS = 10
_LONGEST_WAIT_SECONDS = 3600
_REFUSALS = (400, 413, 422)
# PagerDuty answers 400 to a wrong key too, and many servers to plain HTTP on their HTTPS port.
_BLAMES_THE_SETUP = re.compile(rb"(?i)routing.key|HTTPS (server|port)")
_BAD_ADDRESS = "must be one https:// URL with no user name or password, stored as plain text, not as JSON"


class DeliveryError(GpufleetError):
    """A subscriber did not take what was sent."""

    def __init__(self, message: str, *, retryable: bool = True, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retryable = retryable
        """False if these very events were refused. An outage or a wrong secret can be mended, so is True."""
        self.retry_after = retry_after
        """The seconds that the target asked to be left alone, at most an hour."""


class Target(ABC):
    is_chat: ClassVar[bool] = False
    """It makes one message of all the events of a call. Give any other target one event at a time."""
    repeats: ClassVar[bool] = False
    """It forgets alerts, so send the events that raised the open ones again at each sync, all in one call."""

    @abstractmethod
    def send(self, events: Sequence[Event]) -> None:
        """Makes one attempt to deliver some events of one sync of one scope, or raises `DeliveryError`."""


def open_target(subscription: Subscription, topic_arn: str | None = None) -> Target:
    """Reads no secret and starts no request. E-mail needs the topic that was deployed for it."""
    address = subscription.address
    match subscription.target:
        case "slack":
            return Slack(address)
        case "webhook":
            return Webhook(address, subscription.signing_key)
        case "pagerduty":
            return PagerDuty(address, subscription.endpoint or _PAGERDUTY)
        case "alertmanager":
            return Alertmanager(address)
        case "apprise":
            return Apprise(address)
        case "email" if topic_arn:
            return Email(topic_arn)
    raise UsageError(
        f"subscription {subscription.name!r}: only a deployed bus delivers to {subscription.target}"
    )


class _HttpTarget(Target):
    def __init__(self, reference: str) -> None:
        self._reference = reference

    @cached_property
    def _http(self) -> Http:
        return Http()

    @property
    def _name(self) -> str:
        return f"the address in {shown_reference(self._reference)}"

    def _secret_url(self) -> str:
        url = _read(self._reference)
        with suppress(ValueError):
            if checked_url(url) and len(url.split()) == 1:
                return url
        raise DeliveryError(f"{self._name} {_BAD_ADDRESS}")

    def _post(self, url: str, body: str, headers: Mapping[str, str] | None = None) -> None:
        _keep_out_of_logs("urllib3")
        headers = {"Content-Type": "application/json", "User-Agent": "gpufleet", **(headers or {})}
        try:
            reply = self._http.send(
                "POST", url, timeout=_TIMEOUT_SECONDS, headers=headers, body=body.encode(), peer="it"
            )
        except Unavailable as error:
            advice = f". {error.advice}" if isinstance(error, BadCertificate) else ""
            failure = DeliveryError(f"{self._name} could not be reached: {error.cause}{advice}")
        else:
            if 200 <= reply.status < 300:
                return
            failure = _failure(self._name, reply)
        # This is outside the `except`, so that no exception that quotes the address is chained to ours.
        raise failure


class Slack(_HttpTarget):
    is_chat = True

    def send(self, events: Sequence[Event]) -> None:
        self._post(self._secret_url(), json.dumps(render.slack_message(events)))


class Webhook(_HttpTarget):
    def __init__(self, reference: str, signing_key: str | None) -> None:
        super().__init__(reference)
        self._signing_key = signing_key

    def send(self, events: Sequence[Event]) -> None:
        for event in events:
            body = json.dumps(event.model_dump(mode="json"))
            signature = _signature(self._signing_key, event.id, body) if self._signing_key else {}
            headers = {"Content-Type": "application/cloudevents+json; charset=utf-8", **signature}
            self._post(self._secret_url(), body, headers)


class PagerDuty(_HttpTarget):
    def __init__(self, reference: str, endpoint: str) -> None:
        super().__init__(reference)
        self._url = f"{endpoint.removesuffix('/v2/enqueue')}/v2/enqueue"

    @property
    def _name(self) -> str:
        return f"PagerDuty, called with the key in {shown_reference(self._reference)},"

    def send(self, events: Sequence[Event]) -> None:
        key = _read(self._reference)
        if not re.fullmatch(r"[\w-]+", key):
            where = shown_reference(self._reference)
            raise DeliveryError(f"{where} must hold only a routing key, as plain text, not as JSON")
        for event in events:
            self._post(self._url, json.dumps({"routing_key": key, **pages.pagerduty_event(event)}))


class Alertmanager(_HttpTarget):
    repeats = True

    @property
    def _name(self) -> str:
        return super()._name if is_reference(self._reference) else "Alertmanager"

    def send(self, events: Sequence[Event]) -> None:
        url, headers = self._url_and_login()
        alerts = [pages.alertmanager_alert(event, datetime.now(UTC)) for event in events]
        self._post(f"{url.removesuffix('/api/v2/alerts')}/api/v2/alerts", json.dumps(alerts), headers)

    def _url_and_login(self) -> tuple[str, dict[str, str]]:
        url = _read(self._reference) if is_reference(self._reference) else self._reference
        with suppress(ValueError):
            parts = urlsplit(url)
            login, _, host = parts.netloc.rpartition("@")
            headers = {"Authorization": f"Basic {b64encode(unquote(login).encode()).decode()}"}
            return checked_alertmanager_url(parts._replace(netloc=host).geturl()), headers if login else {}
        raise DeliveryError(f"{self._name} must be one URL, stored as plain text, not as JSON")


class Apprise(Target):
    is_chat = True

    def __init__(self, reference: str) -> None:
        self._reference = reference

    def send(self, events: Sequence[Event]) -> None:
        _keep_out_of_logs("apprise", "oauthlib", "requests_oauthlib", "urllib3")
        import apprise
        from apprise.conversion import convert_between

        name, text = f"the Apprise URL in {shown_reference(self._reference)}", apprise.NotifyFormat.TEXT
        asset = apprise.AppriseAsset(app_id="gpufleet", app_desc="gpufleet", http_redirects=False)
        service = apprise.Apprise.instantiate(_read(self._reference), asset=asset)
        if service is None:
            raise DeliveryError(f"{name} is not one that Apprise accepts; try it with `apprise --dry-run`")
        if _is_in_the_clear(service):
            raise DeliveryError(f"{name} would use http://, which is for loopback only; use its TLS scheme")

        def fits(title: str, body: str) -> bool:
            sent = convert_between(text, service.resolve_format(text), f"{title}\r\n{body}")  # type: ignore[no-untyped-call]
            return bool(len(sent) <= service.body_maxlen)

        # This cuts what `fits` cannot see, such as a title that is too long.
        service.overflow_mode = apprise.OverflowMode.TRUNCATE
        title, body = render.chat_message(events, fits)
        kind, seconds = render.mood(events), min(2 * _TIMEOUT_SECONDS, max(remaining(), 0.001))
        if not apprise.Apprise(service).notify(body, title, kind, body_format=text, timeout=seconds):
            # Apprise's own account of a failure may quote the URL.
            raise DeliveryError(f"{name} did not take the message; `apprise -vv` with that URL shows why")


class Email(Target):
    """EventBridge's own input transformer sets no subject, and does not escape what it inserts."""

    is_chat = True

    def __init__(self, topic_arn: str) -> None:
        self._topic = topic_arn

    def send(self, events: Sequence[Event]) -> None:
        subject, body = render.email(events)
        try:
            sns = own_client("sns", region_of(self._topic))
            sns.publish(TopicArn=self._topic, Subject=subject, Message=body)
        except aws_errors() as error:
            raise DeliveryError(f"cannot publish to {self._topic}: {explain(error)}") from None


def _read(reference: str) -> str:
    try:
        return read_secret(reference)
    except CloudError as error:
        advice = "" if error.advice == error.default_advice else f". {error.advice}"
        raise DeliveryError(error.cause + advice) from None


def _failure(name: str, reply: Response) -> DeliveryError:
    problem = f"{name} answered HTTP {reply.status}"
    if 300 <= reply.status < 400:
        return DeliveryError(f"{problem}; redirects are not followed, so store the final address")
    if reply.status in _REFUSALS and _BLAMES_THE_SETUP.search(reply.data):
        return DeliveryError(f"{problem}; check the key, and whether the address needs https://")
    wait = _seconds_to_wait(reply.headers.get("Retry-After", ""))
    return DeliveryError(problem, retryable=reply.status not in _REFUSALS, retry_after=wait)


def _seconds_to_wait(header: str) -> float | None:
    """`Retry-After` is a number of seconds or a date."""
    try:
        if header.strip().isdecimal():
            seconds = float(header)
        else:
            seconds = (in_utc(parsedate_to_datetime(header)) - datetime.now(UTC)).total_seconds()
    except (ValueError, OverflowError):
        return None
    return min(max(seconds, 0), _LONGEST_WAIT_SECONDS)


def _signature(reference: str, event_id: str, body: str) -> dict[str, str]:
    """The headers of Standard Webhooks. The id is the event's, so a receiver can drop a repeat."""
    from standardwebhooks import Webhook as Signer

    key, now = _read(reference), datetime.now(UTC)
    # The library skips what is not base64, so it would sign with a key that the receiver does not have.
    if not re.fullmatch(r"(whsec_)?([A-Za-z0-9+/]{4})+([A-Za-z0-9+/]{2,3}={0,2})?", key):
        raise DeliveryError(f"the signing key in {shown_reference(reference)} must be whsec_ and then base64")
    return {
        "webhook-id": event_id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": Signer(key).sign(event_id, now, body),
    }


def _is_in_the_clear(service: Any) -> bool:
    """Whether an Apprise service that could use HTTPS would send plain HTTP to another machine."""
    if service.secure or not (service.protocol and service.secure_protocol) or service.protocol == "mailto":
        return False
    with suppress(ValueError):
        return not checked_url(f"http://{service.host}")
    return True


def _keep_out_of_logs(*libraries: str) -> None:
    """These log whole addresses, as urllib3 does when a reply's headers are malformed."""
    for library in libraries:
        logging.getLogger(library).setLevel(logging.CRITICAL)
