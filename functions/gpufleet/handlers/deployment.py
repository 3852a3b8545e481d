"""What the stack and its functions agree on."""

import json
import os
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpufleet.config import Config

CONFIG_FILE = "gpufleet.json"
"""In the root of each bundle, since Lambda's 4 KB of environment would not hold a large config."""
QUEUE_VARIABLE = "GPUFLEET_QUEUE_URL"

METRICS_NAMESPACE = "gpufleet"
# A series costs $0.30 a month, so only the first of these is kept by cloud, and none by scope.
TICKS = "Ticks"
UNSYNCED = "UnsyncedScopes"
STALE = "StaleScopes"
UNPUBLISHED = "UnpublishedEvents"
CAUGHT_UP = "CompactorCaughtUp"


@cache
def deployed_config() -> "Config":
    from gpufleet.config import parse_config  # The notify function starts faster without it.

    root = Path(os.environ["LAMBDA_TASK_ROOT"])
    return parse_config(json.loads((root / CONFIG_FILE).read_bytes()), root, CONFIG_FILE)
