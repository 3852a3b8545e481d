"""What every adapter that lists reservations must do, and what the core then makes of them."""

from datetime import timedelta

import pytest

from gpufleet.clouds import cloud_named, cloud_names

CLOUDS = [name for name in cloud_names() if cloud_named(name).reservation_operations]
pytestmark = pytest.mark.parametrize("cloud", CLOUDS)
# Google's reservations take no labels, and so have no owner.
OWNERS = dict.fromkeys(CLOUDS, "finance") | {"gcp": None}


@pytest.fixture
def harness(harness_for, cloud):
    return harness_for(cloud)


@pytest.fixture
def block(world, cloud, harness):
    """Half of it is used."""
    users = world.add_cluster(cloud, "train", 2, kind="unclustered", labels={"team": "vision"})
    return world.add_reservation(cloud, "block", 4, used_by=users, labels={"team": "finance"})


@pytest.fixture
def synced(harness, block):
    [result] = harness.sync_all()
    assert ([event.name for event in result.events], result.errors, result.warnings) == (
        ["sync.baseline"],
        (),
        (),
    )
    return harness


def held(harness):
    """Each as its head has it, and whether it is stale."""
    [head] = harness.fleet.ledger.heads()
    return [(each, head.is_stale(harness.world.now, id)) for id, each in head.known_reservations.items()]


def told(events):
    return [(event.name, event.data.cause) for event in events if event.data.reservation]


def test_it_is_described_whole_and_an_unchanged_one_says_nothing(synced, world, cloud, block):
    [(found, is_stale)] = held(synced)
    assert (found.cloud, found.account, found.name, is_stale) == (cloud, block.account, "block", False)
    assert (found.state, found.reserved_nodes, found.used_nodes, found.owner) == (
        "active",
        4,
        2,
        OWNERS[cloud],
    )
    node = synced.fleet.nodes()[0]
    assert (found.machine_type, found.gpu_model) == (node.machine_type, node.gpu_model)
    assert (found.gpus_per_node, node.reservation_id) == (node.gpu_count, found.id)
    for number in range(4):
        world.add_reservation(cloud, f"more-{number}", 1)
    assert told(synced.events()) == [("reservation.added", "cloud")] * 4
    weather = synced.weather
    weather.page_size, weather.empty_pages, weather.shuffle, weather.repeat_items = 2, True, True, True
    assert synced.names() == []


def test_a_change_of_use_and_a_removal_are_announced(synced, world, block):
    world.resize(world.clusters[0], 3)
    [changed] = [event for event in synced.events() if event.data.reservation]
    assert (changed.name, changed.data.record) == ("reservation.changed", None)
    assert {path: (c.before, c.after) for path, c in changed.data.changes.items()} == {"used_nodes": (2, 3)}
    world.reservations.clear()
    assert told(synced.events()) == [("reservation.removed", "cloud")] and held(synced) == []


def test_another_scopes_is_not_counted(synced, world, cloud):
    world.add_reservation(cloud, "theirs", 2, account="999999999999")
    assert synced.names() == []


@pytest.mark.parametrize("fault", ["denied", "html", "empty"])
def test_a_call_that_fails_keeps_what_it_gave_as_stale_and_is_a_blind_spot(synced, cloud, fault):
    if (cloud, fault) == ("yandex", "empty"):
        pytest.skip("zero bytes are a valid protobuf listing")
    [(before, _)] = held(synced)
    synced.weather.inject(fault, synced.server.reservations_call)
    result = synced.sync()
    assert (result.ok, list(result.events), held(synced)) == (True, [], [(before, True)])
    assert ["blind spot" in warning for warning in result.warnings] == [True]
    synced.weather.clear()
    assert (synced.names(), held(synced)) == ([], [(before, False)])


def test_without_the_grant_it_names_the_grant_and_the_first_answer_has_the_cause_config(
    harness, cloud, block
):
    operations = cloud_named(cloud).reservation_operations
    for operation in operations:
        harness.weather.inject("denied", operation.name)
    assert harness.names() == ["sync.baseline"]
    spots = {spot.operation: spot.fix for spot in harness.fleet.status().blind_spots}
    findings = {finding.call: finding for finding in harness.fleet.check() if finding.result == "failed"}
    for operation in operations:
        assert operation.grant in spots[operation.name] and operation.grant in findings[operation.name].fix
        assert findings[operation.name].blind_spot and not findings[operation.name].fatal
    harness.weather.clear()
    events = harness.events()
    assert told(events) == [("reservation.added", "config")]
    assert "cloud" not in {event.data.cause for event in events}


def test_one_that_a_listing_misses_is_kept(synced, world, block):
    looks = []

    def miss_it_once(call):
        if call == synced.server.reservations_call:
            looks.append(call)
            world.reservations[:] = [block] * (len(looks) > 1)

    synced.weather.before_call = miss_it_once
    assert told(synced.events()) == [] and len(looks) > 1


def test_kinds_chooses_whether_they_are_read(synced):
    synced.configure({"kinds": ["unclustered"]})
    assert told(synced.events()) == [("reservation.removed", "config")]
    synced.configure({"kinds": ["reservation"]})
    assert told(synced.events()) == [("reservation.added", "config")]
    assert synced.fleet.nodes() == []
    synced.weather.inject("denied")
    assert synced.sync().outcome == "failed" and [is_stale for _, is_stale in held(synced)] == [True]


def test_retiring_its_scope_removes_it(synced):
    [head] = synced.fleet.ledger.heads()
    assert told(synced.fleet.retire(head.scope).events) == [("reservation.removed", "config")]


def test_its_end_is_one_warning_to_both_owners(synced, world, cloud, block):
    block.ends_at = (world.now + timedelta(days=2)).replace(microsecond=0)
    alerts = [event for event in synced.events() if event.data.alert_id]
    if held(synced)[0][0].ends_at is None:
        pytest.skip(f"a reservation on {cloud} has no end")
    assert [(event.name, event.data.owners, event.data.due_at) for event in alerts] == [
        ("capacity.expiring", (*filter(None, [OWNERS[cloud]]), "vision"), block.ends_at)
    ]
    world.now = block.ends_at
    world.clusters.clear()
    block.users.clear()
    events = synced.events(minutes=1) + synced.events()
    assert [event.name for event in events if event.data.alert_id] == ["capacity.expiry_resolved"]
    assert {event.data.severity for event in events} == {"info"}
