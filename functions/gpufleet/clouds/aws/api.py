"""One request to AWS, through botocore, signed with the keys given and never retried."""

import json
import threading
from functools import cache
from typing import Any

import botocore.session
from botocore import exceptions
from botocore.config import Config
from botocore.credentials import Credentials
from botocore.loaders import create_loader

from gpufleet.adapter.caller import CALL_TIMEOUT_SECONDS, Operation
from gpufleet.clouds.aws.failures import sort_refusal
from gpufleet.support.failures import BadCredentials, Malformed, Unavailable

Json = dict[str, Any]

_CONFIG = Config(
    connect_timeout=5,
    read_timeout=CALL_TIMEOUT_SECONDS,
    retries={"mode": "standard", "total_max_attempts": 1},
    max_pool_connections=64,
    user_agent_extra="gpufleet",
)
# Reading the service models is most of what a client costs, so all sessions share them.
_models = cache(create_loader)


class SdkSession(botocore.session.Session):
    """Sends every client to the source's endpoint, even those that a profile makes to assume its role."""

    def __init__(self, profile: str | None, endpoint: str | None) -> None:
        super().__init__(profile=profile)
        self._endpoint = endpoint
        self.register_component("data_loader", _models())
        self.set_default_client_config(_CONFIG)

    def create_client(self, *args: Any, **kwargs: Any) -> Any:
        return super().create_client(*args, **{**kwargs, "endpoint_url": self._endpoint})


class Api:
    """One client for each service and region, whatever the number of accounts."""

    def __init__(self, profile: str | None, endpoint: str | None) -> None:
        self._session = SdkSession(profile, endpoint)
        self._clients: dict[tuple[str, str], Any] = {}
        self._lock = threading.Lock()

    def send(self, call: Operation, region: str, keys: Credentials, params: Json) -> Json:
        service = call.grant.partition(":")[0]
        try:
            request = getattr(self._client(service, region), botocore.xform_name(call.name))
            reply: Json = request(**params, SignWith=keys)
        except exceptions.ClientError as error:
            raise sort_refusal(error, region, params) from None
        except (
            exceptions.ConnectionError,
            exceptions.HTTPClientError,
            exceptions.IncompleteReadError,
        ) as error:
            raise Unavailable(f"no answer from {service} in {region} ({type(error).__name__})") from None
        except (exceptions.ProfileNotFound, exceptions.ConfigParseError) as error:
            raise BadCredentials(str(error)) from None
        del reply["ResponseMetadata"]
        return reply

    def _client(self, service: str, region: str) -> Any:
        with self._lock:
            if (service, region) not in self._clients:
                # Placeholders keep botocore from looking for an identity: each request brings its own.
                client = self._session.create_client(
                    service, region, aws_access_key_id="unset", aws_secret_access_key="unset"
                )
                client.meta.events.register("provide-client-params", _sign_with_given_keys)
                if service != "sts":
                    client.meta.events.register("before-parse", _take_json_as_it_is)
                self._clients[service, region] = client
            return self._clients[service, region]


def _sign_with_given_keys(params: Json, context: Json, **_: Any) -> None:
    context["signing"] = {"request_credentials": params.pop("SignWith")}


def _take_json_as_it_is(response_dict: Json, customized_response_dict: Json, **_: Any) -> None:
    """botocore's parser is many times slower, and reads an HTML page or no body as an empty reply."""
    if response_dict["status_code"] >= 300:
        return
    try:
        reply = json.loads(response_dict["body"])
    except ValueError:
        reply = None
    if not isinstance(reply, dict):
        raise Malformed("the reply is not a JSON object")
    customized_response_dict.update(reply)
    response_dict["body"] = b"{}"


def page_of(reply: Json, key: str) -> tuple[list[Json], str | None]:
    items = reply.get(key)
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise Malformed(f"{key} is not a list of objects")
    return items, reply.get("NextToken")


def paged(token: str | None, size: int = 100) -> Json:
    return {"MaxResults": size, **({"NextToken": token} if token else {})}
