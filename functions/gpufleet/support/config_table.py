"""What every table of the config file shares."""

import os
import re
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainSerializer,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)

from gpufleet.support.values import did_you_mean
from gpufleet_schemas.base import DESCRIBE_FIELDS

_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
    **dict.fromkeys(("w", "week", "weeks"), 604800),
}
_DURATION_PART = re.compile(r"(\d{1,9}(?:\.\d+)?)\s*([a-z]+)\s*")


class MonthsOrMinutesError(ValueError):
    """A capital M is a month to some tools and a minute to others."""


def parse_duration(value: Any) -> timedelta:
    if isinstance(value, timedelta):
        return value
    if re.search(r"\d\s*M(?![A-Za-z])", str(value)) and not re.search(r"(?i)\d\s*[hs]", str(value)):
        raise MonthsOrMinutesError(
            f"{value!r} could be months or minutes; write days as in 30d, or minutes as in 1m"
        )
    text = str(value).strip().lower()
    parts = _DURATION_PART.findall(text)
    if not parts or _DURATION_PART.sub("", text) or any(unit not in _SECONDS for _, unit in parts):
        raise ValueError(f'{value!r} is not a duration; write a number and a unit, as in "90s", "5m" or "7d"')
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in parts)
    if seconds > 100 * 365 * 86400:
        raise ValueError(f"{value!r} is longer than the limit of 100 years")
    return timedelta(seconds=seconds)


def beside_config(path: str, info: ValidationInfo) -> Path:
    """Paths in a config file are relative to it."""
    folder: Path = (info.context or {}).get("folder", Path.cwd())
    return folder / os.path.expanduser(path)  # noqa: PTH111 - `Path` raises for an unknown user.


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Duration = Annotated[
    timedelta,
    BeforeValidator(parse_duration),
    PlainSerializer(lambda span: f"{span.total_seconds():.12g}s", when_used="json"),
    WithJsonSchema({"type": "string", "examples": ["90s", "5m", "7d"]}),
]
Words = Annotated[tuple[str, ...], BeforeValidator(_as_list, json_schema_input_type=list[str] | str)]
"""A list of strings; one string stands for a list of one."""


class ConfigModel(BaseModel):
    """A table in which a mistyped key is an error with a suggestion."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        defer_build=True,
        str_strip_whitespace=True,
        use_attribute_docstrings=DESCRIBE_FIELDS,
        hide_input_in_errors=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, table: Any) -> Any:
        if isinstance(table, dict):
            keys = {field.alias or name for name, field in cls.model_fields.items()}
            for key in table:
                if key not in keys:
                    raise ValueError(f"unknown key {key!r}; {did_you_mean(key, keys)}")
        return table
