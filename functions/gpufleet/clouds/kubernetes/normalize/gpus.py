"""A Node's physical accelerators, however they are shared or partitioned, and how many of them work."""

import re
from collections.abc import Iterable, Mapping
from math import ceil, log2
from typing import NamedTuple

from gpufleet.adapter.catalogue import Catalogue, Gpus
from gpufleet.clouds.kubernetes.api import RawNode
from gpufleet_schemas import Node

_NVIDIA, _SHARED, _SLICES = "nvidia.com/gpu", "nvidia.com/gpu.shared", "nvidia.com/mig-"
_VENDORS = {
    **dict.fromkeys((_NVIDIA, _SHARED), "NVIDIA"),
    "amd.com/gpu": "AMD",
    "aws.amazon.com/neuron": "AWS",
    "habana.ai/gaudi": "Intel",
}
_PRESENCE = {"nvidia.com/gpu.present": "true", "kubernetes.azure.com/accelerator": "nvidia"}
_KARPENTER = ("karpenter.k8s.aws/instance-gpu-", "eks.amazonaws.com/instance-gpu-")
_PRODUCT = "nvidia.com/gpu.product"
_MODELS = (
    *(f"{prefix}name" for prefix in _KARPENTER),
    *("cloud.google.com/gke-accelerator", "gpu.nvidia.com/model", "nebius.com/gpu-name"),
    *(_PRODUCT, "amd.com/gpu.product-name"),
)
_COUNTS = (*(f"{prefix}count" for prefix in _KARPENTER), "gpu.nvidia.com/count")
_REPLICAS = ("nvidia.com/gpu.replicas", "cloud.google.com/gke-max-shared-clients-per-gpu")
_GKE_PARTITION = "cloud.google.com/gke-gpu-partition-size"
_MIG_PROFILE = re.compile(r"(?:^|-MIG-)(?:\dc\.)?([1-7])g\.([1-9]\d{0,3})gb.*")
_VGPU_PROFILE = re.compile(r"-(\d{1,3})[ABCQ]$")
_MIG_SLICES = 7
_QUANTITY = re.compile(r"(\d{1,9})(k|Ki|M|)")
_FACTORS = {"": 1, "k": 1000, "Ki": 1024, "M": 1_000_000}


class Devices(NamedTuple):
    gpus: Gpus
    offered: int | None
    """How many devices or parts of them are allocatable. None if no device plugin has registered any."""
    shortage: str | None
    """In words, if some are allocatable but not all."""


def first_label(labels: Mapping[str, str], keys: Iterable[str]) -> str | None:
    return next(filter(None, map(labels.get, keys)), None)


def devices_of(
    raw: RawNode, machine_type: str | None, last: Node | None, catalogue: Catalogue
) -> Devices | None:
    """None for a node with no accelerator. `last` is what was known of this very Node."""
    labels = raw.metadata.labels
    capacity, allocatable = _resources(raw.status.capacity), _resources(raw.status.allocatable)
    product = first_label(labels, _MODELS) or ""
    gpus = _described(machine_type, product, labels, capacity, catalogue)
    has_signs = product or any(capacity.values()) or _PRESENCE.items() & labels.items()
    if gpus["gpu_count"] == 0 or not (has_signs or last or gpus["gpu_count"] or gpus["gpu_model"]):
        return None
    if gpus["gpu_count"] is None:
        gpus["gpu_count"] = _never_lower(_count(labels, capacity, gpus), gpus, last)
    if last and not gpus["gpu_model"]:  # Labels go while the agent that sets them restarts.
        gpus["gpu_model"], gpus["gpu_vendor"] = last.gpu_model, gpus["gpu_vendor"] or last.gpu_vendor
    if last and not gpus["gpu_memory_mib"]:
        gpus["gpu_memory_mib"] = last.gpu_memory_mib
    offered = sum(allocatable.values()) if capacity else None
    return Devices(gpus, offered, _shortage(labels, capacity, allocatable, gpus) if offered else None)


def _number(quantity: str | None) -> int:
    found = _QUANTITY.fullmatch(quantity or "")
    return int(found[1]) * _FACTORS[found[2]] if found else 0


def _resources(quantities: Mapping[str, str]) -> dict[str, int]:
    return {name: _number(each) for name, each in quantities.items() if name in _VENDORS or _SLICES in name}


def _described(
    machine_type: str | None,
    product: str,
    labels: Mapping[str, str],
    capacity: Mapping[str, int],
    catalogue: Catalogue,
) -> Gpus:
    """The model and memory, and the count only if the machine type fixes it."""
    vendor = next((_VENDORS.get(name, "NVIDIA") for name in sorted(capacity)), None)
    vendor = vendor or ("NVIDIA" if _PRESENCE.items() & labels.items() else None)
    words = _VGPU_PROFILE.sub("", _MIG_PROFILE.sub("", product).removesuffix("-SHARED"))
    words = words.replace("GeForce", "") or labels.get("crusoe.ai/instance.class", "")
    gpus = catalogue.gpus(machine_type, None, words).copy()
    if product and vendor and not gpus["gpu_model"]:
        gpus = catalogue.gpus(machine_type, None, f"{vendor} {words}").copy()
    gpus["gpu_vendor"] = gpus["gpu_vendor"] or vendor
    # A name gives the size that clouds state. The driver reports a little less, or a slice's.
    named = re.search(r"(?i)(?<!GH200)[-_](\d{1,3})GB", words)
    is_whole = not (_mig_profile(labels) or _vgpu_size(labels))
    gpus["gpu_memory_mib"] = (
        gpus["gpu_memory_mib"]
        or (named and int(named[1]) * 1024)
        or _number(first_label(labels, (f"{prefix}memory" for prefix in _KARPENTER)))
        or (is_whole and _number(labels.get("nvidia.com/gpu.memory")))
        or _number(labels.get("amd.com/gpu.vram", "").removesuffix("G")) * 1024
        or catalogue.gpus(None, None, gpus["gpu_model"])["gpu_memory_mib"]
    )
    return gpus


def _mig_profile(labels: Mapping[str, str]) -> re.Match[str] | None:
    """The one profile of all the slices, where they pass for whole GPUs."""
    return _MIG_PROFILE.search(labels.get(_GKE_PARTITION) or labels.get(_PRODUCT, ""))


def _vgpu_size(labels: Mapping[str, str]) -> int:
    found = _VGPU_PROFILE.search(labels.get(_PRODUCT, "").removesuffix("-SHARED"))
    return int(found[1]) * 1024 if found and labels.get("nvidia.com/vgpu.present") == "true" else 0


def _unshared(labels: Mapping[str, str], resources: Mapping[str, int]) -> int:
    """How many devices, or MIG slices that pass for them, stand behind what is advertised."""
    replicas = max(1, _number(first_label(labels, _REPLICAS)))
    plain = sum(number for name, number in resources.items() if name in _VENDORS and name != _SHARED)
    shared = resources.get(_SHARED)
    return plain + ceil(shared / replicas) if shared else ceil(plain / replicas)


def _count(labels: Mapping[str, str], capacity: Mapping[str, int], gpus: Gpus) -> float | None:
    preset = re.match(r"(\d+)gpu-", labels.get("nebius.com/resource-preset", ""))
    size = re.search(r"\.(\d+)x$", labels.get("node.kubernetes.io/instance-type", ""))
    stated = preset or (size if "crusoe.ai/instance.class" in labels else None)
    if count := _number(stated[1] if stated else first_label(labels, _COUNTS)):
        return count
    labelled, memory = _number(labels.get("nvidia.com/gpu.count")), gpus["gpu_memory_mib"]
    if not labelled and any(number for name, number in capacity.items() if _SLICES in name):
        return None  # Slices of mixed sizes do not tell how many cards they are cut from.
    parts = labelled or _unshared(labels, capacity)
    if profile := _mig_profile(labels):
        fit = _MIG_SLICES // int(profile[1])
        if memory:  # A profile takes an eighth, a quarter, a half or all of a card's memory.
            fit = min(fit, 2 ** max(0, round(log2(memory / 1024 / int(profile[2])))))
        return ceil(parts / fit) or None
    if share := _vgpu_size(labels):
        return round(parts * min(1, share / memory), 3) or None if memory else None
    return parts or None


def _never_lower(count: float | None, gpus: Gpus, last: Node | None) -> float | None:
    """Labels and capacity both fall once a dead GPU is no longer found, and the machine is no smaller."""
    if last is None or last.gpu_count is None:
        return count
    if count and gpus["gpu_model"] and not last.gpu_model:
        return count  # The last one came from capacity alone, which may have counted shares.
    if count is None or (last.gpu_model and not gpus["gpu_model"]):
        return last.gpu_count
    return max(count, last.gpu_count)


def _shortage(
    labels: Mapping[str, str], capacity: Mapping[str, int], allocatable: Mapping[str, int], gpus: Gpus
) -> str | None:
    count = gpus["gpu_count"] or 0
    is_cut = _mig_profile(labels) or any(number for name, number in allocatable.items() if _SLICES in name)
    # The label for the replicas may come before the plugin multiplies what it advertises.
    is_whole = sum(allocatable.values()) == sum(capacity.values()) == count
    if not (is_cut or is_whole) and (working := _unshared(labels, allocatable)) < count:
        return f"{working} of {count:g} GPUs are allocatable"
    for name, number in sorted(allocatable.items()):
        # A resource with none left is one that the plugin has stopped offering.
        if 0 < number < capacity.get(name, 0):
            return f"{number} of {capacity[name]} {name} are allocatable"
    return None
