"""The template. One file, so that one process pays for starting CDK."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from cfnlint.decode import cfn_yaml

from gpufleet.clouds import cloud_names
from gpufleet.config import parse_config
from gpufleet.config.deploy import DeploySettings
from gpufleet.errors import ConfigError
from gpufleet.store.layout import SYNC_PREFIXES
from tests.infra.member import ORGANIZATION, created, printed_template
from tests.infra.synth import BASE, CLOUDS, EKS, EVERYTHING, ROOT, Synthesized, listed, new_app, synth

STORE = "arn:aws:s3:::fleet-bucket/fleet/"
SECRETS = "arn:aws:secretsmanager:us-east-1:111122223333:secret:"
FORWARDER = ROOT / "infra/hyperpod-forwarder.yaml"
KEY = "arn:aws:kms:us-east-1:111122223333:key/1234abcd"
TOPIC = "arn:aws:sns:us-east-1:111122223333:pager"

RELEASED_IDS = {
    *("FleetBucket8AD9091F", "FleetBus577F03F6", "FleetBusArchiveC1B0DE9E", "FleetAlarmsTopic97938B79"),
    *("FleetAwsQueue31FE6D53", "FleetAwsSyncLogs741EA8CC", "FleetSubscriptionsQueuemirrorF47E4D61"),
    *("FleetAnalyticsDatabaseE614588E", "FleetAnalyticsResults194CD6A8", "FleetAnalyticsWorkgroup5854ACAF"),
    "FleetMonitoringDashboardB41E4D5A",
}


def function_of(cloud):
    return f"{cloud.capitalize()}Sync"


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    return synth(tmp_path_factory.mktemp("everything"), **EVERYTHING)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Three hundred AWS accounts with a role each, on the team's own bucket, bus and topic."""
    sources = [
        {"cloud": "aws", "regions": "us-east-1", "role": f"arn:aws:iam::{n:012d}:role/gpufleet-reader"}
        for n in range(300)
    ]
    deploy = {"existing_bucket": True, "existing_bus": True, "kms_keys": KEY, "alarm_topic": TOPIC}
    deploy["athena"] = False
    return synth(tmp_path_factory.mktemp("large"), source=sources, deploy=deploy, interval="1m")


def test_cfn_lint_passes(stack, large, tmp_path):
    by_arn = [{"role": f"arn:aws:iam::{n:012d}:role/ops/reader"} for n in range(25)]
    sources = [ORGANIZATION, *(BASE["source"][0] | each for each in by_arn)]
    member = tmp_path / "member.json"
    member.write_text(json.dumps(printed_template(tmp_path, sources)))
    # W3005: CDK writes a DependsOn that a reference already implies.
    command = [Path(sys.executable).with_name("cfn-lint"), "--ignore-checks", "W3005", "--"]
    done = subprocess.run(
        [*command, stack.path, large.path, FORWARDER, member], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_construct_fits_another_app_where_cdk_nag_still_checks_the_rest(tmp_path):
    from aws_cdk import Environment, Stack, Validations, aws_sqs
    from cdk_nag import AwsSolutionsChecks

    from gpufleet_infra.fleet import GpuFleet

    app = new_app(tmp_path)
    theirs = Stack(app, "theirs", env=Environment(account="111122223333", region="eu-west-1"))
    GpuFleet(theirs, "Inventory", config=parse_config(BASE, tmp_path))
    aws_sqs.Queue(theirs, "Careless")
    Validations.of(app).add_plugins(AwsSolutionsChecks(app))
    with pytest.raises(RuntimeError) as raised:
        app.synth()
    assert "Careless" in str(raised.value) and "Inventory" not in str(raised.value)
    assert Synthesized(tmp_path, "theirs").config("AwsSync")["store"] == BASE["store"]


@pytest.mark.parametrize("cloud", CLOUDS)
def test_a_function_reads_and_writes_its_own_prefixes_only_and_deletes_nothing(stack, cloud):
    function = function_of(cloud)
    # Kubernetes must see which machines the clouds hold, and tell them of those machines' health.
    lends_through = ["loans/"] if cloud == "kubernetes" else []
    looks_at = ["heads/", "overflow/", "snapshots/", "loans/"] if cloud == "kubernetes" else []
    for prefix in SYNC_PREFIXES:
        for owner in CLOUDS:
            key = f"{STORE}{prefix}{owner}/key"
            assert stack.may(function, "s3:PutObject", key) == (owner == cloud or prefix in lends_through)
            assert stack.may(function, "s3:GetObject", key) == (owner == cloud or prefix in looks_at)
            assert not stack.may(function, "s3:DeleteObject", key)
    assert not stack.may(function, "s3:PutObject", f"{STORE}history/key")
    assert stack.may(function, "s3:ListBucket", "arn:aws:s3:::fleet-bucket")


def test_a_secret_named_by_name_or_arn_is_read_by_its_own_cloud_only(stack):
    def readers(arn):
        return [c for c in CLOUDS if stack.may(function_of(c), "secretsmanager:GetSecretValue", arn)]

    assert readers(f"{SECRETS}gpufleet/oci-AbC123") == ["oci"]
    assert readers(f"{SECRETS}gpufleet/gcp-XyZ789") == ["gcp"]
    assert readers(f"{SECRETS}gpufleet/oci-admin-AbC123") == []


def test_a_role_has_what_its_adapter_declares_and_no_other_clouds(stack):
    def allowed(action, resource="*"):
        return [cloud for cloud in CLOUDS if stack.may(function_of(cloud), action, resource)]

    cluster = "arn:aws:sagemaker:us-east-1:111122223333:cluster/abc"
    assert allowed("sagemaker:ListClusterNodes", cluster) == ["aws"]
    assert allowed("sagemaker:DeleteCluster", cluster) == []
    assert allowed("sts:GetWebIdentityToken") == ["yandex"]
    assert allowed("sqs:SendMessage", stack.id("AWS::SQS::Queue", "OciQueue") + ".Arn") == ["oci"]
    assert allowed("events:PutEvents", stack.id("AWS::Events::EventBus") + ".Arn") == list(CLOUDS)
    assert allowed("events:PutEvents") == []


@pytest.mark.parametrize("cloud", CLOUDS)
def test_a_function_is_given_its_own_sources_under_the_fingerprints_that_the_cli_uses(stack, cloud):
    deployed = parse_config(stack.config(function_of(cloud)), ROOT)
    own = [source for source in parse_config(BASE | EVERYTHING, ROOT).sources if source.cloud == cloud]
    assert [source.fingerprint for source in deployed.sources] == [source.fingerprint for source in own]
    assert (deployed.store, deployed.bus, deployed.subscriptions) == (BASE["store"], BASE["bus"], ())


@pytest.mark.parametrize("cloud", CLOUDS)
def test_each_cloud_has_its_own_path_from_schedule_to_function(stack, cloud):
    name = cloud.capitalize()
    arn, queue = (
        stack.id("AWS::SQS::Queue", f"{name}Queue") + ".Arn",
        stack.one("AWS::SQS::Queue", f"{name}Queue"),
    )
    schedule = stack.one("AWS::Scheduler::Schedule", f"{name}Schedule")
    mapping = stack.one("AWS::Lambda::EventSourceMapping", function_of(cloud))
    function = stack.one("AWS::Lambda::Function", function_of(cloud))
    assert (schedule["ScheduleExpression"], schedule["Target"]["Arn"]) == ("rate(5 minutes)", arn)
    assert queue["FifoQueue"] and queue["ContentBasedDeduplication"]
    assert "<aws.scheduler.scheduled-time>" in schedule["Target"]["Input"]
    assert queue["RedrivePolicy"]["deadLetterTargetArn"].startswith(f"Fleet{name}DeadLetters")
    assert (mapping["EventSourceArn"], mapping["BatchSize"]) == (arn, 1)
    assert mapping["FunctionResponseTypes"] == ["ReportBatchItemFailures"]
    assert 240 < function["Timeout"] < queue["VisibilityTimeout"]
    assert function["Architectures"] == ["arm64"]


def test_no_function_reserves_concurrency(stack):
    assert "ReservedConcurrentExecutions" not in stack.path.read_text()


def test_the_bucket_is_private_encrypted_and_tls_only_and_outlives_the_stack_with_all_it_holds(stack):
    bucket = stack.one("AWS::S3::Bucket", "FleetBucket")
    assert list(bucket["PublicAccessBlockConfiguration"].values()) == [True] * 4
    assert bucket["BucketEncryption"]
    [rule] = stack.one("AWS::S3::BucketPolicy", "FleetBucket")["PolicyDocument"]["Statement"]
    assert (rule["Effect"], rule["Condition"]) == ("Deny", {"Bool": {"aws:SecureTransport": "false"}})
    for type in ("AWS::S3::Bucket", "AWS::S3::BucketPolicy"):
        assert stack.resources[stack.id(type, "FleetBucket")]["DeletionPolicy"] == "RetainExceptOnCreate"
    assert bucket["VersioningConfiguration"] == {"Status": "Enabled"}
    whole, _ = bucket["LifecycleConfiguration"]["Rules"]
    assert whole["ExpiredObjectDeleteMarker"] and whole["NoncurrentVersionExpiration"] == {
        "NoncurrentDays": 7
    }
    for rule in bucket["LifecycleConfiguration"]["Rules"]:
        if "ExpirationInDays" in rule:
            assert not any(f"fleet/{live}".startswith(rule.get("Prefix", "")) for live in SYNC_PREFIXES)


def test_the_bus_archives_gpufleets_events(stack):
    archive = stack.one("AWS::Events::Archive")
    assert archive["SourceArn"] == stack.id("AWS::Events::EventBus") + ".Arn"
    assert archive["EventPattern"] == {"source": ["gpufleet"]}
    assert "KmsKeyIdentifier" not in archive  # Some regions refuse an empty one.


def test_turning_on_existing_bus_deletes_neither_the_bus_nor_its_archive(stack, large):
    for type in ("AWS::Events::EventBus", "AWS::Events::Archive"):
        assert stack.resources[stack.id(type)]["DeletionPolicy"] == "RetainExceptOnCreate"
    # tests/deployed runs this guard against a stack whose bus is not retained.
    guard = large.one("AWS::CloudFormation::CustomResource")
    assert guard["BusLogicalId"] == stack.id("AWS::Events::EventBus")


def test_what_holds_data_or_is_referred_to_keeps_its_released_logical_id(stack):
    assert stack.resources.keys() >= RELEASED_IDS
    assert {f"{cloud.capitalize()}Role" for cloud in CLOUDS} <= stack.template["Outputs"].keys()


def test_a_member_account_trusts_the_role_that_the_stack_will_make(stack, tmp_path):
    names = {cloud: stack.one("AWS::IAM::Role", function_of(cloud))["RoleName"] for cloud in CLOUDS}
    assert names == {cloud: f"gpufleet-{cloud.replace('kubernetes', 'k8s')}-us-east-1" for cloud in CLOUDS}
    member = created(printed_template(tmp_path, [ORGANIZATION]), "444455556666", "us-west-2")
    [trust] = member["gpufleet-reader"]["AssumeRolePolicyDocument"]["Statement"]
    assert trust["Condition"]["ArnEquals"] == {
        "aws:PrincipalArn": f"arn:aws:iam::111122223333:role/{names['aws']}"
    }


def test_only_the_kubernetes_function_joins_the_subnets_and_its_code_cannot_use_that_grant(stack):
    functions, deploy = stack.all("AWS::Lambda::Function"), EVERYTHING["deploy"]
    own = stack.id("AWS::Lambda::Function", "KubernetesSync")
    assert {id: each["VpcConfig"] for id, each in functions.items() if "VpcConfig" in each} == {
        own: {"SubnetIds": deploy["subnets"], "SecurityGroupIds": [deploy["security_groups"]]}
    }
    for action, resource in (("ec2:CreateNetworkInterface", "*"), ("eks:DescribeCluster", EKS)):
        assert [id for id in functions if stack.may(id, action, resource)] == [own]
    [denial] = [each for each in stack.statements(own) if each["Effect"] == "Deny"]
    assert "ec2:CreateNetworkInterface" in denial["Action"]
    assert denial["Condition"] == {"Null": {"lambda:SourceFunctionArn": "false"}}
    assert stack.id("AWS::IAM::Policy", "KubernetesSync") in stack.resources[own]["DependsOn"]


def test_the_longest_role_name_fits_iam():
    longest = DeploySettings(name="n" * 40)
    assert max(len(longest.role_name(cloud, "ap-southeast-1")) for cloud in cloud_names()) <= 64


def test_without_athena_the_tables_are_still_compacted(large):
    assert [id for id, each in large.resources.items() if re.search("Glue|Athena|S3", each["Type"])] == []
    [target] = large.one("AWS::Events::Rule", "AnalyticsSchedule")["Targets"]
    assert target["Arn"] == large.id("AWS::Lambda::Function", "Compactor") + ".Arn"


def test_hyperpods_events_reach_the_aws_queue_and_the_forwarder_sends_the_same_ones(stack):
    rule = stack.one("AWS::Events::Rule", "HyperPodCues")
    assert [target["Arn"] for target in rule["Targets"]] == [stack.id("AWS::SQS::Queue", "AwsQueue") + ".Arn"]
    assert "EventBusName" not in rule and len(rule["EventPattern"]["detail-type"]) == 3
    forwarded = cfn_yaml.load(str(FORWARDER))["Resources"]["Rule"]["Properties"]["EventPattern"]
    assert forwarded == rule["EventPattern"]


def test_only_the_named_senders_may_forward_and_only_hyperpods_events(stack, large):
    accounts, organizations = (p["Statement"] for p in stack.all("AWS::Events::EventBusPolicy").values())
    assert accounts["Principal"] == {"AWS": ["arn:aws:iam::444455556666:root"]}
    assert organizations["Condition"]["StringEquals"]["aws:PrincipalOrgID"] == ["o-abcdef1234"]
    for statement in (accounts, organizations):
        assert statement["Condition"]["ForAllValues:StringEquals"] == {"events:source": "aws.sagemaker"}
    assert not large.all("AWS::Events::EventBusPolicy")


@pytest.mark.parametrize("cloud", CLOUDS)
def test_one_silent_cloud_trips_an_alarm_whatever_the_others_do(stack, cloud):
    alarm = stack.one("AWS::CloudWatch::Alarm", f"{cloud.capitalize()}NotRunning")
    assert {"Name": "cloud", "Value": cloud} in alarm["Dimensions"]
    assert (alarm["TreatMissingData"], alarm["ComparisonOperator"]) == ("breaching", "LessThanThreshold")


def test_every_alarm_tells_the_topic_and_has_a_runbook_line(stack):
    topic, runbook = stack.id("AWS::SNS::Topic", "Alarms"), (ROOT / "docs/operations.md").read_text()
    for id, alarm in stack.all("AWS::CloudWatch::Alarm").items():
        assert alarm["AlarmActions"] == alarm["OKActions"] == [topic]
        name = id.removeprefix("FleetAlarms")[:-8]
        for cloud in CLOUDS:
            name = name.replace(cloud.capitalize(), "<Cloud>")
        name = re.sub("^Notify.+Failing", "Notify<Target>Failing", name)
        assert f"| `{re.sub('^Undelivered.+', 'Undelivered<Name>', name)}` |" in runbook
    assert stack.one("AWS::SNS::Subscription", "Alarms")["Endpoint"] == "oncall@example.com"
    statements = stack.one("AWS::SNS::TopicPolicy", "Alarms")["PolicyDocument"]["Statement"]
    assert {"Service": "cloudwatch.amazonaws.com"} in [
        s["Principal"] for s in statements if s["Effect"] == "Allow"
    ]


def test_only_configured_clouds_are_deployed(large):
    assert [id for id in large.resources if any(name in id for name in ("Oci", "Gcp", "Yandex"))] == []
    assert large.one("AWS::Scheduler::Schedule", "AwsSchedule")["ScheduleExpression"] == "rate(1 minute)"


def test_what_the_team_already_has_is_used_and_not_created(large):
    assert not large.all("AWS::S3::Bucket", "FleetBucket")
    assert not large.all("AWS::Events::EventBus") | large.all("AWS::SNS::Topic")
    assert large.may(
        "AwsSync", "events:PutEvents", "arn:aws:events:us-east-1:111122223333:event-bus/gpufleet"
    )
    assert large.may("AwsSync", "kms:GenerateDataKey", KEY)
    assert large.one("AWS::CloudWatch::Alarm", "Stale")["AlarmActions"] == [TOPIC]


def test_hundreds_of_sources_fit_lambdas_and_iams_limits_and_add_no_alarm(large):
    assert len(large.config("AwsSync")["source"]) == 300
    assert len(json.dumps(large.one("AWS::Lambda::Function", "AwsSync")["Environment"])) < 4096
    policies = large.policies("AwsSync")
    assert len(policies) <= 11 and max(len(json.dumps(p, separators=",:")) for p in policies) <= 10_240
    for policy in large.all("AWS::IAM::ManagedPolicy").values():
        assert len(json.dumps(policy["PolicyDocument"], separators=",:")) <= 6144
    assumed = [
        r
        for s in large.statements("AwsSync")
        if s["Action"] == "sts:AssumeRole"
        for r in listed(s["Resource"])
    ]
    assert len(assumed) == 300
    assert len(large.all("AWS::CloudWatch::Alarm")) < 10


@pytest.mark.parametrize(
    ("table", "line"),
    [
        ({"store": "data"}, 'write store = "s3://BUCKET/fleet"'),
        ({"store": "s3://fleet-bucket/*"}, "IAM would read as patterns"),
        ({"bus": None}, 'add bus = "gpufleet"'),
        ({"bus": "default"}, "add existing_bus = true"),
        ({"interval": "90s"}, "whole minutes"),
        ({"deadline": "20m"}, 'write "14m" or less'),
        ({"source": []}, "there is no [[source]]"),
        (
            {"source": [BASE["source"][0] | {"credentials": "file:key"}]},
            'write "secret:gpufleet/aws" instead',
        ),
        ({"source": [BASE["source"][0] | {"credentials": "secret:*"}]}, "the ARN of one secret"),
        ({"source": [*BASE["source"], {"cloud": "gcp", "projects": "my-project"}]}, "source[2] (gcp)"),
        ({"deploy": {"name": "my stack"}}, "deploy.name: 'my stack' is not a letter"),
        ({"deploy": {"forwarders": "*"}}, "account id or an organization id"),
    ],
)
def test_a_config_that_cannot_work_on_lambda_fails_at_synth_with_the_line_to_change(tmp_path, table, line):
    with pytest.raises(ConfigError) as raised:
        synth(tmp_path, **table)
    assert line in str(raised.value)
