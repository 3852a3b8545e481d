"""Routes Google's REST calls. One port stands in for all of its hosts."""

import re
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import cycle
from typing import Any, TypeVar
from zlib import crc32

from gpufleet_sim.gcp import render
from gpufleet_sim.gcp.mask import masked, parse_mask
from gpufleet_sim.gcp.render import Json, Placed, tidy
from gpufleet_sim.gcp.tokens import ACCESS_TOKEN, TokenService
from gpufleet_sim.http import HttpServer, Interrupt, Reply, Request
from gpufleet_sim.server import SimCloud
from gpufleet_sim.weather import Refusal
from gpufleet_sim.world import Habits, SimCluster, World

T = TypeVar("T")

ORGANIZATION = "100000000001"
_USUAL = Habits("simulated-project", "us-central1", "a4-highgpu-8g", "{:d}", has_slots=True)
_LOCATION = r"projects/([^/]+)/locations/([^/]+)"
_ZONE = r"/compute/v1/projects/([^/]+)/zones/([^/]+)"
_REFUSALS = {
    "denied": (403, "PERMISSION_DENIED", "forbidden", "The caller does not have permission"),
    "throttled": (429, "RESOURCE_EXHAUSTED", "rateLimitExceeded", "Quota exceeded"),
    "unavailable": (503, "UNAVAILABLE", "backendError", "The service is currently unavailable"),
    "gone": (404, "NOT_FOUND", "notFound", "The resource was not found"),
    "unauthenticated": (401, "UNAUTHENTICATED", "authError", "Invalid authentication credentials"),
}
_COMPUTE_CALLS = ("ListInstances", "GetReservation", "GetMachineType")


def project_number(project: str) -> str:
    return str(crc32(project.encode()))


def _explained_refusal(message: str, reason: str, consumer: str | None) -> Reply:
    info = {
        "@type": "type.googleapis.com/google.rpc.ErrorInfo",
        "reason": reason,
        "metadata": {"service": "hypercomputecluster.googleapis.com", "consumer": f"projects/{consumer}"},
    }
    error = {"code": 403, "message": message, "status": "PERMISSION_DENIED", "details": [info]}
    return Reply({"error": error}, 403)


class GcpServer(HttpServer, SimCloud):
    cloud = "gcp"
    habits = _USUAL
    list_call = "ListClusters"
    members_call = "ListInstances"

    def __init__(self, world: World) -> None:
        super().__init__()
        self.world = world
        self.tokens = TokenService()
        self.parents: dict[str, str] = {}
        """The parent of `folders/N`, or of a project id. The world's projects default to the organisation."""
        self.disabled: dict[str, str] = {}
        """Projects that answer "API disabled", each with the project that the error blames."""
        self.closed_quota_projects: set[str] = set()
        """Those in which the caller lacks `serviceusage.services.use`."""
        self.other_vms: dict[str, list[Json]] = {}
        """By zone, VMs that belong to no cluster."""
        self.machine_types: dict[str, Json] = {}
        self.replies: dict[str, Reply] = {}
        """By call, a reply to send in place of the world's."""
        self.callers: Counter[tuple[str, str | None]] = Counter()
        """How often each principal called, with which quota project."""
        self._zones = cycle("abc")
        self._placing = threading.Lock()
        self._routes: list[tuple[str, Callable[..., Json]]] = [
            (rf"/v1/{_LOCATION}/clusters", self._list_clusters),
            (rf"/v1beta/{_LOCATION}/clusters/([^/]+)/nodes", self._list_nodes),
            (rf"{_ZONE}/instances", self._list_instances),
            (rf"/v1/{_LOCATION}/operations", self._list_operations),
            (rf"{_ZONE}/reservations/[^/]+", self._get_reservation),
            (rf"{_ZONE}/machineTypes/([^/]+)", self._get_machine_type),
            (r"/v1/projects/([^/]+)/locations", self._list_locations),
            (r"/v3/projects", self._list_projects),
            (r"/v3/folders", self._list_folders),
        ]

    def source(self) -> dict[str, Any]:
        return {
            "cloud": "gcp",
            "projects": [_USUAL.account],
            "regions": [_USUAL.region],
            "endpoint": self.endpoint,
        }

    def secret(self) -> str:
        return ACCESS_TOKEN

    def answer(self, request: Request) -> Reply:
        if request.method == "POST":
            return self._token(request)
        for pattern, handler in self._routes:
            if match := re.fullmatch(pattern, request.path):
                body = handler(request, *match.groups())
                fields = request.query.get("fields")
                return Reply(masked(body, parse_mask(fields)) if fields else body)
        self.weather.calls[f"unknown {request.path}"] += 1
        return self.refusal("gone", "")

    def refusal(self, kind: Refusal, call: str) -> Reply:
        code, status, reason, message = _REFUSALS[kind]
        if call not in _COMPUTE_CALLS:
            return Reply({"error": {"code": code, "message": message, "status": status}}, code)
        code = 403 if kind == "throttled" else code
        errors = [{"domain": "global", "reason": reason, "message": message}]
        return Reply({"error": {"code": code, "message": message, "errors": errors}}, code)

    def _token(self, request: Request) -> Reply:
        self.admit("Token")
        if request.path == "/token":
            return self.tokens.oauth(request)
        if request.path == "/v1/token":
            return self.tokens.exchange(request)
        if match := re.fullmatch(r"/v1/projects/-/serviceAccounts/(.+):generateAccessToken", request.path):
            return self.tokens.impersonate(request, match[1])
        return self.refusal("gone", "Token")

    def _enter(self, call: str, request: Request, project: str = "", cluster: str | None = None) -> None:
        self.admit(call, cluster)
        if not (principal := self.tokens.principal(request)):
            raise Interrupt(self.refusal("unauthenticated", call))
        quota_project = request.headers.get("X-Goog-User-Project")
        self.callers[principal, quota_project] += 1
        if quota_project in self.closed_quota_projects:
            message = f"Caller does not have required permission to use project {quota_project}."
            raise Interrupt(_explained_refusal(message, "USER_PROJECT_DENIED", quota_project))
        if call in self.replies:
            raise Interrupt(self.replies[call])
        if project in self.disabled:
            number = project_number(self.disabled[project])
            raise Interrupt(_explained_refusal("The API is disabled.", "SERVICE_DISABLED", number))

    def _page(self, request: Request, key: str, items: Sequence[T], to_json: Callable[[T], Json]) -> Json:
        size = min(500, int(request.query.get("maxResults") or request.query.get("pageSize") or 500))
        page, token = self.weather.page(items, request.query.get("pageToken"), size)
        return tidy({key: [to_json(item) for item in page], "nextPageToken": token})

    def _clusters(self, project: str | None = None, place: str | None = None) -> list[SimCluster]:
        """Those in a region or zone. A cluster with no `zone` trait gets its region's zones in turn."""
        clusters = [c for c in self.world.clusters if c.cloud == "gcp" and project in (None, c.account)]
        with self._placing:
            for cluster in clusters:
                if "zone" not in cluster.traits:
                    cluster.traits["zone"] = f"{cluster.region}-{next(self._zones)}"
        return [c for c in clusters if place in (None, c.region, c.traits["zone"])]

    def _list_clusters(self, request: Request, project: str, region: str) -> Json:
        self._enter("ListClusters", request, project)
        return self._page(request, "clusters", self._clusters(project, region), render.cluster_json)

    def _list_operations(self, request: Request, project: str, region: str) -> Json:
        self._enter("ListOperations", request, project)
        return self._page(request, "operations", self._clusters(project, region), render.operation_json)

    def _list_nodes(self, request: Request, project: str, region: str, name: str) -> Json:
        self._enter("ListNodes", request, project, name)
        cluster = next((c for c in self._clusters(project, region) if c.name == name), None)
        if cluster is None:
            raise Interrupt(self.refusal("gone", "ListNodes"))
        slots = [(cluster, g, node) for g in cluster.groups if g.role != "login" for node in g.nodes]
        return self._page(
            request, "nodes", slots, lambda slot: render.slot_json(Placed(*slot), self.world.now)
        )

    def _list_instances(self, request: Request, project: str, zone: str) -> Json:
        # The listing is the zone's, so a fault aimed at one cluster hits all that share its zone.
        faulty = {fault.cluster for fault in self.weather.faults}
        aimed_at = next((c.name for c in self._clusters(project, zone) if c.name in faulty), None)
        self._enter("ListInstances", request, cluster=aimed_at)
        clusters = self._clusters(project, zone)
        vms: list[Any] = [
            (c, g, node) for c in clusters for g in c.groups for node in g.nodes if node.instance_id
        ]
        vms += self.other_vms.get(zone, ())
        page = self._page(
            request, "items", vms, lambda vm: vm if isinstance(vm, dict) else render.vm_json(Placed(*vm))
        )
        return {"kind": "compute#instanceList"} | page

    def _get_reservation(self, request: Request, project: str, zone: str) -> Json:
        self._enter("GetReservation", request)
        for cluster in self._clusters(project, zone):
            for group in cluster.groups:
                exists = group.traits.get("has_reservation", True)
                if exists and request.path.endswith(render.reservation_path(cluster, group)):
                    return render.reservation_json(cluster, group)
        raise Interrupt(self.refusal("gone", "GetReservation"))

    def _get_machine_type(self, request: Request, project: str, zone: str, name: str) -> Json:
        self._enter("GetMachineType", request)
        if name not in self.machine_types:
            raise Interrupt(self.refusal("gone", "GetMachineType"))
        return {"kind": "compute#machineType", "name": name, "zone": zone} | self.machine_types[name]

    def _list_locations(self, request: Request, project: str) -> Json:
        self._enter("ListLocations", request, project)
        regions = sorted({str(_USUAL.region), *(str(cluster.region) for cluster in self._clusters())})
        locations = [{"name": f"projects/{project}/locations/{name}", "locationId": name} for name in regions]
        return self._page(request, "locations", locations, dict)

    def _children(self, request: Request) -> list[str]:
        parents = {cluster.account: f"organizations/{ORGANIZATION}" for cluster in self._clusters()}
        return [
            child for child, parent in (parents | self.parents).items() if parent == request.query["parent"]
        ]

    def _list_projects(self, request: Request) -> Json:
        self._enter("ListProjects", request)
        projects = [
            {
                "name": f"projects/{project_number(id)}",
                "projectId": id,
                "displayName": id.title(),
                "state": "ACTIVE",
            }
            for id in self._children(request)
            if not id.startswith("folders/")
        ]
        return self._page(request, "projects", projects, dict)

    def _list_folders(self, request: Request) -> Json:
        self._enter("ListFolders", request)
        names = [name for name in self._children(request) if name.startswith("folders/")]
        return self._page(request, "folders", names, lambda name: {"name": name, "state": "ACTIVE"})
