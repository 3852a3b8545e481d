"""The profiles of the `yc` on this machine."""

import os
from typing import Any, NamedTuple

from gpufleet.support.failures import BadCredentials
from gpufleet.support.redaction import shown, shown_path
from gpufleet.support.secrets import read_file
from gpufleet.support.values import did_you_mean


class Profile(NamedTuple):
    name: str
    settings: dict[str, Any]

    @property
    def is_for_a_vm(self) -> bool:
        return bool(self.settings.get("instance-service-account"))

    @property
    def is_in_kazakhstan(self) -> bool:
        return self.settings.get("region") == "kz" or "yandexcloud.kz" in str(self.settings.get("endpoint"))


def profile(name: str | None) -> Profile | None:
    """The profile of that name, else the active one. None if `yc` has not been set up and none is named."""
    path = os.path.expanduser("~/.config/yandex-cloud/config.yaml")  # noqa: PTH111 - There may be no home.
    if not name and not os.path.exists(path):  # noqa: PTH110
        return None
    import yaml

    try:
        config = yaml.safe_load(read_file(path, "yc config file")) or {}
        profiles = {str(key): dict(value or {}) for key, value in config.get("profiles", {}).items()}
    except (yaml.YAMLError, AttributeError, TypeError, ValueError):
        raise BadCredentials(f"{shown_path(path)} is not a yc config file", advice="Run `yc init`.") from None
    name = name or str(config.get("current") or "default")
    if name not in profiles:
        advice = (
            f"Set `profile`: {did_you_mean(name, map(shown, profiles))}" if profiles else "Run `yc init`."
        )
        raise BadCredentials(f"yc has no profile {shown(name)}", advice=advice)
    return Profile(name, profiles[name])
