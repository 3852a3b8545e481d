"""Random histories with gaps, late scopes, lost races and compactions that crash, against brute force."""

import os
import random
from typing import get_args

import pytest

from gpufleet.sync.commit import write_commit
from gpufleet_schemas import Cluster, Group, Node
from gpufleet_schemas.records import NodeState
from tests.history.oracle import Oracle, is_observed, known_at
from tests.history.story import DAY, HOUR, START

HISTORIES = int(os.environ.get("GPUFLEET_RANDOM_HISTORIES", "2"))
DIMENSIONS = ["cloud", "account", "region", "cluster", "group", "gpu_model", "owner", "label:team", "day"]
MACHINES = [("H100", 8), ("L4", 1 / 3), (None, 0), (None, None)]


def change_something(site, chance):
    pick, cluster = chance.choice, chance.choice(site.of(Cluster))
    group, node = pick(site.of(Group)), pick(site.of(Node) or [None])
    labels = pick([{}, {"team": "red"}, {"team": "blue"}])
    what = pick(["state"] * 6 + ["replace", "label", "remove", "add", "want", "relabel", "group", "cluster"])
    if node and what == "state":
        site.change(node.id, state=pick(["ready"] * 8 + ["failed"] * 5 + list(get_args(NodeState))))
    elif node and what == "replace":
        site.change(node.id, state="provisioning", instance_id=pick([None, f"i-{next(site.serials)}"]))
        site.sync()
    elif node and what == "label":
        site.change(node.id, labels=labels)
    elif node and what == "remove":
        del site.records[node.id]
    elif what == "add":
        site.add_node(group.id, pick(["ready", "provisioning"]))
    elif what == "want":
        ends_at = pick([None, None, site.now + 5 * HOUR])
        site.change(group.id, desired_nodes=pick([None, 0, 2, 4]), capacity_ends_at=ends_at)
    elif what == "relabel":
        site.change(cluster.id, labels=labels, state=pick(["ready", "ready", "provisioning"]))
    elif what == "group":
        site.add_group(cluster.id, f"group-{next(site.serials)}", 2, *pick(MACHINES))
    elif len(site.of(Cluster)) < 3:
        site.add_cluster(f"cluster-{next(site.serials)}", pick([0, 2]), labels=labels)
    else:
        kept = (r for r in site.records.values() if cluster.id not in (r.id, getattr(r, "cluster_id", None)))
        site.records = {record.id: record for record in kept}


def live(story, chance):
    """Each scope has its own clock, so one often commits to days that are already compacted."""
    for cloud in ("aws", "gcp"):
        site = story.site(cloud, now=START + HOUR * chance.choice([0, 5, 30]))
        site.add_cluster("first", 3, labels={"team": "green"})
    for _ in range(70):
        site = chance.choice(story.sites)
        loser = site.prepare() if chance.random() < 0.1 else None
        for _ in range(chance.randrange(3)):
            change_something(site, chance)
        site.interval = HOUR * chance.choice([1, 1, 1, 2])
        unread = [id for id in known_at(site, site.now) if chance.random() < 0.15]
        wait = HOUR * chance.choice([0, 1, 1, 1, 1, 2, 3, 4, 7, 24 if chance.random() < 0.5 else 1])
        site.sync(wait, unread=unread, unlisted=chance.random() < 0.05)
        if loser:
            write_commit(story.ledger, *loser, bus=None)
        if chance.random() < 0.06:
            story.crash_compacting(
                chance.choice([chance.randrange(20), 1000]), seconds=chance.choice([0, 99])
            )


def check_reports(story, chance, earliest=START - 30 * HOUR):
    span = (story.now - earliest) // HOUR
    since = earliest + HOUR * chance.randrange(span * 2 // 3)
    until = since + HOUR * chance.randrange(1, span + 30)
    by = chance.sample(DIMENSIONS, chance.choice([0, 1, 1, 2, 3]))
    oracle, history = Oracle(story, since, until, by), story.history()
    for name in ("gpu-hours", "shortfall", "reliability"):
        rows = [list(row.values()) for row in history.report(name, since, until, by)]
        expected = {key: pytest.approx(row) for key, row in oracle.report(name).items()}
        assert {tuple(row[: len(by)]): row[len(by) :] for row in rows} == expected, (name, since, until, by)
        assert len(rows) == len(expected)
    incidents = history.report("incidents", since, until, by)
    assert {row["incident_id"]: row["lost_gpu_hours"] for row in incidents} == pytest.approx(oracle.lost)


def check_a_moment(story, chance):
    time = START + HOUR * chance.randrange((story.now - START) // HOUR) + chance.choice([0, 0.5]) * HOUR
    views = story.history().at(time)
    known = {id: record for site in story.sites for id, record in known_at(site, time).items()}
    assert {row.id: row.record() for rows, _ in views for row in rows} == known
    for site in story.sites:
        if time + 6 * HOUR < site.now:  # nearer its last sync, a failed read or a late one also counts
            stale = {
                rows.cluster.id: stale for rows, stale in views if rows.cluster.id in known_at(site, time)
            }
            assert stale == {id: not is_observed(site, id, time) for id in stale}


@pytest.mark.parametrize("seed", range(HISTORIES))
def test_every_answer_equals_brute_force_and_the_tables_equal_a_rebuild(story, seed):
    chance = random.Random(seed)
    live(story, chance)
    for compacted in (False, True):
        if compacted:
            assert story.compact().outcome == "current"
        check_reports(story, chance)
        for _ in range(2):
            check_a_moment(story, chance)
    events = story.history(story.now + DAY).sql("SELECT id FROM events ORDER BY scope, sequence")
    assert [row["id"] for row in events] == [event.id for site in story.sites for event in site.events]
    assert story.files() == story.rebuilt_files()

    story.configure(retention="2d")
    story.compact()
    if chance.random() < 0.5:
        story.compact(rebuild=True)
    check_reports(story, chance, earliest=story.now.replace(hour=0) - 2 * DAY)
