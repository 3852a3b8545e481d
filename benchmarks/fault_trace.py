"""Replays a real fleet's faults through gpufleet, and checks its figures against a separate calculation.

GPUFLEET_FAULT_TRACE names a folder with `fault_trace.json` of the InfiniteHBD trace, published
at https://github.com/stepfun-ai/InfiniteHBD-Trace (Apache-2.0). Each poll that would see a change, or at
which an alert may fall due, is a real sync against the simulator. For the others, only the head's times move.
A PagerDuty and a Slack subscription with the default events deliver to loopback servers.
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
from gpufleet_schemas import Event
from gpufleet_schemas.events import RESOLUTIONS
from gpufleet_sim.config_file import source_table, write_config
from gpufleet_sim.environment import seal_this_process
from gpufleet_sim.http import HttpServer, Reply, Request
from gpufleet_sim.server import simulate
from gpufleet_sim.weather import Refusal
from gpufleet_sim.world import World

CLOUD = "gcp"
SERVERS = 400
POLL_MINUTES = 5
POLLS_A_DAY = 24 * 60 // POLL_MINUTES
SYNCS_PER_COMPACTION = 200
POLLS_TO_SETTLE = 8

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


class Inbox(HttpServer):
    def __init__(self) -> None:
        super().__init__()
        self.bodies: list[Any] = []

    def answer(self, request: Request) -> Reply:
        self.bodies.append(json.loads(request.body))
        return Reply({"status": "success"}, 202)

    def refusal(self, kind: Refusal, call: str) -> Reply:
        return Reply(b"", 500)


def replay(trace: list[Entry], polls: int, folder: Path, pager: Inbox, chat: Inbox) -> dict[str, float]:
    world = World(seed=1)
    start, cluster = world.now, world.add_cluster(CLOUD, "trace", SERVERS)
    nodes = dict(zip(sorted({entry["node_id"] for entry in trace}), cluster.nodes, strict=False))
    by_poll = {
        poll: list(group) for poll, group in groupby(sorted(trace, key=first_poll_after), first_poll_after)
    }
    faults: Counter[str] = Counter()
    os.environ.update(PAGER_KEY="0" * 32, CHAT_ADDRESS=chat.endpoint)
    subscriptions = [
        {"name": "pager", "pagerduty": "env:PAGER_KEY", "endpoint": pager.endpoint},
        {"name": "chat", "slack": "env:CHAT_ADDRESS"},
    ]
    with simulate(CLOUD, world) as server:
        path = write_config(folder, [source_table(server, folder)], subscription=subscriptions)
        fleet, count = Fleet.load(path, clock=world.clock), 0
        is_waiting = False
        [target], _ = fleet.engine.targets(fleet.config.sources)
        for poll in range(polls + 1):
            if poll not in (0, polls) and poll not in by_poll and not is_waiting:
                continue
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
            count, is_waiting = count + 1, may_alert_by_time_alone(fleet, target)
        history = fleet.history()
        [reliability], [hours], incidents = (
            history.report(name, start, world.now) for name in ("reliability", "gpu-hours", "incidents")
        )
        for node in cluster.nodes:
            world.recover(node)
        for _ in range(POLLS_TO_SETTLE):
            world.now += timedelta(minutes=POLL_MINUTES)
            fleet.engine.sync(target)
    expect_sound_alerts(fleet.events(since=start), {row["incident_id"] for row in incidents})
    repairs = [row["repair_minutes"] for row in incidents if row["repair_minutes"] is not None]
    return reliability | hours | {"repair_minutes_mean": sum(repairs) / len(repairs)}


def may_alert_by_time_alone(fleet: Fleet, target: Target) -> bool:
    health = fleet.ledger.head(target.scope).head.health
    is_settling = any(a.covers and all(each.closed_at for each in a.incidents) for a in health.alerts)
    return is_settling or health.short_seconds.keys() != {a.subject for a in health.alerts if not a.incidents}


def expect_sound_alerts(events: list[Event], incident_ids: set[str]) -> None:
    raised = [event.data.alert_id for event in events if event.name in RESOLUTIONS]
    resolved = [event.data.alert_id for event in events if event.name in RESOLUTIONS.values()]
    if Counter(raised) != Counter(resolved) or len(set(raised)) != len(raised):
        raise SystemExit("An alert was not raised once and resolved once.")
    if uncovered := incident_ids - {id for event in events for id in event.data.incident_ids}:
        raise SystemExit(f"No alert covers {len(uncovered)} of the incidents.")
    print(f"{len(raised)} alerts cover all {len(incident_ids)} incidents, and each was resolved.")


def skip_quiet_polls(fleet: Fleet, target: Target, last: datetime) -> None:
    head, version = fleet.ledger.head(target.scope)
    read = {"read_at": last}
    clusters = {id: replace(status, **read) for id, status in head.reads.clusters.items()}
    reads = replace(head.reads, listing=replace(head.reads.listing, **read), clusters=clusters)
    fleet.ledger.swap_head(replace(head, reads=reads, time=last), version)


def main() -> None:
    if not (source := os.environ.get("GPUFLEET_FAULT_TRACE")):
        print("Skipped: GPUFLEET_FAULT_TRACE names no folder.")
        return
    seal_this_process()
    trace = json.loads((Path(source) / "fault_trace.json").read_text(encoding="utf-8"))
    polls = max(map(first_poll_after, trace)) + 1
    with tempfile.TemporaryDirectory() as folder, Inbox() as pager, Inbox() as chat:
        expected, found = calculate(trace, polls), replay(trace, polls, Path(folder), pager, chat)
    pages, weeks = sum(body["event_action"] == "trigger" for body in pager.bodies), polls / POLLS_A_DAY / 7
    for what, number in (("pages", pages), ("chat messages", len(chat.bodies))):
        print(f"{number} {what}, {number / weeks:.2f} a week.")
    print("\n| Figure | gpufleet | Separate calculation |\n|---|---|---|")
    for name, value in expected.items():
        print(f"| `{name}` | {found[name]:,.8g} | {value:,.8g} |")
    if wrong := [name for name, value in expected.items() if not math.isclose(found[name], value)]:
        raise SystemExit(f"These differ: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
