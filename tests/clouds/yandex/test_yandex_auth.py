import json
import time

import pytest

from gpufleet.support.failures import BadCredentials, CloudError, Denied, Malformed, Unavailable
from gpufleet.support.redaction import redact
from gpufleet_sim.world import CANARY
from gpufleet_sim.yandex.federation import FederationServer
from gpufleet_sim.yandex.iam import SERVICE_ACCOUNT

CREATE = "IamTokenService.Create"


@pytest.fixture(autouse=True)
def clusters(world):
    for number in range(3):
        world.add_cluster("yandex", f"train-{number}", 1)


@pytest.fixture
def federation(server):
    with FederationServer(server.iam) as running:
        yield running


@pytest.fixture
def keyless(connect, federation):
    return connect(None, service_account=SERVICE_ACCOUNT, token_url=f"{federation.endpoint}/oauth/token")


def test_one_token_serves_many_syncs_and_is_never_shown(server, connect, read):
    session = connect()
    assert read(session) == read(session)
    assert [redact(token) for token in server.iam.tokens] == ["[redacted]"]


def test_a_token_is_renewed_before_it_expires(server, connect, read, monkeypatch):
    server.iam.token_seconds = 600
    session, real = connect(), time.time
    read(session)
    server.weather.inject("denied", CREATE)
    monkeypatch.setattr(time, "time", lambda: real() + 500)
    with pytest.raises(Denied, match=CREATE):
        read(session)


def test_a_token_revoked_in_mid_sync_is_replaced_once_for_all_clusters(server, connect, read):
    session = connect()
    read(session)
    (first,) = server.iam.tokens
    server.weather.before_call = lambda call: call == server.members_call and server.iam.tokens.pop(first, 0)
    assert len(read(session)) == 3
    assert server.weather.calls[CREATE] == 2


def test_a_new_token_that_is_refused_too_ends_the_attempt(server, read):
    server.weather.inject("unauthenticated", server.list_call)
    with pytest.raises(BadCredentials):
        read()
    assert server.weather.calls[server.list_call] == 2


def test_an_iam_token_is_used_as_it_is_until_it_expires(server, connect, read):
    session = connect(server.iam.issue())
    assert len(read(session)) == 3
    server.iam.tokens.clear()
    with pytest.raises(BadCredentials, match="12 hours"):
        read(session)
    assert CREATE not in server.weather.calls


def test_a_rotated_key_file_is_picked_up(server, connect, read, monkeypatch, tmp_path):
    path, session = tmp_path / "key.json", connect(None)
    monkeypatch.setenv("YC_SERVICE_ACCOUNT_KEY_FILE", str(path))
    with pytest.raises(BadCredentials, match=r"cannot read the YC_SERVICE_ACCOUNT_KEY_FILE file .*key\.json"):
        read(session)
    for key_id in (server.iam.key_id, "ajerotated"):
        server.iam.key_id = key_id
        path.write_text(server.secret(), encoding="utf-8-sig")
        assert len(read(session)) == 3
    assert server.weather.calls[CREATE] == 2


def test_the_key_file_variable_may_hold_the_key_itself(server, connect, read, monkeypatch):
    monkeypatch.setenv("YC_SERVICE_ACCOUNT_KEY_FILE", server.secret())
    assert len(read(connect(None))) == 3


def test_a_refused_token_variable_never_falls_back_to_the_key(server, connect, read, monkeypatch):
    monkeypatch.setenv("YC_SERVICE_ACCOUNT_KEY_FILE", server.secret())
    monkeypatch.setenv("YC_IAM_TOKEN", "t1.expired.token")
    session = connect(None)
    with pytest.raises(BadCredentials):
        read(session)
    monkeypatch.setenv("YC_IAM_TOKEN", server.iam.issue() + "\n")
    assert len(read(session)) == 3
    assert CREATE not in server.weather.calls


@pytest.mark.parametrize("variable", ["YC_IAM_TOKEN", "YC_SERVICE_ACCOUNT_KEY_FILE"])
@pytest.mark.parametrize("form", ["{}", "y0_{}", '{{"key": "{}"}}'])
def test_a_secret_of_another_kind_in_a_variable_is_not_repeated(connect, read, monkeypatch, variable, form):
    # Unlike the canary, no other test registers this one for redaction.
    secret = "m4z8c1v6b3n9l2j7h5g0"
    monkeypatch.setenv(variable, form.format(secret))
    with pytest.raises(BadCredentials, match=variable) as raised:
        read(connect(None))
    assert secret not in str(raised.value)


def test_no_credentials_is_an_error_that_names_the_variables(server, connect, read):
    with pytest.raises(BadCredentials, match="neither YC_IAM_TOKEN nor YC_SERVICE_ACCOUNT_KEY_FILE"):
        read(connect(None))
    assert not server.weather.calls


@pytest.mark.parametrize(
    ("secret", "kind"),
    [
        (f"y0_{CANARY}", "an OAuth token"),
        (f"AQVN{CANARY}", "an API key"),
        (f"YCAJE{CANARY}x", "an S3-style"),
        (json.dumps({"access_key": {"key_id": f"YCAJE{CANARY}x"}, "secret": CANARY}), "an S3-style"),
        (f"[default]\naws_access_key_id = {CANARY}", "an AWS access key"),
        (json.dumps({"type": "service_account", "private_key": CANARY}), "a Google Cloud credential"),
        (f"[DEFAULT]\nuser=ocid1.user.oc1..{CANARY}", "an OCI key"),
        (f"-----BEGIN PRIVATE KEY-----\n{CANARY}", "a bare private key"),
        (json.dumps({"id": "aje1", "private_key": CANARY}), "JSON that lacks one of"),
        (json.dumps({"id": "a", "service_account_id": "b", "private_key": CANARY}), "not an RSA private key"),
        (f"t1.{CANARY}\nx-other: header", "neither a key nor an IAM token"),
    ],
)
def test_a_secret_of_the_wrong_kind_is_named_and_sent_nowhere(server, connect, read, secret, kind):
    with pytest.raises(BadCredentials, match=f"{kind}.*needs a service account's authorized key") as raised:
        read(connect(secret))
    assert CANARY not in str(raised.value)
    assert not server.weather.calls


@pytest.mark.parametrize("wrong", ["id", "private_key"])
def test_a_refused_key_is_a_credentials_error_and_is_not_retried(server, connect, read, wrong):
    stale = json.loads(server.secret())
    server.iam.key_id = "ajerotated"
    with pytest.raises(BadCredentials, match="key still exists"):
        read(connect(json.dumps(json.loads(server.secret()) | {wrong: stale[wrong]})))
    assert server.weather.calls == {CREATE: 1}


def test_a_key_is_signed_for_its_installation(server, connect, read):
    server.iam.audience = "https://iam.api.yandexcloud.kz/iam/v1/tokens"
    assert len(read(connect(installation="kz"))) == 3
    with pytest.raises(BadCredentials, match="`installation`"):
        read(connect())


def test_an_empty_reply_is_not_a_token(server, read):
    server.weather.inject("empty", CREATE)
    with pytest.raises(Malformed, match="no token"):
        read()


def test_keyless_access_trades_a_signed_aws_token_once(server, federation, keyless, read):
    assert len(read(keyless)) == len(read(keyless)) == 3
    assert federation.weather.calls == {"GetWebIdentityToken": 1, "TokenExchange": 1}
    assert CREATE not in server.weather.calls
    assert [redact(token) for token in server.iam.tokens] == ["[redacted]"]


@pytest.mark.parametrize("trust", ["trusted_key", "trusted_audience", "trusted_subject"])
def test_a_federation_that_trusts_something_else_refuses(federation, keyless, read, trust):
    setattr(federation, trust, "ajerotated")
    with pytest.raises(BadCredentials, match="issuer and audience"):
        read(keyless)


@pytest.mark.parametrize(
    ("call", "fault", "kind", "says"),
    [
        ("GetWebIdentityToken", "denied", Denied, "sts:GetWebIdentityToken"),
        ("GetWebIdentityToken", "gone", Denied, "enable-outbound-web-identity-federation"),
        ("GetWebIdentityToken", "unauthenticated", BadCredentials, "AWS credentials"),
        ("GetWebIdentityToken", "html", Malformed, "reply"),
        ("GetWebIdentityToken", "reset", Unavailable, "ConnectionClosed"),
        ("TokenExchange", "gone", Malformed, "token_url"),
        ("TokenExchange", "html", Malformed, "reply"),
        ("TokenExchange", "reset", Unavailable, "no answer"),
    ],
)
def test_keyless_failures_name_the_call_and_the_cure(federation, keyless, read, call, fault, kind, says):
    federation.weather.inject(fault, call)
    with pytest.raises(kind, match=f"{call}.*{says}"):
        read(keyless)


@pytest.mark.parametrize("fault", ["throttled", "unavailable"])
def test_keyless_calls_are_retried_by_the_shared_policy(federation, keyless, read, fault):
    for call in ("GetWebIdentityToken", "TokenExchange"):
        federation.weather.inject(fault, call, times=1)
    assert len(read(keyless)) == 3
    assert set(federation.weather.calls.values()) == {2}


def test_an_exchange_that_drips_does_not_block_the_next_sync(federation, keyless, read):
    federation.weather.inject("drip", "TokenExchange", times=1)
    with pytest.raises(CloudError):
        read(keyless, seconds=1)
    federation.weather.clear()
    assert len(read(keyless)) == 3


def test_keyless_access_with_no_aws_identity_says_so(federation, keyless, read, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(BadCredentials, match="needs AWS credentials"):
        read(keyless)
    assert not federation.weather.calls
