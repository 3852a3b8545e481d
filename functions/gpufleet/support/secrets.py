"""Reads what a reference or a variable names. What is missing is an error, never another identity."""

import os
import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from pathlib import Path

from gpufleet.support.aws import aws_errors, explain, is_refusal, own_client, region_of
from gpufleet.support.failures import BadCredentials
from gpufleet.support.pasted import unquoted
from gpufleet.support.redaction import has_secret_form, never_show, shown, shown_path


def read_secret(reference: str) -> str:
    """The text behind `file:PATH`, `env:NAME` or `secret:NAME_OR_ARN`."""
    scheme, _, name = reference.partition(":")
    if scheme == "file":
        text = read_file(name, "credentials file")
    else:
        text = {"env": _from_environment, "secret": _from_secrets_manager}[scheme](name).strip()
    if not text:
        raise BadCredentials(f"{shown_reference(reference)} is empty")
    return never_show(text)


def shown_reference(reference: str) -> str:
    """A reference as an error may name it."""
    scheme, _, name = reference.partition(":")
    return f"{scheme}:{shown_path(name) if scheme == 'file' else shown(name)}"


def read_file(path: str | Path, what: str, folder: Path | None = None) -> str:
    """The text of a file that holds credentials. `what` names the file by the setting that points to it."""
    path = unquoted(str(path))
    if has_secret_form(path):
        raise BadCredentials(
            f"the path of the {what} is a key or a token, not a path",
            advice="Save it in a file, and give that file's path.",
        )
    file = (folder or Path()) / os.path.expanduser(path)  # noqa: PTH111 - `Path` raises for an unknown user.
    if re.match(r"\$\{?HOME\b|%USERPROFILE%", path):
        file = Path(os.path.expandvars(path))
    try:
        data = file.read_bytes()
        # Windows PowerShell's `>` writes UTF-16.
        encoding = "utf-16" if data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "utf-8-sig"
        return data.decode(encoding).replace("\r\n", "\n").strip()
    except OSError as error:
        raise BadCredentials(f"cannot read the {what} {shown_path(file)}: {error.strerror}") from None
    except ValueError:
        raise BadCredentials(f"the {what} {shown_path(file)} is not UTF-8 text") from None


def _from_environment(name: str) -> str:
    if name not in os.environ:
        raise BadCredentials(f"the environment variable {shown(name)} is not set")
    return os.environ[name]


def _from_secrets_manager(name: str) -> str:
    try:
        secret = own_client("secretsmanager", region_of(name)).get_secret_value(SecretId=name)
    except aws_errors() as error:
        raise BadCredentials(
            f"cannot read the secret {shown(name)}: {explain(error).replace(name, shown(name))}",
            advice="Create it in Secrets Manager and allow secretsmanager:GetSecretValue on it."
            if is_refusal(error)
            else None,
        ) from None
    if "SecretString" not in secret:
        raise BadCredentials(f"the secret {name} is binary", advice="Store it as text.")
    return str(secret["SecretString"])
