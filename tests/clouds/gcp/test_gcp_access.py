import json
import traceback

import pytest

from gpufleet.clouds.gcp import CLOUD
from gpufleet.clouds.gcp.auth import credentials_of
from gpufleet.support.failures import BadCredentials, Denied, Malformed, Unavailable
from gpufleet_sim.gcp.tokens import PROVIDER, REFRESH_TOKEN, SERVICE_ACCOUNT, service_account_key
from gpufleet_sim.world import CANARY

USER = {"type": "authorized_user", "client_id": "id", "client_secret": CANARY, "refresh_token": REFRESH_TOKEN}
ACCOUNTS = "https://iamcredentials.googleapis.com/v1/projects/-/serviceAccounts"


@pytest.fixture
def key():
    return json.dumps(service_account_key())


@pytest.fixture
def default_credentials(tmp_path, monkeypatch):
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path))
    return lambda info: (tmp_path / "application_default_credentials.json").write_text(json.dumps(info))


def test_a_key_is_exchanged_once_for_a_token_that_serves_later_syncs(google, watch, train, key):
    watcher = watch(key)
    watcher.read(), watcher.read()
    assert google.weather.calls["Token"] == 1
    assert set(google.callers) == {(SERVICE_ACCOUNT, None)}


def test_a_token_is_refreshed_before_it_expires(google, watch, key):
    google.tokens.lifetime = 60
    watcher = watch(key)
    watcher.read_all(), watcher.read_all()
    assert google.weather.calls == {"Token": 2, "ListClusters": 2}


def test_a_revoked_token_is_replaced_within_the_sync(google, watch, train, key):
    watcher = watch(key)
    watcher.read()
    google.tokens.principals.clear()
    assert len(watcher.read().nodes) == 3
    assert google.weather.calls["Token"] == 2


@pytest.mark.parametrize(
    ("fault", "error", "attempts"),
    [
        ("unavailable", Unavailable, 3),
        ("denied", BadCredentials, 1),
        ("html", Malformed, 1),
        ("empty", Malformed, 1),
    ],
)
def test_a_failed_exchange_follows_the_shared_retry_policy(google, watch, key, fault, error, attempts):
    google.weather.inject(fault, "Token")
    with pytest.raises(error, match=r"^Token: "):
        watch(key).read_all()
    assert google.weather.calls == {"Token": attempts}


@pytest.mark.parametrize(
    ("secret", "cause"),
    [
        (json.dumps(USER), "`type` is not service_account"),
        (
            '{"type": "service_account", "private_key": "' + CANARY,
            r"not valid JSON \(unterminated string.* line 1, column 44",
        ),
        (json.dumps({"type": "service_account", "private_key": CANARY}), "incomplete or damaged"),
        (f"-----BEGIN PRIVATE KEY-----\n{CANARY}", r"service account key \(JSON\) or an access token"),
    ],
)
def test_the_wrong_kind_of_secret_is_named_and_no_other_identity_is_tried(
    google, watch, monkeypatch, secret, cause
):
    monkeypatch.setenv("GOOGLE_OAUTH_ACCESS_TOKEN", google.secret())
    with pytest.raises(BadCredentials, match=f"env:KEY.*{cause}") as raised:
        watch(secret, credentials="env:KEY").read_all()
    assert CANARY not in str(raised.value)
    assert not google.weather.calls


def test_a_key_whose_token_uri_is_not_googles_is_refused():
    source = CLOUD.source_model(cloud="gcp", projects=["my-project"])
    with pytest.raises(BadCredentials, match="token_uri"):
        credentials_of(
            source, json.dumps(service_account_key() | {"token_uri": "https://example.invalid/token"})
        )


def test_with_no_credentials_the_error_names_both_conventions(google, watch):
    watcher = watch(None)
    assert len(watcher.scopes()) == 1
    with pytest.raises(BadCredentials, match=r"GOOGLE_OAUTH_ACCESS_TOKEN.*application default credentials"):
        watcher.read_all()
    assert not google.weather.calls


def test_the_token_variable_comes_first_and_is_read_anew(google, watch, monkeypatch, default_credentials):
    default_credentials(USER)
    watcher = watch(None)
    monkeypatch.setenv("GOOGLE_OAUTH_ACCESS_TOKEN", "ya29.expired")
    with pytest.raises(BadCredentials, match="401"):
        watcher.read_all()
    monkeypatch.setenv("GOOGLE_OAUTH_ACCESS_TOKEN", google.secret())
    assert watcher.read_all() == []
    assert "Token" not in google.weather.calls


def test_a_users_default_credentials_send_their_quota_project(google, watch, default_credentials):
    default_credentials(USER | {"quota_project_id": "billing"})
    watch(None).read_all()
    assert set(google.callers) == {("user", "billing")}


def test_a_closed_quota_project_is_not_blamed_on_the_role(google, watch, default_credentials):
    default_credentials(USER | {"quota_project_id": "billing"})
    google.closed_quota_projects.add("billing")
    with pytest.raises(Denied, match=r"project billing.*Grant `serviceusage\.services\.use`"):
        watch(None).read_all()


def test_default_credentials_may_impersonate_a_service_account(google, watch, default_credentials):
    url = f"{ACCOUNTS}/{SERVICE_ACCOUNT}:generateAccessToken"
    default_credentials(
        {
            "type": "impersonated_service_account",
            "service_account_impersonation_url": url,
            "source_credentials": USER,
        }
    )
    watch(None).read_all()
    assert set(google.callers) == {(SERVICE_ACCOUNT, None)}


def test_a_named_file_that_is_missing_does_not_fall_back(watch, monkeypatch, tmp_path, default_credentials):
    default_credentials(USER)
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "typo.json"))
    with pytest.raises(BadCredentials, match=r"typo\.json"):
        watch(None).read_all()


def test_a_netrc_entry_does_not_replace_the_token(google, watcher, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login someone password else")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert watcher.read_all() == []


@pytest.mark.parametrize(("account", "principal"), [(None, "federated"), (SERVICE_ACCOUNT, SERVICE_ACCOUNT)])
def test_an_aws_identity_is_federated_with_no_key(google, watch, train, monkeypatch, account, principal):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "session-token")
    watcher = watch(None, workload_identity_provider=PROVIDER, service_account=account)
    assert len(watcher.read().nodes) == 3
    assert set(google.callers) == {(principal, None)}
    assert set(google.weather.calls) == {"Token", "ListClusters", "ListNodes", "ListInstances"}


def test_federation_follows_boto3s_chain_beyond_the_environment(google, watch, monkeypatch, tmp_path):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    watcher = watch(None, workload_identity_provider=PROVIDER)
    with pytest.raises(BadCredentials, match="needs AWS credentials"):
        watcher.read_all()
    (tmp_path / "credentials").write_text("[default]\naws_access_key_id=filed\naws_secret_access_key=away")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    google.tokens.aws_keys = {"filed": "away"}
    assert watcher.read_all() == []


def test_federation_fails_on_a_wrong_signature_audience_or_service_account(google, watch):
    with pytest.raises(BadCredentials, match="audience"):
        watch(None, workload_identity_provider=f"{PROVIDER}2").read_all()
    with pytest.raises(BadCredentials, match="getAccessToken"):
        watch(None, workload_identity_provider=PROVIDER, service_account=f"x{SERVICE_ACCOUNT}").read_all()
    google.tokens.aws_keys["simulated"] = "another"
    with pytest.raises(BadCredentials, match="signature"):
        watch(None, workload_identity_provider=PROVIDER).read_all()


def test_detection_takes_the_project_from_the_environment_gcloud_or_the_credentials(
    monkeypatch, tmp_path, default_credentials
):
    assert CLOUD.detect() is None
    default_credentials(USER | {"quota_project_id": "from-file"})
    assert CLOUD.detect() == {"cloud": "gcp", "projects": ["from-file"]}
    (tmp_path / "configurations").mkdir()
    (tmp_path / "configurations" / "config_work").write_text("[core]\nproject = from-gcloud")
    (tmp_path / "active_config").write_text("work\n")
    assert CLOUD.detect()["projects"] == ["from-gcloud"]
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "from-variable")
    assert CLOUD.detect()["projects"] == ["from-variable"]


def external_account(**credential_source):
    return {
        "type": "external_account",
        "audience": f"//iam.googleapis.com/{PROVIDER}",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": "https://sts.googleapis.com/v1/token",
        "credential_source": credential_source,
    }


@pytest.mark.parametrize("pasted", [json.dumps(USER), f"1//{CANARY}", f"{CANARY}=" * 40])
@pytest.mark.parametrize(
    ("variable", "named"),
    [
        ("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_APPLICATION_CREDENTIALS"),
        ("CLOUDSDK_CONFIG", "no application default credentials"),
    ],
)
def test_a_secret_in_place_of_a_path_is_not_shown(watch, monkeypatch, variable, named, pasted):
    monkeypatch.setenv(variable, pasted)
    with pytest.raises(BadCredentials, match=named) as raised:
        watch(None).read_all()
    assert CANARY not in "".join(traceback.format_exception(raised.value))
    assert CLOUD.detect() is None


@pytest.mark.parametrize("key", ["file", "url"])
def test_a_secret_in_an_external_accounts_source_is_not_shown(google, watch, default_credentials, key):
    default_credentials(
        external_account(**{key: {"file": CANARY, "url": f"{google.endpoint}/{CANARY}"}[key]})
    )
    with pytest.raises(BadCredentials, match=r"`credential_source`|a URL in the credentials") as raised:
        watch(None).read_all()
    assert CANARY not in "".join(traceback.format_exception(raised.value))


def test_detection_offers_nothing_but_a_project_id(monkeypatch, default_credentials):
    default_credentials(USER)
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", json.dumps(USER))
    assert CLOUD.detect() is None


@pytest.mark.parametrize("kind", ["key", "user", "federated"])
def test_google_auth_still_accepts_our_transport_and_its_response(
    google, watch, key, default_credentials, kind
):
    """Each kind of credentials calls the transport, and reads its response, with code of its own."""
    default_credentials(USER)
    keys = {"workload_identity_provider": PROVIDER} if kind == "federated" else {}
    assert watch(key if kind == "key" else None, **keys).read_all() == []
    assert google.weather.calls == {"Token": 1, "ListClusters": 1}
