"""The analytics part of the template. tests/athena runs these definitions on Trino."""

import json
from base64 import b64decode
from datetime import UTC, datetime

import pytest

from gpufleet.config.history import HistorySettings
from gpufleet.handlers.deployment import CAUGHT_UP
from gpufleet.history.reports import views
from gpufleet.history.tables import TABLES
from tests.infra.synth import EVERYTHING, synth

STORE = "arn:aws:s3:::fleet-bucket/fleet/"


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    return synth(tmp_path_factory.mktemp("default"), **EVERYTHING)


@pytest.fixture(scope="module")
def tailored(tmp_path_factory):
    return synth(
        tmp_path_factory.mktemp("tailored"),
        store="s3://theirs",
        retention="90d",
        rate=[{"gpu_model": "H100", "per_gpu_hour": 2.5}],
        deploy={"name": "Prod-GPUs", "existing_bucket": True},
    )


def definitions(stack):
    return {each["TableInput"]["Name"]: each["TableInput"] for each in stack.all("AWS::Glue::Table").values()}


@pytest.mark.parametrize(
    ("prefix", "allowed"),
    [
        ("heads", {"Get"}),
        ("snapshots", {"Get", "Delete"}),
        ("changes", {"Get", "Delete"}),
        ("overflow", {"Get", "Delete"}),
        ("retention", {"Get", "Put"}),
        ("tables", {"Get", "Put", "Delete"}),
        ("discovery", set()),
    ],
)
def test_the_compactor_writes_only_its_own_objects_and_never_a_head(stack, prefix, allowed):
    key = f"{STORE}{prefix}/aws/key"
    assert {v for v in ("Get", "Put", "Delete") if stack.may("Compactor", f"s3:{v}Object", key)} == allowed


def test_the_compactor_is_told_of_no_source_and_reaches_nothing_but_s3_and_its_logs(stack):
    assert not stack.config("Compactor").get("source")
    assert not stack.may("Compactor", "events:PutEvents", stack.id("AWS::Events::EventBus") + ".Arn")
    assert "secretsmanager" not in json.dumps(stack.statements("Compactor"))


def test_a_scheduled_run_is_over_before_the_next_begins(stack):
    rule, function = stack.one("AWS::Events::Rule", "Analytics"), "AWS::Lambda::Function"
    invoke = stack.one("AWS::Lambda::EventInvokeConfig", "Compactor")
    assert rule["ScheduleExpression"] == "rate(15 minutes)"
    assert [target["Arn"] for target in rule["Targets"]] == [stack.id(function, "Compactor") + ".Arn"]
    assert invoke["MaximumRetryAttempts"] == 0
    assert invoke["MaximumEventAgeInSeconds"] + stack.one(function, "Compactor")["Timeout"] < 15 * 60


def test_a_compactor_that_fails_or_falls_silent_trips_an_alarm(stack):
    failing, behind = (stack.one("AWS::CloudWatch::Alarm", f"Compactor{n}") for n in ("Failing", "Behind"))
    assert failing["MetricName"] == "Errors"
    assert failing["Dimensions"][0]["Value"] == stack.id("AWS::Lambda::Function", "Compactor")
    variables = stack.one("AWS::Lambda::Function", "Compactor")["Environment"]["Variables"]
    assert behind["Dimensions"] == [{"Name": "service", "Value": variables["POWERTOOLS_SERVICE_NAME"]}]
    assert (behind["MetricName"], behind["TreatMissingData"]) == (CAUGHT_UP, "breaching")
    assert behind["ComparisonOperator"] == "LessThanThreshold"


def test_every_table_lies_where_the_compactor_writes_it_and_needs_no_crawler(stack, tailored):
    assert definitions(stack).keys() == TABLES.keys() | views(HistorySettings()).keys()
    for name, table in TABLES.items():
        defined, at_root = definitions(stack)[name], definitions(tailored)[name]
        assert defined["StorageDescriptor"]["Location"] == f"s3://fleet-bucket/fleet/tables/{name}/"
        assert at_root["StorageDescriptor"]["Location"] == f"s3://theirs/tables/{name}/"
        assert (
            ("projection.enabled" in defined["Parameters"]) == bool(defined["PartitionKeys"]) == table.daily
        )
    assert not stack.all("AWS::Glue::Crawler")


def test_projection_covers_all_that_is_kept_whenever_the_stack_is_synthesized(stack, tailored):
    def days(stack):
        return definitions(stack)["events"]["Parameters"]["projection.dt.range"]

    assert (days(stack), days(tailored)) == ("2027-01-01,NOW", "NOW-92DAYS,NOW")
    assert str(datetime.now(UTC).date()) not in tailored.path.read_text()


def test_views_use_the_deployments_database_and_rates(tailored):
    text = definitions(tailored)["report_gpu_hours"]["ViewOriginalText"]
    view = json.loads(b64decode(text.removeprefix("/* Presto View: ").removesuffix(" */")))
    assert view["schema"] == tailored.one("AWS::Glue::Database")["DatabaseInput"]["Name"] == "prod_gpus"
    assert {"name": "cost", "type": "double"} in view["columns"]


def test_queries_are_capped_and_their_results_encrypted_and_expired_away_from_the_store(tailored):
    settings = tailored.one("AWS::Athena::WorkGroup")["WorkGroupConfiguration"]
    assert settings["EnforceWorkGroupConfiguration"] and settings["BytesScannedCutoffPerQuery"] == 10 * 2**30
    assert settings["ResultConfiguration"] == {
        "EncryptionConfiguration": {"EncryptionOption": "SSE_S3"},
        "OutputLocation": f"s3://{tailored.id('AWS::S3::Bucket', 'Results')}/results/",
    }
    [rule] = tailored.one("AWS::S3::Bucket", "Results")["LifecycleConfiguration"]["Rules"]
    assert rule["ExpirationInDays"] == 7
