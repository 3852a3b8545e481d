"""Scheduled maintenance, which is optional to read."""

import threading
from datetime import timedelta

import pytest

from gpufleet_sim.yandex import life

CALL = "MaintenanceService.List"


@pytest.fixture
def nodes(world):
    return world.add_cluster("yandex", "train", 3).nodes


def test_a_node_shows_the_maintenance_that_is_under_way_or_else_the_next(world, nodes, read):
    day = [world.now + timedelta(days=number) for number in range(4)]
    for status, start in zip(("SCHEDULED", "SCHEDULED", "CANCELLED", "SUCCEEDED"), day[::-1], strict=True):
        life.set_maintenance(nodes[0], status, start)
    life.set_maintenance(nodes[1], "SCHEDULED", day[0])
    life.set_maintenance(nodes[1], "RUNNING", day[1])
    assert [(node.state, node.maintenance_at, node.state_reason) for node in read()[0].nodes] == [
        ("ready", day[2], None),
        ("maintenance", day[1], "The instance will be restarted on another host"),
        ("ready", None, None),
    ]


def test_each_folder_with_members_is_asked_once(world, server, nodes, read):
    for node in (nodes[0], *world.add_cluster("yandex", "lab", 2).nodes):
        node.traits["proto"], node.maintenance_at = {"folder_id": "b1gother"}, world.now
    assert sum(node.maintenance_at == world.now for each in read() for node in each.nodes) == 3
    assert server.weather.calls[CALL] == 2


def test_a_folder_with_no_cluster_is_not_asked(server, read):
    assert (read(), server.weather.calls[CALL]) == ([], 0)


def test_it_is_read_while_the_members_are(server, nodes, read):
    both_in_flight = threading.Barrier(2, timeout=5)
    server.weather.before_call = lambda call: call in (CALL, server.members_call) and both_in_flight.wait()
    assert len(read()[0].nodes) == 3
    assert (both_in_flight.broken, server.weather.calls[CALL]) == (False, 1)


def test_a_refusal_is_one_warning_and_changes_no_record(world, nodes, harness_for):
    nodes[0].maintenance_at = world.now + timedelta(days=1)
    life.set_maintenance(nodes[1], "RUNNING", world.now)
    world.add_cluster("yandex", "lab", 1)
    harness = harness_for("yandex")
    harness.events()
    harness.weather.inject("denied", CALL)
    result = harness.sync()
    [warning] = result.warnings
    assert (result.ok, list(result.events)) == (True, [])
    assert CALL in warning
    assert not any(finding.fatal for finding in harness.fleet.check())


def test_a_refusal_from_the_start_leaves_no_mark_on_any_record(nodes, harness_for):
    harness = harness_for("yandex")
    harness.weather.inject("denied", CALL)
    assert harness.names() == ["sync.baseline"]
    harness.weather.clear()
    assert harness.names() == []
