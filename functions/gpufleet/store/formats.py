"""Every stored object carries a format version, and one that cannot be trusted is refused."""

import gzip
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from io import BytesIO
from typing import TypeVar

from pydantic import TypeAdapter
from pydantic_core import from_json, to_json

from gpufleet.errors import StoreError
from gpufleet.model.change_set import FORMAT, Versioned
from gpufleet.model.head import Head
from gpufleet.store.layout import CommitName

_HEAD_PARTS = ("chain", "reads", "health")

V = TypeVar("V", bound=Versioned)


@contextmanager
def refusing_corruption(address: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, KeyError, gzip.BadGzipFile, zlib.error) as error:
        cause = " ".join(str(error).split("For further information")[0].split())[:200]
        raise StoreError(
            f"{address} is corrupt ({cause}). It was left as it is; restore it from a backup."
        ) from error


def decode(model: type[V], document: bytes, address: str) -> V:
    with refusing_corruption(address):
        found = Versioned.model_validate_json(document).format
        if found > FORMAT:
            raise StoreError(
                f"{address} is in format {found}, and this gpufleet reads up to {FORMAT}. Upgrade gpufleet."
            )
        return model.model_validate_json(document)


def encode_head(head: Head) -> bytes:
    """A head is stored flat, so that a subscriber finds its `snapshot` at the top."""
    fields = _head_adapter().dump_python(head, mode="json")
    parts = [fields.pop(name) for name in _HEAD_PARTS]
    return to_json({"format": FORMAT} | fields | {key: part[key] for part in parts for key in part})


def decode_head(document: bytes, address: str) -> Head:
    decode(Versioned, document, address)
    with refusing_corruption(address):
        fields = from_json(document)
        head = _head_adapter().validate_python(fields | dict.fromkeys(_HEAD_PARTS, fields))
        # A head has no checksum, and one that lost a field could pass for a first run's.
        chain = head.chain
        keys = (chain.change_set, chain.snapshot, chain.baseline)
        last, snapshot, baseline = (CommitName.parse(key).sequence if key else 0 for key in keys)
        if not (
            chain.sequence == last >= snapshot >= baseline
            and bool(snapshot) == bool(baseline)
            and bool(chain.sequence) >= bool(chain.last_event) >= bool(baseline)
            and head.unpublished >= 0
        ):
            raise ValueError("its keys and counters contradict each other")
    return head


@cache
def _head_adapter() -> TypeAdapter[Head]:
    return TypeAdapter(Head)


def pack(header: Versioned, lines: Iterable[bytes]) -> bytes:
    """Gzipped JSON Lines, the header first."""
    text = b"\n".join((header.model_dump_json().encode(), *lines, b""))
    return gzip.compress(text, compresslevel=3, mtime=0)


def unpack(model: type[V], body: bytes, address: str) -> tuple[V, list[bytes]]:
    with refusing_corruption(address):
        first, *lines = [line.rstrip() for line in BytesIO(gzip.decompress(body))] or [b""]
    return decode(model, first, address), lines
