"""A `[[source]]` table for one Kubernetes cluster."""

import re
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from gpufleet.adapter.source import Source
from gpufleet.model.scope import Scope
from gpufleet.support.config_table import Words

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
_EKS_ARN = re.compile(r"arn:aws[\w-]*:eks:[a-z0-9-]+:\d{12}:cluster/[\w-]+", re.ASCII)


def region_and_name(eks_arn: str) -> tuple[str, str]:
    return eks_arn.split(":")[3], eks_arn.rpartition("/")[2]


class KubernetesSource(Source):
    cloud: Literal["kubernetes"]
    name: str
    """Names the cluster, and its scope `kubernetes/NAME`."""
    context: str | None = None
    """The kubeconfig's context. Default: its current one."""
    eks: str | None = None
    """The ARN of an EKS cluster, to sign in with the AWS identity and no kubeconfig."""
    labels: dict[str, str] = Field(default_factory=dict)
    """The cluster's labels, such as its owner."""
    node_labels: Words = ()
    """Globs for the labels to copy from each Node, beyond those that have no prefix."""
    fault_conditions: Words = ()
    """More conditions that mean a fault: `TYPE` when it is True, or `TYPE=False`. `TYPE` may be a glob."""
    fault_labels: Words = ()
    """More labels that mean a fault, as `KEY=VALUE`. `VALUE` may be a glob."""

    @field_validator("name")
    @classmethod
    def _be_a_name(cls, name: str) -> str:
        if not _NAME.fullmatch(name):
            raise ValueError("must be up to 100 letters, digits, dots, hyphens and underscores")
        return name

    @field_validator("eks")
    @classmethod
    def _be_an_arn(cls, arn: str | None) -> str | None:
        if arn is not None and not _EKS_ARN.fullmatch(arn):
            raise ValueError("must read arn:aws:eks:REGION:ACCOUNT:cluster/NAME")
        return arn

    @field_validator("fault_conditions")
    @classmethod
    def _be_conditions(cls, rules: tuple[str, ...]) -> tuple[str, ...]:
        for rule in rules:
            if not re.fullmatch(r"[^=\s]+(=(True|False|Unknown))?", rule):
                raise ValueError(f"{rule!r} must read TYPE, TYPE=False or TYPE=Unknown")
        return rules

    @field_validator("fault_labels")
    @classmethod
    def _be_labels(cls, rules: tuple[str, ...]) -> tuple[str, ...]:
        for rule in rules:
            if not re.fullmatch(r"[^=\s]+=\S+", rule):
                raise ValueError(f"{rule!r} must read KEY=VALUE; write KEY=* for any value")
        return rules

    @model_validator(mode="after")
    def _be_one_cluster(self) -> Self:
        if self.include or self.exclude or self.kinds:
            raise ValueError("it reads one cluster, so it takes no `include`, `exclude` or `kinds`")
        if self.eks and (self.credentials or self.context):
            raise ValueError("`eks` needs no kubeconfig; leave out `credentials` and `context`")
        return self

    @property
    def label(self) -> str:
        return f"{self.cloud} source ({self.name})"

    @property
    def own_name(self) -> str:
        return self.name

    @property
    def discovers(self) -> bool:
        return False

    @property
    def scope(self) -> Scope:
        return Scope(self.cloud, self.name)

    def may_cover(self, scope: Scope) -> bool:
        return scope == self.scope

    def deploy_problems(self) -> list[str]:
        if self.credentials or self.eks:
            return super().deploy_problems()
        return [
            f'name = "{self.name}": Lambda has no kubeconfig; '
            'add credentials = "secret:gpufleet/kubernetes" or eks = "arn:aws:eks:..."'
        ]
