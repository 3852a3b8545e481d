"""Guarantee 6: the canary in the simulators' credentials, metadata and scripts gets out nowhere."""

import gzip
import json
import logging
from base64 import b64encode

import duckdb
import grpc
import pytest

from gpufleet.clouds import cloud_names
from gpufleet.history.tables.compactor import compact
from gpufleet_sim.http import Interrupt
from gpufleet_sim.world import CANARY, habits_of
from tests.faults.commands import in_this_process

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
