"""What tests and the demo need of any simulated cloud."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from importlib import import_module
from typing import Any, ClassVar, Self

from gpufleet_sim.weather import Weather
from gpufleet_sim.world import Habits, World


class Server(ABC):
    """Something that answers on loopback while its `with` block runs."""

    endpoint: str

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def stop(self) -> None: ...

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class SimCloud(Server):
    cloud: ClassVar[str]
    habits: ClassVar[Habits]
    list_call: ClassVar[str]
    """The call that lists a scope's clusters."""
    members_call: ClassVar[str]
    """A call without which a cluster's nodes cannot be known."""
    machine_kinds: ClassVar[tuple[str, ...]] = ()
    """The owners that its plain machines can have: its Kubernetes service first, `unclustered` last."""
    pool_kind: ClassVar[str]
    """Its plain scaling group, which has a desired size, and is still listed when it is empty."""
    machines_call: ClassVar[str]
    """The call that lists a scope's machines."""
    sizes_call: ClassVar[str]
    """The call that gives the sizes of its plain scaling groups."""
    shown_while_unused: ClassVar[tuple[str, ...]] = ()
    """The kinds of pool that tell of their GPUs before they have had a machine."""
    shown_as: ClassVar[Mapping[tuple[str, str], str]] = {}
    """By the owner's kind and a machine's state, what that state looks like if the cloud cannot show it."""
    emptied_while_deleted: ClassVar[tuple[str, ...]] = ()
    """The kinds of pool whose desired size is 0 while they are being deleted."""
    reservations_call: ClassVar[str | None] = None
    """The call that lists `World.reservations`."""
    world: World
    weather: Weather

    @abstractmethod
    def source(self) -> dict[str, Any]:
        """A `[[source]]` table for this server and the cloud's usual account and region."""

    @abstractmethod
    def secret(self) -> str:
        """Dummy credentials that this server accepts, as the text behind a source's `credentials`."""


def simulate(cloud: str, world: World) -> SimCloud:
    """The server of a cloud, not yet started. Each `gpufleet_sim.<cloud>` exports its class as `SERVER`."""
    server: SimCloud = import_module(f"gpufleet_sim.{cloud}").SERVER(world)
    return server
