"""The nearest thing to Athena: Trino, on the template's Glue definitions and the compactor's objects."""

from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import boto3
import pytest
from moto.server import ThreadedMotoServer

from gpufleet.support.times import midnight
from gpufleet_sim.server import simulate
from gpufleet_sim.world import World
from tests.athena import past
from tests.athena.trino_server import INSTALLED, trino_server
from tests.infra.synth import synth
from tests.support.harness import Harness

BUCKET = "fleet-bucket"
SETTINGS = {
    "store": f"s3://{BUCKET}/fleet",
    "retention": "5d",  # keeps the projected days few: each costs a request to the emulator
    "timezone": "Asia/Kolkata",
    "owner_labels": ["Team"],
    "owners": {"platform": "research"},
    "rate": [
        {"gpu_model": "H100", "per_gpu_hour": 2.7183, "since": f"{datetime.now(UTC) - timedelta(days=2):%F}"},
        {"gpu_model": "H100", "per_gpu_hour": 2.5},
        {"gpu_model": "B200", "cloud": "gcp", "per_gpu_hour": 4},
    ],
}


@pytest.fixture(scope="session")
def aws():
    """The endpoint of an emulated S3 and Glue."""
    if not (INSTALLED / "installed").exists():
        pytest.fail("Trino is not installed; run `make test-athena`.", pytrace=False)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        patch.setenv("AWS_ENDPOINT_URL", endpoint)
        boto3.client("s3").create_bucket(Bucket=BUCKET)
        yield endpoint
    server.stop()


@pytest.fixture(scope="session")
def start():
    """Projection ends at the real today, so the history lies just before it. 21:00 puts midnight early."""
    return midnight(datetime.now(UTC).date()) - timedelta(days=3, hours=3)


@pytest.fixture(scope="session")
def fleet(aws, start, tmp_path_factory):
    world = World(seed=3, now=start)
    with ExitStack() as stack:
        servers = [stack.enter_context(simulate(cloud, world)) for cloud in past.CLOUDS]
        harness = Harness(tmp_path_factory.mktemp("fleet"), *servers, interval=past.INTERVAL, **SETTINGS)
        past.live_through(harness)
    return harness.fleet


@pytest.fixture(scope="session")
def athena(aws, fleet, tmp_path_factory):
    """Runs a query, and gives rows as `Fleet.sql` does."""
    stack, glue = synth(tmp_path_factory.mktemp("stack"), **SETTINGS), boto3.client("glue")
    database = stack.one("AWS::Glue::Database")["DatabaseInput"]
    glue.create_database(DatabaseInput=database)
    for table in stack.all("AWS::Glue::Table").values():
        glue.create_table(DatabaseName=database["Name"], TableInput=table["TableInput"])

    def run(sql):
        cursor = connection.cursor()
        rows = cursor.execute(sql).fetchall()
        names = [column.name for column in cursor.description]
        return [dict(zip(names, map(plain, row), strict=True)) for row in rows]

    with trino_server(tmp_path_factory.mktemp("trino"), aws, database["Name"]) as connection:
        yield run


def plain(value):
    if isinstance(value, Decimal):
        return float(value)
    return value.replace(tzinfo=UTC) if isinstance(value, datetime) else value
