"""Posts to an address that is itself a secret.

No part of the address, and nothing that the server says but its status, gets into an error. Redirects are
not followed: they would send the event somewhere that nobody chose.
"""

from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import urlsplit

from gpufleet.errors import GpufleetError
from gpufleet.support.http import checked_url
from gpufleet.support.secrets import read_secret

_TIMEOUT_SECONDS = 10


class DeliveryError(GpufleetError):
    """A subscriber did not take an event."""


def post(secret: str, body: bytes, content_type: str) -> None:
    """`secret` is `secret:NAME`. It is read for every event, so a new address takes effect at once."""
    if problem := _problem_posting(read_secret(secret), body, content_type):
        raise DeliveryError(f"the address in {secret} {problem}")


def _problem_posting(address: str, body: bytes, content_type: str) -> str | None:
    """Returned rather than raised, so that no exception that quotes the address is chained to ours."""
    try:
        checked_url(address)
    except ValueError:
        return "must be one https:// URL with no user name or password, stored as plain text, not as JSON"
    try:
        status = _post(address, body, content_type)
    except (OSError, HTTPException, ValueError) as error:
        return f"could not be reached ({type(error).__name__})"
    if 300 <= status < 400:
        return f"answered HTTP {status}; redirects are not followed, so store the final address"
    return None if 200 <= status < 300 else f"answered HTTP {status}"


def _post(address: str, body: bytes, content_type: str) -> int:
    url = urlsplit(address)
    connect = HTTPSConnection if url.scheme == "https" else HTTPConnection
    with closing(connect(url.netloc, timeout=_TIMEOUT_SECONDS)) as connection:
        target = (url.path or "/") + (f"?{url.query}" if url.query else "")
        connection.request("POST", target, body, {"Content-Type": content_type, "User-Agent": "gpufleet"})
        return connection.getresponse().status
