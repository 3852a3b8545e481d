"""The settings of the `gcloud` on this machine, and its login."""

import configparser
import os
import shutil
from contextlib import suppress
from pathlib import Path

from gpufleet.support.borrowed_tokens import token_from_cli

_OVERRIDES = ("access_token", "access_token_file", "credential_file_override", "impersonate_service_account")


def folder() -> Path:
    # `Path.home` raises for a user with no home, as a container's may be.
    parent = os.environ["APPDATA"] if os.name == "nt" else os.path.expanduser("~/.config")  # noqa: PTH111
    return Path(os.environ.get("CLOUDSDK_CONFIG") or Path(parent, "gcloud"))


def setting(section: str, name: str) -> str | None:
    """A property, from its variable or else from the active configuration."""
    if value := os.environ.get(f"CLOUDSDK_{section}_{name}".upper()):
        return value
    active, settings = "default", configparser.ConfigParser(interpolation=None)
    with suppress(OSError, ValueError):
        active = (folder() / "active_config").read_text(encoding="utf-8").strip()
    active = os.environ.get("CLOUDSDK_ACTIVE_CONFIG_NAME") or active
    with suppress(configparser.Error, ValueError):
        settings.read(folder() / "configurations" / f"config_{active}", encoding="utf-8")
    return settings.get(section, name, fallback=None) or None


def overrides_its_account() -> bool:
    """Whether gcloud has been told to act as someone other than who is signed in."""
    return any(setting("auth", name) for name in _OVERRIDES) and bool(shutil.which("gcloud"))


def is_signed_in() -> bool:
    """The account of a VM does not count. It is the one kind for which gcloud writes no such folder."""
    account = setting("core", "account")
    if account and account.endswith(".gserviceaccount.com"):
        return os.path.isdir(folder() / "legacy_credentials" / account)  # noqa: PTH112 - This never raises.
    return bool(account)


def token(timeout: float) -> tuple[str, float]:
    # Left to itself, gcloud turns to the VM's identity when it has no other.
    variables = {"CLOUDSDK_CORE_CHECK_GCE_METADATA": "false"}
    return token_from_cli(["gcloud", "auth", "print-access-token"], timeout, variables)
