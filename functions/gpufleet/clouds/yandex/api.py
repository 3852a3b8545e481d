"""Generated stubs on plain gRPC channels, their errors, and whole listings.

The SDK's wrapper is not used: it looks up endpoints with no deadline, reports a refused key as an
outage, and turns to the metadata server when it has no credentials.
"""

import os
import re
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import grpc

from gpufleet.adapter.caller import Caller, Operation
from gpufleet.clouds.yandex.source import YandexSource
from gpufleet.support.certificates import certificate_error, first_set, no_bundle
from gpufleet.support.failures import CloudError, Malformed, Meaning, Unavailable, error_for_status

# gRPC's own limit of 4 MiB is too little for a page of instances, which may carry their metadata.
MAX_REPLY_MIB = 64
_PAGE_SIZE = 1000
# gRPC's codes as HTTP statuses. Any other code means that the reply is malformed.
_STATUSES = {
    "INVALID_ARGUMENT": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "RESOURCE_EXHAUSTED": 429,
    **dict.fromkeys(("UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED", "ABORTED", "INTERNAL", "UNKNOWN"), 503),
}
_NETWORK_FAULTS = re.compile(
    "handshake failed|DNS resolution failed|errors resolving|proxy"
    "|Connection refused|Connection reset|Network is unreachable|Socket closed|timed out",
    re.IGNORECASE,
)


class Rpc(NamedTuple):
    operation: Operation
    service: str
    """The first label of its host's name."""
    stub: Callable[[grpc.Channel], Any]
    request: Callable[..., Any]
    special: Mapping[int, Meaning]
    """What statuses mean for this operation in particular."""
    items: str = ""
    """The repeated field of a listing's reply."""


class Api:
    def __init__(self, source: YandexSource) -> None:
        self._source = source
        self._channels: dict[str, grpc.Channel] = {}
        self._lock = threading.Lock()

    def list(self, rpc: Rpc, caller: Caller, parent: dict[str, str], token: str) -> list[Any]:
        """Every item, or a `CloudError`."""

        def page(page_token: str | None) -> tuple[Any, str]:
            fields = {**parent, "page_size": _PAGE_SIZE, "page_token": page_token}
            reply = self.send(rpc, fields, caller.timeout, token)
            items = getattr(reply, rpc.items)
            if not all(item.id for item in items):
                raise Malformed(f"one of the reply's {rpc.items} has no id")
            return items, reply.next_page_token

        return caller.pages(rpc.operation, page)

    def send(self, rpc: Rpc, fields: Mapping[str, Any], timeout: float, token: str | None = None) -> Any:
        url = self._source.endpoint or self._source.public_url(rpc.service)
        with self._lock:
            channel = self._channels[url] = self._channels.get(url) or _open(url)
        metadata = [("authorization", f"Bearer {token}")] if token else []
        method = getattr(rpc.stub(channel), rpc.operation.name.partition(".")[2])
        try:
            return method(rpc.request(**fields), timeout=timeout, metadata=metadata)
        except grpc.RpcError as failure:
            error = _sort(failure.code().name, failure.details() or "", rpc.special, urlsplit(url).netloc)
        if isinstance(error, Unavailable):
            # A failed channel backs off for up to two minutes, and one that slept through a Lambda
            # freeze may be dead unnoticed. The retry gets a new one; calls in flight keep the old.
            with self._lock:
                if self._channels.get(url) is channel:
                    del self._channels[url]
        raise error


def _open(url: str) -> grpc.Channel:
    parts = urlsplit(url)
    plaintext = parts.scheme == "http"  # The source accepts this for loopback only.
    target = f"dns:///{parts.netloc}" + ("" if parts.port else ":80" if plaintext else ":443")
    options = [
        ("grpc.enable_retries", 0),
        ("grpc.max_receive_message_length", MAX_REPLY_MIB << 20),
        ("grpc.use_local_subchannel_pool", 1),  # Otherwise a new channel inherits the old connection.
        ("grpc.enable_http_proxy", int(not plaintext)),
    ]
    if plaintext:
        return grpc.insecure_channel(target, options)
    return grpc.secure_channel(target, grpc.ssl_channel_credentials(_authorities()), options)


def _trust_variable() -> str:
    """gRPC knows only the first, and `yc` only the second."""
    return first_set("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", "SSL_CERT_FILE")


def _authorities() -> bytes | None:
    variable = _trust_variable()
    if not os.environ.get(variable):
        return None
    with suppress(OSError):
        if b"CERTIFICATE-----" in (bundle := Path(os.environ[variable]).read_bytes()):
            return bundle
    raise no_bundle(variable)


def _sort(code: str, details: str, special: Mapping[int, Meaning], host: str) -> CloudError:
    # The client library reports these two under the codes of a quota and of a server's fault.
    if code == "RESOURCE_EXHAUSTED" and "larger than max" in details:
        return Malformed(f"the reply passed the limit of {MAX_REPLY_MIB} MiB")
    if code == "INTERNAL" and "deserializing" in details:
        return Malformed("the reply is not the message that was asked for")
    if code == "UNAVAILABLE":
        if refused := certificate_error(details, host, _trust_variable()):
            return refused
        # The library writes these details itself when it cannot connect, so only known phrases are kept.
        details = ", ".join([f"no service at {host}", *dict.fromkeys(_NETWORK_FAULTS.findall(details))])
    return error_for_status(_STATUSES.get(code, 0), f"{code}: {details}", special)
