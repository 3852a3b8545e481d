"""HTTP to Google, and the sorting of its errors."""

import json
import re
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter

from gpufleet.clouds.gcp.wire import Json
from gpufleet.support.failures import BadCredentials, CloudError, Denied, Malformed, Throttled, Unavailable

_RATE_LIMITED = {"rateLimitExceeded", "userRateLimitExceeded", "RATE_LIMIT_EXCEEDED"}
_DISABLED = {"SERVICE_DISABLED", "accessNotConfigured"}


class NotFound(Denied):
    """Never `Gone`: Google answers 404 for a project or an API that the caller may not see, too."""

    default_advice = "Check the project and the region."


class ApiDisabled(Denied):
    consumer: str | None = None
    """The project in which it is disabled, which may be the caller's rather than the one being read."""


class Response(NamedTuple):
    """Also the shape that google-auth expects of a transport's response."""

    status: int
    headers: Mapping[str, str]
    data: bytes


class Transport:
    def __init__(self, endpoint: str | None) -> None:
        self._endpoint = endpoint
        self._session = requests.Session()
        # Without this, an entry in ~/.netrc would replace the Authorization header.
        self._session.auth = lambda request: request
        # Google compresses a reply only for a user agent that names gzip.
        self._session.headers["User-Agent"] = "gpufleet (gzip)"
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, HTTPAdapter(pool_maxsize=64))

    def send(
        self, method: str, url: str, headers: Mapping[str, str] | None, body: bytes | None, timeout: float
    ) -> Response:
        """One attempt. With an `endpoint`, no other host is ever contacted."""
        if self._endpoint:
            url = self._endpoint + urlsplit(url)._replace(scheme="", netloc="").geturl()
        try:
            reply = self._session.request(
                method, url, headers=headers, data=body, timeout=timeout, allow_redirects=False
            )
        except requests.RequestException as error:
            raise Unavailable(f"no answer from {urlsplit(url).netloc} ({type(error).__name__})") from None
        return Response(reply.status_code, reply.headers, reply.content)


def parsed(response: Response) -> Json:
    """The JSON object of a successful reply, else the error that the reply stands for."""
    if response.status != 200:
        raise error_of(response)
    body = _json_object(response)
    if body is None:
        raise Malformed("the reply is not a JSON object" if response.data else "the reply is empty")
    return body


def error_of(response: Response) -> CloudError:
    status, body = response.status, _json_object(response) or {}
    error = body.get("error")
    if not isinstance(error, dict):  # OAuth's form, or no error that can be read
        error = {"message": f"{error}: {body.get('error_description', 'refused')}"} if error else {}
    notes = [*error.get("errors", ()), *error.get("details", ())]
    reasons = {note.get("reason") for note in notes}
    cause = f"HTTP {status}: {error['message']}" if "message" in error else f"HTTP {status}"
    if status == 429 or reasons & _RATE_LIMITED:  # Compute Engine throttles with a 403
        return Throttled(cause)
    if reasons & _DISABLED:
        return _disabled(cause, notes)
    if status == 401:
        return BadCredentials(cause)
    if status == 403:
        return Denied(cause)
    if status in (404, 501):
        return NotFound(cause)
    return Unavailable(cause) if status >= 500 or status == 408 else Malformed(cause)


def _disabled(cause: str, notes: list[Json]) -> ApiDisabled:
    facts: Json = next((note["metadata"] for note in notes if "metadata" in note), {})
    in_message = re.search(r"in project (\S+) before", cause)
    consumer = facts.get("consumer", "").removeprefix("projects/") or (in_message[1] if in_message else None)
    error = ApiDisabled(
        cause,
        advice=f"Enable {facts.get('service', 'the API')} in project {consumer or 'of the credentials'}, "
        "which may be the credentials' own project rather than the one being read.",
    )
    error.consumer = consumer
    return error


def _json_object(response: Response) -> Json | None:
    try:
        body = json.loads(response.data)
    except ValueError:
        return None
    return body if isinstance(body, dict) else None
