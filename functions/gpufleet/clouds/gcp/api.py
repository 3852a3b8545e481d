"""Google's REST calls, and the sorting of their errors."""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote, urlencode, urlsplit

from gpufleet.adapter.caller import Caller, Operation
from gpufleet.clouds.gcp import gcloud
from gpufleet.clouds.gcp import permissions as may
from gpufleet.clouds.gcp.auth import Tokens
from gpufleet.clouds.gcp.normalize import Json
from gpufleet.clouds.gcp.normalize.nodes import Slot, Vm, to_slot, to_vm
from gpufleet.clouds.gcp.source import GcpSource, region_hint
from gpufleet.model.scope import Scope
from gpufleet.support.failures import (
    BadCredentials,
    CloudError,
    Denied,
    Malformed,
    Throttled,
    Unavailable,
    error_for_status,
)
from gpufleet.support.http import Http, Response
from gpufleet.support.redaction import shown

T = TypeVar("T")

_DIRECTOR = "https://hypercomputecluster.googleapis.com"
_COMPUTE = "https://compute.googleapis.com/compute/v1"
_RESOURCES = "https://cloudresourcemanager.googleapis.com/v3"
_GOOGLE_URL = re.compile(r"https://([a-z0-9.-]+\.googleapis|accounts\.google)\.com/")

# An allow-list, so that instance metadata never leaves Google. `warning` is how a partial page shows.
_VM_FIELDS = (
    "nextPageToken,warning,items(id,name,hostname,status,statusMessage,machineType,creationTimestamp,labels,"
    "lastStartTimestamp,lastStopTimestamp,"
    "guestAccelerators,networkInterfaces/networkIP,scheduling(provisioningModel,preemptible),"
    "resourceStatus(physicalHostTopology,upcomingMaintenance,scheduling,reservationConsumptionInfo))"
)
_ENVELOPE = {"nextPageToken", "unreachable", "warning", "kind", "id", "selfLink"}
_INCOMPLETE = ("UNREACHABLE", "PARTIAL_SUCCESS")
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


class ApiDisabled(Denied):
    consumer: str | None = None
    """The project in which it is disabled, which may be the caller's rather than the one being read."""


class Transport:
    """One source's connections and token. With an `endpoint`, no other host is ever contacted."""

    def __init__(self, source: GcpSource, secret: str | None) -> None:
        self._endpoint = source.endpoint
        bundle = gcloud.setting("core", "custom_ca_certs_file")
        self._http = Http(("gcloud's core/custom_ca_certs_file", bundle) if bundle else None)
        self._tokens = Tokens(source, secret, self._exchange)

    def get(self, url: str, caller: Caller) -> Json:
        """The JSON object of a successful reply, else the error that the reply stands for."""
        send = partial(self._http.send, "GET", self._routed(url))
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


def _path(*segments: str | None) -> str:
    return "/".join(quote(segment or "", safe=":") for segment in segments)


def _location(scope: Scope) -> str:
    return _path("projects", scope.account, "locations", scope.region)


class Api:
    """Each method gives a whole listing or resource, or raises."""

    def __init__(self, transport: Transport, caller: Caller) -> None:
        self._transport, self.caller = transport, caller

    def clusters(self, scope: Scope) -> list[Json]:
        url = f"{_DIRECTOR}/v1/{_location(scope)}/clusters"
        try:
            return self._list(may.LIST_CLUSTERS, url, "clusters", dict, pageSize="1000")
        except (Denied, Malformed) as error:
            if hint := region_hint(str(scope.region)):
                error.advice = f"The region may be mistyped; {hint} Otherwise: {error.advice}"
            raise

    def operations(self, scope: Scope) -> list[Json]:
        url = f"{_DIRECTOR}/v1/{_location(scope)}/operations"
        # A finished operation's `response` is a whole cluster, scripts included.
        fields = "nextPageToken,unreachable,operations(name,done,metadata)"
        return self._list(may.LIST_OPERATIONS, url, "operations", dict, pageSize="1000", fields=fields)

    def nodes(self, scope: Scope, cluster: str) -> list[Slot]:
        url = f"{_DIRECTOR}/v1beta/{_location(scope)}/{_path('clusters', cluster)}/nodes"
        return self._list(may.LIST_NODES, url, "nodes", to_slot, pageSize="1000")

    def instances(self, project: str, zone: str) -> list[Vm]:
        """Not filtered by Google: filtered listings have a small quota of their own."""
        url = f"{_COMPUTE}/{_path('projects', project, 'zones', zone)}/instances"
        return self._list(
            may.LIST_INSTANCES, url, "items", partial(to_vm, zone), maxResults="500", fields=_VM_FIELDS
        )

    def reservation(self, name: str) -> Json:
        return self._resource(may.GET_RESERVATION, *name.split("/"))

    def machine_type(self, project: str, zone: str, name: str) -> Json:
        return self._resource(may.GET_MACHINE_TYPE, "projects", project, "zones", zone, "machineTypes", name)

    def locations(self, project: str) -> list[Json]:
        url = f"{_DIRECTOR}/v1/{_path('projects', project)}/locations"
        return self._list(may.LIST_LOCATIONS, url, "locations", dict, pageSize="1000")

    def projects(self, parent: str) -> list[Json]:
        return self._list(may.LIST_PROJECTS, f"{_RESOURCES}/projects", "projects", dict, parent=parent)

    def folders(self, parent: str) -> list[Json]:
        return self._list(may.LIST_FOLDERS, f"{_RESOURCES}/folders", "folders", dict, parent=parent)

    def _resource(self, operation: Operation, *path: str) -> Json:
        url = f"{_COMPUTE}/{_path(*path)}"
        return self.caller.call(operation, lambda: _named(self._transport.get(url, self.caller)))

    def _list(
        self, operation: Operation, url: str, key: str, keep: Callable[[Json], T], **query: str
    ) -> list[T]:
        return self.caller.pages(operation, partial(self._page, url, key, keep, query))

    def _page(
        self, url: str, key: str, keep: Callable[[Json], T], query: dict[str, str], token: str | None
    ) -> tuple[list[T], str | None]:
        body = self._transport.get(
            f"{url}?{urlencode(query | {'pageToken': token} if token else query)}", self.caller
        )
        match body:
            case {"unreachable": [_, *_] as places}:
                raise Unavailable(
                    f"Google could not reach {', '.join(shown(str(place)) for place in places)}"
                )
            case {"warning": {"code": code}} if code in _INCOMPLETE:
                raise Unavailable(f"Google marked the listing as incomplete ({code})")
        # Google leaves an empty list out, so `{}` is an empty page; an object about something else is not.
        items = body.get(key, [] if body.keys() <= _ENVELOPE else None)
        if (
            not isinstance(items, list)
            or body.get("unreachable")
            or not isinstance(body.get("warning", {}), dict)
        ):
            raise Malformed(f"the reply is not a list of {key}")
        return [keep(_named(item)) for item in items], body.get("nextPageToken")


def _named(resource: object) -> Json:
    if not isinstance(resource, dict) or not isinstance(resource.get("name"), str):
        raise Malformed("the reply holds a resource with no name")
    return resource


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
