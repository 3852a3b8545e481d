"""`gpufleet policy --stackset`. test_stack.py lints the template, and matches it with the stack's role."""

from pathlib import Path

import pytest
from cfnlint.decode import cfn_yaml

from gpufleet.cli.main import run
from gpufleet_sim.config_file import write_config
from tests.infra.member import HOME, MANAGEMENT, ORGANIZATION, created, printed_template

MEMBER = "444455556666"
ONE_REGION = {"cloud": "aws", "regions": "us-west-2"}
FORWARDER = {"Role", "Rule"}


def actions(role):
    [policy] = role["Policies"]
    return {action for each in policy["PolicyDocument"]["Statement"] for action in each["Action"]}


@pytest.mark.parametrize(
    ("account", "region", "expected"),
    [
        (MEMBER, "us-west-2", FORWARDER | {"gpufleet-reader"}),
        (MEMBER, "eu-west-1", FORWARDER),
        (MANAGEMENT, "us-west-2", FORWARDER | {"gpufleet-reader", "gpufleet-accounts"}),
        (HOME, "us-west-2", FORWARDER | {"gpufleet-reader"}),
        (HOME, "us-east-1", set()),
    ],
)
def test_roles_are_made_once_in_an_account_and_a_forwarder_in_each_region(
    tmp_path, account, region, expected
):
    assert created(printed_template(tmp_path, [ORGANIZATION]), account, region).keys() == expected


def test_the_roles_only_read_and_trust_no_principal_that_the_deploy_makes(tmp_path):
    template = printed_template(tmp_path, [ORGANIZATION], deploy={"name": "prod"})
    other = f"arn:aws:iam::{HOME}:role/operator"
    made = created(template, MANAGEMENT, "us-west-2", HomeRegion="eu-west-1", OtherCallers=other)
    assert actions(made["gpufleet-accounts"]) == {"organizations:ListAccounts"}
    granted = actions(made["gpufleet-reader"])
    assert "sagemaker:ListClusterNodes" in granted
    assert {a for a in granted if not a.startswith(("sagemaker:List", "sagemaker:Describe"))} == {
        "ec2:DescribeInstances",
        "ec2:DescribeInstanceStatus",
        "ec2:DescribeCapacityReservations",
        "autoscaling:DescribeAutoScalingGroups",
    }
    for name in ("gpufleet-accounts", "gpufleet-reader"):
        [trust] = made[name]["AssumeRolePolicyDocument"]["Statement"]
        assert trust["Principal"] == {"AWS": f"arn:aws:iam::{HOME}:root"}
        assert trust["Condition"] == {
            "ArnEquals": {"aws:PrincipalArn": [f"arn:aws:iam::{HOME}:role/prod-aws-eu-west-1", other]},
            "StringEquals": {"sts:ExternalId": "fleet-7c1d"},
        }


def test_a_role_named_by_its_arn_is_made_in_that_account_only(tmp_path):
    accounts = [f"{number:012d}" for number in range(25)]
    sources = [ONE_REGION | {"role": f"arn:aws:iam::{account}:role/ops/reader"} for account in accounts]
    template = printed_template(tmp_path, sources)
    assert {created(template, account, "us-west-2")["reader"]["Path"] for account in accounts} == {"/ops/"}
    assert created(template, MEMBER, "us-west-2").keys() == FORWARDER


def test_with_no_role_for_the_function_to_assume_it_is_the_forwarder_of_the_checkout(tmp_path, capsys):
    template = printed_template(
        tmp_path, [ONE_REGION, ONE_REGION | {"role": "r", "credentials": "secret:keys"}]
    )
    forwarder = cfn_yaml.load(str(Path(__file__).parents[2] / "infra/hyperpod-forwarder.yaml"))
    assert (template["Resources"], template["Conditions"]) == (
        forwarder["Resources"],
        forwarder["Conditions"],
    )
    assert template["Parameters"].keys() == forwarder["Parameters"].keys()
    notes = capsys.readouterr().err
    assert "`forwarders`" in notes and "`credentials`" in notes


def test_a_config_without_aws_has_no_template(tmp_path, capsys):
    config = write_config(tmp_path, [{"cloud": "gcp", "projects": "my-project"}])
    assert run(["policy", "--stackset", "--config", str(config)]) == 2
    assert "no aws source" in capsys.readouterr().err
