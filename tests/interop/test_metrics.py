"""The metrics and their rules, read by Debian's Prometheus and promtool."""

import re
import shutil
import sys
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import urlopen

import pytest

from tests.delivery.manual import ROOT, code_blocks
from tests.interop.programs import PROMETHEUS, PROMTOOL, eventually, free_address, get_json, run, running
from tests.support.peers import Peers, in_files

GPUFLEET = (sys.executable, "-m", "gpufleet")
RULES = ROOT / "examples/prometheus/gpufleet.rules.yml"
HOSTILE = 'rack "a"\\b\né'


@pytest.fixture
def harness(harness_for, world, tmp_path):
    world.now = datetime.now(UTC)
    world.add_cluster("aws", "train", 4, labels={"owner": "vision"})
    world.add_cluster("oci", HOSTILE, 2)
    with Peers() as peers:
        chat = peers.subscription("chat", "slack", in_files(tmp_path))
        yield harness_for("aws", "oci", interval="2s", subscription=[chat])


def test_promtool_accepts_the_exported_metrics(harness):
    harness.events(minutes=0)
    text = run(*GPUFLEET, "export", "metrics", "-c", harness.path)
    assert "gpufleet_gpus{" in text
    run(PROMTOOL, "check", "metrics", input=text)


def test_promtool_tests_every_rule(tmp_path):
    cases = Path(shutil.copy(Path(__file__).with_name("gpufleet.rules.test.yml"), tmp_path))
    run(PROMTOOL, "check", "rules", shutil.copy(RULES, tmp_path))
    run(PROMTOOL, "test", "rules", cases)
    tested = set(re.findall(r'alertname="(\w+)"', cases.read_text()))
    assert set(re.findall(r"alert: (\w+)", RULES.read_text())) == tested


def test_prometheus_scrapes_a_watching_sync_with_the_manual_s_config(harness, world, tmp_path):
    exporter, prometheus, config = free_address(), free_address(), tmp_path / "prometheus.yml"
    [documented], [share_ready] = code_blocks("metrics.md", "yaml"), code_blocks("metrics.md", "promql")
    config.write_text(documented.replace("127.0.0.1:9464", exporter).replace("1m", "1s"))
    shutil.copy(RULES, tmp_path)

    def query(expression, label):
        answer = get_json(f"http://{prometheus}/api/v1/query?{urlencode({'query': expression})}")
        return {each["metric"].get(label): float(each["value"][1]) for each in answer["data"]["result"]}

    with (
        running(*GPUFLEET, "sync", "--watch", "--listen", exporter, "-c", harness.path) as watch,
        running(
            PROMETHEUS,
            f"--config.file={config}",
            f"--storage.tsdb.path={tmp_path / 'series'}",
            f"--web.listen-address={prometheus}",
        ),
    ):
        ready = 'sum by (cluster) (gpufleet_nodes{state="ready"})'
        eventually(lambda: query(ready, "cluster") == {"train": 4, HOSTILE: 2})
        world.fail(world.clusters[0].nodes[0])
        eventually(lambda: query(share_ready, "owner") == {"vision": 0.75, None: 1})
        assert query("sum by (name) (gpufleet_open_alerts) > 0", "name") == {"cluster.incident": 1}
        with urlopen(f"http://{exporter}/metrics") as reply:
            served = reply.read().decode()
        run(PROMTOOL, "check", "metrics", input=served)
        assert [
            name for name in re.findall(r"gpufleet_\w+", RULES.read_text()) if f"\n{name}" not in served
        ] == []
        watch.kill()
        eventually(lambda: query("up == 0", "job") == {"gpufleet": 0})
