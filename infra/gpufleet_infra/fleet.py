"""The whole deployment, as a construct for any CDK app."""

from aws_cdk import Duration, RemovalPolicy
from aws_cdk import aws_s3 as s3
from constructs import Construct

from gpufleet.config import Config
from gpufleet.handlers.messages import HYPERPOD_CLOUD
from gpufleet.history import tables
from gpufleet.store.objects import bucket_and_prefix
from gpufleet_infra.alarms import Alarms
from gpufleet_infra.analytics import Analytics
from gpufleet_infra.bus import event_bus
from gpufleet_infra.cloud_sync import CloudSync
from gpufleet_infra.hyperpod_events import HyperPodEvents
from gpufleet_infra.monitoring import Monitoring
from gpufleet_infra.nag import acknowledge
from gpufleet_infra.problems import check_deployable
from gpufleet_infra.subscriptions import Subscriptions

_OLD_VERSION_DAYS = 7


class GpuFleet(Construct):
    def __init__(self, scope: Construct, id: str, *, config: Config) -> None:
        check_deployable(config)
        super().__init__(scope, id)
        self.config = config
        self.bucket = self._bucket()
        self.bus = event_bus(self, config)
        self.alarms = Alarms(self, "Alarms", config.deploy)
        self.subscriptions = Subscriptions(
            self, "Subscriptions", config=config, bus=self.bus, alarms=self.alarms
        )
        clouds = sorted({source.cloud for source in config.sources})
        self.syncs = {cloud: CloudSync(self, cloud, config, self.bus) for cloud in clouds}
        for sync in self.syncs.values():
            sync.schedule.node.add_dependency(self.bucket, self.subscriptions)
        if HYPERPOD_CLOUD in self.syncs:
            # This id is part of deployed logical ids, so changing it would replace those resources.
            HyperPodEvents(self, "HyperPodCues", self.syncs[HYPERPOD_CLOUD].queue, config.deploy)
        self.analytics = Analytics(self, "Analytics", config, self.alarms)
        self.analytics.schedule.node.add_dependency(self.bucket)
        self.monitoring = Monitoring(self, "Monitoring", config, list(self.syncs.values()), self.alarms)

    def _bucket(self) -> s3.IBucket:
        name, root = bucket_and_prefix(self.config.store)
        if self.config.deploy.existing_bucket:
            return s3.Bucket.from_bucket_name(self, "Bucket", name)
        # Kept on destroy, but not when a first deploy rolls back: its name would block the second.
        kept = RemovalPolicy.RETAIN_ON_UPDATE_OR_DELETE
        bucket = s3.Bucket(
            self,
            "Bucket",
            bucket_name=name,
            block_public_access=s3.BlockPublicAccess.BLOCK_ALL,
            encryption=s3.BucketEncryption.S3_MANAGED,
            enforce_ssl=True,
            removal_policy=kept,
            versioned=True,
            # No current object expires by age: S3 cannot see which ones a head still points to.
            lifecycle_rules=[
                s3.LifecycleRule(
                    abort_incomplete_multipart_upload_after=Duration.days(1),
                    noncurrent_version_expiration=Duration.days(_OLD_VERSION_DAYS),
                    expired_object_delete_marker=True,
                ),
                # These are rewritten all day, and can be made again.
                s3.LifecycleRule(prefix=root + tables.PREFIX, noncurrent_version_expiration=Duration.days(1)),
            ],
        )
        if bucket.policy:
            bucket.policy.apply_removal_policy(kept)
        acknowledge(bucket, "S1", "Access logs would outgrow the store; CloudTrail data events can audit it.")
        return bucket
