import json
from pathlib import Path

import pytest
from cfnlint.api import ManualArgs, lint_file

from gpufleet.config.subscription import Subscription
from gpufleet.delivery.filter import EventFilter
from gpufleet.errors import ConfigError
from gpufleet.handlers.deployment import ROUTES_VARIABLE
from gpufleet_infra.recipes import RECIPES
from tests.infra.synth import synth

OWN = "us-east-1:111122223333"
THEIRS = "us-east-1:444455556666"
KEY = f"arn:aws:kms:{THEIRS}:key/abc"
TABLES = {
    "newqueue": {"sqs": "events.fifo", "events": "node.*"},
    "samequeue": {"sqs": "events.fifo", "events": "group.*"},
    "oldqueue": {"sqs": f"arn:aws:sqs:{THEIRS}:theirs"},
    "newtopic": {"sns": "events"},
    "oldtopic": {"sns": f"arn:aws:sns:{THEIRS}:theirs"},
    "function": {"lambda": "drain:live"},
    "central": {"bus": "central"},
    "mail": {"email": ["a@example.com", "b@example.com"]},
    "chat": {"slack": "secret:gpufleet/slack", "min_severity": "critical", "owners": "vision"},
    "hook": {"webhook": "secret:gpufleet/hook", "signing_key": "secret:gpufleet/key"},
    "page": {"pagerduty": "secret:gpufleet/page"},
}
SERVED = {"mail": "Notifyemail", "chat": "Notifyslack", "hook": "Notifywebhook", "page": "Notifypagerduty"}
QUEUE, TOPIC = "AWS::SQS::Queue", "AWS::SNS::Topic"


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """Synthesis raises on any cdk-nag finding."""
    tables = [{"name": name, **table} for name, table in TABLES.items()]
    return synth(tmp_path_factory.mktemp("stack"), subscription=tables, deploy={"kms_keys": KEY})


def target_of(stack, name):
    [target] = stack.one("AWS::Events::Rule", f"To{name}")["Targets"]
    return target


def statements_of(stack, name):
    role = target_of(stack, name)["RoleArn"].removesuffix(".Arn")
    attached = [each for each in stack.all("AWS::IAM::Policy").values() if role in each["Roles"]]
    [policy] = stack.resources[role]["Properties"].get("Policies", []) + attached
    return policy["PolicyDocument"]["Statement"]


def routes_of(function):
    return json.loads(function["Environment"]["Variables"][ROUTES_VARIABLE])


def test_the_template_passes_cfn_lint(stack):
    # W3005: CDK repeats dependencies that a reference already implies.
    assert lint_file(stack.path, ManualArgs(ignore_checks=["W3005"])) == []


@pytest.mark.parametrize("name", TABLES)
def test_each_rule_has_its_filter_and_alarmed_dead_letters_that_it_may_write_to(stack, name):
    rule_id = stack.id("AWS::Events::Rule", f"To{name}")
    rule, dead_letters = stack.one("AWS::Events::Rule", rule_id), stack.id(QUEUE, f"To{name}DeadLetters")
    assert rule["EventPattern"] == EventFilter.of(Subscription(name=name, **TABLES[name])).pattern()
    assert rule["EventBusName"] == stack.id("AWS::Events::EventBus")
    assert target_of(stack, name)["DeadLetterConfig"] == {"Arn": f"{dead_letters}.Arn"}
    assert ("RetryPolicy" in target_of(stack, name)) == (name != "central")
    policy = stack.one("AWS::SQS::QueuePolicy", f"To{name}DeadLetters")["PolicyDocument"]
    [allowed] = [statement for statement in policy["Statement"] if statement["Effect"] == "Allow"]
    assert allowed["Condition"] == {"ArnEquals": {"aws:SourceArn": f"{rule_id}.Arn"}}
    alarm = stack.one("AWS::CloudWatch::Alarm", f"Undelivered{name}")
    assert alarm["Dimensions"][0]["Value"] == f"{dead_letters}.QueueName"
    assert alarm["AlarmActions"]


def test_each_role_reaches_its_one_target(stack):
    shared = ("sqs:SendMessage", f"{stack.id(QUEUE, 'Queueeventsfifo')}.Arn")
    expected = {
        "newqueue": shared,
        "samequeue": shared,
        "oldqueue": ("sqs:SendMessage", TABLES["oldqueue"]["sqs"]),
        "newtopic": ("sns:Publish", stack.id(TOPIC, "Topicevents")),
        "oldtopic": ("sns:Publish", TABLES["oldtopic"]["sns"]),
        "function": ("lambda:InvokeFunction", f"arn:aws:lambda:{OWN}:function:drain:live"),
        "central": ("events:PutEvents", f"arn:aws:events:{OWN}:event-bus/central"),
        **{n: ("sqs:SendMessage", f"{stack.id(QUEUE, f'To{n}Queue')}.Arn") for n in SERVED},
    }
    for name in TABLES:
        deliver, *others = statements_of(stack, name)
        assert (deliver["Action"], deliver["Resource"]) == expected[name]
        assert target_of(stack, name)["Arn"] == deliver["Resource"]
        assert [other["Resource"] for other in others] == ([KEY] if name.startswith("old") else [])


def test_no_policy_of_an_existing_queue_or_topic_is_overwritten(stack):
    policies = stack.all("AWS::SQS::QueuePolicy") | stack.all("AWS::SNS::TopicPolicy")
    assert policies and "theirs" not in str(policies)


def test_a_fifo_queue_gets_what_eventbridge_needs(stack):
    queue = stack.one(QUEUE, "Queueeventsfifo")
    assert queue["FifoQueue"] and queue["ContentBasedDeduplication"]
    assert [name for name in TABLES if "SqsParameters" in target_of(stack, name)] == ["newqueue", "samequeue"]


def test_a_function_reads_only_its_own_secrets_and_writes_only_cursors(stack):
    def allowed(action, resource):
        return [name for name, function in SERVED.items() if stack.may(function, action, resource)]

    for secret, reader in {"slack": "chat", "hook": "hook", "key": "hook", "page": "page"}.items():
        arn = f"arn:aws:secretsmanager:{OWN}:secret:gpufleet/{secret}-AbC123"
        assert allowed("secretsmanager:GetSecretValue", arn) == [reader]
    store = "arn:aws:s3:::fleet-bucket/fleet"
    assert allowed("s3:PutObject", f"{store}/cursors/aws/1/r/x.json") == ["mail", "chat", "page"]
    assert allowed("s3:GetObject", f"{store}/silences.json") == ["mail", "chat", "page"]
    assert allowed("s3:PutObject", f"{store}/heads/aws/1/r.json") == []
    assert allowed("sns:Publish", stack.id(TOPIC, "Tomail")) == ["mail"]


@pytest.mark.parametrize("name", SERVED)
def test_a_function_knows_its_queue_which_fails_into_the_dead_letters(stack, name):
    queue = stack.id(QUEUE, f"To{name}Queue")
    assert routes_of(stack.one("AWS::Lambda::Function", SERVED[name]))[name]["queue"] == f"{queue}.QueueName"
    assert [table["name"] for table in stack.config(SERVED[name])["subscription"]] == [name]
    mapping = stack.one("AWS::Lambda::EventSourceMapping", SERVED[name])
    assert (mapping["EventSourceArn"], mapping["BatchSize"]) == (target_of(stack, name)["Arn"], 1)
    redrive = stack.one(QUEUE, queue)["RedrivePolicy"]
    assert redrive["deadLetterTargetArn"] == target_of(stack, name)["DeadLetterConfig"]["Arn"]
    assert len(stack.all("AWS::Events::Rule", f"{SERVED[name]}Tick")) == (name != "hook")


def test_e_mail_goes_to_a_topic_that_every_address_is_on(stack):
    topic = stack.id(TOPIC, "Tomail")
    assert routes_of(stack.one("AWS::Lambda::Function", SERVED["mail"]))["mail"]["topic"] == topic
    members = stack.all("AWS::SNS::Subscription", "Tomail").values()
    assert [(m["Endpoint"], m["TopicArn"]) for m in members] == [(a, topic) for a in TABLES["mail"]["email"]]


def test_the_alarms_reach_those_who_get_the_whole_fleets_alerts(stack):
    functions = {name: stack.id("AWS::Lambda::Function", function) for name, function in SERVED.items()}
    members = stack.all("AWS::SNS::Subscription").values()
    hearers = {each["Endpoint"] for each in members if each["TopicArn"] == stack.id(TOPIC, "Alarms")}
    assert hearers == {f"{functions[name]}.Arn" for name in ("mail", "page")}
    assert routes_of(stack.one("AWS::Lambda::Function", functions["page"]))["page"]["alarms"]


def test_an_upgrade_keeps_every_queue_and_topic_of_a_released_stack(stack):
    """The file has their logical ids, as 0.1.0 synthesized them for its kinds of target in `TABLES`."""
    released = Path(__file__).with_name("released_queues_and_topics.txt").read_text().split()
    assert len(released) > 15 and set(released) <= {*stack.all(QUEUE), *stack.all(TOPIC)}


def test_only_the_bundle_of_a_target_has_its_library():
    for library, bundle in (("apprise==", "apprise"), ("standardwebhooks==", "webhook")):
        assert [name for name, recipe in RECIPES.items() if library in recipe.pins.read_text()] == [bundle]


def test_subscriptions_that_cannot_work_are_refused_before_deploying(tmp_path):
    tables = [{"name": "loop", "bus": "gpufleet"}, {"name": "long", "sqs": "q", "owners": "o" * 2048}]
    tables.append({"name": "local", "slack": "env:SLACK"})
    with pytest.raises(ConfigError) as error:
        synth(tmp_path, subscription=tables)
    for problem in ("on that bus already", "allows 2,048", "reads no env:"):
        assert problem in str(error.value)
