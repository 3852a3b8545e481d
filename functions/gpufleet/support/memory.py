"""Gives freed memory back to the system."""

import gc
from contextlib import suppress


def release_freed_memory() -> None:
    """glibc keeps what a thread has freed for that thread, so after parallel work it lies unused."""
    import ctypes

    gc.collect()
    with suppress(AttributeError, OSError, TypeError):  # Only glibc has this call, or needs it.
        ctypes.CDLL(None).malloc_trim(0)
