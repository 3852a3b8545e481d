"""What both Cluster Director's clusters and the other machines need of Compute Engine, each fetched once."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from gpufleet.adapter.caller import Operation, Shared
from gpufleet.adapter.catalogue import Catalogue, Gpus
from gpufleet.clouds.gcp.api import Api
from gpufleet.clouds.gcp.normalize.membership import Zone
from gpufleet.clouds.gcp.normalize.nodes import Vm, gpus_of_machine_type, gpus_of_vm
from gpufleet.clouds.gcp.permissions import GET_MACHINE_TYPE
from gpufleet.clouds.gcp.transport import NotFound
from gpufleet.model.scope import Scope
from gpufleet.support.failures import Denied

T = TypeVar("T")


class Lookups:
    def __init__(self, scope: Scope, api: Api, catalogue: Catalogue) -> None:
        self.scope, self.api, self.catalogue = scope, api, catalogue
        self.caller, self.shared = api.caller, Shared(api.caller)

    def optional(
        self, operation: Operation, fetch: Callable[[], T], normal: tuple[type[Denied], ...]
    ) -> T | None:
        """As `Caller.optional`, but a refusal that is `normal` for this call is not worth a warning."""

        def attempt() -> T | None:
            try:
                return fetch()
            except normal:
                return None

        return self.caller.optional(operation, attempt)

    def start_zones(
        self, names: Iterable[str | None], with_cpu: bool
    ) -> dict[tuple[str, bool], Future[Zone]]:
        """A zone is listed in two parts, so that CPU machines cost nothing unless a cluster needs them."""

        def fetch(zone: str, cpu: bool) -> Zone:
            return Zone(self.api.instances(self.scope.account, zone, cpu))

        parts = [(zone, cpu) for zone in set(names) if zone for cpu in {False, with_cpu}]
        return {part: self.shared.start(part, partial(fetch, *part)) for part in parts}

    def vms(self, zones: Iterable[str | None], with_cpu: bool) -> list[Vm]:
        started = self.start_zones(zones, with_cpu)
        return [vm for part in sorted(started) for vm in self.caller.result(started[part]).by_name.values()]

    def accelerated_vms(self) -> list[Vm]:
        """All in the region that have or may have an accelerator."""
        vms = self.vms(self.shared.get("zones", partial(self.api.zones, self.scope)), with_cpu=False)
        return [vm for vm in vms if gpus_of_vm(vm, self.catalogue)["gpu_count"] != 0]

    def gpus(self, vm: Vm) -> Gpus | None:
        """None if its type is newer than the catalogue, it lists no GPUs, and Google does not say either."""
        gpus = gpus_of_vm(vm, self.catalogue)
        if gpus["gpu_count"] is not None:
            return gpus

        def fetch() -> Gpus:
            machine_type = self.api.machine_type(self.scope.account, vm.zone, vm.machine_type)
            return gpus_of_machine_type(machine_type, self.catalogue)

        look_up = partial(self.optional, GET_MACHINE_TYPE, fetch, (NotFound,))
        return self.shared.get(("type", vm.machine_type), look_up)
