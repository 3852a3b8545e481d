import json
from typing import NamedTuple
from uuid import uuid4

import boto3
import pytest
from moto.server import ThreadedMotoServer

from gpufleet.delivery.bus import Bus
from gpufleet_schemas import Event, parse_event
from gpufleet_sim.backplane import Backplane
from gpufleet_sim.server import simulate
from gpufleet_sim.world import World
from tests.delivery.story import live_through_everything
from tests.support.harness import Harness


class Story(NamedTuple):
    published: list[dict]
    """The CloudEvents as they reached the bus, in order."""
    events: list[Event]
    objects: dict[str, bytes]
    """The store's bucket at the end."""
    records: list
    """The inventory at the end."""


@pytest.fixture(scope="session")
def story(tmp_path_factory):
    world = World(seed=3)
    with (
        pytest.MonkeyPatch.context() as patch,
        Backplane(world.clock) as backplane,
        simulate("aws", world) as aws,
        simulate("yandex", world) as yandex,
    ):
        patch.setenv("AWS_ENDPOINT_URL", backplane.endpoint)
        folder = tmp_path_factory.mktemp("story")
        harness = Harness(folder, aws, yandex, store=f"s3://{backplane.bucket}/fleet", bus="gpufleet")
        live_through_everything(harness)
        ledger = harness.fleet.ledger
        snapshots = [ledger.snapshot(head) for head in ledger.heads()]
    published = [entry["Detail"] for entry in backplane.delivered]
    records = [row.record() for snapshot in snapshots for rows in snapshot.values() for row in rows]
    return Story(published, list(map(parse_event, published)), backplane.objects, records)


@pytest.fixture(scope="session")
def moto_endpoint():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def moto(moto_endpoint, monkeypatch):
    """`moto("sqs")` is a client of the emulator, where the product's own clients go too."""
    for service in ("EVENTBRIDGE", "SQS", "SNS", "DYNAMODB"):
        monkeypatch.setenv(f"AWS_ENDPOINT_URL_{service}", moto_endpoint)
    return lambda service: boto3.client(service, endpoint_url=moto_endpoint)


class Inbox:
    """A new queue."""

    def __init__(self, moto):
        self._sqs, name = moto("sqs"), uuid4().hex
        self._url = self._sqs.create_queue(QueueName=name)["QueueUrl"]
        self.arn = f"arn:aws:sqs:us-east-1:123456789012:{name}"

    def bodies(self):
        found = []
        while batch := self._sqs.receive_message(QueueUrl=self._url, MaxNumberOfMessages=10).get("Messages"):
            found += [json.loads(message["Body"]) for message in batch]
        return found


@pytest.fixture
def inbox(moto):
    return Inbox(moto)


@pytest.fixture
def route(moto, inbox):
    """Publishes events on a new bus with one rule, and returns the ids of those that the rule delivered."""

    def route(pattern, events):
        client, bus = moto("events"), Bus(uuid4().hex)
        client.create_event_bus(Name=bus.name)
        client.put_rule(Name="rule", EventBusName=bus.name, EventPattern=json.dumps(pattern))
        client.put_targets(Rule="rule", EventBusName=bus.name, Targets=[{"Id": "inbox", "Arn": inbox.arn}])
        for event in events:
            assert bus.send([event.model_dump_json().encode()]) == [None]
        return {parse_event(body).id for body in inbox.bodies()}

    return route
