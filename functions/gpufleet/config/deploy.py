"""The `[deploy]` table."""

import re
from typing import Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from gpufleet.clouds import cloud_named
from gpufleet.support.config_table import ConfigModel, Words

_FORMS = {
    "name": (r"[A-Za-z][A-Za-z0-9-]{0,39}", "a letter followed by up to 39 letters, digits and hyphens"),
    "alarm_emails": (r"[^@\s]+@[^@\s]+", "an e-mail address"),
    "alarm_topic": (r"arn:aws[\w-]*:sns:[a-z0-9-]+:\d{12}:[\w-]+", "the ARN of an SNS topic"),
    "kms_keys": (r"arn:aws[\w-]*:kms:[a-z0-9-]+:\d{12}:key/[\w-]+", "the ARN of a KMS key (not of an alias)"),
    "forwarders": (r"\d{12}|o-[a-z0-9]{10,32}", "a 12-digit account id or an organization id"),
    "subnets": (r"subnet-[0-9a-f]{8,17}", "a subnet's id"),
    "security_groups": (r"sg-[0-9a-f]{8,17}", "a security group's id"),
}


class DeploySettings(ConfigModel):
    name: str = "gpufleet"
    """Names the stack and its roles, and keeps its metrics apart from another deployment's."""
    existing_bucket: bool = False
    """Use the bucket that `store` names instead of creating it."""
    existing_bus: bool = False
    """Use the bus that `bus` names instead of creating it."""
    athena: bool = True
    """Make the Glue database and the Athena workgroup. The history tables are written either way."""
    kms_keys: Words = ()
    """The customer-managed keys that encrypt the existing bucket or any secret."""
    alarm_emails: Words = ()
    """Who is told when an alarm fires or clears."""
    alarm_topic: str | None = None
    """An SNS topic for the alarms. Default: a new one."""
    forwarders: Words = ()
    """The other accounts, or the organization, that may forward HyperPod's events here."""
    subnets: Words = ()
    """Private subnets for the function that reads Kubernetes. They must have a route to AWS's own APIs."""
    security_groups: Words = ()
    """That function's security groups in those subnets."""
    memory_mb: int = Field(default=1024, ge=256, le=10240)
    """The memory of each sync function."""
    concurrency: int = Field(default=100, ge=2, le=1000)
    """How many scopes of one cloud may sync at once."""
    architecture: Literal["arm64", "x86_64"] = "arm64"
    log_level: Literal["info", "debug"] = "info"
    """With "debug", every function also logs each call with its time, attempt and outcome."""

    def role_name(self, cloud: str, region: str) -> str:
        """The role that syncs a cloud. Others trust it by this name. IAM is global, hence the region."""
        return f"{self.name}-{cloud_named(cloud).short_name or cloud}-{region}"

    @field_validator(*_FORMS)
    @classmethod
    def _have_their_form(cls, value: str | tuple[str, ...] | None, info: ValidationInfo) -> object:
        pattern, description = _FORMS[str(info.field_name)]
        for text in [value] if isinstance(value, str) else value or ():
            if not re.fullmatch(pattern, text, re.ASCII):
                raise ValueError(f"{text!r} is not {description}")
        return value

    @model_validator(mode="after")
    def _name_a_whole_network(self) -> Self:
        if bool(self.subnets) != bool(self.security_groups):
            raise ValueError("`subnets` and `security_groups` go together")
        if len(self.subnets) > 16 or len(self.security_groups) > 5:
            raise ValueError("Lambda takes up to 16 `subnets` and 5 `security_groups`")
        return self
