"""One loopback server that stands in for every subscription's target. The path names the subscription."""

import json
from collections import defaultdict

from gpufleet_sim.http import HttpServer, Interrupt, Reply

ROUTING_KEY = "0" * 32


class Peers(HttpServer):
    def __init__(self):
        super().__init__()
        self.reset()

    def reset(self):
        self.taken, self.offered, self.faults = defaultdict(list), defaultdict(list), {}
        """A fault is a reply, a status, a way to misbehave, or a function of the body that gives one."""

    def answer(self, request):
        name, body = request.path.split("/")[1], json.loads(request.body)
        self.offered[name].append(body)
        fault = self.faults.get(name)
        if fault := fault(body) if callable(fault) else fault:
            raise Interrupt(Reply({}, fault) if isinstance(fault, int) else fault)
        self.taken[name].append(body)
        return Reply({}, 202)

    def refusal(self, kind, call):
        return Reply({}, 500)

    def subscription(self, name, target, keep, **keys):
        """Its table. `keep(name, text)` stores a secret, and returns a reference to it."""
        url = f"{self.endpoint}/{name}"
        if target == "pagerduty":
            return {"name": name, target: keep(name, ROUTING_KEY), "endpoint": url, **keys}
        address = url.replace("http:", "json:") if target == "apprise" else url
        return {"name": name, target: keep(name, address), **keys}

    def drain(self, name):
        return self.taken.pop(name, [])

    def actions(self, name):
        """Drains what PagerDuty was asked to do."""
        return [body["event_action"] for body in self.drain(name)]

    def names(self, name):
        """Drains the names of a webhook's events."""
        return [body["type"].removeprefix("gpufleet.") for body in self.drain(name)]


def in_files(folder):
    def keep(name, text):
        (folder / f"{name}.secret").write_text(text)
        return f"file:{folder}/{name}.secret"

    return keep


def alarm_message(before, after, metric="Ticks"):
    """What CloudWatch tells SNS when an alarm changes state, without the fields that gpufleet ignores."""
    message = {
        "AlarmName": "gpufleet-AwsNotRunning",
        "AlarmDescription": "The aws function has dispatched no tick.",
        "AWSAccountId": "111122223333",
        "AlarmArn": "arn:aws:cloudwatch:us-east-1:111122223333:alarm:gpufleet-AwsNotRunning",
        "OldStateValue": before,
        "NewStateValue": after,
        "StateChangeTime": "2027-01-01T00:00:00.000+0000",
        "Trigger": {"MetricName": metric},
    }
    return json.dumps(message)
