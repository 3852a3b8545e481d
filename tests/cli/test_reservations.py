"""Reservations in `reservations`, `status`, `alerts`, `events`, silences and the metrics."""

from datetime import UTC, datetime, timedelta

import pytest

from gpufleet import Fleet
from gpufleet_schemas import Group
from tests.cli.test_metrics import total
from tests.history.story import DAY, Story

STEP = timedelta(minutes=5)


@pytest.fixture
def site(gpufleet, tmp_path):
    """`block` is half used by `train`, and ends with it. The last sync was two steps ago."""
    now = datetime.now(UTC).replace(microsecond=0) - 4 * STEP
    site = Story(tmp_path / ".gpufleet").site(now=now, interval=STEP)
    _, nodes = site.add_cluster("train", labels={"team": "vision"})
    site.sync()
    site.block = site.reserve("block", 4, 2, ends_at=now + DAY, owner="finance", labels={"team": "finance"})
    for node in nodes:
        site.change(node, reservation_id=site.block)
    site.change(site.of(Group)[0].id, capacity_ends_at=now + DAY)
    site.reserve("full", 1, 1, gpu_model="B200", kind="training_plan")
    site.reserve("vague", 1, None)
    site.reserve("next", 2, state="scheduled", starts_at=now + 20 * DAY)
    site.reserve("lapsing", 8, ends_at=now + 3.5 * STEP)
    site.sync(STEP)
    site.sync(STEP)
    return site


def counts(ran):
    columns = "state", "reserved_gpus", "used_gpus", "idle_gpus", "stale"
    return {row["name"]: tuple(row[column] for column in columns) for row in ran.json}


def test_it_lists_reserved_used_and_idle_gpus_now_and_in_the_past(gpufleet, site):
    site.change(site.block, used_nodes=3)
    site.sync(STEP)
    assert counts(gpufleet("reservations", "-o", "json")) == {
        "block": ("active", 32, 24, 8, False),
        "full": ("active", 8, 8, 0, False),
        "next": ("scheduled", 16, 0, 0, False),
        "vague": ("active", 8, None, None, False),
        "lapsing": ("ended", 64, 0, 0, False),  # The last read called it active.
    }
    past = counts(gpufleet("reservations", "--at", "12m", "-o", "json"))
    assert (past["block"], past["lapsing"]) == (("active", 32, 16, 16, False), ("active", 64, 0, 64, False))
    assert "No reservations with --at 18m." in gpufleet("reservations", "--at", "18m").err
    table = gpufleet("reservations")
    assert (table.code, table.err, table.out.count("?")) == (0, "", 2)


@pytest.mark.parametrize(
    ("filter", "names"),
    [
        ("--cluster train", {"block"}),
        ("--group workers", {"block"}),
        ("--node host-2", {"block"}),
        ("--owner finance", {"block"}),
        ("--owner vision", set()),
        ("--label team=fin*", {"block"}),
        ("--kind training_plan", {"full"}),
        ("--gpu-model b200", {"full"}),
        ("--state scheduled", {"next"}),
    ],
)
def test_the_filters_choose_reservations_and_their_events(gpufleet, site, filter, names):
    ran = gpufleet("reservations", *filter.split(), "-o", "json")
    assert (counts(ran).keys(), ran.err) == (names, "")
    if not filter.startswith(("--group", "--node")):
        ran = gpufleet("events", *filter.split(), "--event", "reservation.*", "-o", "json")
        assert ran.code == 0 and len(ran.out.splitlines()) == len(names)


def test_a_state_of_the_wrong_kind_of_thing_is_refused(gpufleet, site):
    assert (
        gpufleet("reservations", "--state", "ready").code == gpufleet("nodes", "--state", "active").code == 2
    )


def test_status_and_the_metrics_show_what_is_idle_and_one_line_for_an_end(gpufleet, site):
    status = gpufleet("status", "-o", "json").json
    assert (status["idle_gpus"], [row["name"] for row in status["idle"]]) == (16, ["block", "vague"])
    assert [(due["kind"], due["gpus"]) for due in status["upcoming"]] == [("reservation_ends", 32)]
    text = gpufleet("status").out
    assert "16 reserved GPUs idle" in text and "Reserved but idle:" in text
    assert (
        "block (aws): the reservation ends for 4 nodes (32 GPUs), used by train [capacity.expiring]" in text
    )
    its_users = gpufleet("status", "--owner", "vision").out
    assert "workers ends for" in its_users and "Needs attention" not in its_users
    metrics = gpufleet("export", "metrics").out
    assert (total(metrics, "reserved_gpus"), total(metrics, "idle_gpus", owner="finance")) == (48, 16)
    assert total(metrics, "idle_gpus", reservation="vague") is None


def test_what_is_unread_never_passes_for_used_or_idle(gpufleet, site):
    site.sync(STEP, unread_reservations=True)
    ran = gpufleet("reservations", "-o", "json")
    assert counts(ran)["block"] == ("active", 32, 16, 16, True) and "may be missing in aws/" in ran.err
    status = gpufleet("status", "-o", "json").json
    assert (status["idle_gpus"], [row["name"] for row in status["idle"]]) == (0, ["block", "full", "vague"])
    assert total(gpufleet("export", "metrics").out, "idle_gpus") is None


def test_its_alert_is_found_by_either_owner_and_silenced_only_for_both(gpufleet, site):
    fleet = Fleet.load()
    for filter in (
        {"owner": "finance"},
        {"cluster": "train"},
        {"group": "workers"},
        {"label": {"team": "fin*"}},
    ):
        assert [alert.subject for alert in fleet.alerts(**filter)] == [site.block]
    for owner, is_silenced in (("vision", False), ("finance", True)):
        fleet.silence("1h", "renewal is under way", owner=owner)
        assert [alert.silenced for alert in fleet.alerts(cluster="train")] == [is_silenced]


def test_diff_has_reservations_and_takes_the_filters(gpufleet, harness_for, world):
    train, tune = (world.add_cluster("aws", name, 2, kind="eks") for name in ("train", "tune"))
    world.add_reservation("aws", "block", 4, used_by=train)
    harness = harness_for("aws")
    harness.events(minutes=0)
    world.resize(train, 1)
    world.fail(tune.nodes[0])
    world.add_reservation("aws", "spare", 1)
    harness.events(minutes=5)

    def changed(*filters):
        rows = gpufleet("diff", "8m", *filters, "-o", "json").json
        return [f"{row['record_type']} {row['change']}" for row in rows]

    assert changed("--kind", "reservation") == ["reservation changed", "reservation added"]
    assert changed("--cluster", "train") == ["group changed", "node removed", "reservation changed"]
    assert changed("--state", "failed") == changed("--node", tune.nodes[0].private_ip) == ["node changed"]
    assert gpufleet("diff", "8m", "--cluster", "trian").code == 2


def test_a_silence_of_the_kind_reservation_covers_what_alerts_shows_for_it(gpufleet, site):
    assert gpufleet("silence", "--for", "1h", "--reason", "renewing", "--kind", "reservation").code == 0
    assert [alert.silenced for alert in Fleet.load().alerts(kind="reservation")] == [True, True]


def test_a_capacity_block_that_ends_early_needs_nobody(gpufleet, harness_for, world):
    cluster = world.add_cluster("aws", "train", 2, kind="auto_scaling_group")
    ends_at = world.now + timedelta(minutes=35)
    world.add_reservation("aws", "block", 2, used_by=cluster, ends_at=ends_at, traits={"block": True})
    harness = harness_for("aws")
    harness.events(minutes=0)
    for node in cluster.nodes:
        node.state = "terminated"
    harness.events()
    assert "Needs attention" not in gpufleet("status").out
    assert total(gpufleet("export", "metrics").out, "shortfall_nodes") == 0
