"""Reads one account and region: which calls, in what order, and what is kept when one fails."""

from functools import partial

from gpufleet.adapter.caller import Caller, Shared
from gpufleet.adapter.catalogue import Catalogue
from gpufleet.adapter.interface import ClusterRead, Listed, Reader
from gpufleet.adapter.last_known import Known, keep_supplied
from gpufleet.clouds.aws import normalize
from gpufleet.clouds.aws.api import Json
from gpufleet.clouds.aws.fetch import SageMaker
from gpufleet.clouds.aws.nodes import described, node_record
from gpufleet.clouds.aws.permissions import LIST_PLANS, LIST_TAGS, LIST_ULTRA_SERVERS
from gpufleet.model.scope import Scope
from gpufleet_schemas import Cluster, Group, Node


class HyperPodReader(Reader):
    def __init__(self, sagemaker: SageMaker, scope: Scope, calls: Caller, catalogue: Catalogue) -> None:
        self._sagemaker = sagemaker
        self._scope = scope
        self._calls = calls
        self._catalogue = catalogue
        self._shared = Shared(calls)
        self._fetch_plans = partial(calls.optional, LIST_PLANS, sagemaker.plans)

    def list_clusters(self) -> list[Listed]:
        return [
            Listed(
                normalize.cluster_id(self._scope, summary["ClusterArn"]), summary.get("ClusterName"), summary
            )
            for summary in self._sagemaker.clusters()
        ]

    def read_cluster(self, listed: Listed, known: Known) -> ClusterRead:
        arn, last = listed.raw["ClusterArn"], known.cluster(listed.id)
        tagging = self._calls.start(
            lambda: self._calls.optional(LIST_TAGS, lambda: self._sagemaker.tags(arn))
        )
        if listed.raw.get("TrainingPlanArns"):
            self._shared.start("plans", self._fetch_plans)
        description, summaries, logical_ids = self._describe_and_list(arn, last, known)

        tags = self._calls.result(tagging)
        cluster = normalize.cluster_record(self._scope, listed.raw, description, tags or {})
        if tags is None:
            cluster = keep_supplied(cluster, last, LIST_TAGS)
        groups = {
            name: self._group(cluster, group, known)
            for name, group in normalize.groups_in(description, summaries).items()
        }
        nodes = (
            node_record(summary, groups[summary["InstanceGroupName"]], logical_ids, known, self._catalogue)
            for summary in summaries
        )
        return ClusterRead(cluster, list(groups.values()), [node for node in nodes if node is not None])

    def describe_node(self, node: Node) -> Node:
        if node.instance_id is None:
            return node
        return described(node, self._sagemaker.node(normalize.cluster_arn(node.cluster_id), node.instance_id))

    def _describe_and_list(
        self, arn: str, last: Cluster | None, known: Known
    ) -> tuple[Json, list[Json], bool]:
        """Logical ids are asked only of Continuous clusters: others might refuse, or give unstable ones.

        The last known mode lets the two calls overlap; the listing counts only if the mode still holds.
        """
        expected = normalize.has_logical_ids(last) if last else None
        early = None if expected is None else self._calls.start(partial(self._sagemaker.nodes, arn, expected))
        description = self._sagemaker.cluster(arn)
        logical_ids = description.get("NodeProvisioningMode") == "Continuous"
        if early is not None and logical_ids == expected:
            summaries = self._calls.result(early)
        else:
            summaries = self._sagemaker.nodes(arn, logical_ids)
        if last and _starts_shutting_down(summaries, last, known):
            # A target size read just before a scale-down would make its nodes look lost.
            description = self._sagemaker.cluster(arn)
        return description, summaries, logical_ids

    def _group(self, cluster: Cluster, group: Json, known: Known) -> Group:
        build = partial(normalize.group_record, cluster, group, catalogue=self._catalogue)
        plan_arn = group.get("TrainingPlanArn")
        if not plan_arn:
            return build(None, ())
        plans = self._shared.get("plans", self._fetch_plans)
        plan = (plans or {}).get(plan_arn)
        servers = None if plans is None else self._ultra_servers(plan or {})
        record = build(plan, servers or ())

        last = known.group(record.id)
        if last and getattr(last.details, "training_plan_arn", None) != plan_arn:
            last = None  # what was known is of another plan
        if plans is None:
            record = keep_supplied(record, last, LIST_PLANS)
        return keep_supplied(record, last, LIST_ULTRA_SERVERS) if servers is None else record

    def _ultra_servers(self, plan: Json) -> list[Json] | None:
        def fetch() -> list[Json]:
            found = self._calls.map(self._sagemaker.ultra_servers, normalize.ultra_capacities(plan))
            return [server for servers in found for server in servers]

        if not normalize.ultra_capacities(plan):
            return []
        return self._shared.get(
            plan["TrainingPlanArn"], lambda: self._calls.optional(LIST_ULTRA_SERVERS, fetch)
        )


def _starts_shutting_down(summaries: list[Json], cluster: Cluster, known: Known) -> bool:
    leaving = {s.get("InstanceId") for s in summaries if s["InstanceStatus"]["Status"] == "ShuttingDown"}
    return bool(leaving) and any(
        node.instance_id in leaving and node.state != "terminating" for node in known.nodes(cluster.id)
    )
