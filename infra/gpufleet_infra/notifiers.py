"""The functions that serve the targets which EventBridge cannot call. Each kind of target has its own."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta

from aws_cdk import Duration, Stack
from aws_cdk import aws_events as events
from aws_cdk import aws_events_targets as event_targets
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_sns as sns
from aws_cdk import aws_sns_subscriptions as sns_subscriptions
from aws_cdk import aws_sqs as sqs
from constructs import Construct

from gpufleet.config import Config
from gpufleet.config.subscription import DIRECT_TARGETS, Subscription
from gpufleet.delivery.filter import reaches_people
from gpufleet.handlers.alarms import hearers_of_alarms
from gpufleet.handlers.deployment import ROUTES_VARIABLE, Route
from gpufleet.store import layout
from gpufleet_infra.alarms import Alarms
from gpufleet_infra.function import FleetFunction
from gpufleet_infra.grants import grant_secrets, grant_store

_TIMEOUT = timedelta(seconds=90)
# A function's routes must fit in Lambda's 4 KB of environment. These are their sizes at most, names aside.
_ROUTES_BYTES, _QUEUE_BYTES, _TOPIC_BYTES = 3800, 100, 330
_READ = (
    *(layout.HEADS, layout.OVERFLOW, layout.STARTED, layout.SNAPSHOTS, layout.CHANGES),
    *(layout.RETENTION, layout.CURSORS, layout.SILENCES),
)


def by_function(config: Config) -> dict[str, list[Subscription]]:
    """The subscriptions that each function serves, by its construct's id."""
    served, sizes = defaultdict(list), defaultdict[str, int](int)
    for each in (s for s in config.subscriptions if s.email or s.target in DIRECT_TARGETS):
        sizes[each.target] += len(each.name) + _QUEUE_BYTES + _TOPIC_BYTES * bool(each.email)
        part = sizes[each.target] // (_ROUTES_BYTES - _QUEUE_BYTES - _TOPIC_BYTES)
        served[f"Notify {each.target}{part or ''}"].append(each)
    return served


class Notifier(Construct):
    """It can read the secrets, or publish to the topics, of its own subscriptions and no other."""

    def __init__(
        self, scope: Construct, id: str, config: Config, served: Sequence[Subscription], alarms: Alarms
    ) -> None:
        super().__init__(scope, id)
        self._routes: dict[str, Route] = {}
        self._hearers = hearers_of_alarms(config) & {each.name for each in served}
        target = served[0].target
        self._worker = worker = FleetFunction(
            self,
            "Worker",
            bundle=target if target in ("apprise", "webhook") else "notify",
            handler="notify",
            config=config.model_copy(update={"sources": (), "subscriptions": tuple(served)}),
            memory_mb=512,
            timeout=_TIMEOUT,
        )
        grant_secrets(worker, (r.removeprefix("secret:") for each in served for r in each.references))
        if any(map(reaches_people, served)):
            grant_store(worker, read=_READ, write=[layout.CURSORS])
            self._add_tick(config.interval, target, alarms)
        if self._hearers:
            alarms.topic.add_subscription(sns_subscriptions.LambdaSubscription(worker.function))

    def serve(self, subscription: Subscription, queue: sqs.Queue, topic: sns.Topic | None) -> None:
        worker, route = self._worker, Route(queue=queue.queue_name)
        if topic:
            route["topic"] = topic.topic_arn
            topic.grant_publish(worker.role)
        if subscription.name in self._hearers:
            route["alarms"] = True
        self._routes[subscription.name] = route
        worker.function.add_environment(ROUTES_VARIABLE, Stack.of(self).to_json_string(self._routes))
        queue.grant_consume_messages(worker.role)
        # One event at a time, so that a failure repeats no other; two at once, for Slack's rate limit.
        lambda_.EventSourceMapping(
            self,
            f"From {subscription.name}",
            target=worker.function,
            event_source_arn=queue.queue_arn,
            batch_size=1,
            max_concurrency=2,
        ).node.add_dependency(worker.role)

    def _add_tick(self, interval: timedelta, target: str, alarms: Alarms) -> None:
        function, period = self._worker.function, Duration.minutes(interval // timedelta(minutes=1))
        events.Rule(
            self,
            "Tick",
            schedule=events.Schedule.rate(period),
            targets=[event_targets.LambdaFunction(function)],
        )
        alarms.add(
            f"{self.node.id} Failing",
            function.metric_errors(period=period),
            f"Delivery to {target} keeps failing. The log of {function.function_name} says why.",
            evaluation_periods=5,
            datapoints_to_alarm=3,
        )
