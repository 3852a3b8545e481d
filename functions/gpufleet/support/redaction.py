"""Keeps secrets out of errors and logs.

A value that names a credential may be the credential itself, pasted in the wrong place, so it enters a
message only through `shown` or `shown_path`. Every error's whole text then passes through `redact`, in case
a server repeats a token that it was sent.
"""

import os
import re
import threading
from collections import deque
from pathlib import Path

HIDDEN = "[redacted]"

_MIN_SECRET_LENGTH = 8
# This is bounded because a long-lived process gets a new token every hour.
_secrets: deque[str] = deque(maxlen=4096)
_lock = threading.Lock()

_NAME = re.compile(r"[\w ./\\:@~!+-]{1,200}")
_WORD = re.compile(r"\w{1,6}|\d{1,12}|([A-Z]{1,16}|[A-Z]?[a-z]{1,20}([A-Z][a-z]{2,16})*)\d{0,4}")
_SECRET_FORMS = re.compile(
    r"""
    -----BEGIN                                    # a PEM key
    | \A\s*\{\s*["'\\]                            # JSON
    | \A\s*(eyJ|ewo[gJ]|ew0K|LS0tLS1|UExFQVNF)    # a JWT, or a key file in base64
    | \A\s*(ya29\.|1//|GOCSPX-)                   # Google's tokens
    | \A\s*(t\d\.|y\d_)[\w.-]{16}                 # Yandex's tokens, but not a name such as t2.micro
    | ://[^/\s]*:\S*@                             # a URL with a password
    | hooks\.slack\.com/
    """,
    re.VERBOSE,
)
_PRIVATE_KEY = re.compile(r"-----BEGIN.*?(-----END[ A-Z]*-----|\Z)", re.DOTALL)


def never_show(secret: str) -> str:
    """Register a token, key or password, and hand it back."""
    with _lock:
        for line in map(str.strip, secret.splitlines()):
            # A kubeconfig has lines such as `clusters:`, which an error may well have too.
            if len(line) >= _MIN_SECRET_LENGTH and not re.fullmatch(r"[a-z -]+:", line):
                if line in _secrets:
                    _secrets.remove(line)
                _secrets.append(line)
    return secret


def redact(text: str) -> str:
    """The text without registered secrets, private keys, or words that look like random tokens."""
    with _lock:
        for secret in sorted(_secrets, key=len, reverse=True):
            text = text.replace(secret, HIDDEN)
    text = _PRIVATE_KEY.sub(HIDDEN, text)
    return re.sub(r"[\w.:/+=-]{16,}", lambda word: HIDDEN if _is_random(word[0]) else word[0], text)


def has_secret_form(value: str) -> bool:
    """Whether it is certainly a key, a token or a URL with a password, and so cannot be a name."""
    return bool(_SECRET_FORMS.search(value)) or _is_aws_secret_key(value.strip())


def looks_secret(value: str) -> bool:
    return has_secret_form(value) or redact(value) != value


def shown(name: str) -> str:
    """The name of a variable, secret or profile, if it is plainly made of words and numbers."""
    words = re.findall(r"[A-Za-z0-9]+", name)
    is_plain = _NAME.fullmatch(name) and "://" not in name and all(map(_WORD.fullmatch, words))
    return name if is_plain and not looks_secret(name) else HIDDEN


def shown_path(path: str | Path) -> str:
    """The part of a path that exists, which proves it no secret, and the rest if it is a plain file name."""
    whole = Path(path)
    # Unlike `Path.exists`, this takes a name that is too long for a file.
    found = next((part for part in (whole, *whole.parents) if os.path.exists(part)), Path())  # noqa: PTH110
    rest = str(whole.relative_to(found)) if whole.is_relative_to(found) else str(whole)
    is_file_name = whole.suffix or rest == rest.lower()
    return str(found / (shown(rest) if is_file_name else HIDDEN)) if found != whole else str(whole)


def _is_aws_secret_key(word: str) -> bool:
    """Such a key has no prefix: it is 40 characters of base64, of which about 16 are capitals."""
    if not re.fullmatch(r"[A-Za-z0-9+/]{40}", word):
        return False
    is_made_of_words = all(map(_WORD.fullmatch, word.split("/")))
    return sum(map(str.isupper, word)) >= 8 and word != word.upper() and not is_made_of_words


def _is_random(word: str) -> bool:
    """Random text switches between capitals, small letters and digits far more often than a name does."""
    if word.startswith("arn:"):  # CloudFormation gives roles random names, and a denial must name the role.
        return False
    return _is_aws_secret_key(word.rstrip(".:")) or any(
        run != run.lower() != run.upper() != run
        and len(re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", run)) > 0.35 * len(run)
        for run in re.findall(r"[A-Za-z0-9]{16,}", word)
    )
