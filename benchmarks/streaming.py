"""Whole-process time and peak memory of the commands whose output has no bound.

Real syncs make two change sets, in which every node fails and then recovers. Each scope's chain is those
two over and over, renumbered, since syncing a million events would take most of the time.
"""

import argparse
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from datetime import timedelta
from itertools import cycle
from multiprocessing import get_context
from pathlib import Path

from benchmarks.measure import GPUFLEET, print_table, run
from benchmarks.stage import staged
from gpufleet import Fleet
from gpufleet.model.head import Head
from gpufleet.store.chain import ChainReader
from gpufleet.store.formats import pack
from gpufleet.store.layout import CHANGES, CommitName
from gpufleet.store.ledger import Ledger

FORMATS = ("table", "json", "csv")


def lengthen(config: Path, events: int) -> None:
    ledger = Fleet.load(config).ledger
    heads = ledger.heads()
    for head in heads:
        _lengthen_chain(ledger, head, events // len(heads))


def _lengthen_chain(ledger: Ledger, head: Head, events: int) -> None:
    chain = head.chain
    for _, header, lines in cycle(list(ChainReader(ledger, head).newest_first(after=1))[::-1]):
        if chain.last_event >= events:
            break
        time = head.time and head.time + timedelta(milliseconds=chain.sequence)
        assert time
        key = CommitName(head.where, chain.sequence + 1, time, head.run_id).key(CHANGES)
        place = {
            "sequence": chain.sequence + 1,
            "parent": chain.change_set,
            "first_event": chain.last_event + 1,
        }
        ledger.objects.put(key, pack(header.model_copy(update=place | {"time": time}), lines))
        chain = replace(
            chain, sequence=chain.sequence + 1, change_set=key, last_event=chain.last_event + len(lines)
        )
    assert ledger.swap_head(replace(head, chain=chain), ledger.head(head.where).version)


def measured(what: str, config: Path, *command: str) -> tuple[object, ...]:
    cost = run(GPUFLEET, "-c", config, *command)
    return what, cost.seconds, round(cost.megabytes)


def rows(events: int, sql_rows: int) -> Iterator[tuple[object, ...]]:
    for scopes, clusters, nodes in ((20, 1, 100), (1, 5, 5000)):
        accounts = tuple(f"{111122220000 + number}" for number in range(scopes))
        with staged("aws", clusters, nodes, accounts) as stage:
            stage.source |= {"role": "reader", "accounts": accounts}
            config = stage.config("store")
            for _ in range(3):
                run(GPUFLEET, "sync", "-c", config)
                stage.churn(1)
            # A child's peak memory is never less than its parent's was, so this process must stay small.
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                pool.submit(lengthen, config, events).result()
            shape = f"{events:,} events, {clusters * nodes:,} a sync"
            yield measured(f"`events --event alerts`, {shape}", config, "events", "--event", "alerts")
            for format in FORMATS if scopes > 1 else ():
                yield measured(f"`events -o {format}`, {shape}", config, "events", "-o", format)
            if scopes > 1:
                query = (
                    f"SELECT range AS n, 'node-' || range AS name, range / 8 AS share FROM range({sql_rows})"
                )
                for format in FORMATS:
                    yield measured(
                        f"`sql -o {format}`, {sql_rows:,} rows", config, "sql", query, "-o", format
                    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--rows", type=int, default=10_000_000)
    options = parser.parse_args()
    print_table(("What", "Seconds", "Peak MB"), rows(options.events, options.rows))
