"""A report as a short summary for a pull request.

GitHub finds mentions, references, links and emoji after it has read the Markdown, and no escape stops it.
So every word that is not plainly a word or a figure is set as code.
"""

import re
from collections.abc import Iterator, Sequence
from textwrap import indent

from layerlag.diagnose.base.wording import counted, printable
from layerlag.diagnose.render.outline import outline_of
from layerlag.diagnose.render.outline.blocks import (
    Action,
    Block,
    Code,
    Facts,
    Notes,
    Prose,
    Table,
    spaced_names,
)
from layerlag.diagnose.report.base import Report

_MOST_ROWS = 8
_PLAIN = re.compile(r"[^\W\d_]+(?:['/-][^\W\d_]+)*|[+≈±]?\d[\d,.×]*(?:e[+-]\d+)?%?|[→…█]+")
_PUNCTUATED = re.compile(r"([(“]?)(.+?)([)”]?[.,;:]?)", re.DOTALL)
_OUR_COMMAND = r"`layerlag [^`]*`"


def render_markdown(report: Report) -> str:
    blocks = outline_of(report, everything=False)
    writer = _Writer(spaced_names(blocks))
    parts = [f"<!-- layerlag {report.command} -->", f"### layerlag {report.command}"]
    if model := getattr(report, "model", None):
        parts[1] += f": {_span(printable(model))}"
    return "\n\n".join([*parts, *(part for block in blocks for part in writer.parts(block) if part)]) + "\n"


class _Writer:
    def __init__(self, names: Sequence[str]) -> None:
        self._word = re.compile(f"(?:{'|'.join([*names, _OUR_COMMAND, '[^ ]'])})+")

    def parts(self, block: Block | Code) -> Iterator[str]:
        match block:
            case Prose(text, tone) if text.strip():
                # A figure and a stop would open a list.
                words = re.sub(r"^(\d+)([.)])", r"\1\\\2", self._text(text))
                yield words if tone in ("plain", "faint", "good") else f"**{words}**"
            case Code(text):
                fence = "`" * max(3, _longest_ticks(text) + 1)
                yield "\n".join([fence, *map(printable, text.split("\n")), fence])
            case Action(number, headline, steps, gain):
                steps = [Prose(f"Gain: {gain}."), *steps] if gain else steps
                body = "\n\n".join(part for step in (Prose(headline), *steps) for part in self.parts(step))
                yield f"{number}. {indent(body, ' ' * len(f'{number}. ')).lstrip()}"
            case Facts(rows):
                yield self._list(rows)
            case Notes(caveats, remarks, most):
                yield self._list(caveats, most)
                if remarks:
                    summary = f"<details><summary>Notes ({len(remarks)})</summary>"
                    yield from (summary, self._list(remarks, most), "</details>")
            case Table():
                yield from self._table(*block.cut(_MOST_ROWS))

    def _list(self, rows: Sequence[tuple[str, str]], most: int | None = None) -> str:
        items = [f"- **{self._text(label)}:** {self._text(text)}".rstrip() for label, text in rows[:most]]
        rest = len(rows) - len(items)
        return "\n".join([*items, *[f"- and {counted(rest, 'more note')}"] * bool(rest)])

    def _table(self, table: Table, rest: str) -> Iterator[str]:
        if table.headings:
            rule = ["--:" if heading.startswith(">") else "---" for heading in table.headings]
            headings = [heading.removeprefix(">") for heading in table.headings]
            head, *rows = ([self._cell(cell) for cell in row] for row in (headings, *table.rows))
            yield "\n".join(f"| {' | '.join(cells)} |" for cells in (head, rule, *rows))
            yield rest

    def _cell(self, text: str) -> str:
        return self._text(text).replace("|", r"\|")

    def _text(self, text: str) -> str:
        return " ".join(map(_safe, self._word.findall(printable(text))))


def _safe(word: str) -> str:
    match = _PUNCTUATED.fullmatch(word)
    before, core, after = match.groups() if match else ("", word, "")
    if _PLAIN.fullmatch(core):
        return word
    return before + (core if re.fullmatch(_OUR_COMMAND, core) else _span(core)) + after


def _span(text: str) -> str:
    fence = "`" * (_longest_ticks(text) + 1)
    pad = " " * (text[0] in "` " or text[-1] in "` ")
    return f"{fence}{pad}{text}{pad}{fence}"


def _longest_ticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
