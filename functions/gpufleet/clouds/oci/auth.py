"""Reads an OCI identity from a secret or the local config file. No error quotes what was read."""

import configparser
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpufleet.support.failures import BadCredentials
from gpufleet.support.redaction import never_show, shown, shown_path
from gpufleet.support.secrets import read_file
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
    where = shown_path(_config_path()) if secret is None else "`credentials`"
    if "authentication_type" in settings:
        raise BadCredentials(f"{where} sets authentication_type, and an API key is needed", advice=_NEEDED)
    token_file = settings.get("security_token_file")
    needed = ["tenancy"] if token_file else ["tenancy", "user", "fingerprint"]
    needed.append("key_file" if "key_file" in settings and not settings.get("key_content") else "key_content")
    if missing := [key for key in needed if not settings.get(key)]:
        raise BadCredentials(f"{where} is not an OCI API key: it has no {', '.join(missing)}", advice=_NEEDED)
    folder = Path(_config_path()).parent if secret is None else Path()
    key = settings.get("key_content") or read_file(settings["key_file"], "key_file", folder)
    return Profile(
        tenancy=settings["tenancy"],
        user=settings.get("user"),
        fingerprint=settings.get("fingerprint"),
        region=settings.get("region"),
        key=never_show(key),
        pass_phrase=never_show(settings.get("pass_phrase", "")) or None,
        token=never_show(read_file(token_file, "security_token_file", folder)) if token_file else None,
    )


def local_settings(name: str | None) -> dict[str, str]:
    what = "OCI_CONFIG_FILE file" if os.environ.get("OCI_CONFIG_FILE") else "OCI config file"
    return _section(read_file(_config_path(), what), name, shown_path(_config_path()))


def _config_path() -> str:
    # The SDK prefers ~/.oci/config to the variable, which would be another identity than the one asked for.
    return os.path.expanduser(os.environ.get("OCI_CONFIG_FILE") or "~/.oci/config")  # noqa: PTH111


def _secret_settings(secret: str, name: str | None) -> dict[str, str]:
    if secret.startswith("{"):
        try:
            return {key: value.strip() for key, value in json.loads(secret).items() if isinstance(value, str)}
        except json.JSONDecodeError as error:
            cause = f"`credentials` is not valid JSON (line {error.lineno}, column {error.colno})"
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
        advice = f"Set `profile`: {did_you_mean(name, map(shown, profiles))}" if profiles else _NEEDED
        raise BadCredentials(f"{where} has no profile {shown(name)}", advice=advice)
    return dict(parser[name])


def signer_of(profile: Profile) -> Any:
    import oci
    from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey

    try:
        if profile.token:
            key = oci.signer.load_private_key(profile.key, profile.pass_phrase)
            signer = oci.auth.signers.SecurityTokenSigner(profile.token, key)
        else:
            signer = oci.Signer(
                profile.tenancy, profile.user, profile.fingerprint, None, profile.pass_phrase, profile.key
            )
    except oci.exceptions.MissingPrivateKeyPassphrase:
        raise BadCredentials("the OCI key requires a passphrase, and there is no pass_phrase") from None
    except oci.exceptions.InvalidPrivateKey:
        if "PUBLIC KEY-----" in profile.key:
            raise BadCredentials("the OCI key must be private, and a public key was provided") from None
        raise BadCredentials("the OCI key is not a private key, or its pass_phrase is wrong") from None
    except UnicodeEncodeError:
        raise BadCredentials("the OCI key or its pass_phrase is not ASCII text") from None
    if not isinstance(signer.private_key, RSAPrivateKey):
        raise BadCredentials("the OCI key is not an RSA key")
    return signer
