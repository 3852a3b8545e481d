"""The imaginary cloud's API, to be saved as `simulator/gpufleet_sim/acme.py`."""

from typing import Any

from gpufleet_sim.http import HttpServer, Reply, Request
from gpufleet_sim.server import SimCloud
from gpufleet_sim.weather import Refusal
from gpufleet_sim.world import CANARY, Habits, SimCluster, World

_STATUS = {
    "provisioning": "BOOTING",
    "ready": "UP",
    "maintenance": "PATCHING",
    "failed": "BROKEN",
    "terminating": "LEAVING",
}


class AcmeServer(HttpServer, SimCloud):
    cloud = "acme"
    habits = Habits("my-project", None, "big-8", "m-{:x}", has_slots=False)
    list_call = "ListClusters"
    members_call = "ListMachines"

    def __init__(self, world: World) -> None:
        super().__init__()
        self.world = world

    def source(self) -> dict[str, Any]:
        return {"cloud": self.cloud, "projects": [self.habits.account], "endpoint": self.endpoint}

    def secret(self) -> str:
        return f"acme-{CANARY}"

    def answer(self, request: Request) -> Reply:
        _, kind, name = request.path.split("/")
        if request.headers["Authorization"] != self.secret():
            return self.refusal("unauthenticated", kind)
        if kind == "projects":
            self.admit(self.list_call)
            items = [_summary(cluster) for cluster in self.world.in_scope(self.cloud, name, None)]
        else:
            [cluster] = [cluster for cluster in self.world.clusters if str(cluster.serial) == name]
            self.admit(self.members_call, cluster.name)
            items = [
                {"uid": n.instance_id, "status": _STATUS[n.state], "ip": n.private_ip} for n in cluster.nodes
            ]
        page, token = self.weather.page(items, request.query["page"], 100)
        return Reply({"items": page, "next": token})

    def refusal(self, kind: Refusal, call: str) -> Reply:
        return Reply({}, {"unauthenticated": 401, "denied": 403, "throttled": 429}.get(kind, 503))


def _summary(cluster: SimCluster) -> dict[str, Any]:
    return {
        "uid": str(cluster.serial),
        "name": cluster.name,
        "deleting": cluster.state == "terminating",
        "labels": cluster.labels,
        "created": cluster.created_at.isoformat(),
        "type": cluster.groups[0].machine_type,
        "size": cluster.groups[0].desired,
    }


SERVER = AcmeServer
