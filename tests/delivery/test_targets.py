"""What each target puts on the wire, and what it makes of the answer."""

import json
import logging
import socketserver
import subprocess
import sys
import threading
import traceback
from base64 import b64decode, b64encode
from datetime import UTC, datetime, timedelta
from email import message_from_bytes, policy
from email.utils import format_datetime

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from gpufleet.config import parse_config
from gpufleet.delivery.filter import EventFilter, sample_event
from gpufleet.delivery.targets import DeliveryError, open_target
from gpufleet_schemas.events import RESOLUTIONS
from gpufleet_sim.http import HttpServer, Reply
from gpufleet_sim.world import CANARY
from tests.delivery.manual import code_blocks

SIGNING_KEY = f"whsec_{b64encode(b'made up for the tests').decode()}"
MARKUP = (
    "@everyone &#64;all <!channel> <at>all</at> [a](https://example.com) *b* _c_ `d`\r\nBcc: x@example.com"
)


class Receiver(HttpServer):
    def __init__(self):
        super().__init__()
        self.requests, self.reply = [], Reply({})

    def answer(self, request):
        self.requests.append(request)
        return self.reply

    def refusal(self, kind, call):
        return Reply(b"", 500)

    @property
    def host(self):
        return self.endpoint.removeprefix("http://")

    @property
    def bodies(self):
        return [json.loads(request.body) for request in self.requests]


@pytest.fixture(scope="module")
def shared_receiver():
    with Receiver() as server:
        yield server


@pytest.fixture
def receiver(shared_receiver):
    shared_receiver.requests, shared_receiver.reply = [], Reply({})
    return shared_receiver


@pytest.fixture
def target(receiver, tmp_path):
    """`target("slack")` sends to the receiver. Each secret is in a file, and may be replaced by a keyword."""
    url = f"{receiver.endpoint}/{CANARY}"
    usual = {"pagerduty": CANARY, "apprise": url.replace("http", "json")}

    def target(kind, **secrets):
        table = {"name": "ops"} | ({"endpoint": receiver.endpoint} if kind == "pagerduty" else {})
        for key, text in ({kind: usual.get(kind, url)} | secrets).items():
            (tmp_path / key).write_text(f"{text}\n")
            table[key] = f"file:{key}"
        return open_target(parse_config({"subscription": [table]}, tmp_path).subscriptions[0])

    return target


@pytest.fixture
def alert(story):
    incident = next(e for e in story.events if e.name == "cluster.incident" and e.data.cloud == "aws")
    return with_data(incident, severity="warning")


def with_data(event, **data):
    return event.model_copy(update={"data": event.data.model_copy(update=data)})


def vanished(story):
    return with_data(next(e for e in story.events if e.name == "cluster.removed"), severity="critical")


def failure_of(target, event):
    with pytest.raises(DeliveryError) as error:
        target.send([event])
    assert CANARY not in "".join(traceback.format_exception(error.value)) + repr(error.value.__context__)
    return error.value


def test_pagerduty_resolves_each_alert_under_the_id_that_raised_it(story, receiver, target):
    events = [event for event in story.events if event.data.alert_id]
    target("pagerduty").send(events)
    assert {(request.method, request.target) for request in receiver.requests} == {("POST", "/v2/enqueue")}
    assert [(body["routing_key"], body["event_action"], body["dedup_key"]) for body in receiver.bodies] == [
        (CANARY, "trigger" if event.name in RESOLUTIONS else "resolve", event.data.alert_id)
        for event in events
    ]
    for event, body in zip(events, receiver.bodies, strict=True):
        if event.name in RESOLUTIONS:
            payload = body["payload"]
            assert (payload["summary"], payload["severity"]) == (event.data.summary, event.data.severity)
            assert (payload["source"], datetime.fromisoformat(payload["timestamp"])) == (
                event.source,
                event.time,
            )


def test_a_page_names_the_machines_and_keeps_within_pagerduty_s_limits(alert, receiver, target):
    text = "\N{FIRE}" * 9000
    incidents = (alert.data.incidents[0].model_copy(update={"reason": text}),) * 2000
    huge = with_data(alert, summary=text, reason=text, cluster_name=text, group=text, incidents=incidents)
    target("pagerduty").send([alert, huge])
    usual, cut = receiver.bodies
    assert all(
        each.instance_id in usual["payload"]["custom_details"]["Incidents"] for each in alert.data.incidents
    )
    assert usual["links"][0]["href"] == alert.data.console_url
    assert 0 < len(cut["payload"]["summary"].encode()) <= 1024 and len(receiver.requests[1].body) < 512_000


def test_what_has_no_resolution_pages_until_resolved_by_hand_and_fires_for_an_hour(story, receiver, target):
    test = sample_event(EventFilter(events=["alerts"]), datetime.now(UTC))
    assert test.name in RESOLUTIONS.values()
    for event in (vanished(story), test):
        target("pagerduty").send([event])
        target("alertmanager").send([event])
        page, [fired] = receiver.bodies[-2:]
        assert (page["event_action"], page["dedup_key"]) == ("trigger", event.id)
        left = datetime.fromisoformat(fired["endsAt"]) - datetime.now(UTC)
        assert timedelta(minutes=59) < left <= timedelta(hours=1)


def test_alertmanager_gets_the_same_labels_on_an_alert_and_its_resolution(story, receiver, target):
    events = [event for event in story.events if event.data.alert_id]
    target("alertmanager").send(events)
    [request], labels, now = receiver.requests, {}, datetime.now(UTC)
    assert request.target == f"/{CANARY}/api/v2/alerts" and "Authorization" not in request.headers
    for event, sent in zip(events, json.loads(request.body), strict=True):
        starts, ends = datetime.fromisoformat(sent["startsAt"]), datetime.fromisoformat(sent["endsAt"])
        assert starts <= min(ends, now) and all(sent["labels"].values())
        if event.name in RESOLUTIONS:
            assert sent["labels"]["alertname"] == event.name and ends > now + timedelta(days=29)
            labels[event.data.alert_id] = sent["labels"]
        else:
            assert sent["labels"] == labels[event.data.alert_id] and ends <= now
    assert len({json.dumps(each) for each in labels.values()}) == len(labels) > 2


def test_alertmanager_s_password_goes_in_a_header(alert, receiver, target):
    target("alertmanager", alertmanager=f"http://ops:{CANARY}%40@{receiver.host}/api/v2/alerts/").send(
        [alert]
    )
    [request] = receiver.requests
    assert request.target == "/api/v2/alerts"
    assert b64decode(request.headers["Authorization"].removeprefix("Basic ")).decode() == f"ops:{CANARY}@"


def test_a_webhook_gets_every_event_as_it_was_published_and_unsigned(story, receiver, target):
    target("webhook").send(story.events)
    assert receiver.bodies == story.published
    assert [name for name in receiver.requests[0].headers if name.lower().startswith("webhook")] == []


def test_the_manual_s_receiver_verifies_a_signed_webhook(alert, receiver, target):
    target("webhook", signing_key=SIGNING_KEY).send([with_data(alert, reason="é")])
    [request], [example] = receiver.requests, code_blocks("targets.md", "python")
    names = {"key": SIGNING_KEY, "body": request.body, "headers": dict(request.headers)}
    exec(example, names)
    assert names["event"]["id"] == request.headers["webhook-id"] == alert.id
    with pytest.raises(WebhookVerificationError):
        Webhook(SIGNING_KEY).verify(request.body.replace(b"vision", b"speech"), dict(request.headers))


@pytest.mark.parametrize("kind", ["slack", "webhook", "pagerduty", "alertmanager"])
@pytest.mark.parametrize(
    ("reply", "retryable", "retry_after"),
    [
        (Reply(CANARY.encode(), 400), False, None),
        (Reply(b"", 413), False, None),
        (Reply(b"Invalid routing key", 400), True, None),
        (Reply(b"Client sent an HTTP request to an HTTPS server.", 400), True, None),
        (Reply(b"", 404), True, None),
        (Reply(b"", 429, {"Retry-After": "30"}), True, 30),
        (Reply(b"", 429, {"Retry-After": "9" * 400}), True, 3600),
        (Reply(b"", 503, {"Retry-After": format_datetime(datetime(2020, 1, 1, tzinfo=UTC))}), True, 0),
        (Reply(b"", 503, {"Retry-After": "soon"}), True, None),
        ("reset", True, None),
    ],
)
def test_a_failure_says_whether_and_when_to_try_again(
    alert, receiver, target, kind, reply, retryable, retry_after
):
    receiver.reply = reply
    error = failure_of(target(kind), alert)
    assert (error.retryable, error.retry_after, len(receiver.requests)) == (retryable, retry_after, 1)


@pytest.mark.parametrize(
    ("kind", "key", "text", "message"),
    [
        ("pagerduty", "pagerduty", '{{"key": "{secret}"}}', "only a routing key"),
        ("pagerduty", "pagerduty", "", "is empty"),
        ("alertmanager", "alertmanager", "{secret}", "must be one URL"),
        ("webhook", "signing_key", "{secret}!", "whsec_ and then base64"),
        ("webhook", "signing_key", "whsec_", "whsec_ and then base64"),
        ("apprise", "apprise", "nosuch://{secret}", "not one that Apprise accepts"),
        # This would reach the receiver, but by a spelling that the guard takes for another host.
        ("apprise", "apprise", "json://0x7f000001:{port}/{secret}", "for loopback only"),
    ],
)
def test_a_bad_secret_sends_nothing_and_loses_nothing(alert, receiver, target, kind, key, text, message):
    text = text.format(secret=CANARY, port=receiver.host.partition(":")[2])
    error = failure_of(target(kind, **{key: text}), alert)
    assert message in str(error) and error.retryable and receiver.requests == []


@pytest.mark.parametrize(
    "reply", [Reply(CANARY.encode(), 500), Reply(b"", 307, {"Location": "/next"}), "reset"]
)
def test_apprise_follows_no_redirect_and_logs_no_url(alert, receiver, target, caplog, reply):
    for library in ("", "apprise", "urllib3"):
        caplog.set_level(logging.DEBUG, library)
    receiver.reply = reply
    assert failure_of(target("apprise"), alert).retryable
    assert len(receiver.requests) == 1 and CANARY not in caplog.text


@pytest.mark.parametrize(("scheme", "field", "limit"), [("mmost", "text", 4000), ("json", "message", 32768)])
def test_apprise_makes_one_message_with_no_markup(alert, receiver, target, scheme, field, limit):
    hostile = with_data(alert, summary=f"{MARKUP} gpu_pool {'x' * 300}", reason=MARKUP, owner=MARKUP)
    target("apprise", apprise=f"{scheme}://{receiver.host}/token").send([hostile] * 40)
    [body] = receiver.bodies
    text = body[field]
    assert len(text) <= limit and text.endswith("warning): see gpufleet events") and "gpu_pool" in text
    assert [sign for sign in ("@", "&#", "<", ">", "](", "*", "`", " _c", "\nBcc") if sign in text] == []


class Smtp(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"220 ready\r\n")
        for command in self.rfile:
            self.server.commands.append(command.upper())
            if command.upper() == b"DATA\r\n":
                self.wfile.write(b"354 go on\r\n")
                text = b"".join(iter(self.rfile.readline, b".\r\n"))
                self.server.mails.append(message_from_bytes(text, policy=policy.default))
            self.wfile.write(b"250 ok\r\n")


def test_apprise_mails_plain_text_to_nobody_else(alert, target):
    with socketserver.TCPServer(("127.0.0.1", 0), Smtp) as server:
        server.commands, server.mails = [], []
        threading.Thread(target=server.handle_request, daemon=True).start()
        url = f"mailto://127.0.0.1:{server.server_address[1]}?from=fleet@example.com&to=ops@example.com"
        target("apprise", apprise=url).send([with_data(alert, summary=MARKUP)])
    [mail] = server.mails
    assert [each for each in server.commands if each.startswith(b"RCPT")] == [
        b"RCPT TO:<OPS@EXAMPLE.COM>\r\n"
    ]
    assert mail["Subject"].startswith("[WARNING]") and "Bcc" not in mail
    assert mail.get_content_type() == "text/plain" and alert.data.console_url in mail.get_content()


def test_a_target_s_library_is_loaded_only_when_it_is_used():
    code = "import sys, gpufleet.delivery.targets, gpufleet.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"apprise", "standardwebhooks", "prometheus_client"}.isdisjoint(loaded)
