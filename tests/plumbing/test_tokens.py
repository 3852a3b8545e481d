import threading
import time
from itertools import count

import pytest

from gpufleet.support.failures import BadCredentials, OutOfTime
from gpufleet.support.threads import run_each
from gpufleet.support.tokens import TokenCache


def issuer(lifetime=3600, delay=0):
    """Its tokens are 1, 2, 3 and so on."""
    numbers = count(1)

    def issue():
        time.sleep(delay)
        return next(numbers), lifetime

    return issue


@pytest.mark.parametrize(
    ("lifetime", "age", "token"), [(1000, 749, 1), (1000, 750, 2), (43200, 3599, 1), (43200, 3600, 2)]
)
def test_a_token_is_renewed_at_three_quarters_of_its_life_or_after_an_hour(monkeypatch, lifetime, age, token):
    cache, issue = TokenCache(), issuer(lifetime)
    monkeypatch.setattr(time, "time", lambda: 0)
    assert cache.get(issue, 5) == 1
    monkeypatch.setattr(time, "time", lambda: age)
    assert cache.get(issue, 5) == token


def test_threads_share_one_request():
    cache, issue = TokenCache(), issuer(delay=0.05)
    assert run_each(lambda _: cache.get(issue, 5), range(16)) == [1] * 16


def test_another_identity_gets_another_token():
    cache, issue = TokenCache(), issuer()
    assert [cache.get(issue, 5, identity) for identity in "aab"] == [1, 1, 2]


@pytest.mark.parametrize(("refused", "token"), [(1, 2), ("an older one", 1)])
def test_only_the_refused_token_is_dropped(refused, token):
    cache, issue = TokenCache(), issuer()
    cache.get(issue, 5)
    cache.drop(refused)
    assert cache.get(issue, 5) == token


def test_neither_a_failure_nor_a_hanging_request_is_kept():
    def refuse():
        raise BadCredentials("refused")

    cache, release = TokenCache(), threading.Event()
    with pytest.raises(BadCredentials):
        cache.get(refuse, 5)
    with pytest.raises(OutOfTime):
        cache.get(lambda: (release.wait(), 3600), 0.01)
    assert cache.get(issuer(), 5) == 1
    release.set()
