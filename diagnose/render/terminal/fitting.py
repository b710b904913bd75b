"""Text in a given number of columns. A name is shortened, and never broken across lines."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import accumulate
from os.path import commonprefix

_ELLIPSIS = "…"
_SHORTEST_NAME = 24


def columns(text: str) -> int:
    return len(text) if text.isascii() else sum(map(_char_columns, text))


def _char_columns(char: str) -> int:
    if unicodedata.category(char) in ("Mn", "Me"):
        return 0
    return 2 if unicodedata.east_asian_width(char) in "WF" else 1


def shortened(name: str, width: int, head: int | None = None) -> str:
    """Keeps `head` columns of the start, and the end, where a path or a layer's name says the most."""
    if columns(name) <= width:
        return name
    start = _leading(name, (width - 1) // 3 if head is None else head)
    end = _leading(name[::-1], width - 1 - columns(start))[::-1]
    if head is None and "/" in end[: len(end) // 2]:
        end = end[end.index("/") :]
        start = start[: start.rfind("/") + 1] or start
    return start + _ELLIPSIS + end


def _leading(text: str, width: int) -> str:
    return text[: sum(used <= width for used in accumulate(map(_char_columns, text[: 4 * width])))]


def shortened_alike(names: Sequence[str], width: int) -> list[str]:
    """A column of names, cut where that keeps the most of them apart."""
    if all(columns(name) <= width for name in names):
        return list(names)
    prefix = commonprefix(list(names))  # noqa: RUF071 (names are not all paths)
    shared = re.match(r".{2,}[/.]", prefix) if len(set(names)) > 1 else None
    names = [_ELLIPSIS + name[shared.end() - 1 :] for name in names] if shared else names
    heads = [None, *sorted(range(width), key=lambda head: abs(head - (width - 1) // 3))]
    cuts = ([shortened(name, width, head) for name in names] for head in heads)
    return max(cuts, key=lambda cut: len(set(cut)))


def filled(words: Iterable[str], width: int, later_width: int | None = None) -> list[str]:
    """A word that is too long for a line has one to itself."""
    lines: list[str] = []
    for word in words:
        room = later_width if later_width and lines[1:] else width
        if lines and columns(lines[-1]) + 1 + columns(word) <= room:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return lines


def one_line(words: Sequence[str], width: int) -> str:
    """As many sentences as fit. Of a longer first one, the clauses or the words that do."""
    brief = [shortened(word, min(_SHORTEST_NAME, width - 1)) for word in words]
    ends = [index + 1 for index, word in enumerate(words[:-1]) if word.endswith(".")] + [len(words)]
    for choice in (*(words[:end] for end in reversed(ends)), brief[: ends[0]]):
        if columns(line := " ".join(choice)) <= width:
            return line
    line = filled(brief, width - 1)[0]
    if aside := re.search(r" \([^)]*$", line):
        return line[: aside.start()] + _ELLIPSIS
    clause = re.match(r"(.*)[,;:]( |$)", line)
    return (clause[1] if clause and columns(clause[1]) > width // 2 else line) + _ELLIPSIS
