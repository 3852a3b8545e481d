"""The example that defines the figures, through real syncs."""

from datetime import timedelta

import pytest

from gpufleet.history.queries import REPORTS, History
from gpufleet.history.reports import views
from gpufleet.history.tables import TABLES
from gpufleet.history.tables.compactor import compact


@pytest.mark.parametrize("compact_at", [(), (25, 120)], ids=["never compacted", "compacted"])
@pytest.mark.parametrize("store", ["folder", "s3"])
def test_the_worked_example_comes_out_exactly(harness_for, world, request, store, compact_at):
    settings = {"store": f"s3://{request.getfixturevalue('backplane').bucket}/f"} if store == "s3" else {}
    start, node = world.now, world.add_cluster("aws", "train", 2).nodes[0]
    fleet = harness_for("aws", **settings).fleet
    for minute in [*range(0, 60, 5), *range(90, 125, 5)]:
        world.now = start + timedelta(minutes=minute)
        if minute in (20, 50):
            (world.fail if minute == 20 else world.recover)(node)
        assert [result.errors for result in fleet.sync()] == [()]
        if minute in compact_at:
            assert compact(fleet.ledger, fleet.config, world.now).outcome == "current"
    if store == "s3":
        request.getfixturevalue("backplane").on_write = lambda key: "denied"
    history = History(fleet.ledger, fleet.config, world.now)

    def report(name):
        [row] = history.report(name, "2027-01-01", "2027-01-01 02:00")
        assert tuple(row) == REPORTS[name]
        return row

    assert list(report("gpu-hours").values()) == [24, 20, 20 / 24, 0.75, 0, 24, 8]
    assert list(report("shortfall").values()) == [4, 0.75]
    assert list(report("reliability").values()) == pytest.approx([1, 2.5 / 24, 9600, 30, 30, 0.75])
    assert report("incidents") | {"incident_id": "", "node_id": ""} == {
        "incident_id": "",
        "kind": "reported",
        "cloud": "aws",
        "cluster_name": "train",
        "node_id": "",
        "instance_id": node.instance_id,
        "replacement_instance_id": None,
        "reason": "GPU fell off the bus",
        "opened_at": start + timedelta(minutes=20),
        "closed_at": start + timedelta(minutes=50),
        "repair_minutes": 30,
        "lost_gpu_hours": 4,
    }
    for minute, states, stale in ((20, ["failed", "ready"], False), (70, ["ready", "ready"], True)):
        [(rows, was_stale)] = history.at(start + timedelta(minutes=minute))
        assert (sorted(row.state for row in rows.nodes.values()), was_stale) == (states, stale)
    assert [row["state"] for row in history.find(node.instance_id)] == ["ready", "failed", "ready"]
    [row] = history.diff(start, "2027-01-01 00:20")
    assert row["changes"]["state"] == {"before": "ready", "after": "failed"}
    assert {row["name"] for row in history.sql("SHOW TABLES")} == {*TABLES, *views(fleet.config)}
