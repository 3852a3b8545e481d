"""Tells a certificate that was refused from a network that is down."""

import os
import re

from gpufleet.support.failures import Unavailable

# Each library wraps the TLS error in its own way, but all keep OpenSSL's words.
_REFUSED = re.compile("CERTIFICATE_VERIFY_FAILED|verification check failed", re.IGNORECASE)
_OTHER_HOST = re.compile("(hostname|address) mismatch|doesn't match|verification check failed", re.IGNORECASE)
_OUT_OF_DATE = re.compile("certificate (has expired|is not yet valid)")
_NO_BUNDLE = re.compile(r"suitable TLS CA certificate bundle|NO_CERTIFICATE_OR_CRL_FOUND|SSL.*\[Errno \d+\]")


class BadCertificate(Unavailable):
    """Not worth a retry."""


def first_set(*variables: str) -> str:
    """The variable that is in effect, given in order of precedence; if none is set, the last."""
    return next(filter(os.environ.get, variables), variables[-1])


def certificate_error(error: object, peer: str, setting: str) -> BadCertificate | None:
    """None if the error is about something else. `setting` is what names the trusted authorities."""
    text = str(error)
    if _OTHER_HOST.search(text):
        return BadCertificate(
            f"{peer} showed a certificate that is for another host", advice="Check the address and any proxy."
        )
    if dated := _OUT_OF_DATE.search(text):
        return BadCertificate(
            f"{peer} showed a certificate that {dated[1]}", advice="Check this machine's clock and any proxy."
        )
    if _REFUSED.search(text):
        return BadCertificate(
            f"{peer} showed a certificate that is not trusted",
            advice=f"Set {setting} to a PEM file that holds its authority's certificate.",
        )
    return no_bundle(setting) if _NO_BUNDLE.search(text) else None


def no_bundle(setting: str) -> BadCertificate:
    return BadCertificate(
        f"{setting} does not name a readable PEM file of certificates", advice="Correct it, or unset it."
    )
