"""History on Athena: the compactor that writes the tables, their Glue definitions, and a workgroup."""

import json
from base64 import b64encode
from datetime import timedelta

from aws_cdk import Aws, Duration, RemovalPolicy
from aws_cdk import aws_athena as athena
from aws_cdk import aws_cloudwatch as cloudwatch
from aws_cdk import aws_events as events
from aws_cdk import aws_events_targets as targets
from aws_cdk import aws_glue as glue
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_s3 as s3
from constructs import Construct

from gpufleet.config import Config
from gpufleet.handlers.deployment import CAUGHT_UP, METRICS_NAMESPACE
from gpufleet.history import tables
from gpufleet.history.reports import Query, views
from gpufleet.history.tables import PARTITION, Columns, Table
from gpufleet.store.layout import (
    CHANGES,
    CLEANED_PREFIXES,
    CURSORS,
    HEADS,
    OVERFLOW,
    RETENTION,
    SNAPSHOTS,
    STARTED,
)
from gpufleet.store.objects import bucket_and_prefix
from gpufleet_infra.alarms import Alarms
from gpufleet_infra.function import FleetFunction
from gpufleet_infra.grants import grant_store
from gpufleet_infra.nag import acknowledge

_PERIOD_MINUTES = 15
_TIMEOUT = timedelta(minutes=10)  # It is under the period, so scheduled runs do not overlap.
_SCRATCH_MB = 4096
_SCAN_LIMIT_BYTES = 10 * 1024**3
_RESULT_DAYS = 7
_FIRST_DAY = "2027-01-01"
"""No store is older. The day of the synth would move on with each deploy, and hide the history before it."""
_PARQUET = "org.apache.hadoop.hive.ql.io.parquet"


class Analytics(Construct):
    def __init__(self, scope: Construct, id: str, config: Config, alarms: Alarms) -> None:
        super().__init__(scope, id)
        self._config = config
        self.compactor = self._compactor()
        self.schedule = events.Rule(
            self,
            "Schedule",
            schedule=events.Schedule.rate(Duration.minutes(_PERIOD_MINUTES)),
            targets=[targets.LambdaFunction(self.compactor.function)],
        )
        self._add_alarms(alarms)
        if config.deploy.athena:
            self._add_athena()

    def _add_athena(self) -> None:
        self.database_name = self._config.deploy.name.lower().replace("-", "_")
        self.database = glue.CfnDatabase(
            self,
            "Database",
            catalog_id=Aws.ACCOUNT_ID,
            database_input=glue.CfnDatabase.DatabaseInputProperty(name=self.database_name),
        )
        for table in tables.TABLES.values():
            self._define(table.name, self._table(table))
        for name, query in views(self._config).items():
            self._define(name, self._view(name, query))
        self.workgroup = self._workgroup()

    def _compactor(self) -> FleetFunction:
        compactor = FleetFunction(
            self,
            "Compactor",
            bundle="history",
            handler="compact",
            config=self._config.model_copy(update={"sources": (), "subscriptions": ()}),
            memory_mb=2048,
            timeout=_TIMEOUT,
        )
        resource = compactor.function.node.default_child
        assert isinstance(resource, lambda_.CfnFunction)
        resource.ephemeral_storage = lambda_.CfnFunction.EphemeralStorageProperty(size=_SCRATCH_MB)
        # A late retry would only take the claim from the next run.
        compactor.function.configure_async_invoke(retry_attempts=0, max_event_age=Duration.minutes(4))
        # It can neither commit nor undo a commit: heads are only read, and the log is never written.
        grant_store(
            compactor,
            read=[HEADS, OVERFLOW, STARTED, SNAPSHOTS, CHANGES, CURSORS, RETENTION, tables.PREFIX],
            write=[RETENTION, tables.PREFIX],
            delete=CLEANED_PREFIXES,
        )
        return compactor

    def _add_alarms(self, alarms: Alarms) -> None:
        period = Duration.minutes(_PERIOD_MINUTES)
        alarms.add(
            "CompactorFailing",
            self.compactor.function.metric_errors(period=period),
            "The compactor crashed or timed out in two of its last three runs. No history is lost.",
            evaluation_periods=3,
            datapoints_to_alarm=2,
        )
        alarms.add(
            "CompactorBehind",
            cloudwatch.Metric(
                namespace=METRICS_NAMESPACE,
                metric_name=CAUGHT_UP,
                dimensions_map={"service": self._config.deploy.name},
                statistic="Sum",
                period=period,
            ),
            "The compactor has not run, or not caught up, for an hour. Athena's tables are that old.",
            evaluation_periods=60 // _PERIOD_MINUTES,
            comparison_operator=cloudwatch.ComparisonOperator.LESS_THAN_THRESHOLD,
            treat_missing_data=cloudwatch.TreatMissingData.BREACHING,
        )

    def _define(self, name: str, definition: glue.CfnTable.TableInputProperty) -> None:
        id = name.title().replace("_", "")
        glue.CfnTable(
            self, id, catalog_id=Aws.ACCOUNT_ID, database_name=self.database.ref, table_input=definition
        )

    def _table(self, table: Table) -> glue.CfnTable.TableInputProperty:
        bucket, root = bucket_and_prefix(self._config.store)
        location = f"s3://{bucket}/{root}{table.prefix}"
        return glue.CfnTable.TableInputProperty(
            name=table.name,
            description=table.description,
            table_type="EXTERNAL_TABLE",
            parameters={"EXTERNAL": "TRUE", "classification": "parquet"}
            | (self._projection(location) if table.daily else {}),
            partition_keys=_glue_columns({PARTITION: tables.TEXT} if table.daily else {}),
            storage_descriptor=glue.CfnTable.StorageDescriptorProperty(
                columns=_glue_columns(table.columns),
                location=location,
                number_of_buckets=-1,
                input_format=f"{_PARQUET}.MapredParquetInputFormat",
                output_format=f"{_PARQUET}.MapredParquetOutputFormat",
                serde_info=glue.CfnTable.SerdeInfoProperty(
                    serialization_library=f"{_PARQUET}.serde.ParquetHiveSerDe"
                ),
            ),
        )

    def _projection(self, location: str) -> dict[str, str]:
        """Athena works out the partitions, so nothing registers them. An empty one costs a listing."""
        retention = self._config.retention
        first = f"NOW-{retention.days + 2}DAYS" if retention else _FIRST_DAY
        days = {"type": "date", "format": "yyyy-MM-dd", "range": f"{first},NOW"}
        days |= {"interval": "1", "interval.unit": "DAYS"}
        return {
            "projection.enabled": "true",
            "storage.location.template": f"{location}{PARTITION}=${{{PARTITION}}}/",
            **{f"projection.{PARTITION}.{key}": value for key, value in days.items()},
        }

    def _view(self, name: str, query: Query) -> glue.CfnTable.TableInputProperty:
        """In the form in which Athena stores the result of CREATE VIEW."""
        definition = {
            "originalSql": query.sql,
            "catalog": "awsdatacatalog",
            "schema": self.database_name,
            "columns": [{"name": column, "type": type.trino} for column, type in query.columns.items()],
        }
        return glue.CfnTable.TableInputProperty(
            name=name,
            table_type="VIRTUAL_VIEW",
            owner=Aws.ACCOUNT_ID,  # The engine refuses a view that has none.
            parameters={"presto_view": "true", "comment": "Presto View"},
            view_original_text=f"/* Presto View: {b64encode(json.dumps(definition).encode()).decode()} */",
            view_expanded_text="/* Presto View */",
            partition_keys=[],
            storage_descriptor=glue.CfnTable.StorageDescriptorProperty(
                columns=_glue_columns(query.columns),
                number_of_buckets=-1,
                serde_info=glue.CfnTable.SerdeInfoProperty(),
            ),
        )

    def _workgroup(self) -> athena.CfnWorkGroup:
        # A bucket of their own: an age rule has no place in the store's, which may not even be ours.
        results = s3.Bucket(
            self,
            "Results",
            block_public_access=s3.BlockPublicAccess.BLOCK_ALL,
            encryption=s3.BucketEncryption.S3_MANAGED,
            enforce_ssl=True,
            # CloudFormation cannot delete a bucket that holds anything. This one empties itself.
            removal_policy=RemovalPolicy.RETAIN_ON_UPDATE_OR_DELETE,
            lifecycle_rules=[
                s3.LifecycleRule(
                    expiration=Duration.days(_RESULT_DAYS),
                    abort_incomplete_multipart_upload_after=Duration.days(1),
                )
            ],
        )
        acknowledge(results, "S1", "It holds only copies of query results, and CloudTrail logs each query.")
        group = athena.CfnWorkGroup
        return group(
            self,
            "Workgroup",
            name=self._config.deploy.name,
            recursive_delete_option=True,
            work_group_configuration=group.WorkGroupConfigurationProperty(
                enforce_work_group_configuration=True,
                bytes_scanned_cutoff_per_query=_SCAN_LIMIT_BYTES,
                engine_version=group.EngineVersionProperty(selected_engine_version="Athena engine version 3"),
                result_configuration=group.ResultConfigurationProperty(
                    output_location=results.s3_url_for_object("results/"),
                    encryption_configuration=group.EncryptionConfigurationProperty(
                        encryption_option="SSE_S3"
                    ),
                ),
            ),
        )


def _glue_columns(columns: Columns) -> list[glue.CfnTable.ColumnProperty]:
    return [glue.CfnTable.ColumnProperty(name=name, type=type.glue) for name, type in columns.items()]
