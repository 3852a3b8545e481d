"""Brings HyperPod's events to the AWS queue: this region's, and those that others forward here."""

from aws_cdk import Aws
from aws_cdk import aws_events as events
from aws_cdk import aws_events_targets as targets
from aws_cdk import aws_sqs as sqs
from constructs import Construct

from gpufleet.config.deploy import DeploySettings
from gpufleet.support.aws import HYPERPOD_DETAIL_TYPES, HYPERPOD_SOURCE


class HyperPodEvents(Construct):
    def __init__(self, scope: Construct, id: str, queue: sqs.IQueue, settings: DeploySettings) -> None:
        super().__init__(scope, id)
        events.Rule(
            self,
            "Rule",
            event_pattern=events.EventPattern(
                source=[HYPERPOD_SOURCE], detail_type=list(HYPERPOD_DETAIL_TYPES)
            ),
            targets=[targets.SqsQueue(queue, message_group_id="hyperpod")],
        )
        accounts = sorted(sender for sender in settings.forwarders if sender.isdigit())
        organizations = sorted(set(settings.forwarders) - set(accounts))
        if accounts:
            roots = [f"arn:{Aws.PARTITION}:iam::{account}:root" for account in accounts]
            self._admit(f"{settings.name}-accounts", {"AWS": roots}, {})
        if organizations:
            self._admit(
                f"{settings.name}-organizations", "*", {"StringEquals": {"aws:PrincipalOrgID": organizations}}
            )

    def _admit(self, id: str, principal: object, conditions: dict[str, object]) -> None:
        # Only AWS can send an event whose source starts with "aws.". One call may carry several sources.
        is_hyperpod = {"ForAllValues:StringEquals": {"events:source": HYPERPOD_SOURCE}}
        events.CfnEventBusPolicy(
            self,
            id,
            statement_id=id,
            statement={
                "Effect": "Allow",
                "Principal": principal,
                "Action": "events:PutEvents",
                "Resource": f"arn:{Aws.PARTITION}:events:{Aws.REGION}:{Aws.ACCOUNT_ID}:event-bus/default",
                "Condition": conditions | is_hyperpod,
            },
        )
