"""What a function logs. Each runs in a process of its own, since logging is set up on import."""

import json
import os
import subprocess
import sys

import pytest

from gpufleet.handlers.deployment import CONFIG_FILE, QUEUE_VARIABLE
from gpufleet_sim.world import CANARY
from tests.handlers.queued_backplane import QueuedBackplane

INVOKE = """
import importlib, json, sys, types
context = types.SimpleNamespace(
    get_remaining_time_in_millis=lambda: 60_000,
    **dict.fromkeys(["function_name", "memory_limit_in_mb", "invoked_function_arn", "aws_request_id"]),
)
try:
    importlib.import_module(f"gpufleet.handlers.{sys.argv[1]}").handler(json.load(sys.stdin), context)
except Exception as error:
    sys.exit(f"{type(error).__name__}: {error} from {error.__cause__ or error.__context__}")
"""


def invoke(handler, event, folder, **environment):
    """The function's log lines without its metrics, and what it raised."""
    environment = os.environ | {"LAMBDA_TASK_ROOT": str(folder)} | environment
    command = [sys.executable, "-c", INVOKE, handler]
    done = subprocess.run(command, input=json.dumps(event), env=environment, capture_output=True, text=True)
    assert CANARY not in done.stdout + done.stderr
    return [line for line in map(json.loads, done.stdout.splitlines()) if "_aws" not in line], done.stderr


@pytest.mark.parametrize(("name", "level"), [("gpufleet", "INFO"), ("botocore", "DEBUG")])
def test_debug_logs_each_call_and_nothing_of_a_library(harness_for, world, tmp_path, name, level):
    with QueuedBackplane(world.clock) as queue:
        harness = harness_for("aws")
        (tmp_path / CONFIG_FILE).write_text(json.dumps(harness.fleet.config.as_table()))
        environment = {
            "AWS_ENDPOINT_URL": queue.endpoint,
            QUEUE_VARIABLE: queue.queue_url,
            "POWERTOOLS_SERVICE_NAME": name,
            "POWERTOOLS_LOG_LEVEL": level,
        }
        queue.hyperpod_event()
        lines, raised = invoke("sync", {"Records": [queue.records.popleft()]}, tmp_path, **environment)
        assert (raised, len(queue.records)) == ("", 1)
    calls = [line["message"] for line in lines if line["location"].startswith("log_call:")]
    assert len(calls) == len(lines) and all(line["service"] == name for line in lines)
    assert any(call.startswith("sqs SendMessage: HTTP 200 in ") for call in calls) == (level == "DEBUG")


@pytest.mark.parametrize("handler", ["sync", "compact", "notify"])
def test_a_crash_says_where_it_arose_and_quotes_nothing(tmp_path, handler):
    # The text of an OSError quotes its path, and a damaged message cannot be decoded.
    event = {"Records": [{"body": CANARY}]}
    [line], raised = invoke(handler, event, tmp_path / CANARY)
    assert line["level"] == "ERROR" and raised == f"Bug: {line['errors'][0]} from None\n"
    assert "bug in gpufleet" in raised and " at gpufleet/handlers/" in raised
