"""Makes tensor names unique, and reads epochs and shard numbers from file names."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from layerlag.diagnose.formats.validation import MAX_TENSORS, check_limit
from layerlag.diagnose.model.checkpoint import Tensor

SHARD_NUMBER = r"[0-9]+-of-[0-9]+"
_EPOCH = r"(?<![a-z])(?:epoch|ep|step|iter|iteration|checkpoint|ckpt)s?[-_= ]?[0-9]+"


class Names:
    """Makes names unique: the second request for "conv" gives "conv#2"."""

    def __init__(self) -> None:
        self._uses: dict[str, int] = {}

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._uses:
            self._uses[wanted] += 1
            name = f"{wanted}#{self._uses[wanted]}"
        self._uses[name] = 1
        return name


def uniquely_named(path: Path, tensors: Iterable[Tensor]) -> dict[str, Tensor]:
    names, named = Names(), dict[str, Tensor]()
    for tensor in tensors:
        check_limit(path, "tensors or more", len(named) + 1, MAX_TENSORS)
        name = names.fresh(tensor.name)
        named[name] = tensor if name == tensor.name else replace(tensor, name=name)
    return named


def without_mxnet_prefix(name: str) -> str:
    return name[4:] if name.startswith(("arg:", "aux:")) else name


def natural_key(path: Path) -> tuple[list[str | int], str]:
    """A sort key that compares numbers by value, so that epoch 9 comes before epoch 10."""
    parts = re.split(r"([0-9]+)", str(path).casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)


def training_order(path: Path) -> tuple[list[str | int], str]:
    """Like `natural_key`, but ignores a score in a name with an epoch: the 0.31 in `loss=0.31-epoch=9`."""
    if not is_named_like_an_epoch(path):
        return natural_key(path)
    name = re.sub(rf"({_EPOCH}[0-9.]*)|[0-9]+\.[0-9]+", lambda match: match[1] or "", path.name.casefold())
    return natural_key(path.parent / name)[0], str(path)


def series_key(path: Path) -> str:
    """A key that all checkpoints of one training run share: the path without its numbers.

    A shard's number is kept, because different shards are not different epochs.
    """
    return re.sub(rf"({SHARD_NUMBER})|[0-9]+", lambda match: match[1] or "#", str(path).casefold())


def is_named_like_an_epoch(path: Path) -> bool:
    return bool(re.search(_EPOCH, path.name.casefold()))
