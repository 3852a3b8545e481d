"""Three days of a small fleet on four clouds, with all that makes a report hard to get right."""

from datetime import timedelta

from gpufleet.history.tables.compactor import compact

CLOUDS = ("aws", "gcp", "oci", "yandex")
HOURS = 70
INTERVAL = "2h"
_STEP = 2
_NOBODY_LOOKS = range(40, 52)
_OCI_IS_DOWN = range(14, 26)


def live_through(harness):
    """Ends with a gap and an incident still open, and a cluster that has never been read."""
    world, weather = harness.world, {server.cloud: server.weather for server in harness.servers}
    train = world.add_cluster("aws", "train", 4, labels={"team": "research", "cost centre's": "7"})
    world.add_group(train, "login", 1, machine_type="ml.m5.xlarge", role="login")
    rack = world.add_cluster("oci", "rack", 3, labels={"team": "vision"})
    speech = world.add_cluster("yandex", "speech", 2)
    tune = world.add_cluster("gcp", "tune", 3, labels={"team": "vision"})
    lemon, start = train.nodes[0], world.now
    tune.nodes[0].maintenance_at = start + timedelta(days=5)
    ends_at = train.groups[0].traits["plan_ends_at"] = start + timedelta(days=8)
    world.add_reservation("aws", "plan", 7, used_by=train, ends_at=ends_at)
    script = {
        2: lambda: world.fail(lemon, 'it\'s "broken", ошибка'),
        6: lambda: world.replace(train, lemon),
        8: lambda: world.fail(rack.nodes[0]),
        28: lambda: world.replace(rack, rack.nodes[0]),
        30: lambda: train.labels.update(team="platform"),
        32: lambda: world.resize(tune, 5, state="provisioning"),
        34: lambda: world.fail(lemon),
        36: lambda: world.add_cluster("aws", "evals", 1, machine_type="ml.p4de.24xlarge"),
        46: lambda: world.add_cluster("aws", "made-unseen", 1),
        54: lambda: world.recover(lemon),
        56: lambda: world.clusters.remove(speech),
        60: lambda: (
            world.add_cluster("aws", "locked", 1),
            weather["aws"].inject("denied", "DescribeCluster", cluster="locked"),
        ),
        58: lambda: world.fail(tune.nodes[1]),
        62: lambda: weather["gcp"].inject("denied"),
        _OCI_IS_DOWN.start: lambda: weather["oci"].inject("denied"),
        _OCI_IS_DOWN.stop: weather["oci"].clear,
    }
    for hour in range(0, HOURS + 1, _STEP):
        # Real syncs do not land on whole seconds.
        world.now = start + timedelta(hours=hour, microseconds=world.random.randrange(10**6))
        script.get(hour, lambda: None)()
        if hour not in _NOBODY_LOOKS:
            harness.fleet.sync()
        if hour in (20, 44, HOURS):
            assert compact(harness.fleet.ledger, harness.fleet.config, world.now).outcome == "current"
