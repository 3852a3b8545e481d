"""Each built handler under awslambdaric."""

import json
from datetime import UTC, datetime
from pathlib import Path

import pytest

from gpufleet.delivery.filter import EventFilter, sample_event
from gpufleet.handlers.deployment import METRICS_NAMESPACE, QUEUE_VARIABLE, ROUTES_VARIABLE
from gpufleet_sim.world import CANARY
from tests.deployed.runtime_api import PYTHON, running, without_python_settings
from tests.deployed.tools import run
from tests.handlers.queued_backplane import QueuedBackplane, metrics_in
from tests.infra.synth import CLOUDS

IMPORT_ALL = """
import importlib, pkgutil, sys
package = importlib.import_module(sys.argv[1])
for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
    importlib.import_module(module.name)
"""


@pytest.fixture
def aws(secrets):
    with QueuedBackplane(lambda: datetime.now(UTC)) as backplane:
        backplane.secrets |= secrets
        yield backplane


def series_in(log):
    return {(name, *sorted(dimensions.items())) for name, dimensions, _ in metrics_in(log)}


def series_watched(stack, *alarms):
    return {
        (alarm["MetricName"], *sorted((each["Name"], each["Value"]) for each in alarm["Dimensions"]))
        for name in alarms
        for alarm in stack.all("AWS::CloudWatch::Alarm", name).values()
        if alarm["Namespace"] == METRICS_NAMESPACE
    }


def sync_twice(stack, aws, cloud, log):
    environment = {"AWS_ENDPOINT_URL": aws.endpoint, QUEUE_VARIABLE: aws.queue_url}
    with running(stack, f"{cloud.capitalize()}Sync", log, **environment) as invoke:
        for _ in range(2):
            aws.tick()
            while aws.records:
                assert invoke({"Records": [aws.records.popleft()]}) == {"batchItemFailures": []}, (
                    log.read_text()
                )
    return log.read_text()


@pytest.mark.parametrize("cloud", CLOUDS)
def test_a_sync_function_runs_whole_syncs_and_emits_the_series_that_its_alarms_watch(
    runnable, aws, cloud, tmp_path
):
    log = sync_twice(runnable, aws, cloud, tmp_path / "log")

    lines = [json.loads(line) for line in log.splitlines()]
    syncs = [
        (line["level"], line["outcome"], line["nodes"]) for line in lines if line.get("message") == "sync"
    ]
    assert syncs == [("INFO", "synced", 2)] * 2
    assert [entry["DetailType"] for entry in aws.delivered] == ["sync.baseline"]
    assert CANARY not in log
    alarms = ("Stale", "Unsynced", "Unpublished", f"{cloud.capitalize()}NotRunning")
    assert series_in(log) == series_watched(runnable, *alarms)


@pytest.mark.parametrize("cloud", CLOUDS)
def test_pruning_leaves_what_discovery_and_keyless_access_import(runnable, cloud):
    bundle = runnable.bundle(f"{cloud.capitalize()}Sync")
    run(
        PYTHON, "-BS", "-c", IMPORT_ALL, f"gpufleet.clouds.{cloud}", cwd=bundle, env=without_python_settings()
    )


@pytest.mark.parametrize(
    ("name", "target"), [("hook", "webhook"), ("chat", "apprise"), ("pager", "pagerduty")]
)
def test_a_notify_function_has_all_that_its_target_needs(runnable, aws, peers, tmp_path, name, target):
    event = sample_event(EventFilter(), datetime.now(UTC)).model_dump(mode="json")
    environment = {"AWS_ENDPOINT_URL": aws.endpoint, ROUTES_VARIABLE: json.dumps({name: {"queue": "its"}})}
    with running(runnable, f"Notify{target}", tmp_path / "log", **environment) as invoke:
        invoke({"Records": [{"eventSourceARN": "arn:its", "body": json.dumps({"detail": event})}]})
    [posted] = peers.drain(name)
    assert posted == event if target == "webhook" else "TEST" in str(posted)
    assert CANARY not in (tmp_path / "log").read_text()


def test_the_compactor_turns_a_syncs_change_set_into_parquet(runnable, aws, tmp_path):
    sync_twice(runnable, aws, "yandex", tmp_path / "sync.log")
    with running(runnable, "Compactor", tmp_path / "log", AWS_ENDPOINT_URL=aws.endpoint) as invoke:
        assert invoke({})["outcome"] == "current"
    assert {body[:4] for key, body in aws.objects.items() if key.endswith(".parquet")} == {b"PAR1"}
    assert series_in((tmp_path / "log").read_text()) == series_watched(runnable, "Compactor")


def test_no_secret_is_in_the_template_or_in_a_functions_config(runnable, secrets):
    texts = [runnable.path.read_text(), *map(Path.read_text, runnable.folder.glob("asset.*/gpufleet.json"))]
    assert len(texts) > len(CLOUDS)
    assert not any(part in text for text in texts for part in (CANARY, "PRIVATE KEY", *secrets.values()))
