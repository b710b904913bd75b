"""What an input is for, as far as its name and type say."""

import re
from typing import Literal

from layerlag.diagnose.model.values import InputSpec

Role = Literal["rate", "mask", "state", "position", "length", "size", "factor", "index", "signal"]

_BY_NAME: tuple[tuple[Role, str], ...] = (
    ("mask", r"masks?"),
    ("state", r"states?|hidden|cell|caches?|past|memory|^(initial )?[hc][xn]?( in)?$"),
    ("position", r"positions?|pos"),
)
# These describe another input, and so are no larger than a row of numbers for each item of the batch.
_SMALL_BY_NAME: tuple[tuple[Role, str], ...] = (
    ("rate", r"sr|sampl(e|ing) ?rate"),
    ("length", r"len|lens|lengths?"),
    ("size", r"shapes?|sizes?"),
    ("factor", r"scales?|factors?|temperature|speed"),
)


def role_of(spec: InputSpec) -> Role:
    words = " ".join(re.findall(r"[a-z]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", spec.name).lower()))
    is_small = spec.shape is not None and (
        len(spec.shape) < 2 or (len(spec.shape) == 2 and spec.shape[1] in (1, 2, 3))
    )
    for role, pattern in _SMALL_BY_NAME * is_small + _BY_NAME:
        # A transformer's `hidden_states` is its signal, and has a length that only the user knows.
        if re.search(rf"\b({pattern})\b", words) and "hidden states" not in words:
            return role
    return "index" if spec.dtype.kind in "iu" and spec.dtype.itemsize > 2 else "signal"
