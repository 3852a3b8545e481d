"""Small JSON objects that several writers change."""

from collections.abc import Callable
from typing import TypeVar

from gpufleet.errors import StoreError
from gpufleet.model.change_set import Versioned
from gpufleet.store.formats import decode
from gpufleet.store.objects import Objects

V = TypeVar("V", bound=Versioned)

_ATTEMPTS = 8


def read_document(objects: Objects, key: str, empty: V) -> V:
    """`empty` stands for one that does not exist."""
    return _read(objects, key, empty)[0]


def change_document(objects: Objects, key: str, empty: V, change: Callable[[V], V]) -> None:
    """Tries again if another writer came between. Nothing is written if nothing changes."""
    for _ in range(_ATTEMPTS):
        found, version = _read(objects, key, empty)
        if (new := change(found)) == found or objects.swap(key, new.model_dump_json().encode(), version):
            return
    raise StoreError(f"{objects.address(key)} refused {_ATTEMPTS} writes in a row")


def _read(objects: Objects, key: str, empty: V) -> tuple[V, str | None]:
    if stored := objects.get(key):
        return decode(type(empty), stored.body, objects.address(key)), stored.version
    return empty, None
