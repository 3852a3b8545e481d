"""Secrets in the shapes that people really paste. All are random bytes, and open nothing."""

import json
import random
import re
from base64 import b64encode
from string import ascii_letters, digits
from textwrap import fill

_random = random.Random(0)


def _token(length, others=""):
    return "".join(_random.choices(ascii_letters + digits + others, k=length))


_PEM = f"-----BEGIN PRIVATE KEY-----\n{fill(_token(256, '+/'), 64)}\n-----END PRIVATE KEY-----\n"
_KEY_FILE = json.dumps({"type": "service_account", "private_key": _PEM}, indent=2)

SECRETS = {
    "Google JSON": _KEY_FILE,
    "PEM key": _PEM,
    "base64 key file": b64encode(_KEY_FILE.encode()).decode(),
    "AWS secret key": f"{_token(13)}/{_token(12)}/{_token(13)}",
    "Google token": f"ya29.a0{_token(160, '-_')}",
    "Yandex token": f"t1.9euelZ{_token(90, '-_')}.{_token(86, '-_')}",
    "Slack URL": f"https://hooks.slack.com/services/T0123ABCD/B0456EFGH/{_token(24)}",
}


def leaks(secret, text):
    """Whether any 10 characters in a row of the secret's random parts are in the text, in any case."""
    runs, text = re.findall(r"[a-z0-9]{10,}", secret.lower()), text.lower()
    assert runs
    return any(run[start : start + 10] in text for run in runs for start in range(len(run) - 9))
