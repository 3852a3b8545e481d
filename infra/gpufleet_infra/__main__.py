"""The CDK app. It reads `-c config=PATH`, else `GPUFLEET_CONFIG`, else `gpufleet.toml`."""

import sys
from importlib.util import find_spec
from pathlib import Path

from gpufleet.config import DEFAULT_FILE, find_config, load_config
from gpufleet.errors import GpufleetError


def synthesize() -> None:
    from aws_cdk import App, Validations
    from cdk_nag import AwsSolutionsChecks

    from gpufleet_infra.stack import CONTEXT, GpuFleetStack

    app = App(analytics_reporting=False, context=CONTEXT)
    GpuFleetStack(app, load_config(find_config(app.node.try_get_context("config")) or Path(DEFAULT_FILE)))
    Validations.of(app).add_plugins(AwsSolutionsChecks(app))
    app.synth()


if not all(map(find_spec, ("aws_cdk", "cdk_nag", "uv"))):
    sys.exit('Deploying needs the extra `deploy`: install gpufleet again, as in pip install ".[deploy]".')
try:
    synthesize()
except GpufleetError as error:
    sys.exit(str(error))
