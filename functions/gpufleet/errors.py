"""Errors whose message is written for the user; the CLI prints them without a traceback."""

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


class BusError(GpufleetError):
    """Events could not be published."""
