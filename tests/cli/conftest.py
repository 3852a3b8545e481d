import json
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import pytest

from gpufleet.cli.main import run


class Ran(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def gpufleet(tmp_path, monkeypatch, capsys, world, home):
    """Runs the command, on the real clock, in the folder where a harness keeps its config."""
    world.now = datetime.now(UTC).replace(microsecond=0) - timedelta(minutes=10)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GPUFLEET_CONFIG", "")

    return lambda *arguments: Ran(run(list(arguments)), *capsys.readouterr())
