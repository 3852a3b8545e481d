"""Google's REST calls. Each has an allow-list of fields, so that metadata and keys never leave Google."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple, TypeVar
from urllib.parse import quote, urlencode

from gpufleet.adapter.caller import Caller, Operation
from gpufleet.clouds.gcp import permissions as may
from gpufleet.clouds.gcp.normalize import Json, last, region_of, relative
from gpufleet.clouds.gcp.normalize.nodes import Slot, Vm, to_slot, to_vm
from gpufleet.clouds.gcp.source import region_hint
from gpufleet.clouds.gcp.transport import NotFound, Transport
from gpufleet.model.scope import Scope
from gpufleet.support.failures import CloudError, Denied, Malformed, Unavailable
from gpufleet.support.redaction import shown

T = TypeVar("T")

_DIRECTOR = "https://hypercomputecluster.googleapis.com"
_COMPUTE = "https://compute.googleapis.com/compute/v1"
_GKE = "https://container.googleapis.com/v1"
_RESOURCES = "https://cloudresourcemanager.googleapis.com/v3"

_VM_FIELDS = (
    "nextPageToken,warning,items(id,name,hostname,status,statusMessage,machineType,creationTimestamp,labels,"
    "lastStartTimestamp,lastStopTimestamp,"
    "guestAccelerators,networkInterfaces/networkIP,scheduling(provisioningModel,preemptible),"
    "resourceStatus(physicalHostTopology,upcomingMaintenance,scheduling,reservationConsumptionInfo))"
)
_MEMBER_FIELDS = "nextPageToken,managedInstances(name,instance,instanceStatus,currentAction)"
_GKE_FIELDS = (
    "missingZones,clusters(name,location,status,statusMessage,createTime,resourceLabels,nodePools(name,status,"
    "locations,instanceGroupUrls,autoscaling,queuedProvisioning,config(machineType,accelerators)))"
)
# The collections that are listed for a whole project, and the fields of their items.
_AGGREGATED = {
    may.SURVEY_INSTANCES: ("instances", "id,name,machineType,guestAccelerators"),
    may.LIST_INSTANCE_GROUPS: (
        "instanceGroupManagers",
        "name,selfLink,creationTimestamp,baseInstanceName,targetSize,updatePolicy/type,"
        "status(autoscaler,versionTarget)",
    ),
    may.LIST_RESERVATIONS: (
        "reservations",
        "name,selfLink,status,creationTimestamp,deleteAtTime,specificReservation",
    ),
    may.LIST_FUTURE_RESERVATIONS: (
        "futureReservations",
        "name,selfLink,reservationName,timeWindow,specificSkuProperties,"
        "status(procurementStatus,autoCreatedReservations)",
    ),
}
# The families that take no accelerator, as in machine_types.toml. Google matches a name or a URL whole.
_CPU_TYPES = '"(.*/)?([cehmtxz][0-9]|n[2-9]|f1-|g1-)[^/]*"'
_ENVELOPE = {
    "nextPageToken",
    "unreachable",
    "unreachables",
    "missingZones",
    "warning",
    "kind",
    "id",
    "selfLink",
}
_INCOMPLETE = ("UNREACHABLE", "PARTIAL_SUCCESS")


class Place(NamedTuple):
    """What one page of a project's listing says of a zone or region."""

    name: str
    items: list[Json]
    is_reached: bool = True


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
            raise _with_region_hint(error, scope) from None

    def orchestrators(self, scope: Scope) -> list[Json]:
        url, fields = f"{_DIRECTOR}/v1beta/{_location(scope)}/clusters", "name,orchestrator/computeEngine"
        fields = f"nextPageToken,unreachable,clusters({fields})"
        return self._list(may.LIST_ORCHESTRATORS, url, "clusters", dict, pageSize="1000", fields=fields)

    def operations(self, scope: Scope) -> list[Json]:
        url = f"{_DIRECTOR}/v1/{_location(scope)}/operations"
        # A finished operation's `response` is a whole cluster, scripts included.
        fields = "nextPageToken,unreachable,operations(name,done,metadata)"
        return self._list(may.LIST_OPERATIONS, url, "operations", dict, pageSize="1000", fields=fields)

    def nodes(self, scope: Scope, cluster: str) -> list[Slot]:
        url = f"{_DIRECTOR}/v1beta/{_location(scope)}/{_path('clusters', cluster)}/nodes"
        return self._list(may.LIST_NODES, url, "nodes", to_slot, pageSize="1000")

    def instances(self, project: str, zone: str, cpu: bool) -> list[Vm]:
        """Either the zone's VMs of families that take no accelerator, or all the others."""
        url = f"{_COMPUTE}/{_path('projects', project, 'zones', zone)}/instances"
        query = {"maxResults": "500", "fields": _VM_FIELDS, "filter": _machine_filter(cpu)}
        return self._list(may.LIST_INSTANCES, url, "items", partial(to_vm, zone), **query)

    def zones(self, scope: Scope) -> set[str]:
        """The region's zones that may hold VMs, from one page of the project's, which names every zone.

        It is not filtered, since Google has a quota on what filters leave out.
        """

        def request() -> set[str]:
            places, more = self._places(may.SURVEY_INSTANCES, scope.account, {}, None)
            own = _reached_in(scope, places)
            if not own and (more or not all(place.items for place in places)):
                raise _with_region_hint(NotFound(f"Compute Engine has no zone in {scope.region}"), scope)
            return {place.name for place in own if place.items or more}

        return self.caller.call(may.SURVEY_INSTANCES, request)

    def in_project(self, operation: Operation, project: str) -> list[Place]:
        """Some places may not have been reached. VMs of families with no accelerator are left out."""
        query = {"filter": _machine_filter(cpu=False)} if operation is may.SURVEY_INSTANCES else {}
        return self.caller.pages(operation, partial(self._places, operation, project, query))

    def in_region(self, operation: Operation, scope: Scope) -> list[Json]:
        def page(token: str | None) -> tuple[list[Json], str | None]:
            places, more = self._places(operation, scope.account, {}, token)
            return [item for place in _reached_in(scope, places) for item in place.items], more

        return self.caller.pages(operation, page)

    def group_members(self, group: str) -> list[Json]:
        url = f"{_COMPUTE}/{_path(*relative(group).split('/'))}/listManagedInstances"
        return self._list(
            may.LIST_GROUP_MEMBERS, url, "managedInstances", dict, "POST", fields=_MEMBER_FIELDS
        )

    def gke_clusters(self, scope: Scope) -> list[Json]:
        """Zonal ones too. This listing has no pages."""
        url = f"{_GKE}/{_path('projects', scope.account)}/locations/-/clusters"

        def request() -> list[Json]:
            body = self._ask(url, {"fields": _GKE_FIELDS})
            _reached_in(scope, [Place(zone, [], False) for zone in body.get("missingZones", ())])
            return [each for each in _items(body, "clusters") if region_of(each["location"]) == scope.region]

        return self.caller.call(may.LIST_GKE_CLUSTERS, request)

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
        return self.caller.call(operation, lambda: _named(self._transport.ask(url, self.caller)))

    def _ask(self, url: str, query: dict[str, str], token: str | None = None, method: str = "GET") -> Json:
        url = f"{url}?{urlencode(query | {'pageToken': token} if token else query)}"
        return self._transport.ask(url, self.caller, method)

    def _list(
        self,
        operation: Operation,
        url: str,
        key: str,
        keep: Callable[[Json], T],
        method: str = "GET",
        **query: str,
    ) -> list[T]:
        def page(token: str | None) -> tuple[list[T], str | None]:
            body = self._ask(url, query, token, method)
            if places := body.get("unreachable"):
                raise _unreached(places) if isinstance(places, list) else Malformed("the reply is not whole")
            _require_whole(body)
            return list(map(keep, _items(body, key))), body.get("nextPageToken")

        return self.caller.pages(operation, page)

    def _places(
        self, operation: Operation, project: str, query: dict[str, str], token: str | None
    ) -> tuple[list[Place], str | None]:
        key, fields = _AGGREGATED[operation]
        query = query | {
            "maxResults": "500",
            "returnPartialSuccess": "true",
            "fields": f"nextPageToken,unreachables,warning,items/*/warning/code,items/*/{key}({fields})",
        }
        body = self._ask(f"{_COMPUTE}/{_path('projects', project)}/aggregated/{key}", query, token)
        found, named = (
            body.get("items", {} if body.keys() <= _ENVELOPE else None),
            body.get("unreachables", []),
        )
        if not (isinstance(found, dict) and isinstance(named, list)):
            raise Malformed(f"the reply is not a list of {key}")
        places = [Place(last(name), _items(part, key), not _warning(part)) for name, part in found.items()]
        for name in named:
            if not (
                where := re.search(r"[a-z]+-[a-z]+\d+(-\w+)?", str(name).partition(f"{project}/")[2] or name)
            ):
                raise _unreached([name])
            places.append(Place(where[0], [], False))
        if all(place.is_reached for place in places):  # Otherwise the warning is about those.
            _require_whole(body)
        return places, body.get("nextPageToken")


def _machine_filter(cpu: bool) -> str:
    return f"machineType {'eq' if cpu else 'ne'} {_CPU_TYPES}"


def _reached_in(scope: Scope, places: Iterable[Place]) -> list[Place]:
    """The places in the scope's region. An outage elsewhere is no concern of this scope."""
    own = [place for place in places if region_of(place.name) == scope.region]
    if missing := {place.name for place in own if not place.is_reached}:
        raise _unreached(sorted(missing))
    return own


def _unreached(places: Iterable[object]) -> Unavailable:
    return Unavailable(f"Google could not reach {', '.join(shown(str(place)) for place in places)}")


def _warning(body: Json) -> str | None:
    """The code with which Google marks a listing as incomplete, if it does."""
    if not isinstance(warning := body.get("warning", {}), dict):
        raise Malformed("the reply has an unreadable warning")
    return str(warning["code"]) if warning.get("code") in _INCOMPLETE else None


def _require_whole(body: Json) -> None:
    if code := _warning(body):
        raise Unavailable(f"Google marked the listing as incomplete ({code})")


def _items(body: object, key: str) -> list[Json]:
    # Google leaves an empty list out, so `{}` is an empty page; an object about something else is not.
    items = body.get(key, [] if body.keys() <= _ENVELOPE else None) if isinstance(body, dict) else None
    if not isinstance(items, list):
        raise Malformed(f"the reply is not a list of {key}")
    return list(map(_named, items))


def _named(resource: object) -> Json:
    if not isinstance(resource, dict) or not isinstance(resource.get("name"), str):
        raise Malformed("the reply holds a resource with no name")
    return resource


def _with_region_hint(error: CloudError, scope: Scope) -> CloudError:
    if hint := region_hint(str(scope.region)):
        error.advice = f"The region may be mistyped; {hint} Otherwise: {error.advice}"
    return error
