"""An API server for each simulated cluster, under `/k8s/NAME`."""

import json
import re
from base64 import urlsafe_b64decode
from datetime import datetime
from typing import Any

from gpufleet_sim.aws.identity import Identities
from gpufleet_sim.http import HttpServer, Interrupt, Reply, Request
from gpufleet_sim.kubernetes import render
from gpufleet_sim.server import SimCloud
from gpufleet_sim.weather import Refusal
from gpufleet_sim.world import CANARY, Habits, SimCluster, SimNode, World

_CALLS = {"namespaces/kube-system": "GetNamespace", "nodes": "ListNodes"}
_FORBIDDEN = {
    "GetNamespace": 'namespaces "kube-system" is forbidden: User "{}" cannot get resource "namespaces" '
    'in API group "" in the namespace "kube-system"',
    "ListNodes": 'nodes is forbidden: User "{}" cannot list resource "nodes" in API group "" '
    "at the cluster scope",
}
_EKS_TOKEN = "k8s-aws-v1."


class KubernetesServer(HttpServer, SimCloud):
    cloud = "kubernetes"
    habits = Habits(
        "simulated", None, "hgx-h100", "m-{:016x}", has_slots=False, is_one_cluster=True, has_console=False
    )
    list_call = "GetNamespace"
    members_call = "ListNodes"

    def __init__(self, world: World) -> None:
        super().__init__()
        self.world = world
        self.tokens = {f"{CANARY}-token"}
        self.identities = Identities()
        """The AWS identities that EKS lets in."""
        self._transitions: dict[SimNode, tuple[bool, datetime]] = {}

    def source(self, cluster: SimCluster | None = None) -> dict[str, Any]:
        """Default: for the world's first Kubernetes cluster."""
        cluster = cluster or next(iter(self._clusters().values()), None)
        name = cluster.account if cluster else self.habits.account
        labels = {"labels": dict(cluster.labels)} if cluster and cluster.labels else {}
        return {"cloud": self.cloud, "name": name, "context": name, **labels}

    def secret(self) -> str:
        return json.dumps(self.kubeconfig({"token": f"{CANARY}-token"}))

    def kubeconfig(self, user: dict[str, Any]) -> dict[str, Any]:
        names = list(self._clusters()) or [self.habits.account]
        return {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": names[0],
            "contexts": [{"name": name, "context": {"cluster": name, "user": "reader"}} for name in names],
            "clusters": [{"name": n, "cluster": {"server": f"{self.endpoint}/k8s/{n}"}} for n in names],
            "users": [{"name": "reader", "user": user}],
        }

    def answer(self, request: Request) -> Reply:
        if request.path.startswith("/clusters/"):
            return self._describe_eks_cluster(request)
        found = re.fullmatch(r"(?:/k8s/([^/]+))?/api/v1/(.+)", request.path)
        if not found or found[2] not in _CALLS:
            return _status(404, "NotFound", "the server could not find the requested resource")
        name, call = found[1] or next(iter(self._clusters())), _CALLS[found[2]]
        self.admit(call, name)
        if not (cluster := self._clusters().get(name)):
            raise Interrupt("reset")
        if not self._accepts(request.headers.get("Authorization", "").removeprefix("Bearer "), name):
            return self.refusal("unauthenticated", call)
        return self._nodes(cluster, request) if call == "ListNodes" else Reply(render.namespace_json(cluster))

    def refusal(self, kind: Refusal, call: str) -> Reply:
        if call == "DescribeCluster":
            code, status = ("AccessDeniedException", 403) if kind == "denied" else ("ServerException", 500)
            return Reply({"message": "The request failed"}, status, {"x-amzn-ErrorType": code})
        expired = "The provided continue parameter is too old to display a consistent list result."
        return {
            "unauthenticated": _status(401, "Unauthorized", "Unauthorized"),
            "denied": _status(403, "Forbidden", _FORBIDDEN[call].format("reader")),
            "gone": _status(410, "Expired", expired, {"continue": "9999"}),
            "throttled": _status(429, "TooManyRequests", "Too many requests, please try again later."),
            "unavailable": _status(503, "ServiceUnavailable", "etcdserver: leader changed"),
        }[kind]

    def _clusters(self) -> dict[str, SimCluster]:
        return {each.account: each for each in self.world.clusters if each.cloud == self.cloud}

    def _accepts(self, token: str, cluster: str) -> bool:
        if not token.startswith(_EKS_TOKEN):
            return token in self.tokens
        url = urlsafe_b64decode(token.removeprefix(_EKS_TOKEN) + "==").decode()
        return "=" not in token and self.identities.has_presigned(url, {"x-k8s-aws-id": cluster})

    def _nodes(self, cluster: SimCluster, request: Request) -> Reply:
        everyone = render.members(cluster)
        size = int(request.query.get("limit") or len(everyone))
        page, token = self.weather.page(everyone, request.query.get("continue"), size)
        now = self.world.now
        items = [render.node_json(home, group, node, self._since(node), now) for home, group, node in page]
        about = {"resourceVersion": str(int(now.timestamp()))} | ({"continue": token} if token else {})
        return Reply({"kind": "NodeList", "apiVersion": "v1", "metadata": about, "items": items})

    def _since(self, node: SimNode) -> datetime:
        """When its readiness last changed, as far as this server has been asked."""
        is_ready = render.is_ready(node)
        if self._transitions.setdefault(node, (is_ready, node.launched_at))[0] != is_ready:
            self._transitions[node] = is_ready, self.world.now
        return self._transitions[node][1]

    def _describe_eks_cluster(self, request: Request) -> Reply:
        name = request.path.removeprefix("/clusters/")
        self.admit("DescribeCluster", name)
        account, region = self.identities.caller("DescribeCluster", request)
        if name not in self._clusters():
            missing = {"message": f"No cluster found for name: {name}."}
            return Reply(missing, 404, {"x-amzn-ErrorType": "ResourceNotFoundException"})
        arn = f"arn:aws:eks:{region}:{account}:cluster/{name}"
        return Reply({"cluster": {"name": name, "arn": arn, "endpoint": f"{self.endpoint}/k8s/{name}"}})


def _status(code: int, reason: str, message: str, about: dict[str, str] | None = None) -> Reply:
    failure = {"status": "Failure", "message": message, "reason": reason, "code": code}
    return Reply({"kind": "Status", "apiVersion": "v1", "metadata": about or {}, **failure}, code)
