"""A scope's exact records at a past time, from a snapshot and the record events after it (guarantee 5)."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

from pydantic_core import from_json, to_json

from gpufleet.errors import StoreError, UsageError
from gpufleet.history.log import chain_through, listed
from gpufleet.model.change_set import ChangeSet
from gpufleet.model.head import Head
from gpufleet.model.snapshot import Snapshot, from_lines, parse_line, to_lines
from gpufleet.store.layout import SNAPSHOTS
from gpufleet.store.ledger import Ledger
from gpufleet_schemas.events import RECORD_EVENTS, TYPE_PREFIX

_PARENTS_FIRST = {"cluster": 0, "group": 1, "node": 2}


def snapshot_at(ledger: Ledger, head: Head, time: datetime) -> Snapshot:
    if head.time is None or time >= head.time:
        return ledger.snapshot(head)
    cut = ledger.cut(head.where)[0]
    if cut and time < cut.since:
        raise UsageError(f"retention has deleted the history before {cut.since:%Y-%m-%d %H:%M} UTC")
    kept = listed(ledger, SNAPSHOTS, head.where)
    # Even an orphan's parent is no later than the orphan. A key's time is cut to the second.
    earlier = (name.sequence - 1 for name in kept.values() if name.time + timedelta(seconds=1) <= time)
    later: list[ChangeSet] = []
    for change_set in chain_through(ledger, head, time, search_from=max(earlier, default=0)):
        key = change_set.header.snapshot
        if key is None or key in kept:
            lines = ledger.snapshot_lines(key)[1] if key else []
            return _replayed(lines, later[::-1]) if later else from_lines(lines)
        later.append(change_set)
    if later:
        raise StoreError(f"{head.scope} has no snapshot left from before {time}. Restore one from a backup.")
    return {}


def _replayed(lines: list[bytes], change_sets: list[ChangeSet]) -> Snapshot:
    rows = {(_PARENTS_FIRST[row.record_type], row.id): row.line for row in map(parse_line, lines)}
    for event in (from_json(line) for change_set in change_sets for line in change_set.events):
        if (name := event["type"].removeprefix(TYPE_PREFIX)) in RECORD_EVENTS:
            record = event["data"]["record"]
            key = _PARENTS_FIRST[record["record_type"]], record["id"]
            if name.endswith(".removed"):
                del rows[key]
            else:
                rows[key] = to_json(record)
    return from_lines(rows[key] for key in sorted(rows))


def differences(before: Snapshot, after: Snapshot) -> Iterator[dict[str, Any]]:
    """A row for each record that differs, with `changes` as events have them."""
    old, new = set(to_lines(before)), set(to_lines(after))
    was, now = (
        {(_PARENTS_FIRST[r["record_type"]], r["id"]): r for r in map(from_json, lines)}
        for lines in (old - new, new - old)
    )
    for key in sorted(was.keys() | now.keys()):
        record = now.get(key) or was[key]
        changes = dict(_changes(was[key], now[key], "")) if key in was and key in now else None
        if changes != {}:
            yield {
                "change": "changed" if changes else "added" if key in now else "removed",
                "record_type": record["record_type"],
                "cloud": record["cloud"],
                "cluster_name": record.get("cluster_name", record["name"]),
                "name": record["name"],
                "id": record["id"],
                "changes": changes or {},
            }


def _changes(before: Any, after: Any, path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(before, dict) and isinstance(after, dict):
        for key in sorted(before.keys() | after.keys()):
            yield from _changes(before.get(key), after.get(key), f"{path}{key}.")
    elif before != after:
        yield path[:-1], {"before": before, "after": after}
