"""The config keys that a sync reads."""

from datetime import timedelta
from typing import Annotated

from pydantic import Field, field_validator

from gpufleet.adapter.catalogue import MachineType
from gpufleet.model.names import label_in
from gpufleet.support.config_table import ConfigModel, Duration, Words
from gpufleet_schemas import Cluster, Group

_IDLE_FACTOR = 12
_IDLE_LIMIT = timedelta(hours=1)


class DeclaredGroup(ConfigModel):
    cluster: str
    """The cluster's name, id or native id."""
    name: str = "default"
    cloud: str | None = None
    """Tells apart clusters of one name."""
    desired_nodes: int = Field(ge=0)

    def is_for(self, cluster: Cluster, group: str) -> bool:
        return (
            self.cluster in (cluster.name, cluster.id, cluster.native_id)
            and self.name == group
            and (self.cloud or cluster.cloud).lower() == cluster.cloud
        )


class Settings(ConfigModel):
    interval: Duration = timedelta(minutes=5)
    """How often each scope is synced."""
    deadline: Duration = timedelta(minutes=4)
    """The longest that one scope's sync may take."""
    shortfall_after: Duration = timedelta(minutes=30)
    """For how much observed time a group must be short before `group.short`."""
    shortfall_tolerance: float = Field(default=0.05, ge=0, le=1)
    """The share of `desired_nodes` that may be missing without a group being short."""
    critical_share: float = Field(default=0.25, ge=0, le=1)
    """A `cluster.incident` is critical if this share of a group is down, and more than one node."""
    maintenance_after: Duration = timedelta(hours=2)
    """For how long a node may be in maintenance before it counts towards `group.short`."""
    warn_before: Duration = timedelta(days=7)
    """How long before a reservation or a group's capacity ends `capacity.expiring` is raised."""
    owner_labels: Words = ("owner", "team")
    """The first of these labels on a node, else on its cluster, is its `owner`."""
    owners: dict[str, Annotated[str, Field(min_length=1)]] = Field(default_factory=dict)
    """Aliases, as `old = "new"`: an owner of the first name counts as the second."""
    machine_types: dict[str, MachineType] = Field(default_factory=dict)
    """Additions and corrections to the GPU catalogue."""
    groups: tuple[DeclaredGroup, ...] = Field(default=(), alias="group")
    """Desired sizes, for groups whose cloud has none."""

    @field_validator("interval", "deadline")
    @classmethod
    def _be_positive(cls, span: timedelta) -> timedelta:
        if not span:
            raise ValueError("must be longer than zero")
        return span

    @field_validator("owners")
    @classmethod
    def _rename_once(cls, owners: dict[str, str]) -> dict[str, str]:
        for old, new in owners.items():
            if owners.get(new, new) != new:
                raise ValueError(f"{old!r} is renamed to {new!r}, which is renamed too; give the last name")
        return owners

    @property
    def idle_interval(self) -> timedelta:
        """The interval of a discovered scope that has never held a cluster or a reservation."""
        return max(self.interval, min(_IDLE_FACTOR * self.interval, _IDLE_LIMIT))

    def declared_size(self, cluster: Cluster, group: Group) -> int | None:
        return next((each.desired_nodes for each in self.groups if each.is_for(cluster, group.name)), None)

    def owner_in(self, labels: dict[str, str]) -> str | None:
        if not labels:
            return None
        owner = next(filter(None, (label_in(labels, key) for key in self.owner_labels)), None)
        return owner and self.owners.get(owner, owner)
