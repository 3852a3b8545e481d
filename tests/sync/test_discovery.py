"""Scopes come and go without anything being read as deleted."""

import pytest

from gpufleet.store.layout import discovery_key

HOME = "b1gsimulated00000001"
OTHER = "b1gsimulated00000002"


@pytest.fixture
def discovering(harness_for, world):
    world.add_cluster("yandex", "train", 2)
    world.add_cluster("yandex", "tune", 2, account=OTHER)
    harness = harness_for("yandex")
    harness.configure({"folders": None, "discover": True})
    assert harness.names() == ["sync.baseline"] * 2
    return harness


def test_discovery_is_cached_for_an_hour(discovering, world):
    world.add_cluster("yandex", "new", 1, account="b1gsimulated00000003")
    assert len(discovering.sync_all(minutes=59)) == 2
    assert len(discovering.sync_all(minutes=1)) == 3


def test_a_failed_discovery_is_reported_and_known_scopes_go_on(discovering):
    discovering.weather.inject("denied", "FolderService.List")
    assert [result.outcome for result in discovering.sync_all(minutes=60)] == ["failed", "synced", "synced"]


def test_a_scope_that_drops_out_goes_stale_until_it_is_retired(discovering, world):
    world.clusters.pop()
    for _ in range(3):
        _, dropped = discovering.sync_all(minutes=60)
        assert f"gpufleet retire yandex/{OTHER}" in dropped.errors[0]
    assert [node.stale for node in discovering.fleet.nodes(cluster="tune")] == [True, True]
    discovering.fleet.retire(f"yandex/{OTHER}")
    assert all(result.ok for result in discovering.sync_all())
    assert discovering.fleet.nodes(cluster="tune") == []


def test_a_scope_that_has_always_been_empty_is_polled_hourly_and_stays_fresh(harness_for, world):
    world.add_cluster("aws", "train", 1)
    harness = harness_for("aws")
    harness.configure({"regions": "all"})
    scopes = len(harness.sync_all())
    polled = []
    for _ in range(2):
        world.now += 6 * harness.fleet.config.interval
        polled.append(sum(result.outcome == "synced" for result in harness.fleet.sync(only_due=True)))
        assert not any(scope.stale for scope in harness.fleet.status().scopes)
    assert polled == [1, scopes] and scopes > 10


def test_overlapping_sources_count_a_scope_once_with_both_filters(harness_for, world):
    for name in ("a", "b", "c"):
        world.add_cluster("oci", name, 1)
    harness = harness_for("oci")
    harness.sources.append(harness.sources[0] | {"display_name": "b"})
    harness.configure({"display_name": "a"})
    assert harness.sync().clusters == 2


def test_a_scope_absent_from_the_config_is_left_alone_and_pointed_out(discovering):
    discovering.configure({"folders": [HOME], "discover": None})
    assert discovering.names() == []
    assert [(scope.nodes, scope.configured) for scope in discovering.fleet.status().scopes] == [
        (2, True),
        (2, False),
    ]


def test_a_dropped_scope_with_a_corrupt_head_costs_only_itself(discovering, world):
    world.clusters.pop()
    (discovering.folder / ".gpufleet" / "heads" / "yandex" / f"{OTHER}.json").write_text("{")
    home, dropped = discovering.sync_all(minutes=60)
    assert home.ok and "is corrupt" in dropped.errors[0]


def test_a_source_whose_scopes_are_unknown_loses_no_cluster_to_anothers_filter(harness_for, world):
    for name in ("a", "b"):
        world.add_cluster("oci", name, 1)
    harness = harness_for("oci")
    harness.sources.append(harness.sources[0] | {"display_name": "b"})
    harness.configure({"display_name": "a"})
    harness.events()
    cache = harness.folder / ".gpufleet" / discovery_key("oci", harness.fleet.sources[1].fingerprint)
    cache.write_text("{")
    results = harness.sync_all()
    assert [event.name for result in results for event in result.events] == []
    assert [result.outcome for result in results] == ["failed", "failed"]
    cache.unlink()
    assert harness.names() == []
    assert {cluster.name for cluster in harness.fleet.clusters()} == {"a", "b"}


def test_mistyped_credentials_leave_the_known_scopes_to_go_stale_and_recover(discovering):
    right = discovering.sources[0]["credentials"]
    discovering.configure({"credentials": "file:nowhere.json"})
    names = [event.name for _ in range(4) for result in discovering.sync_all() for event in result.events]
    assert names == ["sync.stale"] * 2
    discovering.configure({"credentials": right, "exclude": "unrelated"})
    assert discovering.names() == ["sync.recovered"] * 2


@pytest.mark.parametrize("noticed", [True, False], ids=["before the edit", "with the edit"])
def test_an_unrelated_exclude_forgets_no_scope_that_dropped_out(discovering, world, noticed):
    cluster = world.clusters.pop()
    results = discovering.sync_all(minutes=60) if noticed else []
    discovering.configure({"exclude": "unrelated"})
    results += discovering.sync_all() + discovering.sync_all(minutes=15)
    assert [event.name for result in results for event in result.events] == ["sync.stale"]
    world.clusters.append(cluster)
    assert discovering.names(minutes=60) == ["sync.recovered"]


def test_a_scope_that_an_edit_excludes_is_left_alone_even_after_a_later_mistake(discovering):
    discovering.configure({"exclude": OTHER})
    assert [result.scope for result in discovering.sync_all()] == [f"yandex/{HOME}"]
    discovering.configure({"exclude": None, "include": HOME, "credentials": "file:nowhere.json"})
    assert [result.scope for result in discovering.sync_all()[1:]] == [f"yandex/{HOME}"]
