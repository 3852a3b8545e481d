"""The config keys that history reads."""

from datetime import timedelta
from typing import Annotated

from pydantic import Field, field_validator

from gpufleet.support.config_table import ConfigModel, Duration

Word = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9 ._+-]{0,63}$")]


class Rate(ConfigModel):
    """The price of one GPU for an hour. Of the rates that fit a node, the most specific applies."""

    gpu_model: Word
    cloud: Word | None = None
    purchase_option: Word | None = None
    per_gpu_hour: float = Field(ge=0, allow_inf_nan=False)

    @property
    def conditions(self) -> dict[str, str]:
        """Node columns, and the value in lower case that each must have."""
        named = self.model_dump(exclude={"per_gpu_hour"}, exclude_none=True)
        return {column: value.lower() for column, value in named.items()}


class HistorySettings(ConfigModel):
    retention: Duration | None = None
    """For how long history is kept, rounded up to whole UTC days. Default: for ever."""
    rates: tuple[Rate, ...] = Field(default=(), alias="rate")
    """Prices, which add `cost` to the `gpu-hours` report."""

    @field_validator("retention")
    @classmethod
    def _keep_a_day(cls, span: timedelta | None) -> timedelta | None:
        if span is not None and span < timedelta(days=1):
            raise ValueError('must be at least "1d" ("m" is minutes); leave it out to keep history for ever')
        return span

    @field_validator("rates")
    @classmethod
    def _price_once(cls, rates: tuple[Rate, ...]) -> tuple[Rate, ...]:
        seen = set()
        for rate in rates:
            if (key := tuple(rate.conditions.items())) in seen:
                raise ValueError(f"{' '.join(rate.conditions.values())} has two rates")
            seen.add(key)
        return rates
