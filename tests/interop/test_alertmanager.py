"""Alerts from a real `sync`, in Debian's Alertmanager."""

import json
import sys
import time
from contextlib import contextmanager
from datetime import UTC, datetime

import pytest

from tests.interop.programs import ALERTMANAGER, eventually, free_address, get_json, run, running

RESOLVE_TIMEOUT = 1


@pytest.fixture
def address():
    return free_address()


@pytest.fixture
def alertmanager(address, tmp_path):
    """Starts one, which knows no alert, and gives a function that lists those that fire."""
    config = tmp_path / "alertmanager.yml"
    routing = {"route": {"receiver": "nobody"}, "receivers": [{"name": "nobody"}]}
    config.write_text(json.dumps({"global": {"resolve_timeout": f"{RESOLVE_TIMEOUT}s"}, **routing}))

    @contextmanager
    def start():
        with running(
            ALERTMANAGER,
            f"--config.file={config}",
            f"--storage.path={tmp_path / 'alertmanager'}",
            f"--web.listen-address={address}",
            "--cluster.listen-address=",
        ):
            eventually(lambda: get_json(f"http://{address}/api/v2/status"))
            yield lambda: get_json(f"http://{address}/api/v2/alerts")

    return start


@pytest.fixture
def gpufleet(harness_for, world, address):
    world.now = datetime.now(UTC)
    world.add_cluster("gcp", "train", 4, labels={"owner": "vision"})
    harness = harness_for("gcp", subscription=[{"name": "ops", "alertmanager": f"http://{address}"}])
    return lambda *arguments: run(sys.executable, "-m", "gpufleet", *arguments, "-c", harness.path)


def test_an_alert_fires_past_the_resolve_timeout_and_a_restart_until_it_is_resolved(
    alertmanager, gpufleet, world
):
    node = world.clusters[0].nodes[0]
    with alertmanager() as firing:
        gpufleet("sync")
        assert firing() == []
        world.fail(node)
        gpufleet("sync")
        time.sleep(3 * RESOLVE_TIMEOUT)
        [alert] = firing()
    event = json.loads(gpufleet("events", "--event", "alerts", "-o", "json"))
    expected = {"alertname": "cluster.incident", "cluster": "train", "owner": "vision", "severity": "warning"}
    assert (expected | {"alert_id": event["data"]["alert_id"]}).items() <= alert["labels"].items()
    assert node.instance_id in alert["annotations"]["description"]
    with alertmanager() as firing:
        assert firing() == []
        gpufleet("sync")
        assert [each["fingerprint"] for each in firing()] == [alert["fingerprint"]]
        world.recover(node)
        gpufleet("sync")
        assert firing() == []


def test_a_test_event_fires(alertmanager, gpufleet):
    with alertmanager() as firing:
        gpufleet("events", "--subscription", "ops", "--send-test")
        assert [each["labels"]["alertname"] for each in firing()] == ["test"]
