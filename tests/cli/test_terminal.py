"""Every table on a narrow terminal, with long names, other scripts and a dead rack."""

import io
import re
import sys
from fnmatch import fnmatchcase

import pytest
from rich.cells import cell_len

from gpufleet.cli.main import run
from gpufleet.cli.output import print_table

LONG = [f"foundation-model-pretraining-experiment-{n:02}-production-east" for n in (2, 12)]
COLOUR = re.compile(r"\x1b\[[\d;]*m")


class Terminal(io.TextIOWrapper):
    def isatty(self):
        return True


@pytest.fixture
def screen(monkeypatch):
    """What a function prints on a terminal."""

    def screen(width, printing, encoding="utf-8"):
        terminal = Terminal(io.BytesIO(), encoding, write_through=True)
        with monkeypatch.context() as patch:
            for name, value in (("COLUMNS", str(width)), ("TERM", "xterm")):
                patch.setenv(name, value)
            patch.setattr(sys, "stdout", terminal)
            patch.setattr(sys, "stderr", terminal)
            printing()
        return terminal.buffer.getvalue().decode(encoding)

    monkeypatch.delenv("NO_COLOR", raising=False)
    return screen


@pytest.fixture
def troubled(gpufleet, harness_for, world):
    first, _ = (world.add_cluster("yandex", name, 2, labels={"team": "机器学习平台"}) for name in LONG)
    rack = world.add_cluster("yandex", "rack-a", 18, labels={"team": "поиск"})
    harness = harness_for("yandex", shortfall_after="1m")
    harness.events(minutes=0)
    world.fail(first.nodes[0])
    harness.events(minutes=2)
    for node in rack.nodes:
        world.fail(node)
    harness.events(minutes=2)
    harness.events(minutes=2)
    return harness


def test_every_table_fits_and_status_leads_with_the_worst(troubled, gpufleet, screen):
    commands = ["status", "alerts", "clusters", "groups", "nodes", "events", "diff 9m", "report incidents"]
    for width in (80, 120):
        for command in commands:
            shown = COLOUR.sub("", screen(width, lambda words=command: run(words.split())))
            assert "rack-a" in shown and max(map(cell_len, shown.splitlines())) <= width, shown

    lines = gpufleet("status").out.splitlines()
    [rack] = (line for line in lines if "rack-a" in line)
    assert lines[0] == "24 of 176 GPUs ready; 2 open alerts" and lines.index(rack) == 4
    assert re.match(r"critical .* UTC +6m +rack-a \(yandex\): 18 nodes \(144 GPUs\) failed", rack)
    assert LONG[0] in lines[5]

    assert re.search(r"rack-a .* 0/18 +0/144\n", gpufleet("clusters").out)
    [row] = gpufleet("groups", "--cluster", LONG[0], "-o", "json").json
    assert [row[key] for key in ("ready_nodes", "total_nodes", "ready_gpus", "total_gpus")] == [1, 2, 8, 16]
    [node] = gpufleet("nodes", "--cluster", LONG[0], "--state", "failed", "-o", "json").json
    since = node["down_since"][:16].replace("T", " ")
    assert f"since {since} UTC (8m)" in gpufleet("nodes").out


def test_only_a_terminal_is_shortened_or_coloured(troubled, gpufleet, screen, monkeypatch):
    fitted = screen(80, lambda: run(["nodes"]))
    assert "\x1b[31m" in fitted and LONG[0] not in fitted and "Left out to fit: owner" in fitted
    pasted = re.search(r"\S+…12\S+", fitted)[0]
    assert {row["cluster_name"] for row in gpufleet("nodes", "--cluster", pasted, "-o", "json").json} == {
        LONG[1]
    }
    wide = screen(80, lambda: run(["nodes", "--wide"]))
    assert LONG[0] in wide and "LAUNCHED AT" in wide
    piped = gpufleet("nodes").out
    assert LONG[0] in piped and "OWNER" in piped and not {"\x1b", "…"} & set(piped)
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in screen(80, lambda: run(["status"]))

    picked = ("clusters", "--cluster", "rack-a", "--columns", "owner,ready-nodes")
    assert gpufleet(*picked).out.split() == ["OWNER", "READY", "NODES", "поиск", "0"]
    assert gpufleet(*picked, "-o", "csv").out.split() == ["owner,ready_nodes", "поиск,0"]
    assert gpufleet(*picked, "-o", "json").json == [{"owner": "поиск", "ready_nodes": 0}]
    assert gpufleet("events", "--event", "sync.*", "--columns", "event", "-o", "json").json == {
        "event": "sync.baseline"
    }
    ran = gpufleet("nodes", "--columns", "nmae")
    assert (ran.code, ran.out) == (2, "") and "no column 'nmae'" in ran.err


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
@pytest.mark.parametrize(
    "names",
    [
        LONG,
        [f"research-platform-shared-training-cluster-primary-nodes{part}-a" for part in ("", "-gpu")],
        [f"research-platform-shared-{team}-training-cluster-primary" for team in ("vision", "speech")],
        [
            f"ocid1.instance.oc1.iad.anuwcljt5xk2mfyc3vd6oq4w{x}7bhz2kapl6ne3rgu5yi4sjc2tm7dwfx3oa"
            for x in "ab"
        ],
        [f"{'大规模训练集群-' * 4}{number}" for number in "一二"],
    ],
)
def test_shortened_names_stay_distinct_and_on_one_line(screen, names, encoding):
    rows = [{"name": name, "state": "ready"} for name in names]
    lines = COLOUR.sub("", screen(60, lambda: print_table(rows, ["name", "state"]), encoding)).splitlines()
    assert len(lines) == 3 and max(map(cell_len, lines)) <= 60
    whole = [name.encode(encoding, "backslashreplace").decode(encoding) for name in names]
    for name, line in zip(whole, lines[1:], strict=True):
        assert [each for each in whole if fnmatchcase(each, line.split()[0].replace("…", "*"))] == [name]


def test_a_row_that_cannot_fit_is_printed_one_field_to_a_line(screen):
    row = {f"figure_{n}": 1_000_000 + n for n in range(9)}
    lines = COLOUR.sub("", screen(40, lambda: print_table([row], list(row)))).splitlines()
    assert lines == [*(f"FIGURE {n}  1,000,00{n}" for n in range(9)), ""]


def test_help_shows_flags_without_a_type(gpufleet):
    for command in ([], ["sync"], ["export"], ["export", "prometheus"]):
        text = gpufleet(*command, "--help").out
        assert "--verbose" in text and "<bool>" not in text


def test_lone_machines_are_told_apart_by_where_they_are(gpufleet, harness_for, world, screen):
    accounts = ["111122223333", "444455556666"]
    lone = [world.add_cluster("aws", "lone", 1, account=each, kind="unclustered") for each in accounts]
    harness = harness_for("aws")
    harness.configure({"accounts": accounts, "role": "reader"})
    harness.events(minutes=0)
    for cluster in lone:
        world.fail(cluster.nodes[0])
    harness.events()
    for account in accounts:
        assert f"unclustered (aws/{account}/us-east-1): i-" in gpufleet("status").out
        assert f"unclustered (aws/{account}/us-east-1) lost" in gpufleet("alerts").out
        assert account in gpufleet("clusters").out
    life = screen(80, lambda: run(["find", lone[0].nodes[0].instance_id]))
    assert life.count("VALID FROM") == 1, life


def test_a_cause_that_all_regions_share_is_said_once(gpufleet, harness_for, screen):
    harness = harness_for("aws")
    regions = [f"{area}-{number}" for area in ("us-east", "us-west", "eu-west") for number in (1, 2)]
    harness.configure({"regions": regions, "accounts": ["444455556666"], "role": "reader"})
    harness.server.identities.untrusting = {"444455556666"}
    for command in ("sync", "check", "status"):
        shown = screen(200, lambda words=command: run([words]))
        assert shown.count("role/reader") == 1, shown
    assert "6 stale scopes with no known clusters" in shown
