"""Finds projects under folders and organisations, and each project's locations."""

from functools import partial
from itertools import chain
from typing import NamedTuple

from gpufleet.clouds.gcp.api import Api
from gpufleet.clouds.gcp.source import PROJECT, GcpSource
from gpufleet.clouds.gcp.transport import ApiDisabled
from gpufleet.clouds.gcp.wire import last
from gpufleet.model.scope import Scope
from gpufleet.support.failures import Denied, Malformed

MAX_FOLDERS = 20_000


class _Project(NamedTuple):
    id: str
    number: str


def scopes_of(source: GcpSource, api: Api) -> list[Scope]:
    """Every scope, or an error. A project that is left out drops out of discovery: stale, never deleted."""

    def regions_of_named(project: str) -> list[str]:
        return list(source.regions) or _regions(api, project)

    def regions_of_found(project: _Project) -> list[str]:
        try:
            offered = _regions(api, project.id)
        except Denied as error:
            # Disabled in the caller's own project, it would hide every project: that stays an error.
            if isinstance(error, ApiDisabled) and error.consumer in project:
                return []
            error.advice += f" Or add {project.id!r} to `exclude`."
            raise
        return list(source.regions) or offered

    found = _projects_under(source, api)
    projects = [*source.projects, *(project.id for project in found)]
    regions = api.calls.map(regions_of_named, source.projects) + api.calls.map(regions_of_found, found)
    pairs = zip(projects, regions, strict=True)
    return sorted({Scope("gcp", project, region) for project, names in pairs for region in names})


def _regions(api: Api, project: str) -> list[str]:
    names = (last(location["name"]) for location in api.locations(project))
    return [name for name in names if name[-1].isdigit()]  # not `global`, and not a zone


def _projects_under(source: GcpSource, api: Api) -> list[_Project]:
    found: set[_Project] = set()
    seen, level = set[str](), set(source.parents)
    while level:
        seen |= level
        parents = sorted(level)
        listings = api.calls.start(partial(api.calls.map, api.projects, parents))
        folders = chain.from_iterable(api.calls.map(api.folders, parents))
        level = {folder["name"] for folder in folders} - seen
        for project in chain.from_iterable(api.calls.result(listings)):
            id, number = project.get("projectId", ""), project["name"].removeprefix("projects/")
            if not PROJECT.fullmatch(id):
                raise Malformed("a project has no valid id")
            if project.get("state") != "DELETE_REQUESTED" and source.admits(id, project.get("displayName")):
                found.add(_Project(id, number))
        if len(seen) + len(level) > MAX_FOLDERS:
            raise Malformed(f"there are more than {MAX_FOLDERS:,} folders", advice="Name smaller `folders`.")
    return sorted(found)
