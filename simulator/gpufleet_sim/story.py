"""The demo's fleet: a few days of ordinary life, then one scene for each kind of trouble."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

from gpufleet_sim.aws.life import Life
from gpufleet_sim.server import simulate
from gpufleet_sim.world import SimCluster, SimNode, World

SETTINGS: dict[str, Any] = {
    "interval": "1h",
    "shortfall_after": "2h",
    "group": [{"cluster": "speech", "desired_nodes": 12}],
}

_STEP = timedelta(hours=1)
_SCENE = timedelta(minutes=5)
_SCENES = 7
_REASONS = (
    "GPU fell off the bus",
    "Uncorrectable ECC errors",
    "NVLink is down",
    "Network health check failed",
)


class Story:
    past_days = 3

    def __init__(self, ending: datetime) -> None:
        start = ending.replace(microsecond=0) - timedelta(days=self.past_days) - _SCENES * _SCENE
        self.world = world = World(seed=7, now=start)
        self.servers = {
            cloud: simulate(cloud, world) for cloud in ("aws", "oci", "yandex", "gcp", "kubernetes")
        }
        self._pretrain = world.add_cluster("aws", "pretrain", 48, labels={"team": "foundation"})
        self._evals = world.add_cluster(
            "aws", "evals", 8, machine_type="ml.p4de.24xlarge", labels={"team": "safety"}
        )
        self._rack = world.add_cluster("oci", "rack-a", 18, labels={"team": "foundation"})
        world.add_cluster("oci", "rack-b", 18, labels={"team": "vision"})
        world.add_cluster("yandex", "speech", 12, labels={"team": "speech"})
        self._finetune = world.add_cluster("gcp", "finetune", 16, labels={"team": "vision"})
        self._lab = world.add_cluster("kubernetes", "lab", 8, labels={"team": "speech"})
        serving = world.add_cluster("aws", "serving", 4, kind="eks", labels={"team": "vision"})
        world.add_reservation("aws", "serving-reserve", 8, used_by=serving, labels={"team": "vision"})
        self._forgotten = world.add_cluster("aws", "lone", 1, kind="unclustered", machine_type="p4d.24xlarge")
        self._forgotten.nodes[0].labels["Name"] = "old-experiment"
        self.health_events: list[dict[str, Any]] = []
        """What HyperPod has sent to EventBridge, for the listener to take."""

    def past(self) -> Iterator[None]:
        """Yields whenever a sync is due."""
        world, repairs = self.world, list[tuple[int, SimCluster, SimNode]]()
        hours = self.past_days * 24
        for hour in range(hours):
            for due, cluster, node in repairs:
                if due == hour and node in cluster.nodes:
                    world.replace(cluster, node)
            if hour == 20:
                world.resize(self._pretrain, 64)
            elif hour == 30:
                for node in self._rack.nodes:
                    world.fail(node, "The rack lost power")
                    repairs.append((hour + 4, self._rack, node))
            elif 0 < hour < hours - 6 and world.random.random() < 0.2:
                cluster = world.random.choice(
                    [each for each in world.clusters if each is not self._forgotten]
                )
                node = world.random.choice(cluster.nodes)
                if node.state == "ready":
                    self._break(cluster, node, world.random.choice(_REASONS))
                    repairs.append((hour + world.random.randint(1, 5), cluster, node))
            if not 44 <= hour < 52:  # nobody was looking: a gap
                yield
            world.now += _STEP

    def scenes(self) -> Iterator[str]:
        for scene in self._scenes():
            yield scene
            self.world.now += _SCENE

    def _break(self, cluster: SimCluster, node: SimNode, reason: str) -> None:
        if cluster in (
            self._pretrain,
            self._evals,
        ):  # HyperPod's API shows no fault and no reason, only the repair.
            Life(self.world, cluster).start_repair(node)
        else:
            self.world.fail(node, reason)

    def _scenes(self) -> Iterator[str]:
        world, oci = self.world, self.servers["oci"]
        node = self._pretrain.nodes[3]
        Life(world, self._pretrain).start_repair(node)
        yield "A GPU fails on HyperPod. Its API shows only a Pending node, so the incident is inferred"
        world.replace(self._pretrain, node)
        yield "HyperPod replaces its machine"
        world.resize(self._finetune, 18)
        yield "A Google nodeset grows from 16 to 18 nodes"
        oci.weather.inject("unavailable")
        yield "OCI's API goes down"
        oci.weather.clear()
        yield "OCI is back, with nothing removed"
        self._lab.nodes[2].traits["kubernetes"] = "dead gpu"
        yield "A Kubernetes node stays Ready, but with 7 of its 8 GPUs"
        self.health_events.append(Life(world, self._evals).health_event(self._evals.nodes[0]))
        yield "Another GPU fails, and HyperPod's health event arrives, as it does in a deployed stack"
