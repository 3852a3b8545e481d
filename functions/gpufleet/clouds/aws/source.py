"""The `[[source]]` table for AWS, and the regions that it may name."""

import re
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from gpufleet.adapter.source import Source
from gpufleet.model.kinds import UNCLUSTERED
from gpufleet.model.scope import Scope
from gpufleet.support.config_table import Words
from gpufleet.support.redaction import shown
from gpufleet.support.values import did_you_mean
from gpufleet_schemas import Node

_FIRST_REGIONS = (
    *("us-east-1", "us-east-2", "us-west-1", "us-west-2", "ca-central-1", "sa-east-1"),
    *("eu-central-1", "eu-north-1", "eu-west-1", "eu-west-2"),
    *("ap-northeast-1", "ap-northeast-2", "ap-south-1", "ap-southeast-1", "ap-southeast-2"),
)
ALWAYS_ENABLED = (*_FIRST_REGIONS, "eu-west-3", "ap-northeast-3")
HYPERPOD_REGIONS = (*_FIRST_REGIONS, "eu-south-2", "ap-south-2", "ap-southeast-3", "ap-southeast-4")
EC2_REGIONS = (
    *HYPERPOD_REGIONS,
    *("eu-west-3", "eu-central-2", "eu-south-1", "ca-west-1", "mx-central-1", "sa-west-1"),
    *("ap-northeast-3", "ap-east-1", "ap-east-2", "ap-southeast-5", "ap-southeast-6", "ap-southeast-7"),
    *("af-south-1", "il-central-1", "me-central-1", "me-south-1"),
)
HYPERPOD = "hyperpod"
EC2_KINDS = ("eks", "parallelcluster", "pcs", "ray", "auto_scaling_group", UNCLUSTERED)

# Regions are checked by their form, so that one newer than this list can be named.
_REGION = re.compile(
    r"([a-z]{2}|us-gov|eusc-[a-z]{2})-(central|(north|south)(east|west)?|east|west)-[1-9]\d?"
)
_PARTITIONS = {"cn-": "aws-cn", "us-gov-": "aws-us-gov", "eusc-": "aws-eusc"}
_ROLE_NAME = re.compile(r"[\w+=,.@-]+(/[\w+=,.@-]+)*", re.ASCII)
_ROLE_ARN = re.compile(rf"arn:aws[a-z-]*:iam::(\d{{12}}):role/{_ROLE_NAME.pattern}", re.ASCII)


def _checked_region(text: str) -> str:
    region = text.lower()
    if _REGION.fullmatch(region):
        return region
    if _REGION.fullmatch(region[:-1]) and region[-1].isalpha():
        raise ValueError(f"{text!r} is a zone, not a region; did you mean {region[:-1]!r}?")
    # By similarity alone, "esat" is as near to "west" as to "east".
    same_letters = [known for known in EC2_REGIONS if sorted(known) == sorted(region)]
    raise ValueError(
        f"{shown(text)!r} is not an AWS region; {did_you_mean(region, same_letters or EC2_REGIONS)}"
    )


def is_hyperpod_node(node: Node) -> bool:
    """Its id is under its cluster's. An EC2 instance's is not, since it may change clusters."""
    return "/nodes/" in node.id


def partition_of(region: str) -> str:
    return next((name for prefix, name in _PARTITIONS.items() if region.startswith(prefix)), "aws")


class AwsSource(Source):
    cloud: Literal["aws"]
    regions: Words
    """The regions to read, or "all" for each commercial region that an account can use."""
    profile: str | None = None
    """A profile in `~/.aws`. Default: the identity that the AWS CLI uses."""
    accounts: Words = ()
    """12-digit account ids. Default: the account of the credentials, or of `role`."""
    organization: bool = False
    """Read every active account that AWS Organizations lists."""
    role: str | None = None
    """The role to assume for reading: an ARN, or a name that exists in each account."""
    organization_role: str | None = None
    """The ARN of a role that may list the organization's accounts. Default: the credentials may."""
    external_id: str | None = Field(default=None, repr=False)
    """Sent when assuming either role."""

    @field_validator("regions")
    @classmethod
    def _name_regions(cls, regions: tuple[str, ...]) -> tuple[str, ...]:
        if not regions:
            raise ValueError('name at least one region, or write "all"')
        if {"all", "*"} & {region.lower() for region in regions}:
            if len(regions) > 1:
                raise ValueError('"all" stands alone; put further regions in a second source')
            return ("all",)
        checked = tuple(dict.fromkeys(map(_checked_region, regions)))
        if len(set(map(partition_of, checked))) > 1:
            raise ValueError("these are in different partitions; give each partition its own source")
        return checked

    @field_validator("accounts", mode="before")
    @classmethod
    def _accept_numbers(cls, accounts: Any) -> Any:
        listed = accounts if isinstance(accounts, list | tuple) else [accounts]
        return [str(account) if isinstance(account, int) else account for account in listed]

    @field_validator("accounts")
    @classmethod
    def _name_accounts(cls, accounts: tuple[str, ...]) -> tuple[str, ...]:
        # The console shows an id as 1111-2222-3333.
        ids = tuple(dict.fromkeys(account.replace("-", "") for account in accounts))
        for account in ids:
            if not re.fullmatch(r"[0-9]{12}", account):
                written = account if account.isdigit() else shown(account)
                raise ValueError(f'{written!r} is not an account id; write 12 digits, as in "111122223333"')
        return ids

    @field_validator("role")
    @classmethod
    def _name_a_role(cls, role: str | None) -> str | None:
        if role is not None and not (_ROLE_ARN.fullmatch(role) or _ROLE_NAME.fullmatch(role)):
            raise ValueError(
                'must be a role\'s name, or an ARN such as "arn:aws:iam::111122223333:role/NAME"'
            )
        return role

    @field_validator("organization_role")
    @classmethod
    def _be_an_arn(cls, role: str | None) -> str | None:
        if role is not None and not _ROLE_ARN.fullmatch(role):
            raise ValueError('must be an ARN such as "arn:aws:iam::111122223333:role/NAME"')
        return role

    @field_validator("external_id")
    @classmethod
    def _suit_sts(cls, text: str | None) -> str | None:
        if text is not None and not re.fullmatch(r"[\w+=,.@:/-]{2,1224}", text, re.ASCII):
            raise ValueError("must be 2 to 1,224 letters, digits or any of _+=,.@:/-")
        return text

    @model_validator(mode="after")
    def _agree(self) -> Self:
        several = self.organization or len(self.accounts) > 1
        role_account = self._role_account
        conflicts = {
            "give `profile` or `credentials`, not both": self.profile and self.credentials,
            "give `accounts` or `organization`, not both": self.accounts and self.organization,
            "reading several accounts needs `role`, the name (not the ARN) of a role in each": (
                several and (not self.role or role_account)
            ),
            "`role` is in another account than `accounts` names": (
                role_account and self.accounts not in ((), (role_account,))
            ),
            "`external_id` needs a `role` to assume": self.external_id and not self.role,
            "`organization_role`, `include` and `exclude` need `organization = true`": (
                not self.organization and (self.organization_role or self.include or self.exclude)
            ),
        }
        for message, found in conflicts.items():
            if found:
                raise ValueError(message)
        return self

    @property
    def _role_account(self) -> str | None:
        arn = _ROLE_ARN.fullmatch(self.role or "")
        return arn[1] if arn else None

    @property
    def named_accounts(self) -> tuple[str, ...]:
        """The accounts that the config alone fixes."""
        return (self._role_account,) if self._role_account else self.accounts

    @property
    def all_regions(self) -> bool:
        return self.regions == ("all",)

    @property
    def candidate_regions(self) -> tuple[str, ...]:
        if not self.all_regions:
            return self.regions
        return HYPERPOD_REGIONS if set(self.kinds) == {HYPERPOD} else EC2_REGIONS

    @property
    def hyperpod_regions(self) -> tuple[str, ...]:
        """Where HyperPod is asked. A named region may have gained it since this list was made."""
        return HYPERPOD_REGIONS if self.all_regions else self.regions

    def reads(self, *kinds: str) -> bool:
        """Whether it reads any of these kinds."""
        return not self.kinds or not set(self.kinds).isdisjoint(kinds)

    def sees_all_of(self, scope: Scope) -> bool:
        return scope.region in self.hyperpod_regions

    @property
    def home_region(self) -> str:
        """Where STS is asked: by preference, a region that no account can have switched off."""
        regions = self.candidate_regions
        return next((region for region in regions if region in ALWAYS_ENABLED), regions[0])

    @property
    def partition(self) -> str:
        return partition_of(self.home_region)

    def role_in(self, account: str) -> str | None:
        """The ARN to assume for reading the account."""
        if self.role is None or self._role_account:
            return self.role
        return f"arn:{self.partition}:iam::{account}:role/{self.role}"

    @property
    def discovers(self) -> bool:
        return self.organization or self.all_regions

    def may_cover(self, scope: Scope) -> bool:
        return (
            scope.cloud == self.cloud
            and scope.region in self.candidate_regions
            and scope.account in (self.named_accounts or (scope.account,))
        )

    def deploy_problems(self) -> list[str]:
        problems = super().deploy_problems()
        if self.profile:
            problems.append(
                f'profile = "{shown(self.profile)}": remove it; Lambda has its own role, or set `role`'
            )
        return problems
