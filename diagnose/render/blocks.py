"""The blocks that a report is shown as: sentences, lists and tables. charts.py has the charts.

"The page" is the HTML report. A "summary" is the short form that the terminal and Markdown show by default.
A "finding" is one thing that a command found in a model, with a severity and often a fix.

Blocks hold users' text unescaped, so each output format must escape it. Blocks are named tuples because those
are quicker to define than dataclasses, and `layerlag scan` spends much of its time on imports.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from layerlag.diagnose.base.wording import counted, duration, percent, printable, times
from layerlag.diagnose.render.charts import Chart

Tone = Literal["plain", "strong", "faint", "good", "warning", "bad", "heading"]


class Verdict(NamedTuple):
    """The report's conclusion, in a sentence or a few. Every report has exactly one."""

    text: str
    tone: Tone
    subject: str  # what the report is about, for the title of the page
    names: Sequence[str] = ()  # the names and paths in the report; a line must not break inside one


class Prose(NamedTuple):
    text: str
    tone: Tone = "plain"


class Code(NamedTuple):
    """Shell or Python code that the user can copy."""

    text: str


class Note(NamedTuple):
    """A finding or a remark. A Note that is not inside `Notes` or an `Action` is shown as a warning."""

    severity: str
    text: str
    # Only the page shows these two. `code` is the finding's identifier, such as "subnormal-weight".
    code: str = ""
    layers: Sequence[str] = ()


class Notes(NamedTuple):
    """A list of notes. A summary in the terminal cuts each to one line, and drops remarks first to fit."""

    caveats: Sequence[Note]  # these affect how far the verdict can be trusted
    remarks: Sequence[Note] = ()
    max_rows: int = 20  # the most notes that a summary shows

    @property
    def rows(self) -> list[Note]:
        return [*self.caveats, *self.remarks]


class Gain(NamedTuple):
    """The speed-up of the whole model that a fix gives."""

    ratio: float
    basis: Literal["measured", "projected"]
    target: str | None = None  # the name of the CPU that a projected gain is for
    is_upper_bound: bool = False

    def __str__(self) -> str:
        where = f" on {self.target}" if self.target else ""
        return f"{'up to ' * self.is_upper_bound}a {self.basis} {times(self.ratio)}{where}"


class Action(NamedTuple):
    """A finding, and the instructions and code that fix it."""

    note: Note
    steps: Sequence[Prose | Code]
    gain: Gain | None = None


class Actions(NamedTuple):
    """A numbered list of things to do."""

    rows: Sequence[Action]


class Fact(NamedTuple):
    """A labelled line. `figure` is an optional number that precedes `text`, and is large on the page."""

    label: str
    text: str
    figure: str = ""

    @property
    def line(self) -> str:
        return f"{self.figure} {self.text}" if self.figure else self.text


class Facts(NamedTuple):
    rows: Sequence[Fact]


class Number(str):
    """The text of a numeric table cell. The page sorts the column by `value`."""

    value: float
    highlighted: bool

    def __new__(cls, text: str, value: float = 0, highlighted: bool = False) -> "Number":
        cell = super().__new__(cls, text)
        cell.value, cell.highlighted = value, highlighted
        return cell

    @classmethod
    def of(cls, value: float | None, spec: str = ",", highlighted: bool = False) -> str:
        """A number in the format `spec`. In this method and the next three, None gives an empty cell."""
        return "" if value is None else cls(format(value, spec), value, highlighted and bool(value))

    @classmethod
    def time(cls, seconds: float | None) -> str:
        return cls(duration(seconds), seconds) if seconds else ""

    @classmethod
    def percent(cls, share: float | None) -> str:
        return "" if share is None else cls(percent(share), share)

    @classmethod
    def ratio(cls, *ratios: float | None) -> str:
        """One ratio, or the two ends of an interval."""
        known = [ratio for ratio in ratios if ratio is not None]
        return cls(" to ".join(map(times, known)), known[0]) if known else ""


class Table(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    max_rows: int | None = None  # the most rows that a summary shows
    row_noun: str | None = None  # what one row is: "layer" gives a last line such as "and 3 more layers"
    droppable: Sequence[str] = ()  # the columns to drop, in this order, if the terminal is too narrow
    detail: Sequence[str] = ()  # the columns that a summary never shows
    collapsed_as: str = ""  # if set, the page hides the table until the user clicks this text

    def numeric_columns(self) -> list[bool]:
        return [any(isinstance(cell, Number) for cell in column) for column in zip(*self.rows, strict=True)]

    def visible(self, row_limit: int | None = None) -> tuple["Table", str]:
        """Return the part to show, without empty columns, and a line that counts the omitted rows.

        A summary passes a `row_limit`, which applies only to a table with `max_rows`. The full report passes
        None, and gets every row and the `detail` columns too.
        """
        rows = self.rows
        if row_limit is not None and self.max_rows:
            rows = rows[: min(self.max_rows, row_limit)]
        kept = [
            column
            for column, heading in enumerate(self.headings)
            if any(row[column] for row in rows) and (row_limit is None or heading not in self.detail)
        ]
        table = self._replace(
            headings=[self.headings[column] for column in kept],
            rows=[[row[column] for column in kept] for row in rows],
        )
        omitted = len(self.rows) - len(rows)
        return table, f"and {counted(omitted, f'more {self.row_noun}')}" if omitted and self.row_noun else ""


class Section(NamedTuple):
    """A group of blocks. A summary omits the introduction, and the title too unless `title_in_summary`."""

    id: str  # the anchor in the page
    title: str
    blocks: Sequence["Block"]
    introduction: str = ""
    title_in_summary: bool = False


TextBlock = Prose | Code | Actions | Facts | Notes | Table
Block = Verdict | Note | Section | TextBlock | Chart


def flatten(blocks: Iterable[Block]) -> Iterator[Block]:
    for block in blocks:
        yield from flatten(block.blocks) if isinstance(block, Section) else [block]


def verdict_in(blocks: Iterable[Block]) -> Verdict:
    return next(block for block in flatten(blocks) if isinstance(block, Verdict))


def text_blocks(blocks: Iterable[Block], full: bool) -> Iterator[TextBlock]:
    """Yield what the terminal and Markdown show: no charts, and sections replaced by their contents."""
    for block in blocks:
        if isinstance(block, Verdict):
            yield Prose(block.text, block.tone)
        elif isinstance(block, Note):
            yield Prose(f"{block.severity}: {block.text}", "warning")
        elif isinstance(block, Section):
            contents = list(text_blocks(block.blocks, full))
            if contents and (full or block.title_in_summary):
                yield Prose(block.title, "heading")
            if contents and full and block.introduction:
                yield Prose(block.introduction, "faint")
            yield from contents
        elif isinstance(block, TextBlock):
            yield block


def word_pattern(blocks: Iterable[Block], *phrases: str) -> re.Pattern[str]:
    """Return a regex for one word. Each of `Verdict.names`, and a match of any of `phrases`, is one word."""
    names = {printable(name).strip() for name in verdict_in(blocks).names if " " in name.strip()}
    longest_first = map(re.escape, sorted(names, key=len, reverse=True))
    return re.compile(f"(?:{'|'.join([*longest_first, *phrases, '[^ ]'])})+")
