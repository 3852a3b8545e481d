"""Objects as files. A write is a synced temporary file and a rename, so a crash leaves no half."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path

from gpufleet.errors import StoreError
from gpufleet.store.objects import Entry, Objects, Stored

TEMPORARY_PREFIX = "tmp/"
_LOCK_SECONDS = 30


class FolderObjects(Objects):
    def __init__(self, root: Path) -> None:
        self.root = root

    def get(self, key: str) -> Stored | None:
        with self._explained("read", key):
            try:
                body = (self.root / key).read_bytes()
            except FileNotFoundError:
                return None
        return Stored(body, _version(body))

    def put(self, key: str, body: bytes) -> None:
        path, temporary = self.root / key, self.root / TEMPORARY_PREFIX / os.urandom(12).hex()
        with self._explained("write", key):
            for folder in (path.parent, temporary.parent):
                folder.mkdir(parents=True, exist_ok=True)
            try:
                with temporary.open("wb") as file:
                    file.write(body)
                    file.flush()
                    os.fsync(file.fileno())
                temporary.replace(path)
            finally:
                temporary.unlink(missing_ok=True)
            _sync_folder(path.parent)

    def swap(self, key: str, body: bytes, version: str | None) -> str | None:
        from filelock import FileLock

        with self._explained("write", key):
            self.root.mkdir(parents=True, exist_ok=True)
            # The system frees the lock of a process that dies.
            with FileLock(self.root / ".lock").acquire(timeout=_LOCK_SECONDS, poll_interval=0.002):
                current = self.get(key)
                if (current.version if current else None) != version:
                    return None
                self.put(key, body)
        return _version(body)

    def entries(self, prefix: str, after: str = "", before: str | None = None) -> list[Entry]:
        with self._explained("list", prefix):
            return sorted(self._walk(prefix, after, before))

    def folders(self, prefix: str) -> list[str]:
        with self._explained("list", prefix), suppress(FileNotFoundError):
            return sorted(f"{prefix}{each.name}/" for each in os.scandir(self.root / prefix) if each.is_dir())
        return []

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            with self._explained("delete", key):
                (self.root / key).unlink(missing_ok=True)

    def address(self, key: str) -> str:
        return str(self.root / key)

    def _walk(self, prefix: str, after: str, before: str | None) -> Iterator[Entry]:
        try:
            children = list(os.scandir(self.root / prefix))
        except FileNotFoundError:
            return
        for child in children:
            key = prefix + child.name
            if child.is_dir():
                yield from self._walk(f"{key}/", after, before)
            elif after < key and (before is None or key < before):
                with suppress(FileNotFoundError):  # It may have been deleted since the scan.
                    stat = child.stat()
                    yield Entry(key, stat.st_size, datetime.fromtimestamp(stat.st_mtime, UTC))

    @contextmanager
    def _explained(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(f"cannot {verb} {self.address(key)}: {error.strerror or error}") from error


def _version(body: bytes) -> str:
    return sha256(body).hexdigest()


def _sync_folder(folder: Path) -> None:
    """Without this, a power cut could keep a head and lose the objects it names."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
