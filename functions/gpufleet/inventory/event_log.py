"""Committed events, read back from the store."""

from collections.abc import Iterable, Iterator
from datetime import datetime

from gpufleet.inventory.filters import Filter
from gpufleet.model.head import Head
from gpufleet.store.chain import ChainReader
from gpufleet.store.ledger import Ledger
from gpufleet.support.threads import run_each
from gpufleet_schemas import Cluster, Event


class EventLog:
    """Each `read` returns the events committed since the one before, oldest first."""

    def __init__(self, ledger: Ledger, wanted: Filter, since: datetime, until: datetime | None) -> None:
        self._ledger, self._wanted, self._since, self._until = ledger, wanted, since, until
        self._filter = wanted.for_events()
        self._read_through: dict[str, int] = {}

    def read(self) -> list[Event]:
        heads = [head for head in self._ledger.heads() if self._wanted.allows_cloud(head.where.cloud)]
        found = [event for events in run_each(self._new_events, heads) for event in events]
        self._read_through |= {head.scope: head.chain.sequence for head in heads}
        return sorted(found, key=lambda event: (event.time, event.source, event.sequence))

    def _new_events(self, head: Head) -> list[Event]:
        chain, after = ChainReader(self._ledger, head), self._read_through.get(head.scope, 0)
        if not self._wanted.clusters or after == head.chain.sequence:
            return list(filter(self._filter.matches, chain.events(self._since, self._until, after=after)))
        # Only a cluster's own record has its native id. Each cluster of the window is either still in the
        # snapshot or has been removed since, so events after the window count here too.
        current = (held.cluster.record() for held in self._ledger.snapshot(head).values())
        named = {(c.id, c.name): c for c in current if self._wanted.allows_cluster(c)}
        found = []
        for event in chain.events(self._since, after=after):
            if isinstance(record := event.data.record, Cluster) and self._wanted.allows_cluster(record):
                named[record.id, record.name] = record
            if self._until is None or event.time < self._until:
                found.append(event)
        return [event for event in found if self._filter.matches(event, _cluster_ids(event, named.values()))]


def _cluster_ids(event: Event, clusters: Iterable[Cluster]) -> Iterator[str | None]:
    """The ids of those clusters that an event concerns. One about a whole scope has only their names."""
    data = event.data
    yield data.cluster_id
    for cluster in clusters:
        if cluster.id == data.cluster_id if data.cluster_id else cluster.name in data.clusters:
            yield from (cluster.id, cluster.native_id)
