"""HyperPod's health events as evidence. They alone carry its verdict on a node: no call returns it."""

from typing import Any, Literal

from pydantic import ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_pascal

from gpufleet.model.evidence import Evidence
from gpufleet_schemas.base import Model, Time

_MAX_REASON = 300
_MAX_ACTION = 40


class _Part(Model):
    model_config = ConfigDict(alias_generator=to_pascal)


class _Summary(_Part):
    health_status: Literal["Healthy", "Unhealthy"]
    health_status_reason: str | None = None
    repair_action: str | None = None


class _Detail(_Part):
    instance_id: str = Field(pattern=r"^i-[0-9a-f]{8,17}$")
    health_summary: _Summary


class _HealthEvent(Model):
    detail_type: Literal["SageMaker HyperPod Cluster Node Health Event"] = Field(alias="detail-type")
    time: Time
    """The envelope's, since a real event's own `EventTime` is null."""
    detail: _Detail


def evidence_in(event: dict[str, Any]) -> list[Evidence]:
    """Nothing for another kind of event, an unknown status or a malformed detail: those only wake a sync."""
    try:
        parsed = _HealthEvent.model_validate(event)
    except ValidationError:
        return []
    machine, summary = parsed.detail.instance_id, parsed.detail.health_summary
    if summary.health_status == "Healthy":
        return [Evidence(machine, parsed.time, fault=None)]
    reason = _one_line(summary.health_status_reason, _MAX_REASON) or summary.health_status
    action = _one_line(summary.repair_action, _MAX_ACTION)
    fault = f"{reason} (repair action: {action})" if action else reason
    return [Evidence(machine, parsed.time, fault, asks_reboot=action == "Reboot")]


def _one_line(text: str | None, limit: int) -> str:
    # Half a surrogate pair is valid JSON, but could not be stored.
    return " ".join((text or "").split())[:limit].encode(errors="replace").decode()
