"""Errors whose message is written for the user; the CLI prints them without a traceback."""

from collections.abc import Mapping
from typing import Any

from gpufleet.support.redaction import redact


class GpufleetError(Exception):
    def __init__(self, message: str) -> None:
        super().__init__(redact(message))


class UsageError(GpufleetError):
    """A bad argument."""


class ConfigError(UsageError):
    """A bad config file."""


class StoreError(GpufleetError):
    """The store could not be read or written, or holds an object that cannot be trusted."""


class NoSuchStoreError(StoreError):
    """The store's bucket does not exist."""


class RefusedObjectError(StoreError):
    """The store answers, but an object in it cannot be used."""


class DamageError(RefusedObjectError):
    """An object is corrupt or missing."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem}. Run `gpufleet repair`.")
        self.problem = redact(problem)


class NewerFormatError(RefusedObjectError):
    """A later version of gpufleet wrote the object."""


class PartialAnswerError(StoreError):
    """Part of the store is damaged. `partial` is what would have been returned, for the sound scopes."""

    def __init__(self, damaged: Mapping[str, str], partial: Any) -> None:
        self.damaged = dict(sorted(damaged.items()))
        """What is wrong, by scope; or under `tables`, with the Parquet tables."""
        self.partial = partial
        super().__init__("\n".join(f"{name}: {problem}" for name, problem in self.damaged.items()))


class BusError(GpufleetError):
    """Events could not be published."""
