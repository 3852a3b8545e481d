"""Turns on `existing_bus` in ministack. Only the bus and its guard are deployed: it has no archives."""

import json
from copy import deepcopy

import boto3
import pytest

from tests.deployed.ministack import ministack
from tests.deployed.tools import ACCOUNT, eventually
from tests.infra.synth import synth

BUS = "FleetBus577F03F6"
RELEASED = {BUS: {"Type": "AWS::Events::EventBus", "Properties": {"Name": "gpufleet"}}}
"""As 0.1.0 deployed it."""


@pytest.fixture(scope="module")
def own_bus(tmp_path_factory):
    return {BUS: synth(tmp_path_factory.mktemp("own")).template["Resources"][BUS]}


@pytest.fixture(scope="module")
def guard(tmp_path_factory):
    stack = synth(tmp_path_factory.mktemp("existing"), deploy={"existing_bus": True})
    return {id: each for id, each in stack.template["Resources"].items() if id.startswith("FleetBus")}


@pytest.fixture
def aws(tmp_path, monkeypatch):
    with ministack(tmp_path) as environment:
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        yield boto3.Session()


@pytest.fixture
def deploy(aws, tmp_path):
    """Returns the stack's final status."""
    cloudformation = aws.client("cloudformation")

    def deploy(resources):
        resources = deepcopy(resources)
        for each in resources.values():
            if each["Type"] == "AWS::Lambda::Function":
                trusted = {"SSL_CERT_FILE": str(tmp_path / "certificate.pem")}
                each["Properties"]["Environment"] = {"Variables": trusted}
            elif each["Type"] == "AWS::IAM::Role":
                # ministack takes this call's `Name` for a rule's, where AWS checks the bus.
                misread = f"arn:aws:events:us-east-1:{ACCOUNT}:rule/default/gpufleet"
                each["Properties"]["Policies"][0]["PolicyDocument"]["Statement"].append(
                    {"Effect": "Allow", "Action": "events:DescribeEventBus", "Resource": misread}
                )
        exists = cloudformation.describe_stacks()["Stacks"]
        (cloudformation.update_stack if exists else cloudformation.create_stack)(
            StackName="gpufleet",
            TemplateBody=json.dumps({"Resources": resources}),
            Capabilities=["CAPABILITY_IAM"],
        )

        def final_status():
            status = cloudformation.describe_stacks(StackName="gpufleet")["Stacks"][0]["StackStatus"]
            return not status.endswith("IN_PROGRESS") and status

        return eventually(final_status, "the deploy")

    return deploy


def has_bus(aws):
    return "gpufleet" in [bus["Name"] for bus in aws.client("events").list_event_buses()["EventBuses"]]


def test_a_released_stack_is_refused_with_the_step_to_take_and_then_keeps_its_bus(
    aws, deploy, own_bus, guard
):
    assert deploy(RELEASED) == "CREATE_COMPLETE"

    assert deploy(guard) == "UPDATE_ROLLBACK_COMPLETE"
    events = aws.client("cloudformation").describe_stack_events(StackName="gpufleet")["StackEvents"]
    reasons = "\n".join(event.get("ResourceStatusReason", "") for event in events)
    assert "Deploy once" in reasons, reasons
    assert has_bus(aws)

    assert deploy(own_bus) == "UPDATE_COMPLETE"
    assert deploy(guard) == "UPDATE_COMPLETE"
    assert has_bus(aws)


def test_a_stack_that_never_had_a_bus_passes_the_guard(deploy, guard):
    assert deploy(guard) == "CREATE_COMPLETE"
