import html
import re

import pytest

from gpufleet.delivery.filter import EventFilter, sample_event
from gpufleet.delivery.render import chat_message, email, slack_message
from tests.delivery.story import HOSTILE


def first(story, name):
    return next(event for event in story.events if event.name == name and event.data.cloud == "aws")


def with_data(event, **data):
    return event.model_copy(update={"data": event.data.model_copy(update=data)})


def texts(message, type):
    return [block["text"]["text"] for block in message["blocks"] if block["text"]["type"] == type]


def test_an_alert_needs_no_second_look_up_and_its_resolution_says_so(story):
    alert, resolution = first(story, "cluster.incident"), first(story, "cluster.incident_resolved")
    subject, body = email([alert])
    assert subject.startswith("gpufleet [CRITICAL] Cluster train lost 2 nodes (16 GPUs)")
    machines = [part for i in alert.data.incidents for part in (i.instance_id, i.private_ip)]
    for fact in ("aws 111122223333 us-east-1", "workers (2 of 4 ready)", "vision", "16 H100", *machines):
        assert fact in body
    assert body.endswith(alert.data.console_url)
    subject, body = email([resolution])
    assert subject.startswith("gpufleet [RESOLVED]")
    assert alert.data.alert_id in body and body.count("back after 35 min") == 2


def test_a_test_event_is_labelled(story):
    sample = sample_event(EventFilter(min_severity="critical"), story.events[0].time)
    assert slack_message([sample])["text"].startswith("TEST: ")


def test_markup_from_a_cloud_reaches_slack_as_plain_text(story):
    event = with_data(first(story, "cluster.incident"), cluster_name=HOSTILE, owner=HOSTILE)
    message = slack_message([event])
    plain = [message["text"], *texts(message, "plain_text")]
    assert not set("".join(plain)) & set("<>")
    assert f"Cluster: {' '.join(HOSTILE.split())}" in html.unescape("\n".join(plain)).splitlines()
    assert message["mrkdwn"] is False
    assert texts(message, "mrkdwn") == [f"<{html.escape(event.data.console_url)}|Open the console>"]


@pytest.mark.parametrize(
    ("url", "links"),
    [
        ("https://example.com/a|b><!here>", ["<https://example.com/a%7Cb%3E%3C%21here%3E|Open the console>"]),
        ("!channel", []),
        ("https://example.com/" + "x" * 3000, []),
    ],
    ids=["markup", "no address", "too long"],
)
def test_a_console_link_cannot_break_out(story, url, links):
    assert texts(slack_message([with_data(story.events[0], console_url=url)]), "mrkdwn") == links


@pytest.mark.parametrize(
    "text", ["&" * 9000, "a<" * 9000, "é\r\nBcc: x\x00\u2028" * 900], ids=["&", "<", "breaks"]
)
def test_long_text_stays_within_the_limits_of_slack_and_sns(story, text):
    alert = first(story, "cluster.incident")
    incidents = (alert.data.incidents[0].model_copy(update={"reason": text}),) * 2000
    event = with_data(alert, summary=text, reason=text, owner=text, cluster_name=text, incidents=incidents)
    for block in texts(slack_message([event]), "plain_text"):
        assert len(block) <= 3000
        assert not re.search("&(?!amp;|lt;|gt;)", block)
    subject, body = email([event])
    assert len(subject) < 100 and subject.isprintable()
    assert len(body.encode()) < 256 * 1024 and "and more" in body


def test_every_event_renders_with_no_empty_block_or_unknown_value(story):
    for event in story.events:
        assert all(texts(slack_message([event]), "plain_text"))
        assert "None" not in "\n".join(email([event]).body.split("\n\n")[1:])


def test_a_sync_s_events_are_one_message_worst_first(story):
    warning = with_data(first(story, "cluster.incident"), severity="warning")
    resolution = first(story, "cluster.incident_resolved")
    small, large = (
        with_data(warning, severity="critical", summary=f"{n} down", gpus_affected=n) for n in (8, 64)
    )
    subject, body = email([resolution, warning, small, large])
    title, *headlines = re.findall(r"(?m)^\[.*", body)
    assert title == "[CRITICAL] 4 events in aws/111122223333/us-east-1: 2 critical, 1 warning, 1 resolved"
    assert subject == f"gpufleet {title}"
    assert headlines[:2] == ["[CRITICAL] 64 down", "[CRITICAL] 8 down"]
    assert [each.split()[0] for each in headlines[2:]] == ["[WARNING]", "[RESOLVED]"]


@pytest.mark.parametrize("text", ["short", "&" * 600, "\N{FIRE}" * 600], ids=["short", "&", "wide"])
def test_a_storm_fits_each_service_and_counts_what_is_left_out(story, text):
    event = with_data(
        first(story, "cluster.incident"), severity="warning", summary=text, reason=text, owner=text
    )
    storm = [event] * 499 + [with_data(event, severity="critical")]
    slack, mail = slack_message(storm), email(storm).body
    in_slack = "\n".join(block["text"]["text"] for block in slack["blocks"])
    in_chat = "\n".join(chat_message(storm, lambda title, body: len(title + body) <= 1000))
    assert len(slack["blocks"]) <= 50 and len(in_slack) < 12_100
    assert len(mail.encode()) < 256 * 1024 and len(in_chat) <= 1001
    for told in (in_slack, mail, in_chat):
        _, *named = re.findall(r"(?m)^\[(\w+)\]", told)
        left_out = 500 - len(named)
        assert named[0] == "CRITICAL" and f"and {left_out} more ({left_out} warning)" in told


def test_a_text_message_gets_the_headline(story):
    event = with_data(first(story, "cluster.incident"), severity="warning", summary="down " * 100)
    title, body = chat_message([event], lambda title, body: len(title + body) <= 160)
    assert (title, len(body)) == ("", 160) and body.startswith("[WARNING] down")
