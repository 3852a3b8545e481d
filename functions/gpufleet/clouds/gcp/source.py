"""A `[[source]]` table for Google Cloud."""

import re
from difflib import get_close_matches
from typing import Literal, Self

from pydantic import ValidationInfo, field_validator, model_validator

from gpufleet.adapter.source import Source
from gpufleet.model.scope import Scope
from gpufleet.support.config_table import Words
from gpufleet.support.values import did_you_mean

# These words only make hints, so a region newer than this file stays usable.
_AREAS = ("africa", "asia", "australia", "europe", "me", "northamerica", "southamerica", "us")
_DIRECTIONS = (
    *("central", "east", "north", "south", "west"),
    *("northeast", "northwest", "southeast", "southwest"),
)
_REGION = re.compile(r"([a-z]+)-([a-z]+)(\d{1,2})")
PROJECT = re.compile(r"([a-z0-9][a-z0-9.-]{0,62}:)?[a-z][a-z0-9-]{0,28}[a-z0-9]")
_PROVIDER = re.compile(
    r"(?:(?:https:)?//iam\.googleapis\.com/)?"
    r"(projects/\d+/locations/global/workloadIdentityPools/[a-z0-9-]+/providers/[a-z0-9-]+)"
)
_SERVICE_ACCOUNT = re.compile(r"[a-z0-9-]+@[a-z0-9.-]+\.gserviceaccount\.com")


def _checked_region(region: str) -> str:
    if (zone := re.fullmatch(r"(.+\d)-[a-z]", region)) and _REGION.fullmatch(zone[1]):
        raise ValueError(f"{region!r} is a zone, not a region; did you mean {zone[1]!r}?")
    if _REGION.fullmatch(region):
        return region
    raise ValueError(f"{region!r} is not a Google region; {region_hint(region) or 'one reads us-central1'}")


def region_hint(region: str) -> str | None:
    """What may have been meant by a name that is only near to a usual one."""
    number = re.sub(r"\D", "", region)[:2] or "1"
    usual = [f"{area}-{direction}{number}" for area in _AREAS for direction in _DIRECTIONS]
    return did_you_mean(region, usual) if region not in usual and get_close_matches(region, usual) else None


class GcpSource(Source):
    offers_vm_identity = True

    cloud: Literal["gcp"]
    projects: Words = ()
    """Project ids."""
    folders: Words = ()
    """Folder numbers. Every project under them is discovered, in nested folders too."""
    organizations: Words = ()
    """Organisation numbers. Every project under them is discovered."""
    regions: Words = ()
    """Default: those where a project has GPUs or reservations, and those that Cluster Director offers it."""
    workload_identity_provider: str | None = None
    """Sign in with the AWS identity: `projects/N/locations/global/workloadIdentityPools/P/providers/Q`."""
    service_account: str | None = None
    """The service account that the federated identity impersonates. Default: none."""

    @field_validator("projects")
    @classmethod
    def _be_project_ids(cls, projects: tuple[str, ...]) -> tuple[str, ...]:
        ids = tuple(project.lower().removeprefix("projects/") for project in projects)
        for project in ids:
            if not PROJECT.fullmatch(project):
                raise ValueError(
                    f"{project!r} is not a project id, such as 'my-project'; "
                    "`gcloud projects list` shows the id beside the name and the number"
                )
        return ids

    @field_validator("folders", "organizations", mode="before")
    @classmethod
    def _allow_bare_numbers(cls, value: object) -> object:
        items = value if isinstance(value, list | tuple) else [value]
        return [str(item) if isinstance(item, int) else item for item in items]

    @field_validator("folders", "organizations")
    @classmethod
    def _be_numbers(cls, parents: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        numbers = tuple(parent.removeprefix(f"{info.field_name}/") for parent in parents)
        for number in numbers:
            if not re.fullmatch(r"[0-9]{1,30}", number):
                raise ValueError(f"{number!r} is not a numeric id, such as '123456789012'")
        return numbers

    @field_validator("regions")
    @classmethod
    def _be_regions(cls, regions: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(_checked_region(region.lower()) for region in regions)

    @field_validator("workload_identity_provider")
    @classmethod
    def _be_a_provider(cls, provider: str | None) -> str | None:
        if provider is None:
            return None
        if not (match := _PROVIDER.fullmatch(provider)):
            raise ValueError("must read projects/NUMBER/locations/global/workloadIdentityPools/P/providers/Q")
        return match[1]

    @field_validator("service_account")
    @classmethod
    def _be_an_address(cls, address: str | None) -> str | None:
        if address is not None and not _SERVICE_ACCOUNT.fullmatch(address):
            raise ValueError("must be an address such as gpufleet@my-project.iam.gserviceaccount.com")
        return address

    @model_validator(mode="after")
    def _be_complete(self) -> Self:
        if not self.projects and not self.parents:
            raise ValueError("there is nothing to read; set `projects`, `folders` or `organizations`")
        if self.workload_identity_provider and self.credentials:
            raise ValueError("set either `credentials` or `workload_identity_provider`, not both")
        if self.service_account and not self.workload_identity_provider:
            raise ValueError("`service_account` needs `workload_identity_provider`")
        if (self.include or self.exclude) and not self.parents:
            raise ValueError("`include` and `exclude` filter what `folders` or `organizations` discover")
        return self

    @property
    def parents(self) -> list[str]:
        """The resource names under which projects are discovered."""
        folders = [f"folders/{number}" for number in self.folders]
        return folders + [f"organizations/{number}" for number in self.organizations]

    @property
    def discovers(self) -> bool:
        return bool(self.parents) or not self.regions

    def may_cover(self, scope: Scope) -> bool:
        return (
            scope.cloud == self.cloud
            and (bool(self.parents) or scope.account in self.projects)
            and (not self.regions or scope.region in self.regions)
        )

    def deploy_problems(self) -> list[str]:
        if self.credentials or self.workload_identity_provider:
            return super().deploy_problems()
        return [
            'cloud = "gcp": Lambda has no Google credentials; '
            'add workload_identity_provider = "projects/..." or credentials = "secret:gpufleet/gcp"'
        ]
