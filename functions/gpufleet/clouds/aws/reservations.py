"""EC2's capacity reservations and SageMaker's training plans as records. Nothing here makes a call."""

import re
from functools import lru_cache
from typing import Any

from gpufleet.adapter.catalogue import Catalogue
from gpufleet.clouds.aws.ec2 import CapacityReservation
from gpufleet.model.scope import Scope
from gpufleet.support.values import only
from gpufleet_schemas import Reservation

_STATES = {
    "active": "active",
    **dict.fromkeys(("pending", "scheduled", "payment-pending", "assessing", "delayed"), "scheduled"),
    **dict.fromkeys(
        ("expired", "cancelled", "cancelling", "failed", "payment-failed", "unsupported"), "ended"
    ),
}


def reservation_id(owner: str, region: str | None, native_id: str) -> str:
    return f"aws:{owner}:{region}:{native_id}"


@lru_cache(maxsize=256)
def plan_id(arn: str) -> str:
    """In the form of `reservation_id`."""
    return re.sub(r"^arn:[^:]*:sagemaker:([^:]*):([^:]*):", r"aws:\2:\1:", arn)


def capacity_record(scope: Scope, held: CapacityReservation, catalogue: Catalogue) -> Reservation:
    state, gpus = _STATES.get(held.state, held.state), catalogue.gpus(held.type)
    used = None if held.available is None else held.total - held.available
    return Reservation(
        id=reservation_id(scope.account, scope.region, held.id),
        cloud="aws",
        account=scope.account,
        region=scope.region,
        zone=held.zone,
        name=held.tags.get("Name") or held.id,
        kind="capacity_block" if held.is_block else "capacity_reservation",
        native_id=held.id,
        state=state,
        machine_type=held.type,
        gpu_model=gpus["gpu_model"],
        gpus_per_node=gpus["gpu_count"],
        reserved_nodes=held.total,
        # One that is not active has nothing available, and yet nothing in use.
        used_nodes=used if state == "active" else 0,
        starts_at=held.starts_at,
        ends_at=held.ends_at,
        labels=held.tags,
    )


def plan_record(scope: Scope, plan: dict[str, Any], catalogue: Catalogue) -> Reservation:
    # A plan may be several terms, one after another and in different zones.
    terms = plan.get("ReservedCapacitySummaries") or ()
    current = [term for term in terms if term.get("Status") == "Active"]
    machine_type = only(term.get("InstanceType") for term in current or terms)
    status, gpus = plan["Status"].lower(), catalogue.gpus(machine_type)
    is_between_terms = (
        status == "active" and not current and any(t.get("Status") == "Scheduled" for t in terms)
    )
    return Reservation(
        id=plan_id(plan["TrainingPlanArn"]),
        cloud="aws",
        account=scope.account,
        region=scope.region,
        zone=only(term.get("AvailabilityZone") for term in current or terms),
        name=plan.get("TrainingPlanName"),
        kind="training_plan",
        native_id=plan["TrainingPlanArn"],
        state="scheduled" if is_between_terms else _STATES.get(status, status),
        machine_type=machine_type,
        gpu_model=gpus["gpu_model"],
        gpus_per_node=gpus["gpu_count"],
        reserved_nodes=plan.get("TotalInstanceCount"),
        used_nodes=plan.get("InUseInstanceCount"),
        starts_at=plan.get("StartTime"),
        ends_at=plan.get("EndTime"),
    )
