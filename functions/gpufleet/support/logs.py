"""The `gpufleet` logger. At DEBUG it has a line for each call, which never holds a body or a secret."""

import logging
import time

logger = logging.getLogger("gpufleet")


def log_call(where: str, operation: str, began: float, attempt: int, outcome: str) -> None:
    """`began` is on the monotonic clock."""
    milliseconds = (time.monotonic() - began) * 1000
    logger.debug("%s %s: %s in %.0f ms, attempt %d", where, operation, outcome, milliseconds, attempt)
