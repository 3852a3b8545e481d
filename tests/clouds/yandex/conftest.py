import pytest

from gpufleet.adapter.caller import Caller
from gpufleet.adapter.catalogue import Catalogue
from gpufleet.adapter.last_known import Known
from gpufleet.clouds.yandex import CLOUD
from gpufleet_sim.server import simulate

NOTHING_KNOWN = Known({})


@pytest.fixture
def server(world, home):
    with simulate("yandex", world) as running:
        yield running


@pytest.fixture
def connect(server):
    """A session on the simulator. `secret=None` leaves it to the local convention."""

    def connect(secret=..., **keys):
        source = CLOUD.source_model.model_validate(server.source() | keys)
        return CLOUD.connect(source, server.secret() if secret is ... else secret)

    return connect


@pytest.fixture
def read(connect):
    """Every cluster of a session's first scope."""

    def read(session=None, known=NOTHING_KNOWN, seconds=20):
        session, caller = session or connect(), Caller(seconds)
        reader = session.reader(session.scopes(caller)[0], caller, Catalogue("yandex"))
        return caller.map(lambda listed: reader.read_cluster(listed, known), reader.list_clusters())

    return read
