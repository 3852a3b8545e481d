"""The REST calls. Each returns a whole listing or resource, or raises."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar
from urllib.parse import quote, urlencode

from gpufleet.adapter.caller import Caller, Operation
from gpufleet.clouds.gcp import permissions as p
from gpufleet.clouds.gcp.auth import Tokens
from gpufleet.clouds.gcp.machines import Slot, Vm, to_slot, to_vm
from gpufleet.clouds.gcp.transport import Transport, parsed
from gpufleet.clouds.gcp.wire import Json
from gpufleet.model.scope import Scope
from gpufleet.support.failures import Malformed, Unavailable

T = TypeVar("T")

_DIRECTOR = "https://hypercomputecluster.googleapis.com"
_COMPUTE = "https://compute.googleapis.com/compute/v1"
_RESOURCES = "https://cloudresourcemanager.googleapis.com/v3"

# An allow-list, so that instance metadata never leaves Google. `warning` is how a partial page shows.
_VM_FIELDS = (
    "nextPageToken,warning,items(id,name,hostname,status,statusMessage,machineType,creationTimestamp,labels,"
    "guestAccelerators,networkInterfaces/networkIP,scheduling(provisioningModel,preemptible),"
    "resourceStatus(physicalHostTopology,upcomingMaintenance,scheduling,reservationConsumptionInfo))"
)
_ENVELOPE = {"nextPageToken", "unreachable", "warning", "kind", "id", "selfLink"}
_INCOMPLETE = ("UNREACHABLE", "PARTIAL_SUCCESS")


def _path(*segments: str | None) -> str:
    return "/".join(quote(segment or "", safe=":") for segment in segments)


def _location(scope: Scope) -> str:
    return _path("projects", scope.account, "locations", scope.region)


class Api:
    def __init__(self, transport: Transport, tokens: Tokens, calls: Caller) -> None:
        self._transport, self._tokens, self.calls = transport, tokens, calls

    def clusters(self, scope: Scope) -> list[Json]:
        url = f"{_DIRECTOR}/v1/{_location(scope)}/clusters"
        return self._list(p.LIST_CLUSTERS, url, "clusters", dict, pageSize="1000")

    def operations(self, scope: Scope) -> list[Json]:
        url = f"{_DIRECTOR}/v1/{_location(scope)}/operations"
        # A finished operation's `response` is a whole cluster, scripts included.
        fields = "nextPageToken,unreachable,operations(name,done,metadata)"
        return self._list(p.LIST_OPERATIONS, url, "operations", dict, pageSize="1000", fields=fields)

    def nodes(self, scope: Scope, cluster: str) -> list[Slot]:
        url = f"{_DIRECTOR}/v1beta/{_location(scope)}/{_path('clusters', cluster)}/nodes"
        return self._list(p.LIST_NODES, url, "nodes", to_slot, pageSize="1000")

    def instances(self, project: str, zone: str) -> list[Vm]:
        """Not filtered by Google: filtered listings have a small quota of their own."""
        url = f"{_COMPUTE}/{_path('projects', project, 'zones', zone)}/instances"
        return self._list(
            p.LIST_INSTANCES, url, "items", partial(to_vm, zone), maxResults="500", fields=_VM_FIELDS
        )

    def reservation(self, name: str) -> Json:
        return self._resource(p.GET_RESERVATION, *name.split("/"))

    def machine_type(self, project: str, zone: str, name: str) -> Json:
        return self._resource(p.GET_MACHINE_TYPE, "projects", project, "zones", zone, "machineTypes", name)

    def locations(self, project: str) -> list[Json]:
        url = f"{_DIRECTOR}/v1/{_path('projects', project)}/locations"
        return self._list(p.LIST_LOCATIONS, url, "locations", dict, pageSize="1000")

    def projects(self, parent: str) -> list[Json]:
        return self._list(p.LIST_PROJECTS, f"{_RESOURCES}/projects", "projects", dict, parent=parent)

    def folders(self, parent: str) -> list[Json]:
        return self._list(p.LIST_FOLDERS, f"{_RESOURCES}/folders", "folders", dict, parent=parent)

    def _resource(self, call: Operation, *path: str) -> Json:
        return self.calls.call(call, lambda: _named(self._get(f"{_COMPUTE}/{_path(*path)}")))

    def _list(self, call: Operation, url: str, key: str, keep: Callable[[Json], T], **query: str) -> list[T]:
        return self.calls.pages(call, partial(self._page, url, key, keep, query))

    def _page(
        self, url: str, key: str, keep: Callable[[Json], T], query: dict[str, str], token: str | None
    ) -> tuple[list[T], str | None]:
        body = self._get(f"{url}?{urlencode(query | {'pageToken': token} if token else query)}")
        if body.get("unreachable"):
            raise Unavailable(f"Google could not reach {', '.join(body['unreachable'])}")
        if (code := body.get("warning", {}).get("code")) in _INCOMPLETE:
            raise Unavailable(f"Google marked the listing as incomplete ({code})")
        # Google leaves an empty list out, so `{}` is an empty page; an object about something else is not.
        items = body.get(key, [] if body.keys() <= _ENVELOPE else None)
        if not isinstance(items, list):
            raise Malformed(f"the reply is not a list of {key}")
        return [keep(_named(item)) for item in items], body.get("nextPageToken")

    def _get(self, url: str) -> Json:
        headers = self._tokens.headers(self.calls.timeout)
        response = self._transport.send("GET", url, headers, None, self.calls.timeout)
        if response.status == 401:
            self._tokens.drop(headers)
            if (fresh := self._tokens.headers(self.calls.timeout)) != headers:
                response = self._transport.send("GET", url, fresh, None, self.calls.timeout)
        return parsed(response)


def _named(resource: object) -> Json:
    if not isinstance(resource, dict) or not isinstance(resource.get("name"), str):
        raise Malformed("the reply holds a resource with no name")
    return resource
