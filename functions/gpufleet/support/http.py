"""The HTTP client for every service that is not called through its vendor's SDK."""

import os
from collections.abc import Mapping
from ipaddress import ip_address
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

from gpufleet.support.certificates import certificate_error, first_set
from gpufleet.support.failures import Unavailable

if TYPE_CHECKING:
    from requests.adapters import HTTPAdapter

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

    def __init__(
        self, authorities: tuple[str, str] | None = None, secure: "HTTPAdapter | None" = None
    ) -> None:
        """`authorities` is a vendor's own setting for whom to trust: its name, and the file that it names.

        `secure` makes the HTTPS connections, where a file of authorities is not enough.
        """
        import requests

        self._session = requests.Session()
        # Without this, an entry in ~/.netrc would replace the Authorization header.
        self._session.auth = lambda request: request
        # Google compresses a reply only for a user agent that names gzip.
        self._session.headers["User-Agent"] = "gpufleet (gzip)"
        variable = first_set("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")
        self._trust_setting, bundle = authorities or (variable, os.environ.get(variable))
        self._session.verify = bundle or True
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=_CONNECTIONS))
        if secure:
            self._session.mount("https://", secure)

    def send(
        self,
        method: str,
        url: str,
        *,
        timeout: float,
        headers: Mapping[str, str] | None = None,
        body: bytes | None = None,
        peer: str | None = None,
        advice: str | None = None,
    ) -> Response:
        """Raises `Unavailable` if no answer comes. That names the host, or `peer` if the URL is a secret."""
        parts = urlsplit(url)
        # Plain HTTP goes to loopback or a metadata service with credentials in the clear, past any proxy.
        direct = {"http": "", "all": ""} if parts.scheme == "http" else None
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
            peer = peer or parts.netloc
            silence = Unavailable(f"no answer from {peer} ({type(error).__name__})", advice=advice)
            raise certificate_error(error, peer, self._trust_setting) or silence from None
        return Response(reply.status_code, reply.headers, reply.content)


def _is_loopback(host: str | None) -> bool:
    try:
        return ip_address(host or "").is_loopback
    except ValueError:
        return host == "localhost"
