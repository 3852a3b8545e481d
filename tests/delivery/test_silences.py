"""What a silence covers, and its command. test_courier.py has what it does to deliveries."""

import json

import pytest

from gpufleet.cli.main import run
from gpufleet.errors import UsageError
from gpufleet.store.silences import silenced_in


def silenced(fleet):
    """Whether each open alert is, by its name and clusters."""
    [head] = fleet.ledger.heads()
    is_silenced = silenced_in(fleet.ledger, head, fleet.silences())
    return {(alert.name, *alert.clusters): is_silenced(alert) for alert in head.health.alerts}


def test_a_silence_covers_an_alert_only_if_it_covers_all_that_the_alert_is_about(harness_for, world):
    train = world.add_cluster("aws", "train", 16, labels={"team": "vision"})
    tune = world.add_cluster("aws", "tune", 16, labels={"team": "speech"})
    harness = harness_for("aws")
    harness.events()
    for node in (*train.nodes[:2], tune.nodes[0]):
        world.fail(node)
    harness.events()
    fleet, (first, second) = harness.fleet, (node.instance_id for node in train.nodes[:2])
    for filters, expected in [
        ({}, "train tune"),
        ({"cloud": "aws", "region": "us-*", "kind": fleet.clusters()[0].kind}, "train tune"),
        ({"cloud": "gcp"}, ""),
        ({"cluster": "tr*"}, "train"),
        ({"cluster": "train", "owner": "speech"}, ""),
        ({"owner": " speech"}, "tune"),
        ({"label": {"team": "vision"}}, "train"),
        ({"label": {"team": "vision", "stage": "test"}}, ""),
        ({"group": train.groups[0].name, "cluster": ["tune", "train"]}, "train tune"),
        ({"node": first}, ""),
        ({"node": [first, second]}, "train"),
    ]:
        silence = fleet.silence("1h", "planned work", **filters)
        assert " ".join(sorted(name for (_, name), yes in silenced(fleet).items() if yes)) == expected, (
            filters
        )
        fleet.end_silence(silence.id)

    harness.weather.inject("denied")
    harness.sync()
    harness.sync(minutes=20)
    fleet.silence("1h", "planned work", cluster="train")
    assert not silenced(fleet)["sync.stale", "train", "tune"]
    fleet.silence("1h", "a new role", cloud="aws")
    assert silenced(fleet)["sync.stale", "train", "tune"]
    harness.sync(minutes=60)
    assert not any(silenced(fleet).values())


@pytest.mark.parametrize(
    ("duration", "reason", "filters", "message"),
    [
        ("4", "work", {}, "not a duration"),
        ("0m", "work", {}, "must last"),
        ("4h", " ", {}, "needs a reason"),
        ("4h", "work", {"state": "failed"}, "no state"),
        ("4h", "work", {"clutser": "train"}, "unknown filter"),
        ("4h", "work", {"cluster": ""}, "is empty"),
    ],
)
def test_a_silence_that_cannot_be_meant_is_refused(harness_for, duration, reason, filters, message):
    fleet = harness_for("aws").fleet
    with pytest.raises(UsageError, match=message):
        fleet.silence(duration, reason, **filters)
    assert fleet.silences() == []


def test_the_command_starts_lists_and_ends_a_silence(harness_for, world, capsys):
    world.add_cluster("aws", "train", 2)
    harness = harness_for("aws")
    harness.events()

    def silence(*arguments):
        code = run(["silence", "-c", str(harness.path), "-o", "json", *arguments])
        return code, json.loads(capsys.readouterr().out or "null")

    code, [made] = silence("--for", "4h", "--reason", "firmware", "--cluster", "train")
    assert (code, made["reason"], made["filters"]) == (0, "firmware", {"cluster": ["train"]})
    assert silence("--list") == (0, [made])
    for wrong in ([], ["--for", "4h"], ["--list", "--cluster", "train"], ["--end", "nothing"]):
        assert silence(*wrong) == (2, None)
    assert silence("--end", made["id"])[0] == 0
    assert silence("--list") == (0, [])
