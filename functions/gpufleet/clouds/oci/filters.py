"""Cluster filters, with the names and meaning that Terraform and Pulumi give them."""

import re
from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from gpufleet.support.config_table import ConfigModel, Words
from gpufleet.support.values import did_you_mean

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


class Filter(ConfigModel):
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
