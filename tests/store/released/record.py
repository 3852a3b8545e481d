"""Records a small store in today's format: `python -m tests.store.released.record`.

Run it when a release brings a new format. A recording is never made again, since it stands for users' data.
"""

import json
import os
import zipfile
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic_core import to_jsonable_python

from gpufleet.model.change_set import FORMAT
from gpufleet_sim.backplane import Backplane
from gpufleet_sim.environment import seal_this_process
from gpufleet_sim.server import simulate
from gpufleet_sim.world import World
from tests.support.harness import Harness

CLOUDS = ("aws", "oci", "yandex", "gcp")
WINDOW = {"since": "2027-01-01", "until": "2027-01-03"}


def answers(fleet):
    reports = {
        n: fleet.report(n, **WINDOW, by="cloud")
        for n in ("gpu-hours", "shortfall", "reliability", "incidents")
    }
    listings = {name: getattr(fleet, name)() for name in ("clusters", "groups", "nodes")}
    past = {"nodes at": fleet.nodes(at="2027-01-01 00:12"), "events": fleet.events(**WINDOW)}
    return to_jsonable_python(reports | listings | past, by_alias=False)


def live(harness, world, backplane):
    """Leaves gaps, repaired and open incidents, open alerts, a hold, a backlog and uncompacted changes."""
    harness.events()
    for cluster in world.clusters:
        world.fail(cluster.nodes[0])
    harness.events()
    for cluster in world.clusters:
        world.replace(cluster, cluster.nodes[0])
    harness.events()
    harness.events(minutes=24 * 60)
    harness.fleet.compact()
    backplane.buses.clear()
    world.fail(world.clusters[0].nodes[1])
    world.clusters.pop()
    harness.sync_all()


if __name__ == "__main__":
    seal_this_process()
    world = World(seed=1)
    for cloud in CLOUDS:
        world.add_cluster(cloud, "train", 2, labels={"team": "vision"})
    with ExitStack() as stack:
        backplane = stack.enter_context(Backplane(world.clock))
        os.environ["AWS_ENDPOINT_URL"] = backplane.endpoint
        servers = [stack.enter_context(simulate(cloud, world)) for cloud in CLOUDS]
        folder = Path(stack.enter_context(TemporaryDirectory()))
        store = f"s3://{backplane.bucket}/store"
        harness = Harness(folder, *servers, store=store, bus="gpufleet", shortfall_after="0s")
        live(harness, world, backplane)
        with zipfile.ZipFile(
            Path(__file__).with_name(f"format-{FORMAT}.zip"), "x", zipfile.ZIP_DEFLATED
        ) as archive:
            for key, body in sorted(backplane.objects.items()):
                archive.writestr(key, body)
            archive.writestr(
                "answers.json", json.dumps({"now": world.now.isoformat()} | answers(harness.fleet))
            )
