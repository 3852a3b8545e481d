"""What `gpufleet policy` prints: each cloud's grants, and those for the store, the bus and the secrets."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpufleet.adapter.source import Source
from gpufleet.clouds import cloud_named
from gpufleet.config import Config
from gpufleet.store.layout import CLEANED_PREFIXES
from gpufleet.store.objects import bucket_and_prefix


class Printout(NamedTuple):
    notes: list[str]
    """For the person, apart from the text that a program reads."""
    text: str


def policies(config: Config, sources: Sequence[Source]) -> dict[str, Printout]:
    """By cloud, and under `store`."""
    found = {}
    for cloud, own in _by_cloud(sources).items():
        notes = [cloud_named(cloud).title]
        if config.store.startswith("s3://"):
            role = f"arn:aws:iam::ACCOUNT:role/{config.deploy.role_name(cloud, 'REGION')}"
            notes.append(f"Deployed to an ACCOUNT and a REGION, it is read by {role}")
        found[cloud] = Printout(notes, cloud_named(cloud).policy(own))
    if statements := _own_statements(config, sources):
        document = json.dumps({"Version": "2012-10-17", "Statement": statements}, indent=2)
        found["store"] = Printout(["The store, bus and secrets, for syncing without the CDK stack"], document)
    return found


def member_templates(config: Config, sources: Sequence[Source]) -> dict[str, Printout]:
    found = {}
    for cloud, own in _by_cloud(sources).items():
        if text := cloud_named(cloud).member_template(own, config.deploy.role_name(cloud, "${HomeRegion}")):
            notes = ["Deploy this to each account and region that gpufleet reads, as a StackSet or a stack"]
            if not config.deploy.forwarders:
                notes.append(
                    "Other accounts' events are refused until `forwarders` under [deploy] names them"
                )
            if any(source.credentials for source in own):
                notes.append(
                    "It makes no role for a source with `credentials`; `gpufleet policy` prints those"
                )
            found[cloud] = Printout(notes, text)
    return found


def _by_cloud(sources: Sequence[Source]) -> dict[str, list[Source]]:
    clouds = dict.fromkeys(source.cloud for source in sources)
    return {cloud: [source for source in sources if source.cloud == cloud] for cloud in clouds}


def _own_statements(config: Config, sources: Sequence[Source]) -> list[dict[str, Any]]:
    store, bus = config.store, config.bus
    grants: list[tuple[list[str], list[str]]] = []
    if store.startswith("s3://"):
        bucket, prefix = bucket_and_prefix(store)
        grants += [
            (["s3:ListBucket"], [f"arn:aws:s3:::{bucket}"]),
            (["s3:GetObject", "s3:PutObject"], [f"arn:aws:s3:::{bucket}/{prefix}*"]),
            (["s3:DeleteObject"], [f"arn:aws:s3:::{bucket}/{prefix}{each}*" for each in CLEANED_PREFIXES]),
        ]
    if bus:
        arn = bus if bus.startswith("arn:") else f"arn:aws:events:*:*:event-bus/{bus}"
        grants.append((["events:DescribeEventBus", "events:PutEvents"], [arn]))
    references = {source.credentials or "" for source in sources}
    references |= {name for each in config.subscriptions if not bus for name in each.references}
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
