"""Formats numbers, and names from a user's model, for reports and error messages."""

import json
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

_UNPRINTABLE = ("Cc", "Cf", "Cs", "Zl", "Zp")
# What the change of an output value is divided by. It follows a figure, as in "moves by 0.3 of ...".
VALUE_SIZE = "the larger of its magnitude and the output's typical one"


def printable(text: str) -> str:
    """`text` with control and formatting characters escaped, so that it can't send terminal commands."""
    if text.isprintable():
        return text
    return "".join(
        char.encode("unicode_escape").decode() if unicodedata.category(char) in _UNPRINTABLE else char
        for char in text
    )


def sentences(text: str) -> list[str]:
    return re.split(r"(?<=[.?]) (?=[A-Z`]|--)", text)


def shape(sizes: Sequence[int]) -> str:
    return "×".join(map(str, sizes)) or "scalar"


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= scale * 0.9995:
            return f"{_figures(seconds / scale)} {unit}"
    return f"{_figures(seconds / 1e-6)} µs"


def times(ratio: float) -> str:
    return f"{_figures(ratio)}×"


def percent(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def counted(number: int, noun: str) -> str:
    """A number with its noun, such as "1 layer" or "2,000 layers"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: Iterable[object], most: int = 6) -> str:
    """Join the first `most` names with commas, and add "and N more" if there are more."""
    words = [str(name) for name in names]
    return ", ".join(words[:most]) + (f" and {len(words) - most:,} more" if len(words) > most else "")


def named(layers: Sequence[str]) -> str:
    """Name layers briefly, as "a", "a and b", or "a and N more layers"."""
    if len(layers) < 3:
        return " and ".join(layers)
    return f"{layers[0]} and {len(layers) - 1:,} more layers"


def _figures(value: float) -> str:
    """Format with two decimals below 10, one decimal below 100, and none from there on."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.1f}" if value >= 9.995 else f"{value:.2f}"


def size_of(shapes: Mapping[str, Sequence[int]]) -> str:
    """List the first three distinct shapes of a model's inputs, as in "16×128".

    Scalars and vectors are left out if any input has more dimensions.
    """
    shown = [each for each in shapes.values() if len(each) > 1] or shapes.values()
    return listed(dict.fromkeys(map(shape, shown)), 3)


def on_threads(count: int) -> str:
    return "on one thread" if count == 1 else f"on {count} threads"


def literal(value: str | Sequence[str]) -> str:
    """A Python literal for a string or a list of strings, with any control character escaped."""
    if not isinstance(value, str):
        return f"[{', '.join(map(literal, value))}]"
    return json.dumps(value, ensure_ascii=False) if value.isprintable() else repr(value)
