"""The HTTP client for every service that is not called through its vendor's SDK."""

import os
from collections.abc import Mapping
from ipaddress import ip_address
from typing import NamedTuple
from urllib.parse import urlsplit

from gpufleet.support.failures import Unavailable

_CONNECTIONS = 64


def checked_url(url: str) -> str:
    """A URL that credentials may be sent to. The errors quote no part of it."""
    try:
        parts = urlsplit(url)
        host = parts.hostname if parts.scheme in ("http", "https") and parts.port != 0 else None
    except ValueError:
        host = None
    if not host:
        raise ValueError('must be a URL such as "https://host:443"')
    if parts.username or parts.password:
        raise ValueError("must not hold a user name or password")
    if parts.scheme == "http" and not _is_loopback(host):
        raise ValueError("http:// is accepted for loopback only; use https://")
    return url.rstrip("/")


class Response(NamedTuple):
    """This is also the shape that google-auth expects of a transport's response."""

    status: int
    headers: Mapping[str, str]
    data: bytes


class Http:
    """Makes one attempt, and follows no redirect, since that would send credentials where nobody chose."""

    def __init__(self) -> None:
        import requests

        self._session = requests.Session()
        # Without this, an entry in ~/.netrc would replace the Authorization header.
        self._session.auth = lambda request: request
        # Google compresses a reply only for a user agent that names gzip.
        self._session.headers["User-Agent"] = "gpufleet (gzip)"
        self._session.verify = os.environ.get("SSL_CERT_FILE") or True
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=_CONNECTIONS))

    def send(
        self,
        method: str,
        url: str,
        *,
        timeout: float,
        headers: Mapping[str, str] | None = None,
        body: bytes | None = None,
        peer: str | None = None,
    ) -> Response:
        """Raises `Unavailable` if no answer comes. That names the host, or `peer` if the URL is a secret."""
        parts = urlsplit(url)
        # Plain HTTP to loopback carries credentials in the clear, so no proxy may see it.
        direct = {"http": "", "all": ""} if parts.scheme == "http" and _is_loopback(parts.hostname) else None
        try:
            reply = self._session.request(
                method,
                url,
                headers=headers,
                data=body,
                timeout=timeout,
                proxies=direct,
                # Left to the session, SSL_CERT_FILE would lose to REQUESTS_CA_BUNDLE.
                verify=self._session.verify,
                allow_redirects=False,
            )
        except (OSError, ValueError) as error:
            raise Unavailable(f"no answer from {peer or parts.netloc} ({type(error).__name__})") from None
        return Response(reply.status_code, reply.headers, reply.content)


def _is_loopback(host: str | None) -> bool:
    try:
        return ip_address(host or "").is_loopback
    except ValueError:
        return host == "localhost"
