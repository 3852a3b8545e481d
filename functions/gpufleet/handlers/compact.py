"""The scheduled compactor. A failure raises, for the alarm to count; the next run is the retry."""

from aws_lambda_powertools.utilities.typing import LambdaContext

from gpufleet.fleet import Fleet
from gpufleet.handlers.deployment import CAUGHT_UP, deployed_config
from gpufleet.handlers.telemetry import count, logger, reporting_failure
from gpufleet.history.tables.compactor import compact

# The step that is under way when these run out still has to finish.
_SHARE_OF_TIME = 0.5


def run(fleet: Fleet, context: LambdaContext, *, rebuild: bool = False) -> dict[str, object]:
    seconds = context.get_remaining_time_in_millis() / 1000 * _SHARE_OF_TIME
    done = compact(fleet.ledger, fleet.config, fleet.now(), seconds=seconds, rebuild=rebuild)
    is_current = done.outcome == "current"
    (logger.info if is_current else logger.warning)("compaction", extra=done._asdict())
    count(CAUGHT_UP, int(is_current))
    return done._asdict()


@logger.inject_lambda_context
def handler(event: dict[str, object], context: LambdaContext) -> dict[str, object]:
    with reporting_failure("compaction failed"):
        return run(Fleet(deployed_config()), context, rebuild=event.get("rebuild") is True)
