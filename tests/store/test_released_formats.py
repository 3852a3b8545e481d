"""What a release stored opens, whole, in every later version."""

import json
import zipfile
from datetime import datetime
from pathlib import Path

import pytest

from gpufleet import Fleet
from gpufleet.model.change_set import FORMAT
from gpufleet.store.formats import encode_head
from tests.store.released.record import answers


@pytest.fixture(params=range(1, FORMAT + 1))
def released(request, tmp_path):
    with zipfile.ZipFile(Path(__file__).parent / f"released/format-{request.param}.zip") as archive:
        archive.extractall(tmp_path)
    (tmp_path / "gpufleet.toml").write_text('store = "store"\nbus = "gpufleet"\n')
    recorded = json.loads((tmp_path / "answers.json").read_text())
    now = datetime.fromisoformat(recorded.pop("now"))
    return Fleet.load(tmp_path / "gpufleet.toml", clock=lambda: now), recorded


def assert_kept(then, now):
    """Fields may have been added; none may be lost or changed."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert_kept(value, now[key])
    elif isinstance(then, list):
        for pair in zip(then, now, strict=True):
            assert_kept(*pair)
    else:
        assert now == (pytest.approx(then) if isinstance(then, float) else then)


def test_it_gives_the_answers_it_gave_before_and_after_a_rebuild(released):
    fleet, recorded = released
    assert len(recorded["incidents"]) == 5
    assert_kept(recorded, answers(fleet))
    fleet.compact(rebuild=True)
    assert_kept(recorded, answers(fleet))


def test_its_heads_lose_nothing_and_can_be_built_on(released, backplane):
    fleet, _ = released
    for head in fleet.ledger.heads():
        stored = fleet.ledger.objects.get(f"heads/{head.scope}.json").body
        assert_kept(json.loads(stored), json.loads(encode_head(head)))
    assert fleet.retire("aws/111122223333/us-east-1").ok
    names = {entry["DetailType"] for entry in backplane.delivered}
    assert {"node.failed", "cluster.incident", "cluster.incident_resolved", "group.restored"} <= names
