"""Reads a cluster's identity and its Nodes. It never reads pods."""

from collections.abc import Sequence
from contextlib import suppress
from typing import TypeVar
from urllib.parse import urlencode

from pydantic import BaseModel

from gpufleet.adapter.caller import Caller
from gpufleet.adapter.catalogue import Catalogue
from gpufleet.adapter.interface import ClusterRead, Listed, Reader, Session
from gpufleet.adapter.last_known import Known
from gpufleet.clouds.kubernetes.api import Connection, Namespace, NodeList
from gpufleet.clouds.kubernetes.auth import sign_in
from gpufleet.clouds.kubernetes.normalize import Normalizer, Seen, cluster_id
from gpufleet.clouds.kubernetes.permissions import GET_NAMESPACE, LIST_NODES
from gpufleet.clouds.kubernetes.source import KubernetesSource
from gpufleet.model.scope import Scope
from gpufleet.support.failures import BadCredentials, Gone, Unavailable
from gpufleet.support.tokens import TokenCache

R = TypeVar("R", bound=BaseModel)

_PAGE_SIZE = 500
_LISTINGS = 3


class KubernetesSession(Session):
    def __init__(self, source: KubernetesSource, secret: str | None) -> None:
        self.source, self._secret = source, secret
        self.connections: TokenCache[Connection] = TokenCache()

    def scopes(self, caller: Caller) -> list[Scope]:
        return [self.source.scope]

    def reader(self, scope: Scope, caller: Caller, catalogue: Catalogue) -> Reader:
        return KubernetesReader(self, caller, catalogue)

    def connection(self, caller: Caller) -> Connection:
        return self.connections.get(lambda: sign_in(self.source, self._secret, caller), caller.remaining)


class KubernetesReader(Reader):
    def __init__(self, session: KubernetesSession, caller: Caller, catalogue: Catalogue) -> None:
        self._session, self._source = session, session.source
        self._caller, self._catalogue = caller, catalogue

    def list_clusters(self) -> Sequence[Listed]:
        try:
            connection, namespace = self._enter()
        except BadCredentials as error:
            if error.operation != GET_NAMESPACE.name:
                raise
            connection, namespace = self._enter()  # A token that was kept may have been revoked.
        # The Nodes come through this same connection, even if the kubeconfig's context changes meanwhile.
        return [Listed(cluster_id(self._source), self._source.name, (connection, namespace.metadata))]

    def read_cluster(self, listed: Listed, known: Known) -> ClusterRead:
        connection, namespace = listed.raw
        last, scope = known.cluster(listed.id), self._source.scope
        if last and last.native_id != namespace.uid:
            raise BadCredentials(
                "the credentials lead to another cluster than before",
                advice=f"Correct `context`; or if it was rebuilt, run `gpufleet retire {scope}` and then "
                "the same with `--undo`.",
            )
        normalizer = Normalizer(self._source, known, self._catalogue, self._caller.now)
        return normalizer.cluster(namespace, self._nodes(connection, normalizer))

    def _enter(self) -> tuple[Connection, Namespace]:
        connection, path = self._session.connection(self._caller), "/api/v1/namespaces/kube-system"
        return connection, self._caller.call(GET_NAMESPACE, lambda: self._get(connection, path, Namespace))

    def _nodes(self, connection: Connection, normalizer: Normalizer) -> list[Seen]:
        def page(token: str | None) -> tuple[list[Seen], str | None]:
            query = urlencode({"limit": _PAGE_SIZE} | ({"continue": token} if token else {}))
            reply = self._get(connection, f"/api/v1/nodes?{query}", NodeList)
            return list(filter(None, map(normalizer.node, reply.items))), reply.metadata.next

        for _ in range(_LISTINGS):
            # The token that comes with a 410 would continue from another snapshot, so this starts again.
            with suppress(Gone):
                return self._caller.pages(LIST_NODES, page)
        raise Unavailable(f"the listing expired {_LISTINGS} times before its end", operation=LIST_NODES.name)

    def _get(self, connection: Connection, path: str, model: type[R]) -> R:
        try:
            return connection.get(path, model, self._caller.timeout)
        except BadCredentials as error:
            self._session.connections.drop(connection)
            if self._source.eks:
                error.advice = "Give the IAM role the access entry that `gpufleet policy` prints."
            raise
