"""What Kubernetes says beyond the shared columns."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from gpufleet_schemas.base import Model, Text, Time, by_key


class KubernetesCluster(Model):
    cloud: Literal["kubernetes"] = "kubernetes"
    no_gpus_since: Annotated[dict[str, Time], AfterValidator(by_key)] = Field(default_factory=dict)
    """By name, when each Ready node was first seen with no allocatable GPU. A Node does not say."""


class KubernetesGroup(Model):
    cloud: Literal["kubernetes"] = "kubernetes"


class KubernetesNode(Model):
    cloud: Literal["kubernetes"] = "kubernetes"
    uid: Text = None
    provider_id: Text = None
    kubelet_version: Text = None
    unschedulable: bool = False
