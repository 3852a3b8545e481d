"""Every call made to AWS, and the IAM policies that follow from them."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from gpufleet.adapter.caller import Operation
from gpufleet.clouds.aws.source import EC2_KINDS, HYPERPOD, AwsSource
from gpufleet.model.kinds import RESERVATION

Statement = dict[str, Any]

DESCRIBED_DETAILS = (
    "availability_zone_id",
    "private_primary_ipv6",
    "capacity_type",
    "threads_per_core",
    "desired_image_id",
    "desired_image_release_version",
    "life_cycle_config",
    "instance_storage_configs",
    "override_vpc_config",
    "network_interface",
    "kubernetes_config",
)


def _sagemaker(name: str, *supplies: str) -> Operation:
    return Operation(name, f"sagemaker:{name}", supplies)


GET_CALLER_IDENTITY = Operation("GetCallerIdentity", "sts:GetCallerIdentity")
ASSUME_ROLE = Operation("AssumeRole", "sts:AssumeRole")
LIST_ACCOUNTS = Operation("ListAccounts", "organizations:ListAccounts", discovery=True)
LIST_CLUSTERS = _sagemaker("ListClusters")
DESCRIBE_CLUSTER = _sagemaker("DescribeCluster")
LIST_NODES = _sagemaker("ListClusterNodes")
LIST_TAGS = _sagemaker("ListTags", "labels")
DESCRIBE_NODE = _sagemaker(
    "DescribeClusterNode",
    *("zone", "private_ip", "hostname", "image_id", "labels"),
    *(f"details.{name}" for name in DESCRIBED_DETAILS),
)
LIST_PLANS = Operation(
    "ListTrainingPlans",
    "sagemaker:ListTrainingPlans",
    ("reservations", "capacity_ends_at", "details.training_plan"),
    blind_spot="training plans and their ends cannot be seen",
)
LIST_ULTRA_SERVERS = _sagemaker("ListUltraServersByReservedCapacity", "details.ultra_servers")
DESCRIBE_INSTANCES = Operation("DescribeInstances", "ec2:DescribeInstances")
DESCRIBE_STATUS = Operation(
    "DescribeInstanceStatus",
    "ec2:DescribeInstanceStatus",
    ("maintenance_at", "details.impairment"),
    blind_spot="faults and scheduled events of EC2 instances cannot be seen",
)
DESCRIBE_SCALING_GROUPS = Operation(
    "DescribeAutoScalingGroups",
    "autoscaling:DescribeAutoScalingGroups",
    (
        *("desired_nodes", "max_nodes", "details.in_standby"),
        *("details.auto_scaling_groups", "details.launch_template_versions"),
    ),
    blind_spot="nodes that an Auto Scaling group lacks cannot be seen",
)
DESCRIBE_RESERVATIONS = Operation(
    "DescribeCapacityReservations",
    "ec2:DescribeCapacityReservations",
    ("reservations", "capacity_ends_at"),
    blind_spot="capacity reservations and the ends of Capacity Blocks cannot be seen",
)

# By the type of resource that IAM can limit them to.
_READS: dict[str | None, tuple[Operation, ...]] = {
    None: (LIST_CLUSTERS, LIST_PLANS),
    "cluster": (DESCRIBE_CLUSTER, LIST_NODES, DESCRIBE_NODE, LIST_TAGS),
    "reserved-capacity": (LIST_ULTRA_SERVERS,),
}
_HYPERPOD_READS = tuple(each for same in _READS.values() for each in same)
# IAM cannot limit these to any resource.
_EC2_READS = (DESCRIBE_INSTANCES, DESCRIBE_STATUS, DESCRIBE_SCALING_GROUPS, DESCRIBE_RESERVATIONS)
OPERATIONS = (GET_CALLER_IDENTITY, ASSUME_ROLE, LIST_ACCOUNTS, *_HYPERPOD_READS, *_EC2_READS)

# A role's inline policies may hold 10,240 characters in all.
_MAX_NAMED_ACCOUNTS = 20
_MAX_NAMED_REGIONS = 5


def operations_of(source: AwsSource) -> tuple[Operation, ...]:
    made = {
        GET_CALLER_IDENTITY: not (source.role and (source.named_accounts or source.organization)),
        ASSUME_ROLE: bool(source.role),
        LIST_ACCOUNTS: source.organization,
        **dict.fromkeys(_HYPERPOD_READS, source.reads(HYPERPOD)),
        **dict.fromkeys(_EC2_READS, source.reads(*EC2_KINDS)),
        LIST_PLANS: source.reads(HYPERPOD, RESERVATION),
        DESCRIBE_RESERVATIONS: source.reads(*EC2_KINDS, RESERVATION),
    }
    return tuple(operation for operation in OPERATIONS if made.get(operation, True))


def _allow(operations: Iterable[Operation], resources: Iterable[str], **rest: Any) -> Statement:
    return {
        "Effect": "Allow",
        "Action": [each.grant for each in operations],
        "Resource": list(resources),
        **rest,
    }


def _reads(source: AwsSource) -> list[Statement]:
    made, statements = operations_of(source), []

    def allow(operations: Iterable[Operation], resources: list[str], regions: list[str]) -> None:
        if wanted := [each for each in operations if each in made]:
            limit = {"Condition": {"StringEquals": {"aws:RequestedRegion": regions}}} if regions else {}
            statements.append(_allow(wanted, resources, **limit))

    regions = sorted(source.hyperpod_regions)
    in_arns = regions if len(regions) <= _MAX_NAMED_REGIONS else ["*"]
    for kind, operations in _READS.items():
        arns = [f"arn:{source.partition}:sagemaker:{region}:*:{kind}/*" for region in in_arns]
        allow(operations, arns if kind else ["*"], regions)
    allow(_EC2_READS, ["*"], [] if source.all_regions else regions)
    return statements


def caller_statements(source: AwsSource) -> list[Statement]:
    """What the source's own credentials need. GetCallerIdentity needs no grant."""
    if not source.role:
        return _reads(source)
    named = source.named_accounts
    accounts = named if 0 < len(named) <= _MAX_NAMED_ACCOUNTS else ("*",)
    roles = {*map(source.role_in, accounts), source.organization_role}
    statements = [_allow([ASSUME_ROLE], sorted(filter(None, roles)))]
    if source.organization and not source.organization_role:
        statements.append(_allow([LIST_ACCOUNTS], ["*"]))
    return statements


def assumed_roles(source: AwsSource) -> list[tuple[str, list[Statement]]]:
    """The name or ARN of each role that the source assumes, and what that role must be allowed."""
    roles = ((source.role, _reads(source)), (source.organization_role, [_allow([LIST_ACCOUNTS], ["*"])]))
    return [(role, statements) for role, statements in roles if role]


def trust(source: AwsSource, account_root: object, callers: object) -> Statement:
    """The caller is a condition: IAM refuses a principal that does not exist, and forgets a deleted one."""
    condition: dict[str, object] = {"ArnEquals": {"aws:PrincipalArn": callers}}
    if source.external_id:
        condition["StringEquals"] = {"sts:ExternalId": source.external_id}
    return {
        "Effect": "Allow",
        "Principal": {"AWS": account_root},
        "Action": ASSUME_ROLE.grant,
        "Condition": condition,
    }


def document(statements: Iterable[Statement]) -> dict[str, Any]:
    distinct = {json.dumps(statement): statement for statement in statements}
    return {"Version": "2012-10-17", "Statement": list(distinct.values())}


def policy(sources: Sequence[AwsSource]) -> str:
    """One IAM document; where roles are assumed, one under a heading for each place that needs it."""
    documents: defaultdict[str, list[Statement]] = defaultdict(list)
    for source in sources:
        documents["Permissions of the identity that runs gpufleet"] += caller_statements(source)
        trusted = trust(source, f"arn:{source.partition}:iam::CALLER_ACCOUNT:root", "CALLER_ARN")
        for role, statements in assumed_roles(source):
            documents[f"Permissions of the role {role}"] += statements
            heading = f"Trust policy of the role {role}; CALLER_ARN runs gpufleet, in CALLER_ACCOUNT"
            documents[heading].append(trusted)
    return "\n\n".join(
        (f"# {heading}\n" if len(documents) > 1 else "") + json.dumps(document(statements), indent=2)
        for heading, statements in documents.items()
    )
