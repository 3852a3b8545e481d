"""A real kube-apiserver and etcd on loopback. There is no kubelet or controller, so tests write the Nodes."""

import json
from base64 import b64encode
from contextlib import contextmanager

import requests

from tests.interop.programs import TOOLS, eventually, free_address, run, running
from tests.support.certificates import self_signed

BIN = TOOLS / "kubernetes/bin"
ADMIN, NOBODY = "made-up-admin-token", "made-up-token-with-no-role"


class ControlPlane:
    def __init__(self, folder):
        self.folder, self.etcd, self.url = folder, f"http://{free_address()}", f"https://{free_address()}"
        self.certificate, key = self_signed()
        # It is its own authority, and the server takes its organization for a group.
        self.client = self_signed(subject="CN=pat,O=gpufleet")
        tokens = f"{ADMIN},admin,1,system:masters\n{NOBODY},reader,2\n".encode()
        files = {"tls.crt": self.certificate, "tls.key": key, "clients.crt": self.client[0], "tokens": tokens}
        for name, data in files.items():
            (folder / name).write_bytes(data)
        self._session = requests.Session()
        self._session.trust_env, self._session.verify = False, str(folder / "tls.crt")

    @contextmanager
    def running(self):
        folder, peer = self.folder, f"http://{free_address()}"
        etcd = {
            "data-dir": folder / "etcd",
            **dict.fromkeys(("listen-client-urls", "advertise-client-urls"), self.etcd),
            **dict.fromkeys(("listen-peer-urls", "initial-advertise-peer-urls"), peer),
            "initial-cluster": f"default={peer}",
        }
        server = {
            "etcd-servers": self.etcd,
            **dict.fromkeys(("bind-address", "advertise-address"), "127.0.0.1"),
            "secure-port": self.url.rpartition(":")[2],
            "endpoint-reconciler-type": "none",
            "service-cluster-ip-range": "10.0.0.0/24",
            **dict.fromkeys(("tls-cert-file", "service-account-key-file"), folder / "tls.crt"),
            **dict.fromkeys(("tls-private-key-file", "service-account-signing-key-file"), folder / "tls.key"),
            "service-account-issuer": self.url,
            "client-ca-file": folder / "clients.crt",
            "token-auth-file": folder / "tokens",
            "authorization-mode": "RBAC",
            # Pages then come from etcd, so that compacting it ends a listing.
            "watch-cache": "false",
        }
        with running(BIN / "etcd", *_flags(etcd)), running(BIN / "kube-apiserver", *_flags(server)):
            eventually(lambda: self.send("GET", "/readyz").ok)
            yield self

    def send(self, method, path, body=None, token=ADMIN):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {token}", "Content-Type": kind}
        return self._session.request(method, self.url + path, json=body, headers=headers, timeout=30)

    def change(self, method, path, body=None):
        reply = self.send(method, f"/api/v1/{path}?fieldValidation=Strict", body)
        assert reply.ok, reply.text
        return reply.json()

    def expire_listings(self):
        written = self.change("POST", "namespaces/default/configmaps", {"metadata": {"generateName": "c-"}})
        run(BIN / "etcdctl", f"--endpoints={self.etcd}", "compact", written["metadata"]["resourceVersion"])

    def kubeconfig(self, user, **server):
        server = {"server": self.url, "certificate-authority-data": in_base64(self.certificate)} | server
        return json.dumps(
            {
                "current-context": "real",
                "contexts": [{"name": "real", "context": {"cluster": "real", "user": "real"}}],
                "clusters": [{"name": "real", "cluster": server}],
                "users": [{"name": "real", "user": user}],
            }
        )

    def kubectl(self, *arguments, input=""):
        config = self.folder / "admin.json"
        config.write_text(self.kubeconfig({"token": ADMIN}))
        flags = _flags({"kubeconfig": config, "cache-dir": self.folder / "cache"})
        return run(BIN / "kubectl", *flags, *arguments, input=input)


def in_base64(data):
    return b64encode(data).decode()


def _flags(settings):
    return [f"--{name}={value}" for name, value in settings.items()]
