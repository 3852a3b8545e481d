"""Google's `fields` parameter: `a,b/c,d(e,f),g/*/h`."""

import re
from collections.abc import Iterator
from typing import Any

Mask = dict[str, "Mask"]


def parse_mask(text: str) -> Mask:
    return _parse(iter(re.findall(r"[\w/*]+|[()]", text)))


def _parse(words: Iterator[str]) -> Mask:
    mask: Mask = {}
    leaf = mask
    for word in words:
        if word == ")":
            break
        if word == "(":
            leaf.update(_parse(words))
            continue
        leaf = mask
        for name in word.split("/"):
            leaf = leaf.setdefault(name, {})
    return mask


def masked(value: Any, mask: Mask) -> Any:
    if isinstance(value, list):
        return [masked(item, mask) for item in value]
    if "*" in mask:
        mask = dict.fromkeys(value, mask["*"])
    return {
        name: masked(value[name], sub) if sub else value[name] for name, sub in mask.items() if name in value
    }
