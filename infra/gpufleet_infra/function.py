"""A Lambda function with its own bundle, role and log group."""

from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

from aws_cdk import Duration, RemovalPolicy, Stack
from aws_cdk import aws_iam as iam
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_logs as logs
from constructs import Construct

from gpufleet.config import Config
from gpufleet_infra import bundles
from gpufleet_infra.nag import acknowledge
from gpufleet_infra.runtime import PYTHON_VERSION


class FleetFunction(Construct):
    """Its role starts with nothing but its own log group; `grants` adds the rest.

    `bundle` is a key of `RECIPES`, and `handler` a module of `gpufleet.handlers` with a function `handler`.
    `config` is what `deployed_config()` returns there, so pass only the tables that the function needs.
    """

    def __init__(
        self,
        scope: Construct,
        id: str,
        *,
        bundle: str,
        handler: str,
        config: Config,
        memory_mb: int,
        timeout: timedelta,
        environment: Mapping[str, str] | None = None,
        role_name: str | None = None,
    ) -> None:
        super().__init__(scope, id)
        # Merges statements, and spreads hundreds of them over as many policies as IAM's size limits need.
        self.node.set_context("@aws-cdk/aws-iam:minimizePolicies", True)
        self.config = config
        self.log_group = logs.LogGroup(
            self, "Logs", retention=logs.RetentionDays.ONE_MONTH, removal_policy=RemovalPolicy.DESTROY
        )
        self.role = iam.Role(
            self, "Role", role_name=role_name, assumed_by=iam.ServicePrincipal("lambda.amazonaws.com")
        )
        self.log_group.grant_write(self.role)
        is_arm = config.deploy.architecture == "arm64"
        with TemporaryDirectory() as scratch:
            folder = Path(scratch) / "bundle"
            folder.mkdir()
            bundles.write_config(config, folder)
            # False for `cdk ls`, `cdk destroy` and any stack that is not being deployed.
            if Stack.of(self).bundling_required:
                bundles.write_code(bundle, config.deploy.architecture, folder)
            self.function = lambda_.Function(
                self,
                "Function",
                code=lambda_.Code.from_asset(str(folder)),
                handler=f"gpufleet.handlers.{handler}.handler",
                runtime=lambda_.Runtime(f"python{PYTHON_VERSION}", lambda_.RuntimeFamily.PYTHON),
                architecture=lambda_.Architecture.ARM_64 if is_arm else lambda_.Architecture.X86_64,
                role=self.role,
                log_group=self.log_group,
                memory_size=memory_mb,
                timeout=Duration.seconds(round(timeout.total_seconds())),
                environment={
                    "POWERTOOLS_SERVICE_NAME": config.deploy.name,
                    "POWERTOOLS_LOG_LEVEL": config.deploy.log_level.upper(),
                    **(environment or {}),
                },
            )
        acknowledge(self, "L1", "The bundle's wheels and bytecode are built and tested for this runtime.")
