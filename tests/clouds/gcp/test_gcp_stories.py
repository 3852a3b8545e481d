"""What happens to real Cluster Director clusters, and the incidents and alerts that each story must give."""

from datetime import timedelta

import pytest

from gpufleet_sim.gcp import life
from tests.support.stories import POLLS, Story, play

RESOLVED = ("cluster.incident", "cluster.incident_resolved")
# Shorter than the default, so that a wait of minutes shows what one of hours would.
SHORTFALL_AFTER = "10m"
WARNED = "capacity.expiring", "capacity.expiry_resolved"
PAST_SHORTFALL = 15


class Stage:
    """A cluster of four workers and a login node. Most stories are about its first worker."""

    def __init__(self, world):
        self.world, self.cluster = world, world.add_cluster("gcp", "train", 4)
        self.group, self.node = self.cluster.groups[0], self.cluster.nodes[0]
        world.add_group(self.cluster, "login", 1, machine_type="n2-standard-4", role="login")
        self.refused = []

    def after(self, minutes):
        return self.world.now + timedelta(minutes=minutes)


def one(step, *arguments):
    return lambda stage: step(stage.node, *arguments)


def timed(step):
    return lambda stage: step(stage.node, stage.world.now)


def every(step):
    return lambda stage: [step(node) for node in stage.group.nodes]


def both(*steps):
    return lambda stage: [step(stage) for step in steps]


def bought_as(option):
    return lambda stage: setattr(stage.group, "purchase_option", option)


def cluster_is(state):
    return lambda stage: setattr(stage.cluster, "state", state)


def refuse(call):
    return lambda stage: stage.refused.append(call)


def reserve(count=4, minutes=None):
    return lambda stage: life.reserve(stage.group, count=count, end=minutes and stage.after(minutes))


def run_for(*minutes):
    def limit(stage):
        for node, length in zip(stage.group.nodes, minutes, strict=True):
            life.limit_run(node, stage.after(length))

    return limit


def recreate(stage):
    life.delete(stage.node)
    stage.world.replace(stage.cluster, stage.node)


def create_all(stage):
    for node in stage.group.nodes:
        life.delete(node)
        stage.world.replace(stage.cluster, node)


def delete_reservation(stage):
    life.delete_reservation(stage.group)


def shrink(stage):
    stage.group.desired = 3
    life.shut_down(stage.group.nodes[-1])


XID = one(life.announce_maintenance, "FAILURE_GPU_XID")
PLANNED = one(life.announce_maintenance, "PLANNED_UPDATE")
BACK = timed(life.serve)
NO_VMS = every(life.delete)
FLEX = bought_as("flex_start")

# Minute 0 is how the cluster is when it is first seen.
STORIES = {
    "a GPU fault is announced, and the VM still runs": Story(
        {1: XID}, ("reported open",), ("cluster.incident",), quiet_minutes=4
    ),
    "a GPU fault is repaired": Story(
        {1: XID, 3: one(life.begin_maintenance), 4: one(life.clear_maintenance), 7: BACK},
        ("reported repaired",),
        RESOLVED,
    ),
    "a faulty VM is replaced": Story(
        {1: XID, 3: one(life.shut_down), 6: one(life.delete), 8: recreate}, ("reported repaired",), RESOLVED
    ),
    "a fault is there at the first sync": Story({0: XID, 2: recreate}, ("found ended",), RESOLVED),
    "a host error": Story(
        {2: one(life.repair), 6: one(life.start), 7: BACK}, ("reported repaired",), RESOLVED
    ),
    "a host error while maintenance is still to come": Story(
        {0: PLANNED, 2: one(life.repair), 7: BACK}, ("reported repaired",), RESOLVED
    ),
    "a VM is deleted and made again": Story(
        {4: one(life.shut_down), 6: one(life.delete), 8: recreate}, ("inferred repaired",), RESOLVED
    ),
    "planned maintenance": Story(
        {1: PLANNED, 3: one(life.begin_maintenance), 7: one(life.clear_maintenance), 8: BACK}
    ),
    "planned maintenance whose notice goes early": Story(
        {0: PLANNED, 2: one(life.begin_maintenance), 3: one(life.clear_maintenance), 11: BACK}
    ),
    "planned maintenance that is over but for the start": Story(
        {
            0: PLANNED,
            1: one(life.begin_maintenance),
            4: both(one(life.clear_maintenance), one(life.start)),
            6: BACK,
        }
    ),
    "a host error after planned maintenance": Story(
        {
            0: both(PLANNED, one(life.begin_maintenance)),
            2: both(one(life.clear_maintenance), BACK),
            7: one(life.repair),
        },
        ("reported open",),
        ("cluster.incident",),
    ),
    "a stop and a start": Story(
        {4: one(life.shut_down), 6: timed(life.halt), 8: one(life.start), 9: timed(life.boot), 11: BACK}
    ),
    "a reboot between two polls": Story(
        {1: one(life.shut_down), 2: timed(life.halt), 4: one(life.start), 6: timed(life.boot), 7: BACK}
    ),
    "a patch": Story({1: one(life.drain, "performance tuning"), 7: BACK}),
    "a scale-down": Story(
        {
            4: both(cluster_is("updating"), shrink),
            6: both(cluster_is("ready"), lambda stage: stage.group.nodes.pop()),
        }
    ),
    "a spot VM is reclaimed": Story(
        {0: bought_as("spot"), 4: one(life.shut_down), 6: one(life.delete), 8: recreate}
    ),
    "a reservation ends": Story(
        {0: reserve(minutes=4), 4: every(life.shut_down), 6: both(NO_VMS, delete_reservation)},
        alerts=WARNED,
        quiet_minutes=PAST_SHORTFALL,
    ),
    "a reservation with no end date is deleted": Story(
        {0: reserve(), 2: both(NO_VMS, delete_reservation)}, quiet_minutes=PAST_SHORTFALL
    ),
    "a fault on a VM that outlives its reservation": Story(
        {0: reserve(), 1: delete_reservation, 3: XID}, ("reported open",), ("cluster.incident",)
    ),
    "a reservation that cannot be read ends when its VMs said": Story(
        {0: both(reserve(minutes=2), refuse("GetReservation"), run_for(2, 2, 2, 2)), 2: NO_VMS},
        alerts=WARNED,
        quiet_minutes=PAST_SHORTFALL,
    ),
    "a reservation that cannot be read ends unannounced": Story(
        {0: both(reserve(minutes=2), refuse("GetReservation")), 2: NO_VMS},
        ("inferred open",) * 4,
        ("cluster.incident", "group.short"),
        quiet_minutes=20,
    ),
    "a future reservation is awaited": Story(
        {0: both(reserve(count=0), NO_VMS), 16: both(reserve(), create_all)}
    ),
    "a reservation that does not exist yet is awaited": Story(
        {0: both(reserve(), delete_reservation, NO_VMS)}, quiet_minutes=PAST_SHORTFALL
    ),
    "a reservation starts and no VM comes": Story(
        {0: both(reserve(count=0), NO_VMS), 4: reserve()}, (), ("group.short",), PAST_SHORTFALL
    ),
    "flex-start capacity is awaited, during the creation and after it": Story(
        {
            0: both(FLEX, every(life.queue), cluster_is("provisioning")),
            3: cluster_is("ready"),
            16: create_all,
        }
    ),
    "flex-start capacity is awaited, with no operation to read": Story(
        {0: both(FLEX, NO_VMS, cluster_is("provisioning"), refuse("ListOperations"))},
        quiet_minutes=PAST_SHORTFALL,
    ),
    "flex-start VMs come, and are lost long before their end": Story(
        {0: both(FLEX, NO_VMS), 2: both(create_all, run_for(600, 600, 600, 600)), 6: NO_VMS},
        (),
        ("capacity.expiring", "group.short"),
        quiet_minutes=20,
    ),
    "a flex-start run ends, and the next is awaited": Story(
        {0: both(FLEX, run_for(2, 2, 2, 2)), 2: NO_VMS, 6: both(create_all, every(life.queue))},
        alerts=WARNED,
        quiet_minutes=PAST_SHORTFALL,
    ),
    "one flex-start VM ends before the others": Story(
        {0: both(FLEX, run_for(2, 600, 600, 600)), 2: one(life.delete)},
        alerts=WARNED,
        quiet_minutes=PAST_SHORTFALL,
    ),
    "a cluster is first seen after it lost its VMs": Story({0: NO_VMS}, (), ("group.short",), PAST_SHORTFALL),
    "a reserved cluster is first seen after it lost its VMs": Story(
        {0: both(reserve(), NO_VMS)}, (), ("group.short",), PAST_SHORTFALL
    ),
}
# Only the nodes API shows these.
DRAINS = {
    f"a drain for {reason}": Story(
        {1: one(life.drain, reason), 7: recreate}, ("reported repaired",), RESOLVED
    )
    for reason in ("SDC", "PERFORMANCE")
}


def play_on_google(story, world, harness_for, poll, refused):
    stage = Stage(world)
    story.steps.get(0, both())(stage)
    harness = harness_for("gcp", shortfall_after=SHORTFALL_AFTER)
    for call in (*refused, *stage.refused):
        harness.weather.inject("denied", call)
    play(story, harness, stage, poll)


@pytest.mark.parametrize("poll", POLLS)
@pytest.mark.parametrize("name", STORIES)
def test_with_the_nodes_api_refused_as_is_usual(world, harness_for, name, poll):
    play_on_google(STORIES[name], world, harness_for, poll, ["ListNodes"])


@pytest.mark.parametrize("name", STORIES | DRAINS)
def test_with_the_nodes_api_granted(world, harness_for, name):
    play_on_google((STORIES | DRAINS)[name], world, harness_for, POLLS[-1], [])


def test_hours_of_waiting_are_no_shortfall_and_do_not_look_ready(world, harness_for):
    both(FLEX, NO_VMS)(Stage(world))
    harness = harness_for("gcp", interval="1h")
    assert [name for _ in range(6) for name in harness.names(minutes=60)] == ["sync.baseline"]
    [cluster] = harness.fleet.clusters()
    assert (cluster.state, cluster.state_reason) == (
        "provisioning",
        "No compute node seen yet: its capacity has not started, or is over",
    )
    assert [row["shortfall_gpu_hours"] for row in harness.fleet.report("shortfall", since="1d")] == [0]
