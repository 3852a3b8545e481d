"""Finds a source's folders, and reads each: its GPU clusters, its other machines and its reserved pools."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence, Set
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Any

from gpufleet.adapter.caller import Caller, Operation, Shared
from gpufleet.adapter.catalogue import Catalogue
from gpufleet.adapter.discovery import Search
from gpufleet.adapter.interface import ClusterRead, Listed, Machine, Reader, Session
from gpufleet.adapter.last_known import Known
from gpufleet.adapter.owners import Owners
from gpufleet.clouds.yandex import calls
from gpufleet.clouds.yandex.api import Api, Rpc
from gpufleet.clouds.yandex.auth import Auth
from gpufleet.clouds.yandex.normalize import (
    Notice,
    last_notices,
    node,
    normalize,
    notices_in,
    record_id,
    reservation,
)
from gpufleet.clouds.yandex.permissions import (
    GET_CLUSTER,
    GPU_CLUSTER,
    LIST_CLOUDS,
    LIST_FOLDERS,
    LIST_MAINTENANCES,
    LIST_MEMBERS,
    MACHINE_KINDS,
)
from gpufleet.clouds.yandex.pools import PoolReader
from gpufleet.clouds.yandex.source import INSTALLATIONS, YandexSource
from gpufleet.model.head import BlindSpot
from gpufleet.model.observation import ForeignCluster
from gpufleet.model.scope import Scope
from gpufleet.support.failures import Denied, Gone
from gpufleet.support.values import counted
from gpufleet_schemas import Reservation

# The filter names what to leave out, so that a GPU platform that is newer than this list is still seen.
_CPU_PLATFORMS = (
    "standard-v1",
    "standard-v2",
    "standard-v3",
    "standard-v4a",
    "amd-v1",
    "highfreq-v3",
    "highfreq-v4a",
)
_NOT_CPU = "platform_id NOT IN ({})".format(", ".join(f'"{name}"' for name in _CPU_PLATFORMS))


class YandexSession(Session):
    def __init__(self, source: YandexSource, secret: str | None, operations: Collection[Operation]) -> None:
        self._source = source
        self.operations, self.region = operations, INSTALLATIONS[source.installation].region
        self._api = Api(source)
        self._auth = Auth(source, secret, self._api)

    def scopes(self, caller: Caller) -> list[Scope]:
        search = Search(caller)
        found = self._discover(caller, search) if self._source.discovers else []
        return search.whole([Scope("yandex", folder) for folder in sorted({*self._source.folders, *found})])

    def reader(self, scope: Scope, caller: Caller, catalogue: Catalogue) -> Reader:
        return FolderReader(self, scope, caller, catalogue)

    def list_all(self, caller: Caller, rpc: Rpc, **parent: str) -> list[Any]:
        return self._auth.with_token(caller, partial(self._api.list, rpc, caller, parent))

    def get(self, caller: Caller, rpc: Rpc, **fields: str) -> Any:
        def call(token: str) -> Any:
            return caller.call(rpc.operation, lambda: self._api.send(rpc, fields, caller.timeout, token))

        return self._auth.with_token(caller, call)

    def _discover(self, caller: Caller, search: Search) -> list[str]:
        """Folders that are being deleted are kept: that takes days, and their clusters' end must be seen."""
        from yandex.cloud.resourcemanager.v1.cloud_service_pb2 import ListCloudsRequest
        from yandex.cloud.resourcemanager.v1.cloud_service_pb2_grpc import CloudServiceStub
        from yandex.cloud.resourcemanager.v1.folder_service_pb2 import ListFoldersRequest
        from yandex.cloud.resourcemanager.v1.folder_service_pb2_grpc import FolderServiceStub

        source, service = self._source, "resource-manager"
        list_clouds = Rpc(
            LIST_CLOUDS, service, CloudServiceStub, ListCloudsRequest, calls.UNKNOWN_PARENT, "clouds"
        )
        list_folders = Rpc(
            LIST_FOLDERS, service, FolderServiceStub, ListFoldersRequest, calls.UNKNOWN_PARENT, "folders"
        )
        clouds: dict[str, str | None] = dict.fromkeys(source.clouds)
        if source.lists_clouds:
            found = self.list_all(caller, list_clouds, organization_id=source.organization or "")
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
            folders = self.list_all(caller, list_folders, cloud_id=cloud)
            return [each.id for each in folders if source.admits(each.id, each.name, cloud, clouds[cloud])]

        # An excluded cloud is not asked, so that one closed to these credentials is no error.
        exclusions = source.model_copy(update={"include": ()})
        wanted = [cloud for cloud, name in clouds.items() if exclusions.admits(cloud, name)]
        return search.each(folders_of, wanted)


class FolderReader(Reader):
    def __init__(self, session: YandexSession, scope: Scope, caller: Caller, catalogue: Catalogue) -> None:
        self._session, self._list_all = session, partial(session.list_all, caller)
        self._caller, self._shared = caller, Shared(caller)
        self._scope, self._folder, self._catalogue = scope, scope.account, catalogue
        self._pools = PoolReader(self._list_all, caller, catalogue, session.operations)
        self._in_gpu_clusters: list[Any] = []
        """Those of the folder's instances that `list_machines` has left to their GPU clusters."""

    def list_clusters(self) -> list[Listed]:
        clusters = self._list_all(calls.CLUSTERS, folder_id=self._folder)
        return [Listed(record_id(cluster.id), cluster.name or None, cluster) for cluster in clusters]

    def read_cluster(self, listed: Listed, known: Known) -> ClusterRead:
        own_notices = self._start_notices(self._folder)
        try:
            found = self._list_all(calls.MEMBERS, gpu_cluster_id=listed.raw.id)
            members = list({member.id: member for member in found}.values())
            node_groups = self._pools.in_gpu_cluster(listed.id, members, known)
        finally:
            # A process that exits while a thread is inside gRPC's native code may abort.
            wait([own_notices], self._caller.remaining)
        notices = self._notices(members, [listed.id], known)
        return normalize(self._folder, listed.raw, members, notices, node_groups, self._catalogue, known)

    def list_machines(self) -> list[Machine]:
        found = self._list_all(calls.INSTANCES, folder_id=self._folder, filter=_NOT_CPU)
        instances = {each.id: each for each in found if each.resources.gpus}.values()
        self._in_gpu_clusters = [each for each in instances if each.gpu_settings.gpu_cluster_id]
        return [Machine(each.id, each) for each in instances if not each.gpu_settings.gpu_cluster_id]

    def read_machines(self, machines: Sequence[Machine], known: Known) -> list[ClusterRead]:
        instances = [machine.raw for machine in machines]
        if instances:
            self._start_notices(self._folder)
        claims, pools, unanswered = self._pools.in_folder(
            self._folder, instances + self._in_gpu_clusters, known
        )
        notices = self._notices(
            instances, [held.cluster.id for held in known.clusters_of(MACHINE_KINDS)], known
        )
        owners = Owners(self._scope, known, self._catalogue, pools, unanswered, self._session.region)
        places = (
            owners.place(raw.id, raw.platform_id, filter(None, [claims.get(raw.id)])) for raw in instances
        )
        return owners.clusters(
            [node(place, raw, notices, self._catalogue) for place, raw in zip(places, instances, strict=True)]
        )

    def foreign_clusters(self, own: Set[str]) -> list[ForeignCluster]:
        counts = Counter(each.gpu_settings.gpu_cluster_id for each in self._in_gpu_clusters)
        foreign = sorted(id for id in counts if record_id(id) not in own)
        return self._caller.map(lambda id: self._foreign(id, counts[id]), foreign)

    def list_reservations(self, operation: Operation) -> list[Reservation]:
        pools = self._list_all(calls.RESERVED_POOLS, folder_id=self._folder)
        return [reservation(self._folder, raw, self._catalogue) for raw in pools if raw.resources_spec.gpus]

    def _foreign(self, id: str, machines: int) -> ForeignCluster:
        def fetch() -> str | None:
            # A refusal is no news: the blind spot tells of it, unless other credentials read the cluster.
            with suppress(Denied, Gone):
                return str(self._session.get(self._caller, calls.CLUSTER, gpu_cluster_id=id).folder_id)
            return None

        folder = self._caller.optional(GET_CLUSTER, fetch)
        where = f"its folder, {folder}," if folder else "its folder"
        spot = BlindSpot(
            LIST_MEMBERS.name,
            f"{counted(machines, 'GPU machine')} in another folder's GPU cluster {id} cannot be counted",
            f"Add {where} to a source, and grant `{LIST_MEMBERS.grant}` there.",
        )
        return ForeignCluster(record_id(id), GPU_CLUSTER, Scope("yandex", folder) if folder else None, spot)

    def _notices(self, instances: Sequence[Any], clusters: Iterable[str], known: Known) -> dict[str, Notice]:
        """By instance id. Where a folder does not answer, the last known nodes of these clusters do."""
        started = {folder: self._start_notices(folder) for folder in set(map(self._folder_of, instances))}
        answers = {folder: self._caller.result(future) for folder, future in started.items()}
        last = (
            dict(each for id in clusters for each in last_notices(id, known))
            if None in answers.values()
            else {}
        )
        by_folder = {folder: last if answer is None else answer for folder, answer in answers.items()}
        return {m.id: notice for m in instances if (notice := by_folder[self._folder_of(m)].get(m.id))}

    def _folder_of(self, member: Any) -> str:
        return member.folder_id or self._folder

    def _start_notices(self, folder: str) -> Future[dict[str, Notice] | None]:
        """It gives None if the call fails. No node is then marked `pending`, since that may last for good."""

        def fetch() -> dict[str, Notice]:
            return notices_in(self._list_all(calls.MAINTENANCES, folder_id=folder))

        return self._shared.start(folder, partial(self._caller.optional, LIST_MAINTENANCES, fetch))
