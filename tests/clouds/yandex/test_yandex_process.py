"""What shows only in a process of its own: its imports, and the TLS roots that gRPC loads once."""

import json
import os
import re
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from importlib.resources import files
from ipaddress import ip_address
from pathlib import Path

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from yandex.cloud.compute.v1 import gpu_cluster_service_pb2, gpu_cluster_service_pb2_grpc

from gpufleet.support.failures import Unavailable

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
    r"|\.(compute|iam|resourcemanager)(\.v1(\.\w+)?)?)?)?"
)


def python(*arguments, input="", **variables):
    command, environment = [sys.executable, *arguments], os.environ | variables
    ran = subprocess.run(command, input=input, env=environment, capture_output=True, text=True, check=True)
    return json.loads(ran.stdout)


@pytest.fixture
def tls_server(tmp_path):
    """Names its one cluster after the authorization that it was sent."""
    key, name, now = (
        ec.generate_private_key(ec.SECP256R1()),
        x509.Name.from_rfc4514_string("CN=test"),
        datetime.now(UTC),
    )
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), critical=False)
        .sign(key, hashes.SHA256())
        .public_bytes(serialization.Encoding.PEM)
    )
    (tmp_path / "root.pem").write_bytes(certificate)
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )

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
    folders = {name.split(".")[2] for name in seen["after"] if re.match(r"yandex\.cloud\.\w+\.", name)}
    recipe = tomllib.loads((files("gpufleet.clouds.yandex") / "bundle.toml").read_text())
    assert folders <= set(recipe["subfolders"]["yandex/cloud"])


def test_a_given_token_and_named_folders_load_no_signing_or_discovery_code(server):
    seen = python("-c", LIST_CLUSTERS, json.dumps(server.source()), input=server.iam.issue())
    unneeded = {"jwt", "boto3", "requests", "yandex.cloud.iam", "yandex.cloud.resourcemanager"}
    assert not unneeded & set(seen["after"])


def test_an_https_endpoint_is_read_over_tls(tls_server, tmp_path):
    source = json.dumps({"cloud": "yandex", "folders": "b1g1", "endpoint": tls_server})
    roots = str(tmp_path / "root.pem")
    seen = python("-c", LIST_CLUSTERS, source, input="t1.a.b", GRPC_DEFAULT_SSL_ROOTS_FILE_PATH=roots)
    assert seen["names"] == ["Bearer t1.a.b"]


def test_a_certificate_that_is_not_trusted_is_refused(tls_server, connect, read):
    with pytest.raises(Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
        read(connect("t1.a.b", endpoint=tls_server))


def test_the_vendors_own_client_reads_the_simulator(world, server, tmp_path):
    world.add_cluster("yandex", "train", 5)
    server.weather.page_size = 2
    (tmp_path / "key.json").write_text(server.secret())
    rival = Path(__file__).parents[3] / "benchmarks/rivals/yandex.py"
    assert python(rival, server.endpoint, tmp_path / "key.json") == 5
