"""The pieces of an outline. They hold users' text as it is, and each renderer makes that safe."""

import re
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from layerlag.diagnose.base.wording import counted, printable

Tone = Literal["plain", "strong", "faint", "good", "warning", "bad", "heading"]


class Prose(NamedTuple):
    text: str
    tone: Tone = "plain"


class Code(NamedTuple):
    """Shell or Python, to be copied."""

    text: str


class Action(NamedTuple):
    """One thing to do."""

    number: int
    headline: str
    steps: Sequence[Prose | Code]
    gain: str | None = None


class Facts(NamedTuple):
    rows: Sequence[tuple[str, str]]


class Notes(NamedTuple):
    """Labelled sentences, of which only the opening words may be shown."""

    caveats: Sequence[tuple[str, str]]  # that bear on trusting the verdict
    remarks: Sequence[tuple[str, str]] = ()
    most: int = 20


class Table(NamedTuple):
    """A heading that starts with ">" is over numbers. A column with no text in it is left out."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    most: int | None = None  # rows in a summary, which shows fewer where it is short of room
    noun: str | None = None  # what a row is, to say how many more there are
    spare: Sequence[str] = ()  # the columns that give way, in this order, before a name is shortened

    def cut(self, limit: int | None) -> tuple["Table", str]:
        """The table with no more rows than `most` and `limit`, and a remark on the rest."""
        count = len(self.rows) if self.most is None or limit is None else min(self.most, limit)
        rows, rest = self.rows[:count], len(self.rows) - count
        filled = [index for index in range(len(self.headings)) if any(row[index] for row in rows)]
        shown = self._replace(
            headings=[self.headings[index] for index in filled],
            rows=[[row[index] for index in filled] for row in rows],
        )
        return shown, f"and {counted(rest, f'more {self.noun}')}" if rest > 0 and self.noun else ""


class Unbroken(NamedTuple):
    """Shows nothing. Says which phrases of the outline are names or paths, and so are one word."""

    names: Iterable[str | None]


Block = Prose | Action | Facts | Notes | Table | Unbroken


def spaced_names(blocks: Iterable[Block]) -> list[str]:
    """A pattern for each name with a space in it, as it is printed, the longest first."""
    names = {name for block in blocks if isinstance(block, Unbroken) for name in block.names if name}
    spaced = sorted((printable(name).strip() for name in names if " " in name.strip()), key=len, reverse=True)
    return [re.escape(name) for name in spaced]
