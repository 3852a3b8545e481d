"""A repair is worked out on a draft of the store, so what it says and what it does cannot differ."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from gpufleet.errors import StoreError
from gpufleet.store.layout import DAMAGED, HEADS
from gpufleet.store.objects import Entry, Objects, Stored


@dataclass(frozen=True)
class Fault:
    subject: str
    """A scope, `discovery`, `silences` or `tables`."""
    problem: str
    remedy: str
    lost: str = "nothing"
    mended: bool = False
    """The remedy has been applied."""


class OvertakenError(StoreError):
    """A sync or a compaction wrote an object while its repair was being worked out."""


class Draft(Objects):
    """Reads see the store with the draft's own writes. Only `apply` changes the store."""

    def __init__(self, store: Objects, now: datetime) -> None:
        self._store, self._now = store, now
        self._written: dict[str, bytes | None] = {}
        self._versions: dict[str, str | None] = {}
        """Each object's version when it was first read."""

    def get(self, key: str) -> Stored | None:
        if key in self._written:
            body = self._written[key]
            return None if body is None else Stored(body, "draft")
        stored = self._store.get(key)
        self._versions.setdefault(key, stored and stored.version)
        return stored

    def put(self, key: str, body: bytes) -> None:
        self._written[key] = body

    def swap(self, key: str, body: bytes, version: str | None) -> str | None:
        self.put(key, body)
        return "draft"

    def entries(self, prefix: str, after: str = "", before: str | None = None) -> list[Entry]:
        found = [each for each in self._store.entries(prefix, after, before) if each.key not in self._written]
        for key, body in self._written.items():
            if body is not None and key.startswith(prefix) and after < key and not (before and before <= key):
                found.append(Entry(key, len(body), self._now))
        return sorted(found)

    def folders(self, prefix: str) -> list[str]:
        return self._store.folders(prefix)

    def delete(self, keys: Sequence[str]) -> None:
        self._written |= dict.fromkeys(keys)

    def address(self, key: str) -> str:
        return self._store.address(key)

    def apply(self) -> None:
        """Whatever is replaced is first copied aside. The head goes after all that it names."""
        aside = f"{DAMAGED}{self._now:%Y%m%dT%H%M%SZ}-{os.urandom(4).hex()}/"
        in_order = sorted(
            self._written.items(), key=lambda item: (item[1] is None, item[0].startswith(HEADS))
        )
        for key, body in in_order:
            old = self._store.get(key)
            if old:
                self._store.put(aside + key, old.body)
            if body is None:
                self._store.delete([key] if old else [])
            elif not self._store.swap(key, body, self._versions.get(key)):
                raise OvertakenError(f"{self.address(key)} was written during the repair. Run it again.")
