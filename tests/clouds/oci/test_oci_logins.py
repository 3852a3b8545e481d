"""What works for the OCI CLI works here, as the same identity."""

import json
import os
from base64 import b64encode

import pytest
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from gpufleet.adapter.caller import Caller
from gpufleet.clouds.oci import CLOUD
from gpufleet.support.failures import BadCredentials, Unavailable
from gpufleet_sim.oci.clusters import TENANCY
from gpufleet_sim.oci.server import USER
from tests.clouds.oci.watching import Watcher
from tests.support.certificates import self_signed
from tests.support.logins import Metadata


@pytest.fixture(autouse=True)
def rack(world):
    return world.add_cluster("oci", "rack")


@pytest.fixture
def config(server, home, monkeypatch):
    """A file in which only the profile `work` has the right user."""
    (home / "key.pem").write_text(server.key.pem)
    (home / "config").write_text(
        f"[DEFAULT]\ntenancy={TENANCY}\nuser=ocid1.user.oc1..other\nfingerprint={server.key.fingerprint}\n"
        f"pass_phrase={server.key.pass_phrase}\nkey_file=~/key.pem # TODO\n[work]\nuser={USER}\n"
    )
    (home / "rc").write_text("[OCI_CLI_SETTINGS]\ndefault_profile=work")
    monkeypatch.setenv("OCI_CLI_CONFIG_FILE", str(home / "config"))
    return home / "config"


@pytest.mark.parametrize(
    ("variable", "value"), [("OCI_CLI_PROFILE", "work"), ("OCI_CLI_RC_FILE", "~/rc"), ("OCI_CLI_USER", USER)]
)
def test_the_clis_variables_choose_the_identity_unless_the_source_does(
    server, config, monkeypatch, variable, value
):
    monkeypatch.setenv(variable, value)
    assert "rack" in Watcher(server, None).read()
    with pytest.raises(BadCredentials, match="401"):
        Watcher(server, None, profile="DEFAULT").read()


def test_variables_alone_are_enough(server, monkeypatch):
    keys = json.loads(server.secret()) | {"passphrase": server.key.pass_phrase, "region": "IAD"}
    for key, value in keys.items():
        monkeypatch.setenv(f"OCI_CLI_{key.upper()}", value)
    scopes = Watcher(server, None, **CLOUD.detect(), regions=[]).session.scopes(Caller(10))
    assert {scope.region for scope in scopes} == {"us-ashburn-1"}


def test_a_key_works_as_people_paste_it(server):
    good, pem = json.loads(server.secret()), server.key.pem
    for key in (pem.replace("\n", "\\n"), pem.replace("\n", " "), b64encode(pem.encode()).decode()):
        assert "rack" in Watcher(server, json.dumps(good | {"key_content": key})).read()
    for path, cause in (("<path to your private keyfile> # TODO", "placeholder"), (os.devnull, "is empty")):
        with pytest.raises(BadCredentials, match=cause):
            Watcher(server, json.dumps(good | {"key_content": "", "key_file": path})).read()


@pytest.fixture
def metadata(server, monkeypatch):
    key = load_pem_private_key(
        server.key.pem.encode(), server.key.pass_phrase.encode(), unsafe_skip_rsa_key_validation=True
    )
    certificate, private = self_signed(key, f"OU=opc-tenant:{TENANCY}")
    pages = {"identity/cert.pem": certificate, "identity/intermediate.pem": certificate}
    pages |= {"identity/key.pem": private, "instance/region": b"iad"}
    with Metadata(
        {f"/{path}": page for path, page in pages.items()}, ("Authorization", "Bearer Oracle")
    ) as it:
        monkeypatch.setenv("OCI_METADATA_BASE_URL", it.endpoint)
        yield it


def test_the_vms_identity_is_used_only_when_it_is_asked_for(server, metadata, monkeypatch):
    monkeypatch.setenv("OCI_CLI_AUTH", "instance_principal")
    with pytest.raises(BadCredentials, match='credentials = "vm"'):
        Watcher(server, None).read()
    assert metadata.asked == []
    assert "rack" in Watcher(server, None, credentials="vm", regions=[]).read()
    assert len(server.sessions) == 1
    metadata.pages.clear()
    with pytest.raises(BadCredentials, match="only on an OCI instance"):
        Watcher(server, None, credentials="vm").read()


def test_in_cloud_shell_the_vm_acts_for_the_user(server, metadata, config, monkeypatch):
    config.write_text(f"[DEFAULT]\ntenancy={TENANCY}\ndelegation_token_file=token")
    config.with_name("token").write_text("for-pat")
    monkeypatch.setenv("OCI_CLI_AUTH", "instance_obo_user")
    seen, answer = set(), server.answer
    server.answer = lambda request: (
        seen.add((request.method, request.headers["opc-obo-token"])) or answer(request)
    )
    assert CLOUD.detect()["credentials"] == "vm"
    assert "rack" in Watcher(server, None, credentials="vm").read()
    assert seen == {("POST", None), ("GET", "for-pat")}


def test_a_region_near_a_known_one_is_tried_and_only_its_failure_hints(server):
    assert Watcher(server, regions="us-ashbrun-1").read() == {}
    server.weather.inject("reset")
    with pytest.raises(Unavailable, match="did you mean 'us-ashburn-1'"):
        Watcher(server, regions="us-ashbrun-1").read()
