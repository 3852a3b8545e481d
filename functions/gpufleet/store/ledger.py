"""A store's heads, and the snapshots that they name. Change sets are read in `chain.py`."""

from typing import NamedTuple

from gpufleet.errors import StoreError
from gpufleet.model.head import Head
from gpufleet.model.scope import Scope
from gpufleet.model.snapshot import Snapshot, SnapshotHeader, from_lines
from gpufleet.store import layout
from gpufleet.store.formats import (
    decode_head,
    encode_head,
    refusing_corruption,
    unpack,
    unpack_overflow,
    with_overflow,
)
from gpufleet.store.objects import Objects, Stored
from gpufleet.support.threads import run_each


class HeadAt(NamedTuple):
    head: Head
    version: str | None
    """None for a scope that has no head yet."""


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
        header, lines = unpack(SnapshotHeader, self.committed_body(key), self.objects.address(key))
        self.expect(key, len(lines) == header.records, "it does not hold the records it counts")
        return header, lines

    def snapshot(self, head: Head) -> Snapshot:
        if head.chain.snapshot is None:
            return {}
        lines = self.snapshot_lines(head.chain.snapshot)[1]
        with refusing_corruption(self.objects.address(head.chain.snapshot)):
            return from_lines(lines)

    def _decode_head(self, key: str, stored: Stored) -> Head:
        head = decode_head(stored.body, self.objects.address(key))
        self.expect(key, key == f"{layout.HEADS}{head.scope}.json", f"it is the head of {head.scope}")
        self.expect(key, bool(head.run_id), "it names no run")
        if head.overflow:
            body, address = self.committed_body(head.overflow), self.objects.address(head.overflow)
            return with_overflow(head, unpack_overflow(body, address))
        return head

    def committed_body(self, key: str) -> bytes:
        stored = self.objects.get(key)
        if stored is None:
            address = self.objects.address(key)
            raise StoreError(f"{address} is committed but missing. Restore it from a backup.")
        return stored.body

    def expect(self, key: str, sound: bool, otherwise: str) -> None:
        """Refuse an object as corrupt unless it is sound."""
        if not sound:
            with refusing_corruption(self.objects.address(key)):
                raise ValueError(otherwise)
