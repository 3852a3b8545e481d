"""Lets botocore sign and send the requests of EC2 and Auto Scaling, but not model or parse their replies.

Loading EC2's model takes as long as the rest of a small sync, and a p5 lists 32 network interfaces.
"""

import re
from email.utils import parsedate_to_datetime
from typing import Any
from xml.etree import ElementTree

from botocore.loaders import Loader

from gpufleet.clouds.aws.permissions import OPERATIONS
from gpufleet.support.failures import Malformed

Json = dict[str, Any]

SERVICES = {
    "ec2": {"serviceId": "EC2", "protocol": "ec2", "apiVersion": "2016-11-15"},
    "autoscaling": {"serviceId": "Auto Scaling", "protocol": "query", "apiVersion": "2011-01-01"},
}
_PARAMETERS = {
    "Filters": {"shape": "Filters", "locationName": "Filter"},
    "AutoScalingGroupNames": {"shape": "Texts"},
    "IncludeManagedResources": {"shape": "Flag"},
    "MaxResults": {"shape": "Number"},
    "MaxRecords": {"shape": "Number"},
    "NextToken": {"shape": "Text"},
}
_SHAPES = {
    "Request": {"type": "structure", "members": _PARAMETERS},
    "Filters": {"type": "list", "member": {"shape": "Filter"}},
    "Filter": {
        "type": "structure",
        "members": {"Name": {"shape": "Text"}, "Values": {"shape": "Texts", "locationName": "Value"}},
    },
    "Texts": {"type": "list", "member": {"shape": "Text"}},
    "Text": {"type": "string"},
    "Flag": {"type": "boolean"},
    "Number": {"type": "integer"},
}
_INTERFACES, _END_OF_INTERFACES = b"<networkInterfaceSet>", b"</networkInterfaceSet>"


class Models(Loader):
    """botocore's models, except that those of `SERVICES` hold only the requests that gpufleet makes."""

    def load_service_model(self, service_name: str, type_name: str, api_version: str | None = None) -> Any:
        if service_name not in SERVICES or type_name != "service-2":
            return super().load_service_model(service_name, type_name, api_version)
        request = {"http": {"method": "POST", "requestUri": "/"}, "input": {"shape": "Request"}}
        names = (each.name for each in OPERATIONS if each.grant.startswith(f"{service_name}:"))
        return {
            "metadata": SERVICES[service_name] | {"endpointPrefix": service_name, "signatureVersion": "v4"},
            "operations": {name: {"name": name, **request} for name in names},
            "shapes": _SHAPES,
        }


def take_xml_as_it_is(response_dict: Json, customized_response_dict: Json, **_: Any) -> None:
    """Gives the reply as `Root`, an element, with AWS's own time as `Date`."""
    if response_dict["status_code"] >= 300:
        return  # botocore reads AWS's own errors well.
    body = re.sub(rb' xmlns="[^"]*"', b"", _without_interfaces(response_dict["body"]), count=1)
    try:
        root = ElementTree.fromstring(body)
    except ElementTree.ParseError:
        raise Malformed("the reply is not XML") from None
    date = response_dict["headers"].get("date")
    customized_response_dict.update(Root=root, Date=parsedate_to_datetime(date) if date else None)
    response_dict["body"] = b"<taken/>"


def _without_interfaces(body: bytes) -> bytes:
    kept, start = [], 0
    while (cut := body.find(_INTERFACES, start)) >= 0 and (end := body.find(_END_OF_INTERFACES, cut)) >= 0:
        kept.append(body[start:cut])
        start = end + len(_END_OF_INTERFACES)
    return b"".join([*kept, body[start:]])
