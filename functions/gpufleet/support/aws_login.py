"""A botocore session that finds the identity and the region that the AWS CLI would."""

import os
import sys
import threading
import time
from collections import ChainMap
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import Any

import botocore.session
from botocore import exceptions
from botocore.utils import JSONFileCache

from gpufleet.support.deadlines import remaining
from gpufleet.support.failures import OutOfTime
from gpufleet.support.threads import result_within, start

_SECONDS_TO_TYPE = 120
# A code that was refused is not asked for again by each scope of the same sync.
_SECONDS_BETWEEN_PROMPTS = 60
_asking = threading.Lock()
_with_mfa: dict[str, "_MfaCredentials"] = {}


class NoMfaCode(exceptions.BotoCoreError):
    fmt = (
        "the AWS profile needs an MFA code, and none was typed. Run this in a terminal, "
        "or first run `aws sts get-caller-identity` in one"
    )


class LoginSession(botocore.session.Session):
    def __init__(self, profile: str | None = None) -> None:
        # botocore alone ignores AWS_REGION.
        variables = list(filter(os.environ.get, ("AWS_REGION", "AWS_DEFAULT_REGION")))
        super().__init__({"region": ("region", variables, None, None)}, profile=profile)

    def get_credentials(self) -> Any:
        """All the sessions of a profile that needs MFA share their credentials, and so one prompt."""
        found = super().get_credentials()
        if found is None or found.method != "assume-role":
            return found
        chain = self._profile_chain()
        if not any("mfa_serial" in profile for profile in chain):
            return found
        return _with_mfa.setdefault(repr(chain), _MfaCredentials(self._load_with_mfa, found))

    def _profile_chain(self) -> list[dict[str, Any]]:
        profiles, names = self.full_config["profiles"], [self.profile or "default"]
        while (source := profiles[names[-1]].get("source_profile")) in profiles and source not in names:
            names.append(source)
        return [profiles[name] for name in names]

    def _load_with_mfa(self) -> Any:
        provider = self.get_component("credential_provider").get_provider("assume-role")
        provider._prompter = _ask_for_code
        # The CLI's cached sign-in is read, and ours stays in memory.
        cached: Any = JSONFileCache(os.path.expanduser("~/.aws/cli/cache"))  # noqa: PTH111
        provider.cache = ChainMap({}, cached)
        provider._visited_profiles = [self.profile or "default"]  # Or a second load looks like a loop.
        return provider.load()


class _MfaCredentials:
    """Asks once, and again when the role's session ends, where botocore's own credentials give up."""

    def __init__(self, load: Callable[[], Any], unused: Any) -> None:
        self._load, self._current, self._is_loaded = load, unused, False
        self._failure: tuple[float, Exception | None] = (-inf, None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._current, name)

    def get_frozen_credentials(self) -> Any:
        with _asking:
            if self._is_loaded:
                with suppress(exceptions.RefreshWithMFAUnsupportedError):
                    return self._current.get_frozen_credentials()
            failed_at, failure = self._failure
            if failure and time.monotonic() - failed_at < _SECONDS_BETWEEN_PROMPTS:
                raise failure
            try:
                fresh = self._load()
                frozen = fresh.get_frozen_credentials()
            except Exception as error:
                self._failure = time.monotonic(), error
                raise
            self._current, self._is_loaded = fresh, True
            return frozen


def _ask_for_code(prompt: str) -> str:
    """`getpass` would outwait the deadline, and leave the terminal mute if the run ended meanwhile."""

    def read_line() -> bytes:
        # A buffered read that is still waiting would crash the interpreter's exit.
        with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as keyboard:
            return keyboard.readline()

    print(prompt, end="", file=sys.stderr, flush=True)
    with suppress(OutOfTime, OSError, ValueError, AttributeError):
        if code := result_within(start(read_line), min(_SECONDS_TO_TYPE, remaining() * 0.9)).split():
            return b"".join(code).decode()
    print(file=sys.stderr)
    raise NoMfaCode
