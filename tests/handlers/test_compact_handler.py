import json
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from gpufleet.errors import StoreError
from gpufleet.handlers.compact import handler
from gpufleet.handlers.deployment import CAUGHT_UP, CONFIG_FILE, deployed_config
from tests.handlers.queued_backplane import metrics_in

NODES = "fleet/tables/nodes/data.parquet"


@pytest.fixture
def invoke(harness_for, world, backplane, tmp_path, monkeypatch, capsys):
    """Calls the handler on two days of history. Returns its outcome and the value of its metric."""
    world.now = datetime.now(UTC) - timedelta(days=2)
    world.add_cluster("aws", "train", 2)
    store = f"s3://{backplane.bucket}/fleet"
    harness_for("aws", store=store).events()
    (tmp_path / CONFIG_FILE).write_text(json.dumps({"store": store}))
    monkeypatch.setenv("LAMBDA_TASK_ROOT", str(tmp_path))

    def invoke(seconds=600, **event):
        context = SimpleNamespace(
            get_remaining_time_in_millis=lambda: seconds * 1000,
            **dict.fromkeys(
                ["function_name", "memory_limit_in_mb", "invoked_function_arn", "aws_request_id"]
            ),
        )
        outcome = handler(event, context)["outcome"]
        [value] = [value for name, _, value in metrics_in(capsys.readouterr().out) if name == CAUGHT_UP]
        return outcome, value

    deployed_config.cache_clear()
    yield invoke
    deployed_config.cache_clear()


def test_a_run_that_is_short_of_time_stops_and_the_next_one_finishes(invoke, backplane):
    written = []
    backplane.on_write = written.append
    assert invoke(seconds=0) == ("behind", 0)
    assert invoke() == ("current", 1)
    assert NODES in written and {key.split("/")[1] for key in written} == {"tables"}


def test_a_damaged_table_fails_the_run_until_a_rebuild_is_asked_for(invoke, backplane):
    invoke()
    backplane.objects["fleet/tables/incidents/data.parquet"] = b"damaged"
    with pytest.raises(StoreError):
        invoke()
    assert invoke(rebuild=True) == ("current", 1)


def test_the_handler_loads_no_library_that_its_bundle_lacks():
    code = "import sys, gpufleet.handlers.compact; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {"duckdb", "pygal", "rich", "typer", "oci", "grpc"} & set(loaded.split()) == {"duckdb"}
