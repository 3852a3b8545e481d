"""What people are told, and how often."""

from datetime import timedelta

import pytest

from gpufleet import Fleet
from gpufleet.clouds import cloud_names
from gpufleet_schemas.events import RESOLUTIONS
from gpufleet_sim.config_file import write_config
from tests.faults.commands import in_this_process
from tests.support.harness import clouds_with_several_clusters

DAY = timedelta(days=1)
ACCOUNTS = ["111122223333", "444455556666", "777788889999"]


def alerts(harness, syncs=1, minutes=5):
    """The alerts and resolutions of some syncs, which may fail."""
    results = [result for _ in range(syncs) for result in harness.sync_all(minutes)]
    return [event for result in results for event in result.events if event.data.alert_id]


def told(events):
    return [(event.name, event.data.severity) for event in events]


def started(harness_for, cloud, **settings):
    harness = harness_for(cloud, **settings)
    harness.events()
    return harness


@pytest.mark.parametrize("cloud", cloud_names())
def test_the_sync_that_sees_the_rest_of_a_rack_fail_pages(harness_for, world, cloud):
    first, *rest = world.add_cluster(cloud, "rack", 18).nodes
    harness = started(harness_for, cloud)
    world.fail(first)
    assert told(alerts(harness)) == [("cluster.incident", "warning")]
    for node in rest:
        world.fail(node)
    [page] = alerts(harness)
    assert page.data.severity == "critical" and "leaving 18 of 18 down" in page.data.summary
    for node in (first, *rest):
        world.recover(node)
    assert sorted(event.data.alert_severity for event in alerts(harness)) == ["critical", "warning"]


@pytest.mark.parametrize(
    ("nodes", "lost", "share", "severity"),
    [
        (1, 1, None, "warning"),
        (8, 2, None, "critical"),
        (9, 2, None, "warning"),
        (8, 2, 0.5, "warning"),
        (64, 64, None, "critical"),
    ],
)
def test_severity_follows_the_share_of_the_group_that_is_lost(
    harness_for, world, nodes, lost, share, severity
):
    cluster = world.add_cluster("aws", "train", nodes)
    world.add_group(cluster, "other", 30)
    harness = started(harness_for, "aws", **({"critical_share": share} if share else {}))
    for node in cluster.nodes[:lost]:
        world.fail(node)
    assert told(alerts(harness)) == [("cluster.incident", severity)]


def test_nodes_that_have_left_still_count_towards_their_groups_size(harness_for, world):
    cluster = world.add_cluster("aws", "train", 9)
    harness = started(harness_for, "aws")
    del cluster.groups[0].nodes[:2]
    assert told(alerts(harness)) == [("cluster.incident", "warning")]


def test_a_node_that_flaps_for_two_hours_makes_four_messages_and_twelve_incidents(harness_for, world):
    node = world.add_cluster("aws", "train", 32).nodes[0]
    harness, events = started(harness_for, "aws"), []
    for change in (world.fail, world.recover) * 12:
        change(node)
        events += alerts(harness)
    assert alerts(harness, syncs=5) == []
    events += alerts(harness)
    assert [event.name for event in events] == ["cluster.incident", "cluster.incident_resolved"] * 2
    assert "second failure in 7 days" in events[2].data.summary
    assert events[3].data.gpus_affected == 8 and "1 node back" in events[3].data.summary
    recorded = {row["incident_id"] for row in harness.fleet.report("incidents")}
    assert len(recorded) == 12 and recorded == {id for event in events for id in event.data.incident_ids}


@pytest.fixture
def flapping(harness_for, world):
    """The first of eight nodes is ready, and its alert is waiting for it to settle."""
    node = world.add_cluster("aws", "train", 8).nodes[0]
    harness = started(harness_for, "aws")
    for change in (world.fail, world.recover) * 2:
        change(node)
        harness.events()
    return harness


def test_a_flapping_warning_does_not_hide_a_critical_loss(flapping, world):
    world.fail(world.clusters[0].nodes[1])
    flapping.events()
    world.fail(world.clusters[0].nodes[0])
    assert told(alerts(flapping)) == [("cluster.incident", "critical")]


def test_a_flapping_node_does_not_settle_unseen(flapping):
    flapping.weather.inject("denied")
    assert [event.name for event in alerts(flapping, syncs=8)] == ["sync.stale"]


def test_a_flapping_alert_ends_with_its_scope(flapping):
    result = flapping.fleet.retire(str(flapping.fleet.ledger.scopes()[0]))
    assert "cluster.incident_resolved" in [event.name for event in result.events]


def test_an_alert_counts_the_nodes_failures_of_the_last_week(synced, world, cluster):
    summaries = []
    for days in (0, 3, 3, 3, 9):
        synced.events(minutes=days * 24 * 60)
        world.fail(cluster.nodes[0])
        summaries += [event.data.summary for event in alerts(synced)]
        world.recover(cluster.nodes[0])
        assert [event.name for event in alerts(synced)] == ["cluster.incident_resolved"]
    counts = [each.partition("GPUs)")[2].partition(":")[0] for each in summaries]
    assert counts == ["", *(f", {nth} failure in 7 days" for nth in ("second", "third", "third")), ""]


@pytest.mark.parametrize("cloud", clouds_with_several_clusters())
@pytest.mark.parametrize(
    ("nodes", "state", "severity"),
    [(4, "ready", "critical"), (4, "terminating", "info"), (1, "ready", "info")],
)
def test_a_cluster_that_vanishes_with_several_gpu_nodes_is_critical(
    harness_for, world, cloud, nodes, state, severity
):
    cluster = world.add_cluster(cloud, "train", nodes)
    harness = started(harness_for, cloud)
    for each in (cluster, *cluster.nodes):
        each.state = state
    events = harness.events()
    world.clusters.clear()
    events += harness.events() + harness.events()
    assert told(event for event in events if event.name == "cluster.removed") == [
        ("cluster.removed", severity)
    ]


def test_nodes_that_are_stuck_in_maintenance_make_their_group_short(synced, world, cluster):
    for node in cluster.nodes:
        node.state = "maintenance"
    assert alerts(synced, syncs=10, minutes=15) == []
    [short] = alerts(synced, minutes=15)
    assert short.name == "group.short" and "4 nodes stuck in maintenance" in short.data.summary


def test_a_group_with_no_size_is_short_once_much_of_it_is_stuck_in_maintenance(harness_for, world):
    first, *rest = world.add_cluster("gcp", "lone", 4, kind="unclustered").nodes
    harness = started(harness_for, "gcp", maintenance_after="10m", shortfall_after="5m")
    first.state = "maintenance"
    assert alerts(harness, syncs=3, minutes=10) == []
    for node in rest:
        node.state = "maintenance"
    [short] = alerts(harness, syncs=3, minutes=10)
    assert "short of 4 of its 4 nodes" in short.data.summary
    for node in rest:
        world.recover(node)
    assert told(alerts(harness)) == [("group.restored", "info")]


def test_a_long_patch_of_one_node_after_another_is_no_shortfall(synced, world, cluster):
    for node in cluster.nodes:
        node.state = "maintenance"
        assert alerts(synced, syncs=4, minutes=15) == []
        world.recover(node)


@pytest.fixture
def reserved(harness_for, world, cluster):
    cluster.groups[0].purchase_option = "reserved"
    cluster.groups[0].traits["plan_ends_at"] = world.now + 8 * DAY
    harness = started(harness_for, "aws")
    assert alerts(harness, minutes=23 * 60) == []
    [warning] = alerts(harness, minutes=60)
    assert told([warning]) == [("capacity.expiring", "warning")]
    assert warning.data.summary.endswith("ends on 2027-01-09 00:00 UTC; it is used by workers of train")
    return harness


def test_the_end_of_a_reservation_is_warned_of_once_and_resolved_when_it_is_over(reserved):
    assert alerts(reserved, syncs=6, minutes=24 * 60) == []
    assert [event.name for event in alerts(reserved, syncs=2, minutes=24 * 60)] == [
        "capacity.expiry_resolved"
    ]


@pytest.mark.parametrize(("days", "again"), [(30, []), (-1, ["capacity.expiring"])])
def test_a_reservation_whose_end_moves_is_resolved(reserved, cluster, days, again):
    cluster.groups[0].traits["plan_ends_at"] += days * DAY
    assert [event.name for event in alerts(reserved, syncs=2)] == ["capacity.expiry_resolved", *again]


def test_a_clock_a_year_ahead_ends_no_warning(reserved, world):
    world.now += 365 * DAY
    assert alerts(reserved) == []
    world.now -= 365 * DAY
    assert alerts(reserved, syncs=4) == []


@pytest.mark.parametrize("cloud", ["gcp", "oci", "yandex"])
def test_maintenance_is_one_warning_for_a_cluster_until_there_is_an_untold_date(harness_for, world, cloud):
    a, b, c, _ = world.add_cluster(cloud, "train", 4).nodes
    harness, today = started(harness_for, cloud), world.now.replace(minute=0)
    a.maintenance_at, b.maintenance_at = today + DAY, today + 3 * DAY
    [warning] = alerts(harness, syncs=2)
    assert (warning.name, warning.data.due_at) == ("maintenance.scheduled", today + DAY)
    assert warning.data.summary.endswith("GPUs) from 2027-01-02 00:00 UTC to 2027-01-04 00:00 UTC")
    c.maintenance_at = today + 2 * DAY
    assert alerts(harness) == []
    a.maintenance_at = None
    assert [event.data.due_at for event in alerts(harness)] == [None, today + 2 * DAY]
    b.maintenance_at = c.maintenance_at = None
    assert [event.name for event in alerts(harness)] == ["maintenance.resolved"]


def test_clusters_that_fail_alike_share_one_alert_until_the_last_is_read(harness_for, world):
    names = [f"c{number:02}" for number in range(12)]
    for name in names:
        world.add_cluster("aws", name, 1, labels={"team": f"of-{name}"})
    harness = started(harness_for, "aws")
    harness.weather.inject("denied", "ListClusterNodes")
    [alert] = alerts(harness, syncs=6)
    assert (alert.data.clusters, len(alert.data.owners)) == (tuple(names), 12)
    assert alert.data.summary.startswith("Cannot read 12 clusters (c00, c01, c02 and 9 more)")
    harness.weather.faults[0].cluster = "c07"
    assert alerts(harness, syncs=4) == []
    harness.weather.clear()
    [resolution] = alerts(harness)
    assert (resolution.name, resolution.data.alert_id) == ("sync.recovered", alert.data.alert_id)


def test_clusters_that_fail_differently_have_an_alert_each(synced, world):
    world.add_cluster("aws", "tune", 1)
    synced.weather.inject("denied", "ListClusterNodes", cluster="train")
    synced.weather.inject("denied", "DescribeCluster", cluster="tune")
    assert sorted(event.data.cluster_name for event in alerts(synced, syncs=5)) == ["train", "tune"]


def test_an_account_that_cannot_be_entered_is_one_alert_that_reaches_all_its_owners(harness_for, world):
    regions = ["us-east-1", "us-west-2", "eu-west-1"]
    for region in regions:
        world.add_cluster(
            "aws", f"in-{region}", 1, account=ACCOUNTS[1], region=region, labels={"team": region}
        )
    harness = harness_for("aws")
    harness.configure({"accounts": ACCOUNTS[1:], "role": "reader", "regions": regions})
    harness.events()
    harness.weather.inject("denied", "AssumeRole")
    harness.configure()
    events = alerts(harness, syncs=8)
    raised = {event.data.account: event for event in events}
    assert len(events) == 2 and raised[ACCOUNTS[1]].data.owners == tuple(sorted(regions))
    harness.weather.clear()
    assert {event.data.alert_id for event in alerts(harness)} == {event.data.alert_id for event in events}


def test_a_role_that_comes_late_is_one_alert_and_leaves_no_trace_of_closed_regions(harness_for, world):
    world.add_cluster("aws", "train", 1, account=ACCOUNTS[1], region="eu-west-3", kind="eks")
    harness = harness_for("aws", interval="10m")
    harness.configure({"accounts": ACCOUNTS[1:2], "role": "reader", "regions": "all"})
    harness.server.closed_regions = {"ap-southeast-3": "disabled", "me-south-1": "disabled"}
    harness.server.identities.untrusting = {ACCOUNTS[1]}
    assert {result.outcome for result in harness.sync_all()} == {"failed"}
    assert {each.call for each in harness.fleet.check() if each.fatal} == {"AssumeRole"}
    [raised] = alerts(harness, minutes=30)

    harness.server.identities.untrusting = set()
    [ended] = (event for event in harness.events() if event.data.alert_id)
    assert ended.data.alert_id == raised.data.alert_id
    assert ended.data.summary == f"Reads of aws account {ACCOUNTS[1]} no longer fail"
    status = harness.fleet.status()
    assert (status.ready_gpus, status.blind_spots, [s for s in status.scopes if s.stale]) == (8, [], [])
    world.now += timedelta(minutes=1)
    report = harness.fleet.report("gpu-hours")
    assert report[0]["coverage"] is not None and "me-south-1" not in str(report.notes)

    harness.server.closed_regions = {}
    harness.events(minutes=60)
    assert len(harness.fleet.status().scopes) == len(status.scopes) + 2


@pytest.fixture
def two_regions(harness_for, world):
    """The second region has an open incident."""
    world.add_cluster("aws", "train", 1)
    cluster = world.add_cluster("aws", "tune", 32, region="us-west-2")
    harness = harness_for("aws")
    harness.configure({"regions": ["us-east-1", "us-west-2"]})
    harness.events()
    world.fail(cluster.nodes[0])
    harness.events()
    return harness


def test_a_scope_that_leaves_the_config_takes_its_alerts_along_and_keeps_its_records(two_regions):
    two_regions.configure({"regions": ["us-east-1"]})
    [ended] = alerts(two_regions, syncs=2)
    assert ended.name == RESOLUTIONS["cluster.incident"] and "no longer synced" in ended.data.summary
    assert len(two_regions.fleet.nodes(cluster="tune")) == 32
    two_regions.configure({"regions": ["us-east-1", "us-west-2"]})
    [again] = alerts(two_regions, syncs=2)
    assert again.name == "cluster.incident" and len(again.data.incidents) == 1


def test_another_config_on_the_store_ends_no_alert(two_regions, world):
    (folder := two_regions.folder / "stray").mkdir()
    source = two_regions.sources[0] | {"regions": ["us-east-1"]}
    path = write_config(folder, [source], store=two_regions.fleet.config.store)
    assert [result.events for result in Fleet.load(path, clock=world.clock).sync()] == [()]


def test_open_alerts_are_listed_worst_first_and_filtered(two_regions, world):
    world.fail(world.clusters[0].nodes[0])
    alerts(two_regions, syncs=7)
    fleet = two_regions.fleet
    fleet.silence("1h", "known", cluster="tune")
    rows = [(row.name, row.clusters, row.silenced, row.stale) for row in fleet.alerts()]
    assert rows == [
        ("group.short", ("train",), False, False),
        ("cluster.incident", ("tune",), True, False),
        ("cluster.incident", ("train",), False, False),
    ]
    assert [len(fleet.alerts(**each)) for each in ({"cluster": "tr*"}, {"region": "us-west-2"})] == [2, 1]


def test_no_open_alert_is_no_good_news_when_nothing_has_synced_lately(synced):
    done = in_this_process(synced, "alerts")
    assert done.returncode == 1 and "alerts may be missing: aws/111122223333/us-east-1" in done.stderr


def test_the_alerts_table_has_each_alert_once_before_and_after_compaction(synced, world, cluster):
    for change, node in ((world.fail, 0), (world.recover, 0), (world.fail, 1)):
        change(cluster.nodes[node])
        synced.events()
        synced.fleet.compact()
    world.recover(cluster.nodes[1])
    world.fail(cluster.nodes[2])
    synced.events()
    query = "SELECT cluster_name, minute(raised_at) AS a, minute(resolved_at) AS b FROM alerts ORDER BY a"
    for _ in range(2):
        rows = [tuple(row.values()) for row in synced.fleet.sql(query)]
        assert rows == [("train", 10, 15), ("train", 20, 25), ("train", 25, None)]
        synced.fleet.compact()
