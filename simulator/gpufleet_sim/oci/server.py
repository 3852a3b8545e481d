"""Routes signed requests to the world's clusters and nodes."""

import json
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from gpufleet_sim.http import HttpServer, Interrupt, Reply, Request
from gpufleet_sim.oci import clusters, machines, pools
from gpufleet_sim.oci.clusters import COMPUTE_CLUSTER, MEMORY_CLUSTER, NETWORK, TENANCY, Json, id_of, kind_of
from gpufleet_sim.oci.machines import Machine
from gpufleet_sim.oci.signatures import ApiKey, SessionKey, is_signed, usual_key
from gpufleet_sim.server import SimCloud
from gpufleet_sim.weather import Refusal
from gpufleet_sim.world import Habits, SimCluster, World

T = TypeVar("T")

USER = "ocid1.user.oc1..simulated"
_USUAL = Habits(
    "ocid1.compartment.oc1..simulated",
    "us-ashburn-1",
    "BM.GPU.GB200.4",
    "ocid1.instance.oc1.iad.{:x}",
    has_slots=False,
)
_MAX_LIMIT = 100
_LONG_LISTING = 2000
_NOT_FOUND = (404, "NotAuthorizedOrNotFound", "Authorization failed or requested resource not found.")
_REFUSALS = {
    "denied": _NOT_FOUND,
    "gone": _NOT_FOUND,
    "throttled": (429, "TooManyRequests", "Too many requests for the user"),
    "unavailable": (503, "ServiceUnavailable", "The service is unavailable."),
    "unauthenticated": (401, "NotAuthenticated", "The request could not be authenticated."),
}
_CALLS = {
    "computeGpuMemoryClusters": "ListComputeGpuMemoryClusters",
    "computeGpuMemoryClusters/*": "GetComputeGpuMemoryCluster",
    "computeGpuMemoryClusters/*/instances": "ListComputeGpuMemoryClusterInstances",
    "computeClusters": "ListComputeClusters",
    "clusterNetworks": "ListClusterNetworks",
    "clusterNetworks/*": "GetClusterNetwork",
    "clusterNetworks/*/instances": "ListClusterNetworkInstances",
    "instances": "ListInstances",
    "instancePools": "ListInstancePools",
    "instancePools/*/instances": "ListInstancePoolInstances",
    "computeCapacityReservations": "ListComputeCapacityReservations",
    "computeCapacityReservations/*": "GetComputeCapacityReservation",
    "computeHosts": "ListComputeHosts",
    "computeGpuMemoryFabrics": "ListComputeGpuMemoryFabrics",
    "instanceMaintenanceEvents": "ListInstanceMaintenanceEvents",
    "vnicAttachments": "ListVnicAttachments",
    "privateIps": "ListPrivateIps",
    "compartments": "ListCompartments",
    "tenancies/*/regionSubscriptions": "ListRegionSubscriptions",
}
_APIS = {"20160918": _CALLS, "20180222": {"nodePools": "ListNodePools", "clusters": "ListClusters"}}
_OWNER_LISTINGS = {
    "ListInstancePools": pools.instance_pools,
    "ListNodePools": pools.node_pools,
    "ListClusters": pools.kubernetes_clusters,
}
_CLUSTER_LISTINGS = {
    "ListComputeGpuMemoryClusters": MEMORY_CLUSTER,
    "ListComputeClusters": COMPUTE_CLUSTER,
    "ListClusterNetworks": NETWORK,
}
_MACHINE_LISTINGS = {
    "ListComputeGpuMemoryClusterInstances": machines.memory_cluster_member,
    "ListClusterNetworkInstances": machines.pool_member,
    "ListInstancePoolInstances": machines.pool_member,
    "ListInstancesByComputeCluster": machines.instance,
    "ListInstances": machines.instance,
    "ListComputeHosts": machines.host,
    "ListInstanceMaintenanceEvents": machines.event,
    "ListVnicAttachments": machines.attachments,
    "ListPrivateIps": machines.addresses,
}


class OciServer(HttpServer, SimCloud):
    cloud = "oci"
    habits = _USUAL
    list_call = "ListComputeGpuMemoryClusters"
    members_call = "ListComputeGpuMemoryClusterInstances"
    machine_kinds = clusters.MACHINE_KINDS
    pool_kind = clusters.INSTANCE_POOL
    machines_call = "ListInstances"
    sizes_call = "ListInstancePools"
    shown_while_unused = (clusters.OKE,)
    reservations_call = "ListComputeCapacityReservations"

    def __init__(self, world: World) -> None:
        super().__init__()
        self.world = world
        self.key = usual_key()
        self.sessions: dict[str, ApiKey | SessionKey] = {}
        """Session tokens, with the key of each."""
        self.compartments: dict[str, Json] = {}
        """Besides the world's, which are directly under the root."""
        self.regions: dict[str, str] = {}
        """Subscriptions besides the world's, with the status of each."""
        self._places: dict[str, int] = {}
        self._long_listings: dict[tuple[object, ...], list[Machine]] = {}

    def source(self) -> dict[str, Any]:
        return {
            "cloud": self.cloud,
            "regions": [_USUAL.region],
            "compartments": [_USUAL.account],
            "endpoint": self.endpoint,
        }

    def secret(self) -> str:
        return json.dumps(
            {
                "tenancy": TENANCY,
                "user": USER,
                "fingerprint": self.key.fingerprint,
                "key_content": self.key.pem,
                "pass_phrase": self.key.pass_phrase,
                "region": _USUAL.region,
            }
        )

    def add_compartment(self, name: str, parent: str = TENANCY, state: str = "ACTIVE") -> str:
        id = f"ocid1.compartment.oc1..{name}"
        self.compartments[id] = _compartment(id, parent, state)
        return id

    def refusal(self, kind: Refusal, call: str) -> Reply:
        status, code, message = _REFUSALS[kind]
        return Reply({"code": code, "message": message}, status)

    def _federate(self, request: Request) -> Reply:
        """Trades an instance's certificate for a session token."""
        import jwt

        if f'keyId="{TENANCY}/fed-x509/' not in request.headers.get("Authorization", ""):
            return self.refusal("unauthenticated", request.path)
        claims = {"jti": str(len(self.sessions)), "iat": int(time.time()), "exp": int(time.time()) + 1200}
        token = jwt.encode(claims, TENANCY * 2)
        self.sessions[token] = SessionKey(json.loads(request.body)["publicKey"])
        return Reply({"token": token})

    def answer(self, request: Request) -> Reply:
        if request.path == "/v1/x509":
            return self._federate(request)
        version, *parts = request.path.strip("/").split("/")
        id = parts[1] if len(parts) > 1 else None
        call = _APIS.get(version, {}).get("/".join([parts[0], "*", *parts[2:]] if id else parts))
        if call is None or request.method != "GET":
            return self.refusal("gone", request.path)
        if call == "ListInstances" and (id := request.query.get("computeClusterId")):
            call = "ListInstancesByComputeCluster"
        named = self._find(id)
        self.admit(call, named.name if named else None)
        keys = {f"ST${token}": key for token, key in self.sessions.items()}
        if not is_signed(request, {f"{TENANCY}/{USER}/{self.key.fingerprint}": self.key, **keys}):
            return self.refusal("unauthenticated", call)
        if call in ("ListCompartments", "ListRegionSubscriptions"):
            return self._identity(call, request, id)
        if "CapacityReservation" in call:
            return self._reservations(call, request, id)
        if id is None:
            return self._regional(call, request)
        # Looked up again, since the weather may have changed the world.
        if (cluster := self._find(id)) is None:
            return self.refusal("gone", call)
        return (
            Reply(clusters.described(cluster))
            if call.startswith("Get")
            else self._members(call, request, cluster)
        )

    def _regional(self, call: str, request: Request) -> Reply:
        query, here = request.query, self._in_region(request)
        compartment = query.get("compartmentId")
        if kind := _CLUSTER_LISTINGS.get(call):
            found = [c for c in here if kind_of(c) == kind and c.account == compartment]
            if parent := query.get("computeClusterId"):
                found = [c for c in found if clusters.described(c)["computeClusterId"] == parent]
            return self._page(call, request, found, lambda cluster: [clusters.summary(cluster)])
        if render := _OWNER_LISTINGS.get(call):
            rows = [row for c in here for row in render(c) if row["compartmentId"] == compartment]
            return self._page(call, request, rows, lambda row: [row])
        if call == "ListComputeGpuMemoryFabrics":
            found = [c for c in here if kind_of(c) == MEMORY_CLUSTER and compartment == TENANCY]
            return self._page(call, request, found, lambda cluster: [clusters.fabric(cluster)])
        # A long listing is gathered at its first page only, or a benchmark would time this server.
        key = (call, compartment, query.get("subnetId"), request.headers.get("User-Agent"))
        listed = self._long_listings.get(key) if "page" in query else None
        if listed is None:
            listed = _asked_for(call, query, self._machines(call, here))
            self._long_listings.pop(key, None)
            if len(listed) > _LONG_LISTING:
                self._long_listings[key] = listed
        return self._page(call, request, listed, _MACHINE_LISTINGS[call])

    def _members(self, call: str, request: Request, cluster: SimCluster) -> Reply:
        is_outer = kind_of(cluster) != MEMORY_CLUSTER
        inner = [c for c in self.world.clusters if c.traits.get("parent") is cluster] if is_outer else []
        listed = self._machines(call, [cluster, *inner])
        if kind_of(cluster) == COMPUTE_CLUSTER:
            listed = [m for m in listed if m.compartment == request.query.get("compartmentId")]
        return self._page(call, request, listed, _MACHINE_LISTINGS[call])

    def _machines(self, call: str, of: Iterable[SimCluster]) -> list[Machine]:
        reserved = {group: each for each in self.world.reservations for group in each.users}
        return [
            Machine(cluster, group, node, reserved.get(group))
            for cluster in of
            for group in cluster.groups
            for node in group.nodes
            if node.instance_id and call not in node.traits.get("hidden_from", ())
        ]

    def _reservations(self, call: str, request: Request, id: str | None) -> Reply:
        here = [r for r in self.world.reservations if (r.cloud, r.region) == (self.cloud, _region(request))]
        if id is None:
            own = [each for each in here if each.account == request.query.get("compartmentId")]
            return self._page(call, request, own, pools.reservation_summary)
        found = next((row for row in map(pools.reservation, here) if row["id"] == id), None)
        return Reply(found) if found else self.refusal("gone", call)

    def _identity(self, call: str, request: Request, tenancy: str | None) -> Reply:
        if (tenancy or request.query.get("compartmentId")) != TENANCY:
            return self.refusal("denied", call)
        own = [cluster for cluster in self.world.clusters if cluster.cloud == self.cloud]
        if call == "ListRegionSubscriptions":
            regions = dict.fromkeys([_USUAL.region, *(c.region for c in own)], "READY") | self.regions
            return Reply(
                [
                    {"regionName": name, "status": status, "isHomeRegion": name == _USUAL.region}
                    for name, status in regions.items()
                ]
            )
        ids = [_USUAL.account, *(cluster.account for cluster in own if cluster.account != TENANCY)]
        rows = list(({id: _compartment(id, TENANCY, "ACTIVE") for id in ids} | self.compartments).values())
        if request.query.get("compartmentIdInSubtree", "").lower() != "true":
            rows = [row for row in rows if row["compartmentId"] == TENANCY]
        return self._page(call, request, rows, lambda row: [row])

    def _page(
        self, call: str, request: Request, items: Sequence[T], render: Callable[[T], list[Json]]
    ) -> Reply:
        limit = int(request.query.get("limit", _MAX_LIMIT))
        if not 1 <= limit <= _MAX_LIMIT:
            raise Interrupt(
                Reply({"code": "InvalidParameter", "message": f"limit is 1 to {_MAX_LIMIT}"}, 400)
            )
        page, token = self.weather.page(items, request.query.get("page"), limit)
        rows = [row for item in page for row in render(item)]
        # The newer calls, which are nearly all those named so, answer with a collection.
        body = {"items": rows} if call.startswith("ListCompute") and "Reservation" not in call else rows
        return Reply(body, headers={"opc-next-page": token} if token else {})

    def _in_region(self, request: Request) -> list[SimCluster]:
        region = _region(request)
        return [c for c in self.world.clusters if c.cloud == self.cloud and c.region == region]

    def _find(self, id: str | None) -> SimCluster | None:
        if id is None:
            return None
        everything = self.world.clusters
        place = self._places.get(id, len(everything))
        if (
            place >= len(everything)
            or everything[place].cloud != self.cloud
            or id not in _ids(everything[place])
        ):
            own = ((n, c) for n, c in enumerate(everything) if c.cloud == self.cloud)
            self._places = {each: n for n, c in own for each in _ids(c)}
        return everything[self._places[id]] if id in self._places else None


def _ids(cluster: SimCluster) -> tuple[str, str]:
    return id_of(cluster), clusters.ocid("instancepool", cluster.serial)


def _region(request: Request) -> str | None:
    """One port serves every region; a client says in its user agent which it means."""
    named = re.search(r"region/(\S+)", request.headers.get("User-Agent", ""))
    return named[1] if named else _USUAL.region


def _asked_for(call: str, query: Mapping[str, str], here: list[Machine]) -> list[Machine]:
    compartment = query.get("compartmentId")
    if call == "ListComputeHosts":
        return [m for m in here if compartment == TENANCY and not m.group.machine_type.startswith("VM.")]
    if call == "ListPrivateIps":
        return [m for m in here if m.subnet == query.get("subnetId")]
    listed = [m for m in here if m.compartment == compartment]
    return list(filter(machines.has_event, listed)) if call == "ListInstanceMaintenanceEvents" else listed


def _compartment(id: str, parent: str, state: str) -> Json:
    return {"id": id, "compartmentId": parent, "name": id.rpartition(".")[2], "lifecycleState": state}
