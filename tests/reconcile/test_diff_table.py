"""Which differences between a stored line and a fresh one are changes."""

import json

import pytest

from gpufleet.model.snapshot import packed, parse_line
from gpufleet_schemas import Node
from tests.reconcile.scene import Scene, cluster, events_of, node, seen

DETAILS = {"cloud": "aws", "threads_per_core": 1}
DISK = {"ebs_volume_config": {"volume_size_in_gb": 500}}
# What the stored line says, what the cloud says now, and the changes. A stored line has only these details.
CASES = {
    "nothing": ({}, {}, {}),
    "a column": ({"zone": "a"}, {"zone": "b"}, {"zone": ("a", "b")}),
    "a value is learned": ({}, {"zone": "b"}, {"zone": (None, "b")}),
    "a label comes": ({}, {"labels": {"x": "1"}}, {"labels.x": (None, "1")}),
    "a label goes": ({"labels": {"x": "1"}}, {}, {"labels.x": ("1", None)}),
    "the order of labels": ({"labels": {"y": "2", "x": "1"}}, {"labels": {"x": "1", "y": "2"}}, {}),
    "a time's zone": ({"launched_at": "2027-01-01T01:00+01:00"}, {"launched_at": "2027-01-01T00:00Z"}, {}),
    "a time": (
        {"launched_at": "2027-01-01T00:00:00Z"},
        {"launched_at": "2027-01-02T00:00:00Z"},
        {"launched_at": ("2027-01-01T00:00:00Z", "2027-01-02T00:00:00Z")},
    ),
    "a list is one change": ({"pending": ["x"]}, {"pending": ["x", "y"]}, {"pending": (["x"], ["x", "y"])}),
    "a detail": (
        {"details": DETAILS},
        {"details": DETAILS | {"threads_per_core": 2}},
        {"details.threads_per_core": (1, 2)},
    ),
    "a field that the line predates": ({"details": {"cloud": "aws"}}, {"details": DETAILS}, {}),
    "such a field inside a list": (
        {"details": DETAILS | {"instance_storage_configs": [{}]}},
        {"details": DETAILS | {"instance_storage_configs": [DISK]}},
        {},
    ),
    "a field that is no longer known": ({"retired_field": 1}, {}, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_changes(case):
    stored, fresh, expected = CASES[case]
    fields = node("a").model_dump(mode="json")
    before, after = cluster("a"), cluster("a")
    line = json.dumps(fields | stored).encode()
    before.nodes["a"], after.nodes["a"] = parse_line(line), packed(Node.model_validate(fields | fresh))
    scene = Scene()
    scene.sync(seen(before))
    commit = scene.sync(seen(after))
    assert {
        path: (change.before, change.after)
        for e in events_of(commit)
        for path, change in e.data.changes.items()
    } == expected
    # A snapshot moves only with an event.
    assert (commit.snapshot["c"].nodes["a"].line != line) == commit.snapshot_is_new == bool(expected)


def test_parents_arrive_before_their_children_and_leave_after_them():
    scene = Scene()
    scene.sync(seen(cluster("a")))
    assert scene.events(seen(cluster("x", id="d"), dead=["c"])) == [
        *("cluster.added d", "group.added d/g", "node.removed a"),
        *("node.added x", "group.removed c/g", "cluster.removed c"),
    ]
