"""Google Cluster Director."""

from collections.abc import Sequence
from typing import Any, ClassVar
from urllib.parse import quote, urlencode

from gpufleet.adapter.caller import Operation
from gpufleet.adapter.interface import Cloud, Session
from gpufleet.clouds.gcp import permissions
from gpufleet.clouds.gcp.source import GcpSource
from gpufleet.model.observation import Traits
from gpufleet.model.scope import Scope
from gpufleet_schemas import Cluster, Node

_CONSOLE = "https://console.cloud.google.com"


class Gcp(Cloud[GcpSource]):
    name = "gcp"
    title = "Google Cluster Director"
    other_names = ("google",)
    example: ClassVar = {"projects": ["my-project"], "regions": ["us-central1"]}
    source_model = GcpSource
    operations = permissions.OPERATIONS
    concurrency = 32
    traits = Traits(nodes_can_move=False)

    def connect(self, source: GcpSource, secret: str | None) -> Session:
        from gpufleet.clouds.gcp.reader import GcpSession

        return GcpSession(source, secret)

    def detect(self) -> dict[str, Any] | None:
        from gpufleet.clouds.gcp.auth import local_project

        project = local_project()
        return {"cloud": self.name, "projects": [project]} if project else None

    def policy(self, sources: Sequence[GcpSource]) -> str:
        return permissions.policy(sources)

    def operations_of(self, source: GcpSource) -> tuple[Operation, ...]:
        return permissions.operations_of(source)

    def console_url(self, scope: Scope, cluster: Cluster | None, node: Node | None) -> str:
        page = "cluster-director/clusters"
        if node and node.zone and node.name:
            zone, name = quote(node.zone, safe=""), quote(node.name, safe="")
            page = f"compute/instancesDetail/zones/{zone}/instances/{name}"
        elif cluster and cluster.region and cluster.name:
            page += f"/details/{quote(cluster.region, safe='')}/{quote(cluster.name, safe='')}/overview"
        return f"{_CONSOLE}/{page}?{urlencode({'project': scope.account})}"


CLOUD = Gcp()
