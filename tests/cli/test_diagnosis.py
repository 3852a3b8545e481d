"""`-v`, and what a command says when it meets the unexpected."""

import errno
import io
import logging
import os
import re
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest
import typer.main

from gpufleet.cli.main import app
from gpufleet.cli.output import showing_debug_lines
from gpufleet.support.logs import logger
from gpufleet_sim.world import CANARY


@pytest.fixture
def on_s3(gpufleet, harness_for, world, backplane):
    world.add_cluster("aws", "train", 1)
    harness_for("aws", store=f"s3://{backplane.bucket}/fleet").events()


class Failing(io.StringIO):
    def __init__(self, error):
        super().__init__()
        self.error = error

    def write(self, text):
        raise self.error


def test_every_command_has_verbose():
    def walk(command):
        yield command
        for inner in getattr(command, "commands", {}).values():
            yield from walk(inner)

    commands = list(walk(typer.main.get_command(app)))
    assert len(commands) > 15
    assert [c.name for c in commands if not any(p.opts == ["--verbose", "-v"] for p in c.params)] == []


@pytest.mark.parametrize("arguments", ["-v nodes", "nodes --verbose", "-v nodes -v", "export -v ansible"])
def test_verbose_shows_each_call_once_and_only_for_that_run(on_s3, gpufleet, arguments):
    ran = gpufleet(*arguments.split())
    assert ran.code == 0 and ran.err.count("s3 ListObjectsV2 fleet/heads/: HTTP 200") == 1
    quiet = gpufleet(*(word for word in arguments.split() if not word.startswith("-")))
    assert (quiet.out, quiet.err) == (ran.out, "")


def test_verbose_lines_are_in_utc_and_come_from_no_library(on_s3):
    command = [sys.executable, "-m", "gpufleet", "-v", "nodes"]
    ran = subprocess.run(
        command, env=os.environ | {"TZ": "JST-9"}, capture_output=True, text=True, check=True
    )
    lines = [re.fullmatch(r"(\S+Z) s3 \w+ \S+: HTTP 200 in .*", line) for line in ran.stderr.splitlines()]
    assert lines and all(lines)
    assert abs(datetime.fromisoformat(lines[0][1]) - datetime.now(UTC)) < timedelta(minutes=5)


def test_a_debug_line_cannot_redraw_the_terminal(capsys):
    with showing_debug_lines():
        logger.debug("cluster %s", "a\x1b[2J")
        assert not logging.getLogger("botocore").isEnabledFor(logging.DEBUG)
    assert capsys.readouterr().err.endswith("Z cluster a\\x1b[2J\n")


@pytest.mark.parametrize("flags", [(), ("-v",)])
def test_an_unexpected_error_is_called_a_bug_and_placed_but_not_quoted(on_s3, gpufleet, monkeypatch, flags):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", Failing(RuntimeError(CANARY)))
        ran = gpufleet("nodes", "-o", "json", *flags)
    said = r"error: bug in gpufleet: RuntimeError at gpufleet/cli/output.py:\d+ in print_rows\. Please report"
    assert ran.code == 1 and re.match(said, ran.err.splitlines()[-1])
    assert CANARY not in ran.err and ("listings.py" in ran.err) == bool(flags)


@pytest.mark.parametrize(
    ("error", "code"), [(KeyboardInterrupt(), 130), (OSError(errno.EPIPE, "closed"), 141)]
)
def test_ctrl_c_and_a_closed_pipe_are_not_bugs(on_s3, gpufleet, monkeypatch, error, code):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", Failing(error))
        patch.setattr(sys, "stderr", sys.stderr)  # Typer replaces it when a pipe closes.
        ran = gpufleet("nodes", "-o", "json")
    assert (ran.code, ran.err.strip()) == (code, "")
