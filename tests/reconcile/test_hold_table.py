"""What a read may remove at once, and what waits for a second one."""

from datetime import timedelta

import pytest

from tests.reconcile.scene import START, Scene, cluster, seen, unlisted

TWO = cluster("a b")
ALL = "a b c0 d e f g h"
EIGHT = cluster(ALL)
# The cluster as last known, the next read, and the nodes that the store must then hold.
READS = {
    "the listing fails": (TWO, unlisted(), "a b"),
    "the cluster is unread": (TWO, seen(unread=["c"]), "a b"),
    "the cluster vanishes": (TWO, seen(), "a b"),
    "all its nodes vanish": (TWO, seen(cluster("")), "a b"),
    "all its nodes are others": (TWO, seen(cluster("x y")), "a b"),
    "an empty cluster vanishes": (cluster(""), seen(), ""),
    "an autoscaled cluster vanishes": (cluster("a+dynamic", 0), seen(), "a"),
    "one of two nodes vanishes": (TWO, seen(cluster("b")), "b"),
    "its only node vanishes": (cluster("a"), seen(cluster("")), ""),
    "its nodes are listed as deleted": (TWO, seen(cluster(""), dead=["a", "b"]), ""),
    "its group is scaled to zero": (TWO, seen(cluster("", 0)), ""),
    "three of eight vanish": (EIGHT, seen(cluster("a b c0 d e")), ALL),
    "two of four vanish": (cluster("a b d e"), seen(cluster("a b")), "a b"),
    "three of twelve vanish": (cluster(f"{ALL} i j k l"), seen(cluster(f"{ALL} i")), f"{ALL} i"),
    "three of eight are scaled down": (EIGHT, seen(cluster("a b c0 d e", 5)), "a b c0 d e"),
    "a scale-down explains too few": (EIGHT, seen(cluster("a b", 6)), ALL),
    "three of eight are listed as deleted": (EIGHT, seen(cluster("a b c0 d e"), dead="fgh"), "a b c0 d e"),
    "an autoscaler takes three": (cluster("a b+dynamic d+dynamic e+dynamic"), seen(cluster("a")), "a"),
    "one leaves while another cluster is unread": (TWO, seen(cluster("a"), unread=["d"]), "a b"),
    "one is scaled down while another is unread": (TWO, seen(cluster("a", 1), unread=["d"]), "a"),
    "it is listed as deleted": (TWO, seen(dead=["c"]), None),
    "it was being deleted": (cluster("a b", state="terminating"), seen(), None),
    "its nodes were terminating": (cluster("a:terminating b:terminating"), seen(), None),
    "it wanted no nodes": (cluster("", 0), seen(), None),
    "a filter leaves it out": (TWO, seen(excluded=["c"]), None),
    "its nodes moved to another cluster": (TWO, seen(cluster(""), cluster("a b", id="d")), ""),
    "one moved out while it was unread": (TWO, seen(cluster("a", id="d"), unread=["c"]), "b"),
}


def nodes_of(scene):
    return " ".join(sorted(scene.snapshot["c"].nodes)) if "c" in scene.snapshot else None


@pytest.mark.parametrize("case", READS)
def test_what_is_kept_when(case):
    before, observation, kept = READS[case]
    scene = Scene()
    scene.sync(seen(before))
    scene.sync(observation)
    assert nodes_of(scene) == kept


@pytest.mark.parametrize(("minutes", "kept"), [(1, "a b"), (2.4, "a b"), (2.5, None), (60, None)])
def test_a_hold_lasts_half_an_interval(minutes, kept):
    scene = Scene()
    scene.sync(seen(TWO))
    scene.sync(seen())
    scene.sync(seen(), minutes)
    assert nodes_of(scene) == kept


@pytest.mark.parametrize("failure", [unlisted(), seen(unread=["c"])], ids=["scope", "cluster"])
def test_a_failed_read_starts_a_hold_afresh(failure):
    scene = Scene()
    scene.sync(seen(TWO))
    assert [scene.events(read) for read in (seen(), failure, seen())] == [[], [], []]
    assert "cluster.removed c" in scene.events(seen())


def test_other_nodes_missing_from_the_second_read_confirm_nothing():
    scene = Scene()
    scene.sync(seen(EIGHT))
    assert [scene.events(seen(cluster(nodes))) for nodes in ("a b c0 d", "e f g h", ALL)] == [[], [], []]


def test_a_node_that_may_be_in_an_unread_cluster_is_kept_for_a_day():
    scene = Scene()
    scene.sync(seen(TWO))
    read = seen(cluster("a"), unread=["d"])
    scene.sync(read)
    assert "node.removed b" not in scene.events(read, minutes=24 * 60 - 1)
    assert "node.removed b" in scene.events(read, minutes=1)


def test_a_cluster_that_returns_makes_no_event_and_is_held_afresh():
    scene = Scene()
    scene.sync(seen(TWO))
    assert [scene.events(read) for read in (seen(), seen(TWO), seen())] == [[], [], []]


@pytest.mark.parametrize(("minutes", "gap"), [(5, None), (15, None), (16, (10, 21)), (600, (10, 605))])
def test_a_read_holds_for_one_interval_unless_the_next_comes_within_three(minutes, gap):
    scene = Scene()
    scene.sync(seen(TWO))
    change_set = scene.sync(seen(TWO), minutes).change_set
    expected = [(id, *(START + timedelta(minutes=m) for m in gap)) for id in (None, "c")] if gap else []
    assert [(g.cluster_id, g.start, g.end) for g in (change_set.gaps if change_set else ())] == expected
