"""One source's identity and scopes."""

import threading

from gpufleet.adapter.caller import Caller
from gpufleet.adapter.catalogue import Catalogue
from gpufleet.adapter.interface import Reader, Session
from gpufleet.clouds.oci import discovery
from gpufleet.clouds.oci.api import Api
from gpufleet.clouds.oci.clients import Clients
from gpufleet.clouds.oci.profile import load_profile
from gpufleet.clouds.oci.reader import OciReader
from gpufleet.clouds.oci.regions import checked_region
from gpufleet.clouds.oci.source import OciSource
from gpufleet.model.scope import Scope
from gpufleet.support.failures import BadCredentials


class OciSession(Session):
    def __init__(self, source: OciSource, secret: str | None, connections: int) -> None:
        self._source = source
        self._secret = secret
        self._connections = connections
        self._clients: Clients | None = None
        self._lock = threading.Lock()

    def scopes(self, calls: Caller) -> list[Scope]:
        source = self._source
        compartments, regions = source.compartments, source.regions
        if source.discovers:
            clients = self._current_clients()
            api = Api(clients, regions[0] if regions else _own_region(clients.profile.region), calls)
            regions = regions or discovery.regions(api)
            compartments = discovery.compartments(api, source) if source.subcompartments else compartments
        return [
            Scope(source.cloud, compartment, region) for compartment in compartments for region in regions
        ]

    def reader(self, scope: Scope, calls: Caller, catalogue: Catalogue) -> Reader:
        return OciReader(Api(self._current_clients(), str(scope.region), calls), scope, calls, catalogue)

    def _current_clients(self) -> Clients:
        """Files are read each time, so that a rotated key or a renewed token is used at once."""
        with self._lock:
            profile = load_profile(self._secret, self._source.profile)
            if self._clients is None or self._clients.profile != profile:
                self._clients = Clients(profile, self._source.endpoint, self._connections)
            return self._clients


def _own_region(region: str | None) -> str:
    advice = "Give the credentials a `region` that the tenancy subscribes to, or the source its `regions`."
    if not region:
        raise BadCredentials("the credentials name no region in which to ask for the others", advice=advice)
    try:
        return checked_region(region)
    except ValueError as error:
        raise BadCredentials(f"in the credentials, {error}", advice=advice) from None
