"""A simulated cloud in a process of its own, so that it shares no interpreter lock with what is timed."""

import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from gpufleet_sim.backplane import Backplane
from gpufleet_sim.config_file import source_table, write_config
from gpufleet_sim.environment import seal_this_process
from gpufleet_sim.server import simulate
from gpufleet_sim.world import World


class Stage:
    def __init__(self, pipe: Connection, folder: Path) -> None:
        self._pipe, self.folder = pipe, folder
        self.source, self.backplane = pipe.recv()
        self.secret_file = self.source["credentials"].removeprefix("file:")

    def config(self, name: str, **settings: Any) -> Path:
        """A config with a store of its own."""
        (self.folder / name).mkdir()
        return write_config(self.folder / name, [self.source], **settings)

    def churn(self, share: float = 0.01) -> None:
        """Fail this share of the nodes, or recover them if they have failed."""
        self._ask("churn", share)

    def take_deliveries(self) -> list[str]:
        """The name of each event that has reached the bus since last asked, in order."""
        names: list[str] = self._ask("deliveries", None)
        return names

    def largest_head(self) -> int:
        """In bytes, of those on S3."""
        size: int = self._ask("head", None)
        return size

    def weather(self, **settings: Any) -> None:
        self._ask("weather", settings)

    def take_counts(self) -> tuple[int, int]:
        """Calls made, and calls throttled, since last asked."""
        counts: tuple[int, int] = self._ask("counts", None)
        return counts

    def _ask(self, *request: Any) -> Any:
        self._pipe.send(request)
        return self._pipe.recv()


@contextmanager
def staged(
    cloud: str, clusters: int, nodes: int, accounts: tuple[str | None, ...] = (None,)
) -> Iterator[Stage]:
    seal_this_process()
    ours, theirs = multiprocessing.Pipe()
    with TemporaryDirectory() as folder:
        arguments = (theirs, Path(folder), cloud, clusters, nodes, accounts)
        process = multiprocessing.get_context("spawn").Process(target=_serve, args=arguments, daemon=True)
        process.start()
        try:
            yield Stage(ours, Path(folder))
        finally:
            process.kill()


def _serve(
    pipe: Connection, folder: Path, cloud: str, clusters: int, nodes: int, accounts: tuple[str | None, ...]
) -> None:
    world = World(now=datetime.now(UTC).replace(microsecond=0))
    for account in accounts:
        for number in range(clusters):
            world.add_cluster(
                cloud, f"c{number}", nodes, account=account, labels={"team": f"team-{number % 5}"}
            )
    every_node = list(world.nodes())
    with simulate(cloud, world) as server, Backplane() as backplane:
        weather = server.weather
        pipe.send((source_table(server, folder), backplane.endpoint))
        while True:
            request, argument = pipe.recv()
            answer: object = weather.calls.total(), weather.throttled
            if request == "churn":
                for node in world.random.sample(every_node, max(1, round(argument * len(every_node)))):
                    (world.recover if node.state == "failed" else world.fail)(node)
            elif request == "weather":
                vars(weather).update(argument)
                backplane.weather.latency = weather.latency / 5
            elif request == "deliveries":
                answer = [entry["DetailType"] for entry in backplane.delivered]
                backplane.delivered.clear()
            elif request == "head":
                answer = max(len(body) for key, body in backplane.objects.items() if "heads/" in key)
            else:
                weather.calls.clear()
                weather.throttled = 0
            pipe.send(answer)
