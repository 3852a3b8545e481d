import pytest

from gpufleet.adapter.caller import Caller
from gpufleet.adapter.discovery import PartlyDiscovered
from gpufleet.support.failures import Denied
from gpufleet_sim.yandex.server import CLOUD_ID, CloudResource

USUAL = "b1gsimulated00000001"


@pytest.fixture
def discover(server, connect):
    lab = {"b1glab1": {"name": "vision"}, "b1glab2": {"name": "sandbox", "status": "PENDING_DELETION"}}
    server.clouds["b1gcloud2"] = CloudResource("research", "bpf2", lab)
    return lambda **keys: [scope.account for scope in connect(**{"folders": []} | keys).scopes(Caller(5))]


@pytest.mark.parametrize(
    ("keys", "folders"),
    [
        ({"discover": True}, ["b1glab1", "b1glab2", USUAL]),
        ({"organization": "bpf2"}, ["b1glab1", "b1glab2"]),
        ({"clouds": CLOUD_ID}, [USUAL]),
        ({"clouds": CLOUD_ID, "folders": ["b1glab1", USUAL]}, ["b1glab1", USUAL]),
        ({"discover": True, "exclude": "sand*"}, ["b1glab1", USUAL]),
        ({"discover": True, "include": "vision"}, ["b1glab1"]),
        ({"discover": True, "include": "research", "exclude": "b1glab1"}, ["b1glab2"]),
    ],
)
def test_discovery_finds_the_folders_asked_for(server, discover, keys, folders):
    server.weather.page_size, server.weather.empty_pages, server.weather.repeat_items = 1, True, True
    assert discover(**keys) == folders


def test_an_excluded_cloud_is_not_asked(server, discover):
    assert discover(discover=True, exclude="research") == [USUAL]
    assert server.weather.calls["FolderService.List"] == 1


def test_discovery_works_in_kazakhstan(server, discover):
    server.iam.audience = "https://iam.api.yandexcloud.kz/iam/v1/tokens"
    assert discover(installation="KZ", organization="bpf2") == ["b1glab1", "b1glab2"]


def test_one_unreadable_cloud_is_an_error_that_brings_the_others_folders(server, discover):
    server.weather.inject("denied", "FolderService.List", skip=1)
    with pytest.raises(PartlyDiscovered, match=r"cannot search b1g.*resource-manager\.auditor") as raised:
        discover(discover=True)
    assert [scope.account for scope in raised.value.scopes] in ([USUAL], ["b1glab1", "b1glab2"])
    with pytest.raises(Denied):
        discover(discover=True)


def test_seeing_no_cloud_is_an_error_and_not_an_empty_fleet(discover):
    with pytest.raises(Denied, match="can see no cloud"):
        discover(organization="bpf3")
