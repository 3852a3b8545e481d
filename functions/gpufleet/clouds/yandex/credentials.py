"""Finds a source's secret and tells what kind it is. A secret of another kind is never sent anywhere."""

import json
import os
import re
from dataclasses import dataclass, field

from gpufleet.clouds.yandex.source import KEY_FILE_VARIABLE, TOKEN_VARIABLE
from gpufleet.support.failures import BadCredentials
from gpufleet.support.redaction import never_show
from gpufleet.support.secrets import read_secret

NEEDED = (
    "Yandex Cloud needs a service account's authorized key (`yc iam key create --output key.json`) "
    "or an IAM token (`yc iam create-token`)."
)
_IAM_TOKEN = re.compile(r"t\d+\.[!-~]+")
_KEY_FIELDS = ("id", "service_account_id", "private_key")
_OTHER_KINDS = {
    r"\A(y\d_|AQAAAA)": "an OAuth token, which Yandex Cloud has retired",
    r"\AAQVN": "an API key",
    r"\b(AKIA|ASIA)[A-Z0-9]{16}\b|aws_access_key_id|AccessKeyId": "an AWS access key",
    r"\bYC[A-Z][\w-]{22}": "an S3-style static access key",
    r'\Aya29\.|"type"\s*:\s*"(\w+_account|authorized_user)"': "a Google Cloud credential",
    r"ocid1\.": "an OCI key",
    r"\A(-----BEGIN|PLEASE DO NOT REMOVE)": "a bare private key, without the JSON around it",
    r"\A\{": f"JSON that is broken or lacks one of {', '.join(_KEY_FIELDS)}",
}


@dataclass(frozen=True)
class AuthorizedKey:
    id: str
    service_account_id: str
    private_key: str = field(repr=False)


def local_secret() -> tuple[str, str]:
    """The text that the environment names right now, and where it is from."""
    if token := os.environ.get(TOKEN_VARIABLE, "").strip():
        return never_show(token), TOKEN_VARIABLE
    if place := os.environ.get(KEY_FILE_VARIABLE, "").strip():
        # Terraform lets this variable hold the key itself, which must not be quoted as a missing path.
        inline = place.startswith("{") or "PRIVATE KEY" in place
        return never_show(place) if inline else read_secret(f"file:{place}"), KEY_FILE_VARIABLE
    raise BadCredentials(
        f"neither {TOKEN_VARIABLE} nor {KEY_FILE_VARIABLE} is set",
        advice=f"Set one, or the source's `credentials`. {NEEDED}",
    )


def parse_secret(text: str, origin: str) -> AuthorizedKey | str:
    """An authorized key, or an IAM token."""
    if _IAM_TOKEN.fullmatch(text):
        return never_show(text)
    try:
        document = json.loads(text)
    except ValueError:
        document = None
    if isinstance(document, dict) and all(isinstance(document.get(name), str) for name in _KEY_FIELDS):
        never_show(document["private_key"])
        return AuthorizedKey(*(document[name] for name in _KEY_FIELDS))
    kinds = (kind for pattern, kind in _OTHER_KINDS.items() if re.search(pattern, text))
    raise BadCredentials(f"{origin} holds {next(kinds, 'neither a key nor an IAM token')}", advice=NEEDED)
