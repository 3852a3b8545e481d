"""HyperPod's own EventBridge events. They are only cues to read the API: their payloads are not trusted."""

from typing import Any

from gpufleet.model.scope import Scope

CLOUD = "aws"
EVENT_SOURCE = "aws.sagemaker"
DETAIL_TYPES = (
    "SageMaker HyperPod Cluster State Change",
    "SageMaker HyperPod Cluster Node Health Event",
    "SageMaker HyperPod Cluster Event",
)


def scope_of(event: dict[str, Any]) -> Scope:
    """Forwarding keeps an event's account and region."""
    return Scope(CLOUD, event["account"], event["region"])
