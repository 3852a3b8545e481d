"""Makes a cloud's per-node call for the nodes that need it, and for every node once a day.

It runs after all listings, so throttling or the deadline can only delay details, never membership.
"""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import cache

from gpufleet.adapter.caller import Caller, Operation
from gpufleet.adapter.interface import Reader
from gpufleet.config.sync import Settings
from gpufleet.model.head import Reads
from gpufleet.model.observation import Observation
from gpufleet.model.snapshot import Packed, Snapshot, nodes_by_id, packed, with_nodes
from gpufleet.support.failures import Denied, Gone, as_cloud_error
from gpufleet.support.threads import start_each
from gpufleet.sync.collect import pack_node
from gpufleet_schemas import Node

_DAY = 86_400
# An API that fails this often in one sync is down; the rest can wait for the next.
_MAX_FAILURES = 16


class Describer:
    def __init__(
        self, open_reader: Callable[[], Reader], operation: Operation, caller: Caller, settings: Settings
    ) -> None:
        self._reader, self._operation = cache(open_reader), operation
        self._caller, self._settings = caller, settings
        self._refused_clusters: set[str] = set()
        self._failures: list[Exception] = []

    def filled_in(self, found: Observation, previous: Snapshot, last: Reads, now: datetime) -> Observation:
        name, through = self._operation.name, last.described_through or now
        nodes = [node for node in nodes_by_id(found.read).values() if node.instance_id]
        urgent = {*last.undescribed, *(node.id for node in nodes if name in node.pending)}
        turns = {node.id: turn for node in nodes if (turn := _last_turn(node.id, now)) > through}
        due = [node for node in nodes if node.id in urgent or node.id in turns]
        due.sort(key=lambda node: (node.id not in urgent, turns.get(node.id, now)))
        described = self.describe(found.read, due)

        # A machine that has been described before is noted in the head, not marked pending. Otherwise its
        # record would change twice, with an event each time, although nothing about it is new.
        old = nodes_by_id(previous)
        postponed = [
            packed(node.record().model_copy(update={"pending": tuple(p for p in node.pending if p != name)}))
            for node in due
            if node.id not in described and _was_described(old.get(node.id), node, name)
        ]
        unread = (id for id in last.undescribed if id in old and old[id].cluster_id in found.unread)
        return replace(
            found,
            read=with_nodes(found.read, [*described.values(), *postponed]),
            undescribed=tuple(sorted((*(node.id for node in postponed), *unread))),
            described_through=now,
        )

    def describe(self, read: Snapshot, due: Sequence[Packed[Node]]) -> Mapping[str, Packed[Node]]:
        """The nodes that could be described, by id."""

        def describe_one(node: Packed[Node]) -> Packed[Node] | None:
            record = self._ask(node)
            return pack_node(record, read[node.cluster_id].cluster.owner, self._settings) if record else None

        described = {}
        for future in start_each(describe_one, due, self._caller.concurrency):
            try:
                if (node := self._caller.result(future)) and self._operation.name not in node.pending:
                    described[node.id] = node
            except Exception as error:
                self._caller.warn(self._operation, as_cloud_error(error))
        return described

    def _ask(self, node: Packed[Node]) -> Node | None:
        if node.cluster_id in self._refused_clusters or len(self._failures) >= _MAX_FAILURES:
            return None
        try:
            return self._reader().describe_node(node.record())
        except Gone:
            return None  # It left since the listing, which the next sync will show.
        except Denied:
            self._refused_clusters.add(node.cluster_id)
            raise
        except Exception as error:
            self._failures.append(error)
            raise


def _was_described(before: Packed[Node] | None, node: Packed[Node], operation: str) -> bool:
    return before is not None and before.instance_id == node.instance_id and operation not in before.pending


def _last_turn(node_id: str, now: datetime) -> datetime:
    """Each node has a fixed second of the day, so the round needs no per-node state."""
    seconds = (int(now.timestamp()) - zlib.crc32(node_id.encode())) % _DAY
    return now.replace(microsecond=0) - timedelta(seconds=seconds)
