"""The page on running without AWS."""

import re
import shlex
import signal
import subprocess
import sys
import tomllib
from urllib.request import urlopen

from gpufleet.config import parse_config
from tests.delivery.manual import code_blocks
from tests.interop.programs import eventually, free_address, running

# The unit names the virtual environment that the page makes. Here that is the one under test.
[UNIT] = (text.replace("/opt/gpufleet", sys.prefix) for text in code_blocks("without-aws.md", "ini"))


def test_systemd_accepts_the_unit_without_a_warning(tmp_path):
    (tmp_path / "gpufleet.service").write_text(UNIT)
    ran = subprocess.run(["systemd-analyze", "verify", tmp_path / "gpufleet.service"], capture_output=True)
    # A mistyped key is only a warning, and the machine's own units may cause others.
    assert ran.returncode == 0 and b"gpufleet" not in ran.stdout + ran.stderr, ran.stderr


def test_the_config_needs_nothing_of_aws(tmp_path):
    [text] = code_blocks("without-aws.md", "toml")
    config = parse_config(tomllib.loads(text), tmp_path)
    assert config.bus is None and f"StateDirectory={config.store.removeprefix('/var/lib/')}\n" in UNIT
    assert config.subscriptions[0].references == (f"file:{tmp_path}/pagerduty-key",)


def test_the_unit_s_command_syncs_serves_and_stops_when_told(harness_for, world, monkeypatch):
    world.add_cluster("gcp", "tune", 1)
    monkeypatch.setenv("GPUFLEET_CONFIG", str(harness_for("gcp").path))
    address = free_address()
    command = re.search("ExecStart=(.*)", UNIT)[1].replace("127.0.0.1:9464", address)
    with running(*shlex.split(command)) as service:
        eventually(lambda: b"\ngpufleet_sync_errors 0.0" in urlopen(f"http://{address}/metrics").read())
        service.terminate()
        assert service.wait(10) == -signal.SIGTERM
