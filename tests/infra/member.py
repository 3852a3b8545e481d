"""Prints the member account's template, and works out what CloudFormation would make of it."""

import json
import re
from contextlib import redirect_stdout
from io import StringIO

from gpufleet.cli.main import run
from gpufleet_sim.config_file import write_config

HOME, MANAGEMENT = "111122223333", "999988887777"
ORGANIZATION = {
    "cloud": "aws",
    "regions": ["us-west-2", "eu-west-1"],
    "organization": True,
    "organization_role": f"arn:aws:iam::{MANAGEMENT}:role/gpufleet-accounts",
    "role": "gpufleet-reader",
    "external_id": "fleet-7c1d",
}


def printed_template(folder, sources, **settings):
    with redirect_stdout(StringIO()) as output:
        assert run(["policy", "--stackset", "--config", str(write_config(folder, sources, **settings))]) == 0
    return json.loads(output.getvalue())


def created(template, account, region, **parameters):
    """The properties of each resource in one account and region, by its role name or else its logical id."""
    values = {"HomeAccount": HOME, "HomeRegion": "us-east-1", "RoleRegion": "us-west-2", "OtherCallers": ""}
    values |= parameters | {"AWS::AccountId": account, "AWS::Region": region, "AWS::Partition": "aws"}
    functions = {
        "Ref": values.__getitem__,
        "Fn::Sub": lambda text: re.sub(r"\$\{(.+?)\}", lambda found: values[found[1]], text),
        "Fn::Equals": lambda pair: pair[0] == pair[1],
        "Fn::Not": lambda terms: not terms[0],
        "Fn::And": all,
        "Fn::Or": any,
        "Fn::If": lambda parts: parts[1] if holds(parts[0]) else parts[2],
        "Fn::Split": lambda parts: parts[1].split(parts[0]),
    }

    def holds(condition):
        return resolved(template["Conditions"][condition])

    def resolved(value):
        if isinstance(value, list):
            return [resolved(item) for item in value]
        if not isinstance(value, dict):
            return value
        inner = {key: resolved(item) for key, item in value.items()}
        return next((functions[key](item) for key, item in inner.items() if key in functions), inner)

    return {
        resource["Properties"].get("RoleName", id): resolved(resource["Properties"])
        for id, resource in template["Resources"].items()
        if holds(resource["Condition"])
    }
