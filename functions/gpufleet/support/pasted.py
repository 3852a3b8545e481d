"""Undoes what copying, shells and CI systems do to a key or a path. No error quotes what was read."""

import json
import re
from base64 import b64decode
from contextlib import suppress
from typing import Any

from gpufleet.support.failures import BadCredentials
from gpufleet.support.redaction import never_show

_PEM = re.compile(r"(-----BEGIN [A-Z ]+-----)([\w\s+/=]+)(-----END [A-Z ]+-----)")


def unquoted(text: str) -> str:
    """`docker --env-file` and Windows' `set` keep the quotes that a shell would remove."""
    text = text.strip()
    return text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def unwrapped(secret: str) -> str:
    """A key or a token without the quotes, the `Bearer` or the base64 around it."""
    text = unquoted(secret).removeprefix("Bearer ")
    with suppress(ValueError):
        decoded = b64decode("".join(text.split()), validate=True).decode().strip()
        if decoded.startswith(("{", "[", "-----BEGIN")):
            return never_show(decoded)
    return text


def json_object(text: str, place: str) -> dict[str, Any]:
    """Real line breaks inside a key are accepted, since `echo` makes them out of `\\n`."""
    try:
        found = json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        # The parser's words come from a fixed list.
        fault = f"{error.msg.removesuffix(' at').lower()} at line {error.lineno}, column {error.colno}"
        raise BadCredentials(
            f"{place} is not valid JSON ({fault})",
            advice="Copy it again, whole; a shell or an editor may have changed its quotes.",
        ) from None
    if not isinstance(found, dict):
        raise BadCredentials(f"{place} is JSON, but not an object")
    return found


def mended_pem(key: str) -> str:
    """A PEM key whose line breaks have become `\\n` or spaces."""
    lines = key.replace("\\r", "").replace("\\n", "\n")
    return never_show(_PEM.sub(lambda pem: "\n".join([pem[1], *pem[2].split(), pem[3]]), lines))
