"""The IAM policy that a sync needs in gpufleet's own account: its store, bus and secrets."""

from collections.abc import Sequence
from typing import Any

from gpufleet.adapter.source import Source
from gpufleet.store.objects import bucket_and_prefix


def own_statements(store: str, bus: str | None, sources: Sequence[Source]) -> list[dict[str, Any]]:
    grants: list[tuple[list[str], list[str]]] = []
    if store.startswith("s3://"):
        bucket, prefix = bucket_and_prefix(store)
        grants += [
            (["s3:ListBucket"], [f"arn:aws:s3:::{bucket}"]),
            (["s3:GetObject", "s3:PutObject"], [f"arn:aws:s3:::{bucket}/{prefix}*"]),
        ]
    if bus:
        arn = bus if bus.startswith("arn:") else f"arn:aws:events:*:*:event-bus/{bus}"
        grants.append((["events:DescribeEventBus", "events:PutEvents"], [arn]))
    references = {source.credentials or "" for source in sources}
    secrets = sorted(name.removeprefix("secret:") for name in references if name.startswith("secret:"))
    if secrets:
        arns = [
            arn for secret in secrets for arn in secret_arns(secret, "arn:aws:secretsmanager:*:*:secret:")
        ]
        grants.append((["secretsmanager:GetSecretValue"], arns))
    return [{"Effect": "Allow", "Action": actions, "Resource": resources} for actions, resources in grants]


def secret_arns(name_or_arn: str, prefix: str) -> list[str]:
    """A secret's ARN ends in six random characters, which a configured ARN may or may not include."""
    if name_or_arn.startswith("arn:"):
        return [name_or_arn, f"{name_or_arn}-??????"]
    return [f"{prefix}{name_or_arn}-??????"]
