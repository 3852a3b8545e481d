"""What a function may do, one exact statement at a time."""

from collections.abc import Iterable, Sequence
from typing import Any

from aws_cdk import Aws
from aws_cdk import aws_iam as iam

from gpufleet.access.policy import secret_arns
from gpufleet.store.objects import bucket_and_prefix
from gpufleet_infra.function import FleetFunction
from gpufleet_infra.nag import acknowledge


def grant_statement(function: FleetFunction, statement: dict[str, Any], wildcard_reason: str) -> None:
    """Add an IAM statement in its JSON form. The reason answers cdk-nag for each `*` in its resources."""
    parsed = iam.PolicyStatement.from_json(statement)
    function.role.add_to_policy(parsed)
    for resource in parsed.resources:
        if "*" in resource:
            acknowledge(function, f"IAM5[Resource::{resource}]", wildcard_reason)


def grant_store(
    function: FleetFunction,
    *,
    read: Sequence[str] = (),
    write: Sequence[str] = (),
    delete: Sequence[str] = (),
) -> None:
    """Each is a list of key prefixes within the store, such as `heads/aws/`. None implies another."""
    bucket, root = bucket_and_prefix(function.config.store)
    arn = f"arn:{Aws.PARTITION}:s3:::{bucket}"
    for action, prefixes in (("s3:GetObject", read), ("s3:PutObject", write), ("s3:DeleteObject", delete)):
        if prefixes:
            statement = {"Action": action, "Resource": [f"{arn}/{root}{prefix}*" for prefix in prefixes]}
            grant_statement(function, statement, "Keys are made at run time, under this prefix only.")
    # With no condition: S3 tells "missing" from "denied" only to a caller that may list the bucket.
    function.role.add_to_policy(iam.PolicyStatement(actions=["s3:ListBucket"], resources=[arn]))
    _grant_keys(function, "s3", ["kms:Decrypt", *(["kms:GenerateDataKey"] if write else [])])


def grant_secrets(function: FleetFunction, names_or_arns: Iterable[str]) -> None:
    own = f"arn:{Aws.PARTITION}:secretsmanager:{Aws.REGION}:{Aws.ACCOUNT_ID}:secret:"
    secrets = sorted(set(names_or_arns))
    for secret in secrets:
        arns = secret_arns(secret, own)
        function.role.add_to_policy(
            iam.PolicyStatement(actions=["secretsmanager:GetSecretValue"], resources=arns)
        )
    if secrets:
        _grant_keys(function, "secretsmanager", ["kms:Decrypt"])


def _grant_keys(function: FleetFunction, service: str, actions: list[str]) -> None:
    if keys := list(function.config.deploy.kms_keys):
        through = {"StringLike": {"kms:ViaService": f"{service}.*.amazonaws.com"}}
        function.role.add_to_policy(iam.PolicyStatement(actions=actions, resources=keys, conditions=through))
