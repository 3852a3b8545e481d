"""A whole adapter for an imaginary cloud, to be saved as `functions/gpufleet/clouds/acme/__init__.py`."""

import json
from collections.abc import Sequence
from typing import Any, ClassVar, Literal
from urllib.parse import quote

from gpufleet.adapter.caller import Caller, Operation
from gpufleet.adapter.catalogue import Catalogue
from gpufleet.adapter.interface import Cloud, ClusterRead, Listed, Reader, Session
from gpufleet.adapter.last_known import Known
from gpufleet.adapter.source import Source
from gpufleet.model.scope import Scope
from gpufleet.support.config_table import Words
from gpufleet.support.failures import BadCredentials, Denied, Throttled, Unavailable
from gpufleet_schemas import Cluster, Group, Node
from gpufleet_schemas.details import OtherDetails
from gpufleet_schemas.records import NodeState

LIST_CLUSTERS = Operation("ListClusters", grant="clusters.list")
LIST_MACHINES = Operation("ListMachines", grant="machines.list")

_ERRORS = {401: BadCredentials, 403: Denied, 429: Throttled}
_STATES: dict[str, NodeState] = {
    "BOOTING": "provisioning",
    "UP": "ready",
    "PATCHING": "maintenance",
    "BROKEN": "failed",
    "LEAVING": "terminating",
}


class AcmeSource(Source):
    cloud: Literal["acme"]
    projects: Words

    @property
    def discovers(self) -> bool:
        return False

    def may_cover(self, scope: Scope) -> bool:
        return scope.cloud == self.cloud and scope.account in self.projects


class AcmeSession(Session):
    def __init__(self, source: AcmeSource, token: str) -> None:
        import urllib3  # not at the top: `status` loads this module too

        self._source, self._token, self._http = source, token, urllib3.PoolManager(maxsize=16, retries=False)

    def scopes(self, calls: Caller) -> list[Scope]:
        return [Scope("acme", project) for project in self._source.projects]

    def reader(self, scope: Scope, calls: Caller, catalogue: Catalogue) -> Reader:
        return AcmeReader(self, scope, calls, catalogue)

    def page(self, path: str, token: str | None, timeout: float) -> tuple[list[Any], str | None]:
        from urllib3.exceptions import HTTPError

        try:
            reply = self._http.request(
                "GET",
                f"{self._source.endpoint or 'https://api.acme.example'}/{path}",
                fields={"page": token or ""},
                headers={"Authorization": self._token},
                timeout=timeout,
            )
        except HTTPError as error:
            raise Unavailable(type(error).__name__) from None
        if reply.status != 200:
            raise _ERRORS.get(reply.status, Unavailable)(f"HTTP {reply.status}")
        body = json.loads(reply.data)  # the core reports whatever this raises as malformed
        return body["items"], body["next"]


class AcmeReader(Reader):
    def __init__(self, session: AcmeSession, scope: Scope, calls: Caller, catalogue: Catalogue) -> None:
        self._session, self._scope, self._calls, self._catalogue = session, scope, calls, catalogue

    def list_clusters(self) -> list[Listed]:
        clusters = self._fetch(LIST_CLUSTERS, f"projects/{quote(self._scope.account, safe='')}")
        return [Listed(f"acme:{raw['uid']}", raw["name"], raw) for raw in clusters]

    def read_cluster(self, listed: Listed, known: Known) -> ClusterRead:
        machines = self._fetch(LIST_MACHINES, f"clusters/{quote(listed.raw['uid'], safe='')}")
        return normalize(self._scope, listed, machines, self._catalogue)

    def _fetch(self, call: Operation, path: str) -> list[Any]:
        return self._calls.pages(call, lambda token: self._session.page(path, token, self._calls.timeout))


def normalize(scope: Scope, listed: Listed, machines: list[Any], catalogue: Catalogue) -> ClusterRead:
    raw, gpus = listed.raw, catalogue.gpus(listed.raw["type"])
    common: dict[str, Any] = {**scope._asdict(), "details": OtherDetails(cloud="acme")}
    member = common | {"cluster_id": listed.id, "cluster_name": listed.name, "machine_type": raw["type"]}
    cluster = Cluster(
        id=listed.id,
        name=listed.name,
        kind="acme_cluster",
        native_id=raw["uid"],
        state="terminating" if raw["deleting"] else "ready",
        labels=raw["labels"],
        created_at=raw["created"],
        **common,
    )
    group = Group(
        id=f"{listed.id}/default",
        name="default",
        desired_nodes=raw["size"],
        gpu_model=gpus["gpu_model"],
        gpus_per_node=gpus["gpu_count"],
        **member,
    )
    nodes = [
        Node(
            id=f"acme:{machine['uid']}",
            instance_id=machine["uid"],
            group=group.name,
            state=_STATES.get(machine["status"], "unknown"),
            native_state=machine["status"],
            private_ip=machine["ip"],
            **gpus,
            **member,
        )
        for machine in machines
    ]
    return ClusterRead(cluster, [group], nodes)


class Acme(Cloud[AcmeSource]):
    name = "acme"
    title = "Acme"
    example: ClassVar = {"projects": ["my-project"]}
    source_model = AcmeSource
    operations = (LIST_CLUSTERS, LIST_MACHINES)

    def connect(self, source: AcmeSource, secret: str | None) -> Session:
        if not secret or not secret.startswith("acme-"):
            raise BadCredentials("`credentials` must name an Acme token, which starts with acme-")
        return AcmeSession(source, secret)

    def detect(self) -> None:
        return None

    def policy(self, sources: Sequence[AcmeSource]) -> str:
        return "\n".join(call.grant for call in self.calls)

    def console_url(self, scope: Scope, cluster: Cluster | None, node: Node | None) -> str:
        return f"https://console.acme.example/{quote(scope.account, safe='')}"


CLOUD = Acme()
