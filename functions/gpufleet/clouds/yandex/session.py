"""Reads a folder: one listing of its clusters, then one of each cluster's members."""

from yandex.cloud.compute.v1.gpu_cluster_service_pb2 import (
    ListGpuClusterInstancesRequest,
    ListGpuClustersRequest,
)
from yandex.cloud.compute.v1.gpu_cluster_service_pb2_grpc import GpuClusterServiceStub

from gpufleet.adapter.caller import Caller
from gpufleet.adapter.catalogue import Catalogue
from gpufleet.adapter.interface import ClusterRead, Listed, Reader, Session
from gpufleet.adapter.last_known import Known
from gpufleet.clouds.yandex.api import UNKNOWN_PARENT, Api, Listing
from gpufleet.clouds.yandex.normalize import normalize, record_id
from gpufleet.clouds.yandex.permissions import LIST_CLUSTERS, LIST_INSTANCES
from gpufleet.clouds.yandex.source import YandexSource
from gpufleet.clouds.yandex.transport import Rpc
from gpufleet.model.scope import Scope
from gpufleet.support.failures import Gone

_CLUSTERS = Listing(
    LIST_CLUSTERS,
    Rpc("compute", GpuClusterServiceStub, "List", UNKNOWN_PARENT),
    ListGpuClustersRequest,
    "gpu_clusters",
)
# Not the folder's instances: members can live in other folders.
_MEMBERS = Listing(
    LIST_INSTANCES,
    Rpc("compute", GpuClusterServiceStub, "ListInstances", {"NOT_FOUND": Gone}),
    ListGpuClusterInstancesRequest,
    "instances",
)


class YandexSession(Session):
    def __init__(self, source: YandexSource, secret: str | None) -> None:
        self._source = source
        self._api = Api(source, secret)

    def scopes(self, calls: Caller) -> list[Scope]:
        folders = set(self._source.folders)
        if self._source.discovers:
            from gpufleet.clouds.yandex.discovery import discover_folders

            folders.update(discover_folders(self._source, self._api, calls))
        return [Scope("yandex", folder) for folder in sorted(folders)]

    def reader(self, scope: Scope, calls: Caller, catalogue: Catalogue) -> Reader:
        return FolderReader(self._api, scope.account, calls, catalogue)


class FolderReader(Reader):
    def __init__(self, api: Api, folder: str, calls: Caller, catalogue: Catalogue) -> None:
        self._api = api
        self._folder = folder
        self._calls = calls
        self._catalogue = catalogue

    def list_clusters(self) -> list[Listed]:
        clusters = self._api.list(_CLUSTERS, self._calls, folder_id=self._folder)
        return [Listed(record_id(cluster.id), cluster.name or None, cluster) for cluster in clusters]

    def read_cluster(self, listed: Listed, known: Known) -> ClusterRead:
        members = self._api.list(_MEMBERS, self._calls, gpu_cluster_id=listed.raw.id)
        return normalize(self._folder, listed.raw, members, self._catalogue, known)
