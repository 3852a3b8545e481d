import re
import socket
from datetime import timedelta
from urllib.request import urlopen

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gpufleet.cli.metrics import serving
from gpufleet.inventory.metrics import GAUGES
from tests.delivery.manual import page
from tests.support.peers import Peers, in_files


def total(text, name, /, **labels):
    """The sum of the series with these labels; None if there are none."""
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    values = [s.value for s in samples if s.name == f"gpufleet_{name}" and labels.items() <= s.labels.items()]
    return sum(values) if values else None


@pytest.fixture
def harness(gpufleet, harness_for, world):
    world.add_cluster("aws", "train", 8, labels={"owner": "vision"})
    world.add_cluster("aws", "evals", 2)
    world.add_cluster("gcp", "tune", 1)
    harness = harness_for("aws", "gcp")
    harness.events()
    return harness


@pytest.fixture
def scrape(harness, capsys):
    with serving(harness.fleet, "127.0.0.1:0"):
        [url] = re.findall(r"http://\S+", capsys.readouterr().err)
        yield lambda: urlopen(url).read().decode()


def test_a_failure_shows_as_gpus_shortfall_and_an_alert(harness, world, gpufleet):
    text = gpufleet("export", "metrics").out
    assert total(text, "gpus", state="ready") == harness.fleet.status().ready_gpus == 88
    assert (
        total(text, "open_alerts")
        == total(text, "shortfall_nodes")
        == total(text, "gpus", state="failed")
        == 0
    )
    world.fail(world.clusters[0].nodes[0])
    harness.events()
    text = gpufleet("export", "metrics").out
    assert total(text, "gpus", state="ready", cluster="train", owner="vision", gpu_model="H100") == 56
    assert (total(text, "wanted_nodes", cluster="train"), total(text, "shortfall_nodes")) == (8, 1)
    assert total(text, "open_alerts", name="cluster.incident", severity="warning") == 1
    assert total(text, "open_incidents") == 1
    assert (
        total(text, "scope_read_timestamp_seconds", scope="aws/111122223333/us-east-1")
        == world.now.timestamp()
    )


def test_more_nodes_make_no_more_series(harness, world, scrape):
    before, train = scrape(), world.clusters[0]
    world.resize(train, 30)
    harness.events()
    assert total(scrape(), "nodes", cluster="train") == 30
    assert len(scrape().splitlines()) == len(before.splitlines())


def test_what_could_not_be_read_is_stale_and_never_ready(harness, scrape):
    harness.weather.inject("denied", cluster="train")
    harness.sync_all()
    text = scrape()
    assert [total(text, "gpus", cluster="train", state=state) for state in ("ready", "stale")] == [0, 64]
    assert total(text, "gpus", cluster="evals", state="ready") == 16
    assert (total(text, "shortfall_nodes"), total(text, "scope_stale")) == (8, 1)


def test_a_node_that_is_kept_because_it_may_have_moved_is_not_ready(harness, world, scrape):
    harness.weather.inject("denied", cluster="evals")
    del world.clusters[0].groups[0].nodes[0]
    harness.sync_all()
    assert [total(scrape(), "nodes", cluster="train", state=state) for state in ("ready", "stale")] == [7, 1]


def test_everything_turns_stale_when_syncing_stops(world, scrape):
    world.now += timedelta(minutes=16)
    assert (total(scrape(), "gpus", state="ready"), total(scrape(), "scope_stale")) == (0, 2)


def test_a_retired_scope_has_no_series(harness, scrape):
    harness.fleet.retire("aws/111122223333/us-east-1")
    assert "aws/" not in scrape() and total(scrape(), "gpus") == 8


def test_events_that_the_bus_lacks_are_counted(backplane, harness, world, gpufleet):
    harness.configure(bus="gpufleet")
    harness.events()
    backplane.weather.inject("denied", "PutEvents")
    world.fail(world.clusters[0].nodes[0])
    waiting = sum(len(result.events) for result in harness.sync_all(minutes=0.1))
    assert total(gpufleet("export", "metrics").out, "unpublished_events") == waiting > 0


def test_only_events_that_are_due_and_not_taken_count_as_undelivered(harness, world, gpufleet, tmp_path):
    def undelivered():
        harness.sync_all(minutes=0.1)
        text = gpufleet("export", "metrics").out
        return [total(text, "undelivered_events", subscription=kind) for kind in kinds]

    train, evals, kinds = *world.clusters[:2], ("slack", "alertmanager")
    with Peers() as peers:
        harness.configure(subscription=[peers.subscription(kind, kind, in_files(tmp_path)) for kind in kinds])
        harness.fleet.silence("4h", "planned work", cluster="evals")
        peers.faults["slack"] = 503
        world.fail(train.nodes[0])
        world.fail(evals.nodes[0])
        assert undelivered() == [1, 0]
        world.fail(train.nodes[1])
        assert undelivered() == [2, 0]
        peers.faults.clear()
        assert undelivered() == [0, 0]


def test_the_file_is_replaced_whole_and_tells_of_damage(harness, gpufleet, tmp_path):
    (folder := tmp_path / "textfiles").mkdir()
    (file := folder / "gpufleet.prom").write_text("old")
    (tmp_path / ".gpufleet/heads/aws/111122223333/us-east-1.json").write_text("{")
    with file.open() as reader:
        ran = gpufleet("export", "metrics", "--file", str(file))
        assert reader.read() == "old"
    assert (ran.code, ran.out, list(folder.iterdir())) == (1, "", [file]) and "gpufleet repair" in ran.err
    assert total(file.read_text(), "scope_damaged", scope="aws/111122223333/us-east-1") == 1
    assert total(file.read_text(), "gpus") == 8
    ran = gpufleet("export", "metrics", "--file", "missing/gpufleet.prom")
    assert ran.code == 2 and "cannot write missing/gpufleet.prom" in ran.err


def test_a_store_that_cannot_be_read_is_a_metric(scrape, tmp_path):
    (tmp_path / ".gpufleet").rename(tmp_path / "elsewhere")
    (tmp_path / ".gpufleet").write_text("not a folder")
    assert (total(scrape(), "store_readable"), total(scrape(), "gpus")) == (0, None)


def test_a_bad_listen_is_refused_before_any_sync(gpufleet, harness_for, tmp_path):
    harness_for("aws")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, message in [
            (["--listen", "127.0.0.1:0"], "needs --watch"),
            (["--watch", "--listen", "9464"], "write HOST:PORT"),
            (["--watch", "--listen", "127.0.0.1:99999"], "write HOST:PORT"),
            (["--watch", "--listen", f"127.0.0.1:{taken.getsockname()[1]}"], "already in use"),
        ]:
            ran = gpufleet("sync", *arguments)
            assert ran.code == 2 and message in ran.err
    assert not (tmp_path / ".gpufleet").exists()


def test_the_manual_has_every_gauge():
    assert set(re.findall(r"`gpufleet_(\w+)`", page("metrics.md"))) == set(GAUGES)
