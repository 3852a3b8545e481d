import json
import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import ValidationError

from gpufleet.clouds.aws import CLOUD
from gpufleet.model.scope import Scope

ARN = "arn:aws:iam::111122223333:role/read"
MANY = [f"{n:012d}" for n in range(500)]


def source(**keys):
    return CLOUD.source_model.model_validate({"cloud": "aws", "regions": ["us-east-1"]} | keys)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"regions": []}, "at least one region"),
        ({"regions": "us-esat-1"}, "did you mean 'us-east-1'"),
        ({"regions": "us-west2"}, "did you mean 'us-west-2'"),
        ({"regions": "us-east-1a"}, "is a zone.*'us-east-1'"),
        ({"regions": ["all", "us-east-1"]}, "stands alone"),
        ({"regions": ["us-east-1", "cn-north-1"]}, "partitions"),
        ({"accounts": ["../1"]}, "12 digits"),
        ({"accounts": MANY}, "needs `role`"),
        ({"organization": True, "role": ARN}, "not the ARN"),
        ({"accounts": ["444455556666"], "role": ARN}, "another account"),
        ({"role": "arn:aws:iam::111122223333:user/me"}, "role's name"),
        ({"role": "*"}, "role's name"),
        ({"external_id": "fleet-1"}, "needs a `role`"),
        ({"exclude": ["dev-*"]}, "organization = true"),
        ({"profile": "work", "credentials": "env:KEYS"}, "not both"),
    ],
)
def test_a_bad_source_names_its_cause(keys, message):
    with pytest.raises(ValidationError, match=message):
        source(**keys)


def test_a_source_is_read_as_people_write_it_and_survives_its_own_dump():
    written = source(
        regions=["US-West-2", "us-west-2", "nz-north-1"], accounts=[111122223333, "1111-2222-3333"]
    )
    assert (written.regions, written.accounts) == (("us-west-2", "nz-north-1"), ("111122223333",))
    for each in (written, source(regions="ALL", organization=True, role="read")):
        assert CLOUD.source_model.model_validate_json(each.model_dump_json(exclude_defaults=True)) == each


def test_a_source_rules_out_other_regions_and_accounts():
    scopes = [("111122223333", "us-east-1"), ("111122223333", "us-west-2"), ("444455556666", "us-east-1")]
    assert [source(role=ARN).may_cover(Scope("aws", *scope)) for scope in scopes] == [True, False, False]
    assert all(source(regions="all").may_cover(Scope("aws", *scope)) for scope in scopes)


def test_a_profile_cannot_be_deployed_but_the_lambdas_own_role_can():
    assert "profile" in source(profile="work").deploy_problems()[0]
    assert source().deploy_problems() == []


def grants(statements):
    return {action: statement["Resource"] for statement in statements for action in statement["Action"]}


def test_the_lambda_role_may_make_the_declared_reads_in_the_sources_regions_only():
    statements = CLOUD.role_statements(source())
    allowed = grants(statements)
    assert allowed.keys() == {each.grant for each in CLOUD.operations_of(source())} - {
        "sts:GetCallerIdentity"
    }
    assert allowed["sagemaker:ListClusters"] == ["*"]
    assert allowed["sagemaker:ListTags"] == ["arn:aws:sagemaker:us-east-1:*:cluster/*"]
    assert all(s["Condition"] == {"StringEquals": {"aws:RequestedRegion": ["us-east-1"]}} for s in statements)


def test_a_source_with_a_role_or_keys_needs_no_reads_of_its_own():
    assert grants(CLOUD.role_statements(source(role=ARN))) == {"sts:AssumeRole": [ARN]}
    assert grants(CLOUD.role_statements(source(role="read", organization=True))) == {
        "sts:AssumeRole": ["arn:aws:iam::*:role/read"],
        "organizations:ListAccounts": ["*"],
    }
    assert CLOUD.role_statements(source(credentials="secret:keys")) == []


def test_statements_stay_small_for_hundreds_of_scopes():
    for big in (source(regions="all"), source(regions="all", accounts=MANY, role="read")):
        assert len(json.dumps(CLOUD.role_statements(big))) < 2000


def test_the_policy_is_one_document_or_one_for_each_side_of_a_role():
    assert json.loads(CLOUD.policy([source(), source()]))["Statement"] == CLOUD.role_statements(source())
    parts = CLOUD.policy([source(role=ARN, external_id="fleet-1")]).split("\n\n")
    caller, role, trust = (json.loads(part.partition("\n")[2])["Statement"] for part in parts)
    assert grants(caller) == {"sts:AssumeRole": [ARN]}
    assert role == CLOUD.role_statements(source())
    # IAM would refuse the caller as a principal before it exists, and forget it on a redeploy.
    assert trust[0]["Principal"] == {"AWS": "arn:aws:iam::CALLER_ACCOUNT:root"}
    assert trust[0]["Condition"] == {
        "ArnEquals": {"aws:PrincipalArn": "CALLER_ARN"},
        "StringEquals": {"sts:ExternalId": "fleet-1"},
    }


def test_declaring_the_cloud_imports_no_sdk():
    code = "import sys, gpufleet.clouds.aws; sys.exit('botocore' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_the_docs_name_every_call_and_key():
    page = (Path(__file__).parents[3] / "docs/clouds/aws.md").read_text(encoding="utf-8")
    names = [each.name for each in CLOUD.operations] + list(
        CLOUD.source_model.model_fields.keys() - {"cloud"}
    )
    assert [name for name in names if f"`{name}`" not in page] == []
