"""The listings of EC2 and Auto Scaling. Only the fields named here outlive a reply."""

import threading
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, timedelta
from fnmatch import fnmatchcase
from functools import cache
from typing import NamedTuple, TypeVar
from xml.etree.ElementTree import Element

from botocore.credentials import Credentials

from gpufleet.adapter.caller import Caller, Operation
from gpufleet.clouds.aws import permissions
from gpufleet.clouds.aws.api import Api, Json
from gpufleet.support.failures import Malformed

T = TypeVar("T")

# The account's autoscalers share EC2's rate limit.
MAX_CALLS_AT_ONCE = 4
# EC2 has no filter for accelerators. These families have them, so a new size needs no release.
_FAMILIES = ("p*", "g*", "cg*", "trn*", "inf*", "dl*")
ACCELERATED: Json = {"Filters": [{"Name": "instance-type", "Values": list(_FAMILIES)}]}
# A thousand p5 instances would be 45 MB.
_INSTANCES_A_PAGE = 250
_GROUPS_A_CALL = 100
_CHECKS = {
    "systemStatus": "The system status check failed",
    "instanceStatus": "The instance status check failed",
    "performanceStatus": "The accelerator check failed",
}
_EVENTS = ["instance-reboot", "system-reboot", "system-maintenance", "instance-retirement", "instance-stop"]
# Filters are joined by "and", so each takes a call. The replies then hold only instances in trouble.
_TROUBLES = [
    *({"Name": f"{check.removesuffix('Status')}-status.status", "Values": ["impaired"]} for check in _CHECKS),
    {"Name": "event.code", "Values": _EVENTS},
]
# A reboot fails a check for a moment.
_LASTING = timedelta(minutes=2)


class Instance(NamedTuple):
    id: str
    type: str
    state: str
    state_reason: str | None
    tags: dict[str, str]
    launched_at: str | None
    zone: str | None
    zone_id: str | None
    placement_group: str | None
    host: str | None
    image: str | None
    dns_name: str | None
    private_ip: str | None
    lifecycle: str | None
    reservation: str | None
    block: str | None


class Status(NamedTuple):
    impairment: str | None = None
    next_event: datetime | None = None


class Member(NamedTuple):
    type: str | None
    lifecycle: str


class ScalingGroup(NamedTuple):
    name: str
    desired: int
    least: int
    most: int
    counts_instances: bool
    """False if its sizes are in weights, processors or memory."""
    is_deleting: bool
    tags: dict[str, str]
    members: dict[str, Member]
    """By instance id."""
    templates: int
    """How many launch templates it launches from."""
    versions: frozenset[str]
    """The versions of launch templates that it and its members name."""


class CapacityReservation(NamedTuple):
    id: str
    owner: str | None
    type: str
    is_block: bool
    state: str
    zone: str | None
    total: int
    available: int | None
    starts_at: datetime | None
    ends_at: datetime | None
    tags: dict[str, str]


@cache
def is_accelerated(machine_type: str) -> bool:
    return any(fnmatchcase(machine_type, family) for family in _FAMILIES)


class Ec2:
    """The operations for one account and region. Each returns a whole listing, or raises."""

    def __init__(
        self,
        api: Api,
        region: str,
        keys: Callable[[], Credentials],
        caller: Caller,
        slots: threading.Semaphore,
    ) -> None:
        self._api, self._region, self._keys, self._caller, self._slots = api, region, keys, caller, slots

    def instances(self) -> list[Instance]:
        # Without the flag, an account's setting may hide the nodes of EKS Auto Mode.
        params = ACCELERATED | {"IncludeManagedResources": True, "MaxResults": _INSTANCES_A_PAGE}
        return self._list(
            permissions.DESCRIBE_INSTANCES,
            "reservationSet",
            params,
            lambda launches, _: map(_instance, launches.iterfind("item/instancesSet/item")),
        )

    def statuses(self) -> dict[str, Status]:
        """By id, the running instances that fail a check or have an event."""

        def ask(trouble: Json) -> list[tuple[str, Status]]:
            return self._list(
                permissions.DESCRIBE_STATUS,
                "instanceStatusSet",
                {"Filters": [trouble], "IncludeManagedResources": True, "MaxResults": 1000},
                lambda items, now: ((_required(item, "instanceId"), _status(item, now)) for item in items),
            )

        return {id: status for found in self._caller.map(ask, _TROUBLES) for id, status in found}

    def scaling_groups(self, names: Iterable[str]) -> dict[str, ScalingGroup]:
        """Those of these that exist."""
        ordered, found = sorted(names), []
        for start in range(0, len(ordered), _GROUPS_A_CALL):
            params = {"AutoScalingGroupNames": ordered[start : start + _GROUPS_A_CALL]}
            found += self._list(
                permissions.DESCRIBE_SCALING_GROUPS,
                "DescribeAutoScalingGroupsResult/AutoScalingGroups",
                {**params, "IncludeManagedResources": True, "MaxRecords": _GROUPS_A_CALL},
                lambda items, _: map(_scaling_group, items),
            )
        return {group.name: group for group in found}

    def reservations(self) -> dict[str, CapacityReservation]:
        """By id, those of accelerated types, with any that other accounts share."""
        found = self._list(
            permissions.DESCRIBE_RESERVATIONS,
            "capacityReservationSet",
            {"MaxResults": 1000},
            lambda items, _: (_reservation(i) for i in items if is_accelerated(_required(i, "instanceType"))),
        )
        return {each.id: each for each in found}

    def _list(
        self,
        operation: Operation,
        path: str,
        params: Json,
        read: Callable[[Element, datetime | None], Iterable[T]],
    ) -> list[T]:
        keys = self._keys()

        def page(token: str | None) -> tuple[list[T], str | None]:
            with self._slots:
                reply = self._api.send(
                    operation, self._region, keys, params | ({"NextToken": token} if token else {})
                )
            root: Element = reply["Root"]
            if (items := root.find(path)) is None:
                raise Malformed(f"the reply has no {path}")
            return list(read(items, reply["Date"])), root.findtext("nextToken") or root.findtext(
                "*/NextToken"
            )

        return self._caller.pages(operation, page)


def _required(item: Element, path: str) -> str:
    if not (text := item.findtext(path)):
        raise Malformed(f"an item has no {path}")
    return text


def _time(item: Element, path: str) -> datetime | None:
    return datetime.fromisoformat(text) if (text := item.findtext(path)) else None


def _tags(item: Element, name: str = "tagSet", key: str = "key", value: str = "value") -> dict[str, str]:
    return {_required(tag, key): tag.findtext(value, "") for tags in item.findall(name) for tag in tags}


def _instance(item: Element) -> Instance:
    placement = {each.tag: each.text for place in item.findall("placement") for each in place}
    return Instance(
        id=_required(item, "instanceId"),
        type=_required(item, "instanceType"),
        state=_required(item, "instanceState/name"),
        state_reason=item.findtext("stateReason/message"),
        tags=_tags(item),
        launched_at=item.findtext("launchTime"),
        zone=placement.get("availabilityZone"),
        zone_id=placement.get("availabilityZoneId"),
        placement_group=placement.get("groupId"),
        host=placement.get("hostId"),
        image=item.findtext("imageId"),
        dns_name=item.findtext("privateDnsName"),
        private_ip=item.findtext("privateIpAddress"),
        lifecycle=item.findtext("instanceLifecycle"),
        reservation=item.findtext("capacityReservationId"),
        block=item.findtext("capacityBlockId"),
    )


def _status(item: Element, now: datetime | None) -> Status:
    def impairments() -> Iterator[str]:
        for check, words in _CHECKS.items():
            since, remedy = _time(item, f"{check}//impairedSince"), item.findtext(f"{check}/remediation")
            is_new = now and since and now - since < _LASTING
            if item.findtext(f"{check}/status") == "impaired" and not is_new:
                yield f"{words} (remediation: {remedy})" if remedy else words

    dates = (
        _time(event, "notBefore")
        for event in item.iterfind("eventsSet/item")
        # An event that is over stays listed for up to a week.
        if not event.findtext("description", "").startswith(("[Completed]", "[Canceled]"))
    )
    return Status(next(impairments(), None), min(filter(None, dates), default=None))


def _scaling_group(item: Element) -> ScalingGroup:
    named = [
        (template.findtext("LaunchTemplateId"), template.findtext("Version", ""))
        for template in item.iterfind(".//LaunchTemplateId/..")
    ]
    own = item.findall("LaunchTemplate") + item.findall("MixedInstancesPolicy//LaunchTemplateSpecification")
    weights = {each.text for each in item.iter("WeightedCapacity")}
    return ScalingGroup(
        name=_required(item, "AutoScalingGroupName"),
        desired=int(_required(item, "DesiredCapacity")),
        least=int(_required(item, "MinSize")),
        most=int(_required(item, "MaxSize")),
        counts_instances=weights <= {"1"} and item.findtext("DesiredCapacityType", "units") == "units",
        is_deleting=bool(item.findtext("Status")),
        tags=_tags(item, "Tags", "Key", "Value"),
        members={
            _required(each, "InstanceId"): Member(
                each.findtext("InstanceType"), each.findtext("LifecycleState", "")
            )
            for each in item.iterfind("Instances/member")
        },
        templates=max(1, len({each.findtext("LaunchTemplateId") for each in own})),
        # `$Latest` and `$Default` say nothing of which version that is.
        versions=frozenset(f"{id}:{version}" for id, version in named if version.isdigit()),
    )


def _reservation(item: Element) -> CapacityReservation:
    available = item.findtext("availableInstanceCount")
    return CapacityReservation(
        id=_required(item, "capacityReservationId"),
        owner=item.findtext("ownerId"),
        type=_required(item, "instanceType"),
        is_block=item.findtext("reservationType") == "capacity-block",
        state=_required(item, "state"),
        zone=item.findtext("availabilityZone"),
        total=int(item.findtext("totalInstanceCount") or 0),
        available=int(available) if available else None,
        starts_at=_time(item, "startDate"),
        ends_at=_time(item, "endDate"),
        tags=_tags(item),
    )
