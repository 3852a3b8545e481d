"""Guarantee 6: no secret gets out, whether a cloud holds it, echoes it, or a user misplaces it."""

import gzip
import json
import logging
import random
import shutil
from base64 import b64encode
from itertools import cycle

import duckdb
import grpc
import pytest

from gpufleet.cli import main
from gpufleet.clouds import cloud_names
from gpufleet.config import load_config
from gpufleet.errors import ConfigError
from gpufleet.history.tables.compactor import compact
from gpufleet_infra.problems import check_deployable
from gpufleet_sim.config_file import write_config
from gpufleet_sim.http import Interrupt
from gpufleet_sim.world import CANARY, habits_of
from tests.faults.commands import in_this_process
from tests.support.made_up_secrets import SECRETS, leaks

# In base64, its spelling depends on where it starts.
SPELLINGS = [CANARY, *(b64encode(CANARY[shift : shift + 15].encode()).decode() for shift in range(3))]


def echo_requests_in_errors(server):
    """From now on, every call is refused with a message that repeats the credentials it came with."""

    def over_grpc(context, call, cluster=None):
        context.abort(grpc.StatusCode.PERMISSION_DENIED, f"Echo {dict(context.invocation_metadata())}")

    def over_http(request):
        sent = [request.headers.get(name) for name in ("X-Amz-Security-Token", "Authorization")]
        reply = server.refusal("denied", server.list_call)
        error = reply.body.get("error", reply.body)
        error["Message" if "Message" in error else "message"] = f"Echo {sent}"
        raise Interrupt(reply)

    if server.cloud == "yandex":
        server.admit = over_grpc
    else:
        server.answer = over_http


def text_of(path):
    if path.suffix == ".parquet":
        with duckdb.connect() as database:
            return str(database.read_parquet(str(path)).fetchall())
    return (gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()).decode()


@pytest.mark.parametrize("cloud", cloud_names())
def test_no_secret_gets_out_even_when_the_cloud_echoes_it(
    harness_for, world, backplane, store, caplog, capfd, cloud
):
    caplog.set_level(logging.DEBUG, "gpufleet")
    cluster = world.add_cluster(cloud, "train", 2)
    world.add_group(cluster, "reserved", 1, purchase_option="reserved")
    harness = harness_for(cloud, bus="gpufleet", interval="1m")
    if cloud == "aws":  # only temporary keys put a secret in the request
        key = harness.server.identities.issue(habits_of("aws").account, temporary=True)
        keys = {"AccessKeyId": key.id, "SecretAccessKey": key.secret, "SessionToken": key.token}
        (harness.folder / "aws.credentials").write_text(json.dumps(keys))
    results = harness.sync_all()
    world.fail(cluster.nodes[0])
    results += harness.sync_all(minutes=1)
    assert all(result.ok for result in results)
    runs = [in_this_process(harness, "check")]

    echo_requests_in_errors(harness.server)
    results += harness.sync_all(minutes=1) + harness.sync_all(minutes=3)
    [alert] = results[-1].events
    assert alert.name == "sync.stale" and "Echo" in alert.data.reason
    # OCI signs its requests, so they hold nothing to redact.
    assert cloud == "oci" or "[redacted]" in alert.data.reason
    compact(harness.fleet.ledger, harness.fleet.config, world.now)
    for command in ("sync", "check", "status", "clusters", "groups", "nodes", "events"):
        runs.append(in_this_process(harness, command, "-o", "json"))

    objects = {path: text_of(path) for path in store.rglob("*") if path.is_file()}
    assert any("Echo" in text for path, text in objects.items() if path.suffix == ".parquet")
    assert cluster.nodes[0].instance_id in runs[-2].stdout
    outlets = objects | {
        "the bus": json.dumps(backplane.delivered),
        "the results": repr(results),
        "the commands": repr(runs),
        "the logs": caplog.text + repr(capfd.readouterr()),
    }
    assert [name for name, text in outlets.items() if any(each in text for each in SPELLINGS)] == []


COMMANDS = ("sync", "check", "status", "policy", "events")
# Each variable, with the others that must be set (or, for None, unset) for it to be read.
_NO_KEYS = {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}
VARIABLES = {
    "aws": {
        "AWS_PROFILE": {},
        "AWS_DEFAULT_PROFILE": {},
        "AWS_CONFIG_FILE": _NO_KEYS,
        "AWS_SHARED_CREDENTIALS_FILE": _NO_KEYS,
        "AWS_ACCESS_KEY_ID": {},
        "AWS_SECRET_ACCESS_KEY": {},
        "AWS_SESSION_TOKEN": {},
        "AWS_WEB_IDENTITY_TOKEN_FILE": _NO_KEYS | {"AWS_ROLE_ARN": "arn:aws:iam::111122223333:role/reader"},
        "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": _NO_KEYS
        | {"AWS_CONTAINER_CREDENTIALS_FULL_URI": "{backplane}"},
    },
    "gcp": {
        "GOOGLE_APPLICATION_CREDENTIALS": {},
        "GOOGLE_OAUTH_ACCESS_TOKEN": {},
        "CLOUDSDK_CONFIG": {},
        "CLOUDSDK_AUTH_ACCESS_TOKEN": {},
    },
    "kubernetes": {"KUBECONFIG": {}},
    "oci": {"OCI_CONFIG_FILE": {}, "OCI_CLI_PROFILE": {}},
    "yandex": {"YC_IAM_TOKEN": {}, "YC_TOKEN": {}, "YC_SERVICE_ACCOUNT_KEY_FILE": {}, "GPUFLEET_CONFIG": {}},
}
NAMED = "NAMED_BY_THE_SOURCE"
"""Stands in `credentials = "env:NAME"`, and so gets each other cloud's kind of secret."""
KEYS = {
    "aws": ("profile", "role", "organization_role"),
    "gcp": ("workload_identity_provider", "service_account"),
    "kubernetes": ("context", "eks"),
    "oci": ("profile",),
    "yandex": ("service_account", "profile"),
}


@pytest.fixture
def everything_said(tmp_path, store, backplane, caplog, capfd, monkeypatch, home):
    """Runs commands on the config in `tmp_path`. Returns their codes, and all that left them."""

    def run(*commands):
        caplog.clear()
        written = tmp_path / "elsewhere"
        written.mkdir()
        codes = {}
        for command in commands:
            monkeypatch.chdir(written if command == "init" else tmp_path)
            codes[command] = main.run(["-v", command])
        monkeypatch.chdir(tmp_path)
        try:
            check_deployable(load_config(tmp_path / "gpufleet.toml"))
        except ConfigError as problem:
            print(problem)
        files = [path for folder in (store, written) for path in folder.rglob("*") if path.is_file()]
        texts = [*capfd.readouterr(), caplog.text, json.dumps(backplane.delivered)]
        texts += [f"{path} {text_of(path)}" for path in files]
        shutil.rmtree(written)
        return codes, "\n".join(texts)

    return run


@pytest.mark.parametrize(
    ("cloud", "variable"),
    [(cloud, name) for cloud in cloud_names() for name in (*VARIABLES.get(cloud, ()), NAMED)],
)
def test_a_secret_in_the_wrong_variable_gets_out_nowhere(
    harness_for, world, backplane, store, everything_said, monkeypatch, cloud, variable
):
    world.add_cluster(cloud, "train", 1)
    harness = harness_for(cloud, interval="1m")
    harness.configure({"credentials": f"env:{NAMED}" if variable == NAMED else None})
    # These syncs find the scope and then start to fail, so that the next failure is published as an alert.
    monkeypatch.setenv(NAMED, harness.server.secret())
    harness.sync_all(minutes=0)
    harness.weather.inject("denied")
    harness.sync_all(minutes=1)
    harness.weather.clear()
    shutil.copytree(store, earlier := store.with_name("earlier"))
    for name, value in VARIABLES.get(cloud, {}).get(variable, {}).items():
        if value:
            monkeypatch.setenv(name, value.format(backplane=backplane.endpoint))
        else:
            monkeypatch.delenv(name)
    # A bus client is slow to make, so one secret has one. For the others, the store holds the same events.
    with_bus = random.Random(cloud + variable).choice(list(SECRETS))
    for kind, secret in SECRETS.items():
        write_config(
            harness.folder,
            harness.sources,
            interval="1m",
            **({"bus": "gpufleet"} if kind == with_bus else {}),
        )
        monkeypatch.setenv(variable, secret)
        shutil.rmtree(store)
        shutil.copytree(earlier, store)
        codes, said = everything_said(*COMMANDS, "init")
        assert not leaks(secret, said), f"{kind}: {said}"
        assert codes["sync"] and codes["check"] and "bug in gpufleet" not in said, f"{kind}: {said}"
        assert "sync.stale" in said or variable == "GPUFLEET_CONFIG", f"{kind}: {said}"
    if not variable.startswith(("AWS_", "GPUFLEET_")):  # Those may keep a sync from the bus too.
        assert [entry["DetailType"] for entry in backplane.delivered] == ["sync.stale"]


@pytest.mark.parametrize("cloud", cloud_names())
def test_a_secret_in_a_key_that_names_a_credential_is_refused_unquoted(harness_for, everything_said, cloud):
    harness = harness_for(cloud)
    places = [("credentials", scheme) for scheme in ("", "file:", "env:", "secret:")]
    for key, prefix in places + [(key, "") for key in KEYS.get(cloud, ())]:
        # Every command loads the config in the same way, so they take turns.
        for (kind, secret), command in zip(SECRETS.items(), cycle(COMMANDS)):
            write_config(harness.folder, [harness.server.source() | {key: prefix + secret}], bus="gpufleet")
            codes, said = everything_said(command)
            assert not leaks(secret, said), f"{kind} in {key}: {said}"
            assert set(codes.values()) == {2} and "source[1]" in said, f"{kind} in {key}: {said}"
