import random
from base64 import b64encode

import pytest

from gpufleet.support.redaction import (
    HIDDEN,
    has_secret_form,
    looks_secret,
    never_show,
    redact,
    shown,
    shown_path,
)
from tests.support.made_up_secrets import SECRETS, leaks


@pytest.mark.parametrize("kind", SECRETS)
def test_a_secret_is_recognised_and_shown_by_nothing(kind, tmp_path):
    secret = SECRETS[kind]
    assert has_secret_form(secret) and looks_secret(secret)
    assert shown(secret) == HIDDEN
    assert not leaks(secret, shown_path(secret) + shown_path(tmp_path / secret))
    assert not leaks(secret, redact(f"cannot open {secret!r}, nor {secret}."))


def test_nearly_every_aws_secret_key_is_recognised_and_none_is_shown():
    source = random.Random(1)
    keys = [b64encode(source.randbytes(30)).decode() for _ in range(2000)]
    assert sum(map(has_secret_form, keys)) >= 1990
    assert {shown(key) for key in keys} == {HIDDEN}


@pytest.mark.parametrize(
    "name",
    [
        "default",
        "GOOGLE_APPLICATION_CREDENTIALS",
        "gpufleet/oci-prod2",
        "t2.micro",
        "reader@my-project.iam.gserviceaccount.com",
        "ProdGpuFleetGcpServiceAccountKeyForTeam1",
        "arn:aws:secretsmanager:us-east-1:111122223333:secret:gpufleet/gcp-XyZ789",
    ],
)
def test_a_name_is_shown(name):
    assert (shown(name), looks_secret(name)) == (name, False)


@pytest.mark.parametrize(
    "text",
    [
        "i-0348fc209128b2f33",
        "ocid1.compartment.oc1..aaaaaaaa3x7kq2m5zv4w6yb7c2d5e6f7g2h3j4k5l6m7n2p3q4r5s6t7u",
        "arn:aws:iam::111122223333:role/gpufleet-AwsSyncRole1A2B3C4D-x9Yz8Wv7Ut6S",
        "sagemaker:DescribeClusterNode is not allowed: AccessDeniedException",
    ],
)
def test_ids_and_ordinary_errors_are_kept(text):
    assert redact(text) == text


def test_each_line_of_a_registered_secret_is_hidden_unless_it_is_short():
    never_show("plain words, first\nplain words, second\n}")
    assert redact("{plain words, second}") == f"{{{HIDDEN}}}"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("Ab3dEf9h", "Ab3dEf9h"),
        ("keys/missing.json", "keys/missing.json"),
        ("Ab3dEf9h/Zx8cVb2n", f"Ab3dEf9h/{HIDDEN}"),
    ],
)
def test_a_path_is_shown_as_far_as_it_exists_or_is_plain(tmp_path, given, expected):
    (tmp_path / "Ab3dEf9h").mkdir()
    assert shown_path(tmp_path / given) == str(tmp_path / expected)
