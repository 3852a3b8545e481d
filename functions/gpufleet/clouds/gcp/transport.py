"""Sends requests to Google with a token, and sorts their errors."""

import json
import re
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from gpufleet.adapter.caller import Caller
from gpufleet.clouds.gcp import gcloud
from gpufleet.clouds.gcp.auth import Tokens
from gpufleet.clouds.gcp.normalize import Json
from gpufleet.clouds.gcp.source import GcpSource
from gpufleet.support.failures import (
    BadCredentials,
    CloudError,
    Denied,
    Malformed,
    SwitchedOff,
    Throttled,
    Unavailable,
    error_for_status,
)
from gpufleet.support.http import Http, Response

_GOOGLE_URL = re.compile(r"https://([a-z0-9.-]+\.googleapis|accounts\.google)\.com/")
_RATE_LIMITED = {"rateLimitExceeded", "userRateLimitExceeded", "RATE_LIMIT_EXCEEDED"}
_DISABLED = {"SERVICE_DISABLED", "accessNotConfigured"}
# These refusals are not for want of a grant on the project that is read.
_ADVICE = {
    "USER_PROJECT_DENIED": "Grant `serviceusage.services.use` on the credentials' quota project, "
    "or choose another with `gcloud auth application-default set-quota-project`.",
    "SECURITY_POLICY_VIOLATED": "Let this identity through the project's service perimeter.",
    "BILLING_DISABLED": "Enable billing for the project.",
    "CONSUMER_SUSPENDED": "Have the suspended project reinstated.",
    "ACCESS_TOKEN_SCOPE_INSUFFICIENT": "Give the VM or the token the `cloud-platform` access scope.",
}


class NotFound(Denied):
    """Never `Gone`: Google answers 404 for a project or an API that the caller may not see, too."""

    default_advice = "Check the project and the region."


class ApiDisabled(SwitchedOff):
    consumer: str | None = None
    """The project in which it is disabled, which may be the caller's rather than the one being read."""


class Transport:
    """One source's connections and token. With an `endpoint`, no other host is ever contacted."""

    def __init__(self, source: GcpSource, secret: str | None) -> None:
        self._endpoint = source.endpoint
        bundle = gcloud.setting("core", "custom_ca_certs_file")
        self._http = Http(("gcloud's core/custom_ca_certs_file", bundle) if bundle else None)
        self._tokens = Tokens(source, secret, self._exchange)

    def ask(self, url: str, caller: Caller, method: str = "GET") -> Json:
        """The JSON object of a successful reply, else the error that the reply stands for."""
        send = partial(self._http.send, method, self._routed(url))
        headers = self._tokens.headers(caller)
        response = send(headers=headers, timeout=caller.timeout)
        if response.status == 401:
            self._tokens.drop(headers)
            if (fresh := self._tokens.headers(caller)) != headers:
                response = send(headers=fresh, timeout=caller.timeout)
        if response.status != 200:
            raise _error_of(response)
        body = _json_object(response)
        if body is None:
            raise Malformed("the reply is not a JSON object" if response.data else "the reply is empty")
        return body

    def _exchange(
        self, seconds: float, url: str, method: str = "GET", body: Any = None, headers: Any = None, **_: Any
    ) -> Response:
        """google-auth's transport. It raises, so that google-auth neither retries nor quotes a body."""
        # Any other URL comes from a credentials file, and may be or hold a secret.
        peer = None if _GOOGLE_URL.match(url) else "a URL in the credentials"
        response = self._http.send(
            method, self._routed(url), timeout=seconds, headers=headers, body=body, peer=peer
        )
        if response.status == 200:
            return response
        error = error_for_status(response.status, f"HTTP {response.status}") if peer else _error_of(response)
        if isinstance(error, Throttled | Unavailable):
            raise error
        raise BadCredentials(f"{peer or 'Google'} refused the credentials: {error.cause}")

    def _routed(self, url: str) -> str:
        return (
            self._endpoint + urlsplit(url)._replace(scheme="", netloc="").geturl() if self._endpoint else url
        )


def _error_of(response: Response) -> CloudError:
    status, body = response.status, _json_object(response) or {}
    error = body.get("error")
    if isinstance(error, str):  # This is OAuth's form.
        error = {"message": f"{error}: {body.get('error_description', 'refused')}"}
    elif not isinstance(error, dict):
        error = {}
    lists = (error.get("errors"), error.get("details"))
    notes = [note for notes in lists if isinstance(notes, list) for note in notes if isinstance(note, dict)]
    reasons = {note.get("reason") for note in notes}
    cause = (
        f"HTTP {status}: {error['message']}" if isinstance(error.get("message"), str) else f"HTTP {status}"
    )
    if status == 429 or reasons & _RATE_LIMITED:  # Compute Engine throttles with a 403.
        return Throttled(cause)
    if reasons & _DISABLED:
        return _disabled(cause, notes)
    for reason, advice in _ADVICE.items():
        if reason in reasons:
            return Denied(cause, advice=advice)
    return error_for_status(status, cause, {404: NotFound, 501: NotFound})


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
