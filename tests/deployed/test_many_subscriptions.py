"""A large stack stays within the limits of CloudFormation, Lambda and IAM."""

import json

from tests.delivery.test_subscriptions_construct import routes_of
from tests.infra.synth import EVERYTHING, listed, synth


def test_sixty_slack_subscriptions_fit_in_a_stack_with_four_clouds(tmp_path):
    tables = [
        {"name": f"team-{n}", "slack": f"secret:gpufleet/team-{n}", "owners": str(n)} for n in range(60)
    ]
    clouds = [each for each in EVERYTHING["source"] if each["cloud"] != "kubernetes"]
    stack = synth(tmp_path, source=clouds, subscription=tables)
    assert len(stack.resources) <= 500 and stack.path.stat().st_size < 1_000_000
    routes = [routes_of(each) for each in stack.all("AWS::Lambda::Function", "Notify").values()]
    assert sorted(name for each in routes for name in each) == sorted(table["name"] for table in tables)
    assert [name for each in routes for name, route in each.items() if "alarms" in route] == ["team-0"]
    for each in routes:
        longest = {name: route | {"queue": "q" * 80} for name, route in each.items()}
        assert len(json.dumps(longest, separators=(",", ":"))) < 3900
    for policy in stack.all("AWS::IAM::Policy", "Notify").values():
        resources = [r for each in policy["PolicyDocument"]["Statement"] for r in listed(each["Resource"])]
        assert len(resources) * 130 < 10_240
