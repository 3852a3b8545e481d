"""What becomes of reservations, and who is warned of their end."""

from dataclasses import replace
from datetime import timedelta

import pytest

from gpufleet.model.observation import Observation
from gpufleet.model.snapshot import packed
from gpufleet.support.failures import Denied
from gpufleet_schemas import Reservation
from tests.reconcile.scene import PLACE, START, Scene, cluster, events_of, seen, unlisted

DAY = timedelta(days=1)
END = START + 3 * DAY
NO = Denied("no")


def reservation(id="r", **fields):
    usual = {"kind": "capacity_block", "state": "active", "gpus_per_node": 8, "reserved_nodes": 4}
    return Reservation(id=id, native_id=id, **PLACE | usual | fields)


def told(*clusters, **answers):
    return replace(seen(*clusters), reservations=answers)


def user(id, owner, ends_at=END, uses="r", machine_type=None):
    """A cluster of one node, whose group's capacity ends."""

    def changed(record, **fields):
        return packed(record.record().model_copy(update=fields))

    held = cluster(f"{id}1", 1, id=id)
    return replace(
        held,
        cluster=changed(held.cluster, owner=owner),
        groups={"g": changed(held.groups["g"], capacity_ends_at=ends_at, machine_type=machine_type)},
        nodes={key: changed(node, reservation_id=uses, owner=owner) for key, node in held.nodes.items()},
    )


def outcome(scene, found, minutes=5):
    return [f"{e.name} {e.subject} {e.data.cause}" for e in events_of(scene.sync(found, minutes))]


R, S = reservation(), reservation("s")


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (told(a=[R]), told(a=[R]), []),
        (told(a=[R]), told(a=[reservation(gpus_per_node=8.0)]), []),
        (told(a=[]), told(a=[R]), ["reservation.added r cloud"]),
        (told(a=NO), told(a=[R]), ["reservation.added r config"]),
        (told(), told(a=[R]), ["reservation.added r config"]),
        (told(a=[R]), told(a=[reservation(used_nodes=1)]), ["reservation.changed r cloud"]),
        (told(a=[R]), told(a=[reservation(owner="new")]), ["reservation.changed r config"]),
        (told(a=[R]), told(a=[reservation(gpus_per_node=4)]), ["reservation.changed r enrichment"]),
        (told(a=[R]), told(a=[]), ["reservation.removed r cloud"]),
        (told(a=[R]), told(), ["reservation.removed r config"]),
        (told(a=[R]), Observation(is_retirement=True), ["reservation.removed r config"]),
        (told(a=[R]), told(a=NO), []),
        (told(a=[R]), unlisted(), []),
        (told(a=[R], b=[S]), told(a=NO, b=[]), ["reservation.removed s cloud"]),
        (told(a=[R], b=[]), told(a=[], b=[R]), []),
    ],
)
def test_the_events_of_a_second_read(first, second, expected):
    scene = Scene()
    assert outcome(scene, first) == ["sync.baseline aws/111122223333/us-east-1 cloud"]
    assert outcome(scene, second) == expected


def test_an_unread_reservation_is_stale_and_its_time_is_a_gap():
    scene = Scene()
    scene.sync(told(a=[R], b=[S]))
    for _ in range(4):
        assert scene.sync(told(a=NO, b=[S])).change_set is None
    assert [scene.head.is_stale(scene.now, id) for id in "rs"] == [True, False]
    [gap] = scene.sync(told(a=[R], b=[S])).change_set.gaps
    assert (gap.cluster_id, gap.start, gap.end) == ("r", START + timedelta(minutes=10), scene.now)


def test_a_scope_with_only_a_reservation_is_not_idle():
    assert [Scene().sync(told(a=each)).head.reads.ever_held_clusters for each in ([R], [])] == [True, False]


def test_it_ends_at_its_end_whatever_the_cloud_says_but_not_by_a_clock_that_has_leapt():
    for minutes, names in ((5, ["reservation.changed", "capacity.expiry_resolved"]), (365 * 24 * 60, [])):
        scene, found = Scene(), told(a=[reservation(ends_at=START + timedelta(minutes=13))])
        scene.sync(found)
        scene.head = replace(scene.head, clock=replace(scene.head.clock, leap=None))
        assert scene.events(found) == []
        assert [event.name for event in events_of(scene.sync(found, minutes))] == names


def warnings(commit):
    return [event for event in events_of(commit) if event.data.alert_id]


def test_one_warning_reaches_the_owners_of_a_reservation_and_of_its_groups():
    scene, ours = Scene(), reservation(ends_at=END, owner="finance", machine_type="p5")
    early, unnamed = END - timedelta(minutes=30), user("d", "robots", uses=None, machine_type="p5")
    users = [user("b", "vision", early), user("c", "speech", None), unnamed]
    [warning] = warnings(scene.sync(told(*users, a=[ours])))
    data = warning.data
    assert (warning.name, warning.subject, data.record, data.reservation) == (
        "capacity.expiring",
        "r",
        None,
        ours,
    )
    assert (data.clusters, data.owners) == (("b", "c", "d"), ("finance", "robots", "speech", "vision"))
    assert (data.due_at, data.gpus_affected) == (END, 32)
    assert warnings(scene.sync(told(*users, a=NO))) == warnings(scene.sync(told(*users, a=[ours]))) == []
    extended = [user(id, "robots", END + 30 * DAY) for id in "bcd"]
    [over] = warnings(scene.sync(told(*extended, a=[reservation(ends_at=END + 30 * DAY)])))
    assert (over.data.alert_id, over.data.owners) == (data.alert_id, data.owners)
    assert "now ends on 2027-02-03" in over.data.summary


def test_a_group_that_ends_with_something_else_has_its_own_warning():
    others = user("b", "vision", END - DAY), user("c", "speech", uses="s")
    commit = Scene().sync(told(*others, a=[reservation(ends_at=END)]))
    assert [event.subject for event in warnings(commit)] == ["r", "b/g", "c/g"]


def test_a_groups_open_warning_is_not_doubled_and_passes_to_the_reservation_when_the_group_goes():
    scene, held, ours = Scene(), user("b", "vision"), reservation(ends_at=END)
    assert [event.subject for event in warnings(scene.sync(told(held, a=NO)))] == ["b/g"]
    assert warnings(scene.sync(told(held, a=[ours]))) == []
    commit = scene.sync(replace(told(a=[ours]), dead={"b"}))
    assert [(e.name, e.subject) for e in warnings(commit)] == [
        ("capacity.expiry_resolved", "b/g"),
        ("capacity.expiring", "r"),
    ]
    assert scene.events(told(a=[])) == ["reservation.removed r", "capacity.expiry_resolved r"]


@pytest.mark.parametrize(("first", "subject"), [("answers", "r"), ("is denied", "b/g")])
def test_a_group_that_ends_a_little_before_its_reservation_makes_no_second_warning(first, subject):
    scene, end = Scene(), START + 7 * DAY + timedelta(minutes=25)
    held = user("b", "vision", end - timedelta(minutes=30))
    found = told(held, a=[reservation(ends_at=end)])
    events = warnings(scene.sync(found if first == "answers" else told(held, a=NO)))
    scene.head = replace(scene.head, clock=replace(scene.head.clock, leap=None))
    scene.now = end - timedelta(hours=1)
    scene.head = replace(scene.head, time=scene.now)
    events += (event for _ in range(13) for event in warnings(scene.sync(found)))
    assert [(e.name, e.subject) for e in events] == [
        ("capacity.expiring", subject),
        ("capacity.expiry_resolved", subject),
    ]
