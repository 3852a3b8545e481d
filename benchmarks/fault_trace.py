"""Replays a real fleet's faults through gpufleet, and checks its figures against a separate calculation.

GPUFLEET_FAULT_TRACE names a folder with `fault_trace.json` of the InfiniteHBD trace, published
at https://github.com/stepfun-ai/InfiniteHBD-Trace (Apache-2.0). Each poll that would see a change is a real
sync against the simulator. For the polls between those, only the head's read times move, as they would.
"""

import json
import math
import os
import tempfile
from collections import Counter
from dataclasses import replace
from datetime import datetime, timedelta
from fractions import Fraction
from itertools import groupby
from pathlib import Path
from typing import Any

from gpufleet import Fleet
from gpufleet.history.tables.compactor import compact
from gpufleet.sync.discover import Target
from gpufleet_sim.config_file import source_table, write_config
from gpufleet_sim.environment import seal_this_process
from gpufleet_sim.server import simulate
from gpufleet_sim.world import World

CLOUD = "gcp"
SERVERS = 400
POLL_MINUTES = 5
POLLS_A_DAY = 24 * 60 // POLL_MINUTES
SYNCS_PER_COMPACTION = 200

Entry = dict[str, Any]


def first_poll_after(entry: Entry) -> int:
    return math.ceil(Fraction(str(entry["event_time"])) * POLLS_A_DAY)


def calculate(trace: list[Entry], polls: int) -> dict[str, float]:
    """The figures from the set of polls at which each server is down. It uses no code of gpufleet's."""
    repairs, incidents, down_polls = [], 0, 0
    for server in {entry["node_id"] for entry in trace}:
        starts, ends = (
            sorted(first_poll_after(e) for e in trace if (e["node_id"], e["event_type"]) == (server, kind))
            for kind in ("fault_start", "fault_end")
        )
        ends += [polls + 1] * (len(starts) - len(ends))
        down = {poll for start, end in zip(starts, ends, strict=True) for poll in range(start, end)}
        down_polls += len(down - {polls})
        for first in (poll for poll in down if poll - 1 not in down and 0 < poll < polls):
            incidents += 1
            length = next(n for n in range(polls + 2) if first + n not in down)
            if first + length <= polls:
                repairs.append(length * POLL_MINUTES)
    repairs.sort()
    node_days = (SERVERS * polls - down_polls) / POLLS_A_DAY
    return {
        "incidents": incidents,
        "ready_node_days": node_days,
        "incidents_per_1000_node_days": 1000 * incidents / node_days,
        "repair_minutes_median": repairs[math.ceil(len(repairs) / 2) - 1],
        "repair_minutes_p90": repairs[math.ceil(Fraction(9, 10) * len(repairs)) - 1],
        "repair_minutes_mean": sum(repairs) / len(repairs),
        "availability": 1 - down_polls / (SERVERS * polls),
        "coverage": 1,
    }


def replay(trace: list[Entry], polls: int, folder: Path) -> dict[str, float]:
    world = World(seed=1)
    start, cluster = world.now, world.add_cluster(CLOUD, "trace", SERVERS)
    nodes = dict(zip(sorted({entry["node_id"] for entry in trace}), cluster.nodes, strict=False))
    by_poll = {
        poll: list(group) for poll, group in groupby(sorted(trace, key=first_poll_after), first_poll_after)
    }
    faults: Counter[str] = Counter()
    with simulate(CLOUD, world) as server:
        fleet = Fleet.load(write_config(folder, [source_table(server, folder)]), clock=world.clock)
        [target], _ = fleet.engine.targets(fleet.config.sources)
        for count, poll in enumerate(sorted({0, polls, *by_poll})):
            world.now = start + timedelta(minutes=poll * POLL_MINUTES)
            for entry in by_poll.get(poll, ()):
                faults[entry["node_id"]] += 1 if entry["event_type"] == "fault_start" else -1
            for name, open_faults in faults.items():
                (world.fail if open_faults else world.recover)(nodes[name])
            if poll:
                skip_quiet_polls(fleet, target, world.now - timedelta(minutes=POLL_MINUTES))
            if errors := fleet.engine.sync(target).errors:
                raise SystemExit("\n".join(errors))
            if count % SYNCS_PER_COMPACTION == 0:
                compact(fleet.ledger, fleet.config, world.now)
    history = fleet.history()
    [reliability], [hours], incidents = (
        history.report(name, start, world.now) for name in ("reliability", "gpu-hours", "incidents")
    )
    repairs = [row["repair_minutes"] for row in incidents if row["repair_minutes"] is not None]
    return reliability | hours | {"repair_minutes_mean": sum(repairs) / len(repairs)}


def skip_quiet_polls(fleet: Fleet, target: Target, last: datetime) -> None:
    head, version = fleet.ledger.head(target.scope)
    read = {"read_at": last}
    clusters = {id: replace(status, **read) for id, status in head.reads.clusters.items()}
    reads = replace(head.reads, listing=replace(head.reads.listing, **read), clusters=clusters)
    fleet.ledger.swap_head(replace(head, reads=reads), version)


def main() -> None:
    if not (source := os.environ.get("GPUFLEET_FAULT_TRACE")):
        print("Skipped: GPUFLEET_FAULT_TRACE names no folder.")
        return
    seal_this_process()
    trace = json.loads((Path(source) / "fault_trace.json").read_text(encoding="utf-8"))
    polls = max(map(first_poll_after, trace)) + 1
    with tempfile.TemporaryDirectory() as folder:
        expected, found = calculate(trace, polls), replay(trace, polls, Path(folder))
    print("| Figure | gpufleet | Separate calculation |\n|---|---|---|")
    for name, value in expected.items():
        print(f"| `{name}` | {found[name]:,.8g} | {value:,.8g} |")
    if wrong := [name for name, value in expected.items() if not math.isclose(found[name], value)]:
        raise SystemExit(f"These differ: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
