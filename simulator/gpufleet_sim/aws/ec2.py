"""The world's plain machines and reservations in the XML of EC2 and Auto Scaling.

Cluster traits: `kind`, `autoscaled`, and for EKS a `launcher`: `karpenter`, `auto_mode` or `self_managed`.
Group traits: `template_version`, and `scaling_group`, whose members are laid over the reply's.
Node traits: `tags` (laid over its owner's; None removes one), `machine_type`, `template_version`,
`check` (the one that a failed node fails), `impaired_since`, `event` (its description), `interfaces`,
`reservation`, and `instance`, whose members are laid over the reply's.
Reservation traits: `block`, `shared_with` (accounts), `state`.

A node's state may also be `terminated`. Only a scaling group can show `maintenance`, which is its Standby.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from email.utils import format_datetime
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, NamedTuple, TypeVar
from xml.sax.saxutils import escape

from gpufleet_sim.aws.errors import XML_TYPE, refuse
from gpufleet_sim.aws.identity import Caller
from gpufleet_sim.aws.render import Json
from gpufleet_sim.http import Reply
from gpufleet_sim.weather import Weather
from gpufleet_sim.world import CANARY, SimCluster, SimGroup, SimNode, SimReservation, World

T = TypeVar("T")

KINDS = ("eks", "parallelcluster", "pcs", "ray", "auto_scaling_group", "unclustered")
_STATES = {
    "provisioning": (0, "pending"),
    "terminating": (32, "shutting-down"),
    "terminated": (48, "terminated"),
    "stopped": (80, "stopped"),
}
_RUNNING = (16, "running")
_LIFECYCLE = {"provisioning": "Pending", "maintenance": "Standby", "terminating": "Terminating"}
_CHECKS = {"system": "systemStatus", "instance": "instanceStatus", "performance": "performanceStatus"}


class _Machine(NamedTuple):
    cluster: SimCluster
    group: SimGroup
    node: SimNode

    @property
    def type(self) -> str:
        return _ec2_type(self.node.traits.get("machine_type", self.group.machine_type))


class _Xml(str):
    """Text that is XML already."""


def is_plain(cluster: SimCluster) -> bool:
    return cluster.traits.get("kind") in KINDS


def reservation_id(reservation: SimReservation) -> str:
    return f"cr-{reservation.serial:017x}"


class Ec2:
    """Answers one request."""

    def __init__(self, world: World, weather: Weather, caller: Caller, params: Json) -> None:
        self._world, self._weather, self._caller, self._params = world, weather, caller, params
        self._call = params["Action"]
        self._clusters = list(filter(is_plain, world.in_scope("aws", *caller)))
        self._shows_managed = params.get("IncludeManagedResources") == "true"

    def answer(self) -> Reply:
        if self._call == "DescribeAutoScalingGroups":
            space = "http://autoscaling.amazonaws.com/doc/2011-01-01/"
            body = _xml({f"{self._call}Result": self._scaling_groups()}, "member")
        else:
            listings = {
                "DescribeInstances": self._instances,
                "DescribeInstanceStatus": self._statuses,
                "DescribeCapacityReservations": self._reservations,
            }
            space, body = "http://ec2.amazonaws.com/doc/2016-11-15/", _xml(listings[self._call]())
        root = f"{self._call}Response"
        text = f'<?xml version="1.0" encoding="UTF-8"?>\n<{root} xmlns="{space}">{body}</{root}>'
        return Reply(
            text.encode(), headers=XML_TYPE | {"Date": format_datetime(self._world.now, usegmt=True)}
        )

    def _instances(self) -> Json:
        wanted = self._filters("instance-type").get("instance-type", ["*"])
        is_wanted = cache(lambda name: any(fnmatchcase(name, glob) for glob in wanted))

        def launch(machine: _Machine) -> Json:
            ids = {"reservationId": f"r-{machine.node.serial:017x}", "ownerId": self._caller.account}
            return ids | {"instancesSet": [_instance(machine, self._reservation_of(machine))]}

        return self._page("reservationSet", [m for m in self._machines() if is_wanted(m.type)], launch)

    def _statuses(self) -> Json:
        filters = self._filters("event.code", *(f"{check}-status.status" for check in _CHECKS))

        def matches(node: SimNode) -> bool:
            values = {f"{check}-status.status": _verdict(node, check) for check in _CHECKS}
            values["event.code"] = "system-reboot" if node.maintenance_at else ""
            return all(values[name] in wanted for name, wanted in filters.items())

        running = (each for each in self._machines() if each.node.state not in _STATES)
        found = [each for each in running if matches(each.node)]
        return self._page("instanceStatusSet", found, lambda each: _status(each, self._world.now))

    def _reservations(self) -> Json:
        self._filters()
        found = [
            each
            for each in self._world.reservations
            if (each.cloud, each.region) == ("aws", self._caller.region)
            and self._caller.account in (each.account, *each.traits.get("shared_with", ()))
        ]
        return self._page("capacityReservationSet", found, lambda each: _reservation(each, self._world.now))

    def _scaling_groups(self) -> Json:
        names, size = self._numbered("AutoScalingGroupNames.member"), int(self._params.get("MaxRecords", 50))
        if not len(names) <= size <= 100:
            raise refuse(self._call, "ValidationError", "Too many names or records")
        found = [
            (cluster, group)
            for cluster in self._clusters
            for group in cluster.groups
            if (name := _scaling_group_name(cluster, group)) and (not names or name in names)
        ]
        page, token = self._weather.page(found, self._params.get("NextToken"), size)
        return {"AutoScalingGroups": [_scaling_group(*pair) for pair in page], "NextToken": token}

    def _machines(self) -> Iterator[_Machine]:
        for cluster in self._clusters:
            if self._shows_managed or cluster.traits.get("launcher") != "auto_mode":
                for group in cluster.groups:
                    yield from (_Machine(cluster, group, node) for node in group.nodes if node.instance_id)

    def _reservation_of(self, machine: _Machine) -> SimReservation | None:
        its_groups = (each for each in self._world.reservations if machine.group in each.users)
        found: SimReservation | None = machine.node.traits.get("reservation", next(its_groups, None))
        return None if machine.node.state == "stopped" else found

    def _numbered(self, prefix: str) -> list[str]:
        return [value for key, value in self._params.items() if key.rpartition(".")[0] == prefix]

    def _filters(self, *known: str) -> dict[str, list[str]]:
        names = {key: name for key, name in self._params.items() if fnmatchcase(key, "Filter.*.Name")}
        if unknown := set(names.values()) - set(known):
            raise refuse(self._call, "InvalidParameterValue", f"The filter '{min(unknown)}' is invalid")
        return {name: self._numbered(key.replace("Name", "Value")) for key, name in names.items()}

    def _page(self, key: str, items: Sequence[T], show: Callable[[T], Json]) -> Json:
        size = int(self._params.get("MaxResults", 1000))
        if not 5 <= size <= 1000:
            raise refuse(self._call, "InvalidParameterValue", "MaxResults must be from 5 to 1000")
        page, token = self._weather.page(items, self._params.get("NextToken"), size)
        return {key: list(map(show, page)), "nextToken": token}


def _xml(value: Any, item: str = "item") -> str:
    """A member set to None is left out."""
    match value:
        case _Xml():
            return value
        case str():
            return escape(value)
        case dict():
            return "".join(f"<{k}>{_xml(v, item)}</{k}>" for k, v in value.items() if v is not None)
        case list():
            return "".join(f"<{item}>{_xml(each, item)}</{item}>" for each in value)
        case datetime():
            return value.strftime("%Y-%m-%dT%H:%M:%S.000Z")
    return str(value).lower()


def _ec2_type(machine_type: str) -> str:
    return machine_type.removeprefix("ml.")


def _scaling_group_name(cluster: SimCluster, group: SimGroup) -> str | None:
    kind, launcher = cluster.traits["kind"], cluster.traits.get("launcher")
    if kind == "auto_scaling_group":
        return cluster.name if group.name == "workers" else f"{cluster.name}-{group.name}"
    has_one = kind == "eks" and launcher in (None, "self_managed")
    return f"eks-{group.name}-{cluster.serial:08x}" if has_one else None


def _owner_tags(cluster: SimCluster, group: SimGroup) -> dict[str, str]:
    name, owned = cluster.name, {f"kubernetes.io/cluster/{cluster.name}": "owned"}
    # EKS marks every managed node group for the Cluster Autoscaler, whether or not one runs.
    discoverable = {"k8s.io/cluster-autoscaler/enabled": "true"}
    match cluster.traits.get("launcher") or cluster.traits["kind"]:
        case "eks":
            return owned | discoverable | {"eks:cluster-name": name, "eks:nodegroup-name": group.name}
        case "karpenter":
            return owned | {"eks:eks-cluster-name": name, "karpenter.sh/nodepool": group.name}
        case "auto_mode":
            return owned | {"eks:eks-cluster-name": name, "eks:kubernetes-node-pool-name": group.name}
        case "self_managed":
            return owned | (discoverable if cluster.traits.get("autoscaled") else {})
        case "parallelcluster":
            tags = {"cluster-name": name, "node-type": "Compute", "queue-name": group.name}
            return {f"parallelcluster:{key}": value for key, value in tags.items()}
        case "pcs":
            return {"aws:pcs:cluster-id": name, "aws:pcs:compute-node-group-id": group.name}
        case "ray":
            return {"ray-cluster-name": name, "ray-node-type": "worker", "ray-user-node-type": group.name}
    return discoverable if cluster.traits.get("autoscaled") else {}


def _tag_set(tags: Mapping[str, str | None]) -> list[Json] | None:
    return [{"key": key, "value": value} for key, value in tags.items() if value is not None] or None


def _instance(machine: _Machine, reservation: SimReservation | None) -> Json:
    cluster, group, node = machine
    code, state = _STATES.get(node.state, _RUNNING)
    tags = {"aws:autoscaling:groupName": _scaling_group_name(cluster, group), **_owner_tags(cluster, group)}
    is_spot, is_block = group.purchase_option == "spot", reservation and reservation.traits.get("block")
    cause = "Server.SpotInstanceTermination" if is_spot else "Client.UserInitiatedShutdown"
    address = None if state == "terminated" else node.private_ip
    is_managed = cluster.traits.get("launcher") == "auto_mode"
    reply = {
        "instanceId": node.instance_id,
        "imageId": "ami-0123456789abcdef0",
        "instanceState": {"code": code, "name": state},
        "privateDnsName": f"ip-{address.replace('.', '-')}.ec2.internal" if address else "",
        "instanceType": machine.type,
        "launchTime": node.launched_at,
        "placement": {"availabilityZone": f"{cluster.region}a", "availabilityZoneId": "sim1-az1"},
        # An interface has a private address and a name of its own, and here they come first.
        "networkInterfaceSet": _interfaces(node.traits.get("interfaces", 1)),
        "privateIpAddress": address,
        "stateReason": {"code": cause, "message": f"{cause}: Shut down"} if code > 16 else None,
        "instanceLifecycle": "spot" if is_spot else "capacity-block" if is_block else None,
        "capacityReservationId": reservation and reservation_id(reservation),
        "capacityBlockId": f"cb-{reservation.serial:017x}" if reservation and is_block else None,
        # The listing has no user data; this is what must not be kept.
        "clientToken": CANARY,
        "tagSet": _tag_set(tags | cluster.labels | node.labels | node.traits.get("tags", {})),
        "operator": {"managed": is_managed, "principal": "eks.amazonaws.com" if is_managed else None},
    }
    return reply | dict(node.traits.get("instance", {}))


@cache
def _interfaces(count: int) -> _Xml:
    def interface(card: int) -> Json:
        address = {
            "privateIpAddress": f"172.31.0.{card}",
            "privateDnsName": f"ip-172-31-0-{card}.ec2.internal",
        }
        attachment = {
            "attachmentId": f"eni-attach-{card:017x}",
            "deviceIndex": min(card, 1),
            "networkCardIndex": card,
            "status": "attached",
            "attachTime": "2027-01-01T00:00:00.000Z",
            "deleteOnTermination": True,
        }
        return address | {
            "networkInterfaceId": f"eni-{card:017x}",
            "subnetId": "subnet-0123456789abcdef0",
            "vpcId": "vpc-0123456789abcdef0",
            "description": "",
            "ownerId": "111122223333",
            "status": "in-use",
            "macAddress": f"02:00:00:00:00:{card:02x}",
            "sourceDestCheck": True,
            "groupSet": [
                {"groupId": f"sg-{n:017x}", "groupName": f"simulated-cluster-{n}"} for n in range(3)
            ],
            "attachment": attachment,
            "privateIpAddressesSet": [address | {"primary": True}],
            "ipv6AddressesSet": [],
            "interfaceType": "efa",
        }

    return _Xml(_xml([interface(card) for card in range(count)]))


def _verdict(node: SimNode, check: str) -> str:
    return "impaired" if node.state == "failed" and node.traits.get("check", "system") == check else "ok"


def _status(machine: _Machine, now: datetime) -> Json:
    node = machine.node
    reply: Json = {
        "instanceId": node.instance_id,
        "availabilityZone": f"{machine.cluster.region}a",
        "instanceState": dict(zip(("code", "name"), _RUNNING, strict=True)),
    }
    for check, member in _CHECKS.items():
        is_bad = _verdict(node, check) == "impaired"
        since = {"impairedSince": node.traits.get("impaired_since", now - timedelta(minutes=3))}
        if check != "performance":
            detail = {"name": "reachability", "status": "failed" if is_bad else "passed"}
            reply[member] = {"status": _verdict(node, check), "details": [detail | (since if is_bad else {})]}
        elif is_bad:
            reply[member] = {"status": "impaired", "remediation": "reboot"} | since
    if node.maintenance_at:
        description = node.traits.get("event", "The instance is scheduled for a reboot")
        event = {"code": "system-reboot", "description": description, "notBefore": node.maintenance_at}
        reply["eventsSet"] = [event]
    return reply


def _scaling_group(cluster: SimCluster, group: SimGroup) -> Json:
    def template(traits: Json) -> Json:
        version = traits.get("template_version", group.traits.get("template_version", 1))
        return {"LaunchTemplateId": f"lt-{cluster.serial:017x}", "Version": str(version)}

    members = [
        {
            "InstanceId": node.instance_id,
            "InstanceType": _Machine(cluster, group, node).type,
            "AvailabilityZone": f"{cluster.region}a",
            "LifecycleState": _LIFECYCLE.get(node.state, "InService"),
            "HealthStatus": "Healthy",
            "LaunchTemplate": template(node.traits),
            "ProtectedFromScaleIn": False,
        }
        for node in group.nodes
        if node.instance_id and node.state != "terminated"
    ]
    is_autoscaled = cluster.traits.get("autoscaled")
    reply: Json = {
        "AutoScalingGroupName": _scaling_group_name(cluster, group),
        "MinSize": 0 if is_autoscaled else group.desired,
        "MaxSize": max(100, group.desired) if is_autoscaled else group.desired,
        "DesiredCapacity": group.desired,
        "DefaultCooldown": 300,
        "AvailabilityZones": [f"{cluster.region}a"],
        "HealthCheckType": "EC2",
        "CreatedTime": cluster.created_at,
        "Status": "Delete in progress" if cluster.state == "terminating" else None,
        "Instances": members,
        "Tags": [{"Key": k, "Value": v} for k, v in (_owner_tags(cluster, group) | cluster.labels).items()],
    }
    if cluster.traits["kind"] == "eks":
        types = [{"InstanceType": _ec2_type(group.machine_type)}]
        launches = {"LaunchTemplateSpecification": template({}), "Overrides": types}
        reply["MixedInstancesPolicy"] = {"LaunchTemplate": launches}
    else:
        reply["LaunchTemplate"] = template({})
    return reply | dict(group.traits.get("scaling_group", {}))


def _reservation(reservation: SimReservation, now: datetime) -> Json:
    is_over = reservation.ends_at is not None and reservation.ends_at <= now
    state = "expired" if is_over else "scheduled" if now < reservation.starts_at else "active"
    state, id = reservation.traits.get("state", state), reservation_id(reservation)
    home = f"{reservation.region}:{reservation.account}"
    return {
        "capacityReservationId": id,
        "capacityReservationArn": f"arn:aws:ec2:{home}:capacity-reservation/{id}",
        "ownerId": reservation.account,
        "instanceType": _ec2_type(reservation.machine_type),
        "availabilityZone": f"{reservation.region}a",
        "totalInstanceCount": reservation.nodes,
        "availableInstanceCount": max(0, reservation.nodes - reservation.used) if state == "active" else 0,
        "state": state,
        "startDate": reservation.starts_at,
        "endDate": reservation.ends_at,
        "endDateType": "limited" if reservation.ends_at else "unlimited",
        "reservationType": "capacity-block" if reservation.traits.get("block") else "default",
        "tagSet": _tag_set({"Name": reservation.name} | reservation.labels),
    }
