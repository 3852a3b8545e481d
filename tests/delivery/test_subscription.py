import tomllib
from pathlib import Path

import pytest

from gpufleet.config import parse_config
from gpufleet.delivery.filter import EventFilter, rule_problems
from gpufleet.errors import ConfigError
from tests.delivery.manual import code_blocks


def subscription(**keys):
    return parse_config({"subscription": [{"name": "ops", **keys}]}, Path()).subscriptions[0]


def test_the_documented_subscriptions_cover_every_target_and_survive_a_round_trip(tmp_path):
    config = parse_config(
        tomllib.loads("\n".join(code_blocks("subscriptions.md", "toml") + code_blocks("targets.md", "toml"))),
        tmp_path,
    )
    assert len({s.target for s in config.subscriptions}) == 10
    assert [problem for s in config.subscriptions for problem in rule_problems(s)] == []
    assert parse_config(config.as_table(), tmp_path) == config


@pytest.mark.parametrize(
    "target",
    [
        {"slack": "secret:chat"},
        {"email": "ops@example.com"},
        {"apprise": "env:CHAT"},
        {"alertmanager": "http://alertmanager:9093"},
    ],
)
def test_people_get_the_alerts_and_what_is_critical_unless_they_say_otherwise(story, target):
    def received(**keys):
        return list(filter(EventFilter.of(subscription(**target, **keys)).matches, story.events))

    expected = [e for e in story.events if e.data.alert_id or e.data.severity == "critical"]
    assert received() == received(min_severity="warning") == expected
    assert received(events="*") == story.events


def test_pagerduty_gets_only_what_is_critical_unless_it_says_otherwise(story):
    def received(**keys):
        return list(filter(EventFilter.of(subscription(pagerduty="env:KEY", **keys)).matches, story.events))

    alerts = [e for e in story.events if e.data.alert_id]
    assert received() == [e for e in story.events if "critical" in (e.data.severity, e.data.alert_severity)]
    assert (
        [e for e in received(min_severity="warning") if e.data.alert_id]
        == received(events="alerts")
        == alerts
    )


def test_programs_get_everything(story):
    assert all(map(EventFilter.of(subscription(webhook="secret:hook")).matches, story.events))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "has no target; give it exactly one of sqs, sns"),
        ({"sqs": "q", "lambda": "f"}, "has sqs and lambda"),
        ({"sqs": "https://sqs.example.com/1/q"}, "must be a queue's ARN"),
        ({"sns": "arn:aws:sns:us-east-1:111122223333:t.fifo"}, "FIFO topic"),
        ({"lambda": "*"}, "a function's name or ARN"),
        ({"email": "a@example.com, b@example.com"}, "put several in a list"),
        ({"slack": "env:A", "signing_key": "env:B"}, "`signing_key` goes only with `webhook`"),
        ({"slack": "env:A", "endpoint": "https://example.com"}, "`endpoint` goes only with `pagerduty`"),
        ({"pagerduty": "env:A", "endpoint": "http://example.com"}, "loopback only"),
        ({"pagerduty": "0123456789abcdef" * 2}, "the secret that holds the routing key"),
        ({"apprise": "tgram://token/chat"}, "the secret that holds the Apprise URL"),
        ({"alertmanager": "alertmanager:9093"}, "must be a URL"),
        ({"alertmanager": "http://alertmanager:9093/#/alerts"}, "must be a base URL"),
        ({"alertmanager": "https://ops:hunter2@alertmanager"}, "user name or password"),
        ({"slak": "secret:chat"}, "did you mean 'slack'"),
        ({"sqs": "q", "name": "on call"}, "letters, digits"),
    ],
)
def test_a_bad_target_is_named(keys, message):
    with pytest.raises(ConfigError, match=message):
        subscription(**keys)


@pytest.mark.parametrize("prefix", ["", "secret:", "env:", "file:"])
def test_an_address_pasted_into_the_config_is_refused_and_not_repeated(prefix):
    with pytest.raises(ConfigError, match="the secret that holds the address") as error:
        subscription(slack=f"{prefix}https://chat.example.com/hunter2")
    assert "hunter2" not in str(error.value)


def test_a_rule_too_long_for_eventbridge_is_a_problem():
    clusters = [f"training-cluster-{number}" for number in range(100)]
    assert (
        rule_problems(subscription(slack="secret:chat", min_severity="warning", clusters=clusters[:60])) == []
    )
    [problem] = rule_problems(subscription(slack="secret:chat", clusters=clusters))
    assert "allows 2,048" in problem
