"""Tensors' and files' names."""

import re
from collections.abc import Container
from pathlib import Path

_SHARD = r"[0-9]+-of-[0-9]+"
_EPOCH = r"(?<![a-z])(?:epoch|ep|step|iter|iteration|checkpoint|ckpt)s?[-_= ]?[0-9]+"


def unique_name(name: str, taken: Container[str]) -> str:
    """`name`, or where that is taken, `name#2`, `name#3` and so on."""
    if name not in taken:
        return name
    # Doubling keeps a file with one name many times over from taking quadratic time.
    low, high = 1, 2
    while f"{name}#{high}" in taken:
        low, high = high, 2 * high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if f"{name}#{middle}" in taken else (low, middle)
    return f"{name}#{high}"


def natural_key(path: Path) -> tuple[list[str | int], str]:
    """Orders epoch 9 before epoch 10."""
    parts = re.split(r"([0-9]+)", str(path).casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)


def training_order(path: Path) -> tuple[list[str | int], str]:
    """Natural order, but for a score in a name that also gives the epoch, as in `loss=0.31-epoch=9`."""
    if not is_named_like_an_epoch(path):
        return natural_key(path)
    name = re.sub(rf"({_EPOCH}[0-9.]*)|[0-9]+\.[0-9]+", lambda match: match[1] or "", path.name.casefold())
    return natural_key(path.parent / name)[0], str(path)


def series_key(path: Path) -> str:
    """What the checkpoints of one training run share: their path, less any number but a shard's."""
    return re.sub(rf"({_SHARD})|[0-9]+", lambda match: match[1] or "#", str(path).casefold())


def is_named_like_an_epoch(path: Path) -> bool:
    return bool(re.search(_EPOCH, path.name.casefold()))


def is_named_like_a_shard(path: Path) -> bool:
    return bool(re.search(_SHARD, path.name))
