"""The small interface that a store needs of S3 or a folder. Every failure is a `StoreError`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import NamedTuple


class Stored(NamedTuple):
    body: bytes
    version: str


class Entry(NamedTuple):
    key: str
    size: int
    modified: datetime


class Objects(ABC):
    @abstractmethod
    def get(self, key: str) -> Stored | None:
        """None only when the object certainly does not exist."""

    @abstractmethod
    def put(self, key: str, body: bytes) -> None:
        """Write an object whole or not at all."""

    @abstractmethod
    def swap(self, key: str, body: bytes, version: str | None) -> str | None:
        """Write only over `version` (None: only if absent). Returns the new version, or None if refused.

        A refusal or an error may hide a write that landed; only reading the object tells.
        """

    @abstractmethod
    def entries(self, prefix: str, after: str = "", before: str | None = None) -> list[Entry]:
        """The objects under a prefix that ends in a slash, in key order, strictly between the bounds."""

    @abstractmethod
    def folders(self, prefix: str) -> list[str]:
        """The prefixes one level below a prefix. Each ends in a slash."""

    @abstractmethod
    def delete(self, keys: Sequence[str]) -> None: ...

    @abstractmethod
    def address(self, key: str) -> str:
        """Where a person finds the object: an s3:// URL or a path."""


def bucket_and_prefix(url: str) -> tuple[str, str]:
    """An S3 store's bucket, and its prefix: empty, or ending in a slash."""
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    return bucket, f"{prefix.strip('/')}/".lstrip("/")


def open_objects(location: str) -> Objects:
    # Imported here so that a folder store never loads boto3.
    if location.startswith("s3://"):
        from gpufleet.store.s3 import S3Objects

        return S3Objects(location)
    from gpufleet.store.folder import FolderObjects

    return FolderObjects(Path(location))
