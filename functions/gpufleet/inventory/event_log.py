"""Committed events, read back from the store."""

from collections.abc import Iterable, Iterator
from datetime import datetime

from gpufleet.inventory.filters import Filter
from gpufleet.model.head import Head
from gpufleet.store.chain import ChainReader
from gpufleet.store.ledger import Ledger
from gpufleet.support.threads import run_each
from gpufleet_schemas import Event


class EventLog:
    """Each `read` returns the events committed since the one before, oldest first."""

    def __init__(self, ledger: Ledger, wanted: Filter, since: datetime, until: datetime | None) -> None:
        self._ledger, self._wanted, self._since, self._until = ledger, wanted, since, until
        self._read_through: dict[str, int] = {}

    def read(self) -> list[Event]:
        heads = [head for head in self._ledger.heads() if self._wanted.allows_cloud(head.where.cloud)]
        found = run_each(lambda head: list(self._new_events(head)), heads)
        self._read_through |= {head.scope: head.chain.sequence for head in heads}
        return _oldest_first(event for events in found for event in events)

    def _new_events(self, head: Head) -> Iterator[Event]:
        after = self._read_through.get(head.scope, 0)
        events = ChainReader(self._ledger, head).events(self._since, self._until, after=after)
        return filter(self._wanted.allows_event, events)


def _oldest_first(events: Iterable[Event]) -> list[Event]:
    return sorted(events, key=lambda event: (event.time, event.source, event.sequence))
