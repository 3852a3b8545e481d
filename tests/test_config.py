from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from gpufleet.clouds import cloud_named, cloud_names
from gpufleet.config import Config, load_config, parse_config
from gpufleet.config.deploy import DeploySettings
from gpufleet.config.subscription import Subscription
from gpufleet.errors import ConfigError
from gpufleet.support.times import parse_time
from tests.support.made_up_secrets import SECRETS, leaks

CLEAN = 'store = "data"\ninterval = "90s"\n\n[[source]]\ncloud = "aws"\nregions = ["us-east-1"]\n'


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "gpufleet.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(tmp_path / "gpufleet.toml")

    return load


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace('"aws"', '" AWS"').replace("us-east-1", "US-EAST-1"),
        CLEAN.replace('["us-east-1"]', '"us-east-1"'),
        CLEAN.replace("90s", "1 min 30 s"),
        CLEAN.replace('"data"', '"./data/"'),
    ],
)
def test_a_config_as_people_write_it_equals_the_clean_one(load, text):
    assert load(text).as_table() == load(CLEAN).as_table()


def test_paths_are_relative_to_the_file_or_to_home(load, tmp_path):
    config = load(CLEAN + 'credentials = "file:~/keys.json"')
    assert (config.store, config.sources[0].credentials) == (
        f"{tmp_path}/data",
        f"file:{Path.home()}/keys.json",
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("interval", "intreval"), "unknown key 'intreval'; did you mean 'interval'?"),
        (CLEAN.replace("regions", "region"), "source[1]: unknown key 'region'; did you mean 'regions'?"),
        (CLEAN.replace("us-east-1", "us-eats-1"), "us-east-1"),
        (CLEAN.replace('"aws"', '"google"'), "did you mean 'gcp'?"),
        (CLEAN.replace('"90s"', "5"), "interval: 5 is not a duration"),
        (CLEAN.replace("[[source]]", "[source]"), "write [[source]]"),
        (CLEAN + 'bus = "gpufleet"', "move it above the first table"),
        (
            CLEAN + 'endpoint = "http://example.com"',
            "source[1].endpoint: http:// is accepted for loopback only",
        ),
        (CLEAN + 'credentials = "AKIAHUNTER2"', "secret:NAME, file:PATH or env:NAME"),
        (CLEAN.replace('"data"', '"s3:/bucket"'), "neither a folder nor an S3 URL"),
        (CLEAN.replace('"data"', r'"C:\Users\data"'), "single quotes"),
        (CLEAN.replace(" = ", "\xa0= "), "no-break space"),
        (CLEAN.replace('"data"', "\u201cdata\u201d"), "curly quotes"),
        ("```toml\n" + CLEAN + "```", "Markdown"),
        (CLEAN + '[[subscription]]\nname = "twin"\nsqs = "q"\n' * 2, "2 subscriptions are named 'twin'"),
        (CLEAN.encode("utf-16"), "save it as UTF-8"),
        ("#" * 2_000_000, "limit"),
    ],
    ids=lambda value: str(value)[-25:],
)
def test_a_bad_config_names_the_file_and_the_cause(load, tmp_path, text, message):
    with pytest.raises(ConfigError) as error:
        load(text)
    assert str(error.value).startswith(f"{tmp_path}/gpufleet.toml: ")
    assert message in str(error.value) and "HUNTER2" not in str(error.value)


def tables_with(value):
    """A config for every key of every table, with the value in that key; and some with it as a key."""

    def each_key(model):
        keys = (field.alias or name for name, field in model.model_fields.items() if field.repr)
        return [*({key: value} for key in keys), {value: 1}]

    yield from each_key(Config)
    yield from ({"deploy": table} for table in each_key(DeploySettings))
    yield from ({"subscription": [{"name": "ops", "sqs": "ops"} | table]} for table in each_key(Subscription))
    yield from ({"subscription": [{"name": "ops", key: f"secret:{value}"}]} for key in ("slack", "webhook"))
    yield from ({"machine_types": {value: entry}} for entry in ({"gpu_count": 8}, {"gpu_count": "many"}))
    for cloud in map(cloud_named, cloud_names()):
        for table in each_key(cloud.source_model):
            yield {"source": [{"cloud": cloud.name, **cloud.example, **table}]}


@pytest.mark.parametrize("kind", SECRETS)
def test_a_secret_pasted_into_any_key_is_refused_unquoted(kind, tmp_path):
    for table in tables_with(SECRETS[kind]):
        with pytest.raises(ConfigError) as error:
            parse_config(table, tmp_path)
        assert not leaks(SECRETS[kind], str(error.value)), table
        assert error.value.__context__ is None


@pytest.mark.parametrize(
    "url", ["s3://me:hunter2@bucket/fleet", "https://me:hunter2/x@host", "s3://hunter2@b"]
)
def test_a_store_url_with_a_password_is_refused_unquoted(load, url):
    with pytest.raises(ConfigError, match="store: must not hold a password") as error:
        load(f'store = "{url}"')
    assert "hunter2" not in str(error.value)


def test_values_that_only_resemble_secrets_are_accepted_and_hide_no_other_error(load):
    external_id = SECRETS["AWS secret key"]
    text = CLEAN + f'accounts = "111122223333"\nrole = "t1.reader"\nexternal_id = "{external_id}"\n'
    text += 'credentials = "secret:FleetKeyA720EF05-xYz12AbCdEf3"\n'
    assert load(text).sources[0].external_id == external_id
    with pytest.raises(ConfigError, match="did you mean 'profile'"):
        load(text + 'profle = "dev"')


NOW = datetime(2027, 1, 9, 3, 12, tzinfo=UTC)


@pytest.mark.parametrize(
    "typed",
    [
        "2027-01-02 03:12",
        "2027-01-02T03:12:00Z",
        "2027-01-02 3:12 UTC",
        "2027-01-02 05:12 +02:00",
        "7d",
        "1 week ago",
    ],
)
def test_times_as_people_type_them(typed):
    assert parse_time(typed, NOW) == NOW - timedelta(days=7)
