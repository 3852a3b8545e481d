"""Routes AWS's requests, and pages the world's answers."""

import json
from collections.abc import Callable, Iterable, Sequence
from types import MappingProxyType
from typing import Any, Generic, TypeVar
from urllib.parse import parse_qsl

from gpufleet_sim.aws import ec2, render
from gpufleet_sim.aws.errors import JSON_TYPE, MACHINE_CALLS, STS_CALLS, error_reply, refuse
from gpufleet_sim.aws.identity import Caller, Identities
from gpufleet_sim.aws.render import Json
from gpufleet_sim.http import HttpServer, Reply, Request
from gpufleet_sim.server import SimCloud
from gpufleet_sim.weather import Refusal
from gpufleet_sim.world import Habits, SimCluster, SimNode, World

T = TypeVar("T")

_REFUSALS = {
    "denied": ("AccessDeniedException", "No identity-based policy allows this action", 400),
    "throttled": ("ThrottlingException", "Rate exceeded", 400),
    "unavailable": ("ServiceUnavailable", "The service is unavailable", 503),
    "gone": ("ResourceNotFound", "The resource was not found", 400),
    "unauthenticated": ("UnrecognizedClientException", "The security token is invalid.", 400),
}
_CLOSED = {
    "unsupported": ("UnknownOperationException", "The operation is not supported in the called region."),
    "disabled": _REFUSALS["unauthenticated"][:2],
    "forbidden": ("AccessDeniedException", "Refused with an explicit deny in a service control policy"),
}


class _Index(Generic[T]):
    """Finds an item of a changing list by key, and scans the list only when the item has moved."""

    def __init__(self, keys: Callable[[T], Iterable[str | None]]) -> None:
        self._keys = keys
        self._places: dict[str | None, int] = {}

    def remembered(self, items: Sequence[T], key: str) -> T | None:
        place = self._places.get(key, len(items))
        return next((item for item in items[place : place + 1] if key in self._keys(item)), None)

    def scanned(self, items: Sequence[T], key: str) -> T | None:
        self._places.update({each: place for place, item in enumerate(items) for each in self._keys(item)})
        return self.remembered(items, key)


class AwsServer(HttpServer, SimCloud):
    cloud = "aws"
    habits = Habits("111122223333", "us-east-1", "ml.p5.48xlarge", "i-{:017x}", has_slots=True)
    list_call = "ListClusters"
    members_call = "ListClusterNodes"
    machine_kinds = ec2.KINDS
    pool_kind = "auto_scaling_group"
    machines_call = "DescribeInstances"
    sizes_call = "DescribeAutoScalingGroups"
    shown_as = MappingProxyType(
        {(kind, "maintenance"): "ready" for kind in ("parallelcluster", "pcs", "ray", "unclustered")}
    )
    reservations_call = "DescribeCapacityReservations"

    def __init__(self, world: World) -> None:
        super().__init__()
        self.world = world
        self.identities = Identities()
        self.accounts: dict[str, Json] = {}
        """Members of the organization besides those with clusters, each with any `Name` or `State`."""
        self.closed_regions: dict[str, str] = {}
        """A region, and whether it is `unsupported` (by HyperPod alone), `disabled` or `forbidden`."""
        self.ungranted: set[str] = set()
        """Calls that the caller's policy lacks. A closed region refuses before it looks at that."""
        self._secret = self.secret_for(self.habits.account)
        self._clusters = _Index[SimCluster](lambda cluster: [render.cluster_arn(cluster)])
        self._nodes = _Index[SimNode](lambda node: (node.instance_id, render.logical_id(node)))

    def source(self) -> Json:
        return {"cloud": "aws", "regions": [self.habits.region], "endpoint": self.endpoint}

    def secret(self) -> str:
        return self._secret

    def secret_for(self, account: str) -> str:
        key = self.identities.issue(account)
        return json.dumps({"AccessKeyId": key.id, "SecretAccessKey": key.secret})

    def refusal(self, kind: Refusal, call: str) -> Reply:
        return error_reply(call, *_REFUSALS[kind])

    def answer(self, request: Request) -> Reply:
        target = request.headers.get("X-Amz-Target")
        params: Json = json.loads(request.body) if target else dict(parse_qsl(request.body.decode()))
        call = target.rpartition(".")[2] if target else params.get("Action", "")
        named = params.get("ClusterName") or params.get("ResourceArn") or ""
        cluster = self._by_arn(named) if named.startswith("arn:") else None
        self.admit(call, cluster.name if cluster else named or None)
        caller = self.identities.caller(call, request)
        if call in STS_CALLS:
            return self.identities.answer(call, caller, params)
        closed = self.closed_regions.get(caller.region)
        if closed and call != "ListAccounts" and not (closed == "unsupported" and call in MACHINE_CALLS):
            raise refuse(call, *_CLOSED[closed])
        if call in self.ungranted:
            raise refuse(call, *_REFUSALS["denied"][:2])
        if call in MACHINE_CALLS:
            return ec2.Ec2(self.world, self.weather, caller, params).answer()
        if named:
            body = self._about_cluster(call, self._cluster(call, caller, named), params)
        else:
            body = self._about_scope(call, caller, params)
        return Reply(body, headers=JSON_TYPE)

    def _about_scope(self, call: str, caller: Caller, params: Json) -> Json:
        clusters = self._hyperpod_clusters(caller)
        planned = [(cluster, group) for cluster in clusters for group in render.planned(cluster)]
        match call:
            case "ListClusters":
                return self._page("ClusterSummaries", clusters, params, render.cluster_summary)
            case "ListTrainingPlans":
                return self._page("TrainingPlanSummaries", planned, params, lambda pair: render.plan(*pair))
            case "ListUltraServersByReservedCapacity":
                for pair in planned:
                    if render.capacity_arn(*pair) == params["ReservedCapacityArn"]:
                        return self._page("UltraServers", render.ultra_servers(*pair), params, dict)
                raise refuse(call, "ResourceNotFound", "The reserved capacity was not found")
            case "ListAccounts":
                ids = {c.account for c in self.world.clusters if c.cloud == "aws"} | self.accounts.keys()
                return self._page("Accounts", sorted(ids), params, self._account, limit=20)
            case "GetResources":
                wanted = params.get("ResourceARNList")
                tagged = [c for c in clusters if c.labels and (not wanted or render.cluster_arn(c) in wanted)]
                page, token = self.weather.page(
                    tagged, params.get("PaginationToken"), params.get("ResourcesPerPage", 100)
                )
                found = [{"ResourceARN": render.cluster_arn(c), "Tags": render.tags(c)} for c in page]
                return {"ResourceTagMappingList": found, "PaginationToken": token or ""}
        raise refuse(call, "UnknownOperationException", f"{call} is not simulated")

    def _about_cluster(self, call: str, cluster: SimCluster, params: Json) -> Json:
        match call:
            case "DescribeCluster":
                return render.cluster_description(cluster)
            case "ListTags":
                return self._page("Tags", render.tags(cluster), params, dict, default=50)
            case "ListClusterNodes":
                return self._list_nodes(cluster, params)
            case "DescribeClusterNode":
                key = params.get("NodeId") or params["NodeLogicalId"]
                for find in (self._nodes.remembered, self._nodes.scanned):
                    for group in cluster.groups:
                        if node := find(group.nodes, key):
                            return {"NodeDetails": render.node_description(cluster, group, node)}
                raise refuse(call, "ResourceNotFound", f"Node {key} was not found")
        raise refuse(call, "UnknownOperationException", f"{call} is not simulated")

    def _list_nodes(self, cluster: SimCluster, params: Json) -> Json:
        logical_ids = bool(params.get("IncludeNodeLogicalIds"))
        if logical_ids and not render.is_continuous(cluster):
            # What AWS does here is not documented, so this takes the stricter reading.
            raise refuse(
                "ListClusterNodes", "ValidationException", "Logical ids need Continuous provisioning"
            )

        def summary(place: int) -> Json | None:
            for group in cluster.groups:
                for node in group.nodes[place : place + 1] if place >= 0 else ():
                    return (
                        render.node_summary(group, node, logical_ids)
                        if logical_ids or node.instance_id
                        else None
                    )
                place -= len(group.nodes)
            return None

        places = range(sum(len(group.nodes) for group in cluster.groups))
        return self._page("ClusterNodeSummaries", places, params, summary)

    def _page(
        self,
        key: str,
        items: Sequence[T],
        params: Json,
        show: Callable[[T], Any],
        default: int = 10,
        limit: int = 100,
    ) -> Json:
        size = params.get("MaxResults", default)
        if size > limit:
            raise refuse(key, "ValidationException", f"MaxResults must be at most {limit}")
        page, token = self.weather.page(items, params.get("NextToken"), size)
        return {key: list(filter(None, map(show, page))), "NextToken": token or ""}

    def _account(self, id: str) -> Json:
        return {"Id": id, "Name": f"account-{id}", "State": "ACTIVE"} | self.accounts.get(id, {})

    def _hyperpod_clusters(self, caller: Caller) -> list[SimCluster]:
        return [each for each in self.world.in_scope("aws", *caller) if not ec2.is_plain(each)]

    def _by_arn(self, arn: str) -> SimCluster | None:
        clusters = self.world.clusters
        return self._clusters.remembered(clusters, arn) or self._clusters.scanned(clusters, arn)

    def _cluster(self, call: str, caller: Caller, named: str) -> SimCluster:
        if named.startswith("arn:"):
            cluster = self._by_arn(named)
        else:
            cluster = next((c for c in self._hyperpod_clusters(caller) if c.name == named), None)
        if cluster is None or (cluster.account, cluster.region) != caller:
            code = "ValidationException" if call == "ListTags" else "ResourceNotFound"
            raise refuse(call, code, f"Cluster {named} was not found")
        return cluster
