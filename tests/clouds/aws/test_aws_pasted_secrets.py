"""A secret that is pasted where a name belongs is never repeated."""

import sys
from uuid import uuid4

import pytest
from pydantic import ValidationError

from gpufleet.clouds.aws import CLOUD
from gpufleet.errors import ConfigError
from gpufleet.support.failures import BadCredentials, Denied
from gpufleet_sim.http import Reply


@pytest.fixture
def secret():
    """It is new and has no capitals, so that the last net, `redact`, does not catch it by itself."""
    return f"x1y2{uuid4().hex}"


def refusal(message):
    error = f"<Error><Code>AccessDenied</Code><Message>No access to {message}</Message></Error>"
    return Reply(f"<ErrorResponse>{error}</ErrorResponse>".encode(), 403)


@pytest.mark.parametrize(
    ("variables", "config"),
    [
        ({"AWS_PROFILE": "SECRET"}, ""),
        ({}, "SECRET"),
        ({"AWS_WEB_IDENTITY_TOKEN_FILE": "SECRET", "AWS_ROLE_ARN": "arn:aws:iam::111122223333:role/a"}, ""),
        ({"AWS_WEB_IDENTITY_TOKEN_FILE": __file__, "AWS_ROLE_ARN": "SECRET"}, ""),
        ({"AWS_CONTAINER_CREDENTIALS_FULL_URI": "SECRET"}, ""),
        ({}, "[default]\nrole_arn = arn:aws:iam::111122223333:role/a\nsource_profile = SECRET"),
        ({}, "[default]\ncredential_process = SECRET"),
        ({}, f"[default]\ncredential_process = '{sys.executable}' -c \"exit('SECRET')\""),
        ({}, f"[default]\ncredential_process = '{sys.executable}' -c \"print('SECRET')\""),
    ],
)
def test_in_a_variable_or_a_profile(server, connect, write_profiles, monkeypatch, secret, variables, config):
    server.canned["AssumeRoleWithWebIdentity"] = refusal(secret)
    write_profiles(config.replace("SECRET", secret))
    for name, value in variables.items():
        monkeypatch.setenv(name, value.replace("SECRET", secret))
    with pytest.raises(BadCredentials, match="cannot load AWS credentials") as raised:
        connect(None).scopes()
    try:
        detected = CLOUD.detect()
    except ConfigError as error:
        detected = error
    assert secret not in f"{raised.value} {detected}"


@pytest.mark.parametrize("key", ["role", "external_id"])
def test_in_a_value_that_sts_repeats(server, connect, secret, key):
    server.canned["AssumeRole"] = refusal(secret)
    with pytest.raises(Denied, match="AccessDenied") as raised:
        connect(**{"role": "read", key: secret}).list_clusters()
    assert secret not in str(raised.value) and "No access to" not in str(raised.value)


@pytest.mark.parametrize(("key", "form"), [("profile", "{}"), ("credentials", "env:{}")])
def test_in_a_key_that_names_credentials(connect, secret, key, form):
    aws = connect(None if key == "profile" else "not JSON", **{key: form.format(secret)})
    with pytest.raises(BadCredentials) as raised:
        aws.scopes()
    (problem,) = aws.source.deploy_problems()
    assert secret not in f"{raised.value} {problem}"


@pytest.mark.parametrize("key", ["regions", "accounts"])
def test_in_a_list_of_places(connect, secret, key):
    with pytest.raises(ValidationError) as raised:
        connect(**{key: secret})
    assert secret not in str(raised.value)


def test_a_profile_that_detection_leaves_out_still_stops_the_environments_keys(
    server, connect, monkeypatch, secret
):
    monkeypatch.setenv("AWS_PROFILE", secret)
    assert "profile" not in CLOUD.detect()
    with pytest.raises(BadCredentials, match="does not exist"):
        connect(None).scopes()
    assert not server.weather.calls
