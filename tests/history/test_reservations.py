"""Reservations in the store: the tables, the past, a large head, and a repair."""

from datetime import timedelta

import pytest

from gpufleet.config import parse_config
from gpufleet.repair import repair
from gpufleet.store.chain import ChainReader
from gpufleet.store.layout import head_key
from tests.history.story import DAY, HOUR, START


@pytest.fixture
def site(story):
    """`old` is there from the start, and `new` from 01:00 to 07:00. Neither is read from 02:00 to 06:00."""
    site = story.site()
    old = site.reserve("old", 4, 1, ends_at=START + 2 * DAY)
    site.sync()
    new = site.reserve("new", 2)
    site.sync()
    for _ in range(4):
        site.sync(unread_reservations=True)
    site.change(old, used_nodes=3)
    site.sync()
    del site.reservations[new]
    site.sync()
    return site


def rows(story, sql, now=None):
    return [tuple(row.values()) for row in story.history(now).sql(sql)]


def test_the_tables_tell_unobserved_time_from_idle_time(story, site):
    versions = "SELECT name, used_nodes, event, hour(valid_from), hour(valid_to) FROM reservation_history"
    gaps = """SELECT DISTINCT name, hour(started_at), hour(ended_at)
        FROM gaps g JOIN reservation_history r ON r.id = g.cluster_id"""
    for _ in ("before compaction", "after it"):
        assert sorted(rows(story, versions)) == [
            ("new", 0, "reservation.added", 1, 7),
            ("old", 1, "sync.baseline", 0, 6),
            ("old", 3, "reservation.changed", 6, 0),
        ]
        assert sorted(rows(story, gaps)) == [("new", 2, 6), ("old", 2, 6)]
        assert rows(story, "SELECT name, state, stale FROM reservations") == [("old", "active", False)]
        story.compact()
    later = START + 2 * DAY
    assert rows(story, "SELECT state, stale FROM reservations", later) == [("ended", True)]
    assert ("old", 8, None) in rows(story, gaps, later)


def test_a_reservation_outlives_the_retention_of_its_events(story, site):
    story.configure(retention="1d")
    site.interval = DAY
    for _ in range(5):
        site.sync(DAY)
        story.compact()
    story.compact(rebuild=True)
    assert rows(story, "SELECT name, used_nodes, state FROM reservations") == [("old", 3, "ended")]


def held_at(story, site, hours):
    head = story.ledger.head(site.scope).head
    reservations = ChainReader(story.ledger, head).contents_at(START + hours * HOUR).reservations
    return {each.name: each.used_nodes for each in reservations.values()}


def test_the_past_is_replayed_where_its_snapshot_is_gone(story, site):
    story.ledger.objects.delete(story.stored("snapshots/")[1:-1])
    assert [held_at(story, site, hours) for hours in (0.5, 3, 6, 7)] == [
        {"old": 1},
        {"old": 1, "new": 0},
        {"old": 3, "new": 0},
        {"old": 3},
    ]


@pytest.mark.parametrize(
    ("kind", "place"),
    [
        ("heads", 0),
        ("overflow", -1),
        ("snapshots", 0),
        ("snapshots", -1),
        *(("changes", n) for n in (0, 1, 2, 3)),
    ],
)
def test_many_keep_the_head_small_and_any_one_lost_object_is_mended(story, site, kind, place):
    for number in range(100):
        site.reserve(f"more-{number}", 1)
    site.sync()
    before, past = story.ledger.head(site.scope).head, [held_at(story, site, hours) for hours in range(9)]
    assert len(story.ledger.objects.get(head_key(site.scope)).body) < 3000
    story.ledger.objects.delete([story.stored(f"{kind}/")[place]])
    config = parse_config({"interval": "1h"}, story.folder)
    faults = repair(story.ledger, config, site.now + timedelta(seconds=1), apply=True)
    assert faults and all(fault.mended for fault in faults)
    after = story.ledger.head(site.scope).head
    assert after.known_reservations == before.known_reservations
    assert [alert.alert_id for alert in after.health.alerts] == [before.health.alerts[0].alert_id]
    assert [held_at(story, site, hours) for hours in range(9)] == past
    assert rows(story, "SELECT count(*) FROM reservations WHERE NOT stale") == [(101,)]
    assert site.sync(unread_reservations=True).events == []
    assert rows(story, "SELECT count(*) FROM reservations WHERE stale") == [(101,)]
    site.reservations.popitem()
    assert [event.name for event in site.sync().events] == ["reservation.removed"]
