"""One cloud's schedule, queue and function. Clouds share none of them, so one that hangs delays no other."""

import json
from datetime import timedelta

from aws_cdk import Aws, Duration
from aws_cdk import aws_events as events
from aws_cdk import aws_iam as iam
from aws_cdk import aws_scheduler as scheduler
from aws_cdk import aws_sqs as sqs
from constructs import Construct

from gpufleet.clouds import cloud_named
from gpufleet.config import Config
from gpufleet.handlers.deployment import QUEUE_VARIABLE
from gpufleet.store.layout import HEADS, LOANS, OVERFLOW, RETENTION, SNAPSHOTS, SYNC_PREFIXES
from gpufleet_infra.function import FleetFunction
from gpufleet_infra.grants import grant_secrets, grant_statement, grant_store
from gpufleet_infra.network import join_subnets

_SPARE = timedelta(seconds=30)
# An id for each tick, or FIFO would take ticks within five minutes for duplicates.
_TICK = json.dumps({"tick": "<aws.scheduler.scheduled-time>"})


class CloudSync(Construct):
    def __init__(self, scope: Construct, cloud: str, config: Config, bus: events.IEventBus) -> None:
        super().__init__(scope, cloud.capitalize())
        self.cloud = cloud
        sources = tuple(source for source in config.sources if source.cloud == cloud)
        timeout = config.deadline + _SPARE
        self.dead_letters = self._queue("DeadLetters", retention=Duration.days(14))
        self.queue = self._queue(
            "Queue",
            retention=Duration.days(1),
            # Not the usual six timeouts: a message that is out blocks its scope.
            visibility=Duration.seconds(round((timeout + _SPARE).total_seconds())),
            dead_letters=sqs.DeadLetterQueue(queue=self.dead_letters, max_receive_count=3),
        )
        self.worker = FleetFunction(
            self,
            "Sync",
            bundle=cloud,
            handler="sync",
            config=config.model_copy(update={"sources": sources, "subscriptions": ()}),
            memory_mb=config.deploy.memory_mb,
            timeout=timeout,
            environment={QUEUE_VARIABLE: self.queue.queue_url},
            role_name=config.deploy.role_name(cloud, Aws.REGION),
        )
        self._grant(bus)
        if config.deploy.subnets and cloud_named(cloud).may_be_private:
            join_subnets(self.worker)
        mapping = self.worker.function.add_event_source_mapping(
            "Messages",
            event_source_arn=self.queue.queue_arn,
            batch_size=1,
            max_concurrency=config.deploy.concurrency,
            report_batch_item_failures=True,
        )
        self.schedule = self._schedule(config.interval)
        self.schedule.node.add_dependency(mapping)

    def _queue(
        self,
        id: str,
        retention: Duration,
        visibility: Duration | None = None,
        dead_letters: sqs.DeadLetterQueue | None = None,
    ) -> sqs.Queue:
        return sqs.Queue(
            self,
            id,
            fifo=True,
            content_based_deduplication=True,
            encryption=sqs.QueueEncryption.SQS_MANAGED,
            enforce_ssl=True,
            retention_period=retention,
            visibility_timeout=visibility,
            dead_letter_queue=dead_letters,
        )

    def _grant(self, bus: events.IEventBus) -> None:
        worker, sources = self.worker, self.worker.config.sources
        prefixes = [f"{prefix}{self.cloud}/" for prefix in SYNC_PREFIXES]
        grant_store(worker, read=[*prefixes, f"{RETENTION}{self.cloud}/"], write=prefixes)
        if cloud_named(self.cloud).traits.borrows_machines:
            grant_store(worker, read=[HEADS, OVERFLOW, SNAPSHOTS, LOANS], write=[LOANS])
        grant_secrets(worker, (s.credentials.removeprefix("secret:") for s in sources if s.credentials))
        self.queue.grant_consume_messages(worker.role)
        self.queue.grant_send_messages(worker.role)
        worker.role.add_to_policy(
            iam.PolicyStatement(
                actions=["events:DescribeEventBus", "events:PutEvents"], resources=[bus.event_bus_arn]
            )
        )
        declared = (each for source in sources for each in cloud_named(self.cloud).role_statements(source))
        for statement in {json.dumps(each): each for each in declared}.values():
            grant_statement(
                worker, statement, "The call takes no resource, or its resources are found at run time."
            )

    def _schedule(self, interval: timedelta) -> scheduler.CfnSchedule:
        own_account = {"StringEquals": {"aws:SourceAccount": Aws.ACCOUNT_ID}}
        role = iam.Role(
            self,
            "ScheduleRole",
            assumed_by=iam.ServicePrincipal("scheduler.amazonaws.com", conditions=own_account),
        )
        self.queue.grant(role, "sqs:SendMessage")
        minutes = interval // timedelta(minutes=1)
        schedule = scheduler.CfnSchedule(
            self,
            "Schedule",
            schedule_expression=f"rate({minutes} minute{'s' * (minutes > 1)})",
            flexible_time_window=scheduler.CfnSchedule.FlexibleTimeWindowProperty(mode="OFF"),
            target=scheduler.CfnSchedule.TargetProperty(
                arn=self.queue.queue_arn,
                role_arn=role.role_arn,
                input=_TICK,
                sqs_parameters=scheduler.CfnSchedule.SqsParametersProperty(message_group_id="ticks"),
                retry_policy=scheduler.CfnSchedule.RetryPolicyProperty(
                    maximum_event_age_in_seconds=60, maximum_retry_attempts=2
                ),
            ),
        )
        schedule.node.add_dependency(role)
        return schedule
