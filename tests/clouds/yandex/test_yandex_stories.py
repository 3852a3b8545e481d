"""What happens to real GPU clusters, and the incidents and alerts that each story must give."""

from datetime import timedelta
from types import SimpleNamespace

import pytest

from gpufleet_sim.yandex import life
from tests.support.stories import POLLS, Story, play

SIZE = 4
RESOLVED = ("cluster.incident", "cluster.incident_resolved")


def shows(status):
    return lambda stage: life.show(stage.node, status)


def maintenance(status, start=3):
    return lambda stage: life.set_maintenance(stage.node, status, stage.began + timedelta(minutes=start))


def both(*steps):
    return lambda stage: [step(stage) for step in steps]


def preemptible(stage):
    stage.cluster.groups[0].purchase_option = "spot"


def delete(stage):
    stage.world.remove(stage.cluster, stage.node)


def create(stage):
    stage.world.add_node(stage.cluster, stage.cluster.groups[0])


def declare_one_fewer(stage):
    if stage.is_declared:
        stage.harness.configure(group=[{"cluster": "train", "desired_nodes": SIZE - 1}])


def delete_cluster(stage):
    stage.cluster.state = "terminating"
    for node in stage.cluster.nodes:
        life.show(node, "DELETING")


# Each story is told with a declared size. Minute 0 is how the cluster is when it is first seen.
STORIES = {
    "a crash and a restart": Story(
        {4: shows("CRASHED"), 6: shows("STARTING"), 7: shows("RUNNING")}, ("reported repaired",), RESOLVED
    ),
    "a fault and a replacement": Story(
        {2: shows("ERROR"), 6: shows("DELETING"), 7: delete, 9: create}, ("reported repaired",), RESOLVED
    ),
    "the successor comes first": Story(
        {2: shows("ERROR"), 6: create, 11: delete}, ("reported repaired",), RESOLVED
    ),
    "a fault is there at the first sync": Story(
        {0: shows("ERROR"), 3: shows("RUNNING")}, ("found ended",), RESOLVED
    ),
    "a reboot": Story({4: shows("RESTARTING"), 6: shows("RUNNING")}),
    "a patch": Story({4: shows("UPDATING"), 6: shows("RUNNING")}),
    "a stop and a start": Story(
        {2: shows("STOPPING"), 3: shows("STOPPED"), 9: shows("STARTING"), 11: shows("RUNNING")}
    ),
    "planned maintenance moves the VM": Story(
        {
            1: maintenance("SCHEDULED", 8),
            8: maintenance("RUNNING", 8),
            9: shows("STARTING"),
            12: both(shows("RUNNING"), maintenance("SUCCEEDED", 8)),
        },
        alerts=("maintenance.scheduled", "maintenance.resolved"),
    ),
    "the VM fails in maintenance": Story(
        {3: maintenance("RUNNING"), 4: shows("ERROR"), 7: both(shows("RUNNING"), maintenance("SUCCEEDED"))},
        ("reported repaired",),
        RESOLVED,
    ),
    "a scale-down": Story({4: both(declare_one_fewer, shows("DELETING")), 6: delete}),
    "a preemptible VM is reclaimed": Story(
        {0: preemptible, 1: shows("STOPPING"), 2: shows("STOPPED"), 4: shows("STARTING"), 6: shows("RUNNING")}
    ),
    "the cluster is given up": Story({4: delete_cluster, 6: lambda stage: stage.world.clusters.clear()}),
    "a VM is deleted and made again": Story(
        {4: shows("DELETING"), 6: delete, 8: create}, ("inferred repaired",), RESOLVED
    ),
    "a VM is deleted for good": Story(
        {2: delete}, ("inferred open",), ("cluster.incident", "group.short"), quiet_minutes=35
    ),
}
# With no declared size, nothing says that a deleted VM is still wanted.
UNSEEN_WITHOUT_A_SIZE = ("a VM is deleted and made again", "a VM is deleted for good")


@pytest.mark.parametrize("poll", POLLS)
@pytest.mark.parametrize("is_declared", [True, False], ids=["declared", "no size"])
@pytest.mark.parametrize("name", STORIES)
def test_the_incidents_and_alerts_of(world, harness_for, name, is_declared, poll):
    story, cluster = STORIES[name], world.add_cluster("yandex", "train", SIZE)
    if not is_declared and name in UNSEEN_WITHOUT_A_SIZE:
        story = story._replace(incidents=(), alerts=())
    harness = harness_for(
        "yandex", group=[{"cluster": "train", "desired_nodes": SIZE}] if is_declared else None
    )
    stage = SimpleNamespace(
        world=world,
        harness=harness,
        cluster=cluster,
        node=cluster.nodes[0],
        began=world.now,
        is_declared=is_declared,
    )
    story.steps.get(0, both())(stage)
    play(story, harness, stage, poll)
