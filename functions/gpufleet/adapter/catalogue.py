"""Which accelerators a machine type has: its cloud's `machine_types.toml`, then the config's entries on top.

Every part of that file is optional. Memory is per device, in MiB, as the cloud states it.

- `cpu` has globs for the families known to have no accelerator. Any other unlisted type is unknown, not zero.
- `[types]` has a `MachineType` for each name, and for the same name after `prefix`.
- `[accelerators]` names the devices that a cloud reports on a machine whose type does not fix them.
- `include` names the clouds whose tables it takes in too.
- `[vendors]` names the makers of models that `gpu_vendors.toml` lacks.

A type and a device that are both unlisted take their model from the cloud's own words for the device.
"""

import re
import tomllib
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, TypedDict

from pydantic import Field

from gpufleet.support.config_table import ConfigModel
from gpufleet.support.values import only

# Brands and sizes, which are no part of a model's name.
_FILLER = re.compile(r"TESLA|INSTINCT|GPUS?|TENSOR|CORE|R|TM|\d+GI?B?")


class MachineType(ConfigModel):
    gpu_count: int | float | None = Field(default=None, ge=0)
    """0 for a CPU machine. Leave it out where the cloud reports the count."""
    gpu_model: str | None = None
    gpu_vendor: str | None = None
    gpu_memory_mib: int | None = Field(default=None, gt=0)
    """Per device."""


class Gpus(TypedDict):
    """A node's GPU columns."""

    gpu_vendor: str | None
    gpu_model: str | None
    gpu_count: int | float | None
    gpu_memory_mib: int | None


@cache
def _built_in(cloud: str) -> dict[str, Any]:
    here = Path(__file__).parent
    shared, own = (
        tomllib.loads(file.read_text(encoding="utf-8"))
        for file in (here / "gpu_vendors.toml", here.parent / "clouds" / cloud / "machine_types.toml")
    )
    merged = own | {"vendors": shared | own.get("vendors", {})}
    for other in map(_built_in, own.get("include", ())):
        prefixed = {other.get("prefix", "") + name: entry for name, entry in other["types"].items()}
        merged["types"] = prefixed | merged["types"]
        for table in ("types", "accelerators", "vendors"):
            merged[table] = other.get(table, {}) | merged.get(table, {})
    return merged


def known_models(cloud: str) -> list[str]:
    return list(_built_in(cloud)["vendors"])


def _words(text: str) -> list[str]:
    return re.findall(r"[A-Z0-9]+", text.upper())


def _described(description: str, vendors: Mapping[str, str]) -> dict[str, str | None] | None:
    """The device in words such as `NVIDIA® H100` or `nvidia-h100-80gb`, if they name one."""
    words = _words(description)
    # Only whole words match, or an A100 would be an A10, and a GB200 a B200.
    models = [model for model in vendors if f" {' '.join(_words(model))} " in f" {' '.join(words)} "]
    if len(models) == 1:
        return {"gpu_model": models[0]}
    vendor = only(vendor for vendor in vendors.values() if vendor.upper() in words)
    if vendor is None:
        return None
    name = " ".join(word for word in words if word != vendor.upper() and not _FILLER.fullmatch(word))
    is_new_model = not models and any(map(str.isdigit, name))
    return {"gpu_vendor": vendor, "gpu_model": name if is_new_model else None}


class Catalogue:
    def __init__(self, cloud: str, added: Mapping[str, MachineType] | None = None) -> None:
        self._cloud = _built_in(cloud)
        self._added = added or {}
        self.gpus = cache(self._look_up)

    def _look_up(
        self, machine_type: str | None, count: float | None = None, accelerator: str | None = None
    ) -> Gpus:
        """`count` and `accelerator` are what the cloud reports of the machine, where it does."""
        entry = self._entry(machine_type or "", accelerator or "")
        listed = entry.get("gpu_count")
        # A cloud reports a share of a GPU as a whole one.
        if count is None or (listed is not None and 0 < listed < 1):
            count = listed
        if count == 0:
            return Gpus(gpu_vendor=None, gpu_model=None, gpu_count=0, gpu_memory_mib=None)
        model = entry.get("gpu_model")
        return Gpus(
            gpu_vendor=entry.get("gpu_vendor") or self._cloud["vendors"].get(model),
            gpu_model=model,
            gpu_count=int(count) if count is not None and count == int(count) else count,
            gpu_memory_mib=entry.get("gpu_memory_mib"),
        )

    def _entry(self, machine_type: str, accelerator: str) -> dict[str, Any]:
        entry = self._cloud.get("types", {}).get(machine_type.removeprefix(self._cloud.get("prefix", "")))
        if entry is None:
            entry = self._cloud.get("accelerators", {}).get(accelerator)
        if entry is None and accelerator:
            entry = _described(accelerator, self._cloud["vendors"])
        if entry is None and any(fnmatchcase(machine_type, glob) for glob in self._cloud.get("cpu", ())):
            entry = {"gpu_count": 0}
        added = self._added.get(machine_type)
        return {**(entry or {}), **(added.model_dump(exclude_none=True) if added else {})}
