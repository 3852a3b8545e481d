"""Figures that would look complete and be wrong, each with its right value."""

import math
from datetime import UTC, datetime, timedelta

import pytest

from gpufleet.filters import Filter
from gpufleet_schemas import Group
from tests.history.story import DAY, HOUR, START

RATE = {"gpu_model": "H100", "per_gpu_hour": 2}
DECEMBER = datetime(2026, 12, 1, tzinfo=UTC)


def pick(rows, *columns):
    return [tuple(row[column] for column in columns) for row in rows]


def watch(site, hours, **troubles):
    """Hourly syncs are three hours apart at most."""
    for _ in range(hours // 3):
        site.sync(3 * HOUR, **troubles)


@pytest.mark.parametrize("desired", [2, None])
@pytest.mark.parametrize("fate", ["gone", "pending"])
def test_a_node_that_is_taken_away_is_down(story, fate, desired):
    site = story.site()
    _, [node, _] = site.add_cluster("train")
    site.change(site.of(Group)[0].id, desired_nodes=desired)
    watch(site, 24)
    if not desired:  # With no desired size, only a failure shows that the node is missed.
        site.change(node, state="failed")
        site.sync(3 * HOUR)
    if fate == "gone":
        del site.records[node]
    else:
        site.change(node, state="provisioning", instance_id=None)
    watch(site, 24 + 3 * bool(desired))
    rows = story.history().report("gpu-hours")
    assert pick(rows, "expected_gpu_hours", "availability", "coverage") == [(768, 0.75, 1)]
    assert rows.notes == []


def test_coverage_weighs_gpus_and_not_clusters(story):
    site = story.site()
    large, _ = site.add_cluster("large", 64)
    for number in range(9):
        site.add_group(site.add_cluster(f"tiny-{number}", 0)[0], "one", 1, "L4", 1 if number else 0)
    site.sync()
    watch(site, 27, unread=[large])
    rows = story.history().report("gpu-hours", START + 3 * HOUR)
    assert pick(rows, "held_gpu_hours", "estimated_gpu_hours", "coverage") == [(8 * 24, 512 * 24, 8 / 520)]
    assert rows.notes[0].startswith("Not observed: large for 1d 0h.")


def test_a_cluster_that_has_never_been_read_leaves_no_coverage_and_is_named(story):
    site, other = story.site(), story.site("gcp")
    site.add_cluster("small", labels={"team": "red"})
    denied, _ = site.add_cluster("denied", 16, labels={"team": "red"})
    other.add_cluster("far", labels={"team": "blue"})
    story.configure(rate=[RATE])
    watch(site, 6, unread=[denied]), watch(other, 6)
    history = story.history()
    rows = history.report("gpu-hours", by="owner")
    assert pick(rows, "owner", "cost", "coverage") == [("blue", 96, None), ("red", 96, None)]
    assert f"The cluster denied in {site.scope} has never been read" in rows.notes[0]
    rows = history.report("gpu-hours", by="cluster")
    assert pick(rows, "cluster", "cost", "coverage") == [
        ("denied", None, None),
        ("far", 96, 1),
        ("small", 96, 1),
    ]
    rows = history.report("gpu-hours", by="owner", wanted=Filter.of({"cloud": "gcp"}))
    assert (pick(rows, "coverage"), rows.notes) == ([(1,)], [])
    assert math.isnan(history.sql("SELECT sum(cost) AS cost FROM report_gpu_hours")[0]["cost"])


def test_a_cluster_that_goes_without_ever_being_read_is_missing_from_its_time_for_good(story):
    site = story.site()
    site.add_cluster("open")
    before = dict(site.records)
    denied, _ = site.add_cluster("denied")
    watch(site, 6, unread=[denied])
    site.records = before
    watch(site, 24)
    story.compact()
    rows = story.history().report("gpu-hours", by="day")
    assert pick(rows, "coverage") == [(None,), (1,)] and "The cluster denied in" in rows.notes[0]


def test_the_only_cluster_is_named_if_it_has_never_been_read(story):
    site = story.site()
    denied, _ = site.add_cluster("denied")
    watch(site, 6, unread=[denied])
    rows = story.history().report("gpu-hours")
    assert set(rows[0].values()) == {None} and "The cluster denied in" in rows.notes[1]


def test_a_scope_that_has_never_been_listed_leaves_no_coverage_and_is_named(story):
    site, denied = story.site(), story.site("gcp")
    site.add_cluster("open"), denied.add_cluster("hidden")
    watch(site, 6), watch(denied, 6, unlisted=True)
    rows = story.history().report("gpu-hours", by="cloud")
    assert pick(rows, "cloud", "held_gpu_hours", "coverage") == [("aws", 48, 1), ("gcp", None, None)]
    assert str(denied.scope) in rows.notes[0]


def test_a_cluster_made_during_an_outage_is_estimated_back_to_its_creation(story):
    site = story.site()
    site.add_cluster("old")
    site.sync()
    site.add_cluster("new", created_at=START + 2 * HOUR)
    site.sync(50 * HOUR)
    watch(site, 24)
    story.configure(rate=[RATE])
    story.compact()

    def new(until=None):
        rows = story.history().report("gpu-hours", until=until, wanted=Filter.of({"cluster": "new"}))
        return pick(rows, "cost", "estimated_cost", "coverage")

    assert new() == [(16 * 24 * 2, 16 * 48 * 2, 1 / 3)]
    assert new(until=START + 12 * HOUR) == [(0, 16 * 10 * 2, 0)]


def test_each_owner_has_the_coverage_of_its_own_time(story):
    site = story.site()
    cluster, _ = site.add_cluster("train", labels={"team": "old"})
    watch(site, 36)
    site.change(cluster, labels={"team": "new"})
    site.sync(3 * HOUR), site.sync(12 * HOUR)
    assert pick(story.history().report("gpu-hours", by="owner"), "owner", "coverage") == [
        ("new", 1 / 12),
        ("old", 1),
    ]


def test_an_hourly_cron_with_the_default_interval_is_estimated_and_named_as_the_cause(story):
    site = story.site(interval=timedelta(minutes=5))
    site.add_cluster("train")
    for _ in range(7):
        site.sync(HOUR)
    story.configure(rate=[RATE])
    rows = story.history().report("gpu-hours")
    assert pick(rows, "cost", "estimated_cost", "coverage") == [(16, 176, 1 / 12)]
    assert "but `interval` is 5m" in rows.notes[1] and 'interval = "1h"' in rows.notes[1]


def test_an_incident_gives_each_month_its_own_hours_for_good(story):
    site = story.site(now=DECEMBER - 9 * HOUR)
    _, [node, _] = site.add_cluster("train")
    site.sync()
    site.flap(node, 1, after=3 * HOUR)
    for hours, december in ((12, 6), (24, 30)):
        watch(site, hours)
        history = story.history()
        lost = [pick(history.report("incidents", month=m), "lost_gpu_hours") for m in ("2026-11", "2026-12")]
        assert lost == [[(8 * 6,)], [(8 * december,)]]
    rows = history.report("incidents", by="month")
    assert pick(rows, "month", "lost_gpu_hours") == [("2026-11", 48), ("2026-12", 240)]
    assert pick(history.report("reliability", by="month"), "incidents") == [(1,), (0,)]


def test_machine_types_and_owners_that_are_added_later_correct_all_of_history(story):
    site = story.site()
    cluster, _ = site.add_cluster("train", 0, labels={"Squad": "ml-old"})
    [node, _] = site.add_group(cluster, "new", 2, None, None, machine_type="p9")
    site.sync()
    site.flap(node, 1)
    site.sync()
    story.compact()
    assert pick(story.history().report("gpu-hours", by="owner"), "owner", "held_gpu_hours") == [(None, None)]

    machines = {"p9": {"gpu_count": 4, "gpu_model": "H100"}}
    story.configure(machine_types=machines, owner_labels="squad", owners={"ml-old": "ml"}, rate=[RATE])
    history = story.history()
    assert pick(history.report("gpu-hours", by="owner"), "owner", "held_gpu_hours", "cost") == [
        ("ml", 16, 32)
    ]
    assert pick(history.report("shortfall", by="owner"), "owner", "shortfall_gpu_hours") == [("ml", 4)]
    assert pick(history.report("incidents", by="owner"), "owner", "lost_gpu_hours") == [("ml", 4)]
    assert {row["owner"] for row in history.find(node)} == {"ml"}
    [(held, _)] = history.at(START)
    assert {(each.owner, each.gpu_count) for each in held.nodes.values()} == {("ml", 4)}
    sql = """SELECT owner, labels['squad'] AS squad, gpu_model, sum(gpu_count * observed_hours) AS hours
        FROM node_hours GROUP BY ALL"""
    assert pick(history.sql(sql), "owner", "squad", "gpu_model", "hours") == [("ml", "ml-old", "H100", 16)]
    assert "counts as 'ml'" in history.report("shortfall", wanted=Filter.of({"owner": "ml-old"})).notes[0]


def test_a_rate_is_understood_as_people_write_it_and_a_price_change_spares_the_past(story):
    site = story.site(now=DECEMBER - 3 * HOUR)
    cluster, _ = site.add_cluster("train", 0)
    site.add_group(cluster, "paid", 1, purchase_option="on_demand")
    watch(site, 9)
    ours = RATE | {"cloud": "Amazon", "purchase_option": "on-demand"}
    rates = [RATE | {"per_gpu_hour": 5}, ours, ours | {"per_gpu_hour": 3, "since": "2026-12"}]
    story.configure(timezone="Europe/Berlin", rate=[*rates, ours | {"gpu_model": "H-100"}])
    rows = story.history().report("gpu-hours", by="month")
    assert pick(rows, "month", "cost", "currency") == [
        ("2026-11", 8 * 2 * 2, "USD"),
        ("2026-12", 8 * 4 * 3, "USD"),
    ]
    assert rows.notes == ["The [[rate]] for 'H-100' fits no GPU; did you mean 'h100'?"]


def test_a_month_before_history_has_no_figures_and_the_default_window_starts_with_history(story):
    site = story.site(now=START + HOUR)
    site.add_cluster("train")
    watch(site, 6)
    story.configure(rate=[RATE])
    history = story.history()
    for name in ("gpu-hours", "shortfall", "reliability"):
        [row] = rows = history.report(name, month="last month")
        assert (
            set(row.values()) <= {None, "USD"} and "History begins at 2027-01-01 01:00 UTC" in rows.notes[0]
        )
    rows = history.report("gpu-hours", START - DAY, by="month")
    assert pick(rows, "cost", "estimated_gpu_hours", "coverage") == [(None, 16 * 24, 0), (96, 16, 0.75)]
    rows = history.report("gpu-hours")
    assert (rows.window.since, rows[0]["coverage"]) == (START + HOUR, 1)


def test_a_sum_over_a_view_cannot_pass_over_what_is_unpriced(story):
    site = story.site()
    site.add_group(site.add_cluster("train")[0], "small", 1, "L4", 1)
    watch(site, 6)
    story.configure(rate=[RATE])
    [row] = story.history().sql("SELECT sum(cost) AS cost, sum(priced_cost) AS priced FROM report_gpu_hours")
    assert math.isnan(row["cost"]) and row["priced"] == 96


def test_costs_are_exact_to_the_cent_and_add_up_however_they_are_split(story):
    site = story.site()
    site.add_group(site.add_cluster("train", 0)[0], "small", 3, gpus=1)
    site.sync(), site.sync()
    story.configure(rate=[RATE | {"per_gpu_hour": 1.005}])  # As a float, this is below 1.005.
    history = story.history()
    assert pick(history.report("gpu-hours"), "cost") == [(3.02,)]
    assert pick(history.report("gpu-hours", by="node"), "cost") == [(1.01,), (1.01,), (1.0,)]


def test_days_follow_the_time_zone_through_a_change_of_the_clocks(story):
    site = story.site(now=datetime(2026, 10, 23, 22, tzinfo=UTC), interval=DAY)
    site.add_cluster("train", 1)
    site.sync(), site.sync(49 * HOUR)
    story.configure(timezone="Europe/Berlin")
    rows = story.history().report("gpu-hours", "2026-10-24", by=["week", "day"])
    assert [tuple(row.values())[:3] for row in rows] == [
        ("2026-10-19", "2026-10-24", 8 * 24),
        ("2026-10-19", "2026-10-25", 8 * 25),
    ]


@pytest.mark.parametrize("is_early", [False, True], ids=["successor comes after", "successor comes first"])
def test_sla_follows_a_node_through_its_successors_and_cites_each_outage(story, is_early):
    site = story.site()
    _, [node, _] = site.add_cluster("train", zone="north-a")
    site.sync()
    machines = [site.records[node].instance_id]
    for _ in range(2):
        site.change(node, state="failed", state_reason="Xid 79")
        site.sync()
        if not is_early:
            del site.records[node]
            site.sync()
        successor = site.add_node(site.of(Group)[0].id)
        site.sync()
        if is_early:
            del site.records[node]
            site.sync()
        node = successor
        machines.append(site.records[node].instance_id)
    watch(site, 6)
    history = story.history()
    worst, best = history.report("sla")
    assert pick([worst, best], "expected_hours", "down_hours", "uptime", "incidents", "coverage") == [
        (12, 4, 8 / 12, 2, 1),
        (12, 0, 1, 0, 1),
    ]
    assert pick([worst], "account", "region", "zone", "instance_ids") == [
        ("account0", "north", "north-a", machines)
    ]
    assert worst["outages"] == [
        f"2027-01-01T01:00:00Z/2027-01-01T03:00:00Z {machines[0]} Xid 79",
        f"2027-01-01T04:00:00Z/2027-01-01T06:00:00Z {machines[1]} Xid 79",
    ]
    assert history.report("sla", below="99.5%") == [worst]
    assert history.report("sla", wanted=Filter.of({"node": machines[2]})) == [worst]


@pytest.mark.parametrize("used", [8, 0])
def test_a_plan_is_one_row_with_its_reserved_gpus_its_idle_part_and_what_that_costs(story, used):
    site, end = story.site(), START + 10 * DAY + 3 * HOUR
    _, nodes = site.add_cluster("train", used, labels={"team": "red"})
    plan = site.reserve("plan", 12, used, machine_type="h100-8", starts_at=START, ends_at=end)
    site.change(site.of(Group)[0].id, capacity_ends_at=end)
    for node in nodes:
        site.change(node, reservation_id=plan)
    watch(site, 6)
    story.configure(rate=[RATE | {"per_gpu_hour": 9}, RATE | {"purchase_option": "reserved"}])
    history, idle = story.history(), 8 * (12 - used)
    for filters in ({}, {"owner": "red"}, {"cluster": "train"}):
        rows = history.report("upcoming", wanted=Filter.of(filters))
        assert pick(rows, "cluster_name", "reservation_name", "gpus", "idle_gpus", "idle_cost") == [
            ("train", "plan", 96, idle, idle * 240 * 2)
        ]
    rows = history.report("reservations")
    assert pick(rows, "reserved_gpu_hours", "unused_gpu_hours", "unused_cost", "ends_at", "coverage") == [
        (96 * 3, idle * 3, idle * 3 * 2, end, 1)
    ]
    assert len(history.report("reservations", wanted=Filter.of({"cluster": "train"}))) == bool(used)
