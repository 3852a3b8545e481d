"""An error that the code did not foresee is called gpufleet's bug, with its place and without its text."""

import logging
import re
from pathlib import Path

import pytest

import gpufleet
from gpufleet.support.failures import as_bug
from gpufleet_schemas import Cluster
from gpufleet_sim.world import CANARY
from tests.support.made_up_secrets import SECRETS

TOKEN = SECRETS["Google token"]


@pytest.mark.parametrize(
    ("work", "cause"),
    [
        (lambda: int(CANARY), "ValueError"),
        (lambda: CANARY.items(), "AttributeError (str has no items)"),
        (lambda: {}["zone"], "KeyError (zone)"),
        (lambda: {}[TOKEN], "KeyError ([redacted])"),
        (lambda: Cluster(id=[CANARY]), "ValidationError (Cluster.id: string_type)"),
    ],
)
def test_only_the_safe_parts_of_an_error_are_kept(work, cause):
    try:
        work()
    except Exception as error:
        bug = as_bug(error)
    assert bug.cause == cause


def test_a_reply_that_an_adapter_does_not_foresee_names_the_line_and_removes_nothing(
    harness_for, world, caplog
):
    caplog.set_level(logging.DEBUG, "gpufleet")
    world.add_cluster("gcp", "train", 2)
    harness = harness_for("gcp")
    harness.events()
    answer = harness.server.answer

    def with_text_for_an_object(request):
        reply = answer(request)
        for cluster in reply.body.get("clusters", ()):
            cluster["orchestrator"] = CANARY
        return reply

    harness.server.answer = with_text_for_an_object
    result = harness.sync()

    [error] = result.errors
    file, line, function = re.search(
        r"bug in gpufleet: .* at (gpufleet/clouds/gcp/\S+):(\d+) in (\w+)", error
    ).groups()
    lines = (Path(gpufleet.__file__).parents[1] / file).read_text().splitlines()
    assert f"def {function}(" in "".join(lines[: int(line)])
    assert f'{file}", line {line}' in caplog.text and CANARY not in error + caplog.text
    assert not result.events and len(harness.fleet.nodes()) == 2
