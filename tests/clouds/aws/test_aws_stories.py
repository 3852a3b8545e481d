"""What happens to real HyperPod clusters, and the incidents and alerts that each story must give."""

from datetime import timedelta

import pytest

from gpufleet.clouds.aws import CLOUD
from gpufleet.model.scope import Scope
from gpufleet.store.evidence import add_evidence
from gpufleet_sim.aws.life import Life
from tests.support.stories import POLLS, Story, play

LOST, BACK = "cluster.incident", "cluster.incident_resolved"
SHORT, FULL = "group.short", "group.restored"


def node(step):
    """A step of `Life`, taken by the cluster's last node."""
    return lambda life: step(life, life.cluster.nodes[-1])


def told(status="Unhealthy", action="Replace"):
    """A health event about that node reaches the scope's inbox."""

    def step(life):
        event = life.health_event(life.cluster.nodes[-1], status, action)
        scope = Scope("aws", event["account"], event["region"])
        add_evidence(life.objects, scope, CLOUD.evidence_in(event), life.world.now)

    return step


def update(status):
    return lambda life: life.set_update_status(status)


def both(*steps):
    return lambda life: [step(life) for step in steps]


def want(count):
    return lambda life: setattr(life.cluster.groups[0], "desired", count)


def shrink(life):
    life.cluster.groups[0].nodes.pop()


def grow(life):
    life.world.resize(life.cluster, 5, state="provisioning")


def use_spot(life):
    life.cluster.groups[0].purchase_option = "spot"


def delete(life):
    life.cluster.state = "terminating"
    life.shut_down(*life.cluster.nodes)


PENDING, RUNNING, FAILURE = node(Life.start_repair), node(Life.finish), node(Life.fail_attempt)
RELEASE, LAUNCH, PATCH = node(Life.release_instance), node(Life.launch_instance), node(Life.patch)
SHUT_DOWN = node(Life.shut_down)
REPLACEMENT = {2: PENDING, 6: RELEASE, 11: LAUNCH, 16: RUNNING}
INFERRED = {"incidents": ("inferred repaired",), "alerts": (LOST, BACK)}
REPORTED = {"incidents": ("reported repaired",), "alerts": (LOST, BACK)}

STORIES = {
    "a fault and a reboot": Story({2: PENDING, 7: RUNNING}, **INFERRED),
    "a fault and a replacement": Story(REPLACEMENT, **INFERRED),
    "a replacement between two slow polls": Story({1: PENDING, 2: LAUNCH, 4: RUNNING}, **INFERRED),
    "a replacement that is checked deeply": Story(
        {2: PENDING, 3: LAUNCH, 6: node(Life.check_deeply), 11: RUNNING}, **INFERRED
    ),
    "a replacement fails, and a later attempt works": Story(
        {2: PENDING, 6: LAUNCH, 7: FAILURE, 11: RELEASE, 41: LAUNCH, 42: RUNNING},
        ("inferred repaired",),
        (LOST, SHORT, BACK, FULL),
    ),
    "an instance is not found": Story({2: node(Life.lose_instance), 6: LAUNCH, 7: RUNNING}, **INFERRED),
    "a health event and a reboot": Story({1: told(action="Reboot"), 2: PENDING, 7: RUNNING}, **REPORTED),
    "a health event and a replacement": Story({1: told(), **REPLACEMENT}, **REPORTED),
    "a health event and a quick replacement": Story({1: told(), 2: LAUNCH, 3: RUNNING}, **REPORTED),
    "a health event and a quick reboot": Story(
        {1: told(action="Reboot"), 2: PENDING, 3: RUNNING}, **REPORTED, quiet_minutes=32
    ),
    "a fault with recovery off": Story(
        {1: Life.turn_recovery_off, 2: told(action="Reboot")}, ("reported open",), (LOST, SHORT), 35
    ),
    "a fault with recovery off, until a person reboots": Story(
        {1: Life.turn_recovery_off, 2: told(action="None"), 7: PENDING, 11: RUNNING}, **REPORTED
    ),
    "a fault that clears": Story({2: told(action="None"), 7: told("Healthy", "None")}, **REPORTED),
    "a patch": Story({2: PATCH, 7: both(RUNNING, update("Succeeded"))}),
    "a patch that retries": Story({2: PATCH, 4: FAILURE, 6: PATCH, 11: both(RUNNING, update("Succeeded"))}),
    "a patch that is rolled back": Story(
        {
            2: PATCH,
            4: both(FAILURE, update("RollbackInProgress")),
            7: both(RUNNING, update("RollbackComplete")),
        }
    ),
    "a Failure that outlasts the patch": Story(
        {2: PATCH, 4: FAILURE, 7: update("Failed")}, ("reported open",), (LOST,)
    ),
    "a planned deep health check": Story({2: node(Life.check_deeply), 7: RUNNING}),
    "a scale-up": Story({2: grow, 7: RUNNING}),
    "a scale-down": Story({2: both(want(3), SHUT_DOWN), 7: shrink}),
    "a node in repair is scaled away": Story(
        {2: PENDING, 7: both(want(3), shrink)}, ("inferred ended",), (LOST, BACK)
    ),
    "a spot node is reclaimed": Story({1: use_spot, 6: RELEASE, 11: LAUNCH, 12: RUNNING}),
    "a training plan ends": Story(
        {
            1: lambda life: life.buy_plan(timedelta(minutes=35)),
            6: lambda life: life.shut_down(*life.cluster.nodes),
            36: Life.expire_plan,
        },
        alerts=("capacity.expiring", "capacity.expiry_resolved"),
    ),
    "the cluster is deleted": Story({2: delete, 7: lambda life: life.world.clusters.clear()}),
}
# Without logical ids a replacement is another node, so these take another path.
ALSO_WITHOUT_LOGICAL_IDS = [name for name in STORIES if "replacement" in name or "plan ends" in name]


@pytest.fixture
def stage(harness_for, world):
    def build(continuous=True):
        life = Life(world, world.add_cluster("aws", "train", 4, continuous=continuous))
        harness = harness_for("aws")
        life.objects = harness.fleet.ledger.objects
        return harness, life

    return build


@pytest.mark.parametrize("poll", POLLS)
@pytest.mark.parametrize(
    ("name", "continuous"),
    [*((name, True) for name in STORIES), *((name, False) for name in ALSO_WITHOUT_LOGICAL_IDS)],
)
def test_the_story(stage, name, continuous, poll):
    events = play(STORIES[name], *stage(continuous), poll)
    if not name.startswith("a replacement fails"):  # There, only the faster poll sees the Failure.
        reported = sum(incident.startswith("reported") for incident in STORIES[name].incidents)
        assert sum(event.name == "node.failed" for event in events) == reported


def test_a_failure_is_maintenance_during_a_patch_unless_it_came_first(stage):
    harness, life = stage()
    broken, retrying = life.cluster.nodes[:2]
    life.fail_attempt(broken)
    harness.sync()
    life.patch(retrying)
    life.fail_attempt(retrying)
    for _ in range(2):
        harness.sync()
        states = {n.instance_id: n.state for n in harness.fleet.nodes() if n.native_state == "Failure"}
        assert states == {broken.instance_id: "failed", retrying.instance_id: "maintenance"}
