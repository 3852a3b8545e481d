"""Ends HTTP calls at a deadline, however their replies drip.

A socket's timeout only limits silence, so a reply that sends a byte now and then would never end. Every SDK
that we use sends through `http.client`, which announces each send as an audit event. So one hook learns
which socket serves which deadline, and one thread shuts down the sockets whose time is up.
"""

import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from math import inf
from typing import Any

_CHECK_SECONDS = 0.05


@dataclass(eq=False)
class _Deadline:
    ends_at: float
    outer: "_Deadline | None"

    def remaining(self) -> float:
        return max(0.0, min(self.ends_at - time.monotonic(), self.outer.remaining() if self.outer else inf))


_current: ContextVar[_Deadline | None] = ContextVar("deadline", default=None)
_sockets: dict[socket.socket, _Deadline] = {}
_changed = threading.Condition()


@contextmanager
def deadline(seconds: float = inf, *, ends_stragglers: bool = False) -> Iterator[None]:
    """Limit the calls made inside, and those of threads started there. An outer deadline still holds.

    With `ends_stragglers`, calls that other threads still have under way are ended on leaving.
    """
    _start_watching()
    own = _Deadline(time.monotonic() + seconds, _current.get())
    token = _current.set(own)
    try:
        yield
    finally:
        _current.reset(token)
        # This thread's calls are over, and their connections may be used again.
        with _changed:
            for finished in [each for each, owner in _sockets.items() if owner is own]:
                del _sockets[finished]
        if ends_stragglers:
            own.ends_at = 0


def remaining() -> float:
    """The seconds left, or infinity outside any deadline."""
    current = _current.get()
    return current.remaining() if current else inf


@cache
def _start_watching() -> None:
    sys.addaudithook(_note_socket)
    threading.Thread(target=_end_late_calls, name="gpufleet-deadlines", daemon=True).start()


def _note_socket(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("http.client.send", "socket.connect"):
        return
    current, is_send = _current.get(), event == "http.client.send"
    if current and not current.remaining():
        raise TimeoutError("the deadline passed")
    if is_send:
        # A TLS wrapper that is no socket itself keeps the real one under this name.
        used = getattr(arguments[0].sock, "socket", arguments[0].sock)
        with _changed:
            if current:
                _sockets[used] = current
                _changed.notify()
            else:
                _sockets.pop(used, None)
    elif current and (timeout := arguments[0].gettimeout()):
        arguments[0].settimeout(min(timeout, current.remaining() + _CHECK_SECONDS))


def _end_late_calls() -> None:
    while True:
        time.sleep(_CHECK_SECONDS)
        with _changed:
            _changed.wait_for(lambda: _sockets)
            for late in [each for each, owner in _sockets.items() if not owner.remaining()]:
                del _sockets[late]
                # This is the base class's method, since TLS state must not change under a reading thread.
                with suppress(OSError):
                    socket.socket.shutdown(late, socket.SHUT_RDWR)
