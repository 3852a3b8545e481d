"""A store's heads, and the snapshots that they name. Change sets are read in `chain.py`."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple, TypeVar

from gpufleet.errors import DamageError
from gpufleet.model.head import Head
from gpufleet.model.scope import Scope
from gpufleet.model.snapshot import Contents, Snapshot, SnapshotHeader, from_lines
from gpufleet.store import layout
from gpufleet.store.damage import Damage
from gpufleet.store.formats import (
    decode_head,
    encode_head,
    refusing_corruption,
    unpack,
    unpack_overflow,
    with_overflow,
)
from gpufleet.store.objects import Objects, Stored
from gpufleet.support.threads import run_each, start

R = TypeVar("R")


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
        try:
            return HeadAt(self._whole(self.bare_head(key, stored)), stored.version)
        except DamageError:
            # Cleaning may have deleted the overflow of a head that has just been replaced.
            if self.objects.get(key) == stored:
                raise
            return self.head(scope)

    def head_unless_lost(self, scope: Scope) -> HeadAt:
        """A lost head is never taken for a first run."""
        at = self.head(scope)
        if at.version is None and self._has_committed(scope):
            at = self.head(scope)
            if at.version is None:
                raise DamageError(
                    f"{scope} has history in {self.objects.address(layout.CHANGES)} but no head"
                )
        return at

    def each_head(
        self, work: Callable[[Head], R], damage: Damage, wanted: Callable[[str], bool] = lambda cloud: True
    ) -> list[R]:
        """Work on every sound scope of the wanted clouds. One whose head is lost counts as damaged."""

        def on(scopes: list[Scope]) -> list[R]:
            def attempt(scope: Scope) -> list[R]:
                head, version = self.head_unless_lost(scope)
                return [work(head)] if version else []

            found = damage.each(attempt, [scope for scope in scopes if wanted(scope.cloud)])
            return [result for results in found for result in results]

        listed = self.scopes()
        headless = start(lambda: self.headless_scopes(listed))
        return on(listed) + on(headless.result())

    def sound_heads(self, damage: Damage, wanted: Callable[[str], bool] = lambda cloud: True) -> list[Head]:
        return self.each_head(lambda head: head, damage, wanted)

    def heads_of(self, scopes: Iterable[Scope], damage: Damage) -> list[Head]:
        return damage.each(lambda scope: self.head(scope).head, scopes)

    def headless_scopes(self, listed: list[Scope]) -> list[Scope]:
        """The scopes that have a folder of change sets, other than these."""
        known = {f"{layout.CHANGES}{scope}/" for scope in listed}

        def below(prefixes: list[str]) -> list[str]:
            return [f for found in run_each(self.objects.folders, prefixes) for f in found if f not in known]

        accounts = below(self.objects.folders(layout.CHANGES))
        regions, scopes = below(accounts), []
        parents = {prefix.rsplit("/", 2)[0] + "/" for prefix in (*known, *regions)}
        for prefix in sorted({*accounts, *regions} - parents):
            with suppress(ValueError):  # The folder is not gpufleet's.
                scopes.append(Scope.parse(prefix.removeprefix(layout.CHANGES).rstrip("/")))
        return scopes

    def scopes(self) -> list[Scope]:
        names = (entry.key.removeprefix(layout.HEADS) for entry in self.objects.entries(layout.HEADS))
        return [Scope.parse(n.removesuffix(".json")) for n in names if n.endswith(".json") and "/" in n]

    def exists(self) -> bool:
        """Whether any scope has ever been synced, even if its head is lost."""
        return bool(self.objects.folders(layout.CHANGES) or self.objects.folders(layout.HEADS))

    def heads(self) -> list[Head]:
        damage = Damage()
        return damage.checked(self.sound_heads(damage))

    def swap_head(self, head: Head, version: str | None) -> str | None:
        return self.objects.swap(layout.head_key(head.where), encode_head(head), version)

    def snapshot_lines(self, key: str) -> tuple[SnapshotHeader, list[bytes]]:
        header, lines = unpack(SnapshotHeader, self.committed_body(key), self.objects.address(key))
        self.expect(key, len(lines) == header.records, "it does not hold the records it counts")
        return header, lines

    def snapshot(self, head: Head) -> Snapshot:
        return self.contents(head.chain.snapshot).snapshot

    def contents(self, key: str | None) -> Contents:
        """Of a snapshot. Before the first, a scope holds nothing."""
        if key is None:
            return Contents()
        header, lines = self.snapshot_lines(key)
        with refusing_corruption(self.objects.address(key)):
            return Contents(from_lines(lines), {each.id: each for each in header.reservations})

    def bare_head(self, key: str, stored: Stored) -> Head:
        """Without its overflow."""
        head = decode_head(stored.body, self.objects.address(key))
        self.expect(key, key == f"{layout.HEADS}{head.scope}.json", f"it is the head of {head.scope}")
        self.expect(key, bool(head.run_id), "it names no run")
        return head

    def _has_committed(self, scope: Scope) -> bool:
        # A second change set can only follow a commit; a first may be a crashed first run's.
        changes = self.objects.entries(f"{layout.CHANGES}{scope}/")
        second = layout.sequence_prefix(layout.CHANGES, scope, 2)
        return any(entry.key > second for entry in changes) or bool(
            changes and self.objects.get(layout.started_key(scope))
        )

    def _whole(self, head: Head) -> Head:
        if head.overflow:
            body, address = self.committed_body(head.overflow), self.objects.address(head.overflow)
            return with_overflow(head, unpack_overflow(body, address))
        return head

    def committed_body(self, key: str) -> bytes:
        stored = self.objects.get(key)
        if stored is None:
            address = self.objects.address(key)
            raise DamageError(f"{address} is committed but missing")
        return stored.body

    def expect(self, key: str, sound: bool, otherwise: str) -> None:
        """Refuse an object as corrupt unless it is sound."""
        if not sound:
            with refusing_corruption(self.objects.address(key)):
                raise ValueError(otherwise)
