"""One contract for a folder, for moto's S3 and for the simulator's."""

import traceback

import boto3
import pytest
from moto.server import ThreadedMotoServer

from gpufleet.errors import StoreError
from gpufleet.store.objects import open_objects
from gpufleet.support.threads import run_each
from gpufleet_sim.world import CANARY


@pytest.fixture(scope="module")
def moto_endpoint():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture(params=["folder", "moto", "simulator"])
def objects(request, tmp_path, monkeypatch):
    if request.param == "folder":
        return open_objects(str(tmp_path))
    if request.param == "moto":
        monkeypatch.setenv("AWS_ENDPOINT_URL", request.getfixturevalue("moto_endpoint"))
        boto3.Session().client("s3").create_bucket(Bucket="fleet-bucket")
    else:
        request.getfixturevalue("backplane")
    return open_objects(f"s3://fleet-bucket/{tmp_path.name}")


def test_a_swap_needs_the_current_version(objects):
    assert objects.get("a/head") is None
    assert objects.swap("a/head", b"0", '"absent"') is None
    first = objects.swap("a/head", b"1", None)
    assert objects.swap("a/head", b"2", None) is None
    second = objects.swap("a/head", b"3", first)
    assert objects.swap("a/head", b"4", first) is None
    assert objects.get("a/head") == (b"3", second)


def test_entries_are_in_key_order_between_their_bounds(objects):
    for key in ("a/3", "a/1", "a/2/x", "a/4", "ab/1"):
        objects.put(key, b"..")
    objects.delete(["a/4", "a/never"])
    assert [(entry.key, entry.size) for entry in objects.entries("a/")] == [
        ("a/1", 2),
        ("a/2/x", 2),
        ("a/3", 2),
    ]
    assert [entry.key for entry in objects.entries("a/", "a/1", "a/3")] == ["a/2/x"]
    assert objects.entries("none/") == []


def test_of_many_writers_to_a_folder_one_wins(tmp_path):
    version = open_objects(str(tmp_path)).swap("head", b"", None)
    outcomes = run_each(lambda n: open_objects(str(tmp_path)).swap("head", b"%d" % n, version), range(16))
    assert sum(outcome is not None for outcome in outcomes) == 1


def test_a_missing_bucket_is_not_a_missing_key(backplane):
    with pytest.raises(StoreError, match="Create the bucket"):
        open_objects("s3://mistyped").get("head")


def test_s3_is_opened_on_first_use_and_its_errors_do_not_quote_boto3(backplane, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", CANARY)
    objects = open_objects("s3://fleet-bucket")
    with pytest.raises(StoreError, match=r"cannot open s3://fleet-bucket/: the AWS profile") as error:
        objects.get("head")
    assert CANARY not in "".join(traceback.format_exception(error.value))
