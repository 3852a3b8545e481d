"""What shows only in a process of its own: its imports, and the TLS roots that gRPC loads once."""

import json
import os
import re
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path

import grpc
import pytest
from yandex.cloud.compute.v1 import gpu_cluster_service_pb2, gpu_cluster_service_pb2_grpc

from gpufleet.adapter.caller import Caller
from gpufleet.model.scope import Scope
from gpufleet.support.failures import Unavailable
from tests.support.certificates import self_signed

LIST_CLUSTERS = """
import json, sys
from gpufleet.adapter.caller import Caller
from gpufleet.clouds.yandex import CLOUD
before = list(sys.modules)
session, caller = CLOUD.connect(CLOUD.source_model(**json.loads(sys.argv[1])), sys.stdin.read()), Caller(20)
names = [each.name for each in session.reader(session.scopes(caller)[0], caller, None).list_clusters()]
print(json.dumps({"names": names, "before": before, "after": list(sys.modules)}))
"""
BUNDLED = re.compile(
    r"yandex(\.cloud(\.\w+_pb2|\.(access|api|operation)(\.\w+)?|\.maintenance(\.v2(\.\w+)?)?"
    r"|\.(compute|iam|resourcemanager)(\.v1(\.instancegroup)?(\.\w+)?)?)?)?"
)


def python(*arguments, input="", **variables):
    command, environment = [sys.executable, *arguments], os.environ | variables
    ran = subprocess.run(command, input=input, env=environment, capture_output=True, text=True, check=True)
    return json.loads(ran.stdout)


def folders_in(modules):
    return {name.split(".")[2] for name in modules if re.match(r"yandex\.cloud\.\w+\.", name)}


def bundled_folders():
    recipe = tomllib.loads((files("gpufleet.clouds.yandex") / "bundle.toml").read_text())
    return set(recipe["subfolders"]["yandex/cloud"])


@pytest.fixture
def tls_server(tmp_path):
    """Names its one cluster after the authorization that it was sent."""
    certificate, pem = self_signed()
    (tmp_path / "root.pem").write_bytes(certificate)

    class Service(gpu_cluster_service_pb2_grpc.GpuClusterServiceServicer):
        def List(self, request, context):
            cluster = {"id": "c1", "name": dict(context.invocation_metadata())["authorization"]}
            return gpu_cluster_service_pb2.ListGpuClustersResponse(gpu_clusters=[cluster])

    server = grpc.server(ThreadPoolExecutor(1))
    gpu_cluster_service_pb2_grpc.add_GpuClusterServiceServicer_to_server(Service(), server)
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(pem, certificate)]))
    server.start()
    yield f"https://127.0.0.1:{port}"
    server.stop(1).wait()


def test_sdks_load_only_on_connect_and_only_the_parts_that_are_bundled(server):
    seen = python(
        "-c", LIST_CLUSTERS, json.dumps(server.source() | {"discover": True}), input=server.secret()
    )
    assert not {"grpc", "yandex", "jwt", "boto3", "urllib.request"} & set(seen["before"])
    assert [name for name in seen["after"] if name.startswith("yandex") and not BUNDLED.fullmatch(name)] == []
    assert "yandex.cloud.resourcemanager.v1" in seen["after"]
    assert folders_in(seen["after"]) <= bundled_folders()


def test_the_bundle_has_what_kubernetes_stubs_load():
    code = "from gpufleet.clouds.yandex import calls; calls.node_groups(); calls.kubernetes_clusters()"
    loaded = python("-c", f"{code}; import json, sys; print(json.dumps(list(sys.modules)))")
    assert "k8s" in folders_in(loaded) <= bundled_folders()


def test_a_given_token_and_named_folders_load_no_signing_or_discovery_code(server):
    seen = python("-c", LIST_CLUSTERS, json.dumps(server.source()), input=server.iam.issue())
    unneeded = {"jwt", "boto3", "requests", "yandex.cloud.iam", "yandex.cloud.resourcemanager"}
    assert not unneeded & set(seen["after"])


def test_an_https_endpoint_is_read_over_tls(tls_server, tmp_path):
    source = json.dumps({"cloud": "yandex", "folders": "b1g1", "endpoint": tls_server})
    roots = str(tmp_path / "root.pem")
    seen = python("-c", LIST_CLUSTERS, source, input="t1.a.b", GRPC_DEFAULT_SSL_ROOTS_FILE_PATH=roots)
    assert seen["names"] == ["Bearer t1.a.b"]


def test_a_certificate_is_refused_until_the_variable_names_its_authority(
    tls_server, connect, read, monkeypatch, tmp_path
):
    for variable in ("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", "SSL_CERT_FILE"):
        monkeypatch.delenv(variable, raising=False)
    with pytest.raises(Unavailable, match=r"not trusted\. Set SSL_CERT_FILE"):
        read(connect("t1.a.b", endpoint=tls_server))
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "typo.pem"))
    with pytest.raises(Unavailable, match="SSL_CERT_FILE does not name"):
        read(connect("t1.a.b", endpoint=tls_server))
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "root.pem"))
    reader = connect("t1.a.b", endpoint=tls_server).reader(Scope("yandex", "b1g1"), Caller(5), None)
    assert len(reader.list_clusters()) == 1


def test_the_vendors_own_client_reads_the_simulator(world, server, tmp_path):
    world.add_cluster("yandex", "train", 5)
    server.weather.page_size = 2
    (tmp_path / "key.json").write_text(server.secret())
    rival = Path(__file__).parents[3] / "benchmarks/rivals/yandex.py"
    assert python(rival, server.endpoint, tmp_path / "key.json") == 5
