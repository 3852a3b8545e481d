"""Finds a source's folders, and reads each: its clusters, then their members and its maintenance at once."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from yandex.cloud.compute.v1.gpu_cluster_service_pb2 import (
    ListGpuClusterInstancesRequest,
    ListGpuClustersRequest,
)
from yandex.cloud.compute.v1.gpu_cluster_service_pb2_grpc import GpuClusterServiceStub
from yandex.cloud.compute.v1.maintenance_service_pb2_grpc import MaintenanceServiceStub
from yandex.cloud.maintenance.v2.common_pb2 import ListMaintenancesRequest

from gpufleet.adapter.caller import Caller, Shared
from gpufleet.adapter.catalogue import Catalogue
from gpufleet.adapter.discovery import Search
from gpufleet.adapter.interface import ClusterRead, Listed, Reader, Session
from gpufleet.adapter.last_known import Known
from gpufleet.clouds.yandex.api import Api, Rpc
from gpufleet.clouds.yandex.auth import Auth
from gpufleet.clouds.yandex.normalize import Notice, last_notices, normalize, notices_in, record_id
from gpufleet.clouds.yandex.permissions import (
    LIST_CLOUDS,
    LIST_CLUSTERS,
    LIST_FOLDERS,
    LIST_INSTANCES,
    LIST_MAINTENANCES,
)
from gpufleet.clouds.yandex.source import YandexSource
from gpufleet.model.scope import Scope
from gpufleet.support.failures import Denied, Gone, Meaning

# An unknown parent is never proof of a deletion: its ID may be mistyped, or belong to the other installation.
_UNKNOWN_PARENT: dict[int, Meaning] = dict.fromkeys(
    (400, 404),
    partial(
        Denied, advice="Check the ID and `installation`. `gpufleet retire` ends a deleted folder's scope."
    ),
)
_CLUSTERS = Rpc(
    LIST_CLUSTERS, "compute", GpuClusterServiceStub, ListGpuClustersRequest, _UNKNOWN_PARENT, "gpu_clusters"
)
# A cluster's members can live in other folders, so the folder's own instances would not do.
_MEMBERS = Rpc(
    LIST_INSTANCES, "compute", GpuClusterServiceStub, ListGpuClusterInstancesRequest, {404: Gone}, "instances"
)
_NEEDS_A_ROLE = partial(
    Denied,
    advice=f"If `{LIST_MAINTENANCES.grant}` is granted on the folder, try `compute.viewer`, "
    "which also shows instance metadata.",
)
_MAINTENANCES = Rpc(
    LIST_MAINTENANCES,
    "compute",
    MaintenanceServiceStub,
    ListMaintenancesRequest,
    dict.fromkeys((403, 404), _NEEDS_A_ROLE),
    "maintenances",
)


class YandexSession(Session):
    def __init__(self, source: YandexSource, secret: str | None) -> None:
        self._source = source
        self._api = Api(source)
        self._auth = Auth(source, secret, self._api)

    def scopes(self, caller: Caller) -> list[Scope]:
        search = Search(caller)
        found = self._discover(caller, search) if self._source.discovers else []
        return search.whole([Scope("yandex", folder) for folder in sorted({*self._source.folders, *found})])

    def reader(self, scope: Scope, caller: Caller, catalogue: Catalogue) -> Reader:
        return FolderReader(partial(self._list, caller), caller, scope.account, catalogue)

    def _list(self, caller: Caller, rpc: Rpc, **parent: str) -> list[Any]:
        return self._auth.with_token(caller, partial(self._api.list, rpc, caller, parent))

    def _discover(self, caller: Caller, search: Search) -> list[str]:
        """Folders that are being deleted are kept: that takes days, and their clusters' end must be seen."""
        from yandex.cloud.resourcemanager.v1.cloud_service_pb2 import ListCloudsRequest
        from yandex.cloud.resourcemanager.v1.cloud_service_pb2_grpc import CloudServiceStub
        from yandex.cloud.resourcemanager.v1.folder_service_pb2 import ListFoldersRequest
        from yandex.cloud.resourcemanager.v1.folder_service_pb2_grpc import FolderServiceStub

        source, service = self._source, "resource-manager"
        list_clouds = Rpc(
            LIST_CLOUDS, service, CloudServiceStub, ListCloudsRequest, _UNKNOWN_PARENT, "clouds"
        )
        list_folders = Rpc(
            LIST_FOLDERS, service, FolderServiceStub, ListFoldersRequest, _UNKNOWN_PARENT, "folders"
        )
        clouds: dict[str, str | None] = dict.fromkeys(source.clouds)
        if source.lists_clouds:
            found = self._list(caller, list_clouds, organization_id=source.organization or "")
            if not found:
                # Missing rights shorten this listing rather than fail it.
                raise Denied(
                    "the credentials can see no cloud",
                    advice=f"Grant `{LIST_CLOUDS.grant}` on a cloud or the organization, "
                    "and check `installation`.",
                    operation=LIST_CLOUDS.name,
                )
            clouds |= {cloud.id: cloud.name for cloud in found}

        def folders_of(cloud: str) -> list[str]:
            folders = self._list(caller, list_folders, cloud_id=cloud)
            return [each.id for each in folders if source.admits(each.id, each.name, cloud, clouds[cloud])]

        # An excluded cloud is not asked, so that one closed to these credentials is no error.
        exclusions = source.model_copy(update={"include": ()})
        wanted = [cloud for cloud, name in clouds.items() if exclusions.admits(cloud, name)]
        return search.each(folders_of, wanted)


class FolderReader(Reader):
    def __init__(
        self, list_all: Callable[..., list[Any]], caller: Caller, folder: str, catalogue: Catalogue
    ) -> None:
        self._list_all = list_all
        self._caller, self._shared = caller, Shared(caller)
        self._folder = folder
        self._catalogue = catalogue

    def list_clusters(self) -> list[Listed]:
        clusters = self._list_all(_CLUSTERS, folder_id=self._folder)
        return [Listed(record_id(cluster.id), cluster.name or None, cluster) for cluster in clusters]

    def read_cluster(self, listed: Listed, known: Known) -> ClusterRead:
        own_notices = self._start_notices(self._folder)
        try:
            members = self._list_all(_MEMBERS, gpu_cluster_id=listed.raw.id)
        finally:
            # A process that exits while a thread is inside gRPC's native code may abort.
            wait([own_notices], self._caller.remaining)
        started = {folder: self._start_notices(folder) for folder in set(map(self._folder_of, members))}
        answers = {folder: self._caller.result(future) for folder, future in started.items()}
        last = dict(last_notices(listed.id, known)) if None in answers.values() else {}
        by_folder = {folder: last if answer is None else answer for folder, answer in answers.items()}
        notices = {m.id: notice for m in members if (notice := by_folder[self._folder_of(m)].get(m.id))}
        return normalize(self._folder, listed.raw, members, notices, self._catalogue, known)

    def _folder_of(self, member: Any) -> str:
        return member.folder_id or self._folder

    def _start_notices(self, folder: str) -> Future[dict[str, Notice] | None]:
        """It gives None if the call fails. No node is then marked `pending`, since that may last for good."""

        def fetch() -> dict[str, Notice]:
            return notices_in(self._list_all(_MAINTENANCES, folder_id=folder))

        return self._shared.start(folder, partial(self._caller.optional, LIST_MAINTENANCES, fetch))
