import json
import time
from datetime import timedelta

import pytest

from gpufleet.clouds.aws import CLOUD
from gpufleet.clouds.aws.source import EC2_REGIONS
from gpufleet.model.scope import Scope
from gpufleet.support.failures import BadCredentials, Denied
from gpufleet_sim.world import CANARY

USUAL, OTHER, THIRD = "111122223333", "444455556666", "777788889999"


def profile(name, key):
    return f"[profile {name}]\naws_access_key_id = {key.id}\naws_secret_access_key = {key.secret}\n"


def test_the_account_is_asked_of_sts_once(server, aws):
    for _ in range(2):
        assert aws.scopes() == [Scope("aws", USUAL, "us-east-1")]
        aws.list_clusters()
    assert server.weather.calls == {"GetCallerIdentity": 1, "ListClusters": 2}


@pytest.mark.parametrize("keys", [{}, {"role": f"arn:aws:iam::{OTHER}:role/read"}])
def test_credentials_of_another_account_list_nothing(server, connect, keys):
    with pytest.raises(BadCredentials, match=f"lead to account {OTHER}, not {USUAL}"):
        connect(server.secret_for(OTHER), **keys).list_clusters()
    assert server.weather.calls["ListClusters"] == 0


def test_refused_keys_are_read_again_and_their_account_is_checked_again(server, connect, write_profiles):
    key = server.identities.issue(USUAL)
    write_profiles(profile("work", key))
    aws = connect(None, profile="work")
    aws.list_clusters()
    key.expired = True
    write_profiles(profile("work", server.identities.issue(OTHER)))
    with pytest.raises(BadCredentials, match="ExpiredToken"):
        aws.list_clusters()
    with pytest.raises(BadCredentials, match=f"lead to account {OTHER}"):
        aws.list_clusters()
    assert aws.list_clusters(OTHER) == []


def test_a_profile_assumes_its_own_role_at_the_sources_endpoint(server, connect, write_profiles):
    chained = f"[profile work]\nrole_arn = arn:aws:iam::{OTHER}:role/read\nsource_profile = base\n"
    write_profiles(profile("base", server.identities.issue(USUAL)) + chained)
    assert connect(None, profile="work").scopes() == [Scope("aws", OTHER, "us-east-1")]


def test_a_missing_profile_is_named_and_the_environments_keys_are_not_used(server, connect):
    with pytest.raises(BadCredentials, match="typo"):
        connect(None, profile="typo").scopes()
    assert not server.weather.calls


def test_a_profiles_missing_helper_program_is_named(connect, write_profiles, tmp_path):
    write_profiles(f"[profile work]\ncredential_process = {tmp_path}/absent-helper\n")
    with pytest.raises(BadCredentials, match="absent-helper"):
        connect(None, profile="work").scopes()


def test_no_credentials_at_all_is_said_plainly(connect, write_profiles):
    with pytest.raises(BadCredentials, match="no AWS credentials were found"):
        connect(None).scopes()


@pytest.mark.parametrize("secret", [CANARY, "[]", '{"type": "service_account"}', '{"AccessKeyId": 1}'])
def test_the_wrong_kind_of_secret_names_the_kind_needed(server, connect, secret):
    with pytest.raises(BadCredentials, match=r"env:KEYS does not hold AWS access keys.*SecretAccessKey"):
        connect(secret, credentials="env:KEYS").scopes()
    assert not server.weather.calls


def test_keys_are_accepted_as_the_aws_cli_prints_or_stores_them(server, connect):
    key = server.identities.issue(OTHER, temporary=True)
    printed = {"AccessKeyId": key.id, "SecretAccessKey": key.secret, "SessionToken": key.token}
    stored = {
        "aws_access_key_id": key.id,
        "aws_secret_access_key": key.secret,
        "aws_session_token": key.token,
    }
    for secret in ({"Credentials": printed}, stored):
        assert connect(json.dumps(secret)).scopes()[0].account == OTHER


def test_a_signature_error_does_not_repeat_the_token(server, connect):
    key = server.identities.issue(USUAL, temporary=True)
    secret = json.dumps({"AccessKeyId": key.id, "SecretAccessKey": "mistyped", "SessionToken": key.token})
    with pytest.raises(BadCredentials, match="SignatureDoesNotMatch") as raised:
        connect(secret).scopes()
    assert CANARY not in str(raised.value)


def test_each_account_is_read_through_its_own_role_assumed_once(world, server, connect):
    server.identities.external_id = "fleet-1"
    world.add_cluster("aws", "a")
    world.add_cluster("aws", "b", account=OTHER)
    aws = connect(accounts=[USUAL, OTHER], role="team/read", external_id="fleet-1")
    assert [aws.list_clusters(scope.account)[0].name for scope in aws.scopes() * 2] == ["a", "b", "a", "b"]
    assert server.identities.assumed == [f"arn:aws:iam::{a}:role/team/read" for a in (USUAL, OTHER)]
    assert set(server.weather.calls) == {"AssumeRole", "ListClusters"}


def test_a_wrong_external_id_is_denied_with_advice(server, connect):
    server.identities.external_id = "fleet-1"
    with pytest.raises(Denied, match=r"AssumeRole.*external_id"):
        connect(role="read", external_id="fleet-2").list_clusters()


def test_a_role_is_assumed_again_before_it_expires_and_after_it_is_refused(server, connect, monkeypatch):
    aws = connect(accounts=[USUAL], role="read")
    server.identities.role_lifetime = timedelta(minutes=2)
    aws.list_clusters()
    server.identities.role_lifetime = timedelta(hours=1)
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + 100)
    aws.list_clusters()
    assert len(server.identities.assumed) == 2
    server.weather.inject("unauthenticated", "ListClusters", times=1)
    with pytest.raises(BadCredentials):
        aws.list_clusters()
    aws.list_clusters()
    assert len(server.identities.assumed) == 3


def test_an_organizations_live_accounts_are_found_and_filtered(server, connect):
    server.accounts = {f"{n:012d}": {} for n in range(25)}
    server.accounts |= {OTHER: {"Name": "sandbox-1"}, THIRD: {"State": "SUSPENDED"}}
    lister = f"arn:aws:iam::{USUAL}:role/list"
    aws = connect(organization=True, role="read", organization_role=lister, exclude=["sandbox-*"])
    assert [scope.account for scope in aws.scopes()] == [f"{n:012d}" for n in range(25)]
    assert server.identities.assumed == [lister]
    server.weather.inject("denied", "ListAccounts", skip=1)
    with pytest.raises(Denied, match="organizations:ListAccounts"):
        aws.scopes()


def test_discovery_leaves_out_closed_regions_and_keeps_those_that_merely_fail(server, connect):
    server.closed_regions = {
        "ca-central-1": "unsupported",
        "eu-south-2": "disabled",
        "sa-east-1": "forbidden",
        "af-south-1": "disabled",
    }
    server.weather.inject("denied", "ListClusters", times=2)
    aws = connect(regions="all")
    open_regions = set(EC2_REGIONS) - {"eu-south-2", "sa-east-1", "af-south-1"}
    assert {scope.region for scope in aws.scopes()} >= open_regions
    assert {scope.region for scope in aws.scopes()} == open_regions


def test_an_account_that_cannot_be_read_anywhere_keeps_scopes_that_will_say_so(server, connect):
    server.identities.untrusting = {OTHER}
    server.closed_regions = dict.fromkeys(EC2_REGIONS, "forbidden")
    scopes = connect(regions="all", accounts=[USUAL, OTHER], role="read").scopes()
    assert scopes == [Scope("aws", a, region) for a in (USUAL, OTHER) for region in EC2_REGIONS]


@pytest.mark.parametrize("reason", ["unsupported", "disabled", "forbidden"])
def test_a_closed_region_is_an_error_and_never_zero_clusters(server, connect, reason):
    server.closed_regions = {"eu-south-2": reason}
    with pytest.raises(Denied, match="from `regions`"):
        connect(regions=["eu-south-2"]).list_clusters(region="eu-south-2")


def test_detection_finds_the_current_profile_and_its_region(write_profiles, monkeypatch):
    assert CLOUD.detect() is None
    write_profiles("[default]\noutput = json\n[profile work]\nregion = us-west-2\n")
    assert CLOUD.detect() == {"cloud": "aws", "regions": ["all"]}
    monkeypatch.setenv("AWS_PROFILE", "work")
    assert CLOUD.detect() == {"cloud": "aws", "regions": ["us-west-2"], "profile": "work"}
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    assert CLOUD.detect()["regions"] == ["eu-west-1"]
