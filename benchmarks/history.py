"""A year of history for 10,000 nodes: how long each question takes, and how large the store is.

The first sync is a real one, against the four simulated clouds. The year's commits come from the real
`reconcile`, fed failures, repairs and outages directly. Syncs that would change nothing are skipped, and so
are snapshots that compaction would thin away unread.
"""

import argparse
import random
import resource
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from gpufleet import Fleet
from gpufleet.config.history import HistorySettings
from gpufleet.history.queries import REPORTS, History
from gpufleet.history.tables.compactor import compact
from gpufleet.model.head import Head
from gpufleet.model.observation import Observation
from gpufleet.model.scope import Scope
from gpufleet.model.snapshot import nodes_by_id, packed
from gpufleet.reconcile import reconcile
from gpufleet.store.folder import FolderObjects
from gpufleet.store.ledger import Ledger
from gpufleet.sync.commit import write_commit
from gpufleet.sync.engine import new_run
from gpufleet_sim.config_file import source_table, write_config
from gpufleet_sim.environment import seal_this_process
from gpufleet_sim.server import simulate
from gpufleet_sim.world import World

INTERVAL = timedelta(minutes=5)
SYNCS_A_DAY = 288
FAILURES_PER_NODE_DAY = 0.0043
"""As in the trace that fault_trace.py replays."""
OUTAGES_PER_SCOPE_DAY = 0.1
RUNS = 3
PLACES = {
    "aws": ("regions", "region", ["us-east-1", "us-east-2", "us-west-2", "eu-west-1", "eu-north-1"]),
    "gcp": ("projects", "account", [f"simulated-project-{n}" for n in range(5)]),
    "oci": ("compartments", "account", [f"ocid1.compartment.oc1..simulated{n}" for n in range(5)]),
    "yandex": ("folders", "account", [f"b1gsimulated0000000{n}" for n in range(5)]),
}


class UnsyncedFolder(FolderObjects):
    """Waiting for the disk would be most of the time it takes to generate a year."""

    def put(self, key: str, body: bytes) -> None:
        (self.root / key).parent.mkdir(parents=True, exist_ok=True)
        (self.root / key).write_bytes(body)


def first_sync(folder: Path, world: World, nodes: int) -> Fleet:
    """20 scopes of two clusters each."""
    with ExitStack() as servers:
        sources = []
        for cloud, (key, argument, places) in PLACES.items():
            for number, place in enumerate(places * 2):
                labels = {"team": f"team-{number % 7}", "project": f"project-{number}"}
                world.add_cluster(cloud, f"{cloud}-{number}", nodes // 40, labels=labels, **{argument: place})
            sources.append(
                source_table(servers.enter_context(simulate(cloud, world)), folder) | {key: places}
            )
        fleet = Fleet.load(write_config(folder, sources), clock=world.clock)
        if errors := [error for result in fleet.sync() for error in result.errors]:
            raise SystemExit("\n".join(errors))
    return fleet


def plan(
    ids: list[str], syncs: int, chance: random.Random
) -> tuple[dict[int, dict[str, str]], dict[int, int]]:
    """By the number of a sync: the nodes' new states, and how many syncs were missed before it."""
    states: dict[int, dict[str, str]] = defaultdict(dict, {syncs: {}})
    days = syncs / SYNCS_A_DAY
    for _ in range(round(len(ids) * days * FAILURES_PER_NODE_DAY)):
        id, failed = chance.choice(ids), chance.randrange(1, syncs)
        states[failed][id] = "failed"
        if (repaired := failed + 1 + int(chance.expovariate(1 / SYNCS_A_DAY))) <= syncs:
            states[repaired][id] = "ready"
    return states, dict.fromkeys(chance.sample(sorted(states), round(days * OUTAGES_PER_SCOPE_DAY)), 12)


def read_again_at(head: Head, time: datetime) -> Head:
    """The head after syncs that changed nothing."""
    clusters = {id: replace(status, read_at=time) for id, status in head.reads.clusters.items()}
    listing = replace(head.reads.listing, read_at=time)
    return replace(head, reads=replace(head.reads, listing=listing, clusters=clusters))


def live_through(fleet: Fleet, days: int) -> int:
    """Returns the number of change sets."""
    ledger, chance, total = Ledger(UnsyncedFolder(Path(fleet.config.store))), random.Random(1), 0
    start, syncs = fleet.now(), days * SYNCS_A_DAY - 1
    for scope in ledger.scopes():
        at = ledger.head(scope)
        snapshot = ledger.snapshot(at.head)
        nodes = nodes_by_id(snapshot)
        states, missed = plan(sorted(nodes), syncs, chance)
        ticks = sorted(states)
        for previous, tick, following in zip([0, *ticks], ticks, [*ticks[1:], syncs], strict=False):
            read = {id: replace(rows, nodes=dict(rows.nodes)) for id, rows in snapshot.items()}
            for id, state in states[tick].items():
                node = nodes[id].record().model_copy(update={"state": state})
                read[node.cluster_id].nodes[id] = packed(node)
            head = read_again_at(at.head, start + INTERVAL * max(previous, tick - 1 - missed.get(tick, 0)))
            run = new_run(fleet.config, head, start + INTERVAL * tick, "")
            commit = reconcile(run, head, snapshot, Observation(read=read))
            if tick < syncs - SYNCS_A_DAY:
                ends_day = following // SYNCS_A_DAY > tick // SYNCS_A_DAY or following >= syncs - SYNCS_A_DAY
                commit = replace(commit, snapshot_is_new=ends_day and commit.snapshot_is_new)
            at, snapshot = write_commit(ledger, at, commit, bus=None), commit.snapshot
        total += at.head.chain.sequence
    return total


def copy_widely(fleet: Fleet, folder: Path) -> None:
    """A store of 100 scopes, each with the records of two of the fleet's."""
    ledger, snapshots = Ledger(UnsyncedFolder(folder)), list(map(fleet.ledger.snapshot, fleet.ledger.heads()))
    for number in range(100):
        at = ledger.head(Scope("aws", f"{number:012d}", "us-east-1"))
        read = snapshots[number % len(snapshots)] | snapshots[(number + 1) % len(snapshots)]
        run = new_run(fleet.config, at.head, fleet.now(), "")
        write_commit(ledger, at, reconcile(run, at.head, {}, Observation(read=read)), bus=None)


def compact_alone(folder: Path, now: datetime) -> str:
    """Runs in a process of its own, so that the peak is the compactor's."""
    took = seconds(lambda: compact(Ledger(FolderObjects(folder)), HistorySettings(), now))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return f"{took:.1f} s, {peak:,.0f} MB at most"


def wide_rows(fleet: Fleet, folder: Path, nodes: int) -> Iterator[tuple[str, str]]:
    copy_widely(fleet, folder)
    for what, days in (("first run", 0), ("next day", 1)):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            result = process.submit(compact_alone, folder, fleet.now() + timedelta(days=days)).result()
        yield f"Compact 100 scopes of {nodes // 10:,} nodes, {what}", result


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def questions(fleet: Fleet, start: datetime, now: datetime) -> Iterator[tuple[str, Callable[[], object]]]:
    def history() -> History:
        return History(fleet.ledger, fleet.config, now)

    def report(name: str, since: datetime | None, *by: str) -> object:
        return history().report(name, since, by=by)

    for name in REPORTS:
        yield f"`report {name}`, all of it", partial(report, name, start)
    for by in ("owner", "label:project", "day"):
        yield f"`report gpu-hours --by {by}`, all of it", partial(report, "gpu-hours", start, by)
    yield "`report gpu-hours`, 30 days", partial(report, "gpu-hours", None)
    middle = start + (now - start) / 2 + timedelta(hours=7)
    yield "`--at`, half-way", lambda: history().at(middle)
    yield "`diff`, half-way to now", lambda: history().diff(middle, now)
    yield "`find` an IP address", lambda: history().find("10.0.1.7")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=10_000)
    parser.add_argument("--days", type=int, default=365)
    arguments = parser.parse_args(sys.argv[1:] if __name__ == "__main__" else [])
    seal_this_process()
    with tempfile.TemporaryDirectory() as folder:
        world = World(seed=1)
        fleet, start = first_sync(Path(folder), world, arguments.nodes), world.now
        change_sets = live_through(fleet, arguments.days)
        now = start + timedelta(days=arguments.days) - INTERVAL
        rows = [("Nodes, days, change sets", f"{arguments.nodes:,}; {arguments.days}; {change_sets:,}")]
        for what in ("Compact all of it at once", "Compact again"):
            took = seconds(lambda: compact(fleet.ledger, fleet.config, now, seconds=3600))
            rows.append((what, f"{took:.1f} s"))
        for what, ask in questions(fleet, start, now):
            began = time.process_time()
            took = statistics.median(seconds(ask) for _ in range(RUNS))
            rows.append((what, f"{took:.2f} s; {(time.process_time() - began) / RUNS:.2f} s of CPU"))
        sizes = {entry.key: entry.size for entry in fleet.ledger.objects.entries("")}
        naive = (
            sum(sizes[head.chain.snapshot or ""] for head in fleet.ledger.heads())
            * arguments.days
            * SYNCS_A_DAY
        )
        store = sum(sizes.values())
        rows.append(("Store", f"{store / 1e6:,.0f} MB"))
        rows.append(
            ("A gzipped snapshot per sync", f"{naive / 1e6:,.0f} MB, {naive / store:.0f} times as much")
        )
        rows += wide_rows(fleet, Path(folder) / "wide", arguments.nodes)
    print("| Measure | Result |\n|---|---|", *(f"| {what} | {result} |" for what, result in rows), sep="\n")


if __name__ == "__main__":
    main()
