"""What a release stored opens, whole, in every later version."""

import json
import zipfile
from datetime import datetime
from pathlib import Path

import pytest

from gpufleet import Fleet
from gpufleet.config import parse_config
from gpufleet.model.change_set import FORMAT
from gpufleet.model.observation import Observation
from gpufleet.model.scope import Scope
from gpufleet.reconcile import reconcile
from gpufleet.store.formats import encode_head
from gpufleet.sync.commit import write_commit
from gpufleet.sync.engine import new_run
from tests.history.story import HOUR, Story
from tests.store.released.record import answers


@pytest.fixture(
    params=sorted(Path(__file__).parent.glob("released/format-*.zip")), ids=lambda path: path.stem
)
def released(request, tmp_path):
    with zipfile.ZipFile(request.param) as archive:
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
        stored = json.loads(fleet.ledger.objects.get(f"heads/{head.scope}.json").body)
        if stored.pop("format") == 1:
            assert head.unpublished("gpufleet") == stored["last_event"] - stored.pop("published_through")
        assert_kept(stored, json.loads(encode_head(head)))
    assert fleet.retire("aws/111122223333/us-east-1").ok
    names = {entry["DetailType"] for entry in backplane.delivered}
    assert {"node.failed", "cluster.incident", "cluster.incident_resolved", "group.restored"} <= names


@pytest.mark.parametrize(
    "released", [Path(__file__).parent / "released/format-1.zip"], indirect=True, ids=["1"]
)
def test_a_sync_carries_on_with_its_incidents_and_backlog_and_makes_no_event(released, backplane):
    fleet, _ = released
    scope = Scope("aws", "111122223333", "us-east-1")
    before = fleet.ledger.head(scope).head
    [incident] = before.health.incidents
    held = fleet.ledger.snapshot(before)
    waiting = [event.id for event in fleet.events(since="2027-01-01", until="2027-01-03", cloud="aws")]
    waiting = waiting[-before.unpublished() :]

    run = new_run(fleet.config, before, fleet.now() + fleet.config.interval, "")
    commit = reconcile(run, before, held, Observation(read=held))
    assert commit.events == []
    write_commit(fleet.ledger, fleet.ledger.head(scope), commit, bus="gpufleet")
    assert fleet.engine.resend(scope).published == len(waiting) > 0

    after = fleet.ledger.head(scope).head
    assert sorted(entry["Detail"]["id"] for entry in backplane.delivered) == sorted(waiting)
    assert (after.health.incidents, after.health.alerts) == ((incident,), before.health.alerts)
    assert json.loads(fleet.ledger.objects.get(f"heads/{scope}.json").body)["format"] == FORMAT


def test_tables_with_older_columns_are_rebuilt_alike_after_retention_has_cut_the_chain(tmp_path):
    story = Story(tmp_path)
    site = story.site(interval=6 * HOUR)
    _, [node, _] = site.add_cluster("train")
    site.sync()
    site.flap(node, 15, after=6 * HOUR)
    story.configure(retention="1d")
    story.compact()
    assert len(story.stored("changes/")) < 16
    expected = [story.history().report(name) for name in ("gpu-hours", "reliability", "incidents")]
    files, found = story.files(), json.loads((tmp_path / "tables/manifest.json").read_text())
    older = {key: found[key] for key in ("marks", "first_day", "last_day", "kept_from", "swept")}
    (tmp_path / "tables/manifest.json").write_text(json.dumps(older | {"format": 1, "columns": "older"}))
    story.compact()
    assert [story.history().report(name) for name in ("gpu-hours", "reliability", "incidents")] == expected
    assert story.files()["events"] == files["events"]

    (tmp_path / f"retention/{site.scope}.json").unlink()
    fleet = Fleet(parse_config({"store": str(tmp_path)}, tmp_path), clock=lambda: story.now)
    assert [fault.mended for fault in fleet.repair(apply=True)] == [True]
    story.compact(rebuild=True)
    assert [story.history().report(name) for name in ("gpu-hours", "reliability", "incidents")] == expected
