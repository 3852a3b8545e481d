"""An OCI `[[source]]` table, with its cluster filters and region names."""

import re
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from gpufleet.adapter.source import Source
from gpufleet.model.scope import Scope
from gpufleet.support.config_table import ConfigModel, Words
from gpufleet.support.redaction import has_secret_form, shown
from gpufleet.support.values import did_you_mean

OCID = re.compile(r"ocid1\.([a-z0-9]+)\.[a-z0-9]+\.[a-z0-9.-]{0,60}\.[A-Za-z0-9_-]{1,150}")
_OCID_TYPES = {
    "compartments": ("compartment", "tenancy"),
    "compute_cluster_id": ("computecluster",),
    "cluster_id": ("computegpumemorycluster", "computecluster", "clusternetwork"),
}
FIELDS = (
    "availability_domain",
    "compartment_id",
    "compute_cluster_id",
    "display_name",
    "gpu_memory_fabric_id",
    "id",
    "instance_configuration_id",
    "kind",
    "size",
    "state",
    "time_created",
)
TAG_FIELDS = ("defined_tags", "freeform_tags", "system_tags")


# Region names without their number.
_PLACES = """
    af-casablanca af-johannesburg af-nairobi ap-batam ap-chiyoda ap-chuncheon ap-dcc-canberra
    ap-dcc-gazipur ap-delhi ap-hyderabad ap-ibaraki ap-kulai ap-melbourne ap-mumbai ap-osaka ap-seoul
    ap-singapore ap-suwon ap-sydney ap-tokyo ca-montreal ca-toronto eu-amsterdam eu-budapest eu-crissier
    eu-dcc-dublin eu-dcc-milan eu-dcc-rating eu-dcc-zurich eu-frankfurt eu-jovanovac eu-madrid
    eu-marseille eu-milan eu-paris eu-stockholm eu-turin eu-zurich il-jerusalem me-abudhabi me-alain
    me-alrayyan me-dcc-doha me-dcc-muscat me-dubai me-ibri me-jeddah me-riyadh mx-monterrey mx-queretaro
    sa-bogota sa-riodejaneiro sa-santiago sa-saopaulo sa-valparaiso sa-vinhedo uk-cardiff uk-gov-cardiff
    uk-gov-london uk-london us-ashburn us-chicago us-gov-ashburn us-gov-chicago us-gov-phoenix
    us-langley us-luke us-newark us-phoenix us-saltlake us-sanjose us-somerset us-thames
"""
_FIRST_REGIONS = [f"{place}-1" for place in _PLACES.split()]
_SHORT_NAMES = {"iad": "us-ashburn", "phx": "us-phoenix", "fra": "eu-frankfurt", "lhr": "uk-london"}
_REGION = re.compile(r"[a-z]{2}(-[a-z]{2,30}){1,3}-\d{1,2}")
_AVAILABILITY_DOMAIN = re.compile(r"(?:\w+:)?([a-z0-9-]+?)(-\d)?-ad-\d")
# Other clouds name regions by the compass, and OCI by the city.
_COMPASS = re.compile(r"-(north|south)?(east|west|central)?-\d")


def checked_region(name: str) -> str:
    """A region is checked by its form, so that one newer than this file can be named."""
    region = name.lower()
    if domain := _AVAILABILITY_DOMAIN.fullmatch(region):
        meant = _SHORT_NAMES.get(domain[1], domain[1]) + (domain[2] or "-1")
        raise ValueError(f"{shown(name)!r} is an availability domain, not a region; did you mean {meant!r}?")
    if _REGION.fullmatch(region) and not _COMPASS.search(region):
        return region
    hint = did_you_mean(_SHORT_NAMES.get(region, region), _FIRST_REGIONS)
    raise ValueError(f"{shown(name)!r} is not an OCI region; {hint}")


def region_hint(region: str) -> str | None:
    """What may have been meant by a name that is only near to a known one."""
    first = f"{region.rpartition('-')[0]}-1"
    is_near = first not in _FIRST_REGIONS and get_close_matches(first, _FIRST_REGIONS, cutoff=0.8)
    return did_you_mean(first, _FIRST_REGIONS) if is_near else None


class Filter(ConfigModel):
    # The names and their meaning are those of Terraform and Pulumi.
    name: str
    """A cluster's field, such as `display_name`, or a tag, such as `freeform_tags.team`."""
    values: Words = Field(min_length=1)
    """The field must equal one of these."""
    regex: bool = False
    """The values are regular expressions, and match anywhere in the field."""

    @field_validator("name")
    @classmethod
    def _name_a_field(cls, name: str) -> str:
        field, _, key = name.partition(".")
        if name in FIELDS or (field in TAG_FIELDS and key):
            return name
        choices = [*FIELDS, *(f"{tags}.{key or 'KEY'}" for tags in TAG_FIELDS)]
        raise ValueError(f"no filter is named {name!r}; {did_you_mean(name, choices)}")

    @model_validator(mode="after")
    def _compile(self) -> Self:
        for pattern in self.values if self.regex else ():
            try:
                re.compile(pattern)
            except (re.error, OverflowError) as error:
                raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
        return self

    def passes(self, fields: Mapping[str, Any]) -> bool:
        """A cluster that lacks the field does not pass."""
        if (value := fields.get(self.name)) is None:
            return False
        if self.regex:
            return any(re.search(pattern, str(value)) for pattern in self.values)
        return str(value) in self.values


class OciSource(Source):
    offers_vm_identity = True

    cloud: Literal["oci"]
    compartments: Words = Field(min_length=1)
    """Compartment OCIDs. The tenancy's OCID names the root compartment."""
    subcompartments: bool = False
    """Also read every compartment below those."""
    regions: Words = ()
    """Default: every region that the tenancy subscribes to."""
    profile: str | None = None
    """The profile to use in an OCI config file. Default: the one that the OCI CLI uses."""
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
            parts = OCID.fullmatch(id)
            if not parts or parts[1] not in types:
                starts = " or ".join(f"ocid1.{type}." for type in types)
                raise ValueError(f"{id!r} is not the OCID needed here, which starts with {starts}")
        return tuple(dict.fromkeys(ids))

    @field_validator("regions")
    @classmethod
    def _be_regions(cls, regions: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(checked_region, regions)))

    @field_validator("profile")
    @classmethod
    def _be_a_name(cls, profile: str | None) -> str | None:
        if profile and has_secret_form(profile):
            raise ValueError("must be the name of a profile, not a key or a token")
        return profile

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
    def cluster_filters(self) -> tuple[str, ...]:
        return tuple(f"{f.name} {'~' if f.regex else '='} {' or '.join(f.values)}" for f in self.all_filters)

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
