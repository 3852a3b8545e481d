"""gpufleet and its simulator against a real API server, with the printed RBAC and nothing more."""

import json
import logging
import socket
import sys
from datetime import UTC, datetime, timedelta
from select import select
from socketserver import StreamRequestHandler, TCPServer
from threading import Thread
from urllib.parse import urlsplit

import pytest
import requests

from gpufleet import Fleet
from gpufleet.cli.main import run
from gpufleet.clouds.kubernetes import CLOUD, kubeconfig
from gpufleet_sim.config_file import write_config
from gpufleet_sim.server import simulate
from tests.apiserver.control_plane import BIN, NOBODY, ControlPlane, in_base64
from tests.clouds.kubernetes.samples import CAPTURED, gpus_of
from tests.support.certificates import self_signed
from tests.support.peers import Peers, in_files

SOURCE = {"cloud": "kubernetes", "name": "real", "credentials": "file:kubeconfig"}
pytestmark = pytest.mark.usefixtures("home")


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    if not BIN.exists():
        pytest.fail("Kubernetes is not installed; run `make test-apiserver`.", pytrace=False)
    with ControlPlane(tmp_path_factory.mktemp("plane")).running() as plane:
        plane.kubectl("apply", "-f", "-", input=CLOUD.policy([CLOUD.source_model(**SOURCE)]))
        plane.token = plane.kubectl("create", "token", "gpufleet", "--namespace", "gpufleet").strip()
        yield plane


@pytest.fixture(autouse=True)
def no_nodes(plane):
    plane.change("DELETE", "nodes")


@pytest.fixture
def fleet_as(plane, tmp_path):
    """A fleet whose clock is past the time that a new node has to start."""

    def load(user=None, server=None, source=SOURCE, **settings):
        text = plane.kubeconfig(user or {"token": plane.token}, **server or {})
        (tmp_path / "kubeconfig").write_text(text)
        path = write_config(tmp_path, [source], **settings)
        return Fleet.load(path, clock=lambda: datetime.now(UTC) + timedelta(hours=1))

    return load


def add_node(plane, name, gpus="8"):
    resources = {"nvidia.com/gpu": gpus} if gpus else {}
    status = {"capacity": resources, "allocatable": resources}
    status["conditions"] = [{"type": "Ready", "status": "True"}]
    plane.change("POST", "nodes", {"metadata": {"name": name}, "status": status})


def test_the_printed_role_passes_check_and_allows_nothing_else(plane, fleet_as, tmp_path, capsys):
    fleet_as()
    assert run(["check", "-c", str(tmp_path / "gpufleet.toml"), "-o", "json"]) == 0
    worked = {each["call"] for each in json.loads(capsys.readouterr().out) if each["result"] == "ok"}
    assert {"GetNamespace", "ListNodes"} <= worked
    for path in ("pods", "secrets", "namespaces", "namespaces/default", "nodes/any", "nodes?watch=true"):
        assert plane.send("GET", f"/api/v1/{path}", token=plane.token).status_code == 403, path


def test_a_dead_gpu_reaches_a_subscriber_and_a_heartbeat_does_not(plane, fleet_as, tmp_path):
    add_node(plane, "gpu-1")
    add_node(plane, "cpu-1", gpus=None)
    with Peers() as peers:
        hook = peers.subscription("hook", "webhook", in_files(tmp_path), events=["node.*", "cluster.*"])
        fleet = fleet_as(subscription=[hook])

        def after(**status):
            plane.change("PATCH", "nodes/gpu-1/status", {"status": status})
            assert fleet.sync()[0].errors == ()
            return sorted(peers.names("hook"))

        assert after() == []
        beat = {"type": "Ready", "status": "True", "lastHeartbeatTime": "2030-01-01T00:00:00Z"}
        assert after(conditions=[beat]) == []
        assert after(allocatable={"nvidia.com/gpu": "7"}) == ["cluster.incident", "node.failed"]
        [node] = fleet.nodes()
        assert (node.name, node.gpu_count, node.state_reason) == ("gpu-1", 8, "7 of 8 GPUs are allocatable")
        assert after(allocatable={"nvidia.com/gpu": "8"}) == ["cluster.incident_resolved", "node.recovered"]
    plane.kubectl("cordon", "gpu-1")
    fleet.sync()
    assert fleet.nodes()[0].state == "maintenance"


def test_a_listing_is_paged_and_starts_again_when_it_expires(plane, fleet_as, caplog):
    for number in range(502):
        add_node(plane, f"n{number:03}", gpus="1000" if number == 501 else "8")
    outcomes = []

    def between_pages(record):
        if "ListNodes" in (line := record.getMessage()):
            outcomes.append("expired" if "HTTP 410" in line else "page")
            if len(outcomes) == 1:
                plane.change("DELETE", "nodes/n000")
                plane.expire_listings()

    caplog.set_level(logging.DEBUG, "gpufleet")
    caplog.handler.addFilter(between_pages)
    try:
        [result] = (fleet := fleet_as()).sync()
    finally:
        caplog.handler.removeFilter(between_pages)
    assert (result.errors, outcomes) == ((), ["page", "expired", "page", "page"])
    counts = {node.name: node.gpu_count for node in fleet.nodes()}
    assert (len(counts), "n000" in counts, counts["n501"]) == (501, False, 1000)  # The server says "1k".


@pytest.mark.parametrize(
    ("user", "server", "said"),
    [
        ({"token": "made-up-wrong-token"}, {}, "GetNamespace: credentials: HTTP 401"),
        ({"token": NOBODY}, {}, "Grant `get namespaces/kube-system`"),
        (None, {"certificate-authority-data": in_base64(self_signed()[0])}, "is not trusted"),
        (None, {"certificate-authority-data": "", "insecure-skip-tls-verify": True}, "is not trusted"),
        (None, {"tls-server-name": "127.0.0.2"}, "is for another host"),
    ],
)
def test_a_refusal_is_explained_and_removes_nothing(plane, fleet_as, user, server, said):
    add_node(plane, "gpu-1")
    fleet_as().sync()
    [result] = (fleet := fleet_as(user, server)).sync()
    assert said in result.errors[0]
    assert [node.stale for node in fleet.nodes()] == [True]


@pytest.mark.parametrize("login", ["certificate", "certificate files", "plugin", "pod"])
def test_each_login_works(plane, fleet_as, tmp_path, monkeypatch, login):
    add_node(plane, "gpu-1")
    certificate, key = plane.client
    files = {"me.crt": certificate, "me.key": key, "ca.crt": plane.certificate, "token": plane.token.encode()}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    issued = {"status": {"clientCertificateData": certificate.decode(), "clientKeyData": key.decode()}}
    users = {
        "certificate": {"client-certificate-data": in_base64(certificate), "client-key-data": in_base64(key)},
        "certificate files": {"client-certificate": "me.crt", "client-key": "me.key"},
        "plugin": {"exec": {"command": sys.executable, "args": ["-c", f"print({json.dumps(issued)!r})"]}},
    }
    if login == "pod":
        monkeypatch.setattr(kubeconfig, "SERVICE_ACCOUNT", tmp_path)  # Only a kubelet may fill the real one.
        monkeypatch.delenv("KUBECONFIG")
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", plane.url.rpartition(":")[2])
    [result] = fleet_as(users.get(login), source=CLOUD.detect() if login == "pod" else SOURCE).sync()
    assert (result.errors, result.nodes) == ((), 1)


def test_the_kubeconfigs_proxy_is_used(plane, fleet_as):
    asked = []

    class Tunnel(StreamRequestHandler):
        def handle(self):
            asked.append(self.rfile.readline().decode().split()[:2])
            while self.rfile.readline().strip():
                pass
            with socket.create_connection(("127.0.0.1", urlsplit(plane.url).port)) as server:
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                other = {server: self.connection, self.connection: server}
                while (ready := select(other, [], [], 2)[0]) and (data := ready[0].recv(65536)):
                    other[ready[0]].sendall(data)

    with TCPServer(("127.0.0.1", 0), Tunnel) as proxy:
        Thread(target=proxy.handle_request, daemon=True).start()
        [result] = fleet_as(server={"proxy-url": f"http://127.0.0.1:{proxy.server_address[1]}"}).sync()
    assert (result.errors, asked) == ((), [["CONNECT", urlsplit(plane.url).netloc]])


def test_the_captured_nodes(plane, fleet_as, captures):
    for file in (captures / "kubernetes").glob("*.json"):
        plane.change("POST", "nodes", json.loads(file.read_text()))
    (fleet := fleet_as()).sync()
    assert {node.name: gpus_of(node) for node in fleet.nodes()} == CAPTURED


def is_within(part, whole):
    if isinstance(part, dict):
        return all(key in whole and is_within(value, whole[key]) for key, value in part.items())
    if isinstance(part, list):
        return all(any(is_within(item, other) for other in whole) for item in part)
    return part == whole


def test_the_server_keeps_each_simulated_node_as_it_is(plane, world):
    cluster = world.add_cluster("kubernetes", "train", 10)
    for node, state in zip(
        cluster.nodes, ("provisioning", "maintenance", "failed", "stopped", "terminating"), strict=False
    ):
        node.state = state
    for node, seen in zip(
        cluster.nodes[5:], ("dead gpu", "not ready", "cordoned", "plugin down"), strict=False
    ):
        node.traits["kubernetes"] = seen
    for cloud in ("aws", "gcp", "oci", "yandex"):
        world.add_cluster("kubernetes", cloud, on=world.add_cluster(cloud, "under", 1))
    with simulate("kubernetes", world) as server:
        headers = {"Authorization": f"Bearer {min(server.tokens)}"}
        urls = [f"{each['cluster']['server']}/api/v1/nodes" for each in server.kubeconfig({})["clusters"]]
        items = [item for url in urls for item in requests.get(url, headers=headers).json()["items"]]
    assert len(items) == 14
    for item in items:
        servers_own = {
            key: item["metadata"].pop(key) for key in ("uid", "resourceVersion", "creationTimestamp")
        }
        kept = plane.change("POST", "nodes", item)
        assert is_within(item, kept) and servers_own.keys() <= kept["metadata"].keys()


def test_the_simulator_pages_and_refuses_as_the_server_does(plane, world):
    world.add_cluster("kubernetes", "train", 2)
    for name in ("a", "b"):
        add_node(plane, name)
    with simulate("kubernetes", world) as server:

        def both(path, token=plane.token, fault=None):
            server.weather.clear()
            if fault:
                server.weather.inject(fault)
            headers = {"Authorization": f"Bearer {min(server.tokens)}"}
            ours = requests.get(f"{server.endpoint}/k8s/train/api/v1/{path}", headers=headers)
            theirs = plane.send("GET", f"/api/v1/{path}", token=token)
            assert ours.status_code == theirs.status_code
            ours, theirs = ours.json(), theirs.json()
            assert ours.keys() <= theirs.keys() and ours["metadata"].keys() <= theirs["metadata"].keys()
            assert (ours["kind"], ours.get("reason")) == (theirs["kind"], theirs.get("reason"))
            assert theirs.get("message", "").startswith(ours.get("message", ""))
            return ours, theirs

        for path in ("namespaces/kube-system", "nodes"):
            both(path)
            both(path, "made-up-wrong-token", "unauthenticated")
            both(path, NOBODY, "denied")
        assert ["continue" in each["metadata"] for each in both("nodes?limit=2")] == [False, False]
        pages = both("nodes?limit=1")
        assert [(len(each["items"]), "kind" in each["items"][0]) for each in pages] == [(1, False)] * 2
        plane.expire_listings()
        refusals = both(f"nodes?limit=1&continue={pages[1]['metadata']['continue']}", fault="gone")
        assert [(each["code"], "continue" in each["metadata"]) for each in refusals] == [(410, True)] * 2
