"""An outline as lines that fit one screen."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from layerlag.diagnose.base.wording import counted, printable
from layerlag.diagnose.render.outline.blocks import (
    Action,
    Block,
    Code,
    Facts,
    Notes,
    Prose,
    Table,
    Tone,
    spaced_names,
)
from layerlag.diagnose.render.terminal.code import code_lines
from layerlag.diagnose.render.terminal.fitting import columns, filled, one_line, shortened
from layerlag.diagnose.render.terminal.tables import table_lines

HEIGHT = 40
_NARROWEST = 40
# A short quoted command is one word, and so is a figure with its unit.
_JOINED = (r"`[^`]{1,48}`", r"\d (?=[mµn]?s\b)")


class Line(NamedTuple):
    text: str
    tone: Tone = "plain"
    margin: str = ""


class _Room(NamedTuple):
    """How much is shown. None is all."""

    rows: int | None = None  # of a table
    remarks: int | None = None  # notes that don't bear on the verdict
    name: int | None = None  # columns of a name in a sentence
    actions: int | None = None  # with their steps; the others get one line
    caveats: int | None = None  # notes that do bear on it


# What gives way first.
_SQUEEZES = (
    *({"rows": HEIGHT}, {"rows": 4}, {"remarks": 2}, {"rows": 3}, {"remarks": 0}, {"name": 48}, {"rows": 2}),
    *({"actions": 2}, {"actions": 1}, {"rows": 1}, {"name": 32}, {"rows": 0}, {"caveats": 8}, {"caveats": 3}),
)


def lay_out(blocks: Sequence[Block], width: int, everything: bool) -> list[Line]:
    """Tightens until the lines fit. The verdict, the facts and the first action are always whole."""
    word = re.compile(f"(?:{'|'.join([*spaced_names(blocks), *_JOINED, '[^ ]'])})+")
    room = _Room()
    for squeeze in [{}] if everything else _SQUEEZES:
        room = room._replace(**squeeze)
        lines = _Screen(max(width, _NARROWEST), word, room).lines(blocks)
        if len(lines) <= HEIGHT:
            break
    return lines


class _Screen:
    def __init__(self, width: int, word: re.Pattern[str], room: _Room) -> None:
        self._width, self._word, self._room = width, word, room
        self._whole = room == _Room()
        self._abridged, self._unshown = False, 0

    def lines(self, blocks: Sequence[Block]) -> list[Line]:
        lines: list[Line] = []
        last: Block | None = None
        for block in blocks:
            if drawn := list(self._draw(block)):
                lines += [*[Line("")] * _parted(last, block), *drawn]
                last = block
        if self._abridged or self._unshown:
            more = f"{counted(self._unshown, 'more note')} and " if self._unshown else ""
            lines += [
                *[Line("")] * (not isinstance(last, Notes)),
                Line(f"--all shows {more}the detail.", "faint"),
            ]
        return lines

    def _draw(self, block: Block) -> Iterator[Line]:
        match block:
            case Prose(text, tone):
                yield from self._wrapped(text, tone)
            case Action(number, headline, _, gain) if number > (self._room.actions or number):
                self._abridged = True
                yield from self._remark(
                    f"{number}. ", f"For {gain}: {headline}" if gain else headline, "plain"
                )
            case Action(number, headline, steps, gain):
                steps = [Prose(f"Gain: {gain}.", "good"), *steps] if gain else steps
                yield from self._action(f"{number}. ", headline, steps)
            case Facts(rows):
                labels = ["", *(printable(label) for label, _ in rows)]
                room = min(max(map(columns, labels)), self._width // 3)
                for before, label, (_, text) in zip(labels, labels[1:], rows, strict=False):
                    shown = "" if label == before else shortened(label, room)
                    yield from self._wrapped(text, "plain", shown + " " * (room + 2 - columns(shown)))
            case Table():
                yield from self._table(block)
            case Notes(caveats, remarks, most):
                rows = [*caveats[: self._room.caveats], *remarks[: self._room.remarks]]
                rows = rows if self._whole else rows[:most]
                self._unshown = len(caveats) + len(remarks) - len(rows)
                for label, text in rows:
                    yield from self._remark(f"{label}: ", text, "faint" if label == "note" else "plain")

    def _action(self, number: str, headline: str, steps: Sequence[Prose | Code]) -> Iterator[Line]:
        yield from self._wrapped(headline, "plain", number)
        for step in steps:
            if isinstance(step, Code):
                margin = len(number) + 2 * ("\n" in step.text)
                yield from (Line(line, "heading") for line in code_lines(step.text, self._width, margin))
            else:
                yield from self._wrapped(step.text, step.tone, " " * len(number))

    def _wrapped(self, text: str, tone: Tone, margin: str = "") -> Iterator[Line]:
        room, words = self._width - columns(margin), self._word.findall(printable(text))
        if not self._whole:
            longest = min(room, self._room.name or room)
            self._abridged |= any(columns(word) > longest for word in words)
            words = [shortened(word, longest) for word in words]
        for number, line in enumerate(filled(words, room)):
            yield Line(line.rstrip(), tone, " " * columns(margin) if number else margin)

    def _table(self, table: Table) -> Iterator[Line]:
        shown, rest = table.cut(self._room.rows)
        self._abridged |= len(shown.rows) < len(table.rows)
        if shown.headings:
            heading, *rows = lines = table_lines(shown, None if self._whole else self._width)
            self._abridged |= not self._whole and lines != table_lines(shown, None)
            yield from [Line(heading, "faint"), *map(Line, rows), *[Line(rest, "faint")] * bool(rest)]

    def _remark(self, margin: str, text: str, tone: Tone) -> Iterator[Line]:
        if self._whole:
            yield from self._wrapped(text, "plain", margin)
        elif words := self._word.findall(printable(text)):
            line = one_line(words, self._width - len(margin))
            self._abridged |= line != " ".join(words)
            yield Line(line, tone, margin)


def _parted(before: Block | None, block: Block) -> bool:
    """Whether a blank line comes between. Sentences follow one another, and so do actions."""
    if before is None:
        return False
    if isinstance(block, Prose):
        return block.tone == "heading" or not isinstance(before, Prose)
    return not (isinstance(before, Action) and isinstance(block, Action))
