"""Logins, `init`, `policy` and the config. Those that need TLS are tested against the real server."""

import json
import os
import sys
import tomllib
from base64 import b64encode

import pytest
import yaml

from gpufleet.access.init import starter_config
from gpufleet.clouds.kubernetes import CLOUD
from gpufleet.config import parse_config
from gpufleet.errors import ConfigError
from gpufleet_infra.problems import check_deployable
from gpufleet_sim.world import CANARY

TOKEN = f"{CANARY}-token"
EKS = "arn:aws:eks:us-east-1:111122223333:cluster/train"
PLUGIN = """
import json, os, pathlib, sys
assert json.loads(os.environ["KUBERNETES_EXEC_INFO"])["spec"]["cluster"]["server"]
with open(sys.argv[1], "a") as runs:
    runs.write(".")
print(json.dumps({"status": {"token": pathlib.Path(os.environ["TOKEN_FILE"]).read_text()}}))
"""


@pytest.fixture
def harness(harness_for, world, home):
    world.add_cluster("kubernetes", "train", 2)
    world.add_cluster("kubernetes", "other", 1)
    return harness_for("kubernetes")


@pytest.fixture
def plugin(tmp_path):
    (tmp_path / "token").write_text(TOKEN)
    variables = [{"name": "TOKEN_FILE", "value": str(tmp_path / "token")}]
    command = {"command": sys.executable, "args": ["-Sc", PLUGIN, str(tmp_path / "runs")], "env": variables}
    return {"exec": command | {"provideClusterInfo": True}}


def log_in_as(harness, user):
    (harness.folder / "kubernetes.credentials").write_text(yaml.safe_dump(harness.server.kubeconfig(user)))


def test_a_plugin_runs_once_and_again_when_its_token_is_refused(harness, plugin, tmp_path):
    log_in_as(harness, plugin)
    assert harness.names() + harness.names() == ["sync.baseline"]
    assert (tmp_path / "runs").read_text() == "."
    harness.server.tokens = {"made-up-new-token"}
    (tmp_path / "token").write_text("made-up-new-token")
    assert harness.names() == []
    assert (tmp_path / "runs").read_text() == ".."


@pytest.mark.parametrize("reference", ["secret:gpufleet/kubeconfig", "env:STORED_KUBECONFIG"])
def test_a_kubeconfig_from_a_secret_runs_no_command_and_reads_no_file(
    harness, plugin, backplane, tmp_path, monkeypatch, reference
):
    harness.configure({"credentials": reference})

    def errors_with(user):
        text = b64encode(json.dumps(harness.server.kubeconfig(user)).encode()).decode()
        backplane.secrets["gpufleet/kubeconfig"] = text
        monkeypatch.setenv("STORED_KUBECONFIG", text)
        return harness.sync().errors

    assert "may not run a command" in errors_with(plugin)[0]
    assert "may not name a file" in errors_with({"tokenFile": str(tmp_path / "token")})[0]
    assert not (tmp_path / "runs").exists() and not harness.weather.calls
    assert errors_with({"token": TOKEN}) == ()


@pytest.mark.parametrize(
    ("user", "said"),
    [
        ({"exec": {"command": "no-such-plugin"}}, "needs `no-such-plugin`, which is not on the PATH"),
        ({"exec": {"command": "echo", "args": [TOKEN]}}, "printed no ExecCredential"),
        ({"exec": {"command": "false", "args": [TOKEN]}}, "exit code 1"),
        ({"auth-provider": {"name": "gcp"}}, "no token, client certificate or exec plugin"),
        ({"token": TOKEN, "as": "root"}, "acts as another"),
        ({"token": [TOKEN]}, "is not a kubeconfig (see users.0.user.token)"),
        ({"token": f"{TOKEN}\nmore"}, "characters that no token has"),
    ],
)
def test_a_login_that_cannot_work_is_explained(harness, user, said):
    log_in_as(harness, user)
    [error] = harness.sync().errors
    assert said in error and CANARY not in error and not harness.weather.calls


def test_several_files_are_merged_and_init_offers_each_context(harness, tmp_path, monkeypatch):
    whole = harness.server.kubeconfig({"tokenFile": "token"})
    whole["contexts"][1]["name"] = arn = EKS.replace("train", "other")
    (tmp_path / "users").mkdir()
    (tmp_path / "users/token").write_text(f"{TOKEN}\n")
    (tmp_path / "users/config").write_text(json.dumps({"users": whole["users"], "current-context": arn}))
    (tmp_path / "rest").write_text(json.dumps(whole | {"users": None}))
    paths = [str(tmp_path / name) for name in ("missing", "users/config", "rest")]
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(paths))
    text, _ = starter_config()
    [source] = [each for each in tomllib.loads(text)["source"] if each["cloud"] == "kubernetes"]
    assert (source["name"], source["context"]) == ("other", arn) and '# context = "train"' in text
    harness.configure(source | {"credentials": None})
    assert harness.sync().nodes == 1
    harness.configure({"context": "trian"})
    assert "did you mean 'train'?" in harness.sync().errors[0]


def test_switching_the_current_context_removes_nothing(harness, home, monkeypatch):
    monkeypatch.delenv("KUBECONFIG")
    (home / ".kube").mkdir()

    def sync_in(context):
        config = harness.server.kubeconfig({"token": TOKEN}) | {"current-context": context}
        (home / ".kube/config").write_text(json.dumps(config))
        harness.configure({"credentials": None, "context": None})
        return harness.sync()

    assert sync_in("train").ok
    assert all("another cluster than before" in sync_in("other").errors[0] for _ in range(3))
    assert [node.stale for node in harness.fleet.nodes()] == [True, True]
    for undo in (False, True):
        harness.fleet.retire("kubernetes/train", undo=undo)
    assert (sync_in("other").errors, len(harness.fleet.nodes())) == ((), 1)


def test_eks_needs_no_stored_key(harness, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_EKS", harness.server.endpoint)
    harness.configure({"credentials": None, "context": None, "eks": EKS})
    assert harness.names() + harness.names() == ["sync.baseline"]
    assert harness.weather.calls == {"DescribeCluster": 1, "GetNamespace": 2, "ListNodes": 2}
    for fault, call, said in [
        ("unauthenticated", "GetNamespace", "access entry"),
        ("denied", "DescribeCluster", "Grant `eks:DescribeCluster`"),
    ]:
        harness.weather.inject(fault, call)
        assert said in harness.sync().errors[0]
    harness.weather.clear()
    for arn, said in [(EKS.replace("1111", "9999"), f"leads to {EKS}"), (f"{EKS}2", "No cluster found")]:
        harness.configure({"eks": arn})
        assert said in harness.sync().errors[0]


def test_a_listing_that_expires_starts_again_but_not_for_ever(harness):
    harness.weather.page_size = 1
    harness.weather.inject("gone", "ListNodes", skip=1, times=1)
    assert (harness.sync().nodes, harness.weather.calls["ListNodes"]) == (2, 4)
    harness.weather.inject("gone", "ListNodes")
    result = harness.sync()
    assert "expired 3 times" in result.errors[0] and result.events == ()


@pytest.mark.parametrize(
    ("keys", "extras"),
    [
        ({"eks": EKS}, []),
        ({}, ["Namespace", "ServiceAccount"]),
        ({"credentials": "secret:gpufleet/cw"}, ["Namespace", "ServiceAccount", "Secret"]),
    ],
)
def test_the_manifest_makes_only_the_identity_that_is_needed(keys, extras):
    text = CLOUD.policy([CLOUD.source_model(cloud="kubernetes", name="train", **keys)])
    assert [each["kind"] for each in yaml.safe_load_all(text)] == [
        "ClusterRole",
        "ClusterRoleBinding",
        *extras,
    ]
    assert ("create-access-entry --region us-east-1 --cluster-name train" in text) == ("eks" in keys)


SOURCE = {"cloud": "kubernetes", "name": "a", "eks": EKS}
NETWORK = {"subnets": "subnet-01234567", "security_groups": "sg-01234567"}


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ({"source": [SOURCE | {"name": "a/b"}]}, "name: must be up to 100 letters"),
        ({"source": [SOURCE, SOURCE | {"eks": f"{EKS}2"}]}, "2 sources are named 'a'"),
        ({"source": [SOURCE | {"eks": "train"}]}, "must read arn:aws:eks"),
        ({"source": [SOURCE | {"context": "east"}]}, "needs no kubeconfig"),
        ({"source": [SOURCE | {"exclude": "cpu-*"}]}, "it reads one cluster"),
        ({"source": [SOURCE | {"fault_conditions": "Ready=no"}]}, "must read TYPE"),
        ({"source": [SOURCE | {"fault_labels": "broken"}]}, "must read KEY=VALUE"),
        ({"source": [{"cloud": "k8s"}]}, "did you mean 'kubernetes'"),
        ({"source": [SOURCE | {"eks": None}]}, "Lambda has no kubeconfig"),
        ({"source": [SOURCE], "deploy": {"subnets": NETWORK["subnets"]}}, "go together"),
        ({"source": [SOURCE], "deploy": NETWORK | {"subnets": "vpc-01234567"}}, "is not a subnet's id"),
        ({"source": [{"cloud": "aws", "regions": "us-east-1"}], "deploy": NETWORK}, "only Kubernetes"),
    ],
)
def test_a_config_that_cannot_work_is_refused(tmp_path, table, said):
    with pytest.raises(ConfigError, match=said):
        check_deployable(parse_config({"store": "s3://bucket", "bus": "gpufleet"} | table, tmp_path))
