"""An object that cannot be trusted is refused, and never taken for a first run or overwritten."""

import gzip
import json
import time

import pytest

from tests.faults.commands import files_in, in_a_process, in_this_process

# Each kind of object, and the commands that need it.
NEEDED_BY = {
    "heads": ("sync", "nodes", "events"),
    "snapshots": ("sync", "status"),
    "changes": ("events",),
    "discovery": ("sync",),
}


def edited(edit):
    """Damage to an object's text, which leaves its compression sound."""

    def damage(body):
        return gzip.compress(edit(gzip.decompress(body))) if body.startswith(b"\x1f\x8b") else edit(body)

    return damage


DAMAGE = {
    "emptied": lambda body: b"",
    "cut short": lambda body: body[: len(body) // 2],
    "zeroed in the middle": lambda body: body[:40] + bytes(8) + body[48:],
    "a web page": lambda body: b"<html>Please sign in</html>",
    "other JSON": edited(lambda text: b'{"format":1}'),
    "a newer format": edited(lambda text: text.replace(b'"format":', b'"format":9', 1)),
}


@pytest.fixture
def latest(synced, world, cluster, store):
    world.fail(cluster.nodes[0])
    synced.events()
    world.resize(cluster, 5)  # so that a sync that went ahead would write
    return lambda kind: max(path for path in (store / kind).rglob("*") if path.is_file())


def expect_refusal(run, harness, commands, path, store, cause):
    before = files_in(store)
    for command in commands:
        done = run(harness, command)
        assert done.returncode == 1, command
        assert str(path) in done.stderr and cause in done.stderr
    assert files_in(store) == before


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("kind", NEEDED_BY)
def test_a_damaged_or_newer_object_is_refused_by_name(synced, latest, store, kind, damage):
    path = latest(kind)
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    cause = "Upgrade gpufleet" if damage == "a newer format" else "is corrupt"
    expect_refusal(in_this_process, synced, NEEDED_BY[kind], path, store, cause)


@pytest.mark.parametrize("kind", NEEDED_BY)
def test_the_real_command_refuses_with_no_traceback(synced, latest, store, kind):
    path = latest(kind)
    path.write_bytes(DAMAGE["cut short"](path.read_bytes()))
    expect_refusal(in_a_process, synced, NEEDED_BY[kind][:1], path, store, "is corrupt")


@pytest.mark.parametrize(
    ("kind", "edit"),
    [
        *(("heads", {field: None}) for field in ("snapshot", "change_set", "sequence", "last_event")),
        ("heads", {"change_set": "changes/nonsense"}),
        ("heads", {"cursors": {"": {"through": 99}}}),
        ("discovery", {"scopes": ["nonsense"]}),
    ],
    ids=str,
)
def test_sound_json_that_makes_no_sense_is_refused(synced, latest, store, kind, edit):
    path = latest(kind)
    fields = json.loads(path.read_text()) | edit
    path.write_text(json.dumps({name: value for name, value in fields.items() if value is not None}))
    expect_refusal(in_this_process, synced, ["sync"], path, store, "is corrupt")


def test_a_missing_snapshot_is_no_empty_fleet(synced, latest, store):
    path = latest("snapshots")
    path.unlink()
    expect_refusal(in_this_process, synced, NEEDED_BY["snapshots"], path, store, "committed but missing")


def test_a_corrupt_change_set_is_not_skipped_by_the_publisher(synced, world, cluster, store, backplane):
    synced.configure(bus="not-yet-made")
    world.fail(cluster.nodes[0])
    assert synced.sync().unpublished == 2
    path = max(store.glob("changes/**/*.gz"))
    sound = path.read_bytes()
    path.write_bytes(sound[:-9])
    backplane.buses.add("not-yet-made")
    assert f"{path} is corrupt" in synced.sync().errors[0]
    path.write_bytes(sound)
    assert synced.sync().published == len(backplane.delivered) == 2


def test_a_sync_that_refuses_its_snapshot_leaves_no_call_in_flight(synced, latest):
    latest("snapshots").write_bytes(b"")
    synced.weather.calls.clear()
    synced.weather.before_call = lambda call: time.sleep(0.2)
    assert not synced.sync().ok
    assert synced.weather.calls[synced.server.list_call] == 1
