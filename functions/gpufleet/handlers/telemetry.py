"""Logs and metrics. Both carry the deployment's name as `service`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from aws_lambda_powertools import Logger, single_metric
from aws_lambda_powertools.metrics import MetricUnit

from gpufleet.errors import GpufleetError
from gpufleet.handlers.deployment import METRICS_NAMESPACE
from gpufleet.support import logs
from gpufleet.support.failures import as_bug

# Powertools configures the standard logger that `service` names, at the level in POWERTOOLS_LOG_LEVEL.
# That must be ours and no library's, whatever the deployment is called.
logger = Logger(service=logs.logger.name)
logger.append_keys(service=os.environ.get("POWERTOOLS_SERVICE_NAME", logger.service))


@contextmanager
def reporting_failure(message: str, **keys: Any) -> Iterator[None]:
    """Logs and raises only what is safe: Lambda prints an escaping error, whose text may quote a secret."""
    try:
        yield
    except Exception as raised:
        error = raised if isinstance(raised, GpufleetError) else as_bug(raised)
        logger.error(message, extra={"errors": [str(error)], "exception_name": type(error).__name__, **keys})
        try:
            raise error from None
        finally:
            error.__context__ = None  # `from None` hides the original error, but leaves it attached.


def count(name: str, value: int, **dimensions: str) -> None:
    with single_metric(name, MetricUnit.Count, value, namespace=METRICS_NAMESPACE) as metric:
        for dimension, text in dimensions.items():
            metric.add_dimension(dimension, text)
