"""The `[[subscription]]` table: a filter and one target."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Literal, Self, get_args

from pydantic import Field, ValidationInfo, field_validator, model_validator

from gpufleet.clouds import cloud_names
from gpufleet.support.config_table import ConfigModel, Words, beside_config
from gpufleet.support.http import checked_url
from gpufleet.support.values import did_you_mean
from gpufleet_schemas.events import EVENT_NAMES, RESOLUTIONS, TYPE_PREFIX, Severity

TargetKey = Literal[
    "sqs", "sns", "email", "lambda", "bus", "webhook", "slack", "pagerduty", "alertmanager", "apprise"
]
DIRECT_TARGETS: tuple[TargetKey, ...] = ("webhook", "slack", "pagerduty", "alertmanager", "apprise")
"""These need no AWS, so with no bus `sync` delivers to them itself."""

SEVERITIES: tuple[str, ...] = get_args(Severity)
"""Mildest first."""
ALERTS = "alerts"
"""In `events`: every alert."""
CRITICAL = "critical"
"""In `events`: whatever is critical, under any name."""

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
_EMAIL = re.compile(r"[^@\s,;<>]{1,64}@[^@\s,;<>]{1,255}")


def _arn(service: str) -> str:
    return rf"arn:aws[a-z-]*:{service}:[a-z0-9-]+:\d{{12}}:"


_REFERENCE = rf"secret:({_arn('secretsmanager')}secret:)?[\w/+=.@-]{{1,512}}|env:\w+|file:(?!.*://).+"
_SECRETS = {
    "webhook": "address",
    "slack": "address",
    "pagerduty": "routing key",
    "apprise": "Apprise URL",
    "signing_key": "key",
}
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
}


class FilterKeys(ConfigModel):
    """The keys that choose events."""

    events: Words = ()
    """Names, globs such as "node.*", "alerts" for every alert, or "critical" for whatever is critical."""
    min_severity: str | None = None
    """`info`, `warning` or `critical`."""
    clouds: Words = ()
    clusters: Words = ()
    """Cluster names."""
    owners: Words = ()

    @field_validator("events")
    @classmethod
    def _name_events(cls, words: tuple[str, ...]) -> tuple[str, ...]:
        words = tuple(word.lower().removeprefix(TYPE_PREFIX) for word in words)
        for word in words:
            if word != CRITICAL and not names_for(word):
                raise _unknown("event", word, (*EVENT_NAMES, ALERTS, CRITICAL))
        return words

    @field_validator("min_severity")
    @classmethod
    def _name_a_severity(cls, word: str | None) -> str | None:
        return None if word is None else _known("severity", word, SEVERITIES)

    @field_validator("clouds")
    @classmethod
    def _name_clouds(cls, words: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(_known("cloud", word, cloud_names()) for word in words)

    @field_validator("clusters", "owners")
    @classmethod
    def _be_whole_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            if not name or "*" in name:
                raise ValueError(f"{name!r} would match nothing; write whole names, or none to get them all")
        return names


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
    """A reference to an HTTPS address: `secret:NAME`, or outside Lambda `env:NAME` or `file:PATH`."""
    signing_key: str | None = None
    """Beside `webhook`: a reference to the key for Standard Webhooks signatures."""
    slack: str | None = None
    """A reference to the address of a Slack incoming webhook."""
    pagerduty: str | None = None
    """A reference to a routing key of PagerDuty's Events API v2."""
    endpoint: str | None = None
    """Beside `pagerduty`: replaces PagerDuty's base URL."""
    alertmanager: str | None = None
    """The URL of an Alertmanager, or a reference to one."""
    apprise: str | None = None
    """A reference to an Apprise URL."""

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
            raise ValueError(f"must be {meaning}")
        return address

    @field_validator(*_SECRETS)
    @classmethod
    def _name_a_secret(cls, value: str | None, info: ValidationInfo) -> str | None:
        if value is not None and not is_reference(value):
            what = _SECRETS[str(info.field_name)]
            raise ValueError(
                f'must be the secret that holds the {what}, as in "secret:gpufleet/{info.field_name}", '
                f'"env:NAME" or "file:PATH"; the {what} itself is a password'
            )
        return value and _located(value, info)

    @field_validator("alertmanager")
    @classmethod
    def _locate_an_alertmanager(cls, value: str | None, info: ValidationInfo) -> str | None:
        if value is None:
            return None
        return _located(value, info) if is_reference(value) else checked_alertmanager_url(value)

    @field_validator("endpoint")
    @classmethod
    def _be_safe_for_a_key(cls, url: str | None) -> str | None:
        return None if url is None else checked_url(url)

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
            raise ValueError(f"{found}; give it exactly one of {', '.join(get_args(TargetKey))}")
        for key, target in (("endpoint", "pagerduty"), ("signing_key", "webhook")):
            if getattr(self, key) and self.target != target:
                raise ValueError(f"`{key}` goes only with `{target}`")
        return self

    @property
    def target(self) -> TargetKey:
        return self._targets()[0]

    @property
    def address(self) -> str:
        """The value of the target's key."""
        return ", ".join(self.email) or str(self.model_dump(by_alias=True)[self.target])

    @property
    def references(self) -> tuple[str, ...]:
        """Where its secrets are."""
        return tuple(value for value in (self.address, self.signing_key) if value and is_reference(value))

    @property
    def is_deployable(self) -> bool:
        return all(reference.startswith("secret:") for reference in self.references)

    def _targets(self) -> list[TargetKey]:
        table = self.model_dump(by_alias=True)
        return [target for target in get_args(TargetKey) if table[target]]


def is_reference(value: str) -> bool:
    return bool(re.fullmatch(_REFERENCE, value, re.ASCII))


def checked_alertmanager_url(url: str) -> str:
    """Alertmanager mostly listens on a private network without TLS, so `http://` may go anywhere."""
    checked_url(re.sub("(?i)^http:", "https:", url))
    if re.search(r"[\s?#]", url):
        raise ValueError('must be a base URL such as "http://alertmanager:9093"')
    return url.rstrip("/")


def _located(reference: str, info: ValidationInfo) -> str:
    scheme, _, name = reference.partition(":")
    return f"file:{beside_config(name, info)}" if scheme == "file" else reference


def names_for(word: str) -> list[str]:
    return list(RESOLUTIONS) if word == ALERTS else [name for name in EVENT_NAMES if fnmatchcase(name, word)]


def _known(what: str, word: str, choices: Iterable[str]) -> str:
    if word.lower() not in choices:
        raise _unknown(what, word, choices)
    return word.lower()


def _unknown(what: str, word: str, choices: Iterable[str]) -> ValueError:
    return ValueError(f"unknown {what} {word!r}; {did_you_mean(word, choices)}")
