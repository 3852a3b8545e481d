"""Random histories with gaps, late scopes, lost races and compactions that crash, against brute force."""

import os
import random
from fractions import Fraction
from math import floor
from typing import get_args

import pytest

from gpufleet.filters import Filter
from gpufleet.history.reports.question import DIMENSIONS
from gpufleet.sync.commit import write_commit
from gpufleet_schemas import Cluster, Group, Node
from gpufleet_schemas.records import NodeState
from tests.history.oracle import Oracle, is_observed, known_at
from tests.history.story import DAY, HOUR, START

HISTORIES = int(os.environ.get("GPUFLEET_RANDOM_HISTORIES", "2"))
QUESTIONS = int(os.environ.get("GPUFLEET_RANDOM_QUESTIONS", "1"))
LABELS = [{}, {"team": "red"}, {"TEAM ": " blue", "squad": "one"}, {"team": ""}]
FILTERS = {
    "cloud": ["aws", "g*"],
    "region": ["NORTH"],
    "kind": ["eks"],
    "cluster": ["first", "cluster-[!1]*"],
    "group": ["workers", ["group-*", "x"]],
    "state": ["ready", "failed"],
    "gpu_model": ["h100", "B2?0"],
    "owner": ["red", "green", "one"],
    "label": [{"team": "blue"}, {"Squad": "*"}],
}
LENSES = [
    {},
    {"timezone": "Asia/Tokyo", "owners": {"blue": "red"}},
    {
        "timezone": "America/New_York",
        "owner_labels": ["Squad", "team"],
        "machine_types": {"none-none": {"gpu_count": 4, "gpu_model": "B200"}},
    },
]
RATES = [
    {"gpu_model": "H100", "per_gpu_hour": 2.3456},
    {"gpu_model": "H100", "per_gpu_hour": 3.0001, "since": "2027-01-02 07:00"},
    {"gpu_model": "H100", "per_gpu_hour": 1.005, "cloud": "gcp", "until": "2027-01-04"},
    {"gpu_model": "L4", "per_gpu_hour": 0.7, "purchase_option": "reserved"},
]
MACHINES = [("H100", 8), ("L4", 1 / 3), (None, 0), (None, None)]


def change_something(site, chance):
    pick, cluster = chance.choice, chance.choice(site.of(Cluster))
    group, node = pick(site.of(Group)), pick(site.of(Node) or [None])
    labels = pick(LABELS)
    what = pick(
        ["state"] * 6 + ["remove", "add", "cluster"] * 2 + ["replace", "label", "want", "relabel", "group"]
    )
    if chance.random() < 0.1:
        site.change(pick([*site.reservations]), used_nodes=pick([0, 2, 5]), labels=labels)
    if node and what == "state":
        site.change(node.id, state=pick(["ready"] * 8 + ["failed"] * 5 + list(get_args(NodeState))))
    elif node and what == "replace":
        site.change(node.id, state="provisioning", instance_id=pick([None, f"i-{next(site.serials)}"]))
        site.sync(unread=site.records.keys() - known_at(site, site.now).keys())
    elif node and what == "label":
        site.change(node.id, labels=labels)
    elif node and what == "remove":
        del site.records[node.id]
    elif what == "add":
        site.change(site.add_node(group.id, pick(["ready", "provisioning"])), zone=pick([None, "b"]))
    elif what == "want":
        ends_at = pick([None, None, site.now + 5 * HOUR])
        site.change(group.id, desired_nodes=pick([None, 0, 2, 4]), capacity_ends_at=ends_at)
    elif what == "relabel":
        site.change(cluster.id, labels=labels, state=pick(["ready", "ready", "provisioning"]))
    elif what == "group":
        site.add_group(
            cluster.id,
            f"group-{next(site.serials)}",
            2,
            *pick(MACHINES),
            purchase_option=pick([None, "reserved"]),
        )
    elif len(site.of(Cluster)) < 3:
        created_at = pick([None, site.now - 9 * HOUR, site.now + 2 * HOUR])
        fields = {"labels": labels, "created_at": created_at, "kind": pick(["hyperpod", "eks"]), "zone": "a"}
        site.add_cluster(f"cluster-{next(site.serials)}", pick([0, 2]), **fields)
    elif cluster.id in known_at(site, site.now):
        kept = (r for r in site.records.values() if cluster.id not in (r.id, getattr(r, "cluster_id", None)))
        site.records = {record.id: record for record in kept}


def live(story, chance):
    """Each scope has its own clock, so one often commits to days that are already compacted."""
    for cloud in ("aws", "gcp"):
        site = story.site(cloud, now=START + HOUR * chance.choice([0, 5, 30]))
        site.add_cluster(
            "first", 3, labels={"team": "green"}, created_at=chance.choice([None, START - 9 * HOUR])
        )
        for ends_at in (None, site.now + 70 * HOUR):
            site.reserve("plan", 4, starts_at=site.now + 30 * HOUR, ends_at=ends_at)
    for _ in range(70):
        site = chance.choice(story.sites)
        loser = site.prepare() if chance.random() < 0.1 else None
        for _ in range(chance.randrange(3)):
            change_something(site, chance)
        site.interval = HOUR * chance.choice([1, 1, 1, 2])
        unread = [id for id in known_at(site, site.now) if chance.random() < 0.15]
        new = [cluster.id for cluster in site.of(Cluster) if cluster.id not in known_at(site, site.now)]
        unread += [id for id in new if chance.random() < 0.6]
        wait = HOUR * chance.choice([bool(new), 1, 1, 1, 1, 2, 3, 4, 7, 24 if chance.random() < 0.5 else 1])
        site.sync(wait, unread=unread, unlisted=chance.random() < 0.05)
        if loser:
            write_commit(story.ledger, *loser, bus=None)
        if chance.random() < 0.06:
            story.crash_compacting(
                chance.choice([chance.randrange(20), 1000]), seconds=chance.choice([0, 99])
            )


def pick_filters(story, chance):
    node = chance.choice(
        [r for seen in story.sites[0].seen for r in seen.records.values() if isinstance(r, Node)]
    )
    choices = FILTERS | {"node": [node.id, node.hostname.upper(), "10.0.0.1?"]}
    return {
        name: chance.choice(choices[name]) for name in chance.sample([*choices], chance.choice([0, 0, 1, 2]))
    }


def assert_rows(rows, by, expected, *more_keys):
    found = {(*list(row.values())[: len(by)], *(row[key] for key in more_keys)): row for row in rows}
    assert (len(rows), found.keys()) == (len(expected), expected.keys())
    for key, figures in expected.items():
        for name, value in figures.items():
            # A row's cost is less than a cent from the exact one.
            near = pytest.approx(value and float(value), **{"abs": 0.00999} if name.endswith("cost") else {})
            assert found[key][name] == near, (key, name)


def check_reports(story, chance, earliest=START - 30 * HOUR):
    span = (story.now - earliest) // HOUR
    since = earliest + HOUR * chance.randrange(span * 2 // 3)
    until = since + HOUR * chance.randrange(1, span + 30)
    by = chance.sample([*DIMENSIONS, "label:Team"], chance.choice([0, 1, 1, 2, 3]))
    filters = pick_filters(story, chance)
    story.configure(retention=story.settings.retention, rate=RATES, **chance.choice(LENSES))
    oracle, history = Oracle(story, since, until, by, **filters), story.history()
    print(since, until, by, filters, story.settings)

    def report(name):
        return history.report(name, since, until, by, wanted=Filter.of(filters))

    assert_rows(rows := report("gpu-hours"), by, expected := oracle.gpu_hours())
    cents = 100 * sum(row["priced_cost"] or 0 for row in expected.values())
    assert sum(round(100 * (row["priced_cost"] or 0)) for row in rows) == floor(cents + Fraction(1, 2))
    assert_rows(report("shortfall"), by, oracle.shortfall())
    assert_rows(report("reliability"), by, oracle.reliability())
    lost = {key: {"lost_gpu_hours": hours} for key, hours in oracle.incidents().items()}
    assert_rows(report("incidents"), by, lost, "incident_id")
    assert_rows(report("repeat-offenders"), by, oracle.repeat_offenders(), "node_id")
    if {"cluster", "group", "node"}.isdisjoint([*by, *filters]):
        assert_rows(report("reservations"), by, oracle.reservations(), "reservation_id")
    filters = {name: value for name, value in filters.items() if name not in ("node", "state")}
    expected, lines = Oracle(story, since, until, by, **filters).sla()
    rows = [row | {"line": lines.get(row["node_id"], row["node_id"])} for row in report("sla")]
    assert_rows([row for row in rows if row["coverage"] is not None], by, expected, "line")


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
        for _ in range(QUESTIONS):
            check_reports(story, chance)
        story.configure()
        for _ in range(2):
            check_a_moment(story, chance)
    events = story.history(story.now + DAY).sql("SELECT id FROM events ORDER BY scope, sequence")
    assert [row["id"] for row in events] == [event.id for site in story.sites for event in site.events]
    assert story.files() == story.rebuilt_files()

    story.configure(retention="2d")
    story.compact()
    if chance.random() < 0.5:
        story.compact(rebuild=True)
    for _ in range(QUESTIONS):
        check_reports(story, chance, earliest=story.now.replace(hour=0) - 2 * DAY)
