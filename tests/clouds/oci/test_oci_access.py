"""Credentials, signatures and discovery."""

import json
import traceback

import pytest
from cryptography.hazmat.primitives import serialization

from gpufleet.adapter.caller import Caller
from gpufleet.clouds.oci import CLOUD
from gpufleet.support.failures import BadCredentials, Denied
from gpufleet_sim.oci.clusters import TENANCY
from gpufleet_sim.oci.server import USER
from gpufleet_sim.oci.signatures import ApiKey
from gpufleet_sim.world import CANARY
from tests.clouds.oci.watching import COMPARTMENT, Watcher


@pytest.fixture(autouse=True)
def rack(world):
    return world.add_cluster("oci", "rack")


@pytest.fixture(scope="module")
def other_key():
    return ApiKey()


@pytest.fixture
def config_file(tmp_path, monkeypatch):
    monkeypatch.setenv("OCI_CONFIG_FILE", str(tmp_path / "config"))
    return tmp_path / "config"


def config_text(key, profile="DEFAULT"):
    lines = [f"[{profile}]", f"tenancy={TENANCY}", f"user={USER}", f"fingerprint={key.fingerprint}"]
    return "\n".join([*lines, f"pass_phrase={key.pass_phrase}", "region=us-ashburn-1", ""])


def write_config(path, key, profile="DEFAULT"):
    path.parent.mkdir(exist_ok=True)
    (path.parent / "key.pem").write_text(key.pem + "OCI_API_KEY")
    path.write_text(config_text(key, profile) + "key_file=key.pem\n", encoding="utf-8-sig", newline="\r\n")


def scopes(server, **keys):
    return Watcher(server, **keys).session.scopes(Caller(10))


def test_a_config_files_text_serves_as_the_secret(server, tmp_path):
    (tmp_path / "key.pem").write_text(server.key.pem)
    for key in (f"key_file={tmp_path / 'key.pem'}", server.key.pem, f"key_content={server.key.pem}"):
        assert "rack" in Watcher(server, config_text(server.key) + key).read()


def test_the_variable_wins_over_the_home_folder(server, config_file, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_config(tmp_path / ".oci/config", server.key)
    with pytest.raises(BadCredentials, match=f"cannot read the OCI_CONFIG_FILE file {config_file}"):
        Watcher(server, None).read()
    monkeypatch.delenv("OCI_CONFIG_FILE")
    assert "rack" in Watcher(server, None).read()


def test_a_profile_is_chosen_by_name_and_never_guessed(server, config_file):
    write_config(config_file, server.key, "fleet")
    assert "rack" in Watcher(server, None, profile="fleet").read()
    with pytest.raises(BadCredentials, match=r"no profile flet.*did you mean 'fleet'"):
        Watcher(server, None, profile="flet").read()
    with pytest.raises(BadCredentials, match="no profile DEFAULT"):
        Watcher(server, None).read()


def test_a_rotated_key_file_is_used_at_the_next_read(server, config_file, other_key):
    write_config(config_file, server.key)
    watcher = Watcher(server, None)
    watcher.read()
    server.key = other_key
    with pytest.raises(BadCredentials, match=r"401 NotAuthenticated.*clock"):
        watcher.read()
    write_config(config_file, other_key)
    assert "rack" in watcher.read()


def test_a_session_token_signs_in_place_of_a_user(server, config_file, other_key):
    server.sessions["a-session-token"] = other_key
    write_config(config_file, other_key)
    (config_file.parent / "token").write_text("a-session-token\n")
    lines = [line for line in config_file.read_text().splitlines() if not line.startswith("user=")]
    config_file.write_text("\n".join([*lines, "security_token_file=token"]))
    assert "rack" in Watcher(server, None).read()


def test_the_simulator_refuses_another_key_under_the_right_fingerprint(server, other_key):
    secret = json.loads(server.secret()) | {"key_content": other_key.pem}
    with pytest.raises(BadCredentials, match="401"):
        Watcher(server, json.dumps(secret)).read()


def test_a_wrong_secret_is_named_but_not_shown_or_sent(server):
    good = json.loads(server.secret())
    public = server.key.public.public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    cases = {
        json.dumps(
            {"type": "service_account", "private_key": CANARY}
        ): "no tenancy, user, fingerprint, key_content",
        json.dumps(good | {"key_content": public.decode()}): "a public key was provided",
        json.dumps(good | {"pass_phrase": None}): "requires a passphrase",
        json.dumps(good | {"fingerprint": CANARY}): "malformed fingerprint",
        json.dumps(
            good | {"key_content": None, "key_file": server.key.pem}
        ): "key_file is a key or a token, not a path",
        server.secret()[:-5]: "not valid JSON",
        server.key.pem: "a key alone",
        CANARY: "not an OCI config file",
        "[DEFAULT]\nauthentication_type=instance_principal": "an API key is needed",
    }
    for secret, message in cases.items():
        with pytest.raises(BadCredentials, match=message) as raised:
            Watcher(server, secret).read()
        assert CANARY not in str(raised.value) and "BEGIN" not in str(raised.value)
    assert not server.weather.calls


def test_listed_scopes_need_no_call_and_no_credential(server):
    assert [scope.account for scope in scopes(server, secret=None)] == [COMPARTMENT]
    assert not server.weather.calls


def test_init_is_offered_the_whole_tenancy_of_the_local_profile(server, config_file):
    assert CLOUD.detect() is None
    write_config(config_file, server.key)
    found = scopes(server, secret=None, **CLOUD.detect(), regions=[])
    assert {scope.account for scope in found} == {TENANCY, COMPARTMENT}


def test_discovery_walks_the_subtree_in_every_ready_region(server):
    ml = server.add_compartment("ml")
    training = server.add_compartment("training", ml)
    deep = server.add_compartment("deep", training)
    server.add_compartment("old", ml, "DELETED")
    server.add_compartment("ManagedCompartmentForPaaS")
    server.regions = {"us-phoenix-1": "READY", "uk-london-1": "IN_PROGRESS"}
    server.weather.page_size = 2

    def found(root, **keys):
        return {scope.account for scope in scopes(server, compartments=root, subcompartments=True, **keys)}

    assert found(TENANCY) == {TENANCY, COMPARTMENT, ml, training, deep}
    assert found(ml) == {ml, training, deep}
    assert found(ml, exclude="ml/training*") == {ml}
    assert found(TENANCY, include=["deep", COMPARTMENT]) == {deep, COMPARTMENT}
    assert [scope.region for scope in scopes(server, regions=[])] == ["us-ashburn-1", "us-phoenix-1"]


def test_a_lost_page_or_an_unknown_root_is_an_error_and_not_a_shorter_list(server):
    with pytest.raises(Denied, match="has no compartment"):
        scopes(server, compartments="ocid1.compartment.oc1..elsewhere", subcompartments=True)
    server.add_compartment("ml")
    server.weather.page_size = 1
    server.weather.inject("denied", "ListCompartments", skip=1)
    with pytest.raises(Denied, match="inspect compartments in tenancy"):
        scopes(server, subcompartments=True)


def test_finding_regions_needs_one_to_start_from(server):
    with pytest.raises(BadCredentials, match="name no region"):
        scopes(server, secret=json.dumps(json.loads(server.secret()) | {"region": None}), regions=[])


def test_each_region_shows_its_own_clusters(world, server):
    world.add_cluster("oci", "western", region="us-phoenix-1")
    assert set(Watcher(server, regions="us-phoenix-1").read()) == {"western"}


@pytest.mark.parametrize("pasted", [f"[DEFAULT]\npass_phrase={CANARY}", f"eyJ{CANARY}", f"{CANARY}=" * 40])
@pytest.mark.parametrize("place", ["OCI_CONFIG_FILE", "key_file", "security_token_file", "region"])
def test_a_secret_in_place_of_a_path_or_a_name_is_not_shown(server, monkeypatch, place, pasted):
    secret = json.loads(server.secret()) | {place: pasted}
    if place == "key_file":
        del secret["key_content"]
    monkeypatch.setenv("OCI_CONFIG_FILE", pasted)
    with pytest.raises(BadCredentials, match=place) as raised:
        Watcher(server, None if place == "OCI_CONFIG_FILE" else json.dumps(secret), regions=[]).read()
    assert CANARY not in "".join(traceback.format_exception(raised.value))
    assert CLOUD.detect() is None


def test_a_secret_in_place_of_a_profile_or_a_tenancy_is_not_shown(server, config_file):
    config_file.write_text(f"[DEFAULT]\ntenancy={CANARY}")
    assert CLOUD.detect() is None
    with pytest.raises(BadCredentials, match=r"no profile \[redacted\]"):
        Watcher(server, None, profile=f"{CANARY}=").read()
    with pytest.raises(ValueError, match="name of a profile") as raised:
        Watcher(server, None, profile=server.key.pem)
    assert "BEGIN" not in str(raised.value)
