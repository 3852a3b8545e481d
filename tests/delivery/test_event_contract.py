"""What docs/events.md promises to subscribers."""

import json
import re
import subprocess
import sys
from importlib.metadata import distribution
from zipfile import ZipFile

import pytest
from cloudevents.core.bindings.http import HTTPMessage, from_http_event
from hatchling.builders.wheel import WheelBuilder

from gpufleet_schemas import Event, EventData, Incident, Node, parse_event
from gpufleet_schemas.events import EVENT_NAMES
from tests.delivery.manual import ROOT, code_blocks, page

PATTERNS = dict(re.findall(r"^\| (.+?) \| `(\{.source.+\})` \|$", page("events.md"), re.MULTILINE))
MEANINGS = {
    "Failed and replaced nodes": lambda e: e.name in ("node.failed", "node.replaced"),
    "Every alert and resolution": lambda e: e.data.alert_id,
    "Whatever is critical, and its resolution": lambda e: (
        "critical" in (e.data.severity, e.data.alert_severity)
    ),
    "One owner's removals": lambda e: e.name.endswith(".removed") and "robots" in e.data.owners,
    "Incidents of 16 GPUs or more": lambda e: e.name == "cluster.incident" and e.data.gpus_affected >= 16,
    "Resized groups": lambda e: e.name == "group.changed" and "desired_nodes" in e.data.changes,
    "H100 nodes that failed with an Xid": lambda e: e.name == "node.failed" and e.data.cloud == "aws",
}
PYDANTIC = ("pydantic", "pydantic_core", "annotated_types", "typing_extensions", "typing_inspection")


@pytest.mark.parametrize("name", EVENT_NAMES)
def test_the_official_sdk_accepts_every_event(story, name):
    events = [event for event in story.published if event["type"] == f"gpufleet.{name}"]
    assert events
    for event in events:
        message = HTTPMessage({"content-type": "application/cloudevents+json"}, json.dumps(event).encode())
        read = from_http_event(message)
        assert (read.get_id(), read.get_source()) == (event["id"], event["source"])
        assert (read.get_time(), read.get_data()) == (parse_event(event).time, event["data"])
        assert read.get_extension("sequence") == event["sequence"]


@pytest.mark.parametrize("purpose", sorted(PATTERNS.keys() | MEANINGS.keys()))
def test_a_documented_pattern_selects_what_it_says(story, route, purpose):
    expected = {event.id for event in story.events if MEANINGS[purpose](event)}
    assert 0 < len(expected) < len(story.events)
    assert route(json.loads(PATTERNS[purpose]), story.events) == expected


def test_the_reference_names_every_event_and_field():
    names = (*EVENT_NAMES, *Event.model_fields, *EventData.model_fields, *Incident.model_fields)
    assert [name for name in names if f"`{name}`" not in page("events.md")] == []


def test_fields_and_values_added_later_are_accepted(story):
    def with_more_fields(value, key=""):
        if isinstance(value, list):
            return [with_more_fields(item) for item in value]
        if isinstance(value, dict) and key not in ("changes", "labels"):
            return {name: with_more_fields(item, name) for name, item in value.items()} | {"later": "7"}
        return value

    for event in story.published:
        assert parse_event(with_more_fields(event)).id == event["id"]

    event = next(event for event in story.published if event["type"] == "gpufleet.node.failed")
    new = dict.fromkeys(("cloud", "state", "role", "purchase_option"), "later")
    record = event["data"]["record"] | new | {"details": {"cloud": "later", "rack": 7}}
    data = event["data"] | {"severity": "later", "cause": "later", "record": record}
    parsed = parse_event(event | {"type": "gpufleet.node.later", "data": data})
    assert isinstance(parsed.data.record, Node)
    assert (parsed.name, parsed.data.record.state, parsed.data.record.details.rack) == (
        "node.later",
        "later",
        7,
    )


def test_the_schemas_wheel_runs_the_documented_example_with_only_pydantic_beside_it(story, tmp_path):
    [wheel] = WheelBuilder(str(ROOT / "schemas")).build(directory=str(tmp_path), versions=["standard"])
    site = tmp_path / "site"
    with ZipFile(wheel) as archive:
        archive.extractall(site)
    [metadata] = site.glob("*.dist-info/METADATA")
    assert re.findall(r"Requires-Dist: (\w+)", metadata.read_text()) == ["pydantic"]
    for package in map(distribution, PYDANTIC):
        for top in {file.parts[0] for file in package.files} - {"__pycache__"}:
            (site / top).symlink_to(package.locate_file(top))

    [example] = code_blocks("events.md", "python")
    program = (
        f"import sys\nsys.path.append({str(site)!r})\n{example}\nfor line in sys.stdin: handler(line, None)"
    )
    envelopes = "\n".join(json.dumps({"detail": event}) for event in story.published)
    done = subprocess.run(
        [sys.executable, "-IS", "-c", program], input=envelopes, capture_output=True, text=True
    )
    assert done.stderr == ""
    failed = [event.data.instance_id for event in story.events if event.name == "node.failed"]
    assert re.findall(r"^drain (\S+)", done.stdout, re.MULTILINE) == failed
