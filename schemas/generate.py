"""Writes the JSON Schemas of the models into a folder. `make schemas` runs it."""

import json
import sys
from pathlib import Path
from typing import Any

from gpufleet.clouds import cloud_named, cloud_names
from gpufleet.config import Config
from gpufleet_schemas import Cluster, Event, Group, Node


def config_schema() -> dict[str, Any]:
    """A source's model depends on its `cloud`, which the config model leaves to the registry."""
    schema = Config.model_json_schema()
    del schema["$defs"]["Source"]
    sources = [cloud_named(name).source_model.model_json_schema() for name in cloud_names()]
    for source in sources:
        schema["$defs"] |= source.pop("$defs", {})
    schema["properties"]["source"]["items"] = {"anyOf": sources}
    return schema


def files() -> dict[str, str]:
    models = (Cluster, Group, Node, Event)
    schemas = {m.__name__.lower(): m.model_json_schema(by_alias=False, mode="serialization") for m in models}
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return {
        f"{name}.json": json.dumps(dialect | schema, indent=2) + "\n"
        for name, schema in (schemas | {"config": config_schema()}).items()
    }


if __name__ == "__main__":
    for name, text in files().items():
        Path(sys.argv[1], name).write_text(text, encoding="utf-8")
