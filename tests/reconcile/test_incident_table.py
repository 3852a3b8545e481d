"""Each story is a cluster read every five minutes, and the incidents that it must leave."""

import pytest

from tests.reconcile.scene import START, Scene, cluster, events_of, seen

# A read is its nodes, and after `|` the group's desired size (default 2) and the cluster's state.
STORIES = {
    "a node fails": (["a b", "a:failed b"], ["reported a at 10, open"]),
    "it recovers": (["a b", "a:failed b", "a b"], ["reported a at 10, repaired in 5"]),
    "it fails twice": (
        ["a b", "a:failed b", "a b", "a:failed b"],
        ["reported a at 10, repaired in 5", "reported a at 20, open"],
    ),
    "it fails in maintenance": (["a b", "a:maintenance b", "a:failed b"], ["reported a at 15, open"]),
    "a spot node fails": (["a+spot b", "a:failed+spot b"], ["reported a at 10, open"]),
    "a node fails before it was ever ready": (["a:provisioning b", "a:failed b"], ["found a at 10, open"]),
    "it is failed at the first sync": (["a:failed b", "a b"], ["found a at 5, ended at 10"]),
    "it arrives failed": (["b|1", "a:failed b"], ["found a at 10, open"]),
    "a successor arrives failed": (["a b", "b", "b x:failed"], ["inferred a at 10, open by x@x"]),
    "it goes back to provisioning": (
        ["a b", "a:provisioning b", "a:provisioning b", "a b"],
        ["inferred a at 10, repaired in 10"],
    ),
    "a spot node does": (["a+spot b", "a:provisioning+spot b"], []),
    "it restarts after maintenance": (["a b", "a:maintenance b", "a:provisioning b", "a@x b"], []),
    "it starts after a stop": (["a b", "a:stopped b", "a:provisioning b", "a b"], []),
    "it is stopped, and soon gone": (["a b", "a:stopped b", "b"], ["inferred a at 15, open"]),
    "it is stopped, and deleted later": (["a b", *["a:stopped b"] * 4, "b"], []),
    "it is stopped, and soon another machine": (
        ["a b", "a:stopped b", "a@x b"],
        ["inferred a at 10, repaired in 5 by a@x"],
    ),
    "it is stopped, and another machine later": (["a b", *["a:stopped b"] * 4, "a@x b"], []),
    "its cluster is still being created": (["a b|2 provisioning", "b|2 provisioning"], []),
    "the successor is ready before it leaves": (
        ["a b", "a:failed b", "a:failed b x:provisioning", "a:failed b x", "a:failed b x", "b x"],
        ["reported a at 10, repaired in 10 by x@x"],
    ),
    "it leaves before the successor is ready": (
        ["a b", "a:failed b", "a:failed b x:provisioning", "b x:provisioning", "b x"],
        ["reported a at 10, repaired in 15 by x@x"],
    ),
    "the group grows for the successor, and shrinks again": (
        ["a b", "a:failed b", "a:failed b x|3", "b x|2"],
        ["reported a at 10, repaired in 5 by x@x"],
    ),
    "the successor comes first in a group of no size": (
        ["a b|-", "a:failed b|-", "a:failed b x|-", "b x|-"],
        ["reported a at 10, repaired in 5 by x@x"],
    ),
    "a scale-up is no successor": (
        ["a b", "a:failed b", "a:failed b x|3", "b x|3"],
        ["reported a at 10, open"],
    ),
    "it recovers beside a newcomer": (
        ["a b", "a:failed b", "a:failed b x|3", "a b x|3"],
        ["reported a at 10, repaired in 10"],
    ),
    "maintenance ends well": (["a b", "a:maintenance b", "a b"], []),
    "a stop": (["a b", "a:stopped b", "a b"], []),
    "a new machine in the slot": (["a b", "a@x b"], ["inferred a at 10, repaired in 0 by a@x"]),
    "the slot is empty first": (
        ["a b", "a@-:provisioning b", "a@x:provisioning b", "a@x b"],
        ["inferred a at 10, repaired in 10 by a@x"],
    ),
    "the replacement fails too": (
        ["a b", "a:failed b", "a@x:failed b", "a@y b"],
        ["reported a at 10, repaired in 10 by a@y"],
    ),
    "a wanted node leaves": (["a b", "b"], ["inferred a at 10, open"]),
    "it leaves slowly": (["a b", "a:terminating b", "b"], ["inferred a at 10, open"]),
    "a successor comes": (
        ["a b", "b", "b x:provisioning", "b x"],
        ["inferred a at 10, repaired in 10 by x@x"],
    ),
    "the successor comes in the same read": (["a b", "b x"], ["inferred a at 10, repaired in 0 by x@x"]),
    "the successor is lost too": (
        ["a b", "b", "b x:provisioning", "b", "b y"],
        ["inferred a at 10, repaired in 15 by y@y"],
    ),
    "a slot comes back to the list": (["a b", "b", "a b"], ["inferred a at 10, repaired in 5"]),
    "it comes back with another machine": (
        ["a b", "b", "a@x b"],
        ["inferred a at 10, repaired in 5 by a@x"],
    ),
    "the oldest incident gets the first successor": (
        ["a b c|3", "a c|3", "c|3", "c x|3"],
        ["inferred b at 10, repaired in 10 by x@x", "inferred a at 15, open"],
    ),
    "a dynamic node succeeds no one": (["a b", "b", "b x+dynamic"], ["inferred a at 10, open"]),
    "a scale-down": (["a b", "b|1"], []),
    "a scale-down and a loss together": (
        ["a b c|3", "a b:maintenance c|3", "c|2"],
        ["inferred b at 15, open"],
    ),
    "a spot node leaves": (["a+spot b", "b"], []),
    "a dynamic node leaves": (["a+dynamic b", "b"], []),
    "a node leaves a group of no size": (["a b|-", "b|-"], []),
    "the cluster is deleted": (["a b", "a:failed b:terminating|2 terminating"], []),
    "a lost node is no longer wanted": (["a b", "b", "b|1"], ["inferred a at 10, ended at 15"]),
    "a failed node's cluster is deleted": (
        ["a b", "a:failed b", "a:failed b|2 terminating"],
        ["reported a at 10, ended at 15"],
    ),
}


def read(text):
    nodes, _, about = text.partition("|")
    desired, _, state = about.partition(" ")
    return seen(cluster(nodes, None if desired == "-" else int(desired or 2), state or "ready"))


def told(incident):
    def minute(time):
        return f"{(time - START).total_seconds() / 60:g}"

    outcome = f"ended at {minute(incident.closed_at)}" if incident.closed_at else "open"
    if incident.repair_minutes is not None:
        outcome = f"repaired in {incident.repair_minutes:g}"
    if incident.replacement_node_id:
        outcome += f" by {incident.replacement_node_id}@{incident.replacement_instance_id}"
    return f"{incident.kind} {incident.node_id} at {minute(incident.opened_at)}, {outcome}"


@pytest.mark.parametrize("story", STORIES)
def test_the_incidents_of(story):
    reads, expected = STORIES[story]
    scene = Scene()
    for text in reads:
        scene.sync(read(text))
    assert list(map(told, scene.incidents.values())) == expected


def test_with_no_desired_size_a_lost_node_is_awaited_for_a_day():
    scene = Scene()
    for text in ("a b|-", "a:failed b|-", "b|-"):
        scene.sync(read(text))
    for _ in range(24 * 6 - 1):
        assert scene.events(read("b|-"), minutes=10) == []
    assert scene.events(read("b|-"), minutes=10) == ["cluster.incident_resolved c"]


def test_a_nodes_events_carry_its_incident_from_the_first_to_the_last():
    scene = Scene()
    reads = ("a b", "a:failed b", "b", "b x:provisioning", "b x", "b x:maintenance")
    events = [e for text in reads for e in events_of(scene.sync(read(text))) if e.name.startswith("node.")]
    [id] = scene.incidents
    assert [(e.name, e.data.severity, e.data.incident_id) for e in events] == [
        ("node.failed", "warning", id),
        ("node.removed", "info", id),
        ("node.replaced", "info", id),
        ("node.recovered", "info", id),
        ("node.changed", "info", None),
    ]
