"""A node that several clusters list belongs to the innermost, whatever goes wrong."""

import pytest

from gpufleet_sim.oci.clusters import id_of
from tests.clouds.oci.watching import Watcher, ids

MEMBERS = "ListComputeGpuMemoryClusterInstances"
UNTAGGED = {"freeformTags": {}}


@pytest.fixture
def outer(world):
    return world.add_cluster("oci", "outer", 1, kind="compute_cluster")


@pytest.fixture
def inner(world, outer):
    """Its nodes lack the membership tag, so that only member lists can place them."""
    cluster = world.add_cluster("oci", "inner", 2, parent=outer)
    for node in cluster.nodes:
        node.traits["instance"] = UNTAGGED
    return cluster


def launch(world, cluster, state="ready"):
    node = world.add_node(cluster, cluster.groups[0], state)
    node.traits["instance"] = UNTAGGED
    return node


def test_each_node_is_in_its_innermost_cluster_once(world, watcher, outer, inner):
    network = world.add_cluster("oci", "network", 2, kind="cluster_network", parent=outer)
    assert watcher.members() == {c.name: ids(c.nodes) for c in (outer, inner, network)}
    parents = {name: read.cluster.parent_id for name, read in watcher.reads.items()}
    assert parents == {"outer": None, "inner": f"oci:{id_of(outer)}", "network": f"oci:{id_of(outer)}"}


def test_a_pool_of_memory_clusters_leaves_them_their_nodes_and_has_no_desired_size(world, watcher):
    network = world.add_cluster("oci", "network", kind="cluster_network", pool={"poolType": "GMC", "size": 1})
    rack = world.add_cluster("oci", "rack", 2, parent=network)
    assert watcher.members() == {"network": set(), "rack": ids(rack.nodes)}
    assert watcher.reads["network"].groups[0].desired_nodes is None


def test_a_steady_read_reads_each_member_list_once(server, watcher, inner):
    watcher.read()
    server.weather.calls.clear()
    watcher.read()
    assert server.weather.calls[MEMBERS] == 1


def test_an_unreadable_inner_cluster_leaves_the_outer_one_readable(server, watcher, outer, inner):
    before = watcher.members()
    server.weather.inject("denied", MEMBERS)
    assert watcher.members() == before
    assert set(watcher.errors) == {"inner"}


def test_an_inner_list_that_hangs_leaves_the_outer_cluster_readable(server, watcher, outer, inner):
    before = watcher.read()["outer"]
    server.weather.inject("hang", MEMBERS)
    reader = watcher.reader(seconds=2)
    (listed,) = (listed for listed in reader.list_clusters() if listed.name == "outer")
    assert reader.read_cluster(listed, watcher) == before


def test_a_newcomer_that_may_be_an_unreadable_clusters_is_not_taken(world, server, watcher, outer, inner):
    other = world.add_cluster("oci", "other", 1, kind="compute_cluster")
    watcher.read()
    launch(world, inner)
    launch(world, other)
    server.weather.inject("denied", MEMBERS)
    members = watcher.members()
    assert (members["outer"], members["other"]) == (ids(outer.nodes), ids(other.nodes))
    assert set(watcher.errors) == {"inner", "outer"}
    assert id_of(inner) in watcher.errors["outer"].cause


def test_the_tag_places_a_newcomer_while_its_member_list_is_unreadable(world, server, watcher, outer, inner):
    watcher.read()
    world.add_node(inner, inner.groups[0])
    server.weather.inject("denied", MEMBERS)
    assert watcher.members()["outer"] == ids(outer.nodes)
    assert set(watcher.errors) == {"inner"}


def test_a_member_list_overrules_a_copied_tag(watcher, outer, inner):
    outer.nodes[0].traits["instance"] = {"freeformTags": {"oci:compute:gpumemorycluster": id_of(inner)}}
    assert watcher.members()["outer"] == ids(outer.nodes)


def test_a_filtered_out_inner_cluster_keeps_its_nodes(server, outer, inner):
    assert Watcher(server, display_name="outer").members() == {"outer": ids(outer.nodes)}


@pytest.mark.parametrize("in_new_cluster", [False, True])
def test_a_node_launched_between_the_listings_waits(world, server, watcher, outer, inner, in_new_cluster):
    def launch_before_the_outer_listing(call):
        if call == "ListInstancesByComputeCluster":
            launch(world, world.add_cluster("oci", "late", parent=outer) if in_new_cluster else inner)

    server.weather.before_call = launch_before_the_outer_listing
    assert watcher.members()["outer"] == ids(outer.nodes)
    assert len(list(world.nodes())) == 4


@pytest.mark.parametrize("state", ["provisioning", "terminating"])
def test_a_node_in_transit_that_only_the_outer_list_shows_is_not_taken(world, watcher, outer, inner, state):
    launch(world, inner, state).traits["hidden_from"] = [MEMBERS]
    assert watcher.members()["outer"] == ids(outer.nodes)


def test_a_known_node_that_its_member_list_skips_does_not_hop(watcher, outer, inner):
    watcher.read()
    inner.nodes[0].traits["hidden_from"] = [MEMBERS]
    assert watcher.members()["outer"] == ids(outer.nodes)


def test_a_plain_compute_cluster_shows_its_nodes_from_launch(world, watcher, outer):
    launch(world, outer, "provisioning")
    assert watcher.members() == {"outer": ids(outer.nodes)}
