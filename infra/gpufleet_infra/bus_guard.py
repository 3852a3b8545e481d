"""Fails a deploy that would delete the stack's bus. This file is the whole code of a custom resource.

CloudFormation removes a resource under the policy of the template that is already deployed, and gpufleet
0.1.0 did not retain its bus. No new template can change that in the same step. But resources are removed
last, so a failure here rolls the update back while the bus is still there.
"""

import json
from typing import Any
from urllib.request import Request, urlopen

from botocore.exceptions import ClientError
from botocore.session import Session

RETAINED = "gpufleet's events. This bus outlives its stack."
"""The description by which a retained bus is known."""


def _unretained_bus(stack: str, logical_id: str) -> str | None:
    client: Any = Session().create_client
    try:
        found = client("cloudformation").describe_stack_resource(
            StackName=stack, LogicalResourceId=logical_id
        )
        bus = client("events").describe_event_bus(Name=found["StackResourceDetail"]["PhysicalResourceId"])
    except ClientError as error:
        # The first means that the stack has no such resource, and the second that the bus is gone.
        if error.response["Error"]["Code"] in ("ValidationError", "ResourceNotFoundException"):
            return None
        raise
    return None if bus.get("Description") == RETAINED else bus["Name"]


def _refusal(event: dict[str, Any]) -> str | None:
    if event["RequestType"] != "Create":
        return None
    try:
        bus = _unretained_bus(event["StackId"], event["ResourceProperties"]["BusLogicalId"])
    except Exception as error:  # Without an answer, CloudFormation would only report a timeout.
        return f"Could not learn whether this deploy would delete the stack's bus: {error}"
    return bus and (
        f"This deploy would delete the bus {bus} and its archive. "
        f'Deploy once with bus = "{bus}" and without existing_bus, and then turn it on.'
    )


def handler(event: dict[str, Any], context: object) -> None:
    refusal = _refusal(event)
    answer = {key: event[key] for key in ("StackId", "RequestId", "LogicalResourceId")}
    answer |= {"PhysicalResourceId": "bus-guard", "Status": "FAILED" if refusal else "SUCCESS"}
    body = json.dumps(answer | {"Reason": refusal or "No bus would be deleted."}).encode()
    # The URL is signed for an empty content type.
    urlopen(Request(event["ResponseURL"], body, {"Content-Type": ""}, method="PUT"), timeout=20).close()
