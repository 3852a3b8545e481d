"""Alarms, and the topic that they tell."""

from typing import Any

from aws_cdk import Aws, Duration
from aws_cdk import aws_cloudwatch as cloudwatch
from aws_cdk import aws_cloudwatch_actions as actions
from aws_cdk import aws_iam as iam
from aws_cdk import aws_sns as sns
from aws_cdk import aws_sns_subscriptions as subscriptions
from aws_cdk import aws_sqs as sqs
from constructs import Construct

from gpufleet.config.deploy import DeploySettings


class Alarms(Construct):
    def __init__(self, scope: Construct, id: str, settings: DeploySettings) -> None:
        super().__init__(scope, id)
        self.all: list[cloudwatch.Alarm] = []
        self.topic = (
            sns.Topic.from_topic_arn(self, "Topic", settings.alarm_topic)
            if settings.alarm_topic
            else self._new_topic()
        )
        for address in dict.fromkeys(settings.alarm_emails):
            self.topic.add_subscription(subscriptions.EmailSubscription(address))

    def add(self, id: str, metric: cloudwatch.IMetric, description: str, **options: Any) -> None:
        """By default it fires on one value of 1 or more. `options` are those of `cloudwatch.Alarm`."""
        defaults: dict[str, Any] = {
            "threshold": 1,
            "evaluation_periods": 1,
            "treat_missing_data": cloudwatch.TreatMissingData.NOT_BREACHING,
        }
        alarm = cloudwatch.Alarm(self, id, metric=metric, alarm_description=description, **defaults | options)
        alarm.add_alarm_action(actions.SnsAction(self.topic))
        alarm.add_ok_action(actions.SnsAction(self.topic))
        self.all.append(alarm)

    def add_dead_letters(self, id: str, queue: sqs.IQueue, description: str) -> None:
        waiting = queue.metric_approximate_number_of_messages_visible(period=Duration.minutes(5))
        self.add(id, waiting, description)

    def _new_topic(self) -> sns.ITopic:
        topic = sns.Topic(self, "Topic", enforce_ssl=True)
        # The TLS rule replaces the default policy, which is what would have let CloudWatch publish.
        topic.add_to_resource_policy(
            iam.PolicyStatement(
                principals=[iam.ServicePrincipal("cloudwatch.amazonaws.com")],
                actions=["sns:Publish"],
                resources=[topic.topic_arn],
                conditions={"StringEquals": {"aws:SourceAccount": Aws.ACCOUNT_ID}},
            )
        )
        return topic
