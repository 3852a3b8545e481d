import pytest

from gpufleet_sim.server import simulate
from tests.clouds.oci.watching import Watcher


@pytest.fixture
def server(world):
    with simulate("oci", world) as server:
        yield server


@pytest.fixture
def watcher(server):
    return Watcher(server)
