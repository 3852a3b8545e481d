"""The config keys that history reads."""

import re
from datetime import UTC, date, datetime, timedelta, tzinfo
from itertools import combinations
from typing import Annotated, Any, get_args

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from gpufleet.clouds import cloud_named, cloud_names
from gpufleet.config.sync import Settings
from gpufleet.support.config_table import ConfigModel, Duration
from gpufleet.support.times import in_zone, parse_date, zone_named
from gpufleet.support.values import did_you_mean
from gpufleet_schemas.records import PurchaseOption

_FIRST, _LAST = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)


def _dated(value: Any) -> datetime:
    try:
        if _FIRST.year <= (moment := parse_date(str(value))).year < _LAST.year:
            return moment
    except ValueError:
        pass
    raise ValueError(f'{str(value)!r} is not a date; write 2026-12-01, or "2026-12-01 09:00"')


Word = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9 ._+-]{0,63}$")]
Date = Annotated[datetime, BeforeValidator(_dated, json_schema_input_type=date | datetime | str)]


class Rate(ConfigModel):
    """The price of one GPU for an hour. Of the rates that fit a node, the most specific applies."""

    gpu_model: Word
    cloud: Word | None = None
    purchase_option: Word | None = None
    per_gpu_hour: float = Field(ge=0, lt=1e9, allow_inf_nan=False)
    since: Date | None = None
    """When this price begins, in `timezone`. From then on it beats an earlier one that has no `until`."""
    until: Date | None = None
    """When this price ends, which is left out."""

    @field_validator("cloud")
    @classmethod
    def _name_a_cloud(cls, cloud: str | None) -> str | None:
        names = cloud_names()
        if cloud is None or (cloud := cloud.lower()) in names:
            return cloud
        if meant := next((name for name in names if cloud in cloud_named(name).other_names), None):
            return meant
        raise ValueError(f"unknown cloud {cloud!r}; {did_you_mean(cloud, names)}")

    @field_validator("purchase_option")
    @classmethod
    def _name_an_option(cls, option: str | None) -> str | None:
        known: dict[str, str] = {each.replace("_", ""): each for each in get_args(PurchaseOption)}
        if option is not None and (letters := re.sub("[ _-]", "", option.lower())) not in known:
            raise ValueError(f"unknown purchase option {option!r}; {did_you_mean(option, known.values())}")
        return option and known[letters]

    @property
    def conditions(self) -> dict[str, str]:
        """Node columns, and the value in lower case that each must have."""
        named = self.model_dump(include={"gpu_model", "cloud", "purchase_option"}, exclude_none=True)
        return {column: value.lower() for column, value in named.items()}

    def period(self, zone: tzinfo) -> tuple[datetime, datetime]:
        return in_zone(self.since or _FIRST, zone), in_zone(self.until or _LAST, zone)


class HistorySettings(Settings):
    """A sync's settings are among them, since machine types and owners apply to the past too."""

    retention: Duration | None = None
    """For how long history is kept, rounded up to whole UTC days. Default: for ever."""
    timezone: str = "UTC"
    """Such as "Europe/Berlin". It governs typed times, and the days, weeks and months of reports."""
    currency: str = Field(default="USD", pattern="^[A-Za-z]{3}$")
    """The three-letter code of the money that rates are in."""
    rates: tuple[Rate, ...] = Field(default=(), alias="rate")
    """Prices, which add costs to the reports."""

    @property
    def zone(self) -> tzinfo:
        return zone_named(self.timezone)

    @field_validator("retention")
    @classmethod
    def _keep_a_day(cls, span: timedelta | None) -> timedelta | None:
        if span is not None and span < timedelta(days=1):
            raise ValueError('must be at least "1d" ("m" is minutes); leave it out to keep history for ever')
        return span

    @field_validator("timezone")
    @classmethod
    def _name_a_zone(cls, name: str) -> str:
        return str(zone_named(name))

    @field_validator("rates")
    @classmethod
    def _price_once(cls, rates: tuple[Rate, ...], info: ValidationInfo) -> tuple[Rate, ...]:
        zone = zone_named(info.data.get("timezone", "UTC"))
        priced = [(" ".join(rate.conditions.values()), *rate.period(zone)) for rate in rates]
        for what, since, until in priced:
            if since >= until:
                raise ValueError(f"a rate for {what} has an `until` that is not after its `since`")
        # Of two that start together, the one that lasts longer comes first.
        in_order = sorted(priced, key=lambda each: (each[1], _LAST - each[2]))
        for first, second in combinations(in_order, 2):
            gives_way = first[2] == _LAST and first != second
            if first[0] == second[0] and second[1] < first[2] and not gives_way:
                raise ValueError(f"{first[0]} has two rates for one time; part them with `since` and `until`")
        return rates
