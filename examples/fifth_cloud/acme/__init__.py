"""A whole adapter for an imaginary cloud. Its folder belongs in `functions/gpufleet/clouds/`."""

import json
from collections.abc import Sequence
from typing import Any, ClassVar, Literal
from urllib.parse import quote, urlencode

from gpufleet.adapter.caller import Caller, Operation
from gpufleet.adapter.catalogue import Catalogue
from gpufleet.adapter.interface import Cloud, ClusterRead, Listed, Reader, Session
from gpufleet.adapter.last_known import Known
from gpufleet.adapter.source import Source
from gpufleet.model.scope import Scope
from gpufleet.support.config_table import Words
from gpufleet.support.failures import BadCredentials, Malformed, error_for_status
from gpufleet.support.http import Http
from gpufleet_schemas import Cluster, Group, Node
from gpufleet_schemas.details import OtherDetails
from gpufleet_schemas.records import NodeState

LIST_CLUSTERS = Operation("ListClusters", grant="clusters.list")
LIST_MACHINES = Operation("ListMachines", grant="machines.list")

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
        self._source, self._token, self._http = source, token, Http()

    def scopes(self, caller: Caller) -> list[Scope]:
        return [Scope("acme", project) for project in self._source.projects]

    def reader(self, scope: Scope, caller: Caller, catalogue: Catalogue) -> Reader:
        return AcmeReader(self, scope, caller, catalogue)

    def page(self, path: str, token: str | None, timeout: float) -> tuple[list[Any], str | None]:
        url = (
            f"{self._source.endpoint or 'https://api.acme.example'}/{path}?{urlencode({'page': token or ''})}"
        )
        reply = self._http.send("GET", url, headers={"Authorization": self._token}, timeout=timeout)
        if reply.status != 200:
            raise error_for_status(reply.status, f"HTTP {reply.status}")
        try:
            body = json.loads(reply.data)
            return body["items"], body["next"]
        except (ValueError, KeyError):
            raise Malformed("the reply is not a page of a listing") from None


class AcmeReader(Reader):
    def __init__(self, session: AcmeSession, scope: Scope, caller: Caller, catalogue: Catalogue) -> None:
        self._session, self._scope, self._caller, self._catalogue = session, scope, caller, catalogue

    def list_clusters(self) -> list[Listed]:
        clusters = self._fetch(LIST_CLUSTERS, f"projects/{quote(self._scope.account, safe='')}")
        return [Listed(f"acme:{raw['uid']}", raw["name"], raw) for raw in clusters]

    def read_cluster(self, listed: Listed, known: Known) -> ClusterRead:
        machines = self._fetch(LIST_MACHINES, f"clusters/{quote(listed.raw['uid'], safe='')}")
        return normalize(self._scope, listed, machines, self._catalogue)

    def _fetch(self, operation: Operation, path: str) -> list[Any]:
        return self._caller.pages(
            operation, lambda token: self._session.page(path, token, self._caller.timeout)
        )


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
        return "\n".join(operation.grant for operation in self.operations)

    def console_url(self, scope: Scope, cluster: Cluster | None, node: Node | None) -> str:
        return f"https://console.acme.example/{quote(scope.account, safe='')}"


CLOUD = Acme()
