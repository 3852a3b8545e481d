"""SageMaker's calls for one account and region. Each returns whole replies, or raises."""

from gpufleet.adapter.caller import Caller, Operation
from gpufleet.clouds.aws import permissions
from gpufleet.clouds.aws.api import Json, page_of, paged
from gpufleet.clouds.aws.auth import Auth
from gpufleet.support.failures import Malformed


class SageMaker:
    def __init__(self, auth: Auth, account: str, region: str, calls: Caller) -> None:
        self._auth = auth
        self._account = account
        self._region = region
        self._calls = calls

    def clusters(self) -> list[Json]:
        return self._list(permissions.LIST_CLUSTERS, "ClusterSummaries")

    def cluster(self, arn: str) -> Json:
        reply = self._get(permissions.DESCRIBE_CLUSTER, ClusterName=arn)
        if reply.get("ClusterArn") != arn or not isinstance(reply.get("InstanceGroups"), list):
            raise Malformed(
                "the reply does not describe this cluster", operation=permissions.DESCRIBE_CLUSTER.name
            )
        return reply

    def nodes(self, arn: str, logical_ids: bool) -> list[Json]:
        flag = {"IncludeNodeLogicalIds": True} if logical_ids else {}
        return self._list(permissions.LIST_NODES, "ClusterNodeSummaries", ClusterName=arn, **flag)

    def node(self, arn: str, instance_id: str) -> Json:
        details: Json = self._get(permissions.DESCRIBE_NODE, ClusterName=arn, NodeId=instance_id)[
            "NodeDetails"
        ]
        return details

    def tags(self, arn: str) -> dict[str, str]:
        tags = self._list(permissions.LIST_TAGS, "Tags", ResourceArn=arn)
        return {tag["Key"]: tag.get("Value") or "" for tag in tags}

    def plans(self) -> dict[str, Json]:
        plans = self._list(permissions.LIST_PLANS, "TrainingPlanSummaries")
        return {plan["TrainingPlanArn"]: plan for plan in plans}

    def ultra_servers(self, capacity_arn: str) -> list[Json]:
        servers = self._list(permissions.LIST_ULTRA_SERVERS, "UltraServers", ReservedCapacityArn=capacity_arn)
        return list({server["UltraServerId"]: server for server in servers}.values())

    def _get(self, call: Operation, **params: object) -> Json:
        keys = self._auth.keys_for(self._account, self._calls)
        return self._calls.call(call, lambda: self._auth.send(call, self._region, keys, params))

    def _list(self, call: Operation, key: str, **params: object) -> list[Json]:
        keys = self._auth.keys_for(self._account, self._calls)

        def page(token: str | None) -> tuple[list[Json], str | None]:
            reply = self._auth.send(call, self._region, keys, params | paged(token))
            # Tags is the one list that the API may leave out when it is empty.
            if key == "Tags" and reply.keys() <= {"NextToken"}:
                reply[key] = []
            return page_of(reply, key)

        return self._calls.pages(call, page)
