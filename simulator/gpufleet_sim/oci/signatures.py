"""The dummy API key, and OCI's check of a request's signature."""

import re
from base64 import b64decode
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from functools import cache
from hashlib import md5
from typing import Any

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from gpufleet_sim.http import Request
from gpufleet_sim.world import CANARY

_MUST_BE_SIGNED = {"date", "(request-target)", "host"}
_CLOCK_SKEW = timedelta(minutes=5)


class SessionKey:
    """The public half of a key that a client made for itself."""

    def __init__(self, encoded: str) -> None:
        self.public: Any = serialization.load_der_public_key(b64decode(encoded))


class ApiKey:
    def __init__(self) -> None:
        key = rsa.generate_private_key(65537, 2048)
        self.public = key.public_key()
        self.pass_phrase = CANARY
        self.pem = key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.BestAvailableEncryption(self.pass_phrase.encode()),
        ).decode()
        der = self.public.public_bytes(
            serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
        )
        self.fingerprint = md5(der, usedforsecurity=False).digest().hex(":")


@cache
def usual_key() -> ApiKey:
    """Made once per process, since that takes a tenth of a second."""
    return ApiKey()


def is_signed(request: Request, keys: dict[str, ApiKey | SessionKey]) -> bool:
    """Whether the request is recent, and signed by the key that its key id names."""
    fields = dict(re.findall(r'(\w+)="([^"]*)"', request.headers.get("Authorization", "")))
    key, names = keys.get(fields.get("keyId", "")), fields.get("headers", "").split()
    if key is None or fields.get("algorithm") != "rsa-sha256" or not _MUST_BE_SIGNED.issubset(names):
        return False
    target = f"{request.method.lower()} {request.target}"
    text = "\n".join(f"{n}: {target if n == '(request-target)' else request.headers[n]}" for n in names)
    try:
        signature = b64decode(fields.get("signature", ""))
        key.public.verify(signature, text.encode(), padding.PKCS1v15(), hashes.SHA256())
        return abs(datetime.now(UTC) - parsedate_to_datetime(request.headers["date"])) <= _CLOCK_SKEW
    except (InvalidSignature, ValueError):
        return False
