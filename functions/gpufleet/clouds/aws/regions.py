"""What is known of AWS's regions without asking."""

import re

from gpufleet.support.values import did_you_mean

ALWAYS_ENABLED = (
    *("us-east-1", "us-east-2", "us-west-1", "us-west-2", "ca-central-1", "sa-east-1"),
    *("eu-central-1", "eu-north-1", "eu-west-1", "eu-west-2"),
    *("ap-northeast-1", "ap-northeast-2", "ap-south-1", "ap-southeast-1", "ap-southeast-2"),
)
OPT_IN = ("eu-south-2", "ap-south-2", "ap-southeast-3", "ap-southeast-4")
HYPERPOD_REGIONS = ALWAYS_ENABLED + OPT_IN

# The form, not a list, so that a region opened tomorrow can be named today.
_REGION = re.compile(r"([a-z]{2}|us-gov|eusc-[a-z]{2})-(central|(north|south)(east|west)?|east|west)-[1-9]")
_PARTITIONS = {"cn-": "aws-cn", "us-gov-": "aws-us-gov", "eusc-": "aws-eusc"}


def checked_region(text: str) -> str:
    region = text.lower()
    if _REGION.fullmatch(region):
        return region
    if _REGION.fullmatch(region[:-1]) and region[-1].isalpha():
        raise ValueError(f"{text!r} is a zone, not a region; did you mean {region[:-1]!r}?")
    # By similarity alone, "esat" is as near to "west" as to "east".
    same_letters = [known for known in HYPERPOD_REGIONS if sorted(known) == sorted(region)]
    raise ValueError(
        f"{text!r} is not an AWS region; {did_you_mean(region, same_letters or HYPERPOD_REGIONS)}"
    )


def partition_of(region: str) -> str:
    return next((name for prefix, name in _PARTITIONS.items() if region.startswith(prefix)), "aws")
