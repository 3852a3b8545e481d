"""The `[[subscription]]` table: a filter and one target."""

import json
import re
from typing import Literal, Self, get_args

from pydantic import Field, ValidationInfo, field_validator, model_validator

from gpufleet.delivery.filter import ALERTS, CRITICAL, EventFilter, FilterKeys
from gpufleet.support.config_table import Words

Target = Literal["sqs", "sns", "email", "lambda", "bus", "webhook", "slack"]

MAX_PATTERN_CHARACTERS = 2048
"""EventBridge's limit."""

_FOR_PEOPLE = ("email", "slack")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
_EMAIL = re.compile(r"[^@\s,;<>]{1,64}@[^@\s,;<>]{1,255}")


def _arn(service: str) -> str:
    return rf"arn:aws[a-z-]*:{service}:[a-z0-9-]+:\d{{12}}:"


_SECRET = (
    rf"secret:({_arn('secretsmanager')}secret:)?[\w/+=.@-]{{1,512}}",
    'the secret that holds the address, as in "secret:gpufleet/slack"; the address itself is a password',
)
_ADDRESSES = {
    "sqs": (
        rf"({_arn('sqs')})?([\w-]{{1,80}}|[\w-]{{1,75}}\.fifo)",
        "a queue's ARN, or a name for a new queue",
    ),
    "sns": (
        rf"({_arn('sns')})?[\w-]{{1,256}}",
        "a topic's ARN, or a name for a new topic; EventBridge cannot deliver to a FIFO topic",
    ),
    "function": (
        rf"({_arn('lambda')}function:)?[\w-]{{1,64}}(:[\w$-]{{1,128}})?",
        "a function's name or ARN",
    ),
    "bus": (rf"({_arn('events')}event-bus/)?[\w.-]{{1,256}}", "an event bus's name or ARN"),
    "webhook": _SECRET,
    "slack": _SECRET,
}


class Subscription(FilterKeys):
    name: str
    sqs: str | None = None
    """The ARN of a queue, or a name for a new one. A name that ends in `.fifo` makes a FIFO queue."""
    sns: str | None = None
    """The ARN of a topic, or a name for a new one."""
    email: Words = ()
    function: str | None = Field(default=None, alias="lambda")
    """The name or ARN of a Lambda function."""
    bus: str | None = None
    """The name or ARN of another event bus."""
    webhook: str | None = None
    """`secret:NAME`: the secret that holds an HTTPS address."""
    slack: str | None = None
    """`secret:NAME`: the secret that holds the address of a Slack incoming webhook."""

    @field_validator("name")
    @classmethod
    def _be_fit_to_name_resources(cls, name: str) -> str:
        if not _NAME.fullmatch(name):
            raise ValueError(f"{name!r} must be up to 64 letters, digits, hyphens and underscores")
        return name

    @field_validator(*_ADDRESSES)
    @classmethod
    def _be_an_address(cls, address: str | None, info: ValidationInfo) -> str | None:
        form, meaning = _ADDRESSES[str(info.field_name)]
        if address is not None and not re.fullmatch(form, address, re.ASCII):
            # Not quoted: it may be a webhook's address.
            raise ValueError(f"must be {meaning}")
        return address

    @field_validator("email")
    @classmethod
    def _be_mailboxes(cls, addresses: tuple[str, ...]) -> tuple[str, ...]:
        for address in addresses:
            if not _EMAIL.fullmatch(address):
                raise ValueError(f"{address!r} is not one e-mail address; put several in a list")
        return tuple(dict.fromkeys(addresses))

    @model_validator(mode="after")
    def _have_one_target(self) -> Self:
        if len(targets := self._targets()) != 1:
            found = f"has {' and '.join(targets)}" if targets else "has no target"
            raise ValueError(f"{found}; give it exactly one of {', '.join(get_args(Target))}")
        return self

    @property
    def target(self) -> Target:
        return self._targets()[0]

    @property
    def address(self) -> str:
        """The value of the target's key."""
        return ", ".join(self.email) or str(self.model_dump(by_alias=True)[self.target])

    @property
    def filter(self) -> EventFilter:
        """Unless `events` says otherwise, people get the alerts and whatever is critical."""
        keys = self.model_dump(include=set(FilterKeys.model_fields))
        if self.target in _FOR_PEOPLE and not self.events:
            keys["events"] = (ALERTS, CRITICAL)
        return EventFilter.model_validate(keys)

    def deploy_problems(self) -> list[str]:
        """What to change before this subscription can be deployed."""
        length = len(json.dumps(self.filter.pattern()))
        if length > MAX_PATTERN_CHARACTERS:
            return [
                f"subscription {self.name!r}: its rule takes {length:,} characters and EventBridge allows "
                f"{MAX_PATTERN_CHARACTERS:,}; split its clusters or owners over several subscriptions"
            ]
        return []

    def _targets(self) -> list[Target]:
        table = self.model_dump(by_alias=True)
        return [target for target in get_args(Target) if table[target]]
