import json
import random
import runpy
from uuid import uuid4

import pytest

from gpufleet.delivery.filter import EventFilter, sample_event
from tests.delivery.manual import ROOT

KEYS = {"scope": "HASH", "id": "RANGE"}


class Mirror:
    def __init__(self, dynamodb, table):
        self._dynamodb, self._table = dynamodb, table
        self.handler = runpy.run_path(str(ROOT / "examples/mirror/mirror.py"))["handler"]

    def receive(self, events):
        """Returns the positions of the events that SQS would have to deliver again."""
        batch = [{"messageId": str(n), "body": json.dumps({"detail": e})} for n, e in enumerate(events)]
        return [int(f["itemIdentifier"]) for f in self.handler({"Records": batch}, None)["batchItemFailures"]]

    def records(self):
        items = self._dynamodb.scan(TableName=self._table)["Items"]
        return {item["id"]["S"]: json.loads(item["record"]["S"]) for item in items if "record" in item}


@pytest.fixture
def mirror(story, backplane, moto, monkeypatch):
    dynamodb, table = moto("dynamodb"), uuid4().hex
    dynamodb.create_table(
        TableName=table,
        KeySchema=[{"AttributeName": name, "KeyType": type} for name, type in KEYS.items()],
        AttributeDefinitions=[{"AttributeName": name, "AttributeType": "S"} for name in KEYS],
        BillingMode="PAY_PER_REQUEST",
    )
    backplane.objects |= story.objects
    monkeypatch.setenv("TABLE", table)
    monkeypatch.setenv("STORE", f"s3://{backplane.bucket}/fleet")
    monkeypatch.setattr("boto3.DEFAULT_SESSION", None)
    return Mirror(dynamodb, table)


@pytest.fixture
def inventory(story):
    return {record.id: record.model_dump(mode="json") for record in story.records}


def shuffled_with_repeats(events):
    dice = random.Random(1)
    events = events + dice.sample(events, len(events) // 2)
    return dice.sample(events, len(events))


@pytest.mark.parametrize("order", [list, reversed, shuffled_with_repeats])
def test_the_mirror_ends_equal_to_the_inventory(story, mirror, inventory, order):
    assert mirror.receive(order(story.published)) == []
    assert mirror.records() == inventory


def test_a_truncated_event_is_made_whole_or_found_removed(story, mirror, inventory):
    truncated = [e for e in story.published if e["data"]["truncated"] and not e["type"].endswith("removed")]
    [kept] = {event["subject"] for event in truncated} & inventory.keys()
    assert len({event["subject"] for event in truncated}) == 2
    assert mirror.receive(truncated) == []
    assert mirror.records() == {kept: inventory[kept]}
    assert inventory[kept]["details"]


def test_a_mirror_that_missed_the_baseline_loads_each_scope(story, mirror, inventory):
    assert mirror.receive(story.published[-15:]) == []
    assert sum(mirror.handler({"load": scope}, None) for scope in {e.source for e in story.events}) == len(
        inventory
    )
    assert mirror.records() == inventory


def test_a_test_event_writes_nothing_whatever_its_name(story, mirror):
    names = ("sync.baseline", "node.added", "node.removed")
    samples = [sample_event(EventFilter(events=name), story.events[0].time) for name in names]
    assert mirror.receive([sample.model_dump(mode="json") for sample in samples]) == []
    assert mirror.records() == {}


def test_a_snapshot_that_cannot_be_read_is_tried_again_and_holds_nothing_up(story, backplane, mirror):
    backplane.weather.inject("denied")
    added = next(event for event in story.published if event["type"] == "gpufleet.node.added")
    assert mirror.receive([story.published[0], added]) == [0]
    assert list(mirror.records()) == [added["subject"]]
