"""Finds a source's projects, and the regions of each that are worth a scope.

Compute Engine offers every project some forty regions, so only those in use become scopes.
"""

from collections.abc import Set
from functools import partial
from itertools import product

from gpufleet.adapter.caller import Operation
from gpufleet.adapter.catalogue import Catalogue
from gpufleet.adapter.discovery import Search
from gpufleet.clouds.gcp import permissions as may
from gpufleet.clouds.gcp.api import Api
from gpufleet.clouds.gcp.normalize import last, region_of
from gpufleet.clouds.gcp.normalize.nodes import gpus_of_vm, to_vm
from gpufleet.clouds.gcp.normalize.reservations import own_reservations
from gpufleet.clouds.gcp.source import PROJECT, GcpSource
from gpufleet.clouds.gcp.transport import ApiDisabled
from gpufleet.model.scope import Scope
from gpufleet.support.failures import CloudError, Denied, Malformed

MAX_FOLDERS = 20_000
# A named project with nothing in it still gets one scope, so that `check` and `status` speak of it.
_USUAL_REGION = "us-central1"


class Discovery:
    """One search."""

    def __init__(self, source: GcpSource, kinds: Set[str], api: Api) -> None:
        self._source, self._api, self._search = source, api, Search(api.caller)
        self._operations, self._catalogue = may.operations_of(source, kinds), Catalogue("gcp")
        self._in_use: dict[str, set[str]] = {}
        """The regions of each project that Compute Engine has answered for."""

    def scopes(self) -> list[Scope]:
        """Every scope, or an error. What a project that is left out held goes stale, and is not removed."""
        source, numbers = self._source, self._projects_under_parents()
        fixed = set(source.projects if source.regions else ())
        searched = sorted({*source.projects, *numbers} - fixed)
        self._in_use = dict(self._search.each(partial(self._survey, numbers), searched))
        found = {*product(fixed, source.regions), *self._other_signs()}
        found |= {(project, region) for project, regions in self._in_use.items() for region in regions}
        empty = set(source.projects).intersection(self._in_use) - {project for project, _ in found}
        scopes = (Scope("gcp", *each) for each in found.union(product(empty, [_USUAL_REGION])))
        return self._search.whole(sorted(filter(source.may_cover, scopes)))

    def has_searched(self, scope: Scope) -> bool:
        return scope.account in self._in_use and self._source.may_cover(scope)

    def _survey(self, numbers: dict[str, str], project: str) -> list[tuple[str, set[str]]]:
        try:
            return [(project, self._regions(may.SURVEY_INSTANCES, project))]
        except Denied as error:
            if project in self._source.projects:
                raise
            # Disabled in the caller's own project, it would hide every project: that stays an error.
            if isinstance(error, ApiDisabled) and error.consumer in (project, numbers[project]):
                return []
            error.advice += f" Or add {project!r} to `exclude`."
            raise

    def _other_signs(self) -> list[tuple[str, str]]:
        """Regions that may hold a reservation or a Cluster Director cluster, though no GPU machine."""
        caller, found = self._api.caller, list[tuple[str, str]]()

        def look(job: tuple[Operation, str]) -> None:
            operation, project = job
            try:
                found.extend(product([project], self._regions(operation, project)))
            except ApiDisabled:
                pass  # It can hold nothing then.
            except CloudError as error:
                caller.warn(operation, error)

        calls = [each for each in (*may.RESERVATIONS, may.LIST_LOCATIONS) if each in self._operations]
        if self._in_use:
            caller.optional(may.LIST_LOCATIONS, partial(caller.map, look, product(calls, self._in_use)))
        return found.copy()

    def _regions(self, operation: Operation, project: str) -> set[str]:
        if operation is may.LIST_LOCATIONS:
            names = (last(location["name"]) for location in self._api.locations(project))
            return {name for name in names if name[-1].isdigit()}  # Only a region's name ends in a digit.
        regions = set()
        for zone, items, is_reached in self._api.in_project(operation, project):
            if operation is may.SURVEY_INSTANCES:
                vms = (to_vm(zone, raw) for raw in items)
                is_used = any(gpus_of_vm(vm, self._catalogue)["gpu_count"] != 0 for vm in vms)
            else:
                is_used = bool(own_reservations(Scope("gcp", project, None), items, self._catalogue))
            # A zone that was not reached may hold anything.
            if is_used or not is_reached:
                regions.add(region_of(zone))
        return regions

    def _projects_under_parents(self) -> dict[str, str]:
        """Their numbers, by id."""
        api, search, found = self._api, self._search, {}
        seen, level = set[str](), set(self._source.parents)
        while level:
            seen |= level
            parents = sorted(level)
            listings = api.caller.start(partial(search.each, api.projects, parents))
            folders = search.each(api.folders, parents)
            level = {folder["name"] for folder in folders} - seen
            for project in api.caller.result(listings):
                id, name = project.get("projectId", ""), project.get("displayName")
                if not PROJECT.fullmatch(id):
                    raise Malformed("a project has no valid id")
                if project.get("state") != "DELETE_REQUESTED" and self._source.admits(id, name):
                    found[id] = project["name"].removeprefix("projects/")
            if len(seen) + len(level) > MAX_FOLDERS:
                advice = "Name smaller `folders`."
                raise Malformed(f"there are more than {MAX_FOLDERS:,} folders", advice=advice)
        return found
