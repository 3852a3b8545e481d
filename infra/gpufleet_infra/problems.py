"""Finds what works on a laptop but not on Lambda, before anything is deployed."""

import re
from collections.abc import Iterator
from datetime import timedelta

from gpufleet.clouds import cloud_named
from gpufleet.config import Config
from gpufleet.errors import ConfigError

_MINUTE = timedelta(minutes=1)
_SECRET = re.compile(r"(arn:aws[\w-]*:secretsmanager:[a-z0-9-]+:\d{12}:secret:)?[\w/+=.@-]{1,512}", re.ASCII)


def check_deployable(config: Config) -> None:
    if problems := [*_setting_problems(config), *_source_problems(config)]:
        raise ConfigError("\n  ".join(["This config cannot be deployed. Change these lines:", *problems]))


def _setting_problems(config: Config) -> Iterator[str]:
    if not config.store.startswith("s3://"):
        yield f'store = "{config.store}": Lambda keeps no folder; write store = "s3://BUCKET/fleet"'
    elif set(config.store) & set("*?$"):
        yield f'store = "{config.store}": leave out *, ? and $, which IAM would read as patterns'
    if config.bus is None:
        yield 'bus is not set: add bus = "gpufleet"'
    elif not config.deploy.existing_bus and (config.bus == "default" or config.bus.startswith("arn:")):
        yield f'bus = "{config.bus}" cannot be created: add existing_bus = true under [deploy]'
    if config.interval % _MINUTE or config.interval > timedelta(days=1):
        yield 'interval: a schedule takes whole minutes, from "1m" to "1d"'
    if config.deadline > 14 * _MINUTE:
        yield 'deadline: Lambda stops a function after 15 minutes; write "14m" or less'


def _source_problems(config: Config) -> Iterator[str]:
    if not config.sources:
        yield "there is no [[source]]: add one, or run `gpufleet init`"
    if config.deploy.subnets and not any(cloud_named(each.cloud).may_be_private for each in config.sources):
        yield "subnets: only Kubernetes is read from inside a VPC, and no [[source]] is for it"
    for number, source in enumerate(config.sources, 1):
        problems = source.deploy_problems()
        scheme, _, name = (source.credentials or "").partition(":")
        if scheme == "secret" and not _SECRET.fullmatch(name):
            # Not quoted: it may be the secret itself.
            problems.append('credentials: after "secret:" write the name or the ARN of one secret')
        yield from (f"source[{number}] ({source.cloud}): {problem}" for problem in problems)
