"""Finds folders through the resource manager. Folders do not nest, so two levels are all there is."""

from yandex.cloud.resourcemanager.v1.cloud_service_pb2 import ListCloudsRequest
from yandex.cloud.resourcemanager.v1.cloud_service_pb2_grpc import CloudServiceStub
from yandex.cloud.resourcemanager.v1.folder_service_pb2 import ListFoldersRequest
from yandex.cloud.resourcemanager.v1.folder_service_pb2_grpc import FolderServiceStub

from gpufleet.adapter.caller import Caller
from gpufleet.clouds.yandex.api import UNKNOWN_PARENT, Api, Listing
from gpufleet.clouds.yandex.permissions import LIST_CLOUDS, LIST_FOLDERS
from gpufleet.clouds.yandex.source import YandexSource
from gpufleet.clouds.yandex.transport import Rpc
from gpufleet.support.failures import Denied

_CLOUDS = Listing(
    LIST_CLOUDS,
    Rpc("resource-manager", CloudServiceStub, "List", UNKNOWN_PARENT),
    ListCloudsRequest,
    "clouds",
)
_FOLDERS = Listing(
    LIST_FOLDERS,
    Rpc("resource-manager", FolderServiceStub, "List", UNKNOWN_PARENT),
    ListFoldersRequest,
    "folders",
)


def discover_folders(source: YandexSource, api: Api, calls: Caller) -> list[str]:
    """Folders on their way to deletion are kept: that takes days, and their clusters' end must be seen."""
    clouds: dict[str, str | None] = dict.fromkeys(source.clouds)
    if source.lists_clouds:
        found = api.list(_CLOUDS, calls, organization_id=source.organization or "")
        if not found:
            # Missing rights shorten this listing rather than fail it.
            advice = f"Grant `{LIST_CLOUDS.grant}` on a cloud or the organization, and check `installation`."
            raise Denied("the credentials can see no cloud", advice=advice, operation=LIST_CLOUDS.name)
        clouds |= {cloud.id: cloud.name for cloud in found}

    def folders_of(cloud: str) -> list[str]:
        folders = api.list(_FOLDERS, calls, cloud_id=cloud)
        return [each.id for each in folders if source.admits(each.id, each.name, cloud, clouds[cloud])]

    # An excluded cloud is not asked, so that one closed to these credentials cannot fail the rest.
    exclusions = source.model_copy(update={"include": ()})
    wanted = [cloud for cloud, name in clouds.items() if exclusions.admits(cloud, name)]
    return [folder for folders in calls.map(folders_of, wanted) for folder in folders]
