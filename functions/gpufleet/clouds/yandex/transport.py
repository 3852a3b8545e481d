"""Generated stubs on plain gRPC channels, with every failure sorted into a kind.

The SDK's wrapper is not used: it looks up endpoints with no deadline, reports a refused key as an
outage, and turns to the metadata server when it has no credentials.
"""

import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import grpc

from gpufleet.clouds.yandex.source import YandexSource
from gpufleet.support.failures import BadCredentials, CloudError, Denied, Malformed, Throttled, Unavailable

# gRPC's own limit of 4 MiB is too little for a page of instances, which may carry their metadata.
MAX_REPLY_MIB = 64

Meanings = Mapping[str, Callable[[str], CloudError]]
"""The error for a status code, made from its cause."""

_USUAL_MEANINGS: Meanings = {
    "UNAUTHENTICATED": BadCredentials,
    "PERMISSION_DENIED": Denied,
    "RESOURCE_EXHAUSTED": Throttled,
    **dict.fromkeys(
        ("UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED", "ABORTED", "INTERNAL", "UNKNOWN"), Unavailable
    ),
}


class Rpc(NamedTuple):
    service: str
    """The first label of its host's name."""
    stub: Callable[[grpc.Channel], Any]
    method: str
    meanings: Meanings
    """What status codes mean for this call in particular."""


class Transport:
    def __init__(self, source: YandexSource) -> None:
        self._source = source
        self._channels: dict[str, grpc.Channel] = {}
        self._lock = threading.Lock()

    def send(self, rpc: Rpc, request: Any, timeout: float, token: str | None = None) -> Any:
        url = self._source.endpoint or self._source.public_url(rpc.service)
        with self._lock:
            channel = self._channels[url] = self._channels.get(url) or _open(url)
        metadata = [("authorization", f"Bearer {token}")] if token else []
        try:
            return getattr(rpc.stub(channel), rpc.method)(request, timeout=timeout, metadata=metadata)
        except grpc.RpcError as failure:
            error = _sort(failure.code().name, failure.details() or "", rpc.meanings)
        if isinstance(error, Unavailable):
            # A failed channel backs off for up to two minutes, and one that slept through a Lambda
            # freeze may be dead unnoticed. The retry gets a new one; calls in flight keep the old.
            with self._lock:
                if self._channels.get(url) is channel:
                    del self._channels[url]
        raise error


def _open(url: str) -> grpc.Channel:
    parts = urlsplit(url)
    plaintext = parts.scheme == "http"  # the source accepts this for loopback only
    target = f"dns:///{parts.netloc}" + ("" if parts.port else ":80" if plaintext else ":443")
    options = [
        ("grpc.enable_retries", 0),
        ("grpc.max_receive_message_length", MAX_REPLY_MIB << 20),
        ("grpc.use_local_subchannel_pool", 1),  # or a new channel inherits the old one's connection
        ("grpc.enable_http_proxy", int(not plaintext)),
    ]
    if plaintext:
        return grpc.insecure_channel(target, options)
    return grpc.secure_channel(target, grpc.ssl_channel_credentials(), options)


def _sort(code: str, details: str, meanings: Meanings) -> CloudError:
    # The client library reports these two under the codes of a quota and of a server's fault.
    if code == "RESOURCE_EXHAUSTED" and "larger than max" in details:
        return Malformed(f"the reply passed the limit of {MAX_REPLY_MIB} MiB")
    if code == "INTERNAL" and "deserializing" in details:
        return Malformed("the reply is not the message that was asked for")
    return {**_USUAL_MEANINGS, **meanings}.get(code, Malformed)(f"{code}: {details}")
