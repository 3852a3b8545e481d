"""Prometheus metrics, printed or written by `export metrics` and served by `sync --watch --listen`."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prometheus_client import generate_latest, start_http_server, write_to_textfile
from prometheus_client.core import GaugeMetricFamily

from gpufleet.cli.output import say
from gpufleet.errors import StoreError, UsageError
from gpufleet.fleet import Fleet
from gpufleet.inventory.metrics import Gauges, read_gauges
from gpufleet.store.damage import Damage


def export(fleet: Fleet, file: Path | None) -> None:
    """Damage is one of the metrics, so unlike other exports these replace the file before it fails."""
    damage = Damage()
    gauges = _read(fleet, damage)
    if file is None:
        sys.stdout.buffer.write(generate_latest(gauges))  # The format is UTF-8, whatever the console is.
    else:
        try:
            write_to_textfile(str(file), gauges)
        except OSError as error:
            raise UsageError(f"cannot write {file}: {error.strerror}") from None
    damage.checked(None)


class Exporter:
    """Reads the store at each scrape, so records turn stale on time even if syncing has stopped."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.sync_errors: int | None = None
        """Of the last sync. A source whose scopes cannot be found leaves no other trace."""

    def collect(self) -> Iterator[GaugeMetricFamily]:
        try:
            gauges = _read(self._fleet, Damage())
        except StoreError as error:
            say(f"error: metrics: {error}")
            gauges = Gauges()
            gauges.add("store_readable", 0)
        if self.sync_errors is not None:
            gauges.add("sync_errors", self.sync_errors)
        return gauges.collect()


@contextmanager
def serving(fleet: Fleet, address: str) -> Iterator[Exporter]:
    parts = re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:.]+\]):(\d{1,5})", address, re.ASCII)
    if not parts or int(parts[2]) > 65535:
        raise UsageError(f"--listen {address!r}: write HOST:PORT, as in 127.0.0.1:9464")
    exporter = Exporter(fleet)
    try:
        server, _ = start_http_server(int(parts[2]), parts[1].strip("[]"), exporter)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot listen on {address}: {getattr(error, 'strerror', error)}") from None
    say(f"Serving metrics at http://{parts[1]}:{server.server_port}/metrics")
    try:
        yield exporter
    finally:
        server.shutdown()
        server.server_close()


def _read(fleet: Fleet, damage: Damage) -> Gauges:
    return read_gauges(fleet.ledger, fleet.config, fleet.now(), damage, fleet.engine.courier.waiting)
