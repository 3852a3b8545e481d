"""From a bare machine to a checked config."""

import json
import re

import pytest

from gpufleet.clouds import cloud_names
from gpufleet.config import load_config
from gpufleet_sim.server import simulate


@pytest.fixture
def aws_profile(tmp_path, monkeypatch, world):
    world.add_cluster("aws", "train", 2, region="eu-north-1")
    with simulate("aws", world) as server:
        keys = json.loads(server.secret())
        key_id, secret = keys.values()
        profile = (
            f"[profile lab]\nregion=eu-north-1\naws_access_key_id={key_id}\naws_secret_access_key={secret}\n"
        )
        (tmp_path / "aws-config").write_text(profile)
        for name in ("AWS_DEFAULT_REGION", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.delenv(name)
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws-config"))
        monkeypatch.setenv("AWS_PROFILE", "lab")
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        yield


def test_an_aws_profile_is_enough(gpufleet, aws_profile):
    assert gpufleet("sync").code == 0
    status = gpufleet("status").out
    assert "16 of 16 GPUs ready" in status and "aws/111122223333/eu-north-1" in status


def test_with_nothing_at_all_sync_says_what_to_do(gpufleet, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    ran = gpufleet("sync")
    assert ran.code == 2 and "gpufleet init" in ran.err


def test_init_writes_a_working_config_once(gpufleet, aws_profile, tmp_path):
    assert gpufleet("init").code == 0
    path = tmp_path / "gpufleet.toml"
    written = path.read_text()
    assert gpufleet("sync", "-o", "json").json[0]["nodes"] == 2
    assert gpufleet("init").code == 2 and path.read_text() == written
    path.write_text(re.sub(r"(?m)^# (?=\[\[|(?!credentials)\w+ = )", "", written))
    assert [source.cloud for source in load_config(path).sources] == cloud_names()


@pytest.fixture
def all_clouds(harness_for, world, backplane):
    for cloud in cloud_names():
        world.add_cluster(cloud, "train", 3)
    return harness_for(*cloud_names(), store=f"s3://{backplane.bucket}/fleet", bus="gpufleet")


def test_check_tries_everything_and_commits_nothing(gpufleet, all_clouds, backplane):
    ran = gpufleet("check", "-o", "json")
    worked = {finding["call"] for finding in ran.json if finding["result"] == "ok"}
    assert ran.code == 0 and "failed" not in {finding["result"] for finding in ran.json}
    assert {"DescribeClusterNode", "conditional write", "PutEvents"} <= worked
    assert {server.members_call for server in all_clouds.servers} <= worked
    assert all_clouds.weather.calls["DescribeClusterNode"] == 1
    assert (backplane.delivered, all_clouds.fleet.ledger.heads()) == ([], [])


def test_check_says_what_a_denial_costs_and_what_fixes_it(gpufleet, all_clouds, backplane):
    all_clouds.weather.inject("denied", "ListTags")
    ran = gpufleet("check")
    assert ran.code == 0 and "costs: labels" in ran.err and "fix: Grant `sagemaker:ListTags`" in ran.err
    all_clouds.weather.inject("denied", "ListClusterNodes")
    backplane.buses.clear()
    backplane.weather.inject("denied", "PutObject")
    ran = gpufleet("check", "-o", "json")
    fatal = [f["call"] for f in ran.json if f["required"] and f["result"] == "failed"]
    assert (ran.code, fatal) == (1, ["ListClusterNodes", "conditional write", "DescribeEventBus"])


def test_policy_prints_grants_ready_to_apply(gpufleet, all_clouds):
    everything = gpufleet("policy").out
    assert all(
        grant in everything
        for grant in ("compute.auditor", "compute-gpu-memory-clusters", "hypercomputecluster")
    )
    actions = {
        action for s in gpufleet("policy", "--cloud", "aws").json["Statement"] for action in s["Action"]
    }
    assert "sagemaker:ListClusters" in actions
    assert all(re.match(r"\w+:(List|Describe|Get)", action) for action in actions)
    assert "arn:aws:s3:::fleet-bucket/fleet/*" in gpufleet("policy", "--cloud", "store").out
