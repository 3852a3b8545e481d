"""Finds a source's accounts and regions, and reads each: which caller, and what is kept when one fails."""

import threading
from collections.abc import Sequence
from functools import partial

from gpufleet.adapter.caller import Caller, Operation, Shared
from gpufleet.adapter.catalogue import Catalogue
from gpufleet.adapter.interface import ClusterRead, Listed, Machine, Reader, Session
from gpufleet.adapter.last_known import Known, keep_supplied
from gpufleet.clouds.aws import normalize
from gpufleet.clouds.aws.api import ClosedRegion, Json, SageMaker
from gpufleet.clouds.aws.auth import Auth
from gpufleet.clouds.aws.ec2 import ACCELERATED, MAX_CALLS_AT_ONCE, Ec2
from gpufleet.clouds.aws.machines import Machines
from gpufleet.clouds.aws.permissions import (
    DESCRIBE_INSTANCES,
    DESCRIBE_RESERVATIONS,
    LIST_ACCOUNTS,
    LIST_CLUSTERS,
    LIST_PLANS,
    LIST_TAGS,
    LIST_ULTRA_SERVERS,
    operations_of,
)
from gpufleet.clouds.aws.reservations import capacity_record, plan_record
from gpufleet.clouds.aws.source import HYPERPOD_REGIONS, AwsSource, is_hyperpod_node
from gpufleet.model.scope import Scope
from gpufleet.support.failures import CloudError
from gpufleet_schemas import Cluster, Group, Node, Reservation

_PROBES = {
    LIST_CLUSTERS: {"MaxResults": 1},
    DESCRIBE_INSTANCES: ACCELERATED | {"MaxResults": 5},
    DESCRIBE_RESERVATIONS: {"MaxResults": 5},
}


class AwsSession(Session):
    def __init__(self, source: AwsSource, secret: str | None) -> None:
        self._source = source
        self._auth = Auth(source, secret)
        self._ec2_slots: dict[Scope, threading.Semaphore] = {}

    def scopes(self, caller: Caller) -> list[Scope]:
        accounts = self._accounts(caller)
        if self._source.all_regions:
            regions = caller.map(lambda account: self._open_regions(account, caller), accounts)
        else:
            regions = [self._source.regions] * len(accounts)
        return [
            Scope("aws", account, region)
            for account, its_regions in zip(accounts, regions, strict=True)
            for region in its_regions
        ]

    def reader(self, scope: Scope, caller: Caller, catalogue: Catalogue) -> Reader:
        keys = partial(self._auth.keys_for, scope.account, caller)
        api, region = self._auth.api, str(scope.region)
        sagemaker = SageMaker(api, region, keys, caller, is_asked=self._source.sees_all_of(scope))
        slots = self._ec2_slots.setdefault(scope, threading.Semaphore(MAX_CALLS_AT_ONCE))
        return AwsReader(sagemaker, Ec2(api, region, keys, caller, slots), scope, caller, catalogue)

    def _accounts(self, caller: Caller) -> list[str]:
        source, auth = self._source, self._auth
        if not source.organization:
            return list(source.named_accounts) or [auth.account_of(auth.own_keys(), caller)]
        keys = auth.assume(source.organization_role, caller) if source.organization_role else auth.own_keys()
        listed = auth.api.list(
            LIST_ACCOUNTS, "Accounts", source.home_region, keys, caller, {"MaxResults": 20}
        )
        return sorted(
            {
                account["Id"]
                for account in listed
                # An account that is about to close still runs its clusters.
                if account.get("State", account.get("Status"))
                not in ("SUSPENDED", "CLOSED", "PENDING_ACTIVATION")
                and source.admits(account["Id"], account.get("Name"))
            }
        )

    def _open_regions(self, account: str, caller: Caller) -> tuple[str, ...]:
        """The source's candidates, less those that AWS says are closed to the account.

        Any other failure leaves a region in, so that its own sync reports the cause and the others go on.
        """
        source, regions = self._source, self._source.candidate_regions
        try:
            keys = self._auth.keys_for(account, caller)
        except CloudError:
            return regions

        # Reservations are asked only by a source that leaves out one of the others.
        probes = [each for each in _PROBES if each in operations_of(source)][:2]

        def ask(operation: Operation, region: str) -> bool:
            try:
                self._auth.api.send(operation, region, keys, _PROBES[operation])
            except ClosedRegion:
                return False
            return True

        def is_open(region: str) -> bool | None:
            """True if any listing answers, and otherwise what the first one says."""
            answers: list[bool | None] = []
            for operation in probes:
                if operation != LIST_CLUSTERS or region in HYPERPOD_REGIONS:
                    try:
                        answers.append(caller.call(operation, partial(ask, operation, region)))
                    except CloudError:
                        answers.append(None)
                    if answers[-1]:
                        return True
            return next(iter(answers), None)

        answers = dict(zip(regions, caller.map(is_open, regions), strict=True))
        if not any(answers.values()):
            return regions  # The keys or the account are at fault, and the syncs must report it.
        return tuple(region for region, answer in answers.items() if answer is not False)


class AwsReader(Reader):
    def __init__(
        self, sagemaker: SageMaker, ec2: Ec2, scope: Scope, caller: Caller, catalogue: Catalogue
    ) -> None:
        self._sagemaker = sagemaker
        self._ec2 = ec2
        self._scope = scope
        self._caller = caller
        self._catalogue = catalogue
        self._shared = Shared(caller)
        self._plans = partial(self._shared.get, LIST_PLANS, sagemaker.plans)
        self._reservations = partial(self._shared.get, DESCRIBE_RESERVATIONS, ec2.reservations)

    def list_clusters(self) -> list[Listed]:
        return [
            Listed(
                normalize.cluster_id(self._scope, summary["ClusterArn"]), summary.get("ClusterName"), summary
            )
            for summary in self._sagemaker.clusters()
        ]

    def list_machines(self) -> list[Machine]:
        return [
            Machine(each.id, each, dead=each.state == "terminated")
            for each in self._ec2.instances()
            if self._catalogue.gpus(each.type)["gpu_count"] != 0
        ]

    def read_machines(self, machines: Sequence[Machine], known: Known) -> list[ClusterRead]:
        reserved = partial(self._caller.optional, DESCRIBE_RESERVATIONS, self._reservations)
        reading = Machines(self._scope, [each.raw for each in machines], known, self._catalogue)
        return reading.read(self._ec2, self._caller, reserved)

    def list_reservations(self, operation: Operation) -> list[Reservation]:
        scope, catalogue = self._scope, self._catalogue
        if operation == LIST_PLANS:
            return [plan_record(scope, plan, catalogue) for plan in self._plans().values()]
        own = (each for each in self._reservations().values() if each.owner == scope.account)
        return [capacity_record(scope, each, catalogue) for each in own]

    def read_cluster(self, listed: Listed, known: Known) -> ClusterRead:
        arn, last = listed.raw["ClusterArn"], known.cluster(listed.id)
        tagging = self._caller.start(
            lambda: self._caller.optional(LIST_TAGS, lambda: self._sagemaker.tags(arn))
        )
        if listed.raw.get("TrainingPlanArns"):
            self._shared.start(LIST_PLANS, self._sagemaker.plans)
        description, summaries, logical_ids = self._describe_and_list(arn, last, known)

        tags = self._caller.result(tagging)
        cluster = normalize.cluster_record(self._scope, listed.raw, description, tags or {})
        if tags is None:
            cluster = keep_supplied(cluster, last, LIST_TAGS)
        groups = {
            name: self._group(cluster, group, known)
            for name, group in normalize.groups_in(description, summaries).items()
        }
        nodes = (
            normalize.node_record(
                summary, groups[summary["InstanceGroupName"]], logical_ids, known, self._catalogue
            )
            for summary in summaries
        )
        return ClusterRead(cluster, list(groups.values()), [node for node in nodes if node is not None])

    def describe_node(self, node: Node) -> Node:
        if node.instance_id is None or not is_hyperpod_node(node):
            return node
        reply = self._sagemaker.node(normalize.cluster_arn(node.cluster_id), node.instance_id)
        return normalize.described_node(node, reply)

    def _describe_and_list(
        self, arn: str, last: Cluster | None, known: Known
    ) -> tuple[Json, list[Json], bool]:
        """Logical ids are asked only of Continuous clusters: others might refuse, or give unstable ones.

        The last known mode lets the two calls overlap; the listing counts only if the mode still holds.
        """
        expected = normalize.has_logical_ids(last) if last else None
        early = (
            None if expected is None else self._caller.start(partial(self._sagemaker.nodes, arn, expected))
        )
        description = self._sagemaker.cluster(arn)
        logical_ids = description.get("NodeProvisioningMode") == "Continuous"
        if early is not None and logical_ids == expected:
            summaries = self._caller.result(early)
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
        plans = self._shared.get("plans", partial(self._caller.optional, LIST_PLANS, self._plans))
        plan = (plans or {}).get(plan_arn)
        servers = None if plans is None else self._ultra_servers(plan or {})
        record = build(plan, servers or ())

        last = known.group(record.id)
        if last and getattr(last.details, "training_plan_arn", None) != plan_arn:
            last = None  # What was known is of another plan.
        if plans is None:
            record = keep_supplied(record, last, LIST_PLANS)
        return keep_supplied(record, last, LIST_ULTRA_SERVERS) if servers is None else record

    def _ultra_servers(self, plan: Json) -> list[Json] | None:
        def fetch() -> list[Json]:
            found = self._caller.map(self._sagemaker.ultra_servers, normalize.ultra_capacities(plan))
            return [server for servers in found for server in servers]

        if not normalize.ultra_capacities(plan):
            return []
        return self._shared.get(
            plan["TrainingPlanArn"], lambda: self._caller.optional(LIST_ULTRA_SERVERS, fetch)
        )


def _starts_shutting_down(summaries: list[Json], cluster: Cluster, known: Known) -> bool:
    leaving = {s.get("InstanceId") for s in summaries if s["InstanceStatus"]["Status"] == "ShuttingDown"}
    return bool(leaving) and any(
        node.instance_id in leaving and node.state != "terminating" for node in known.nodes(cluster.id)
    )
