"""What each cloud says beyond the shared columns. `details.cloud` names the model."""

from typing import Annotated, Any

from pydantic import ConfigDict, Discriminator, Field, Tag

from gpufleet_schemas.base import Model
from gpufleet_schemas.details.aws import AwsCluster, AwsGroup, AwsNode
from gpufleet_schemas.details.gcp import GcpCluster, GcpGroup, GcpNode
from gpufleet_schemas.details.kubernetes import KubernetesCluster, KubernetesGroup, KubernetesNode
from gpufleet_schemas.details.oci import OciCluster, OciGroup, OciNode
from gpufleet_schemas.details.yandex import YandexCluster, YandexGroup, YandexNode

_MODELLED = ("aws", "gcp", "kubernetes", "oci", "yandex")


class OtherDetails(Model):
    """The details of a cloud that this version has no model for, kept as they came."""

    model_config = ConfigDict(extra="allow")
    cloud: str = Field(json_schema_extra={"not": {"enum": list(_MODELLED)}})


def _tag(details: Any) -> str:
    cloud = details.get("cloud") if isinstance(details, dict) else getattr(details, "cloud", None)
    return cloud if cloud in _MODELLED else "other"


ClusterDetails = Annotated[
    Annotated[AwsCluster, Tag("aws")]
    | Annotated[GcpCluster, Tag("gcp")]
    | Annotated[KubernetesCluster, Tag("kubernetes")]
    | Annotated[OciCluster, Tag("oci")]
    | Annotated[YandexCluster, Tag("yandex")]
    | Annotated[OtherDetails, Tag("other")],
    Discriminator(_tag),
]
GroupDetails = Annotated[
    Annotated[AwsGroup, Tag("aws")]
    | Annotated[GcpGroup, Tag("gcp")]
    | Annotated[KubernetesGroup, Tag("kubernetes")]
    | Annotated[OciGroup, Tag("oci")]
    | Annotated[YandexGroup, Tag("yandex")]
    | Annotated[OtherDetails, Tag("other")],
    Discriminator(_tag),
]
NodeDetails = Annotated[
    Annotated[AwsNode, Tag("aws")]
    | Annotated[GcpNode, Tag("gcp")]
    | Annotated[KubernetesNode, Tag("kubernetes")]
    | Annotated[OciNode, Tag("oci")]
    | Annotated[YandexNode, Tag("yandex")]
    | Annotated[OtherDetails, Tag("other")],
    Discriminator(_tag),
]
