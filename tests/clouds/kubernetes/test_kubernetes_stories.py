"""What happens in a real cluster, through the whole pipeline."""

import pytest

from tests.clouds.kubernetes.samples import GPU, H100, gfd, node, showing
from tests.support.stories import Story, play

RAISED, RESOLVED = "cluster.incident", "cluster.incident_resolved"
REPAIRED = {"incidents": ("reported repaired",), "alerts": (RAISED, RESOLVED)}


class Stage:
    def __init__(self, world):
        self.world, self.cluster = world, world.add_cluster("kubernetes", "train", 4)
        self.pool = self.cluster.groups[0]
        self.node = self.pool.nodes[0]


def seen(what):
    return lambda stage: stage.node.traits.update(kubernetes=what, node={})


def becomes(patch):
    return lambda stage: stage.node.traits.update(kubernetes=None, node=patch)


def joins(stage):
    stage.node = stage.world.add_node(stage.cluster, stage.pool)
    stage.node.traits["node"] = showing("Ready=False") | {"spec": {"providerID": None}}


def leaves(stage):
    stage.world.remove(stage.cluster, stage.node)


def turns_spot(stage):
    stage.pool.purchase_option = "spot"


STORIES = {
    "a GPU dies, and is reset": Story({2: seen("dead gpu"), 12: seen(None)}, **REPAIRED),
    "a dead GPU is no longer found once the plugin has restarted": Story(
        {2: seen("dead gpu"), 8: becomes(node({}, 8, {GPU: 0})), 13: becomes(node(gfd(H100, 7), 7))},
        ("reported open",),
        (RAISED,),
    ),
    "the plugin restarts, twice": Story(
        {4: seen("plugin down"), 11: seen(None), 19: seen("plugin down"), 26: seen(None)}
    ),
    "the plugin stays down": Story(
        {2: seen("plugin down"), 7: becomes(node({}, {GPU: 0})), 22: seen(None)}, **REPAIRED
    ),
    "a node goes silent, is cordoned, and is mended": Story(
        {
            2: seen("not ready"),
            7: becomes(showing("Ready=Unknown", spec={"unschedulable": True})),
            12: seen(None),
        },
        **REPAIRED,
    ),
    "a node is cordoned, and reboots": Story(
        {
            2: seen("cordoned"),
            7: becomes(showing("Ready=False", spec={"unschedulable": True})),
            12: seen(None),
        }
    ),
    "a node starts slowly": Story({2: joins, 12: becomes(node({f"{GPU}.present": "true"})), 27: seen(None)}),
    "a node never starts": Story({2: joins}, ("found open",), (RAISED,), quiet_minutes=35),
    "time-slicing is advertised before it is labelled": Story(
        {2: lambda s: (joins(s), becomes(node({}, 32))(s)), 7: becomes(node(gfd(H100, 8, replicas=4), 32))}
    ),
    "the autoscaler takes a node": Story(
        {2: lambda s: setattr(s.node, "state", "terminating"), 6: seen("not ready"), 12: leaves}
    ),
    "a spot node is reclaimed": Story({1: turns_spot, 4: seen("not ready"), 11: leaves}),
    "a spot node stays silent": Story({1: turns_spot, 4: seen("not ready"), 21: seen(None)}, **REPAIRED),
}


@pytest.mark.parametrize("name", STORIES)
def test_story(harness_for, world, name):
    stage = Stage(world)
    harness = harness_for("kubernetes")
    events = play(STORIES[name], harness, stage, poll=5)
    assert {each.gpu_count for each in harness.fleet.nodes()} == {8}
    assert "node.replaced" not in {event.name for event in events}


def test_a_late_model_is_enrichment(harness_for, world):
    stage = Stage(world)
    becomes(node({}, 8))(stage)
    harness = harness_for("kubernetes")
    harness.events()
    becomes(node(gfd(H100, 8), 8))(stage)
    assert {(e.name, e.data.cause) for e in harness.events()} == {
        ("node.changed", "enrichment"),
        ("group.changed", "enrichment"),
    }


def test_a_pool_that_vanishes_is_held_and_then_dropped_unless_its_size_is_declared(harness_for, world):
    cluster = world.add_cluster("kubernetes", "train", 2)
    pools = [world.add_group(cluster, name, 4) for name in ("declared", "other")]
    harness = harness_for("kubernetes", group=[{"cluster": "train", "name": "declared", "desired_nodes": 4}])
    harness.events()
    for pool in reversed(pools):
        pool.nodes.clear()
        assert harness.names() == []
        names = harness.names() + harness.names()
        assert names.count("node.removed") == 4 and (RAISED in names) == (pool.name == "declared")
    assert [group.name for group in harness.fleet.groups()] == ["declared", "workers"]


def test_on_a_clouds_machine_a_plugin_may_restart_but_not_stay_down(harness_for, world):
    under = world.add_cluster("aws", "under", 2)
    world.add_cluster("kubernetes", "train", on=under)
    harness = harness_for("kubernetes", "aws")

    def failed_after(*traits):
        for trait in traits:
            under.nodes[0].traits["kubernetes"] = trait
            harness.events()
        return [(each.cloud, each.state_reason) for each in harness.fleet.nodes(state="failed")]

    assert failed_after(None, None, "plugin down", "plugin down", None, None) == []
    assert harness.fleet.report("incidents") == []
    [(cloud, reason)] = failed_after(*["plugin down"] * 4)
    assert cloud == "aws" and "no GPU is allocatable" in reason
