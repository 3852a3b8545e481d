"""One source's access token: cached, refreshed before it expires, and dropped when refused."""

import threading
from collections.abc import Mapping
from typing import Any

from gpufleet.clouds.gcp.identities import identity_of
from gpufleet.clouds.gcp.source import GcpSource
from gpufleet.clouds.gcp.transport import Response, Transport, error_of
from gpufleet.support.failures import BadCredentials, CloudError, Malformed, Throttled, Unavailable
from gpufleet.support.redaction import never_show

_CALL = "Token"


class Tokens:
    def __init__(self, source: GcpSource, secret: str | None, transport: Transport) -> None:
        self._source, self._secret, self._transport = source, secret, transport
        self._credentials: Any = None
        self._lock = threading.Lock()

    def headers(self, timeout: float) -> dict[str, str]:
        # One thread refreshes for all. The wait is bounded, so a stuck exchange cannot block later syncs.
        locked = self._lock.acquire(timeout=timeout)
        try:
            credentials = self._credentials
            if credentials is None or not credentials.valid:
                credentials = identity_of(self._source, self._secret)
                if isinstance(credentials, str):
                    return {"Authorization": f"Bearer {credentials}"}
                self._refresh(credentials, timeout)
                self._credentials = credentials
        finally:
            if locked:
                self._lock.release()
        headers: dict[str, str] = {}
        credentials.apply(headers)  # the token, and the quota project of a user's credentials
        return {name.title(): value for name, value in headers.items()}

    def drop(self, refused: Mapping[str, str]) -> None:
        """Forget the token in these headers, unless another thread has replaced it already."""
        credentials = self._credentials
        if credentials and refused["Authorization"] == f"Bearer {credentials.token}":
            self._credentials = None

    def _refresh(self, credentials: Any, seconds: float) -> None:
        from google.auth.exceptions import GoogleAuthError

        def request(
            url: str, method: str = "GET", body: Any = None, headers: Any = None, **_: Any
        ) -> Response:
            response = self._transport.send(method, url, headers, body, seconds)
            if response.status == 200:
                return response
            # Raised from here, so that google-auth neither retries nor quotes the body.
            error = error_of(response)
            if not isinstance(error, Throttled | Unavailable):
                error = BadCredentials(f"Google refused the credentials: {error.cause}")
            raise error

        try:
            credentials.refresh(request)
            never_show(credentials.token)
        except CloudError as error:
            error.operation = _CALL
            raise
        except GoogleAuthError as error:
            raise BadCredentials(
                f"no token could be obtained ({type(error).__name__})", operation=_CALL
            ) from None
        except (ValueError, TypeError, AttributeError):
            raise Malformed("the reply holds no token", operation=_CALL) from None
