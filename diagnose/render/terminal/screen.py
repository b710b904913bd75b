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
# The most rows of a table and the most notes, in the order in which they are tried.
_LIMITS = ((HEIGHT, HEIGHT), (4, HEIGHT), (3, HEIGHT), (2, 8), (1, 8), (0, 8), (0, 4))
# A short quoted command is one word, and so is a figure with its unit.
_JOINED = (r"`[^`]{1,48}`", r"\d (?=[mµn]?s\b)")


class Line(NamedTuple):
    text: str
    tone: Tone = "plain"
    margin: str = ""


def lay_out(blocks: Sequence[Block], width: int, everything: bool) -> list[Line]:
    """The evidence gives up rows until the lines fit. The verdict, the facts and the actions never do."""
    word = re.compile(f"(?:{'|'.join([*spaced_names(blocks), *_JOINED, '[^ ]'])})+")
    for rows, notes in [(None, None)] if everything else _LIMITS:
        lines = _Screen(max(width, _NARROWEST), word, rows, notes).lines(blocks)
        if len(lines) <= HEIGHT:
            break
    return lines


class _Screen:
    """With no limit on the rows, nothing is left out or shortened."""

    def __init__(self, width: int, word: re.Pattern[str], rows: int | None, notes: int | None) -> None:
        self._width, self._word, self._rows, self._notes = width, word, rows, notes
        self._whole = rows is None
        self._abridged = False

    def lines(self, blocks: Sequence[Block]) -> list[Line]:
        lines: list[Line] = []
        last: Block | None = None
        for block in blocks:
            if drawn := list(self._draw(block)):
                lines += [*[Line("")] * _parted(last, block), *drawn]
                last = block
        hint = [Line("")] * (not isinstance(last, Notes)) + [Line("Add --all for the detail.", "faint")]
        return lines + hint * self._abridged

    def _draw(self, block: Block) -> Iterator[Line]:
        match block:
            case Prose(text, tone):
                yield from self._wrapped(text, tone)
            case Code(text):
                yield from map(Line, code_lines(text, self._width, 2))
            case Action(number, headline, steps):
                yield from self._action(f"{number}. ", headline, steps)
            case Facts(rows):
                labels = ["", *(printable(label) for label, _ in rows)]
                room = min(max(map(columns, labels)), self._width // 3)
                for before, label, (_, text) in zip(labels, labels[1:], rows, strict=False):
                    shown = "" if label == before else shortened(label, room)
                    yield from self._wrapped(text, "plain", shown + " " * (room + 2 - columns(shown)))
            case Table():
                yield from self._table(block)
            case Notes(rows, most):
                yield from self._remarks(rows, None if self._notes is None else min(most, self._notes))

    def _action(self, number: str, headline: str, steps: Sequence[Prose | Code]) -> Iterator[Line]:
        yield from self._wrapped(headline, "plain", number)
        for step in steps:
            if isinstance(step, Code):
                yield from (Line(line, "heading") for line in code_lines(step.text, self._width, len(number)))
            else:
                yield from self._wrapped(step.text, step.tone, " " * len(number))

    def _wrapped(self, text: str, tone: Tone, margin: str = "") -> Iterator[Line]:
        room, words = self._width - columns(margin), self._word.findall(printable(text))
        if not self._whole:
            self._abridged |= any(columns(word) > room for word in words)
            words = [shortened(word, room) for word in words]
        for number, line in enumerate(filled(words, room)):
            yield Line(line.rstrip(), tone, " " * columns(margin) if number else margin)

    def _table(self, table: Table) -> Iterator[Line]:
        shown, rest = table.cut(self._rows)
        self._abridged |= len(shown.rows) < len(table.rows)
        if shown.headings:
            heading, *rows = lines = table_lines(shown, None if self._whole else self._width)
            self._abridged |= not self._whole and lines != table_lines(shown, None)
            yield from [Line(heading, "faint"), *map(Line, rows), *[Line(rest, "faint")] * bool(rest)]

    def _remarks(self, rows: Sequence[tuple[str, str]], most: int | None) -> Iterator[Line]:
        shown = rows[:most]
        for label, text in shown:
            margin, words = f"{label}: ", self._word.findall(printable(text))
            if self._whole:
                yield from self._wrapped(text, "plain", margin)
            elif words:
                line = one_line(words, self._width - len(margin))
                self._abridged |= line != " ".join(words)
                yield Line(line, "faint" if label == "note" else "plain", margin)
        if rest := len(rows) - len(shown):
            self._abridged = True
            yield Line(f"and {counted(rest, 'more note')}", "faint")


def _parted(before: Block | None, block: Block) -> bool:
    """Whether a blank line comes between. Sentences follow one another, and so do actions."""
    if before is None:
        return False
    if isinstance(block, Prose):
        return block.tone == "heading" or not isinstance(before, Prose)
    return not (isinstance(before, Action) and isinstance(block, Action))
