"""Google Cloud: Cluster Director, GKE and Compute Engine."""

from collections.abc import Sequence
from typing import Any, ClassVar
from urllib.parse import quote, urlencode

from gpufleet.adapter.caller import Operation
from gpufleet.adapter.interface import Cloud, Session
from gpufleet.clouds.gcp import permissions
from gpufleet.clouds.gcp.source import GcpSource
from gpufleet.model.kinds import UNCLUSTERED
from gpufleet.model.observation import Traits
from gpufleet.model.scope import Scope
from gpufleet_schemas import Cluster, Node

_CONSOLE = "https://console.cloud.google.com"


class Gcp(Cloud[GcpSource]):
    name = "gcp"
    title = "Google Cloud"
    other_names = ("google",)
    example: ClassVar = {"projects": ["my-project"], "regions": ["us-central1"]}
    source_model = GcpSource
    operations = permissions.OPERATIONS
    concurrency = 32
    traits = Traits(nodes_can_move=False, rolling_kinds=("gke", "instance_group"))
    kinds = (permissions.DIRECTOR,)
    clusters_in_words = "Cluster Director's clusters"
    machine_kinds = ("gke", "slurm", "instance_group", UNCLUSTERED)
    reservation_operations = permissions.RESERVATIONS

    def connect(self, source: GcpSource, secret: str | None) -> Session:
        from gpufleet.clouds.gcp.reader import GcpSession

        return GcpSession(source, secret, self.kinds_of(source))

    def detect(self) -> dict[str, Any] | None:
        from gpufleet.clouds.gcp.auth import local_project

        project = local_project()
        return {"cloud": self.name, "projects": [project]} if project else None

    def policy(self, sources: Sequence[GcpSource]) -> str:
        return permissions.policy(sources, self.kinds_of)

    def operations_of(self, source: GcpSource) -> tuple[Operation, ...]:
        return permissions.operations_of(source, self.kinds_of(source))

    def console_url(self, scope: Scope, cluster: Cluster | None, node: Node | None) -> str:
        page = "compute/instances"
        if node and node.zone and node.name:
            zone, name = quote(node.zone, safe=""), quote(node.name, safe="")
            page = f"compute/instancesDetail/zones/{zone}/instances/{name}"
        elif cluster and cluster.kind == "gke":
            page = f"kubernetes/clusters/details/{quote(cluster.native_id)}/nodes"
        elif cluster and cluster.kind == "instance_group":
            page = f"compute/instanceGroups/details/{quote(cluster.native_id)}"
        elif cluster and cluster.kind == permissions.DIRECTOR and cluster.region and cluster.name:
            where = f"{quote(cluster.region, safe='')}/{quote(cluster.name, safe='')}"
            page = f"cluster-director/clusters/details/{where}/overview"
        return f"{_CONSOLE}/{page}?{urlencode({'project': scope.account})}"


CLOUD = Gcp()
