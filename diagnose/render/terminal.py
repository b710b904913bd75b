"""Draws a report's blocks (its sentences, lists and tables; see blocks.py) as lines for a terminal.

A summary, which is the report without --all, is cut to fit one screen if it can. The name of a layer or
file may be shortened, but is never split across lines. An action is a problem or a piece of advice, with its
fix. Caveats are notes that affect how far the report can be trusted, and remarks are the other notes.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from os.path import commonprefix
from typing import TYPE_CHECKING, NamedTuple

from layerlag.diagnose.base.wording import counted, printable
from layerlag.diagnose.render.blocks import (
    Action,
    Actions,
    Code,
    Facts,
    Notes,
    Prose,
    Table,
    TextBlock,
    Tone,
    text_blocks,
    word_pattern,
)
from layerlag.diagnose.render.content import report_blocks
from layerlag.diagnose.report.base import Report

if TYPE_CHECKING:
    from rich.console import Console

_SCREEN_HEIGHT = 40
_MIN_WIDTH = 40
# A line never breaks inside a short quoted command, or between a time and its unit.
_UNBREAKABLE = (r"`[^`]{1,48}`", r"\d (?=[mµn]?s\b)")
_STYLES = {
    "strong": "bold",
    "faint": "dim",
    "good": "green",
    "warning": "bold yellow",
    "bad": "bold red",
    "heading": "bold cyan",
}
# Changes to `_Limits`, which are applied one after another until a summary fits the screen.
_TIGHTER_LIMITS = (
    *({"rows": _SCREEN_HEIGHT}, {"rows": 4}, {"remarks": 2}, {"rows": 3}, {"remarks": 0}, {"name": 48}),
    *({"rows": 2}, {"actions": 2}, {"actions": 1}, {"rows": 1}, {"name": 32}, {"rows": 0}),
    *({"caveats": 8}, {"caveats": 3}),
)
_ELLIPSIS = "…"
_SHORT_NAME = 24  # names are cut to this width when a sentence must fit one line
_COLUMN_GAP = 2
_MIN_COLUMN = 6
_CODE_WORD = r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|\S)+"""
# Matches a piece of code to keep on one line: a word, with any flag before it and any comment after it.
_FLAG_AND_WORD = re.compile(rf"(?:(--?[a-z][\w-]* )(?!-))?({_CODE_WORD}(?: +#.*)?)")
_MULTILINE_COMMENT = re.compile(r"^# .*(?:\n# .*)+", re.MULTILINE)
_CONTINUATION_INDENT = "  "


class _Line(NamedTuple):
    text: str
    tone: Tone = "plain"
    margin: str = ""  # a label or an indent, which is printed before the text and dimmed


class _Limits(NamedTuple):
    """The most that is shown of each kind of thing. None means no limit."""

    rows: int | None = None  # the number of rows in each table
    remarks: int | None = None
    caveats: int | None = None
    name: int | None = None  # the width of a name, or any other word, in a paragraph
    actions: int | None = None  # how many actions are shown with their fix; each later one gets one line


def render_text(report: Report, width: int, full: bool = False) -> str:
    """Return the report without colour. This avoids importing Rich, which is slow."""
    return "".join(f"{line.margin}{line.text}\n" for line in _lay_out(report, width, full))


def print_report(console: "Console", report: Report, full: bool = False) -> None:
    from rich.text import Text

    for line in _lay_out(report, console.width, full):
        text = Text.assemble((line.margin, "dim"), (line.text, _STYLES.get(line.tone, "")))
        console.print(text, soft_wrap=True)


def _lay_out(report: Report, width: int, full: bool) -> list[_Line]:
    """Return the lines. A summary is cut to fit, but keeps its conclusion, figures and first action."""
    blocks = report_blocks(report, full)
    word, shown = word_pattern(blocks, *_UNBREAKABLE), list(text_blocks(blocks, full))
    limits = _Limits()
    for tighter in [{}] if full else _TIGHTER_LIMITS:
        limits = limits._replace(**tighter)
        lines = _Layout(max(width, _MIN_WIDTH), word, limits).lines(shown)
        if len(lines) <= _SCREEN_HEIGHT:
            break
    return lines


class _Layout:
    def __init__(self, width: int, word: re.Pattern[str], limits: _Limits) -> None:
        self._width, self._word, self._limits = width, word, limits
        self._full = limits == _Limits()
        self._was_shortened, self._hidden_notes = False, 0

    def lines(self, blocks: Sequence[TextBlock]) -> list[_Line]:
        lines: list[_Line] = []
        previous: TextBlock | None = None
        for block in blocks:
            if drawn := list(self._draw(block)):
                continues = (
                    isinstance(previous, Prose) and isinstance(block, Prose) and block.tone != "heading"
                )
                lines += drawn if previous is None or continues else [_Line(""), *drawn]
                previous = block
        if self._was_shortened or self._hidden_notes:
            notes = f"{counted(self._hidden_notes, 'more note')} and " if self._hidden_notes else ""
            lines += [] if isinstance(previous, Notes) else [_Line("")]
            lines.append(_Line(f"--all shows {notes}every detail.", "faint"))
        return lines

    def _draw(self, block: TextBlock) -> Iterator[_Line]:
        match block:
            case Prose(text, tone):
                yield from self._paragraph(text, tone)
            case Code(text):  # not indented or wrapped, so that it can be pasted into Python
                yield from (_Line(printable(line), "heading") for line in text.split("\n"))
            case Actions(actions):
                for number, action in enumerate(actions, 1):
                    yield from self._action(number, action)
            case Facts(facts):
                labels = ["", *(printable(fact.label) for fact in facts)]
                width = min(max(map(text_width, labels)), self._width // 3)
                for above, label, fact in zip(labels, labels[1:], facts, strict=False):
                    shown = "" if label == above else shorten(label, width)
                    yield from self._paragraph(
                        fact.line, "plain", shown + " " * (width + 2 - text_width(shown))
                    )
            case Table():
                yield from self._table(block)
            case Notes(caveats, remarks, max_rows):
                notes = [*caveats[: self._limits.caveats], *remarks[: self._limits.remarks]]
                notes = notes if self._full else notes[:max_rows]
                self._hidden_notes = len(block.rows) - len(notes)
                for note in notes:
                    tone = "faint" if note.severity == "note" else "plain"
                    yield from self._line_or_paragraph(note.text, tone, f"{note.severity}: ")

    def _action(self, number: int, action: Action) -> Iterator[_Line]:
        text, gain, margin = action.note.text, action.gain, f"{number}. "
        if number > (self._limits.actions or number):
            self._was_shortened = True
            yield from self._line_or_paragraph(f"For {gain}: {text}" if gain else text, "plain", margin)
            return
        yield from self._paragraph(text, "plain", margin)
        for step in [Prose(f"Gain: {gain}.", "good"), *action.steps] if gain else action.steps:
            if isinstance(step, Code):
                indent = len(margin) + 2 * ("\n" in step.text)
                yield from (_Line(line, "heading") for line in code_lines(step.text, self._width, indent))
            else:
                yield from self._paragraph(step.text, step.tone, " " * len(margin))

    def _paragraph(self, text: str, tone: Tone, margin: str = "") -> Iterator[_Line]:
        width, words = self._width - text_width(margin), self._word.findall(printable(text))
        if not self._full:
            longest = min(width, self._limits.name or width)
            self._was_shortened |= any(text_width(word) > longest for word in words)
            words = [shorten(word, longest) for word in words]
        for number, line in enumerate(wrap(words, width)):
            yield _Line(line.rstrip(), tone, " " * text_width(margin) if number else margin)

    def _line_or_paragraph(self, text: str, tone: Tone, margin: str) -> Iterator[_Line]:
        """Yield a whole paragraph in the full report, and at most one line in a summary."""
        if self._full:
            yield from self._paragraph(text, "plain", margin)
        elif words := self._word.findall(printable(text)):
            line = one_line(words, self._width - len(margin))
            self._was_shortened |= line != " ".join(words)
            yield _Line(line, tone, margin)

    def _table(self, table: Table) -> Iterator[_Line]:
        shown, omitted = table.visible(self._limits.rows)
        self._was_shortened |= len(shown.rows) < len(table.rows)
        if shown.headings:
            heading, *rows = lines = table_lines(shown, None if self._full else self._width)
            self._was_shortened |= not self._full and lines != table_lines(shown, None)
            yield _Line(heading, "faint")
            yield from map(_Line, rows)
            if omitted:
                yield _Line(omitted, "faint")


def text_width(text: str) -> int:
    """The number of terminal columns. A combining mark takes none, and an East Asian character takes two."""
    return len(text) if text.isascii() else sum(map(_char_width, text))


def _char_width(char: str) -> int:
    if unicodedata.category(char) in ("Mn", "Me"):
        return 0
    return 2 if unicodedata.east_asian_width(char) in "WF" else 1


def shorten(name: str, width: int, head: int | None = None) -> str:
    """Cut a name to `width` columns: keep the first `head` columns, then an ellipsis, then the name's end.

    By default the end gets about two thirds of the width, since it says the most about a path or a layer.
    """
    if text_width(name) <= width:
        return name
    start = _prefix(name, (width - 1) // 3 if head is None else head)
    end = _prefix(name[::-1], width - 1 - text_width(start))[::-1]
    if head is None and "/" in end[: len(end) // 2]:
        end = end[end.index("/") :]
        start = start[: start.rfind("/") + 1] or start
    return start + _ELLIPSIS + end


def _prefix(text: str, width: int) -> str:
    return text[: sum(used <= width for used in accumulate(map(_char_width, text[: 4 * width])))]


def shorten_column(names: Sequence[str], width: int) -> list[str]:
    """Cut the names to `width`, with the ellipsis at the position that keeps the most of them distinct."""
    if all(text_width(name) <= width for name in names):
        return list(names)
    prefix = commonprefix(list(names))  # noqa: RUF071 (names are not all paths)
    shared = re.match(r".{2,}[/.]", prefix) if len(set(names)) > 1 else None
    names = [_ELLIPSIS + name[shared.end() - 1 :] for name in names] if shared else names
    heads = [None, *sorted(range(width), key=lambda head: abs(head - (width - 1) // 3))]
    candidates = ([shorten(name, width, head) for name in names] for head in heads)
    return max(candidates, key=lambda column: len(set(column)))


def wrap(words: Iterable[str], width: int, later_width: int | None = None) -> list[str]:
    """Fill lines with words, never cutting one. `later_width` is the width of the lines after the first."""
    lines: list[str] = []
    for word in words:
        limit = later_width if later_width and lines[1:] else width
        if lines and text_width(lines[-1]) + 1 + text_width(word) <= limit:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return lines


def one_line(words: Sequence[str], width: int) -> str:
    """Return as many whole sentences as fit in `width`, or else the first one, cut at a clause or word."""
    short_words = [shorten(word, min(_SHORT_NAME, width - 1)) for word in words]
    ends = [index + 1 for index, word in enumerate(words[:-1]) if word.endswith(".")] + [len(words)]
    for choice in (*(words[:end] for end in reversed(ends)), short_words[: ends[0]]):
        if text_width(line := " ".join(choice)) <= width:
            return line
    line = wrap(short_words, width - 1)[0]
    if open_bracket := re.search(r" \([^)]*$", line):
        return line[: open_bracket.start()] + _ELLIPSIS
    clause = re.match(r"(.*)[,;:]( |$)", line)
    return (clause[1] if clause and text_width(clause[1]) > width // 2 else line) + _ELLIPSIS


def code_lines(code: str, width: int, margin: int) -> Iterator[str]:
    """Wrap code so that it can still be pasted. The shell and Python both continue a line after a backslash.

    No word is cut. On a continuation line, a word that is too long is indented less, and may exceed `width`.
    """
    code = _MULTILINE_COMMENT.sub(lambda comment: comment[0].replace("\n#", ""), code)
    for line in map(printable, code.split("\n")):
        text = line.strip()
        indent = " " * (margin + len(line) - len(line.lstrip()))
        room = width - len(indent)
        if text_width(text) <= room:
            yield (indent + text).rstrip()
        elif text.startswith("# "):
            yield from (f"{indent}# {part}" for part in wrap(text[2:].split(), room - 2))
        else:
            yield from _wrap_with_backslashes(text, indent, width)


def _wrap_with_backslashes(text: str, indent: str, width: int) -> Iterator[str]:
    room = width - len(indent) - len(" \\")
    later_room = room - len(_CONTINUATION_INDENT)
    words = []
    for flag, value in _FLAG_AND_WORD.findall(text):
        words += [flag.strip(), value] if flag and text_width(flag + value) > later_room else [flag + value]
    first, *rest = wrap(words, room, later_room)
    yield indent + first + " \\" * bool(rest)
    for number, part in enumerate(rest, 1):
        part += " \\" * (number < len(rest))
        yield (indent + _CONTINUATION_INDENT)[: max(width - text_width(part), 0)] + part


def table_lines(table: Table, width: int | None) -> list[str]:
    """Return the line of headings, and one line per row. With no `width`, nothing is dropped or shortened."""
    columns = [list(map(printable, column)) for column in zip(table.headings, *table.rows, strict=True)]
    widths = {index: max(map(text_width, column)) for index, column in enumerate(columns)}
    if width is not None:
        widths = _narrow_columns(table, widths, width)
    padded, numeric = [], table.numeric_columns()
    for index, limit in widths.items():
        heading, *cells = columns[index]
        texts = [shorten(heading, limit), *shorten_column(cells, limit)]
        widest, align_right = max(map(text_width, texts)), numeric[index]
        pads = [" " * (widest - text_width(text)) for text in texts]
        padded.append(
            [pad + text if align_right else text + pad for text, pad in zip(texts, pads, strict=True)]
        )
    return [(" " * _COLUMN_GAP).join(row).rstrip() for row in zip(*padded, strict=True)]


def _narrow_columns(table: Table, widths: dict[int, int], width: int) -> dict[int, int]:
    """Fit `width` by dropping `table.droppable` columns, and then by narrowing text (not numeric) columns."""

    def excess() -> int:
        return sum(widths.values()) + _COLUMN_GAP * (len(widths) - 1) - width

    for heading in table.droppable:
        if excess() > 0:
            widths = {index: each for index, each in widths.items() if table.headings[index] != heading}
    numeric = table.numeric_columns()
    textual = [index for index in widths if not numeric[index]]
    widths |= {index: min(widths[index], width) for index in textual}
    while textual and excess() > 0 and widths[widest := max(textual, key=widths.__getitem__)] > _MIN_COLUMN:
        widths[widest] -= 1
    return widths
