"""What the stack and its functions agree on."""

import json
import os
from functools import cache
from pathlib import Path
from typing import NotRequired, TypedDict

from gpufleet.config import Config, parse_config

CONFIG_FILE = "gpufleet.json"
"""In the root of each bundle, since Lambda's 4 KB of environment would not hold a large config."""
QUEUE_VARIABLE = "GPUFLEET_QUEUE_URL"
ROUTES_VARIABLE = "GPUFLEET_ROUTES"
"""JSON: the `Route` of each subscription that a notify function serves, by name."""

METRICS_NAMESPACE = "gpufleet"
# A series costs $0.30 a month, so only the first of these is kept by cloud, and none by scope.
TICKS = "Ticks"
UNSYNCED = "UnsyncedScopes"
STALE = "StaleScopes"
UNPUBLISHED = "UnpublishedEvents"
CAUGHT_UP = "CompactorCaughtUp"


class Route(TypedDict):
    queue: str
    """The name of the queue that its events come from."""
    topic: NotRequired[str]
    """For e-mail, the ARN of its topic."""
    alarms: NotRequired[bool]
    """It hears the stack's alarms."""


@cache
def deployed_config() -> Config:
    root = Path(os.environ["LAMBDA_TASK_ROOT"])
    return parse_config(json.loads((root / CONFIG_FILE).read_bytes()), root, CONFIG_FILE)
