"""Oracle Cloud: GPU memory clusters, compute clusters and cluster networks, and every other GPU machine."""

from collections.abc import Sequence
from typing import Any, ClassVar
from urllib.parse import quote, urlencode

from gpufleet.adapter.caller import Operation
from gpufleet.adapter.interface import Cloud, Session
from gpufleet.adapter.source import VM
from gpufleet.clouds.oci import permissions
from gpufleet.clouds.oci.normalize import COMPUTE_CLUSTER, INSTANCE_POOL, KINDS, MEMORY_CLUSTER, OKE, SLURM
from gpufleet.clouds.oci.source import OCID, OciSource
from gpufleet.model.kinds import UNCLUSTERED
from gpufleet.model.observation import Traits
from gpufleet.model.scope import Scope
from gpufleet.support.failures import BadCredentials
from gpufleet_schemas import Cluster, Node


class Oci(Cloud[OciSource]):
    name = "oci"
    title = "Oracle Cloud"
    other_names = ("oracle",)
    example: ClassVar = {"regions": ["us-ashburn-1"], "compartments": ["ocid1.compartment.oc1..example"]}
    source_model = OciSource
    operations = permissions.OPERATIONS
    kinds = tuple(KINDS)
    machine_kinds = (OKE, SLURM, INSTANCE_POOL, UNCLUSTERED)
    reservation_operations = (permissions.RESERVATIONS,)
    traits = Traits(self_sizing_kinds=(MEMORY_CLUSTER,), rolling_kinds=(OKE, COMPUTE_CLUSTER))

    def connect(self, source: OciSource, secret: str | None) -> Session:
        from gpufleet.clouds.oci.reader import OciSession

        return OciSession(source, secret, self.concurrency)

    def detect(self) -> dict[str, Any] | None:
        from gpufleet.clouds.oci.auth import PRINCIPALS, local_settings

        try:
            settings = local_settings(None)
        except BadCredentials:
            return None
        tenancy = settings.get("tenancy", "")
        # It will be written to the config, so it must be an OCID and nothing else.
        if not OCID.fullmatch(tenancy):
            return None
        table = {"cloud": self.name, "compartments": [tenancy], "subcompartments": True}
        return table | {"credentials": VM} if settings.get("authentication_type") in PRINCIPALS else table

    def operations_of(self, source: OciSource) -> tuple[Operation, ...]:
        return permissions.operations_of(source, self.kinds_of(source))

    def policy(self, sources: Sequence[OciSource]) -> str:
        return permissions.policy(sources, self.operations_of)

    def console_url(self, scope: Scope, cluster: Cluster | None, node: Node | None) -> str:
        if node and node.instance_id:
            page, query = f"compute/instances/{quote(node.instance_id, safe='')}", {}
        elif cluster and cluster.native_id.startswith("ocid1."):
            page, query = "search", {"q": cluster.native_id}
        else:
            page, query = "compute/instances", {"compartmentId": scope.account}
        return f"https://cloud.oracle.com/{page}?{urlencode({**query, 'region': scope.region})}"


CLOUD = Oci()
