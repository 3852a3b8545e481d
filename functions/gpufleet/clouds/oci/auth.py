"""Reads an OCI identity from a secret, the OCI CLI's settings or the VM. No error quotes what was read."""

import configparser
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpufleet.adapter.source import USE_THE_VM
from gpufleet.support.certificates import BadCertificate, certificate_error, first_set
from gpufleet.support.failures import BadCredentials
from gpufleet.support.pasted import json_object, mended_pem, unquoted, unwrapped
from gpufleet.support.redaction import never_show, shown, shown_path
from gpufleet.support.secrets import read_file
from gpufleet.support.values import did_you_mean

_NEEDED = "Give JSON with tenancy, user, fingerprint and key_content, or the text of an OCI config file."
_PEM = re.compile(r"-----BEGIN [A-Z ]+-----.*-----END [A-Z ]+-----(\s*OCI_API_KEY)?", re.DOTALL)
_FILE_VARIABLES = ("OCI_CLI_CONFIG_FILE", "OCI_CONFIG_FILE")
# The OCI CLI's variables, by the setting that each replaces.
_VARIABLES = {
    **{key: f"OCI_CLI_{key.upper()}" for key in ("tenancy", "user", "fingerprint", "region")},
    **{key: f"OCI_CLI_{key.upper()}" for key in ("key_file", "key_content")},
    **{key: f"OCI_CLI_{key.upper()}" for key in ("security_token_file", "delegation_token_file")},
    "pass_phrase": "OCI_CLI_PASSPHRASE",
    "authentication_type": "OCI_CLI_AUTH",
}
PRINCIPALS = ("instance_principal", "instance_obo_user")
"""The logins that rest on the VM's identity. The second is Cloud Shell's."""


@dataclass(frozen=True)
class Profile:
    """An API key with its user, a session key with its token, or the VM's identity."""

    is_vm: bool = False
    tenancy: str = ""
    user: str | None = None
    fingerprint: str | None = None
    region: str | None = None
    key: str = field(default="", repr=False)
    pass_phrase: str | None = field(default=None, repr=False)
    token: str | None = field(default=None, repr=False)


def load_profile(secret: str | None, name: str | None) -> Profile:
    settings = local_settings(name) if secret is None else _secret_settings(unwrapped(secret), name)
    where = "the OCI CLI's profile" if secret is None else "`credentials`"
    kind = settings.get("authentication_type")
    if kind not in (None, "api_key", "security_token"):
        raise BadCredentials(
            f"{where} signs in with {shown(kind)}, and an API key is needed",
            advice=USE_THE_VM if kind in PRINCIPALS else _NEEDED,
        )
    token_file = None if kind == "api_key" else settings.get("security_token_file")
    needed = ["tenancy"] if token_file else ["tenancy", "user", "fingerprint"]
    needed.append("key_file" if "key_file" in settings and not settings.get("key_content") else "key_content")
    if missing := [key for key in needed if not settings.get(key)]:
        raise BadCredentials(f"{where} is not an OCI API key: it has no {', '.join(missing)}", advice=_NEEDED)
    is_local = secret is None
    return Profile(
        tenancy=settings["tenancy"],
        user=settings.get("user"),
        fingerprint=settings.get("fingerprint"),
        region=settings.get("region"),
        key=mended_pem(unwrapped(settings.get("key_content") or _file(settings, "key_file", is_local))),
        pass_phrase=never_show(settings.get("pass_phrase", "")) or None,
        token=_file(settings, "security_token_file", is_local) if token_file else None,
    )


def vm_profile(name: str | None) -> Profile:
    """In Cloud Shell the VM acts for a user, with the token that the profile names."""
    if os.environ.get("OCI_CLI_AUTH") != "instance_obo_user":
        return Profile(is_vm=True)
    settings = local_settings(name)
    if "delegation_token_file" not in settings:
        raise BadCredentials("OCI_CLI_AUTH is instance_obo_user, and there is no delegation_token_file")
    return Profile(
        is_vm=True, region=settings.get("region"), token=_file(settings, "delegation_token_file", True)
    )


def local_settings(name: str | None) -> dict[str, str]:
    """What the OCI CLI would use. A profile that the source names is taken as it is written."""
    given = {key: os.environ[each] for key, each in _VARIABLES.items() if os.environ.get(each) and not name}
    given = {key: value if key == "pass_phrase" else unquoted(value) for key, value in given.items()}
    has_a_key = given.keys() & {"key_file", "key_content"}
    if has_a_key and given.keys() >= {"tenancy", "user", "fingerprint"}:
        return given
    variable = first_set(*_FILE_VARIABLES)
    try:
        text = read_file(
            _config_path(), f"{variable} file" if os.environ.get(variable) else "OCI config file"
        )
        written = _section(text, name or _default_profile(), shown_path(_config_path()))
    except BadCredentials:
        if given.get("authentication_type") in PRINCIPALS:  # These need no file.
            return given
        raise
    return written | given


def _config_path() -> str:
    # The SDK prefers ~/.oci/config to the variable, which would be another identity than the one asked for.
    named = unquoted(os.environ.get(first_set(*_FILE_VARIABLES), ""))
    return os.path.expanduser(named or "~/.oci/config")  # noqa: PTH111


def _default_profile() -> str | None:
    settings = configparser.ConfigParser(interpolation=None)
    with suppress(configparser.Error, ValueError):
        path = os.environ.get("OCI_CLI_RC_FILE") or "~/.oci/oci_cli_rc"
        settings.read(os.path.expanduser(path), encoding="utf-8")  # noqa: PTH111
    in_file = settings.get("OCI_CLI_SETTINGS", "default_profile", fallback=None)
    return os.environ.get("OCI_CLI_PROFILE") or in_file


def _file(settings: dict[str, str], key: str, is_local: bool) -> str:
    """The text of the file that a setting names. A path in the config file is relative to that file."""
    # The console's snippet ends this line with "# TODO".
    path = re.sub(r"\s+#.*", "", settings[key])
    if path.startswith("<"):
        raise BadCredentials(f"{key} is still the console's placeholder", advice="Write the file's path.")
    is_in_file = is_local and not os.environ.get(_VARIABLES[key])
    if not (text := read_file(path, key, Path(_config_path()).parent if is_in_file else None)):
        raise BadCredentials(f"the {key} is empty")
    return never_show(text)


def _secret_settings(secret: str, name: str | None) -> dict[str, str]:
    if secret.startswith("{"):
        found = json_object(secret, "`credentials`")
        return {key: value.strip() for key, value in found.items() if isinstance(value, str)}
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


def trusted_authorities() -> str | bool:
    return os.path.expanduser(os.environ.get("OCI_CLI_CERT_BUNDLE", "")) or True  # noqa: PTH111


def refused_certificate(error: Exception) -> BadCertificate | None:
    # The SDK lets the first two override what it is given.
    variable = first_set("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "OCI_CLI_CERT_BUNDLE")
    return certificate_error(error, "OCI", variable)


def signer_of(profile: Profile, endpoint: str | None = None) -> Any:
    return _vm_signer(profile.token, endpoint) if profile.is_vm else _key_signer(profile)


def _vm_signer(delegation_token: str | None, endpoint: str | None) -> Any:
    """This asks the metadata service for the VM's certificate, and trades that for a token."""
    import oci

    signers, once = oci.auth.signers, oci.retry.NoneRetryStrategy()
    options = {
        "federation_endpoint": endpoint and f"{endpoint}/v1/x509",
        "federation_client_cert_bundle_verify": trusted_authorities(),
        "federation_client_retry_strategy": once,
        "federation_client_circuit_breaker_strategy": oci.circuit_breaker.NoCircuitBreakerStrategy(),
        "retry_strategy": once,
    }
    try:
        if delegation_token:
            return signers.InstancePrincipalsDelegationTokenSigner(
                delegation_token=delegation_token, **options
            )
        return signers.InstancePrincipalsSecurityTokenSigner(**options)
    except Exception as error:  # The SDK's errors here have no common base, and may quote a key.
        raise refused_certificate(error) or BadCredentials(
            f"OCI gave no token for this VM ({type(error).__name__})",
            advice='`credentials = "vm"` works only on an OCI instance that is in a dynamic group.',
        ) from None


def _key_signer(profile: Profile) -> Any:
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
        raise BadCredentials(
            "the OCI key requires a passphrase, and there is no pass_phrase",
            advice="Add it to the profile, or set OCI_CLI_PASSPHRASE.",
        ) from None
    except oci.exceptions.InvalidPrivateKey:
        if "PUBLIC KEY-----" in profile.key:
            raise BadCredentials("the OCI key must be private, and a public key was provided") from None
        raise BadCredentials("the OCI key is not a private key, or its pass_phrase is wrong") from None
    except UnicodeEncodeError:
        raise BadCredentials("the OCI key or its pass_phrase is not ASCII text") from None
    if not isinstance(signer.private_key, RSAPrivateKey):
        raise BadCredentials("the OCI key is not an RSA key")
    return signer
