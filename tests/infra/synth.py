"""Synthesizes the stack with the project's own context and cdk-nag, but without building any bundle."""

import json
import os
from fnmatch import fnmatchcase
from pathlib import Path

os.environ["JSII_SILENCE_WARNING_END_OF_LIFE_NODE_VERSION"] = "20"

from aws_cdk import App, Validations
from cdk_nag import AwsSolutionsChecks

from gpufleet.config import parse_config
from gpufleet.handlers.deployment import CONFIG_FILE
from gpufleet_infra.stack import CONTEXT, GpuFleetStack

ROOT = Path(__file__).parents[2]
BASE = {
    "store": "s3://fleet-bucket/fleet",
    "bus": "gpufleet",
    "source": [{"cloud": "aws", "regions": "us-east-1"}],
}
CLOUDS = ("aws", "gcp", "kubernetes", "oci", "yandex")
EKS = "arn:aws:eks:us-east-1:111122223333:cluster/train"
EVERYTHING = {
    "source": [
        *BASE["source"],
        {
            "cloud": "gcp",
            "projects": "my-project",
            "credentials": "secret:arn:aws:secretsmanager:us-east-1:111122223333:secret:gpufleet/gcp-XyZ789",
        },
        {"cloud": "kubernetes", "name": "train", "eks": EKS},
        {"cloud": "oci", "compartments": "ocid1.compartment.oc1..aaaa", "credentials": "secret:gpufleet/oci"},
        {"cloud": "yandex", "folders": "b1gsimulated00000001", "service_account": "ajesimulated00000001"},
    ],
    "subscription": [
        {"name": "mirror", "sqs": "mirror"},
        {"name": "oncall", "slack": "secret:gpufleet/slack"},
    ],
    "deploy": {
        "alarm_emails": "oncall@example.com",
        "forwarders": ["444455556666", "o-abcdef1234"],
        "subnets": ["subnet-0123456789abcdef0", "subnet-0123456789abcdef1"],
        "security_groups": "sg-0123456789abcdef0",
    },
}
PSEUDO = {"AWS::Partition": "aws", "AWS::Region": "us-east-1", "AWS::AccountId": "111122223333"}


def new_app(folder):
    return App(outdir=str(folder), context=CONTEXT | {"aws:cdk:bundling-stacks": []})


def synth(folder, **table):
    """`table` is laid over `BASE`. A cdk-nag finding raises."""
    app = new_app(folder)
    stack = GpuFleetStack(app, parse_config(BASE | table, folder))
    Validations.of(app).add_plugins(AwsSolutionsChecks(app))
    app.synth()
    return Synthesized(folder, stack.stack_name)


def flat(value):
    """Intrinsics as plain text: `Ref` gives the logical id, and `Fn::GetAtt` gives `ID.Attribute`."""
    match value:
        case {"Ref": name}:
            return PSEUDO.get(name, name)
        case {"Fn::GetAtt": parts}:
            return ".".join(parts)
        case {"Fn::Join": [separator, parts]}:
            return separator.join(map(flat, parts))
        case dict():
            return {key: flat(item) for key, item in value.items()}
        case list():
            return [flat(item) for item in value]
    return value


def listed(value):
    return value if isinstance(value, list) else [value]


class Synthesized:
    """A cloud assembly. A resource is found by its type and a part of its logical id."""

    def __init__(self, folder, stack="gpufleet"):
        self.folder, self.path = folder, folder / f"{stack}.template.json"
        self.template = json.loads(self.path.read_text())
        self.resources = flat(self.template["Resources"])

    def all(self, type, named=""):
        """Properties by logical id."""
        return {
            id: resource.get("Properties", {})
            for id, resource in self.resources.items()
            if resource["Type"] == type and named in id
        }

    def id(self, type, named=""):
        [id] = self.all(type, named)
        return id

    def one(self, type, named=""):
        return self.all(type)[self.id(type, named)]

    def bundle(self, function):
        key = self.one("AWS::Lambda::Function", function)["Code"]["S3Key"]
        return self.folder / f"asset.{key.removesuffix('.zip')}"

    def config(self, function):
        return json.loads((self.bundle(function) / CONFIG_FILE).read_text())

    def policies(self, function):
        role = self.one("AWS::Lambda::Function", function)["Role"].removesuffix(".Arn")
        policies = self.all("AWS::IAM::Policy") | self.all("AWS::IAM::ManagedPolicy")
        return [policy["PolicyDocument"] for policy in policies.values() if role in policy["Roles"]]

    def statements(self, function):
        return [statement for policy in self.policies(function) for statement in policy["Statement"]]

    def may(self, function, action, resource):
        """Whether a statement of the function's role allows this, conditions aside."""
        return any(
            statement["Effect"] == "Allow"
            and any(fnmatchcase(action, pattern) for pattern in listed(statement["Action"]))
            and any(fnmatchcase(resource, pattern) for pattern in listed(statement["Resource"]))
            for statement in self.statements(function)
        )
