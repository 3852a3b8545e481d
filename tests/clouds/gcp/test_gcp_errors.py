"""Incomplete and failed replies. These bodies are synthetic; recorded ones are in test_gcp_captures."""

import pytest

from gpufleet.adapter.catalogue import Catalogue
from gpufleet.support.failures import BadCredentials, Denied, Malformed, Unavailable
from gpufleet_sim.http import Reply


@pytest.mark.parametrize(
    ("call", "reply", "error"),
    [
        ("ListClusters", Reply({"unreachable": ["us-central1"]}), Unavailable),
        ("ListInstances", Reply({"items": [], "warning": {"code": "UNREACHABLE"}}), Unavailable),
        ("ListInstances", Reply({"warning": {"code": "PARTIAL_SUCCESS"}}), Unavailable),
        ("ListClusters", Reply(b""), Malformed),
        ("ListClusters", Reply([]), Malformed),
        ("ListClusters", Reply({"status": "ok"}), Malformed),
        ("ListClusters", Reply({"clusters": {}}), Malformed),
        ("ListClusters", Reply({"clusters": [{}]}), Malformed),
        ("ListInstances", Reply({"items": {"zones/us-central1-a": {}}}), Malformed),
        ("ListClusters", Reply(b"", 302, {"Location": "/v3/projects"}), Malformed),
        ("ListClusters", Reply(b"<html>Not found</html>", 404), Denied),
        ("ListInstances", Reply({"error": {"code": 404, "message": "No such project"}}, 404), Denied),
    ],
)
def test_a_reply_that_proves_nothing_is_an_error_not_an_empty_listing(
    google, watcher, train, call, reply, error
):
    google.replies[call] = reply
    with pytest.raises(error) as raised:
        watcher.read_all()
    assert raised.value.operation == call
    assert "html" not in str(raised.value)


@pytest.mark.parametrize("body", [{}, {"warning": {"code": "NO_RESULTS_ON_PAGE"}}])
def test_an_object_with_no_list_is_an_empty_listing(google, watcher, train, body):
    google.replies["ListInstances"] = Reply(body)
    assert watcher.read().nodes == []


def test_compute_engines_403_for_rate_limits_is_retried_and_its_denial_is_not(google, watcher, train):
    google.weather.inject("throttled", "ListInstances", times=1)
    assert len(watcher.read().nodes) == 3
    assert google.weather.calls["ListInstances"] == 3  # A cluster's zone is listed in two parts.
    google.weather.inject("denied", "ListInstances", times=1)
    with pytest.raises(Denied, match=r"Grant `compute\.instances\.list`"):
        watcher.read()


def test_a_disabled_api_is_an_error_that_says_where_to_enable_it(google, watcher, train):
    google.disabled["simulated-project"] = "simulated-project"
    with pytest.raises(Denied, match=r"Enable hypercomputecluster\.googleapis\.com in project \d+"):
        watcher.read()


def test_a_failing_zone_costs_only_its_own_clusters(world, google, watcher, train):
    world.add_cluster("gcp", "other", 2)
    google.weather.inject("denied", "ListInstances", cluster="train")
    reader = watcher.session.reader(watcher.scopes()[0], watcher.caller, Catalogue("gcp"))
    broken, sound = reader.list_clusters()
    with pytest.raises(Denied):
        reader.read_cluster(broken, watcher)
    assert len(reader.read_cluster(sound, watcher).nodes) == 2


def test_a_token_that_google_echoes_is_not_shown(google, watcher):
    google.replies["ListClusters"] = Reply({"error": {"message": f"Bad token {google.secret()}"}}, 401)
    with pytest.raises(BadCredentials, match=r"Bad token \[redacted\]"):
        watcher.read_all()
