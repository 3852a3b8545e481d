"""Reads an OCI identity from a secret or the local config file. Errors never quote what was read."""

import configparser
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from gpufleet.support.failures import BadCredentials
from gpufleet.support.redaction import never_show
from gpufleet.support.values import did_you_mean

_NEEDED = "Give JSON with tenancy, user, fingerprint and key_content, or the text of an OCI config file."
_PEM = re.compile(r"-----BEGIN [A-Z ]+-----.*-----END [A-Z ]+-----(\s*OCI_API_KEY)?", re.DOTALL)


@dataclass(frozen=True)
class Profile:
    """An API key with its user, or a session key with its token."""

    tenancy: str
    user: str | None
    fingerprint: str | None
    region: str | None
    key: str = field(repr=False)
    pass_phrase: str | None = field(repr=False)
    token: str | None = field(repr=False)


def load_profile(secret: str | None, name: str | None) -> Profile:
    settings = local_settings(name) if secret is None else _secret_settings(secret, name)
    where = str(_config_path()) if secret is None else "`credentials`"
    if "authentication_type" in settings:
        raise BadCredentials(f"{where} sets authentication_type, and an API key is needed", advice=_NEEDED)
    token_file = settings.get("security_token_file")
    needed = ["tenancy"] if token_file else ["tenancy", "user", "fingerprint"]
    needed.append("key_file" if "key_file" in settings and not settings.get("key_content") else "key_content")
    if missing := [key for key in needed if not settings.get(key)]:
        raise BadCredentials(f"{where} is not an OCI API key: it has no {', '.join(missing)}", advice=_NEEDED)
    folder = _config_path().parent if secret is None else Path()
    key = settings.get("key_content") or _read("key_file", folder, settings["key_file"])
    return Profile(
        tenancy=settings["tenancy"],
        user=settings.get("user"),
        fingerprint=settings.get("fingerprint"),
        region=settings.get("region"),
        key=never_show(key),
        pass_phrase=never_show(settings.get("pass_phrase", "")) or None,
        token=never_show(_read("security_token_file", folder, token_file)) if token_file else None,
    )


def local_settings(name: str | None) -> dict[str, str]:
    path = _config_path()
    return _section(_read("OCI config file", Path(), str(path)), name, str(path))


def _config_path() -> Path:
    # The SDK prefers ~/.oci/config to the variable, which would be another identity than the one asked for.
    return Path(os.environ.get("OCI_CONFIG_FILE") or "~/.oci/config").expanduser()


def _secret_settings(secret: str, name: str | None) -> dict[str, str]:
    if secret.startswith("{"):
        try:
            return {key: value.strip() for key, value in json.loads(secret).items() if isinstance(value, str)}
        except json.JSONDecodeError as error:
            cause = f"`credentials` is not valid JSON ({error.msg}: line {error.lineno})"
            raise BadCredentials(cause, advice="Write the key's line breaks as \\n.") from None
    if secret.startswith("-----BEGIN"):
        raise BadCredentials("`credentials` is a key alone, with no tenancy or user", advice=_NEEDED)
    if key := _PEM.search(secret):
        return _section(secret.replace(key[0], ""), name, "`credentials`") | {"key_content": key[0]}
    return _section(secret, name, "`credentials`")


def _section(text: str, name: str | None, where: str) -> dict[str, str]:
    parser = configparser.ConfigParser(interpolation=None)
    try:
        parser.read_string(text)
    except configparser.Error as error:
        cause = f"{where} is not an OCI config file ({type(error).__name__})"
        raise BadCredentials(cause, advice=_NEEDED) from None
    name = name or parser.default_section
    profiles = [profile for profile in parser if parser[profile]]
    if name not in profiles:
        advice = f"Set `profile`: {did_you_mean(name, profiles)}" if profiles else _NEEDED
        raise BadCredentials(f"{where} has no profile {name}", advice=advice)
    return dict(parser[name])


def _read(what: str, folder: Path, path: str) -> str:
    if "-----BEGIN" in path:
        raise BadCredentials(f"{what} holds a key, not a path", advice="Name it key_content.")
    file = folder / Path(path).expanduser()
    try:
        return file.read_text(encoding="utf-8-sig").strip()
    except OSError as error:
        raise BadCredentials(f"cannot read the {what} {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BadCredentials(f"the {what} {file} is not UTF-8 text") from None
