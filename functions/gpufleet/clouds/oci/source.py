"""An OCI `[[source]]` table."""

import re
from typing import Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from gpufleet.adapter.source import Source
from gpufleet.clouds.oci.filters import Filter
from gpufleet.clouds.oci.regions import checked_region
from gpufleet.model.scope import Scope
from gpufleet.support.config_table import Words

_OCID = re.compile(r"ocid1\.([a-z0-9]+)\.[a-z0-9]+\.[a-z0-9.-]{0,60}\.[A-Za-z0-9_-]{1,150}")
_OCID_TYPES = {
    "compartments": ("compartment", "tenancy"),
    "compute_cluster_id": ("computecluster",),
    "cluster_id": ("computegpumemorycluster", "computecluster", "clusternetwork"),
}


class OciSource(Source):
    cloud: Literal["oci"]
    compartments: Words = Field(min_length=1)
    """Compartment OCIDs. The tenancy's OCID names the root compartment."""
    subcompartments: bool = False
    """Also read every compartment below those."""
    regions: Words = ()
    """Default: every region that the tenancy subscribes to."""
    profile: str | None = None
    """The profile to use in an OCI config file. Default: DEFAULT."""
    availability_domain: Words = ()
    """Keep only the clusters in this availability domain, such as `Uocm:PHX-AD-1`."""
    compute_cluster_id: Words = ()
    """Keep only this compute cluster and the GPU memory clusters in it."""
    cluster_id: Words = ()
    """Keep only the cluster with this OCID."""
    display_name: Words = ()
    """Keep only the clusters with exactly this name."""
    filters: tuple[Filter, ...] = ()
    """Keep only the clusters that pass all of these."""

    @field_validator(*_OCID_TYPES)
    @classmethod
    def _be_ocids(cls, ids: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        types = _OCID_TYPES[str(info.field_name)]
        for id in ids:
            parts = _OCID.fullmatch(id)
            if not parts or parts[1] not in types:
                starts = " or ".join(f"ocid1.{type}." for type in types)
                raise ValueError(f"{id!r} is not the OCID needed here, which starts with {starts}")
        return tuple(dict.fromkeys(ids))

    @field_validator("regions")
    @classmethod
    def _be_regions(cls, regions: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(checked_region, regions)))

    @field_validator("availability_domain")
    @classmethod
    def _be_whole_names(cls, domains: tuple[str, ...]) -> tuple[str, ...]:
        for domain in domains:
            if not re.fullmatch(r"\w+:[A-Z0-9-]+-AD-\d", domain):
                raise ValueError(f"{domain!r} is not an availability domain; one reads Uocm:PHX-AD-1")
        return domains

    @model_validator(mode="after")
    def _have_something_to_narrow(self) -> Self:
        if (self.include or self.exclude) and not self.subcompartments:
            raise ValueError("include and exclude choose among subcompartments; set subcompartments = true")
        return self

    @property
    def all_filters(self) -> list[Filter]:
        named = {
            "availability_domain": self.availability_domain,
            "id": self.cluster_id,
            "display_name": self.display_name,
            "compute_cluster_id": self.compute_cluster_id,
        }
        return [
            *(Filter(name=name, values=values) for name, values in named.items() if values),
            *self.filters,
        ]

    @property
    def filters_clusters(self) -> bool:
        return bool(self.all_filters)

    @property
    def discovers(self) -> bool:
        return self.subcompartments or not self.regions

    def may_cover(self, scope: Scope) -> bool:
        return (
            scope.cloud == self.cloud
            and (not self.regions or scope.region in self.regions)
            and (self.subcompartments or scope.account in self.compartments)
        )

    def deploy_problems(self) -> list[str]:
        if not self.credentials:
            return ['Lambda has no ~/.oci/config: add credentials = "secret:gpufleet/oci"']
        return super().deploy_problems()
