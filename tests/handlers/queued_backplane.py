"""The backplane with an SQS queue, whose messages a test hands to the function as Lambda would."""

import json
from collections import deque
from itertools import count
from uuid import uuid4

from gpufleet.support.aws import HYPERPOD_DETAIL_TYPES
from gpufleet_sim.backplane import Backplane
from gpufleet_sim.http import Reply
from gpufleet_sim.world import habits_of

USUAL = habits_of("aws")


class QueuedBackplane(Backplane):
    def __init__(self, clock):
        super().__init__(clock)
        self.clock, self.records, self.refuses_messages = clock, deque(), False
        self._ids = count()

    @property
    def queue_url(self):
        return f"{self.endpoint}/111122223333/jobs.fifo"

    def send(self, body, group):
        attributes = {
            "MessageGroupId": group,
            "SentTimestamp": str(int(self.clock().timestamp() * 1000)),
            "ApproximateReceiveCount": "1",
        }
        self.records.append({"messageId": str(next(self._ids)), "body": body, "attributes": attributes})

    def tick(self):
        self.send(json.dumps({"tick": self.clock().isoformat()}), "ticks")

    def hyperpod_event(self, **envelope):
        self.send(json.dumps(hyperpod_event(**envelope)), "hyperpod")

    def answer(self, request):
        if request.headers.get("X-Amz-Target") != "AmazonSQS.SendMessage":
            return super().answer(request)
        message = json.loads(request.body)
        if self.refuses_messages or len(message["MessageGroupId"]) > 128:
            return Reply({"__type": "InvalidParameterValue"}, 400)
        self.send(message["MessageBody"], message["MessageGroupId"])
        return Reply({})


def hyperpod_event(account=USUAL.account, region=USUAL.region):
    """A synthetic wake-up, in EventBridge's envelope."""
    return {
        "id": str(uuid4()),
        "time": "2027-01-01T00:00:00Z",
        "source": "aws.sagemaker",
        "detail-type": HYPERPOD_DETAIL_TYPES[2],
        "account": account,
        "region": region,
        "resources": [f"arn:aws:sagemaker:{region}:{account}:cluster/abcdef123456"],
        "detail": {"EventDetails": {"ResourceType": "Instance", "EventLevel": "Warn"}},
    }


def metrics_in(log):
    """(name, dimensions, value) for each metric that CloudWatch would take from these lines."""
    lines = (json.loads(line) for line in log.splitlines() if line.startswith('{"_aws"'))
    return [
        (metric["Name"], {name: line[name] for name in group["Dimensions"][0]}, line[metric["Name"]][0])
        for line in lines
        for group in line["_aws"]["CloudWatchMetrics"]
        for metric in group["Metrics"]
    ]
