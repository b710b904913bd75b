"""The blocks that a report is shown as: sentences, lists and tables. charts.py has the charts.

"The page" is the HTML report. A "summary" is the short form that the terminal and Markdown show by default.

Blocks hold users' text unescaped, so each output format must escape it. They are named tuples, which are
quicker to define than dataclasses, because `scan` spends much of its time on imports.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from layerlag.diagnose.base.wording import counted, duration, percent, printable, times
from layerlag.diagnose.render.charts import Chart

Tone = Literal["plain", "strong", "faint", "good", "warning", "bad", "heading"]


class Verdict(NamedTuple):
    """The main result. Every report has exactly one."""

    text: str
    tone: Tone
    subject: str  # what the report is about, for the title of the page
    names: Sequence[str] = ()  # the names and paths in the report, which must not be split at a space


class Prose(NamedTuple):
    text: str
    tone: Tone = "plain"


class Code(NamedTuple):
    """Shell or Python code that the user can copy."""

    text: str


class Note(NamedTuple):
    """A finding or a remark. Outside `Notes` and `Action`, it is shown as a warning."""

    severity: str
    text: str
    code: str = ""  # only the page shows a finding's code and layers
    layers: Sequence[str] = ()


class Notes(NamedTuple):
    """A list of notes. To save space, the terminal cuts each to a line, and drops remarks before caveats."""

    caveats: Sequence[Note]  # these affect how far the verdict can be trusted
    remarks: Sequence[Note] = ()
    max_rows: int = 20  # in a summary

    @property
    def rows(self) -> list[Note]:
        return [*self.caveats, *self.remarks]


class Gain(NamedTuple):
    """The speed-up of the whole model that a fix gives."""

    ratio: float
    basis: Literal["measured", "projected"]
    target: str | None = None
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
    """A labelled line. If it has a `figure`, the line starts with that, and the page prints it large."""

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
        """A number in the format `spec`. Here and below, None gives an empty cell."""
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
    max_rows: int | None = None  # in a summary
    row_noun: str | None = None  # for a last line such as "and 3 more layers"
    droppable: Sequence[str] = ()  # the columns to drop, in this order, if the terminal is too narrow
    detail: Sequence[str] = ()  # the columns that a summary never shows
    collapsed_as: str = ""  # if set, the page hides the table until the user clicks this text

    def numeric_columns(self) -> list[bool]:
        return [any(isinstance(cell, Number) for cell in column) for column in zip(*self.rows, strict=True)]

    def visible(self, row_limit: int | None = None) -> tuple["Table", str]:
        """Return the part to show, without empty columns, and a line that counts the omitted rows.

        A summary passes a `row_limit`. The full report passes None.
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
    """A group of blocks. A summary shows the blocks without the title and the introduction."""

    id: str  # the anchor in the page
    title: str
    blocks: Sequence["Block"]
    introduction: str = ""
    title_in_summary: bool = False


TextBlock = Prose | Code | Actions | Facts | Notes | Table
Block = Verdict | Note | Section | TextBlock | Chart


def flatten(blocks: Iterable[Block]) -> Iterator[Block]:
    """Yield every block, including those inside sections."""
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
    """Match one word. A name with spaces in it, or a match of one of `phrases`, counts as one word."""
    names = {printable(name).strip() for name in verdict_in(blocks).names if " " in name.strip()}
    longest_first = map(re.escape, sorted(names, key=len, reverse=True))
    return re.compile(f"(?:{'|'.join([*longest_first, *phrases, '[^ ]'])})+")
