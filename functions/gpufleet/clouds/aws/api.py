"""Requests to AWS through botocore, their errors, and whole listings. botocore itself never retries."""

import json
import re
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import botocore
from botocore import exceptions
from botocore.config import Config
from botocore.credentials import Credentials
from botocore.parsers import ResponseParserError

from gpufleet.adapter.caller import CALL_TIMEOUT_SECONDS, Caller, Operation
from gpufleet.clouds.aws import permissions, xml_api
from gpufleet.clouds.aws.source import ALWAYS_ENABLED, HYPERPOD_REGIONS, AwsSource
from gpufleet.support.aws import STS_IS_OFF, bad_certificate, explain, is_refusal
from gpufleet.support.aws_login import LoginSession, NoMfaCode
from gpufleet.support.failures import (
    BadCredentials,
    CloudError,
    Denied,
    Gone,
    Malformed,
    Throttled,
    Unavailable,
    error_for_status,
)
from gpufleet.support.redaction import HIDDEN, shown

Json = dict[str, Any]

_CONFIG = Config(
    connect_timeout=5,
    read_timeout=CALL_TIMEOUT_SECONDS,
    retries={"mode": "standard", "total_max_attempts": 1},
    max_pool_connections=64,
    user_agent_extra="gpufleet",
)
# Reading the service models is most of what a client costs, so all sessions share them.
_models = cache(xml_api.Models)

_THROTTLED = {"Throttling", "ThrottlingException", "TooManyRequestsException", "RequestLimitExceeded"}
_OF_A_REGION = ("ListClusters", "ListTrainingPlans", "DescribeInstances", "DescribeCapacityReservations")
_DENIED = ("AccessDenied", "UnauthorizedOperation")
_UNKNOWN_KEY = {"UnrecognizedClientException", "InvalidClientTokenId", "AuthFailure"}
_REFUSED = {
    *_UNKNOWN_KEY,
    *("ExpiredToken", "ExpiredTokenException", "RequestExpired", "MissingAuthenticationTokenException"),
    *("InvalidSignatureException", "SignatureDoesNotMatch", "IncompleteSignatureException"),
}
_NOT_FOUND = re.compile(r"could not find|not found|does not exist", re.IGNORECASE)
# EC2 ends a refusal with a long code that differs each time.
_ENCODED = re.compile(r"\.? *Encoded authorization failure message.*", re.DOTALL)


class ClosedRegion(Denied):
    """The service is not offered in the region, or the account may not use it. This proves no absence."""


class NotOffered(ClosedRegion):
    """AWS says that HyperPod is not offered in the region."""


class NotEnabled(ClosedRegion):
    """An opt-in region does not know the keys. It says the same of bad ones."""


class StsIsOff(Denied):
    """The account has deactivated STS in the region that was asked."""

    default_advice = "Activate the region under IAM's account settings, in the role's account."


class SdkSession(LoginSession):
    """Sends every client to the source's endpoint, even those that a profile makes to assume its role."""

    def __init__(self, source: AwsSource) -> None:
        super().__init__(profile=source.profile)
        self._endpoint = source.endpoint
        self.register_component("data_loader", _models())
        self.set_default_client_config(_CONFIG)

    def create_client(self, *args: Any, **kwargs: Any) -> Any:
        return super().create_client(*args, **{**kwargs, "endpoint_url": self._endpoint})


class Api:
    """One client for each service and region, whatever the number of accounts."""

    def __init__(self, source: AwsSource, on_refused: Callable[[Credentials], None]) -> None:
        """`on_refused` is told of keys that AWS refuses."""
        self._session = SdkSession(source)
        self._on_refused = on_refused
        self._clients: dict[tuple[str, str], Any] = {}
        self._lock = threading.Lock()

    def send(self, operation: Operation, region: str, keys: Credentials, params: Json) -> Json:
        service = operation.grant.partition(":")[0]
        try:
            request = getattr(self._client(service, region), botocore.xform_name(operation.name))
            reply: Json = request(**params, SignWith=keys)
        except exceptions.ClientError as refusal:
            error = _sort_refusal(refusal, region, params)
            if isinstance(error, BadCredentials | NotEnabled):
                self._on_refused(keys)
            raise error from None
        except (
            exceptions.ConnectionError,
            exceptions.HTTPClientError,
            exceptions.IncompleteReadError,
        ) as error:
            silence = Unavailable(f"no answer from {service} in {region} ({type(error).__name__})")
            raise bad_certificate(error) or silence from None
        except (exceptions.ProfileNotFound, exceptions.ConfigParseError) as error:
            raise unusable_profile(error) from None
        except (ResponseParserError, KeyError):
            # botocore raises KeyError for XML that lacks STS's envelope.
            if service != "sts" and service not in xml_api.SERVICES:
                raise
            raise Malformed(f"the reply is not {service.upper()}'s") from None
        del reply["ResponseMetadata"]
        return reply

    def list(
        self, operation: Operation, field: str, region: str, keys: Credentials, caller: Caller, params: Json
    ) -> list[Json]:
        """The items under `field` of every page."""

        def page(token: str | None) -> tuple[list[Json], str | None]:
            reply = self.send(operation, region, keys, params | ({"NextToken": token} if token else {}))
            # Tags is the one list that the API may leave out when it is empty.
            items = [] if field == "Tags" and reply.keys() <= {"NextToken"} else reply.get(field)
            if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
                raise Malformed(f"{field} is not a list of objects")
            if not isinstance(reply.get("NextToken"), str | None):
                raise Malformed("NextToken is not text")
            return items, reply.get("NextToken")

        return caller.pages(operation, page)

    def _client(self, service: str, region: str) -> Any:
        with self._lock:
            if (service, region) not in self._clients:
                # Placeholders keep botocore from looking for an identity: each request brings its own.
                client = self._session.create_client(
                    service, region, aws_access_key_id="unset", aws_secret_access_key="unset"
                )
                client.meta.events.register("provide-client-params", _sign_with_given_keys)
                if service in xml_api.SERVICES:
                    client.meta.events.register("before-parse", xml_api.take_xml_as_it_is)
                elif service != "sts":
                    client.meta.events.register("before-parse", _take_json_as_it_is)
                self._clients[service, region] = client
            return self._clients[service, region]


class SageMaker:
    """SageMaker's operations for one account and region. Each returns whole replies, or raises."""

    def __init__(
        self, api: Api, region: str, keys: Callable[[], Credentials], caller: Caller, is_asked: bool
    ) -> None:
        """Unless it `is_asked`, the region is taken to have no HyperPod."""
        self._is_asked = is_asked
        self._api = api
        self._region = region
        self._keys = keys
        self._caller = caller

    def clusters(self) -> list[Json]:
        return self._of_the_region(permissions.LIST_CLUSTERS, "ClusterSummaries")

    def cluster(self, arn: str) -> Json:
        reply = self._get(permissions.DESCRIBE_CLUSTER, ClusterName=arn)
        if reply.get("ClusterArn") != arn or not isinstance(reply.get("InstanceGroups"), list):
            raise Malformed(
                "the reply does not describe this cluster", operation=permissions.DESCRIBE_CLUSTER.name
            )
        return reply

    def nodes(self, arn: str, logical_ids: bool) -> list[Json]:
        flag = {"IncludeNodeLogicalIds": True} if logical_ids else {}
        return self._list(permissions.LIST_NODES, "ClusterNodeSummaries", ClusterName=arn, **flag)

    def node(self, arn: str, instance_id: str) -> Json:
        details = self._get(permissions.DESCRIBE_NODE, ClusterName=arn, NodeId=instance_id).get("NodeDetails")
        if not isinstance(details, dict):
            raise Malformed("the reply does not describe a node", operation=permissions.DESCRIBE_NODE.name)
        return details

    def tags(self, arn: str) -> dict[str, str]:
        tags = self._list(permissions.LIST_TAGS, "Tags", ResourceArn=arn)
        return {tag["Key"]: tag.get("Value") or "" for tag in tags}

    def plans(self) -> dict[str, Json]:
        plans = self._of_the_region(permissions.LIST_PLANS, "TrainingPlanSummaries")
        return {plan["TrainingPlanArn"]: plan for plan in plans}

    def ultra_servers(self, capacity_arn: str) -> list[Json]:
        servers = self._list(permissions.LIST_ULTRA_SERVERS, "UltraServers", ReservedCapacityArn=capacity_arn)
        return list({server["UltraServerId"]: server for server in servers}.values())

    def _of_the_region(self, operation: Operation, field: str) -> list[Json]:
        try:
            return self._list(operation, field) if self._is_asked else []
        except NotOffered:
            # Where HyperPod is known to be offered, this answer must not pass for a deletion.
            # Training plans are offered in fewer regions.
            if self._region in HYPERPOD_REGIONS and operation == permissions.LIST_CLUSTERS:
                raise
            return []

    def _get(self, operation: Operation, **params: object) -> Json:
        keys = self._keys()
        return self._caller.call(operation, lambda: self._api.send(operation, self._region, keys, params))

    def _list(self, operation: Operation, field: str, **params: object) -> list[Json]:
        return self._api.list(
            operation, field, self._region, self._keys(), self._caller, params | {"MaxResults": 100}
        )


def unusable_profile(error: Exception) -> CloudError:
    """The error for what botocore raised while it read a profile or ran a credential provider."""
    if refused := bad_certificate(error):
        return refused
    if isinstance(error, exceptions.ProfileNotFound):
        why = f"the profile {shown(error.kwargs['profile'])} does not exist"
    elif isinstance(error, exceptions.ClientError) and is_refusal(error):
        # The message may repeat whatever was written in the profile.
        why = f"{error.operation_name} failed ({explain(error).partition(':')[0]})"
    else:
        why = explain(error)
        why += f" ({type(error).__name__})" if HIDDEN in why else ""
    advice = "Check the profile with `aws sts get-caller-identity`."
    if isinstance(error, NoMfaCode):
        why, _, advice = f"{why}.".partition(". ")
    return BadCredentials(f"cannot load AWS credentials: {why}", advice=advice)


def _sign_with_given_keys(params: Json, context: Json, **_: Any) -> None:
    context["signing"] = {"request_credentials": params.pop("SignWith")}


def _take_json_as_it_is(response_dict: Json, customized_response_dict: Json, **_: Any) -> None:
    """botocore's parser is many times slower, and reads an HTML page or no body as an empty reply."""
    try:
        reply = json.loads(response_dict["body"])
    except ValueError:
        reply = None
    if response_dict["status_code"] < 300:
        if not isinstance(reply, dict):
            raise Malformed("the reply is not a JSON object")
        customized_response_dict.update(reply)
    elif isinstance(reply, dict):
        return  # botocore reads AWS's own errors well.
    response_dict["body"] = b"{}"


def _sort_refusal(error: exceptions.ClientError, region: str, params: Json) -> CloudError:
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    cause = _ENCODED.sub("", explain(error)).rstrip(": ")
    code, _, message = cause.removeprefix("AssumeRole: ").partition(": ")
    if code == STS_IS_OFF:
        return StsIsOff(f"STS is switched off in {region}")
    if code in _THROTTLED or status == 429:
        return Throttled(cause)
    if closed := _closed_region(code, message, region, error.operation_name):
        return closed
    if code in _REFUSED:
        # The message of a signature error repeats the request's headers.
        return BadCredentials(
            f"AWS refused the credentials ({code})",
            advice="Renew them (`aws login`, `aws sso login` or new keys), and check this machine's clock.",
        )
    if code.startswith(_DENIED):
        return Denied(cause)
    if code == "AWSOrganizationsNotInUseException":
        return Denied(cause, advice="This account is in no organization; use `accounts` instead.")
    if _names_the_missing(code, message, params):
        return Gone(cause)
    return error_for_status(status, cause, {401: Denied})


def _closed_region(code: str, message: str, region: str, operation: str) -> ClosedRegion | None:
    if operation not in _OF_A_REGION:
        return None
    if code == "UnknownOperationException":
        advice = "Remove it from `regions`, or `hyperpod` from this source's `kinds`."
        return NotOffered(f"HyperPod is not offered in {region}", advice=advice)
    if code in (*_UNKNOWN_KEY, "OptInRequired") and region not in ALWAYS_ENABLED:
        return NotEnabled(
            f"{region} does not know these credentials ({code})",
            advice="Enable the region for this account or remove it from `regions`; else renew them.",
        )
    if code.startswith(_DENIED) and "service control policy" in message:
        return ClosedRegion(message, advice=f"Allow {region} in that policy, or remove it from `regions`.")
    return None


def _names_the_missing(code: str, message: str, params: Json) -> bool:
    asked = params.get("NodeId") or params.get("ClusterName")
    if not asked:
        return False
    if code == "ValidationException":
        return bool(_NOT_FOUND.search(message)) and asked.rpartition("/")[2] in message
    return code == "ResourceNotFound"
