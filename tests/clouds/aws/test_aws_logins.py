"""What works for the AWS CLI works here, as the same identity."""

import json
import os
import time
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from uuid import uuid4

import botocore.session
import pytest
from botocore.utils import JSONFileCache

from gpufleet.clouds.aws import CLOUD
from gpufleet.model.scope import Scope
from gpufleet.support.aws import own_client
from gpufleet.support.failures import BadCredentials, Denied

USUAL, OTHER = "111122223333", "444455556666"
ROLE = f"arn:aws:iam::{OTHER}:role/read"


def test_exported_keys_beat_the_profile_variable(server, connect, write_profiles, monkeypatch):
    filed, exported = server.identities.issue(OTHER), server.identities.issue(USUAL)
    write_profiles(
        f"[profile ml]\nregion=eu-west-1\naws_access_key_id={filed.id}\naws_secret_access_key={filed.secret}"
    )
    monkeypatch.setenv("AWS_PROFILE", "ml")
    assert connect(None, **CLOUD.detect()).scopes() == [Scope("aws", OTHER, "eu-west-1")]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", exported.id)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", exported.secret)
    assert connect(None, **CLOUD.detect()).scopes() == [Scope("aws", USUAL, "eu-west-1")]


def test_the_store_and_the_bus_are_in_the_clis_region(monkeypatch):
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    assert own_client("events").meta.region_name == "eu-west-1"
    monkeypatch.setenv("AWS_REGION", "")
    assert own_client("events").meta.region_name == "us-east-1"


def test_the_session_of_aws_login_is_used(server, connect, write_profiles, monkeypatch, tmp_path):
    user, key = f"arn:aws:iam::{OTHER}:user/pat", server.identities.issue(OTHER, temporary=True)
    write_profiles(f"[default]\nlogin_session = {user}")
    monkeypatch.setenv("AWS_LOGIN_CACHE_DIRECTORY", str(tmp_path))
    with pytest.raises(BadCredentials, match="run `aws login`"):
        connect(None).scopes()
    token = {"accessKeyId": key.id, "secretAccessKey": key.secret, "sessionToken": key.token}
    token |= {"accountId": OTHER, "expiresAt": (datetime.now(UTC) + timedelta(hours=1)).isoformat()}
    cached = {"accessToken": token, "refreshToken": "a", "dpopKey": "b", "clientId": "c"}
    (tmp_path / f"{sha256(user.encode()).hexdigest()}.json").write_text(json.dumps(cached))
    assert connect(None).scopes()[0].account == OTHER


@pytest.fixture
def typed(server, write_profiles, monkeypatch, home):
    """A profile that needs MFA. The function types its argument, and then ends the input."""
    key, server.identities.mfa_code = server.identities.issue(USUAL), "123456"
    write_profiles(
        f"[profile base]\naws_access_key_id={key.id}\naws_secret_access_key={key.secret}\n"
        f"[default]\nregion=us-east-1\nrole_arn={ROLE}\nsource_profile=base\nmfa_serial=device-{uuid4()}"
    )
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
    reading, writing = os.pipe()
    with os.fdopen(reading) as keyboard, os.fdopen(writing, "w") as keys:
        monkeypatch.setattr("sys.stdin", keyboard)
        yield lambda text: (keys.write(text), keys.close())


@pytest.mark.parametrize("minutes", [15, 60])
def test_one_mfa_code_serves_every_source_and_own_client(server, connect, typed, capsys, minutes):
    server.identities.role_lifetime = timedelta(minutes=minutes)
    typed("123456\n" * 9)
    for region in ("us-east-1", "eu-west-1"):
        assert connect(None, regions=region).list_clusters(OTHER, region) == []
    assert own_client("sts").get_caller_identity()["Account"] == OTHER
    assert capsys.readouterr().err.count("Enter MFA code") == 1


def test_a_code_is_asked_for_again_when_the_roles_session_ends(server, connect, typed, capsys):
    server.identities.role_lifetime = timedelta(seconds=0.3)
    typed("123456\n" * 9)
    aws = connect(None)
    aws.scopes()
    server.identities.role_lifetime = timedelta(hours=1)
    time.sleep(0.3)
    assert aws.list_clusters(OTHER) == []
    assert capsys.readouterr().err.count("Enter MFA code") == 2


@pytest.mark.parametrize(
    ("text", "cause"), [("", "needs an MFA code"), ("654321\n" * 9, "MFA code was refused")]
)
def test_a_missing_or_wrong_code_is_named_and_asked_for_once(connect, typed, capsys, text, cause):
    typed(text)
    for _ in range(2):
        with pytest.raises(BadCredentials, match=cause):
            connect(None).scopes()
    assert capsys.readouterr().err.count("Enter MFA code") == 1


def test_the_clis_own_mfa_session_needs_no_terminal(connect, typed, home, capsys):
    cli = botocore.session.Session()
    provider = cli.get_component("credential_provider").get_provider("assume-role")
    provider.cache, provider._prompter = JSONFileCache(home / ".aws/cli/cache"), lambda prompt: "123456"
    cli.get_credentials().get_frozen_credentials()
    typed("")
    assert connect(None).scopes()[0].account == OTHER
    assert "MFA" not in capsys.readouterr().err


def test_a_role_is_assumed_elsewhere_if_sts_is_off_in_the_region(server, connect):
    server.identities.regions_off = {"us-east-2"}
    assert connect(role=ROLE, regions="us-east-2").list_clusters(OTHER, "us-east-2") == []
    server.identities.untrusting = {OTHER}
    with pytest.raises(Denied, match=r"STS is switched off in us-east-2\. Activate"):
        connect(role=ROLE, regions="us-east-2").list_clusters(OTHER, "us-east-2")


def test_keys_work_as_people_paste_them(server, connect):
    key = server.identities.issue(OTHER)
    section = f"[default]\naws_access_key_id = {key.id}\naws_secret_access_key = {key.secret}\n"
    exports = f'export AWS_ACCESS_KEY_ID="{key.id}"\nexport AWS_SECRET_ACCESS_KEY="{key.secret}"'
    for secret in (section, exports, f"'{server.secret_for(OTHER)}'"):
        assert connect(secret).scopes()[0].account == OTHER
    for secret, cause in (
        (section * 2, "several profiles"),
        (server.secret()[:-1], "not valid JSON.*column"),
    ):
        with pytest.raises(BadCredentials, match=cause):
            connect(secret).scopes()
