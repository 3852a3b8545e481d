"""One source's connections and token."""

from gpufleet.adapter.caller import Caller
from gpufleet.adapter.catalogue import Catalogue
from gpufleet.adapter.interface import Reader, Session
from gpufleet.clouds.gcp.api import Api
from gpufleet.clouds.gcp.auth import Tokens
from gpufleet.clouds.gcp.discovery import scopes_of
from gpufleet.clouds.gcp.reader import GcpReader
from gpufleet.clouds.gcp.source import GcpSource
from gpufleet.clouds.gcp.transport import Transport
from gpufleet.model.scope import Scope


class GcpSession(Session):
    def __init__(self, source: GcpSource, secret: str | None) -> None:
        self._source = source
        self._transport = Transport(source.endpoint)
        self._tokens = Tokens(source, secret, self._transport)

    def scopes(self, calls: Caller) -> list[Scope]:
        return scopes_of(self._source, Api(self._transport, self._tokens, calls))

    def reader(self, scope: Scope, calls: Caller, catalogue: Catalogue) -> Reader:
        return GcpReader(scope, Api(self._transport, self._tokens, calls), catalogue)
