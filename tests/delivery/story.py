"""A few hours on two clouds in which every event happens at least once."""

from datetime import timedelta

HOSTILE = 'Xid 79 "fell off"\nthe bus <!channel> <https://example.com|click> & *more*'
BULKY = {
    "describe": {
        "OverrideVpcConfig": {"SecurityGroupIds": [], "Subnets": [f"subnet-{n:017}" for n in range(3000)]}
    }
}


def live_through_everything(harness):
    world = harness.world
    train = world.add_cluster("aws", "train", 4, labels={"team": "vision"})
    tune = world.add_cluster("yandex", "tune", 3, labels={"team": "speech"})
    harness.events()

    for node in train.nodes[:2]:
        world.fail(node, HOSTILE)
    world.fail(tune.nodes[0])
    harness.events()
    world.replace(tune, tune.nodes[0])
    train.labels["team"] = "robots"  # handed over while its incident is open
    for _ in range(3):
        harness.events(minutes=10)
    world.recover(train.nodes[0])
    world.replace(train, train.nodes[1])
    harness.events()

    scratch = world.add_cluster("aws", "scratch", 1)
    scratch.groups[0].traits |= BULKY
    train.groups[0].traits |= BULKY  # too large for the bus from now on
    world.resize(train, 5)
    harness.events()
    scratch.state, scratch.reason = "failed", "Lifecycle script failed"
    harness.events()
    scratch.state = "terminating"
    world.resize(train, 3)
    harness.events()
    world.clusters.remove(scratch)
    harness.events()

    train.groups[0].purchase_option = "reserved"
    train.groups[0].traits["plan_ends_at"] = tune.nodes[0].maintenance_at = world.now + timedelta(days=1)
    harness.events()
    train.groups[0].traits["plan_ends_at"] += timedelta(days=30)
    tune.nodes[0].maintenance_at = None
    harness.events()

    world.add_reservation("yandex", "spare", 2)
    harness.events()
    world.reservations[0].nodes = 4
    harness.events()
    world.reservations.clear()
    harness.events()

    harness.weather.inject("denied")
    harness.sync_all()
    harness.sync_all(minutes=20)
    harness.weather.clear()
    harness.events()
