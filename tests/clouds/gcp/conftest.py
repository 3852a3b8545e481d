import pytest

from gpufleet.adapter.caller import Caller
from gpufleet.adapter.catalogue import Catalogue
from gpufleet.clouds.gcp import CLOUD
from gpufleet_sim.server import simulate


class Watcher:
    """Reads the simulator through the adapter, and remembers the last read as the core would."""

    def __init__(self, server, secret, **keys):
        table = {key: value for key, value in (server.source() | keys).items() if value is not None}
        self.source = CLOUD.source_model.model_validate(table)
        self.session = CLOUD.connect(self.source, secret)
        self.reads = []

    def scopes(self):
        self.caller = Caller(10, CLOUD.concurrency)
        return self.session.scopes(self.caller)

    def read_all(self):
        reader = self.session.reader(self.scopes()[0], self.caller, Catalogue("gcp"))
        self.reads = [reader.read_cluster(listed, self) for listed in reader.list_clusters()]
        return self.reads

    def read(self):
        [read] = self.read_all()
        return read

    def cluster(self, id):
        return next((read.cluster for read in self.reads if read.cluster.id == id), None)

    def group(self, id):
        return next((group for read in self.reads for group in read.groups if group.id == id), None)

    def nodes(self, cluster_id):
        return [node for read in self.reads for node in read.nodes if node.cluster_id == cluster_id]


@pytest.fixture
def google(world):
    with simulate("gcp", world) as server:
        yield server


@pytest.fixture
def watch(google):
    token = google.secret()
    return lambda secret=token, **keys: Watcher(google, secret, **keys)


@pytest.fixture
def watcher(watch):
    return watch()


@pytest.fixture
def train(world):
    return world.add_cluster("gcp", "train", 3)
