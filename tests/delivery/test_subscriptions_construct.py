import pytest
from cfnlint.api import ManualArgs, lint_file

from gpufleet.config.subscription import Subscription
from gpufleet.delivery.filter import EventFilter
from gpufleet.delivery.targets import ADDRESS_VARIABLE, TARGET_VARIABLE
from gpufleet.errors import ConfigError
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
    "hook": {"webhook": "secret:gpufleet/hook"},
}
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
    [policy] = stack.resources[target_of(stack, name)["RoleArn"].removesuffix(".Arn")]["Properties"][
        "Policies"
    ]
    return policy["PolicyDocument"]["Statement"]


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
        **{n: ("sqs:SendMessage", f"{stack.id(QUEUE, f'To{n}Queue')}.Arn") for n in ("mail", "chat", "hook")},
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


def test_a_notifier_reads_its_own_secret_and_fails_into_the_dead_letters(stack):
    variables = stack.one("AWS::Lambda::Function", "Tochat")["Environment"]["Variables"]
    assert (variables[TARGET_VARIABLE], variables[ADDRESS_VARIABLE]) == ("slack", "secret:gpufleet/slack")
    secret = f"arn:aws:secretsmanager:{OWN}:secret:gpufleet/slack-AbC123"
    readers = [
        n for n in ("mail", "chat", "hook") if stack.may(f"To{n}", "secretsmanager:GetSecretValue", secret)
    ]
    assert readers == ["chat"]
    mapping = stack.one("AWS::Lambda::EventSourceMapping", "Tochat")
    assert (mapping["EventSourceArn"], mapping["BatchSize"]) == (target_of(stack, "chat")["Arn"], 1)
    redrive = stack.one(QUEUE, "TochatQueue")["RedrivePolicy"]
    assert redrive["deadLetterTargetArn"] == target_of(stack, "chat")["DeadLetterConfig"]["Arn"]


def test_e_mail_goes_to_a_topic_that_every_address_is_on(stack):
    topic = stack.id(TOPIC, "Tomail")
    assert stack.one("AWS::Lambda::Function", "Tomail")["Environment"]["Variables"][ADDRESS_VARIABLE] == topic
    assert stack.may("Tomail", "sns:Publish", topic)
    members = stack.all("AWS::SNS::Subscription", "Tomail").values()
    assert [(m["Endpoint"], m["TopicArn"]) for m in members] == [(a, topic) for a in TABLES["mail"]["email"]]


def test_the_notify_bundle_keeps_the_services_that_the_function_calls():
    assert {"secretsmanager", "sns"} <= set(RECIPES["notify"].aws_services)


def test_subscriptions_that_cannot_work_are_refused_before_deploying(tmp_path):
    tables = [{"name": "loop", "bus": "gpufleet"}, {"name": "long", "sqs": "q", "owners": "o" * 2048}]
    with pytest.raises(ConfigError) as error:
        synth(tmp_path, subscription=tables)
    for problem in ("on that bus already", "allows 2,048"):
        assert problem in str(error.value)
