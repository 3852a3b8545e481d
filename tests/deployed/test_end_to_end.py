"""`cdk deploy` into ministack, whose Lambda runs the real bundles against the simulated clouds."""

import json
import os
import shutil
import sys
from copy import deepcopy
from datetime import UTC, datetime

import boto3
import pytest

from gpufleet import Fleet
from gpufleet_sim.aws.life import Life
from tests.deployed.ministack import ministack
from tests.deployed.tools import ACCOUNT, eventually, run
from tests.handlers.queued_backplane import hyperpod_event
from tests.infra.synth import CLOUDS, listed
from tests.support.peers import alarm_message

NOT_EMULATED = ("AWS::Events::Archive",)
PAGER_TRIES = 3
DESCRIBE_BUS = "events:DescribeEventBus"


def for_ministack(template):
    resources = {id: r for id, r in deepcopy(template)["Resources"].items() if r["Type"] not in NOT_EMULATED}
    for policy in (r for r in resources.values() if r["Type"] == "AWS::IAM::Policy"):
        statements = policy["Properties"]["PolicyDocument"]["Statement"]
        if any(DESCRIBE_BUS in listed(statement["Action"]) for statement in statements):
            # ministack takes this call's `Name` for a rule's, where AWS checks the bus.
            misread = f"arn:aws:events:us-east-1:{ACCOUNT}:rule/default/gpufleet"
            statements.append({"Effect": "Allow", "Action": DESCRIBE_BUS, "Resource": misread})
    for id, resource in resources.items():
        if "Topager" in id and "RedrivePolicy" in (queue := resource["Properties"]):
            # An hour of tries, in seconds.
            queue["VisibilityTimeout"], queue["RedrivePolicy"]["maxReceiveCount"] = 5, PAGER_TRIES
    return template | {"Resources": resources}


@pytest.fixture
def deployed(cdk, runnable, secrets, tmp_path, monkeypatch):
    assembly = shutil.copytree(runnable.folder, tmp_path / "cdk.out", copy_function=os.link)
    (assembly / runnable.path.name).unlink()
    (assembly / runnable.path.name).write_text(json.dumps(for_ministack(runnable.template)))
    with ministack(tmp_path) as environment:
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        aws = boto3.Session()
        for name, text in secrets.items():
            aws.client("secretsmanager").create_secret(Name=name, SecretString=text)
        cdk("bootstrap", "--app", assembly, **environment)
        cdk("deploy", "--app", assembly, "--require-approval", "never", **environment)
        yield aws


class Inbox:
    """The queue that the config's subscription made."""

    def __init__(self, aws):
        self._sqs = aws.client("sqs")
        self._url = self._sqs.get_queue_url(QueueName="inbox")["QueueUrl"]

    def next(self, count, seconds=60):
        """(name, cloud) of the next events, sorted."""
        found = []

        def receive():
            for message in self._sqs.receive_message(QueueUrl=self._url).get("Messages", []):
                self._sqs.delete_message(QueueUrl=self._url, ReceiptHandle=message["ReceiptHandle"])
                event = json.loads(message["Body"])
                found.append((event["detail-type"], event["detail"]["source"].split("/")[0]))
            return len(found) >= count

        eventually(receive, f"{count} events", seconds)
        return sorted(found)


def send(aws, target, body):
    sqs = aws.client("sqs")
    url = sqs.get_queue_url(QueueName=target["Arn"].rpartition(":")[2])["QueueUrl"]
    sqs.send_message(QueueUrl=url, MessageBody=body, MessageGroupId=target["SqsParameters"]["MessageGroupId"])


def stop_schedules(aws):
    """Returns their targets."""
    scheduler, targets = aws.client("scheduler"), []
    for schedule in scheduler.list_schedules()["Schedules"]:
        targets.append(scheduler.get_schedule(Name=schedule["Name"])["Target"])
        scheduler.delete_schedule(Name=schedule["Name"])
    return targets


def deliver_as_sagemaker_would(aws, event):
    """Only AWS may put its own events, so match the deployed rule and hand the event to its target."""
    events, body = aws.client("events"), json.dumps(event)
    [rule] = (rule for rule in events.list_rules()["Rules"] if rule.get("EventPattern"))
    assert events.test_event_pattern(EventPattern=rule["EventPattern"], Event=body)["Result"]
    [target] = events.list_targets_by_rule(Rule=rule["Name"])["Targets"]
    send(aws, target, body)


def pages_through_a_refusal(aws, peers, life, inbox):
    """A node has failed. Another does too, while PagerDuty refuses."""
    sqs, functions = aws.client("sqs"), aws.client("lambda")
    [dead_letters] = (url for url in sqs.list_queues()["QueueUrls"] if "TopagerDeadLetters" in url)
    [pager] = (
        f["FunctionName"] for f in functions.list_functions()["Functions"] if "pagerduty" in f["FunctionName"]
    )

    def pages_about(node, bodies):
        return [body for body in bodies["pager"] if node.instance_id in str(body)]

    _, first, second = life.cluster.nodes
    [page] = eventually(lambda: pages_about(first, peers.taken), "a page")
    assert (page["event_action"], page["routing_key"]) == ("trigger", "made-up-routing-key")
    eventually(lambda: first.instance_id in str(peers.taken["chat"]), "a chat message")

    peers.faults["pager"] = 503
    life.world.now = datetime.now(UTC)
    deliver_as_sagemaker_would(aws, life.health_event(second, reason="Xid 48"))
    assert inbox.next(1) == [("node.failed", "aws")]
    [letter] = eventually(
        lambda: sqs.receive_message(QueueUrl=dead_letters).get("Messages"), "a dead letter", 120
    )
    assert json.loads(letter["Body"])["detail"]["data"]["instance_id"] == second.instance_id
    assert len(pages_about(second, peers.offered)) >= PAGER_TRIES and not pages_about(second, peers.taken)

    peers.faults.clear()
    assert "FunctionError" not in functions.invoke(FunctionName=pager, Payload="{}")
    assert len(pages_about(first, peers.taken)) == len(pages_about(second, peers.taken)) == 1


def test_the_deployed_stack_syncs_on_schedule_and_on_an_event_and_the_cli_reads_it(
    deployed, clouds, peers, config_file
):
    inbox, world = Inbox(deployed), clouds["aws"].world
    assert inbox.next(len(CLOUDS), seconds=180) == [("sync.baseline", cloud) for cloud in CLOUDS]
    schedules = stop_schedules(deployed)

    for cluster in world.clusters:
        world.resize(cluster, 3)
    for target in schedules:
        send(deployed, target, target["Input"].replace("<aws.scheduler.scheduled-time>", "later"))
    assert inbox.next(len(CLOUDS)) == [("node.added", cloud) for cloud in CLOUDS]

    [hyperpod] = (cluster for cluster in world.clusters if cluster.cloud == "aws")
    life, (rebooting, faulty, _) = Life(world, hyperpod), hyperpod.nodes
    life.start_repair(rebooting)
    deliver_as_sagemaker_would(deployed, hyperpod_event(account=ACCOUNT))
    assert inbox.next(1) == [("node.changed", "aws")]

    # The API still says Running, so this can only come through the function's own write to `evidence/`.
    world.now = datetime.now(UTC)
    deliver_as_sagemaker_would(deployed, life.health_event(faulty, reason="Xid 79"))
    assert inbox.next(1) == [("node.failed", "aws")]
    [posted] = eventually(lambda: peers.drain("hook"), "a post")
    assert (posted["type"], posted["data"]["instance_id"], posted["data"]["reason"]) == (
        "gpufleet.node.failed",
        faulty.instance_id,
        "Xid 79 (repair action: Replace)",
    )

    stored = deployed.client("s3").list_objects_v2(Bucket="fleet-bucket", Prefix="fleet/snapshots/")
    snapshots = {head.chain.snapshot for head in Fleet.load(config_file).ledger.heads()}
    assert len(snapshots) == len(CLOUDS) and snapshots < {
        o["Key"].removeprefix("fleet/") for o in stored["Contents"]
    }
    nodes = json.loads(run(sys.executable, "-m", "gpufleet", "nodes", "--config", config_file, "-o", "json"))
    assert sorted(node["cloud"] for node in nodes) == sorted(CLOUDS * 3)
    assert [node["cloud"] for node in nodes if node["state"] == "failed"] == ["aws"]

    pages_through_a_refusal(deployed, peers, life, inbox)

    sns = deployed.client("sns")
    [alarms] = (each["TopicArn"] for each in sns.list_topics()["Topics"] if "Alarms" in each["TopicArn"])
    sns.publish(TopicArn=alarms, Message=alarm_message("OK", "ALARM"))
    eventually(
        lambda: all("dispatched no tick" in str(peers.taken[n]) for n in ("chat", "pager")), "the alarm"
    )

    functions = [each["FunctionName"] for each in deployed.client("lambda").list_functions()["Functions"]]
    [compactor] = (name for name in functions if "Compactor" in name)
    reply = json.load(deployed.client("lambda").invoke(FunctionName=compactor, Payload="{}")["Payload"])
    assert reply.get("outcome") == "current", reply
