"""Each listing fails alone, what cannot be seen is said, and a tenancy's listings are made once."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from gpufleet.cli.main import run
from gpufleet.clouds.oci import lookups
from gpufleet_sim.oci.happenings import tag_unhealthy

RACKS, NETWORKS, HOSTS = "ListComputeGpuMemoryClusters", "ListClusterNetworks", "ListComputeHosts"


@pytest.fixture
def harness(harness_for):
    return harness_for("oci")


@pytest.fixture
def outer(world):
    world.add_cluster("oci", "network", 2, kind="cluster_network", machine_type="BM.GPU.H100.8")
    return world.add_cluster("oci", "outer", 1, kind="compute_cluster", machine_type="BM.GPU.H100.8")


@pytest.fixture
def rack(world, outer):
    """Its nodes lack the membership tag, so that only its member list can place them."""
    cluster = world.add_cluster("oci", "rack", 3, parent=outer)
    for node in cluster.nodes:
        node.traits["instance"] = {"freeformTags": {}}
    return cluster


@pytest.fixture
def command(harness, world, capsys):
    """Runs on the real clock, and gives the exit code and the text, or the JSON if that is asked for."""
    world.now = datetime.now(UTC) - timedelta(hours=1)

    def ran(*arguments):
        code, (out, err) = run([*arguments, "--config", str(harness.path)]), capsys.readouterr()
        return code, json.loads(out) if "json" in arguments else out + err

    return ran


def homes(harness):
    return sorted(node.cluster_name for node in harness.fleet.nodes())


def failed(findings):
    return {each["call"]: each["required"] for each in findings if each["result"] == "failed"}


def test_a_listing_that_has_only_been_refused_is_a_warning(harness, command, outer):
    harness.weather.inject("denied", RACKS)
    for name in ("sync", "check", "status"):
        code, text = command(name)
        assert code == 0 and "GPU memory clusters cannot be seen" in text and "Dedicated Capacity" in text
    assert homes(harness) == ["network", "network", "outer"]
    assert failed(command("check", "-o", "json")[1]) == {RACKS: False}
    status = command("status", "-o", "json")[1]
    assert [spot["operation"] for spot in status["blind_spots"]] == [RACKS]
    assert (status["ready_gpus"], status["scopes"][0]["stale"]) == (24, False)
    code, [result] = command("sync", "-o", "json")
    assert (code, result["outcome"], len(result["warnings"])) == (0, "synced", 1)


def test_a_listing_that_answered_before_is_an_error_with_one_alert(world, harness, command, rack):
    world.add_cluster("oci", "second", 1)
    harness.events()
    before = homes(harness)
    harness.weather.inject("denied", RACKS)
    results = [harness.sync() for _ in range(6)]
    assert {(result.outcome, len(result.errors)) for result in results} == {("partial", 1)}
    assert [event.name for result in results for event in result.events] == ["sync.stale"]
    assert homes(harness) == before
    assert {each.name for each in harness.fleet.clusters() if each.stale} == {"rack", "second"}
    for name in ("sync", "check"):
        code, text = command(name)
        assert code == 1 and RACKS in text
    assert failed(command("check", "-o", "json")[1]) == {RACKS: True}
    status = command("status", "-o", "json")[1]
    assert (status["blind_spots"], status["scopes"][0]["stale"]) == ([], True)
    assert RACKS in command("status")[1]
    harness.weather.clear()
    assert harness.names(minutes=31) == ["sync.recovered"]


def test_with_every_listing_refused_the_scope_has_failed(harness, command, rack):
    harness.weather.inject("denied")
    code, [result] = command("sync", "-o", "json")
    assert (code, result["outcome"]) == (1, "failed")
    code, findings = command("check", "-o", "json")
    optional = dict.fromkeys(["ListInstances", "ListComputeCapacityReservations"], False)
    required = dict.fromkeys([RACKS, NETWORKS, "ListComputeClusters"], True)
    assert (code, failed(findings)) == (1, required | optional)


def test_a_listing_that_is_down_is_an_error_though_it_never_answered(harness, rack):
    harness.weather.inject("unavailable", RACKS)
    assert harness.sync().outcome == "partial"
    assert homes(harness) == ["network", "network"]


def test_what_a_listing_first_shows_arrives_by_config(world, harness, outer):
    world.add_cluster("oci", "rack", 2, parent=outer)
    harness.weather.inject("denied", RACKS)
    harness.events()
    harness.weather.clear()
    assert [(event.name, event.data.cause) for event in harness.events()] == [
        (f"{record}.added", "config") for record in ("cluster", "group", "node", "node")
    ]
    assert harness.fleet.status().blind_spots == []
    world.add_cluster("oci", "later", 1)
    assert {event.data.cause for event in harness.events()} == {"cloud"}


def test_a_network_that_is_first_seen_takes_its_nodes_back(world, harness, outer):
    world.add_cluster("oci", "inner", 2, kind="cluster_network", parent=outer)
    harness.weather.inject("denied", NETWORKS)
    harness.events()
    assert homes(harness) == ["network"] * 2 + ["outer"] * 3  # That one passes for a plain pool.
    harness.weather.clear()
    assert {event.data.severity for event in harness.events()} == {"info"}
    assert homes(harness) == ["inner", "inner", "network", "network", "outer"]
    assert harness.names() == []


def test_a_newcomer_that_may_be_an_unlisted_racks_is_not_taken(world, harness, rack):
    harness.events()
    harness.weather.inject("denied", RACKS)
    world.add_node(rack, rack.groups[0]).traits["instance"] = {"freeformTags": {}}
    assert [event.name for _ in range(5) for event in harness.sync().events] == ["sync.stale"]
    harness.weather.clear()
    harness.events()
    assert homes(harness) == ["network"] * 2 + ["outer"] + ["rack"] * 4


def test_without_hosts_a_dead_rack_does_not_pass_for_well(world, harness, command):
    for node in world.add_cluster("oci", "rack", 18).nodes:
        world.fail(node)
    harness.weather.inject("denied", HOSTS)
    for name in ("sync", "check", "status"):
        code, text = command(name)
        assert code == 0 and "failures cannot be seen" in text and "compute-bare-metal-hosts" in text
    assert "72 of 72 GPUs ready, as far as can be seen" in text
    [spot] = command("status", "-o", "json")[1]["blind_spots"]
    [finding] = (each for each in command("check", "-o", "json")[1] if each["blind_spot"])
    assert spot["what"] == finding["blind_spot"] == "hardware failures cannot be seen"


def test_without_hosts_a_tag_still_fails_a_node_and_no_node_is_no_blind_spot(world, harness):
    rack = world.add_cluster("oci", "rack", 0)
    harness.weather.inject("denied", HOSTS)
    assert harness.sync().warnings == ()
    tag_unhealthy(world.add_node(rack, rack.groups[0]))
    assert "cluster.incident" in harness.names()
    assert len(harness.fleet.status().blind_spots) == 1


def test_hosts_that_answer_late_are_an_enrichment(harness, outer):
    harness.weather.inject("denied", HOSTS)
    harness.events()
    harness.weather.clear()
    assert {event.data.cause for event in harness.events()} == {"enrichment"}
    assert {group.purchase_option for group in harness.fleet.groups()} == {"reserved"}


@pytest.fixture
def racks(world, harness):
    """One in each of five compartments."""
    compartments = [harness.server.add_compartment(f"team{number}") for number in range(5)]
    harness.configure({"compartments": compartments})
    return [world.add_cluster("oci", id[-5:], 24, account=id) for id in compartments]


def test_compartments_share_one_listing_of_hosts_and_each_sync_has_a_new_one(world, harness, racks):
    harness.events()
    assert (harness.weather.calls[HOSTS], harness.weather.calls["ListComputeGpuMemoryFabrics"]) == (2, 1)
    for rack in racks:
        world.fail(rack.nodes[-1])
    assert harness.names(minutes=0).count("node.failed") == 5
    assert harness.weather.calls[HOSTS] == 4


@pytest.mark.parametrize(("lifetime", "pages"), [(lookups.ROUND_SECONDS, 2), (0, 10)])
def test_scopes_that_come_one_at_a_time_share_only_for_a_while(harness, racks, monkeypatch, lifetime, pages):
    monkeypatch.setattr(lookups, "ROUND_SECONDS", lifetime)
    engine = harness.fleet.engine
    assert all(engine.sync(target).ok for target in engine.targets(harness.fleet.sources)[0])
    assert harness.weather.calls[HOSTS] == pages


@pytest.mark.parametrize(("fault", "blind"), [("denied", 5), ("html", 1)])
def test_only_a_refusal_of_hosts_is_shared(harness, racks, fault, blind):
    harness.weather.inject(fault, HOSTS, times=1)
    harness.events()
    assert len(harness.fleet.status().blind_spots) == blind
