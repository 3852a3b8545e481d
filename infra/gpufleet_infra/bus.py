"""The event bus: a new one with its archive, which both outlive the stack, or one that exists."""

from pathlib import Path

from aws_cdk import Aws, CfnResource, Duration, RemovalPolicy, Stack
from aws_cdk import aws_events as events
from aws_cdk import aws_iam as iam
from aws_cdk import aws_lambda as lambda_
from constructs import Construct, IConstruct

from gpufleet.config import Config
from gpufleet_infra import bus_guard
from gpufleet_infra.nag import acknowledge
from gpufleet_infra.runtime import PYTHON_VERSION
from gpufleet_schemas.events import EVENT_SOURCE

_ID = "Bus"
_ARCHIVE_DAYS = 90


def event_bus(scope: Construct, config: Config) -> events.IEventBus:
    name = str(config.bus)
    if not config.deploy.existing_bus:
        return _new_bus(scope, name)
    _add_guard(scope)
    if name.startswith("arn:"):
        return events.EventBus.from_event_bus_arn(scope, _ID, name)
    return events.EventBus.from_event_bus_name(scope, _ID, name)


def _new_bus(scope: Construct, name: str) -> events.EventBus:
    bus = events.EventBus(scope, _ID, event_bus_name=name, description=bus_guard.RETAINED)
    archive = bus.archive(
        "Archive",
        event_pattern=events.EventPattern(source=[EVENT_SOURCE]),
        retention=Duration.days(_ARCHIVE_DAYS),
    )
    # CDK writes an empty key, which some regions refuse.
    _resource_of(archive).add_property_deletion_override("KmsKeyIdentifier")
    # Turning on `existing_bus` takes both out of the template, which must not delete them.
    for each in (bus, archive):
        _resource_of(each).apply_removal_policy(RemovalPolicy.RETAIN_ON_UPDATE_OR_DELETE)
    return bus


def _add_guard(scope: Construct) -> None:
    # Only CDK can say which logical id a bus in this place has, so one is made and taken out again.
    logical_id = Stack.of(scope).resolve(_resource_of(events.EventBus(scope, _ID)).logical_id)
    scope.node.try_remove_child(_ID)

    guard = Construct(scope, "BusGuard")
    buses = f"arn:{Aws.PARTITION}:events:{Aws.REGION}:{Aws.ACCOUNT_ID}:event-bus/*"
    statements = [
        iam.PolicyStatement(actions=["cloudformation:DescribeStackResource"], resources=[Aws.STACK_ID]),
        iam.PolicyStatement(actions=["events:DescribeEventBus"], resources=[buses]),
    ]
    function = lambda_.Function(
        guard,
        "Function",
        code=lambda_.Code.from_inline(Path(bus_guard.__file__).read_text(encoding="utf-8")),
        handler="index.handler",
        runtime=lambda_.Runtime(
            f"python{PYTHON_VERSION}", lambda_.RuntimeFamily.PYTHON, supports_inline_code=True
        ),
        role=iam.Role(
            guard,
            "Role",
            assumed_by=iam.ServicePrincipal("lambda.amazonaws.com"),
            inline_policies={"Look": iam.PolicyDocument(statements=statements)},
        ),
        timeout=Duration.minutes(1),
    )
    CfnResource(
        guard,
        "Check",
        type="AWS::CloudFormation::CustomResource",
        properties={"ServiceToken": function.function_arn, "ServiceTimeout": 300, "BusLogicalId": logical_id},
    )
    acknowledge(guard, f"IAM5[Resource::{buses}]", "Only the deployed stack knows the name of its bus.")
    acknowledge(guard, "L1", "It runs on the same Python as the other functions.")


def _resource_of(construct: IConstruct) -> CfnResource:
    resource = construct.node.default_child
    assert isinstance(resource, CfnResource)
    return resource
