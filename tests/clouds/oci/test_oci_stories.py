"""What really happens on OCI, and the incidents and alerts that each story must give."""

from typing import NamedTuple

import pytest

from gpufleet_sim.oci.happenings import enter, impact_component, maintain, tag_unhealthy
from gpufleet_sim.world import SimCluster, World
from tests.support.stories import POLLS, Story, play


class Stage(NamedTuple):
    world: World
    cluster: SimCluster


def first(happening, *arguments):
    return lambda stage: happening(stage.cluster.nodes[0], *arguments)


def every(happening, *arguments, among=slice(None)):
    return lambda stage: [happening(node, *arguments) for node in stage.cluster.nodes[among]]


def both(*steps):
    return lambda stage: [step(stage) for step in steps]


def fails(stage):
    stage.world.fail(stage.cluster.nodes[0])


def heals(stage):
    stage.world.recover(stage.cluster.nodes[0])
    stage.cluster.nodes[0].traits.clear()


def launches(stage):
    stage.world.add_node(stage.cluster, stage.cluster.groups[0], "provisioning")


def boots(stage):
    stage.world.recover(stage.cluster.nodes[-1])


def says(**fields):
    return lambda stage: stage.cluster.traits.setdefault("cluster", {}).update(fields)


def wants(count):
    return lambda stage: setattr(stage.cluster.groups[0], "desired", count)


def nothing(stage):
    pass


RACK = {"nodes": 17}
NETWORK = {"nodes": 4, "kind": "cluster_network", "machine_type": "BM.GPU.H100.8"}
COMPUTE = NETWORK | {"kind": "compute_cluster"}
SPOT = NETWORK | {"purchase_option": "spot"}
TERMINATING, TERMINATED = first(enter, "TERMINATING"), first(enter, "TERMINATED")
ALERT = ("cluster.incident", "cluster.incident_resolved")
REPAIRED = (("reported repaired",), ALERT)
HALF = slice(8)
REPLACEMENT = {1: fails, 6: TERMINATING, 8: TERMINATED, 12: launches, 16: boots}
REBOOT = {4: first(enter, "STOPPING"), 5: first(enter, "STARTING"), 7: first(enter, "RUNNING")}

STORIES = {
    "a rack's failed node is terminated and replaced": (RACK, Story(REPLACEMENT, *REPAIRED, 4)),
    "a network's is": (NETWORK, Story(REPLACEMENT, *REPAIRED, 4)),
    "a compute cluster's is": (COMPUTE, Story(REPLACEMENT, *REPAIRED, 4)),
    "the rack has no spare host": (
        RACK,
        Story({1: fails, 6: TERMINATED}, ("reported open",), ALERT[:1], 9),
    ),
    "the rack's only node fails and is replaced": ({"nodes": 1}, Story(REPLACEMENT, *REPAIRED, 4)),
    "the successor comes first": (RACK, Story({1: fails, 3: launches, 6: boots, 11: TERMINATED}, *REPAIRED)),
    "a component is impacted": (RACK, Story({1: first(impact_component), 6: heals}, *REPAIRED)),
    "an operator tags a node and replaces it": (
        RACK,
        Story({1: first(tag_unhealthy), 6: both(TERMINATED, launches), 9: boots}, *REPAIRED, 1),
    ),
    "an emergency repair stops a node": (
        NETWORK,
        Story(
            {1: both(first(maintain, "STARTED", "EMERGENCY"), first(enter, "STOPPED")), 6: heals}, *REPAIRED
        ),
    ),
    "hardware is replaced": (
        COMPUTE,
        Story({1: first(maintain, "IN_PROGRESS", "FLEXIBLE", "HARDWARE_REPLACEMENT"), 6: heals}, *REPAIRED),
    ),
    "a reboot does not cure a bad host": (
        NETWORK,
        Story(
            {1: fails, 9: first(enter, "STARTING"), 11: first(enter, "RUNNING")},
            ("reported open",),
            ALERT[:1],
        ),
    ),
    "a pool loses a healthy node": (
        NETWORK,
        Story({1: TERMINATED, 6: launches, 9: boots}, ("inferred repaired",), ALERT, 1),
    ),
    "a reboot": (RACK, Story(REBOOT, quiet_minutes=3)),
    "a reboot seen only as it starts": (NETWORK, Story({5: REBOOT[5], 7: REBOOT[7]}, quiet_minutes=3)),
    "a stop and a start": (
        NETWORK,
        Story({1: REBOOT[4], 2: first(enter, "STOPPED"), 9: REBOOT[5], 11: REBOOT[7]}, quiet_minutes=4),
    ),
    "a firmware patch, during which the hosts look unhealthy": (
        RACK,
        Story({1: both(every(maintain, "PROCESSING"), fails), 6: both(every(maintain, "SUCCEEDED"), heals)}),
    ),
    "planned maintenance moves a node": (
        NETWORK,
        Story(
            {
                1: first(maintain, "SCHEDULED", "FLEXIBLE", "EVACUATION"),
                4: both(first(maintain, "IN_PROGRESS", "FLEXIBLE", "EVACUATION"), first(enter, "MOVING")),
                7: both(first(maintain, "SUCCEEDED"), REBOOT[5]),
                11: heals,
            },
            quiet_minutes=4,
        ),
    ),
    "a rack has 17 of its 18 hosts": (RACK, Story({1: nothing}, quiet_minutes=35)),
    "a rack is shrunk": (
        RACK,
        Story(
            {4: every(enter, "TERMINATING", among=HALF), 6: every(enter, "TERMINATED", among=HALF)},
            (),
            (),
            30,
        ),
    ),
    "its size lags behind the shrink": (
        RACK,
        Story({4: both(says(size=17), TERMINATING), 6: both(says(size=16), TERMINATED)}),
    ),
    "a network is scaled down": (NETWORK, Story({4: both(wants(3), TERMINATING), 6: TERMINATED})),
    "a preemptible node is reclaimed": (SPOT, Story({1: TERMINATED, 6: launches, 9: boots}, (), (), 1)),
    "the capacity ends, and the rack is deleted": (
        RACK,
        Story(
            {
                4: both(says(lifecycleState="DELETING"), every(enter, "TERMINATING")),
                6: both(says(lifecycleState="DELETED"), every(enter, "TERMINATED")),
            }
        ),
    ),
}


@pytest.mark.parametrize("poll", POLLS)
@pytest.mark.parametrize("name", STORIES)
def test_story(harness_for, world, name, poll):
    shape, story = dict(STORIES[name][0]), STORIES[name][1]
    purchase_option = shape.pop("purchase_option", "on_demand")
    cluster = world.add_cluster("oci", "train", **shape)
    cluster.groups[0].purchase_option = purchase_option
    play(story, harness_for("oci"), Stage(world, cluster), poll)
