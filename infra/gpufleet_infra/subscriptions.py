"""For each `[[subscription]]`: a rule, a role that may reach its one target, dead letters and their alarm.

EventBridge delivers as that role, so the policy of a queue, topic or function that the stack does not own
is never written: CloudFormation would replace it whole.
"""

from collections.abc import Iterator
from typing import Any

from aws_cdk import Aws, Duration
from aws_cdk import aws_events as events
from aws_cdk import aws_iam as iam
from aws_cdk import aws_sns as sns
from aws_cdk import aws_sns_subscriptions as sns_subscriptions
from aws_cdk import aws_sqs as sqs
from constructs import Construct

from gpufleet.config import Config
from gpufleet.config.subscription import Subscription
from gpufleet.delivery.filter import EventFilter, rule_problems
from gpufleet.errors import ConfigError
from gpufleet_infra.alarms import Alarms
from gpufleet_infra.nag import acknowledge
from gpufleet_infra.notifiers import Notifier, by_function

_ACTIONS = {
    "sqs": "sqs:SendMessage",
    "sns": "sns:Publish",
    "lambda": "lambda:InvokeFunction",
    "events": "events:PutEvents",
}
_RULE_RETRIES = events.CfnRule.RetryPolicyProperty(
    maximum_event_age_in_seconds=86400, maximum_retry_attempts=185
)
# An hour of tries. Invoked by the rule itself, the function would get three, within three minutes.
_NOTIFY_PAUSE_SECONDS = 120
_NOTIFY_TRIES = 30
_EVENTBRIDGE = "events.amazonaws.com"


class Subscriptions(Construct):
    def __init__(
        self, scope: Construct, id: str, *, config: Config, bus: events.IEventBus, alarms: Alarms
    ) -> None:
        if problems := list(_problems(config)):
            raise ConfigError("\n  ".join(["These subscriptions cannot be deployed:", *problems]))
        super().__init__(scope, id)
        self._config = config
        self._bus = bus.event_bus_arn if str(config.bus).startswith("arn:") else bus.event_bus_name
        # Not inside a subscription: several may share one, and renaming a subscription must not replace it.
        self.queues = {name: self._new_queue(name) for name in _new_names(config, "sqs")}
        self.topics = {
            name: sns.Topic(self, f"Topic {name}", topic_name=name, enforce_ssl=True)
            for name in _new_names(config, "sns")
        }
        self._notifiers: dict[str, Notifier] = {}
        for name, served in by_function(config).items():
            notifier = Notifier(self, name, config, served, alarms)
            self._notifiers |= {each.name: notifier for each in served}
        for subscription in config.subscriptions:
            own = Construct(self, f"To {subscription.name}")
            dead_letters = _queue(own, "DeadLetters")
            acknowledge(dead_letters, "SQS3", "This is the dead-letter queue.")
            self._add_rule(own, subscription, dead_letters)
            alarms.add_dead_letters(
                f"Undelivered {subscription.name}",
                dead_letters,
                f"Events did not reach the subscription {subscription.name}. They wait in "
                f"{dead_letters.queue_name} for 14 days; docs/subscriptions.md says how to send them again.",
            )

    def _add_rule(self, own: Construct, subscription: Subscription, dead_letters: sqs.Queue) -> None:
        service, arn = self._destination(own, subscription, dead_letters)
        role = self._delivery_role(own, subscription, service, arn)
        is_fifo = (subscription.sqs or "").endswith(".fifo")
        # The L2 rule has no `$or`, and its targets write resource policies.
        target = events.CfnRule.TargetProperty(
            id="subscriber",
            arn=arn,
            role_arn=role.role_arn,
            dead_letter_config=events.CfnRule.DeadLetterConfigProperty(arn=dead_letters.queue_arn),
            retry_policy=None if service == "events" else _RULE_RETRIES,  # A bus as target refuses one.
            sqs_parameters=events.CfnRule.SqsParametersProperty(message_group_id="gpufleet")
            if is_fifo
            else None,
        )
        rule = events.CfnRule(
            own,
            "Rule",
            description=f"gpufleet subscription {subscription.name}",
            event_bus_name=self._bus,
            event_pattern=EventFilter.of(subscription).pattern(),
            state="ENABLED",
            targets=[target],
        )
        rule.node.add_dependency(role)
        # Dead letters are sent by the service itself, not by the role.
        dead_letters.add_to_resource_policy(
            iam.PolicyStatement(
                principals=[iam.ServicePrincipal(_EVENTBRIDGE)],
                actions=[_ACTIONS["sqs"]],
                resources=[dead_letters.queue_arn],
                conditions={"ArnEquals": {"aws:SourceArn": rule.attr_arn}},
            )
        )

    def _destination(
        self, own: Construct, subscription: Subscription, dead_letters: sqs.Queue
    ) -> tuple[str, str]:
        """The service and the ARN that the rule delivers to."""
        address = subscription.address
        match subscription.target:
            case "sqs":
                return "sqs", self.queues[address].queue_arn if address in self.queues else address
            case "sns":
                return "sns", self.topics[address].topic_arn if address in self.topics else address
            case "lambda":
                return "lambda", _arn("lambda", "function:", address)
            case "bus":
                return "events", _arn("events", "event-bus/", address)
            case _:
                return "sqs", self._notifier_queue(own, subscription, dead_letters).queue_arn

    def _delivery_role(self, own: Construct, subscription: Subscription, service: str, arn: str) -> iam.Role:
        statements = [iam.PolicyStatement(actions=[_ACTIONS[service]], resources=[arn])]
        if notifier := self._notifiers.get(subscription.name):
            # No policy outside the stack names it, so the queues of one function share a role.
            shared = notifier.node.try_find_child("Role") or _role(notifier)
            assert isinstance(shared, iam.Role)
            shared.add_to_policy(statements[0])
            return shared
        if service in ("sqs", "sns") and arn.startswith("arn:") and self._config.deploy.kms_keys:
            statements.append(
                iam.PolicyStatement(
                    actions=["kms:Decrypt", "kms:GenerateDataKey"],
                    resources=list(self._config.deploy.kms_keys),
                    conditions={"StringLike": {"kms:ViaService": f"{service}.*.amazonaws.com"}},
                )
            )
        return _role(own, {"Deliver": iam.PolicyDocument(statements=statements)})

    def _notifier_queue(
        self, own: Construct, subscription: Subscription, dead_letters: sqs.Queue
    ) -> sqs.Queue:
        queue = _queue(
            own,
            "Queue",
            enforce_ssl=False,
            visibility_timeout=Duration.seconds(_NOTIFY_PAUSE_SECONDS),
            dead_letter_queue=sqs.DeadLetterQueue(queue=dead_letters, max_receive_count=_NOTIFY_TRIES),
        )
        # A stack holds only 500 resources, and that policy would be one more for each subscription.
        acknowledge(queue, "SQS4", "Only EventBridge and Lambda are allowed to call it, and they use TLS.")
        topic = _mailing_list(own, subscription) if subscription.email else None
        self._notifiers[subscription.name].serve(subscription, queue, topic)
        return queue

    def _new_queue(self, name: str) -> sqs.Queue:
        fifo = name.endswith(".fifo") or None
        queue = _queue(
            self,
            f"Queue {name}",
            queue_name=name,
            fifo=fifo,
            content_based_deduplication=fifo,  # EventBridge sends no deduplication id
            visibility_timeout=Duration.minutes(5),
        )
        acknowledge(queue, "SQS3", "An event stays until its reader takes it; the rule has dead letters.")
        return queue


def _role(scope: Construct, policies: dict[str, iam.PolicyDocument] | None = None) -> iam.Role:
    this_account = {"StringEquals": {"aws:SourceAccount": Aws.ACCOUNT_ID}}
    principal = iam.ServicePrincipal(_EVENTBRIDGE, conditions=this_account)
    return iam.Role(scope, "Role", assumed_by=principal, inline_policies=policies)


def _queue(scope: Construct, id: str, enforce_ssl: bool = True, **options: Any) -> sqs.Queue:
    return sqs.Queue(
        scope,
        id,
        encryption=sqs.QueueEncryption.SQS_MANAGED,
        enforce_ssl=enforce_ssl,
        retention_period=Duration.days(14),
        **options,
    )


def _mailing_list(own: Construct, subscription: Subscription) -> sns.Topic:
    topic = sns.Topic(own, "Topic", display_name="gpufleet", enforce_ssl=True)
    for mailbox in subscription.email:
        topic.add_subscription(sns_subscriptions.EmailSubscription(mailbox))
    return topic


def _new_names(config: Config, target: str) -> list[str]:
    addresses = {s.address for s in config.subscriptions if s.target == target}
    return sorted(address for address in addresses if not address.startswith("arn:"))


def _arn(service: str, kind: str, name_or_arn: str) -> str:
    own = f"arn:{Aws.PARTITION}:{service}:{Aws.REGION}:{Aws.ACCOUNT_ID}:{kind}"
    return name_or_arn if name_or_arn.startswith("arn:") else own + name_or_arn


def _problems(config: Config) -> Iterator[str]:
    for subscription in config.subscriptions:
        yield from rule_problems(subscription)
        if not subscription.is_deployable:
            yield f'subscription {subscription.name!r}: Lambda reads no env: or file:; write "secret:NAME"'
        if subscription.bus and subscription.bus == config.bus:
            yield f"subscription {subscription.name!r}: its events are on that bus already; name another"
