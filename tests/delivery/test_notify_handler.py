import json
import logging
import ssl
import traceback
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import pytest
from cloudevents.core.bindings.http import HTTPMessage, from_http_event
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from gpufleet.config import parse_config
from gpufleet.errors import GpufleetError
from gpufleet.handlers.notify import Notifier
from gpufleet.handlers.telemetry import reporting_failure
from gpufleet_sim.http import HttpServer, Interrupt, Reply
from gpufleet_sim.world import CANARY

PATH = f"/hooks/{CANARY}/?key={CANARY}"


class Receiver(HttpServer):
    def __init__(self):
        super().__init__()
        self.requests, self.outcome = [], Reply(b"ok")

    def answer(self, request):
        self.requests.append(request)
        raise Interrupt(self.outcome)

    def refusal(self, kind, call):
        return Reply(b"", 500)

    def speak_tls(self, folder):
        """Returns the file of its self-signed certificate."""
        key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=receiver")
        now, day = datetime.now(UTC), timedelta(days=1)
        certificate = (
            x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
            .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False)
            .sign(key, SHA256())
        )
        pem = folder / "receiver.pem"
        private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        pem.write_bytes(certificate.public_bytes(Encoding.PEM) + private)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(pem)
        self._listener.socket = context.wrap_socket(self._listener.socket, server_side=True)
        return pem


@pytest.fixture
def receiver(backplane):
    with Receiver() as server:
        backplane.secrets["hook"] = f"{server.endpoint}{PATH}\n"
        yield server


@pytest.fixture
def alert(story):
    return next(
        e for e in story.published if e["type"] == "gpufleet.cluster.incident" and "aws" in e["source"]
    )


@pytest.fixture
def deliver(alert, tmp_path):
    """The store has never seen the event, as when another store's sync put it on the bus."""

    @reporting_failure("delivery failed")
    def deliver(target, topic=None):
        table = {"name": "it", target: "a@example.com" if topic else "secret:hook"}
        config, routes = parse_config({"subscription": [table]}, tmp_path), {"queue": "its", "topic": topic}
        record = {"eventSourceARN": "arn:its", "body": json.dumps({"source": "gpufleet", "detail": alert})}
        Notifier(config, {"it": routes}, lambda: datetime.now(UTC)).handle({"Records": [record]})

    return deliver


def failure_of(deliver):
    """Everything that Lambda could print about the exception."""
    with pytest.raises(GpufleetError) as error:
        deliver("webhook")
    printed = "".join(traceback.format_exception(error.value))
    assert CANARY not in printed + repr(error.value.__context__)
    return printed


def test_a_webhook_gets_the_cloudevent_as_it_was_published(receiver, deliver, alert):
    deliver("webhook")
    [request] = receiver.requests
    assert (request.method, request.target, json.loads(request.body)) == ("POST", PATH, alert)
    assert from_http_event(HTTPMessage(dict(request.headers), request.body)).get_id() == alert["id"]


def test_slack_gets_a_message_and_the_log_gets_no_address(receiver, deliver, caplog):
    caplog.set_level(logging.INFO)
    deliver("slack")
    [request] = receiver.requests
    assert "&lt;!channel&gt;" in json.loads(request.body)["text"]
    assert "delivered" in caplog.text
    assert CANARY not in repr([vars(record) for record in caplog.records])


def test_a_reply_with_malformed_headers_puts_no_address_in_the_log(receiver, deliver, caplog):
    caplog.set_level(logging.WARNING, "urllib3")
    receiver.outcome = Reply(b"ok", 200, {"Connection": "close", "not a name": "x"})
    deliver("webhook")
    assert len(receiver.requests) == 1 and CANARY not in caplog.text


def test_a_new_address_is_used_at_once(backplane, receiver, deliver):
    deliver("slack")
    backplane.secrets["hook"] = receiver.endpoint
    deliver("slack")
    assert [request.target for request in receiver.requests] == [PATH, "/"]


@pytest.mark.parametrize(
    ("outcome", "message"),
    [
        (Reply(PATH.encode(), 404), "answered HTTP 404"),
        (Reply(b"", 429), "answered HTTP 429"),
        (Reply(b"", 503), "answered HTTP 503"),
        (Reply(b"", 302, {"Location": PATH}), "redirects are not followed"),
        (Reply(b"", 307, {"Location": PATH}), "redirects are not followed"),
        ("reset", "could not be reached"),
    ],
)
def test_an_event_that_was_not_taken_raises_without_the_address(receiver, deliver, outcome, message):
    receiver.outcome = outcome
    assert message in failure_of(deliver)
    assert len(receiver.requests) == 1


@pytest.mark.parametrize(
    ("address", "message"),
    [
        # Reaches the receiver, but by a spelling that the guard takes for another host.
        ("http://127.1:{port}/{key}", "must be one https:// URL"),
        ("http://user:{key}@127.0.0.1:{port}/", "no user name or password"),
        ("http://127.0.0.1:{key}/", "must be one https:// URL"),
        ('{{"url": "http://127.0.0.1:{port}/{key}"}}', "not as JSON"),
        ("http://127.0.0.1:{port}/a b/{key}", "must be one https:// URL"),
    ],
)
def test_an_unsafe_or_broken_address_gets_nothing_and_is_not_repeated(
    backplane, receiver, deliver, address, message
):
    backplane.secrets["hook"] = address.format(port=receiver.endpoint.rpartition(":")[2], key=CANARY)
    assert message in failure_of(deliver)
    assert receiver.requests == []


def test_https_needs_a_trusted_certificate(backplane, receiver, deliver, tmp_path, monkeypatch):
    backplane.secrets["hook"] = backplane.secrets["hook"].replace("http:", "https:")
    certificate = receiver.speak_tls(tmp_path)
    assert "could not be reached: it showed a certificate that is not trusted. Set " in failure_of(deliver)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    deliver("webhook")
    assert len(receiver.requests) == 1


def test_a_missing_secret_is_named(backplane, deliver):
    assert "cannot read the secret hook" in failure_of(deliver)


def test_e_mail_has_a_subject_and_keeps_quotes(moto, inbox, deliver):
    sns = moto("sns")
    topic = sns.create_topic(Name="people")["TopicArn"]
    sns.subscribe(TopicArn=topic, Protocol="sqs", Endpoint=inbox.arn)
    deliver("email", topic)
    [mail] = inbox.bodies()
    assert mail["Subject"].startswith("gpufleet [CRITICAL] Cluster train lost 2 nodes")
    assert '\nReason: Xid 79 "fell off" the bus <!channel>' in mail["Message"]
    with pytest.raises(GpufleetError, match=r"cannot publish to .*-missing: NotFound"):
        deliver("email", f"{topic}-missing")
