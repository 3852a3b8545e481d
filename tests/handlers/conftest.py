import json
from datetime import timedelta
from types import SimpleNamespace

import pytest

from gpufleet.handlers.sync import Worker
from gpufleet_sim.aws.life import Life
from tests.handlers.queued_backplane import QueuedBackplane, metrics_in


class Deployed:
    """The AWS function, its queue and a simulated HyperPod, on the world's clock."""

    def __init__(self, harness, queue, capsys):
        self.harness, self.queue, self._capsys = harness, queue, capsys
        self.world, self.weather = harness.world, harness.weather
        self.cluster = self.world.add_cluster("aws", "train", 2)
        self.life = Life(self.world, self.cluster)
        self.deploy()

    def deploy(self, source=None):
        self.harness.configure(source)
        self.worker = Worker(self.harness.fleet, self.queue.queue_url)

    def wait(self, **span):
        self.world.now += timedelta(**span)

    def deliver(self, seconds_left=270):
        """Handle the oldest message, and say whether it was acknowledged."""
        self.wait(seconds=1)
        context = SimpleNamespace(get_remaining_time_in_millis=lambda: seconds_left * 1000)
        reply = self.worker.handle({"Records": [self.queue.records.popleft()]}, context)
        return not reply["batchItemFailures"]

    def drain(self):
        """Handle everything, all of which must be acknowledged. Returns each metric's largest value."""
        self._capsys.readouterr()
        while self.queue.records:
            assert self.deliver()
        emitted = sorted((name, value) for name, _, value in metrics_in(self._capsys.readouterr().out))
        return dict(emitted)

    def tick(self):
        self.wait(minutes=5)
        self.queue.tick()
        return self.drain()

    @property
    def published(self):
        """In the order of their numbers, since alerts are sent first."""
        entries = sorted(self.queue.delivered, key=lambda entry: entry["Detail"]["sequence"])
        return [entry["DetailType"] for entry in entries]

    @property
    def listings(self):
        return self.weather.calls["ListClusters"]

    @property
    def queued_scopes(self):
        return [json.loads(record["body"])["scope"] for record in self.queue.records]


@pytest.fixture
def aws(harness_for, world, monkeypatch, capsys):
    with QueuedBackplane(world.clock) as queue:
        monkeypatch.setenv("AWS_ENDPOINT_URL", queue.endpoint)
        yield Deployed(harness_for("aws", store=f"s3://{queue.bucket}/fleet", bus="gpufleet"), queue, capsys)
