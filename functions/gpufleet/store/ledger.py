"""Reads and writes a store's objects. Only what a head's chain reaches is committed."""

from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from gpufleet.errors import StoreError
from gpufleet.model.change_set import ChangeSet, ChangeSetHeader, Versioned
from gpufleet.model.head import Head
from gpufleet.model.scope import Scope
from gpufleet.model.snapshot import Snapshot, SnapshotHeader, from_lines
from gpufleet.store import layout
from gpufleet.store.formats import decode, decode_head, encode_head, refusing_corruption, unpack
from gpufleet.store.layout import CommitName
from gpufleet.store.objects import Objects, Stored
from gpufleet.support.threads import run_each
from gpufleet_schemas.base import Time

_READ_AHEAD = 256


class HeadAt(NamedTuple):
    head: Head
    version: str | None
    """None for a scope that has no head yet."""


class Cut(Versioned):
    """Where retention cut a scope's chain. It is written before anything is deleted."""

    change_set: str
    """The oldest that is kept. Its snapshot is the scope's state at `since`."""
    since: Time


class Ledger:
    def __init__(self, objects: Objects) -> None:
        self.objects = objects

    def head(self, scope: Scope) -> HeadAt:
        key = layout.head_key(scope)
        stored = self.objects.get(key)
        if stored is None:
            return HeadAt(Head(str(scope)), None)
        return HeadAt(self._decode_head(key, stored), stored.version)

    def scopes(self) -> list[Scope]:
        names = (entry.key.removeprefix(layout.HEADS) for entry in self.objects.entries(layout.HEADS))
        return [Scope.parse(n.removesuffix(".json")) for n in names if n.endswith(".json") and "/" in n]

    def heads(self) -> list[Head]:
        return run_each(lambda scope: self.head(scope).head, self.scopes())

    def swap_head(self, head: Head, version: str | None) -> str | None:
        return self.objects.swap(layout.head_key(head.where), encode_head(head), version)

    def snapshot_lines(self, key: str) -> tuple[SnapshotHeader, list[bytes]]:
        header, lines = unpack(SnapshotHeader, self._committed(key), self.objects.address(key))
        self._expect(key, len(lines) == header.records, "it does not hold the records it counts")
        return header, lines

    def snapshot(self, head: Head) -> Snapshot:
        if head.chain.snapshot is None:
            return {}
        lines = self.snapshot_lines(head.chain.snapshot)[1]
        with refusing_corruption(self.objects.address(head.chain.snapshot)):
            return from_lines(lines)

    def change_set(self, key: str) -> ChangeSet:
        return self._decode_change_set(key, self._committed(key))

    def cut(self, scope: Scope) -> tuple[Cut | None, str | None]:
        """The scope's cut, if retention has made one, and its version."""
        key = layout.retention_key(scope)
        stored = self.objects.get(key)
        return (
            (decode(Cut, stored.body, self.objects.address(key)), stored.version) if stored else (None, None)
        )

    def chain(self, head: Head, *, after: int = 0, since: datetime | None = None) -> Iterator[ChangeSet]:
        """Committed change sets, newest first, back to just after a sequence or to a time.

        With `since`, one from earlier in the same second may come too. The chain ends early where
        retention cut it; any other missing change set is an error.
        """

        def wanted(key: str) -> bool:
            name = CommitName.parse(key)
            return name.sequence > after and (since is None or name.time >= since.replace(microsecond=0))

        ahead: dict[str, Stored | None] = {}
        key, steps = head.chain.change_set, 0
        while key and wanted(key):
            # Most walks are a step or two; a longer one is worth fetching in parallel.
            if key not in ahead and steps >= 2:
                keys = list(filter(wanted, self._keys_before(key, min(_READ_AHEAD, steps * 8))))
                ahead = dict(zip(keys, run_each(self.objects.get, keys), strict=True))
            stored = ahead.get(key) or self.objects.get(key)
            if stored is None and (cut := self.cut(head.where)[0]) and key < cut.change_set:
                return
            change_set = self._decode_change_set(key, stored.body if stored else self._committed(key))
            yield change_set
            key, steps = change_set.header.parent, steps + 1

    def _keys_before(self, key: str, count: int) -> list[str]:
        """A guess at the chain behind `key`. It may hold orphans, which the walk never reaches."""
        scope, sequence, _, _ = CommitName.parse(key)
        first, end = (
            layout.sequence_prefix(layout.CHANGES, scope, n) for n in (max(0, sequence - count), sequence + 1)
        )
        entries = self.objects.entries(f"{layout.CHANGES}{scope}/", first, end)
        return [entry.key for entry in entries if entry.key.endswith(".jsonl.gz")]

    def _decode_head(self, key: str, stored: Stored) -> Head:
        head = decode_head(stored.body, self.objects.address(key))
        self._expect(key, key == f"{layout.HEADS}{head.scope}.json", f"it is the head of {head.scope}")
        self._expect(key, bool(head.run_id), "it names no run")
        return head

    def _decode_change_set(self, key: str, body: bytes) -> ChangeSet:
        header, events = unpack(ChangeSetHeader, body, self.objects.address(key))
        self._expect(key, len(events) == header.events, "it does not hold the events it counts")
        self._expect(key, CommitName.parse(key).sequence == header.sequence, "it is another commit's")
        return ChangeSet(key, header, events)

    def _committed(self, key: str) -> bytes:
        stored = self.objects.get(key)
        if stored is None:
            address = self.objects.address(key)
            raise StoreError(f"{address} is committed but missing. Restore it from a backup.")
        return stored.body

    def _expect(self, key: str, sound: bool, otherwise: str) -> None:
        if not sound:
            with refusing_corruption(self.objects.address(key)):
                raise ValueError(otherwise)
