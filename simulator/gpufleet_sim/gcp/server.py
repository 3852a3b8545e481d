"""Routes Google's REST calls. One port stands in for all of its hosts."""

import re
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import compress, cycle
from types import MappingProxyType
from typing import Any, TypeVar
from zlib import crc32

from gpufleet_sim.gcp import pools, render
from gpufleet_sim.gcp.mask import masked, parse_mask
from gpufleet_sim.gcp.render import Json, Placed, tidy
from gpufleet_sim.gcp.tokens import ACCESS_TOKEN, TokenService
from gpufleet_sim.http import HttpServer, Interrupt, Reply, Request
from gpufleet_sim.server import SimCloud
from gpufleet_sim.weather import Refusal
from gpufleet_sim.world import Habits, SimCluster, SimReservation, World

T = TypeVar("T")

ORGANIZATION = "100000000001"
_USUAL = Habits("simulated-project", "us-central1", "a4-highgpu-8g", "{:d}", has_slots=True)
_LOCATION = r"projects/([^/]+)/locations/([^/]+)"
_ZONE = r"/compute/v1/projects/([^/]+)/zones/([^/]+)"
_AGGREGATED = r"/compute/v1/projects/([^/]+)/aggregated"
_REGIONS = (
    "asia-southeast1",
    "europe-west1",
    "europe-west4",
    "us-central1",
    "us-east4",
    "us-east5",
    "us-west1",
)
_REFUSALS = {
    "denied": (403, "PERMISSION_DENIED", "forbidden", "The caller does not have permission"),
    "throttled": (429, "RESOURCE_EXHAUSTED", "rateLimitExceeded", "Quota exceeded"),
    "unavailable": (503, "UNAVAILABLE", "backendError", "The service is currently unavailable"),
    "gone": (404, "NOT_FOUND", "notFound", "The resource was not found"),
    "unauthenticated": (401, "UNAUTHENTICATED", "authError", "Invalid authentication credentials"),
}
_COMPUTE_CALLS = (
    *("ListInstances", "SurveyInstances", "ListInstanceGroups", "ListGroupMembers", "GetMachineType"),
    *("GetReservation", "ListReservations", "ListFutureReservations"),
)


def project_number(project: str) -> str:
    return str(crc32(project.encode()))


def _explained_refusal(
    message: str, reason: str, consumer: str | None, api: str = "hypercomputecluster"
) -> Reply:
    info = {
        "@type": "type.googleapis.com/google.rpc.ErrorInfo",
        "reason": reason,
        "metadata": {"service": f"{api}.googleapis.com", "consumer": f"projects/{consumer}"},
    }
    error = {"code": 403, "message": message, "status": "PERMISSION_DENIED", "details": [info]}
    return Reply({"error": error}, 403)


def _filtered(request: Request, vms: list[Any]) -> list[Any]:
    """Of Compute Engine's filters, only a regular expression on the machine type is spoken here."""
    if "filter" not in request.query:
        return vms
    match = re.fullmatch(r'machineType (eq|ne) "(.+)"', request.query["filter"])
    if not match:
        raise Interrupt(Reply({"error": {"code": 400, "message": "Invalid list filter expression."}}, 400))
    matches = cache(lambda url: bool(re.fullmatch(match[2], url)) == (match[1] == "eq"))
    urls = (vm["machineType"] if isinstance(vm, dict) else f"machineTypes/{vm[1].machine_type}" for vm in vms)
    return list(compress(vms, map(matches, urls)))


class GcpServer(HttpServer, SimCloud):
    cloud = "gcp"
    habits = _USUAL
    list_call = "ListClusters"
    members_call = machines_call = "ListInstances"
    machine_kinds = render.MACHINE_KINDS
    pool_kind = "instance_group"
    sizes_call = "ListInstanceGroups"
    shown_while_unused = ("gke",)
    shown_as = MappingProxyType(
        {(kind, "terminating"): "stopped" for kind in ("gke", "slurm", "unclustered")}
    )
    emptied_while_deleted = ("gke", "instance_group")
    reservations_call = "ListReservations"

    def __init__(self, world: World) -> None:
        super().__init__()
        self.world = world
        self.tokens = TokenService()
        self.parents: dict[str, str] = {}
        """The parent of `folders/N`, or of a project id. The world's projects default to the organisation."""
        self.disabled: dict[str, str] = {}
        """Projects in which Cluster Director's API is off, each with the project that the error blames."""
        self.compute_disabled: dict[str, str] = {}
        """The same for Compute Engine's."""
        self.unreachable: set[str] = set()
        """Zones that a listing of the whole project leaves out, and says so."""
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
            (r"/v1/projects/([^/]+)/locations/-/clusters", self._list_gke_clusters),
            (rf"/v1/{_LOCATION}/clusters", self._list_clusters),
            (rf"/v1beta/{_LOCATION}/clusters/([^/]+)/nodes", self._list_nodes),
            (rf"/v1beta/{_LOCATION}/clusters", self._list_beta_clusters),
            (rf"{_ZONE}/instances", self._list_instances),
            (rf"{_AGGREGATED}/instances", self._survey_instances),
            (rf"{_AGGREGATED}/instanceGroupManagers", self._list_instance_groups),
            (r"/compute/v1/(projects/([^/]+)/.+)/listManagedInstances", self._list_group_members),
            (rf"{_AGGREGATED}/reservations", self._list_reservations),
            (rf"{_AGGREGATED}/futureReservations", self._list_future_reservations),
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
        if (request.method == "POST") != request.path.endswith("/listManagedInstances"):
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
        is_compute = call in _COMPUTE_CALLS
        if blamed := (self.compute_disabled if is_compute else self.disabled).get(project):
            api, number = "compute" if is_compute else "hypercomputecluster", project_number(blamed)
            raise Interrupt(_explained_refusal("The API is disabled.", "SERVICE_DISABLED", number, api))

    def _page(self, request: Request, key: str, items: Sequence[T], to_json: Callable[[T], Json]) -> Json:
        size = min(500, int(request.query.get("maxResults") or request.query.get("pageSize") or 500))
        page, token = self.weather.page(items, request.query.get("pageToken"), size)
        return tidy({key: [to_json(item) for item in page], "nextPageToken": token})

    def _aggregated(
        self, request: Request, key: str, items: Sequence[tuple[str, T]], to_json: Callable[[T], Json]
    ) -> Json:
        """`items` come with their places. Every page names every zone, if only to say that it has nothing."""
        down = sorted(f"zones/{zone}" for zone in self.unreachable)
        reached = [(place, item) for place, item in items if place not in down]
        page = self._page(request, key, reached, lambda each: {each[0]: to_json(each[1])})
        places: Json = {
            f"zones/{zone}": {"warning": {"code": "NO_RESULTS_ON_PAGE"}} for zone in self._zone_names()
        }
        places |= {place: {"warning": {"code": "UNREACHABLE"}} for place in down}
        for entry in page.pop(key, ()):
            [(place, item)] = entry.items()
            places[place] = {key: [*places.get(place, {}).get(key, ()), item]}
        return page | tidy({"items": places, "unreachables": down})

    def _zone_names(self) -> list[str]:
        clusters = self._clusters()
        regions = {*_REGIONS, *(str(each.region) for each in clusters)}
        usual = {f"{region}-{letter}" for region in regions for letter in "abc"}
        return sorted(usual | {cluster.traits["zone"] for cluster in clusters} | self.other_vms.keys())

    def _directed(self, project: str, region: str) -> list[SimCluster]:
        return [cluster for cluster in self._clusters(project, region) if not render.kind_of(cluster)]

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
        return self._page(request, "clusters", self._directed(project, region), render.cluster_json)

    def _list_beta_clusters(self, request: Request, project: str, region: str) -> Json:
        self._enter("ListOrchestrators", request, project)
        return self._page(request, "clusters", self._directed(project, region), pools.beta_cluster_json)

    def _list_operations(self, request: Request, project: str, region: str) -> Json:
        self._enter("ListOperations", request, project)
        return self._page(request, "operations", self._directed(project, region), render.operation_json)

    def _list_nodes(self, request: Request, project: str, region: str, name: str) -> Json:
        self._enter("ListNodes", request, project, name)
        cluster = next((c for c in self._directed(project, region) if c.name == name), None)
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
        self._enter("ListInstances", request, project, aimed_at)
        vms = _filtered(request, self._vms(self._clusters(project, zone), zone))
        return {"kind": "compute#instanceList"} | self._page(request, "items", vms, self._vm_json)

    def _survey_instances(self, request: Request, project: str) -> Json:
        self._enter("SurveyInstances", request, project)
        clusters = self._clusters(project)
        zones = sorted({cluster.traits["zone"] for cluster in clusters} | self.other_vms.keys())
        vms = [
            (f"zones/{zone}", vm)
            for zone in zones
            for vm in _filtered(request, self._vms([c for c in clusters if c.traits["zone"] == zone], zone))
        ]
        return self._aggregated(request, "instances", vms, self._vm_json)

    def _vms(self, clusters: list[SimCluster], zone: str) -> list[Any]:
        vms = [(c, g, node) for c in clusters for g in c.groups for node in g.nodes if node.instance_id]
        return [*vms, *self.other_vms.get(zone, ())]

    def _vm_json(self, vm: Any) -> Json:
        if isinstance(vm, dict):
            return vm
        used = (each for each in self.world.reservations if vm[1] in each.users)
        return render.vm_json(Placed(*vm), next(used, None))

    def _managed_groups(self, project: str) -> list[pools.ManagedGroup]:
        return [each for cluster in self._clusters(project) for each in pools.managed_groups(cluster)]

    def _list_instance_groups(self, request: Request, project: str) -> Json:
        self._enter("ListInstanceGroups", request, project)
        groups = [(each.place, each) for each in self._managed_groups(project)]
        return self._aggregated(request, "instanceGroupManagers", groups, pools.manager_json)

    def _list_group_members(self, request: Request, path: str, project: str) -> Json:
        self._enter("ListGroupMembers", request, project)
        for each in self._managed_groups(project):
            if each.path == path:
                return self._page(request, "managedInstances", each.members, pools.member_json)
        raise Interrupt(self.refusal("gone", "ListGroupMembers"))

    def _list_gke_clusters(self, request: Request, project: str) -> Json:
        self._enter("ListGkeClusters", request)
        clusters = [c for c in self._clusters(project) if render.kind_of(c) == "gke"]
        reached = [pools.gke_json(c) for c in clusters if c.traits["zone"] not in self.unreachable]
        return tidy({"clusters": reached, "missingZones": sorted(self.unreachable)})

    def _reservations(self, project: str) -> list[tuple[str, SimReservation]]:
        """Google deletes one when it ends."""
        return [
            (f"zones/{render.zone_of(each)}", each)
            for each in self.world.reservations
            if each.cloud == "gcp" and project in (each.account, each.traits.get("shared_with"))
            if not (each.ends_at and each.ends_at <= self.world.now)
        ]

    def _list_reservations(self, request: Request, project: str) -> Json:
        self._enter("ListReservations", request, project)
        begun = [
            (zone, each) for zone, each in self._reservations(project) if each.starts_at <= self.world.now
        ]
        return self._aggregated(request, "reservations", begun, render.held_reservation_json)

    def _list_future_reservations(self, request: Request, project: str) -> Json:
        self._enter("ListFutureReservations", request, project)
        to_json = partial(render.future_reservation_json, now=self.world.now)
        return self._aggregated(request, "futureReservations", self._reservations(project), to_json)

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
        in_use = (str(cluster.region) for cluster in self._clusters() if not render.kind_of(cluster))
        regions = sorted({str(_USUAL.region), *in_use})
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
