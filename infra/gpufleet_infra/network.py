"""Puts a function in the subnets that `[deploy]` names, so that it can reach a private endpoint."""

from aws_cdk import aws_iam as iam
from aws_cdk import aws_lambda as lambda_

from gpufleet_infra.function import FleetFunction
from gpufleet_infra.grants import grant_statement

_INTERFACE_ACTIONS = [
    "ec2:AssignPrivateIpAddresses",
    "ec2:CreateNetworkInterface",
    "ec2:DeleteNetworkInterface",
    "ec2:DescribeNetworkInterfaces",
    "ec2:DescribeSubnets",
    "ec2:UnassignPrivateIpAddresses",
]


def join_subnets(worker: FleetFunction) -> None:
    deploy, resource = worker.config.deploy, worker.function.node.default_child
    # CDK's own way needs the VPC's id and zones, which Lambda does not.
    assert isinstance(resource, lambda_.CfnFunction)
    resource.vpc_config = lambda_.CfnFunction.VpcConfigProperty(
        subnet_ids=list(deploy.subnets), security_group_ids=list(deploy.security_groups)
    )
    statement = {"Action": _INTERFACE_ACTIONS, "Resource": "*"}
    grant_statement(worker, statement, "Lambda requires these on all resources to manage its interfaces.")
    # Only calls from the function's own code carry this key, so Lambda itself keeps the grant.
    from_the_code = {"Null": {"lambda:SourceFunctionArn": "false"}}
    worker.role.add_to_policy(
        iam.PolicyStatement(
            effect=iam.Effect.DENY, actions=_INTERFACE_ACTIONS, resources=["*"], conditions=from_the_code
        )
    )
