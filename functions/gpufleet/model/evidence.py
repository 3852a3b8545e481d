"""What something other than a cloud's API says of a machine's health."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

from gpufleet_schemas.base import Time

KEPT_FOR = timedelta(days=2)
"""Longer than EventBridge retries, or a queue keeps a message. Older evidence is dropped."""


@dataclass(frozen=True)
class Evidence:
    instance_id: str
    time: Time
    """When it was true, not when it arrived."""
    fault: str | None
    """What is wrong, in the provider's words; None if the machine is healthy."""
    asks_reboot: bool = False
    """A reboot mends it, which may be over between two reads."""


@dataclass(frozen=True)
class Verdict:
    """The latest word on a machine: from evidence, or from seeing its repair end."""

    time: Time
    fault: str | None = None
    asks_reboot: bool = False
    is_in_repair: bool = False
    """The cloud has shown the machine out of service since the fault."""


class LentState(NamedTuple):
    state: str
    reason: str | None


@dataclass(frozen=True)
class Loan:
    """What one Kubernetes scope says of the machines that one cloud's scope holds."""

    clusters: tuple[str, ...]
    """The ids of the cloud's clusters that hold them."""
    unwell: Mapping[str, LentState]
    """Those that are failed or cordoned, by instance id."""
