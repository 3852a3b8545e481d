"""The real programs that `make test-interop` unpacks. Servers among them listen on loopback only."""

import json
import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import urlopen

TOOLS = Path(__file__).parents[2] / ".tools"
PROMETHEUS = TOOLS / "debian/prometheus/usr/bin/prometheus"
PROMTOOL = PROMETHEUS.with_name("promtool")
ALERTMANAGER = TOOLS / "debian/prometheus-alertmanager/usr/bin/prometheus-alertmanager"


def run(*command, input=""):
    environment = os.environ | {"LC_ALL": "C.UTF-8", "ANSIBLE_INVENTORY_UNPARSED_FAILED": "true"}
    ran = subprocess.run(command, capture_output=True, text=True, input=input, env=environment)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


@contextmanager
def running(*command):
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def get_json(url):
    with urlopen(url, timeout=10) as reply:
        return json.load(reply)


def eventually(ask, seconds=90):
    """The first answer that is not empty. A server that is still starting may refuse."""
    ends_at = time.monotonic() + seconds
    while time.monotonic() < ends_at:
        with suppress(OSError):
            if answer := ask():
                return answer
        time.sleep(0.1)
    raise AssertionError(f"no answer in {seconds} s")
