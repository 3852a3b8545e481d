"""Only a complete listing proves absence, and a removal is seen twice."""

from datetime import timedelta

import pytest

from gpufleet.store.chain import ChainReader


def test_one_unreadable_cluster_leaves_the_others_syncing(synced, world, cluster):
    other = world.add_cluster("aws", "other", 2)
    synced.events()
    synced.weather.inject("denied", "ListClusterNodes", cluster="train")
    world.resize(cluster, 1)
    world.resize(other, 3)
    result = synced.sync()
    assert result.outcome == "partial"
    assert all(word in result.errors[0] for word in ("train", "ListClusterNodes", "denied", "Grant"))
    assert {event.data.cluster_name for event in result.events} == {"other"}
    assert [(n.cluster_name, n.stale) for n in synced.fleet.nodes()] == [("other", False)] * 3 + [
        ("train", True)
    ] * 4


def test_one_failed_scope_leaves_the_others_committing(harness_for, world, cluster):
    world.add_cluster("gcp", "tune", 2)
    harness = harness_for("aws", "gcp")
    for call in ("ListClusters", "DescribeInstances"):
        harness.weather.inject("denied", call)
    assert [result.outcome for result in harness.sync_all()] == ["failed", "synced"]
    assert len(harness.fleet.nodes()) == 2


def test_a_node_skipped_by_shifting_pages_is_found_by_the_second_look(synced, world, cluster):
    first, pages = cluster.nodes[0], []

    def shift_after_the_first_page(call):
        pages.append(call)
        if pages.count("ListClusterNodes") == 2 and first in cluster.nodes:
            world.remove(cluster, first)

    synced.weather.page_size, synced.weather.before_call = 2, shift_after_the_first_page
    assert synced.names() == []
    assert [e.data.instance_id for e in synced.events() if e.name == "node.removed"] == [first.instance_id]


def test_a_cluster_missing_from_one_listing_is_found_by_the_second(synced, world, cluster):
    looks = iter([[], [cluster]])

    def flicker(call):
        if call == "ListClusters":
            world.clusters[:] = next(looks)

    synced.weather.before_call = flicker
    result = synced.sync()
    assert (result.events, result.warnings, result.errors) == ((), (), ())


def test_a_failed_second_look_removes_nothing(synced, world, cluster):
    world.resize(cluster, 3)
    synced.weather.inject("denied", "ListClusterNodes", skip=1)
    result = synced.sync()
    assert not result.ok and result.events == ()


@pytest.mark.parametrize("what", ["cluster", "nodes"])
def test_a_sudden_vanishing_is_held_for_half_an_interval(synced, world, cluster, what):
    (world.clusters if what == "cluster" else cluster.groups[0].nodes).clear()
    for minutes in (5, 1, 1):
        result = synced.sync(minutes)
        assert result.ok and result.events == () and "held" in result.warnings[0]
        assert [node.stale for node in synced.fleet.nodes()] == [True] * 4
    assert synced.names(minutes=0.5).count("node.removed") == 4


def test_a_held_cluster_that_returns_was_never_removed_and_is_held_anew(synced, world, cluster):
    for _ in range(2):
        world.clusters.clear()
        assert synced.names() == []
        world.clusters.append(cluster)
        assert synced.names() == []
        assert not synced.fleet.clusters()[0].stale


def test_a_failed_read_does_not_decide_a_hold(synced, world):
    world.clusters.clear()
    synced.events()
    synced.weather.inject("denied")
    assert synced.sync().events == ()
    assert len(synced.fleet.nodes()) == 4


def test_a_terminating_cluster_is_removed_at_once_children_first(synced, world, cluster):
    cluster.state = "terminating"
    synced.events()
    world.clusters.clear()
    assert synced.names() == ["node.removed"] * 4 + ["group.removed", "cluster.removed"]


def test_scaling_to_zero_is_not_held(synced, world, cluster):
    world.resize(cluster, 0)
    assert synced.names() == ["group.changed"] + ["node.removed"] * 4


def test_rows_go_stale_after_three_intervals(synced, world):
    world.now += timedelta(minutes=15)
    assert not synced.fleet.nodes()[0].stale
    world.now += timedelta(seconds=1)
    assert synced.fleet.nodes()[0].stale


def test_the_read_that_ends_a_gap_records_it(synced, world):
    ledger, last_read = synced.fleet.ledger, world.now + timedelta(minutes=15)
    synced.events(minutes=15)
    assert ledger.heads()[0].chain.sequence == 1
    assert synced.names(minutes=35) == []
    [gap] = [
        gap
        for gap in next(ChainReader(ledger, ledger.heads()[0]).newest_first()).header.gaps
        if gap.cluster_id
    ]
    assert (gap.start, gap.end) == (last_read + timedelta(minutes=5), world.now)


def test_huge_labels_cost_only_their_cluster(synced, world, cluster):
    world.add_cluster("aws", "other", 1)
    cluster.labels["essay"] = "x" * 100_000
    result = synced.sync()
    assert "limit" in result.errors[0]
    assert {event.data.cluster_name for event in result.events} == {"other"}


def test_a_cluster_found_by_the_second_listing_gets_two_looks_at_its_nodes(synced, world, cluster):
    nodes = list(cluster.nodes)
    listings, members = iter([[], [cluster]]), iter([nodes[1:], nodes])

    def flicker(call):
        if call == "ListClusters":
            world.clusters[:] = next(listings)
        elif call == "ListClusterNodes":
            cluster.groups[0].nodes[:] = next(members)

    synced.weather.before_call = flicker
    assert synced.names() == []


def test_a_gap_may_be_committed_before_any_event(harness_for, world, cluster):
    harness = harness_for("aws")
    harness.weather.inject("denied", "ListClusterNodes")
    harness.sync()
    world.clusters[:] = [world.add_cluster("aws", "other", 2)]
    assert harness.sync(minutes=60).events == ()
    harness.weather.clear()
    assert harness.names() == ["sync.baseline"]


def test_the_time_before_a_listed_cluster_could_be_read_is_a_gap(synced, world):
    world.add_cluster("aws", "locked", 1)
    synced.weather.inject("denied", "DescribeCluster", cluster="locked")
    synced.sync()
    since = world.now
    synced.weather.clear()
    synced.events()
    [row] = [
        r for r in synced.fleet.report("gpu-hours", since, world.now, "cluster") if r["cluster"] == "locked"
    ]
    assert row["coverage"] == 0
