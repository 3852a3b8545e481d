from types import SimpleNamespace

import pytest

from gpufleet.adapter.caller import Caller
from gpufleet.clouds.yandex.api import MAX_REPLY_MIB
from gpufleet.model.scope import Scope
from gpufleet.support.failures import Denied, Gone, Malformed, Unavailable
from gpufleet_sim.world import CANARY

FOLDER = "b1gsimulated00000001"


def test_gpu_clusters_cost_two_calls_per_folder_and_one_per_thousand_members(world, server, read):
    world.add_cluster("yandex", "small", 3)
    world.add_cluster("yandex", "large", 1001)
    assert [len(each.nodes) for each in read()] == [3, 1001]
    assert server.weather.calls == {
        "IamTokenService.Create": 1,
        server.list_call: 1,
        server.members_call: 3,
        "MaintenanceService.List": 1,
    }


def test_listed_folders_need_no_call_and_no_credentials(server, connect):
    assert connect(secret=None).scopes(Caller(5)) == [Scope("yandex", FOLDER)]
    assert not server.weather.calls


def test_a_member_in_another_folder_belongs_to_its_clusters_scope(world, read):
    cluster = world.add_cluster("yandex", "train", 1, zone="kz1-a")
    cluster.nodes[0].traits["proto"] = {"folder_id": "b1gother"}
    (node,) = read()[0].nodes
    assert (node.account, node.details.folder_id, node.region) == (FOLDER, "b1gother", "kz1")


def test_a_group_is_unchanged_while_its_cluster_is_empty(world, read):
    cluster = world.add_cluster("yandex", "train", 2)
    (before,) = read()[0].groups
    world.resize(cluster, 0)
    assert (before.machine_type, before.gpu_model, before.gpus_per_node) == ("gpu-standard-v3", "A100", 8)
    assert read(known=SimpleNamespace(group={before.id: before}.get, groups=lambda id: [before]))[
        0
    ].groups == [before]
    assert read()[0].groups[0].machine_type is None


def test_a_reply_over_four_mib_is_read_and_its_metadata_dropped(world, read):
    for node in world.add_cluster("yandex", "train", 20).nodes:
        node.traits["proto"] = {"metadata": {"user-data": CANARY * 15_000}}
    nodes = read()[0].nodes
    assert len(nodes) == 20
    assert CANARY not in repr(nodes)


def test_a_reply_over_the_limit_is_not_taken_for_throttling(world, server, read):
    node = world.add_cluster("yandex", "train", 1).nodes[0]
    node.traits["proto"] = {"description": "x" * (MAX_REPLY_MIB << 20)}
    with pytest.raises(Malformed, match="limit of 64 MiB"):
        read()
    assert server.weather.calls[server.members_call] == 1


def test_a_cluster_deleted_between_the_two_listings_is_gone(world, server, read):
    world.add_cluster("yandex", "train")
    server.weather.before_call = lambda call: call == server.members_call and world.clusters.clear()
    with pytest.raises(Gone):
        read()


def test_a_folder_that_is_not_found_is_not_a_deletion(server, read):
    server.weather.inject("gone", server.list_call)
    with pytest.raises(Denied, match="Check the ID and `installation`"):
        read()


def test_an_item_with_no_id_is_malformed(world, read):
    world.add_cluster("yandex", "train", 1).nodes[0].instance_id = ""
    with pytest.raises(Malformed, match="has no id"):
        read()


def test_bytes_that_are_not_protobuf_are_malformed_and_not_quoted(server, read):
    server.weather.inject("html", server.list_call)
    with pytest.raises(Malformed) as raised:
        read()
    assert "sign in" not in str(raised.value)


def test_a_server_that_is_down_is_unavailable(server, connect, read):
    session = connect()
    read(session)
    server.stop()
    with pytest.raises(Unavailable):
        read(session)
