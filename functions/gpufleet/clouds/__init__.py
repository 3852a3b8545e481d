"""Every subpackage of this one is a cloud, so there is no list of them to keep."""

import pkgutil
from importlib import import_module
from typing import Any

from gpufleet.adapter.interface import Cloud


def cloud_names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__) if module.ispkg)


def cloud_named(name: str) -> Cloud[Any]:
    cloud: Cloud[Any] = import_module(f"{__name__}.{name}").CLOUD
    return cloud
