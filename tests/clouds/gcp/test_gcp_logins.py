"""What works for gcloud works here."""

import json
from base64 import b64encode

import pytest

from gpufleet.clouds.gcp import CLOUD
from gpufleet.support.failures import BadCredentials, Denied
from gpufleet_sim.gcp.tokens import REFRESH_TOKEN, service_account_key
from gpufleet_sim.world import CANARY
from tests.support.logins import TOKEN_PATH, Metadata, install_program

USER = {"type": "authorized_user", "client_id": "id", "client_secret": CANARY, "refresh_token": REFRESH_TOKEN}


@pytest.fixture
def configure(google, tmp_path, monkeypatch):
    """Writes a configuration, for a gcloud whose token stands for "gcloud"."""
    google.tokens.principals["ya29.borrowed"] = "gcloud"
    asked = "$* $CLOUDSDK_CORE_CHECK_GCE_METADATA"
    script = f'echo a warning >&2; [ "{asked}" = "auth print-access-token false" ] && echo ya29.borrowed'
    install_program(tmp_path, monkeypatch, "gcloud", script)
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path))
    (tmp_path / "configurations").mkdir()
    return lambda text, name="default": (tmp_path / "configurations" / f"config_{name}").write_text(text)


def test_gclouds_own_login_is_enough(google, watch, configure, monkeypatch):
    configure("[core]\nproject = other")
    configure("[core]\naccount = pat@example.com\nproject = ml\n[billing]\nquota_project = paying", "work")
    assert CLOUD.detect() is None
    monkeypatch.setenv("CLOUDSDK_ACTIVE_CONFIG_NAME", "work")
    assert CLOUD.detect() == {"cloud": "gcp", "projects": ["ml"]}
    watch(None).read_all()
    assert set(google.callers) == {("gcloud", "paying")}


@pytest.mark.parametrize(
    ("variable", "value", "caller"),
    [
        ("CLOUDSDK_CORE_ACCOUNT", "pat@example.com", ("user", None)),
        ("GOOGLE_CLOUD_QUOTA_PROJECT", "paying", ("user", "paying")),
        ("CLOUDSDK_AUTH_ACCESS_TOKEN", "ya29.borrowed", ("gcloud", None)),
        ("CLOUDSDK_AUTH_IMPERSONATE_SERVICE_ACCOUNT", "reader@example.com", ("gcloud", None)),
        ("CLOUDSDK_AUTH_CREDENTIAL_FILE_OVERRIDE", "key.json", ("gcloud", None)),
    ],
)
def test_only_an_override_of_gclouds_beats_the_default_credentials(
    google, watch, configure, tmp_path, monkeypatch, variable, value, caller
):
    (tmp_path / "application_default_credentials.json").write_text(json.dumps(USER))
    monkeypatch.setenv(variable, value)
    watch(None).read_all()
    assert set(google.callers) == {caller}


def test_a_gcloud_that_fails_is_named_but_not_quoted(watch, configure, tmp_path, monkeypatch):
    configure("[core]\naccount = pat@example.com")
    install_program(tmp_path, monkeypatch, "gcloud", "echo hush; echo hush >&2; exit 1")
    with pytest.raises(BadCredentials, match="Run `gcloud auth print-access-token`") as raised:
        watch(None).read_all()
    assert "hush" not in str(raised.value)


def test_a_workforce_login_is_renewed_until_it_ends(google, watch, configure, tmp_path):
    login = USER | {
        "type": "external_account_authorized_user",
        "token_url": "https://sts.googleapis.com/token",
    }
    path = tmp_path / "application_default_credentials.json"
    path.write_text(json.dumps(login))
    assert watch(None).read_all() == []
    path.write_text(json.dumps(login | {"refresh_token": "ended"}))
    with pytest.raises(BadCredentials, match="application-default login` again"):
        watch(None).read_all()


def test_the_vms_identity_is_used_only_when_it_is_asked_for(google, watch, configure, monkeypatch):
    configure("[core]\naccount = 1-compute@developer.gserviceaccount.com")
    google.tokens.principals["ya29.machine"] = "vm"
    with Metadata({TOKEN_PATH: {"access_token": "ya29.machine", "expires_in": 3000}}) as metadata:
        monkeypatch.setenv("GCE_METADATA_HOST", metadata.host)
        with pytest.raises(BadCredentials, match='credentials = "vm"'):
            watch(None).read_all()
        assert metadata.asked == []
        monkeypatch.setenv("GOOGLE_OAUTH_ACCESS_TOKEN", google.secret())
        watcher = watch(None, credentials="vm")
        watcher.read_all(), watcher.read_all()
        assert (set(google.callers), len(metadata.asked)) == ({("vm", None)}, 1)
        metadata.pages.clear()
        with pytest.raises(BadCredentials, match="service account attached"):
            watch(None, credentials="vm").read_all()


def test_a_key_works_as_people_paste_it(google, watch):
    key = json.dumps(service_account_key())
    pasted = (
        f"'{key}'",
        b64encode(key.encode()).decode(),
        key.replace("\\n", "\n"),
        key.replace("\\n", "\\\\n"),
    )
    for secret in (*pasted, f"Bearer {google.secret()}"):
        assert watch(secret).read_all() == []


@pytest.mark.parametrize("path", ['"{}/key.json"', "{}/key.json\r", "~/key.json", "$HOME/key.json"])
def test_a_path_works_as_people_paste_it(watch, home, monkeypatch, path):
    (home / "key.json").write_text(json.dumps(USER), encoding="utf-16")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", path.format(home))
    assert watch(None).read_all() == []


@pytest.mark.parametrize(("typo", "meant"), [("us-centrl1", "us-central1"), ("europ-west4", "europe-west4")])
def test_a_region_near_a_usual_one_is_tried_and_only_its_failure_hints(google, watch, typo, meant):
    assert watch(regions=typo).read_all() == []
    google.weather.inject("denied")
    with pytest.raises(Denied, match=f"did you mean '{meant}'"):
        watch(regions=typo).read_all()


def test_a_user_with_no_home_folder_can_use_a_secret(watch, monkeypatch):
    monkeypatch.delenv("CLOUDSDK_CONFIG")
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert watch().read_all() == []
