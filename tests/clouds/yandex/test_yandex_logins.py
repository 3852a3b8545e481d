"""What works for yc works here, as the same identity."""

import json
from base64 import b64encode

import pytest
import yaml

from gpufleet.clouds.yandex import CLOUD
from gpufleet.support.failures import BadCredentials
from gpufleet_sim.world import CANARY
from tests.support.logins import TOKEN_PATH, Metadata, install_program


@pytest.fixture
def write_profiles(home):
    path = home / ".config/yandex-cloud/config.yaml"
    path.parent.mkdir(parents=True)

    def write(**profiles):
        path.write_text(yaml.safe_dump({"current": next(iter(profiles)), "profiles": profiles}))
        return path

    return write


def test_a_profiles_key_needs_no_yc_and_variables_come_first(
    server, connect, read, write_profiles, monkeypatch
):
    write_profiles(robot={"service-account-key": json.loads(server.secret())})
    assert read(connect(None)) == []
    monkeypatch.setenv("YC_TOKEN", "t1.expired.token")
    with pytest.raises(BadCredentials, match="12 hours"):
        read(connect(None))
    assert read(connect(None, profile="robot")) == []
    with pytest.raises(BadCredentials, match="did you mean 'robot'"):
        read(connect(None, profile="robt"))


def test_a_persons_profile_is_left_to_yc(server, connect, read, write_profiles, home, monkeypatch):
    write_profiles(home={"federation-id": "a"}, work={"federation-id": "b"})
    script = f'[ "$*" = "iam create-token --profile work" ] && echo {server.iam.issue()}'
    install_program(home, monkeypatch, "yc", script)
    assert read(connect(None, profile="work")) == []
    with pytest.raises(BadCredentials, match="Run `yc iam create-token --profile home`"):
        read(connect(None))
    monkeypatch.setenv("PATH", "")
    with pytest.raises(BadCredentials, match="not on the PATH"):
        read(connect(None))


def test_a_broken_config_is_named_but_not_quoted(connect, read, write_profiles):
    write_profiles(any={}).write_text(f"token: [{CANARY}")
    with pytest.raises(BadCredentials, match="not a yc config file") as raised:
        read(connect(None))
    assert CANARY not in str(raised.value) and CLOUD.detect() is None


@pytest.mark.parametrize(
    ("profile", "keys"),
    [
        ({"folder-id": "b1g1", "cloud-id": "b1g2"}, {"folders": ["b1g1"]}),
        (
            {"cloud-id": "ao72", "endpoint": "api.yandexcloud.kz:443"},
            {"clouds": ["ao72"], "installation": "kz"},
        ),
        ({"instance-service-account": True}, {"discover": True, "credentials": "vm"}),
    ],
)
def test_init_follows_the_active_profile(write_profiles, profile, keys):
    write_profiles(work=profile, other={"folder-id": "b1g3"})
    assert CLOUD.detect() == {"cloud": "yandex", **keys}


def test_the_vms_identity_is_used_only_when_it_is_asked_for(harness_for, write_profiles, monkeypatch):
    write_profiles(vm={"instance-service-account": True})
    harness = harness_for("yandex")
    with Metadata({TOKEN_PATH: {"access_token": harness.server.iam.issue(), "expires_in": 3000}}) as metadata:
        monkeypatch.setenv("YC_METADATA_ADDR", metadata.host)
        harness.configure({"credentials": None})
        assert 'credentials = "vm"' in harness.sync().errors[0] and metadata.asked == []
        harness.configure({"credentials": "vm"})
        assert harness.sync().ok and metadata.asked == [TOKEN_PATH]
    assert harness.fleet.sources[0].deploy_problems() == [
        'credentials = "vm": write "secret:gpufleet/yandex" instead'
    ]


def test_a_key_works_as_people_paste_it(server, connect, read, monkeypatch):
    key = server.secret()
    for pasted in (f"'{key}'", b64encode(key.encode()).decode(), key.replace("\\n", "\n")):
        monkeypatch.setenv("YC_SERVICE_ACCOUNT_KEY_FILE", pasted)
        assert read(connect(None)) == []
    with pytest.raises(BadCredentials, match=r"not valid JSON \(unterminated string.* line 5"):
        read(connect(key[:-20]))
