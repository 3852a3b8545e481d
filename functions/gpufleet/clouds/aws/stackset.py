"""The template that sets up a member account: the roles that gpufleet assumes, and the events' forwarder.

It is plain CloudFormation with no transform, so that it needs no CDK bootstrap and can be a StackSet.
"""

import json
import re
from collections.abc import Sequence
from hashlib import sha256
from typing import Any, NamedTuple

from gpufleet.clouds.aws.permissions import Statement, assumed_roles, document, trust
from gpufleet.clouds.aws.source import AwsSource
from gpufleet.support.aws import HYPERPOD_DETAIL_TYPES, HYPERPOD_SOURCE

Json = dict[str, Any]

_MAX_OR_TERMS = 10
_HOME_IAM = "arn:${AWS::Partition}:iam::${HomeAccount}"
_HOME_BUS = {"Fn::Sub": "arn:${AWS::Partition}:events:${HomeRegion}:${HomeAccount}:event-bus/default"}
_IS_HOME = {
    "Fn::Equals": [
        {"Fn::Sub": "${AWS::AccountId}/${AWS::Region}"},
        {"Fn::Sub": "${HomeAccount}/${HomeRegion}"},
    ]
}


def _parameter(pattern: str, description: str) -> Json:
    return {"Type": "String", "AllowedPattern": pattern, "Description": description}


_HOME_PARAMETERS = {
    "HomeAccount": _parameter("[0-9]{12}", "The account that gpufleet is deployed in"),
    "HomeRegion": _parameter("[a-z0-9-]+", "The region that gpufleet is deployed in"),
}
_ROLE_PARAMETERS = {
    "RoleRegion": _parameter("[a-z0-9-]+", "IAM is global, so only the stack in this region makes the roles"),
    "OtherCallers": _parameter(
        "(arn:[^ ,]+(,arn:[^ ,]+)*)?", "ARNs of more roles or users in the home account to trust, with commas"
    )
    | {"Default": ""},
}


class _Role(NamedTuple):
    accounts: set[str | None]
    """None stands for every account that the template is deployed to."""
    permissions: list[Statement]
    trusted: list[Statement]


def member_template(sources: Sequence[AwsSource], caller_role: str) -> str:
    """`caller_role` is the name of the function's role, and may hold `${HomeRegion}`."""
    parameters, conditions, resources = dict(_HOME_PARAMETERS), {}, _forwarder()
    conditions["IsAway"] = {"Fn::Not": [_IS_HOME]}
    if roles := _roles(sources, caller_role):
        parameters |= _ROLE_PARAMETERS
        conditions["HasNoOtherCallers"] = _equals("OtherCallers", "")
    for name, role in roles.items():
        # It depends on the name alone: under a new id, CloudFormation would try to make the role twice.
        id = re.sub("[^A-Za-z0-9]", "", name.title())[:64] + sha256(name.encode()).hexdigest()[:8]
        conditions[f"Makes{id}"] = _makes(role)
        resources[id] = _iam_role(f"Makes{id}", role.trusted, "read", role.permissions)
        path, _, bare_name = f"/{name}".rpartition("/")
        resources[id]["Properties"] |= {"RoleName": bare_name, "Path": f"{path}/"}
    template = {
        "AWSTemplateFormatVersion": "2010-09-09",
        "Description": "Lets gpufleet read this account, and forwards SageMaker HyperPod's events to it",
        "Parameters": parameters,
        "Conditions": conditions,
        "Resources": resources,
    }
    return json.dumps(template, indent=2)


def _roles(sources: Sequence[AwsSource], caller_role: str) -> dict[str, _Role]:
    """By name with path. A source with `credentials` is left out, since its caller is not the function."""
    caller = f"{_HOME_IAM}:role/{caller_role}"
    callers = {
        "Fn::If": [
            "HasNoOtherCallers",
            {"Fn::Sub": caller},
            {"Fn::Split": [",", {"Fn::Sub": caller + ",${OtherCallers}"}]},
        ]
    }
    roles: dict[str, _Role] = {}
    for source in (source for source in sources if not source.credentials):
        for name_or_arn, permissions in assumed_roles(source):
            arn_start, _, name = name_or_arn.rpartition(":role/")
            role = roles.setdefault(name, _Role(set(), [], []))
            role.accounts.add(arn_start.rpartition(":")[2] or None)
            role.permissions.extend(permissions)
            role.trusted.append(trust(source, {"Fn::Sub": f"{_HOME_IAM}:root"}, callers))
    return roles


def _makes(role: _Role) -> Json:
    in_region = _equals("AWS::Region", {"Ref": "RoleRegion"})
    if None in role.accounts:
        return in_region
    in_accounts = [_equals("AWS::AccountId", account) for account in sorted(filter(None, role.accounts))]
    return {"Fn::And": [in_region, _any_of(in_accounts)]}


def _equals(parameter: str, value: object) -> Json:
    return {"Fn::Equals": [{"Ref": parameter}, value]}


def _any_of(terms: list[Json]) -> Json:
    while len(terms) > 1:
        terms = [*terms[_MAX_OR_TERMS:], {"Fn::Or": terms[:_MAX_OR_TERMS]}]
    return terms[0]


def _forwarder() -> Json:
    """Its role has no fixed name, so each region can have its own."""
    eventbridge = {
        "Effect": "Allow",
        "Principal": {"Service": "events.amazonaws.com"},
        "Action": "sts:AssumeRole",
    }
    forward = {"Effect": "Allow", "Action": "events:PutEvents", "Resource": _HOME_BUS}
    rule = {
        "EventPattern": {"source": [HYPERPOD_SOURCE], "detail-type": HYPERPOD_DETAIL_TYPES},
        "Targets": [{"Id": "gpufleet", "Arn": _HOME_BUS, "RoleArn": {"Fn::GetAtt": ["Role", "Arn"]}}],
    }
    return {
        "Role": _iam_role("IsAway", [eventbridge], "forward", [forward]),
        "Rule": {"Type": "AWS::Events::Rule", "Condition": "IsAway", "Properties": rule},
    }


def _iam_role(condition: str, trusted: list[Statement], policy: str, permissions: list[Statement]) -> Json:
    properties = {
        "AssumeRolePolicyDocument": document(trusted),
        "Policies": [{"PolicyName": policy, "PolicyDocument": document(permissions)}],
    }
    return {"Type": "AWS::IAM::Role", "Condition": condition, "Properties": properties}
