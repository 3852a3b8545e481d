from urllib.parse import parse_qsl

import pytest

from gpufleet.adapter.caller import Caller
from gpufleet.adapter.catalogue import Catalogue
from gpufleet.clouds.aws import CLOUD
from gpufleet.model.scope import Scope
from gpufleet_sim.aws import SERVER
from gpufleet_sim.http import Reply


class CannedServer(SERVER):
    """The simulator, except for the calls that a test answers itself."""

    def __init__(self, world):
        super().__init__(world)
        self.canned = {}

    def answer(self, request):
        action = dict(parse_qsl(request.body.decode())).get("Action", "")
        reply = self.canned.get(request.headers.get("X-Amz-Target", action).rpartition(".")[2])
        if reply is None:
            return super().answer(request)
        return reply if isinstance(reply, Reply) else Reply(reply)


class Adapter:
    """Drives the adapter alone, remembering the last read as the core would."""

    def __init__(self, server, secret, keys):
        self.source = CLOUD.source_model.model_validate(server.source() | keys)
        self.session = CLOUD.connect(self.source, secret)
        self.records = {}

    def scopes(self):
        return self.session.scopes(Caller(10))

    def list_clusters(self, account="111122223333", region="us-east-1"):
        self.caller = Caller(10)
        self.reader = self.session.reader(Scope("aws", account, region), self.caller, Catalogue("aws"))
        return self.reader.list_clusters()

    def read(self, describe=True):
        (listed,) = self.list_clusters()
        read = self.reader.read_cluster(listed, self)
        read.nodes[:] = [self.reader.describe_node(n) if describe and n.pending else n for n in read.nodes]
        self.records = {record.id: record for record in (read.cluster, *read.groups, *read.nodes)}
        return read

    def cluster(self, id):
        return self.records.get(id)

    group = cluster

    def node(self, id, instance_id=None):
        same_machine = (n for n in self.nodes(None) if instance_id and n.instance_id == instance_id)
        return self.records.get(id) or next(same_machine, None)

    def nodes(self, cluster_id):
        return [record for record in self.records.values() if record.record_type == "node"]


@pytest.fixture
def server(world):
    with CannedServer(world) as server:
        yield server


@pytest.fixture
def connect(server):
    usual = server.secret()
    return lambda secret=usual, **keys: Adapter(server, secret, keys)


@pytest.fixture
def aws(connect):
    return connect()


@pytest.fixture
def write_profiles(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_DEFAULT_REGION"):
        monkeypatch.delenv(name)
    return (tmp_path / "config").write_text


@pytest.fixture(scope="session")
def sagemaker_model():
    from botocore.session import Session

    return Session().get_service_model("sagemaker")
