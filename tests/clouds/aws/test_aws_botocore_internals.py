"""One test for each undocumented part of botocore that gpufleet leans on, and an upgrade may change."""

import logging
import re

import pytest
from botocore.loaders import JSONFileLoader

from gpufleet.model.scope import Scope
from gpufleet.support.aws import aws_errors, own_client
from gpufleet_sim.http import Reply

OTHER = "444455556666"


def test_provide_client_params_and_the_signing_context_choose_each_requests_keys(server, connect):
    assert connect(server.secret_for(OTHER)).scopes() == [Scope("aws", OTHER, "us-east-1")]


def test_before_parse_hands_over_json_that_botocore_has_not_parsed(server, aws):
    summary = {"ClusterArn": "cluster/a", "CreationTime": 1700000000.5, "NewerThanTheModel": 1}
    server.canned["ListClusters"] = {"ClusterSummaries": [summary]}
    assert [listed.raw for listed in aws.list_clusters()] == [summary]


def test_before_parse_can_replace_the_body_so_that_botocore_parses_nothing(server, aws):
    # botocore's parser would raise on this time.
    server.canned["ListClusters"] = {"ClusterSummaries": [{"ClusterArn": "cluster/a", "CreationTime": "?"}]}
    assert len(aws.list_clusters()) == 1


def test_sessions_share_the_data_loader_so_that_a_model_is_read_once(connect, monkeypatch):
    connect().list_clusters()
    files, load = [], JSONFileLoader.load_file
    monkeypatch.setattr(
        JSONFileLoader, "load_file", lambda self, path: files.append(path) or load(self, path)
    )
    connect().list_clusters()
    assert files == []


def test_credential_providers_make_their_clients_through_the_session_subclass(
    server, connect, write_profiles, monkeypatch
):
    key = server.identities.issue("111122223333")
    write_profiles(
        f"[profile base]\naws_access_key_id = {key.id}\naws_secret_access_key = {key.secret}\n"
        f"[profile work]\nrole_arn = arn:aws:iam::{OTHER}:role/read\nsource_profile = base\n"
    )
    # A client that misses the source's endpoint arrives here, rather than at AWS.
    with type(server)(server.world) as elsewhere:
        monkeypatch.setenv("AWS_ENDPOINT_URL", elsewhere.endpoint)
        assert connect(None, profile="work").scopes() == [Scope("aws", OTHER, "us-east-1")]
    assert server.weather.calls["AssumeRole"] == 1


def test_request_created_and_needs_retry_log_every_attempt_of_an_own_client(server, monkeypatch, caplog):
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
    server.canned["ListClusters"] = Reply({}, 503)
    with caplog.at_level(logging.DEBUG, "gpufleet"), pytest.raises(aws_errors()):
        own_client("sagemaker").list_clusters()
    assert [re.sub(r"\d+ ms", "N ms", line) for line in caplog.messages] == [
        f"sagemaker ListClusters: HTTP 503 in N ms, attempt {attempt}" for attempt in (1, 2, 3)
    ]


def test_provide_client_params_gives_an_own_clients_log_the_objects_key(backplane, caplog):
    with caplog.at_level(logging.DEBUG, "gpufleet"), pytest.raises(aws_errors()):
        own_client("s3").get_object(Bucket="fleet", Key="heads/absent")
    assert caplog.messages[0].startswith("s3 GetObject heads/absent: HTTP 404")
