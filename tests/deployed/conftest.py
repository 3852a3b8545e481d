"""The slow proofs, run by `make test-deployed`: real bundles, made by the pinned CDK command line."""

import platform
from contextlib import ExitStack

import pytest

from gpufleet_sim.config_file import write_config
from gpufleet_sim.server import simulate
from gpufleet_sim.world import CANARY, World
from tests.deployed.tools import ACCOUNT, TOOLS, Cdk
from tests.infra.synth import CLOUDS
from tests.support.peers import Peers

HOST = {"aarch64": "arm64"}.get(platform.machine(), platform.machine())


@pytest.fixture(scope="session")
def cdk(tmp_path_factory, installer_environment):
    if not all((TOOLS / tool / "installed").exists() for tool in ("cdk", "ministack", "runtime")):
        pytest.fail("The tools are not installed; run `make test-deployed`.", pytrace=False)
    return Cdk(tmp_path_factory.mktemp("cdk"), installer_environment)


@pytest.fixture(scope="session")
def clouds():
    world = World(seed=1)
    with ExitStack() as servers:
        for cloud in CLOUDS:
            world.add_cluster(cloud, f"{cloud}-train", 2, account=ACCOUNT if cloud == "aws" else None)
        yield {cloud: servers.enter_context(simulate(cloud, world)) for cloud in CLOUDS}


@pytest.fixture(scope="session")
def peers():
    with Peers() as server:
        yield server


@pytest.fixture(scope="session")
def secrets(clouds, peers):
    texts = {cloud: server.secret() for cloud, server in clouds.items()}
    texts["hook"] = f"{peers.endpoint}/hook/{CANARY}"
    texts["hook-key"] = "whsec_bWFkZSB1cCBmb3IgdGhlIHRlc3Rz"
    texts["chat"] = f"{peers.endpoint.replace('http:', 'json:')}/chat/{CANARY}"
    texts["pager"] = "made-up-routing-key"
    texts["aws"] = clouds["aws"].secret_for(ACCOUNT)
    return {f"gpufleet/{cloud}": text for cloud, text in texts.items()}


@pytest.fixture(scope="session")
def config_file(clouds, peers, tmp_path_factory):
    sources = [
        server.source() | {"credentials": f"secret:gpufleet/{cloud}"} for cloud, server in clouds.items()
    ]
    settings = {"store": "s3://fleet-bucket/fleet", "bus": "gpufleet", "interval": "1m"}
    settings["subscription"] = [
        {"name": "inbox", "sqs": "inbox", "events": ["sync.baseline", "node.*"]},
        {
            "name": "hook",
            "webhook": "secret:gpufleet/hook",
            "signing_key": "secret:gpufleet/hook-key",
            "events": "node.failed",
        },
        {"name": "chat", "apprise": "secret:gpufleet/chat"},
        {
            "name": "pager",
            "pagerduty": "secret:gpufleet/pager",
            "endpoint": f"{peers.endpoint}/pager",
            "min_severity": "warning",
        },
    ]
    return write_config(tmp_path_factory.mktemp("config"), sources, **settings, deploy={"architecture": HOST})


@pytest.fixture(scope="session")
def runnable(cdk, config_file):
    """The stack for the simulated clouds, with bundles that this machine can run."""
    if platform.system() != "Linux":
        pytest.skip("the bundles hold Linux binaries")
    return cdk.synth(config_file, HOST)
