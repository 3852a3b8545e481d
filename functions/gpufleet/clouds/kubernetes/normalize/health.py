"""A Node's state, from its conditions, labels, taints and allocatable GPUs."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from fnmatch import translate
from typing import NamedTuple

from gpufleet.clouds.kubernetes.api import Condition, RawNode
from gpufleet.clouds.kubernetes.normalize.gpus import Devices
from gpufleet.clouds.kubernetes.source import KubernetesSource
from gpufleet_schemas import Node

# A new node has this long to become Ready and offer its GPUs.
_STARTUP = timedelta(minutes=30)
# A device plugin has this long to restart, and a silent spot node this long to be deleted.
_GRACE = timedelta(minutes=10)
_REGISTRATION = timedelta(minutes=1)

_TAINTS = {
    "ToBeDeletedByClusterAutoscaler": "terminating",
    "karpenter.sh/disrupted": "terminating",
    "karpenter.sh/disruption": "terminating",
    "cloud.google.com/impending-node-termination": "terminating",
    "node.cloudprovider.kubernetes.io/shutdown": "stopped",
    "node.cloudprovider.kubernetes.io/uninitialized": "provisioning",
}
_HYPERPOD, _COREWEAVE = "sagemaker.amazonaws.com/", "node.coreweave.cloud/"
_DEEP_CHECK = f"{_HYPERPOD}deep-health-check-status"


class _Signals:
    """Conditions and labels, matched as `NAME=VALUE` against globs. Only known names count."""

    def __init__(self, conditions: Iterable[str] = (), labels: Iterable[str] = ()) -> None:
        self._conditions = _any_of(each if "=" in each else f"{each}=True" for each in conditions)
        self._labels = _any_of(labels)

    def shown_by(self, raw: RawNode) -> str:
        """In words; empty if it shows none."""
        conditions = (c for c in raw.status.conditions if self._conditions.match(f"{c.type}={c.status}"))
        labels = filter(self._labels.match, map("=".join, raw.metadata.labels.items()))
        return "; ".join([*sorted(map(_in_words, conditions)), *sorted(labels)])


def _any_of(globs: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(translate, globs)) or "(?!)")


def _in_words(condition: Condition) -> str:
    name = condition.type if condition.status == "True" else f"{condition.type} is {condition.status}"
    return f"{name}: {condition.reason}" if condition.reason else name


_FAULT_CONDITIONS = (
    *("KernelDeadlock", "ReadonlyFilesystem"),  # node-problem-detector
    *(f"{part}Ready=False" for part in ("AcceleratedHardware", "Kernel", "Networking", "Storage")),  # EKS
    "ContainerRuntimeReady=False",
    *("Gpu*Watch", "SysLogsXIDError", "SysLogsSXIDError", "SysLogsGPUFallenOff"),  # NVSentinel
    *("GpuCount", "GpuEcc", "GpuBus", "GpuXid", "GpuRowRemap", "RdmaLink"),  # OKE
    "GPUUnhealthy",  # GKE
    *("GPUMissing", "UnhealthyNvidiaDevicePlugin"),  # AKS
    "HardwareIssuesSuspected",  # Nebius
)
_FAULT_LABELS = (
    f"{_HYPERPOD}node-health-status=Unschedulable*",
    "dgxc.nvidia.com/nvsentinel-state=quarantined",
    "cloud.google.com/health-check-status=unhealthy",
    *(f"{_COREWEAVE}state={state}" for state in ("triage", "production-triage", "production-reboot-fail")),
)
_FAULT_CAUSES = _Signals(labels=[f"{_HYPERPOD}fault-types=*", f"{_HYPERPOD}fault-reasons=*"])
_UNDER_WAY = _Signals(
    labels=[
        f"{_COREWEAVE}state=production-*",
        "nvidia.com/gpu-driver-upgrade-state=pod-restart-required",
        "nvidia.com/gpu-driver-upgrade-state=validation-required",
        "nvidia.com/mig.config.state=pending",
        "nvidia.com/mig.config.state=rebooting",
    ]
)
_ANNOUNCED = _Signals(
    ["CSPMaintenance", "VMEventScheduled", "NebiusMaintenanceScheduled"],
    [
        f"{_COREWEAVE}pending-state=production-*",
        *(f"oci.oraclecloud.com/host.maintenance.state={s}" for s in ("SCHEDULED", "STARTED", "PROCESSING")),
    ],
)


class Verdict(NamedTuple):
    state: str
    reason: str | None = None
    no_gpus_since: datetime | None = None


class Case(NamedTuple):
    """All that is known of one Node."""

    raw: RawNode
    devices: Devices
    is_spot: bool
    last: Node | None
    no_gpus_since: datetime | None


def ready_condition(raw: RawNode) -> Condition | None:
    return next((each for each in raw.status.conditions if each.type == "Ready"), None)


def maintenance_at(raw: RawNode) -> datetime | None:
    seconds = raw.metadata.labels.get("cloud.google.com/scheduled-maintenance-time", "")
    return datetime.fromtimestamp(int(seconds), UTC) if re.fullmatch(r"[0-9]{9,10}", seconds) else None


class Judge:
    def __init__(self, source: KubernetesSource, now: datetime) -> None:
        self._faults = _Signals(
            (*_FAULT_CONDITIONS, *source.fault_conditions), (*_FAULT_LABELS, *source.fault_labels)
        )
        self._now = now

    def verdict(self, case: Case) -> Verdict:
        raw, last = case.raw, case.last
        if raw.metadata.deletion_timestamp:
            return Verdict("terminating")
        taints = {taint.key for taint in raw.spec.taints}
        if taint := next((key for key in _TAINTS if key in taints), None):
            return Verdict(_TAINTS[taint], taint)
        if self._is_starting(case):
            return Verdict("provisioning")
        # HyperPod marks a node unschedulable while it tests it.
        if raw.metadata.labels.get(_DEEP_CHECK) == "InProgress":
            return Verdict("maintenance", f"{_DEEP_CHECK}=InProgress")
        # This comes before the cordon, since health agents cordon what fails.
        if faults := self._faults.shown_by(raw):
            return Verdict("failed", "; ".join(filter(None, [faults, _FAULT_CAUSES.shown_by(raw)])))
        own = self._own_verdict(case)
        if last and last.state == own.state == "failed":
            return own  # Cordoning a node that has failed does not mend it.
        if planned := _UNDER_WAY.shown_by(raw) or ("cordoned" if raw.spec.unschedulable else None):
            return Verdict("maintenance", planned)
        announced, due = _ANNOUNCED.shown_by(raw), maintenance_at(raw)
        is_down = own.state == "failed" and not case.devices.shortage
        if is_down and (announced or (due and due <= self._now)):
            return Verdict("maintenance", announced or "scheduled maintenance")
        return own._replace(reason=own.reason or announced or None)

    def _is_starting(self, case: Case) -> bool:
        created, ready = case.raw.metadata.creation_timestamp, ready_condition(case.raw)
        if self._now - created > _STARTUP or (case.last and case.last.state != "provisioning"):
            return False
        if ready is None or ready.status == "True":
            return not case.devices.offered
        is_silent = ready.status == "Unknown" and ready.reason != "NodeStatusNeverUpdated"
        was_ready = is_silent or (ready.last_transition_time or created) - created > _REGISTRATION
        return not (was_ready and case.devices.offered)

    def _own_verdict(self, case: Case) -> Verdict:
        """By what Kubernetes itself says, without any agent."""
        ready, last = ready_condition(case.raw), case.last
        if ready and ready.status != "True":
            silent_for = self._now - (ready.last_transition_time or self._now)
            may_be_reclaimed = case.is_spot and silent_for < _GRACE and not (last and last.state == "failed")
            return Verdict("unknown" if may_be_reclaimed else "failed", _in_words(ready))
        if case.devices.shortage:
            return Verdict("failed", case.devices.shortage)
        if case.devices.offered == 0:
            since = min(case.no_gpus_since or self._now, self._now)
            if self._now - since >= _GRACE:
                return Verdict("failed", "no GPU is allocatable", since)
            return Verdict(last.state, last.state_reason, since) if last else Verdict("unknown", None, since)
        return Verdict("ready" if ready else "unknown")
