import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import jsonschema
import pytest

FOLDER = Path(__file__).parents[1] / "schemas/json"


def validator(name):
    return jsonschema.Draft202012Validator(json.loads((FOLDER / f"{name}.json").read_text()))


def test_the_committed_schemas_are_up_to_date(tmp_path):
    environment = os.environ | {"GPUFLEET_DESCRIBE_FIELDS": "1"}
    subprocess.run([sys.executable, FOLDER.with_name("generate.py"), tmp_path], env=environment, check=True)
    committed, fresh = ({path.name: path.read_text() for path in at.iterdir()} for at in (FOLDER, tmp_path))
    assert committed == fresh, "run `make schemas`"


def test_real_events_records_and_configs_fit_their_schemas(harness_for, world):
    clouds = ("aws", "oci", "yandex", "gcp")
    lab = world.add_cluster("kubernetes", "lab")
    harness = harness_for(*clouds, "kubernetes", interval="1m")
    events = harness.events()
    for cloud in clouds:
        world.add_cluster(cloud, "train", 1)
    world.resize(lab, 1)
    events += harness.events()
    assert len(events) == 19
    for event in map(json.loads, (event.model_dump_json() for event in events)):
        validator("event").validate(event)
        if record := event["data"]["record"]:
            validator(record["record_type"]).validate(record)
    config = tomllib.loads(harness.path.read_text())
    validator("config").validate(config)
    config["source"][0]["regoins"] = []
    with pytest.raises(jsonschema.ValidationError):
        validator("config").validate(config)
