import gc
import os
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest

from gpufleet_sim.backplane import Backplane
from gpufleet_sim.environment import seal_this_process
from gpufleet_sim.server import simulate
from gpufleet_sim.world import World
from tests.support.harness import Harness

# Package installers that tests start still need the machine's proxy settings.
OUTER_ENVIRONMENT = dict(os.environ)
seal_this_process()
# A shell that starts the tests in the background ignores Ctrl-C, and some of them end a loop with it.
signal.signal(signal.SIGINT, signal.default_int_handler)
gc.set_threshold(100_000)  # As the command line does. Each collection would walk every SDK that is loaded.


@pytest.fixture(scope="session")
def installer_environment():
    return dict(OUTER_ENVIRONMENT)


@pytest.fixture
def home(tmp_path_factory, monkeypatch):
    """An empty home folder. No variable moves `yc`'s profiles or the AWS CLI's cache, so this must."""
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("HOME", str(folder))
    return folder


@pytest.fixture
def world():
    return World(seed=1)


@pytest.fixture
def harness_for(world, tmp_path):
    """`harness_for("aws", "oci", interval="1m")` starts those clouds and configures a fleet on them."""
    with ExitStack() as servers:
        yield lambda *clouds, **settings: Harness(
            tmp_path, *(servers.enter_context(simulate(cloud, world)) for cloud in clouds), **settings
        )


@pytest.fixture
def backplane(world, monkeypatch):
    """S3, EventBridge and Secrets Manager, where boto3 will find them."""
    with Backplane(world.clock) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        yield server


def folder_named_by(variable):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} names no folder")
    return Path(os.environ[variable])


@pytest.fixture(scope="session")
def captures():
    """Recorded replies of the real clouds, one subfolder each."""
    return folder_named_by("GPUFLEET_CAPTURES")


@pytest.fixture(scope="session")
def api_pages():
    return folder_named_by("GPUFLEET_API_PAGES")
