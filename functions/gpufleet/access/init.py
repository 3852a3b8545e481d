"""The config that `init` writes."""

import json
from typing import Any

from gpufleet.clouds import cloud_named, cloud_names

_TOP = """\
# gpufleet's config. Paths are relative to this file.

# Where snapshots and history go: a folder, or S3, which deploying needs.
# store = "s3://my-bucket/fleet"

# The EventBridge bus to publish to. Default: none.
# bus = "gpufleet"

# Defaults:
# interval = "5m"
# deadline = "4m"
# shortfall_after = "30m"
# shortfall_tolerance = 0.05
# owner_labels = ["owner", "team"]

# A source signs in as its cloud's CLI does, unless it has
# credentials = "secret:NAME" (Secrets Manager), "file:PATH" or "env:NAME".
# On a VM of OCI, Google or Yandex, "vm" is the VM's own identity.
"""


def starter_config() -> tuple[str, list[str]]:
    """The text, and the clouds whose credentials were found. The others get a commented-out example."""
    sections, found = [_TOP], []
    for cloud in map(cloud_named, cloud_names()):
        if tables := cloud.detect_all():
            found.append(cloud.title)
            sections.append(f"# {cloud.title}\n{_source(tables[0])}")
            sections += [_source(table, margin="# ") for table in tables[1:]]
        else:
            example = _source({"cloud": cloud.name, **cloud.example}, margin="# ")
            sections.append(f"# {cloud.title}: no credentials found.\n{example}")
    return "\n".join(sections), found


def _source(table: dict[str, Any], margin: str = "") -> str:
    lines = [
        "[[source]]",
        *(f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in table.items()),
    ]
    return "".join(f"{margin}{line}\n" for line in lines)
