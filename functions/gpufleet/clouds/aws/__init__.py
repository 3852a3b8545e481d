"""AWS SageMaker HyperPod."""

from collections.abc import Sequence
from typing import Any, ClassVar
from urllib.parse import quote

from gpufleet.adapter.caller import Operation
from gpufleet.adapter.interface import Cloud, Session
from gpufleet.clouds.aws import permissions
from gpufleet.clouds.aws.source import AwsSource
from gpufleet.model.scope import Scope
from gpufleet_schemas import Cluster, Node


class Aws(Cloud[AwsSource]):
    name = "aws"
    title = "AWS SageMaker HyperPod"
    example: ClassVar = {"regions": ["us-east-1"]}
    source_model = AwsSource
    operations = permissions.OPERATIONS
    concurrency = 48
    node_operation = permissions.DESCRIBE_NODE

    def connect(self, source: AwsSource, secret: str | None) -> Session:
        from gpufleet.clouds.aws.session import AwsSession

        return AwsSession(source, secret)

    def detect(self) -> dict[str, Any] | None:
        from gpufleet.clouds.aws.local import local_source

        return local_source()

    def policy(self, sources: Sequence[AwsSource]) -> str:
        return permissions.policy(sources)

    def console_url(self, scope: Scope, cluster: Cluster | None, node: Node | None) -> str:
        # A node has no page of its own; its cluster's page lists it.
        name = cluster.name if cluster else node.cluster_name if node else None
        home = f"https://{scope.region}.console.aws.amazon.com/sagemaker/home?region={scope.region}"
        return f"{home}#/cluster-management" + (f"/{quote(name, safe='')}" if name else "")

    def operations_of(self, source: AwsSource) -> tuple[Operation, ...]:
        made = {
            permissions.GET_CALLER_IDENTITY: not (
                source.role and (source.named_accounts or source.organization)
            ),
            permissions.ASSUME_ROLE: bool(source.role),
            permissions.LIST_ACCOUNTS: source.organization,
        }
        return tuple(call for call in self.operations if made.get(call, True))

    def role_statements(self, source: AwsSource) -> list[dict[str, Any]]:
        return [] if source.credentials else permissions.caller_statements(source)


CLOUD = Aws()
