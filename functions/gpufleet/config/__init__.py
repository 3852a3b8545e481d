"""`gpufleet.toml`, validated. The CLI, the Python API, the Lambda functions and the CDK app all read this."""

import os
import re
import tomllib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    Field,
    SerializeAsAny,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic_core import ErrorDetails

from gpufleet.adapter.source import Source
from gpufleet.clouds import cloud_named, cloud_names
from gpufleet.config.deploy import DeploySettings
from gpufleet.config.history import HistorySettings
from gpufleet.config.subscription import Subscription
from gpufleet.errors import ConfigError
from gpufleet.support.config_table import beside_config
from gpufleet.support.redaction import HIDDEN, has_secret_form, looks_secret, shown_path
from gpufleet.support.values import did_you_mean

DEFAULT_FILE = "gpufleet.toml"
MAX_CONFIG_BYTES = 1_000_000

Place = tuple[str | int, ...]

_BUCKET = re.compile(r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]")
_BUS = re.compile(r"(arn:aws[\w-]*:events:[a-z0-9-]+:\d{12}:event-bus/)?[A-Za-z0-9._-]{1,256}")
_PASTED_SECRET = (
    "holds what looks like a key or a token, which is not shown. A config only names the place of a secret, "
    "as in secret:NAME, file:PATH or env:NAME"
)
_TOML_HINTS = {
    r'"[^"\n]*\\': "put a path with backslashes in single quotes",
    "\xa0": "replace each no-break space with a plain one",
    "[\u2018\u2019\u201c\u201d]": "replace curly quotes with straight ones",
    "(?m)^```": "remove the Markdown fence",
}


def _source_of_its_cloud(table: Any, info: ValidationInfo) -> Any:
    if not isinstance(table, dict):
        return table
    names = cloud_names()
    if "cloud" not in table:
        raise ValueError(f"needs the key `cloud`: one of {', '.join(names)}")
    name = str(table["cloud"]).strip().lower()
    if name not in names:
        meant = next((each for each in names if name in cloud_named(each).other_names), name)
        raise ValueError(f"unknown cloud {table['cloud']!r}; {did_you_mean(meant, names)}")
    cloud = cloud_named(name)
    source = cloud.source_model.model_validate(table | {"cloud": name}, context=info.context)
    known = cloud.kinds_of(source.model_copy(update={"kinds": ()}))
    for kind in sorted(set(source.kinds) - known):
        because = "with filters on clusters, " if source.cluster_filters else ""
        raise ValueError(f"kinds: {because}this source cannot read {kind!r}; {did_you_mean(kind, known)}")
    return source


class Config(HistorySettings):
    store: str = Field(default=".gpufleet", validate_default=True, min_length=1)
    """`s3://BUCKET/PREFIX`, or a folder."""
    bus: str | None = None
    """The name or ARN of an EventBridge bus."""
    sources: tuple[Annotated[SerializeAsAny[Source], BeforeValidator(_source_of_its_cloud)], ...] = Field(
        default=(), alias="source"
    )
    subscriptions: tuple[Subscription, ...] = Field(default=(), alias="subscription")
    deploy: DeploySettings = Field(default_factory=DeploySettings)

    @field_validator("store")
    @classmethod
    def _locate_store(cls, store: str, info: ValidationInfo) -> str:
        scheme, is_url, rest = store.partition("://")
        if not is_url and not store.lower().startswith(("s3:", "arn:")):
            return str(beside_config(store, info))
        if "@" in rest.partition("/")[0] or has_secret_form(store):
            raise ValueError("must not hold a password or a token; S3 is reached with your AWS credentials")
        if scheme.lower() != "s3" or not _BUCKET.fullmatch(rest.partition("/")[0]):
            raise ValueError(f'{store!r} is neither a folder nor an S3 URL such as "s3://my-bucket/fleet"')
        return f"s3://{rest.rstrip('/')}"

    @field_validator("bus")
    @classmethod
    def _name_a_bus(cls, bus: str | None) -> str | None:
        if bus is not None and not _BUS.fullmatch(bus):
            raise ValueError(f"{bus!r} is not the name or ARN of an event bus")
        return bus

    @field_validator("sources")
    @classmethod
    def _share_no_name(cls, sources: tuple[Source, ...]) -> tuple[Source, ...]:
        for name, uses in Counter(each.own_name.lower() for each in sources if each.own_name).items():
            if uses > 1:
                raise ValueError(f"{uses} sources are named {name!r}; each needs its own name")
        return sources

    @field_validator("subscriptions")
    @classmethod
    def _name_each_once(cls, subscriptions: tuple[Subscription, ...]) -> tuple[Subscription, ...]:
        for name, uses in Counter(subscription.name.lower() for subscription in subscriptions).items():
            if uses > 1:
                raise ValueError(f"{uses} subscriptions are named {name!r}; each needs its own name")
        return subscriptions

    def as_table(self) -> dict[str, Any]:
        """What `parse_config` turns back into an equal config."""
        return self.model_dump(mode="json", by_alias=True, exclude_defaults=True)


def find_config(path: str | os.PathLike[str] | None = None) -> Path | None:
    """The file named, else by `GPUFLEET_CONFIG`, else `gpufleet.toml` here if there is one."""
    if named := path or os.environ.get("GPUFLEET_CONFIG"):
        if has_secret_form(str(named)):
            raise ConfigError("--config or GPUFLEET_CONFIG holds a key or a token, not the path of a file")
        return Path(named).expanduser()
    return Path(DEFAULT_FILE) if Path(DEFAULT_FILE).exists() else None


def load_config(path: Path) -> Config:
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise ConfigError(f"{shown_path(path)}: larger than the limit of {MAX_CONFIG_BYTES:,} bytes")
        text = path.read_text(encoding="utf-8-sig")
        table = tomllib.loads(text)
    except FileNotFoundError:
        raise ConfigError(f"{shown_path(path)}: no such file; `gpufleet init` writes one") from None
    except OSError as error:
        raise ConfigError(f"{shown_path(path)}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{shown_path(path)}: not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        hint = "".join(f"; {advice}" for sign, advice in _TOML_HINTS.items() if re.search(sign, text))
        raise ConfigError(f"{shown_path(path)}: not valid TOML: {error}{hint}") from None
    return parse_config(table, path.absolute().parent, str(path))


def parse_config(table: dict[str, Any], folder: Path, origin: str = "config") -> Config:
    try:
        config = Config.model_validate(table, context={"folder": folder})
        problems = [f"{_key_path(place)}: {_PASTED_SECRET}" for place in _pasted_secrets(table, config)]
    except ValidationError as error:
        problems = [_explain(problem) for problem in error.errors()]
    if problems:
        raise ConfigError("\n".join(f"{origin}: {problem}" for problem in problems))
    return config


def _pasted_secrets(table: dict[str, Any], config: Config) -> Iterator[Place]:
    """A key that takes any name would take a secret too, and pass it on to policies, paths and templates."""
    # A source marks with `repr=False` a key whose value is meant to be random.
    fields = (field for source in config.sources for field in type(source).model_fields.items())
    random_keys = {name for name, field in fields if not field.repr}
    for place, text in _strings_in(table):
        if random_keys.isdisjoint(place) and has_secret_form(_without_scheme(text)):
            yield place


def _strings_in(value: Any, place: Place = ()) -> Iterator[tuple[Place, str]]:
    """Every string in a table, keys included, with its place."""
    if isinstance(value, str):
        yield place, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield place, str(key)
            yield from _strings_in(item, (*place, key))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _strings_in(item, (*place, index))


def _without_scheme(text: str) -> str:
    return re.sub(r"(?i)\A\s*(secret|file|env)\s*:", "", text)


def _quotes_a_secret(message: str, value: Any) -> bool:
    """A validator may quote its input in part, escaped or in another case, so this looks for its words."""
    secrets = (text for _, text in _strings_in(value) if looks_secret(_without_scheme(text)))
    words = (word for text in secrets for word in (text, *re.findall(r"[A-Za-z0-9]{10,}", text)))
    return any(word.lower() in message.lower() for word in words)


def _key_path(place: Place) -> str:
    parts = (
        f"[{part + 1}]" if isinstance(part, int) else f".{HIDDEN if looks_secret(part) else part}"
        for part in place
    )
    return "".join(parts).lstrip(".")


def _explain(problem: ErrorDetails) -> str:
    where = _key_path(problem["loc"])
    message = problem["msg"].removeprefix("Value error, ")
    misplaced = re.match(r"unknown key '(\w+)'", message)
    if _quotes_a_secret(message, problem["input"]):
        message = _PASTED_SECRET
    elif where and misplaced and misplaced[1] in Config.model_fields:
        message = f"{misplaced[1]!r} is a top-level key; move it above the first table"
    elif problem["type"] == "missing":
        message = "this key is required"
    elif problem["type"] == "tuple_type":
        is_table = isinstance(problem["input"], dict)
        message = f"write [[{problem['loc'][-1]}]], with two brackets" if is_table else "must be a list"
    elif problem["type"] == "model_type":
        message = "must be a table of keys"
    return f"{where}: {message}" if where else message
