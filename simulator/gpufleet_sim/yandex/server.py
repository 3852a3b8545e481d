"""The compute, Kubernetes, resource-manager and IAM services, on one plaintext port."""

import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import grpc
import jwt
from google.protobuf.message_factory import GetMessageClass
from yandex.cloud.compute.v1 import gpu_cluster_service_pb2 as compute
from yandex.cloud.compute.v1 import instance_service_pb2 as instances
from yandex.cloud.compute.v1 import maintenance_service_pb2 as maintenance
from yandex.cloud.compute.v1 import reserved_instance_pool_service_pb2 as reserved
from yandex.cloud.compute.v1.instancegroup import instance_group_service_pb2 as groups
from yandex.cloud.iam.v1 import iam_token_service_pb2 as tokens
from yandex.cloud.k8s.v1 import cluster_service_pb2 as kubernetes
from yandex.cloud.k8s.v1 import node_group_service_pb2 as node_groups
from yandex.cloud.maintenance.v2.common_pb2 import ListMaintenancesResponse
from yandex.cloud.resourcemanager.v1 import cloud_service_pb2 as clouds
from yandex.cloud.resourcemanager.v1 import folder_service_pb2 as folders

from gpufleet_sim.server import SimCloud
from gpufleet_sim.weather import Weather
from gpufleet_sim.world import Habits, SimCluster, SimGroup, SimNode, World
from gpufleet_sim.yandex import pools, render
from gpufleet_sim.yandex.iam import Iam

T = TypeVar("T")
Context = grpc.ServicerContext
Code = grpc.StatusCode

CLOUD_ID = "b1gsimulatedcloud001"
ORGANIZATION_ID = "bpfsimulated00000001"
_PLATFORM_FILTER = re.compile(r'platform_id NOT IN \(("[\w-]+"(?:, ?"[\w-]+")*)\)')
_REFUSALS = {
    "denied": (Code.PERMISSION_DENIED, "Permission denied"),
    "throttled": (Code.RESOURCE_EXHAUSTED, "Too many requests"),
    "unavailable": (Code.UNAVAILABLE, "Service unavailable"),
    "gone": (Code.NOT_FOUND, "Not found"),
    "unauthenticated": (Code.UNAUTHENTICATED, "The token is invalid"),
}


@dataclass
class CloudResource:
    name: str
    organization: str = ORGANIZATION_ID
    folders: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each folder's ID, and the other fields of its message."""


class _Garbage(Exception):
    """Ends a call successfully, with these bytes for a message."""


class YandexServer(SimCloud):
    cloud = "yandex"
    habits = Habits("b1gsimulated00000001", None, "gpu-standard-v3", "fhm{:017x}", has_slots=False)
    list_call = "GpuClusterService.List"
    members_call = "GpuClusterService.ListInstances"
    machine_kinds = ("managed_kubernetes", "instance_group", "unclustered")
    pool_kind = "instance_group"
    machines_call = "InstanceService.List"
    sizes_call = "InstanceGroupService.List"
    shown_while_unused = ("managed_kubernetes", "instance_group")
    reservations_call = "ReservedInstancePoolService.List"

    def __init__(self, world: World) -> None:
        self.world = world
        self.weather = Weather()
        self.iam = Iam()
        self._stopping = threading.Event()
        self.clouds = {CLOUD_ID: CloudResource("simulated")}
        """What discovery finds. A folder of the world that none of them has is in the first."""

    def source(self) -> dict[str, Any]:
        return {"cloud": "yandex", "folders": [self.habits.account], "endpoint": self.endpoint}

    def secret(self) -> str:
        return self.iam.authorized_key()

    def start(self) -> None:
        services = [
            _service(
                compute,
                "GpuClusterService",
                List=self._clusters,
                Get=self._cluster,
                ListInstances=self._members,
            ),
            _service(instances, "InstanceService", List=self._instances),
            _service(groups, "InstanceGroupService", List=self._groups, ListInstances=self._group_members),
            _service(kubernetes, "ClusterService", List=self._kubernetes_clusters),
            _service(node_groups, "NodeGroupService", List=self._node_groups),
            _service(reserved, "ReservedInstancePoolService", List=self._reserved_pools),
            _service(maintenance, "MaintenanceService", List=self._maintenances),
            _service(clouds, "CloudService", List=self._clouds),
            _service(folders, "FolderService", List=self._folders),
            _service(tokens, "IamTokenService", Create=self._create_token),
        ]
        self._workers = ThreadPoolExecutor(256)
        self._server = grpc.server(self._workers, services, options=[("grpc.so_reuseport", 0)])
        self.endpoint = f"http://127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def stop(self) -> None:
        self._stopping.set()
        # With no grace, each client's library logs the broken connection to stderr.
        self._server.stop(1).wait()
        self._workers.shutdown(wait=False)

    def admit(self, context: Context, call: str, cluster: str | None = None) -> None:
        match self.weather.admit(call, cluster):
            case None:
                return
            case "html":
                raise _Garbage(b"<html><body>Please sign in</body></html>")
            case "empty":
                raise _Garbage(b"")  # which protobuf reads as a valid message with nothing set
            case "reset":
                context.cancel()
            case "hang" | "drip" as fault:
                if fault == "drip":  # the reply begins, and never ends
                    context.send_initial_metadata(())
                while context.is_active() and not self._stopping.wait(0.1):
                    pass
            case kind:
                context.abort(*_REFUSALS[kind])
        context.abort(Code.CANCELLED, "Cancelled")

    def _authorize(self, context: Context, call: str, cluster: str | None = None) -> None:
        self.admit(context, call, cluster)
        if not self.iam.accepts(str(dict(context.invocation_metadata()).get("authorization"))):
            context.abort(*_REFUSALS["unauthenticated"])

    def _page(self, items: Sequence[T], request: Any, context: Context) -> tuple[list[T], str]:
        if not 0 <= request.page_size <= 1000:
            context.abort(Code.INVALID_ARGUMENT, "page_size: must be at most 1000")
        page, token = self.weather.page(items, request.page_token, request.page_size or 100)
        return page, token or ""

    def _create_token(self, request: Any, context: Context) -> Any:
        self.admit(context, "IamTokenService.Create")
        try:
            self.iam.verify(request.jwt)
        except jwt.PyJWTError as error:
            context.abort(Code.UNAUTHENTICATED, str(error))
        reply = tokens.CreateIamTokenResponse(iam_token=self.iam.issue())
        reply.expires_at.seconds = int(self.iam.tokens[reply.iam_token])
        return reply

    def _own(self) -> list[SimCluster]:
        return [cluster for cluster in self.world.clusters if cluster.cloud == "yandex"]

    def _folder(self, request: Any, context: Context, call: str) -> str:
        self._authorize(context, call)
        if not request.folder_id:
            context.abort(Code.INVALID_ARGUMENT, "folder_id: Field is required")
        return str(request.folder_id)

    def _clusters(self, request: Any, context: Context) -> Any:
        folder = self._folder(request, context, self.list_call)
        found = [each for each in self._own() if each.account == folder and render.is_gpu_cluster(each)]
        page, token = self._page(found, request, context)
        return compute.ListGpuClustersResponse(
            gpu_clusters=map(render.gpu_cluster, page), next_page_token=token
        )

    def _gpu_cluster(self, request: Any, context: Context, call: str) -> SimCluster:
        serial = request.gpu_cluster_id.removeprefix("fhmc")
        wanted = int(serial) if serial.isdecimal() else None
        cluster = next((c for c in self.world.clusters if c.serial == wanted), None)
        self._authorize(context, call, cluster.name if cluster else None)
        # The weather's hook may just have removed it.
        if cluster is None or cluster not in self.world.clusters:
            context.abort(Code.NOT_FOUND, f"GPU cluster {request.gpu_cluster_id} not found")
        return cluster

    def _cluster(self, request: Any, context: Context) -> Any:
        return render.gpu_cluster(self._gpu_cluster(request, context, "GpuClusterService.Get"))

    def _members(self, request: Any, context: Context) -> Any:
        cluster = self._gpu_cluster(request, context, self.members_call)
        found = [(cluster, group, node) for group in cluster.groups for node in group.nodes]
        return self._filled(compute.ListGpuClusterInstancesResponse(), found, request, context)

    def _instances(self, request: Any, context: Context) -> Any:
        folder = self._folder(request, context, self.machines_call)
        condition = _PLATFORM_FILTER.fullmatch(request.filter)
        if len(request.filter) > 1000 or (request.filter and not condition):
            context.abort(Code.INVALID_ARGUMENT, "filter: not one that the simulator knows")
        left_out = re.findall(r"[\w-]+", condition[1]) if condition else []
        found = [
            (cluster, group, node)
            for cluster in self._own()
            for group in cluster.groups
            if group.machine_type not in left_out
            for node in group.nodes
            if render.folder_of(cluster, group, node) == folder
        ]
        reply = self._filled(instances.ListInstancesResponse(), found, request, context)
        for instance in reply.instances:
            instance.ClearField("metadata")  # Only this listing promises to leave it out.
        return reply

    def _filled(
        self, reply: Any, found: list[tuple[SimCluster, SimGroup, SimNode]], request: Any, context: Context
    ) -> Any:
        page, reply.next_page_token = self._page(found, request, context)
        templates = {
            group: render.group_template(cluster, group, self.world.reservations)
            for cluster, group in {each[:2] for each in page}
        }
        for cluster, group, node in page:
            render.fill_instance(reply.instances.add(), templates[group], cluster, node)
        return reply

    def _pools(self, request: Any, context: Context, call: str) -> list[pools.Pool]:
        folder = self._folder(request, context, call)
        return [pool for pool in pools.pools_of(self._own()) if pool.folder == folder]

    def _groups(self, request: Any, context: Context) -> Any:
        page, token = self._page(self._pools(request, context, self.sizes_call), request, context)
        return groups.ListInstanceGroupsResponse(
            instance_groups=map(pools.instance_group, page), next_page_token=token
        )

    def _group_members(self, request: Any, context: Context) -> Any:
        self._authorize(context, "InstanceGroupService.ListInstances")
        pool = next((p for p in pools.pools_of(self._own()) if p.id == request.instance_group_id), None)
        if pool is None:
            context.abort(*_REFUSALS["gone"])
        page, token = self._page(pool.nodes, request, context)
        return groups.ListInstanceGroupInstancesResponse(
            instances=map(pools.managed_instance, page), next_page_token=token
        )

    def _kubernetes_clusters(self, request: Any, context: Context) -> Any:
        found = {
            p.cluster: p for p in self._pools(request, context, "ClusterService.List") if p.kubernetes_labels
        }
        page, token = self._page(list(found.values()), request, context)
        return kubernetes.ListClustersResponse(
            clusters=map(pools.kubernetes_cluster, page), next_page_token=token
        )

    def _node_groups(self, request: Any, context: Context) -> Any:
        found = [p for p in self._pools(request, context, "NodeGroupService.List") if p.kubernetes_labels]
        page, token = self._page(found, request, context)
        return node_groups.ListNodeGroupsResponse(
            node_groups=map(pools.node_group, page), next_page_token=token
        )

    def _reserved_pools(self, request: Any, context: Context) -> Any:
        folder = self._folder(request, context, self.reservations_call)
        found = [each for each in self.world.reservations if (each.cloud, each.account) == ("yandex", folder)]
        page, token = self._page(found, request, context)
        return reserved.ListReservedInstancePoolsResponse(
            reserved_instance_pools=map(pools.reserved_pool, page), next_page_token=token
        )

    def _maintenances(self, request: Any, context: Context) -> Any:
        folder = self._folder(request, context, "MaintenanceService.List")
        found = [
            each
            for cluster in self._own()
            for group in cluster.groups
            for node in group.nodes
            if (node.maintenance_at or node.traits) and render.folder_of(cluster, group, node) == folder
            for each in render.maintenances(node, folder, CLOUD_ID)
        ]
        page, token = self._page(found, request, context)
        return ListMaintenancesResponse(maintenances=page, next_page_token=token)

    def _clouds(self, request: Any, context: Context) -> Any:
        self._authorize(context, "CloudService.List")
        found: list[Any] = [
            {"id": id, "name": cloud.name, "organization_id": cloud.organization}
            for id, cloud in self.clouds.items()
            if request.organization_id in ("", cloud.organization)
        ]
        page, token = self._page(found, request, context)
        return clouds.ListCloudsResponse(clouds=page, next_page_token=token)

    def _folders(self, request: Any, context: Context) -> Any:
        self._authorize(context, "FolderService.List")
        if request.cloud_id not in self.clouds:
            context.abort(*_REFUSALS["denied"])
        held = dict(self.clouds[request.cloud_id].folders)
        if request.cloud_id == next(iter(self.clouds)):
            placed = {id for cloud in self.clouds.values() for id in cloud.folders}
            used = {self.habits.account} | {cluster.account for cluster in self._own()}
            held |= {id: {} for id in sorted(used - placed)}
        found: list[Any] = [
            {"id": id, "cloud_id": request.cloud_id, "name": f"folder-{id}", "status": "ACTIVE", **fields}
            for id, fields in held.items()
        ]
        page, token = self._page(found, request, context)
        return folders.ListFoldersResponse(folders=page, next_page_token=token)


def _service(module: Any, name: str, **methods: Callable[[Any, Context], Any]) -> Any:
    """Routes by the proto's own names and types. Replies are bytes, so that a fault can be garbage."""
    descriptor = module.DESCRIPTOR.services_by_name[name]

    def handler(method: str) -> Any:
        def answer(request: Any, context: Context) -> Any:
            try:
                return methods[method](request, context).SerializeToString()
            except _Garbage as garbage:
                return garbage.args[0]

        request_type = GetMessageClass(descriptor.methods_by_name[method].input_type)
        return grpc.unary_unary_rpc_method_handler(answer, request_type.FromString)

    return grpc.method_handlers_generic_handler(
        descriptor.full_name, {each: handler(each) for each in methods}
    )
