"""Tokens that something else on this machine issues: a vendor's CLI, or the VM's metadata service."""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Mapping

from gpufleet.support.failures import BadCredentials, Malformed, error_for_status
from gpufleet.support.http import Http
from gpufleet.support.redaction import never_show

TOKEN = re.compile(r"[A-Za-z0-9._~+/=-]+")
# A CLI does not say when its token ends, but replaces one that has less than about this long left.
_CLI_TOKEN_SECONDS = 240
_VM_TIMEOUT_SECONDS = 3


def token_from_cli(
    command: list[str], timeout: float, variables: Mapping[str, str] | None = None
) -> tuple[str, float]:
    """The token that the command prints, and its seconds. Nothing else that it prints is shown."""
    advice = f"Run `{' '.join(command)}` to see why, and sign in again."
    token = output_of(command, timeout, variables, advice).strip().rpartition("\n")[2]
    if not TOKEN.fullmatch(token):
        raise BadCredentials(f"`{command[0]}` gave no token (exit code 0)", advice=advice)
    return never_show(token), _CLI_TOKEN_SECONDS


def output_of(command: list[str], timeout: float, variables: Mapping[str, str] | None, advice: str) -> str:
    """What a command that signs in prints. It can ask nothing, and no error quotes its output."""
    program = shutil.which(command[0])
    if not program:
        raise BadCredentials(f"this login needs `{command[0]}`, which is not on the PATH")
    try:
        ran = subprocess.run(
            [program, *command[1:]],
            env={**os.environ, **(variables or {})},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=timeout,
        )
    except (subprocess.TimeoutExpired, OSError) as error:
        raise BadCredentials(
            f"`{command[0]}` gave no token ({type(error).__name__})", advice=advice
        ) from None
    if ran.returncode:
        raise BadCredentials(f"`{command[0]}` gave no token (exit code {ran.returncode})", advice=advice)
    return ran.stdout.decode(errors="replace")


def token_from_vm(host: str, timeout: float) -> tuple[str, float]:
    """The token of the VM's service account, and its seconds. Google and Yandex share this protocol."""
    advice = '`credentials = "vm"` works only on a VM of that cloud with a service account attached.'
    reply = Http().send(
        "GET",
        f"http://{host}/computeMetadata/v1/instance/service-accounts/default/token",
        headers={"Metadata-Flavor": "Google"},
        timeout=min(timeout, _VM_TIMEOUT_SECONDS),
        peer="the metadata service",
        advice=advice,
    )
    if reply.status != 200:
        refused = dict.fromkeys(range(400, 405), lambda cause: BadCredentials(cause, advice=advice))
        raise error_for_status(reply.status, f"the metadata service answered HTTP {reply.status}", refused)
    try:
        found = json.loads(reply.data)
        return never_show(found["access_token"]), float(found["expires_in"])
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Malformed("the metadata service's reply has no token", advice=advice) from None
