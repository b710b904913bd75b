"""Draws the short form of a report as Markdown, for a pull request.

A layer or file name may look like @user, #123, a URL or :smile:. GitHub turns those into links and emoji even
if they are escaped with backslashes. So everything but plain words and numbers is put in backticks.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from textwrap import indent

from layerlag.diagnose.base.wording import counted, printable
from layerlag.diagnose.render.blocks import (
    Actions,
    Code,
    Facts,
    Note,
    Notes,
    Prose,
    Table,
    TextBlock,
    text_blocks,
    word_pattern,
)
from layerlag.diagnose.render.content import report_blocks
from layerlag.diagnose.report.base import Report

_MAX_ROWS = 8
_PLAIN_WORD = re.compile(r"[^\W\d_]+(?:['/-][^\W\d_]+)*|[+≈±]?\d[\d,.×]*(?:e[+-]\d+)?%?|[→…█]+")
_PUNCTUATED_WORD = re.compile(r"([(“]?)(.+?)([)”]?[.,;:]?)", re.DOTALL)
_QUOTED_COMMAND = r"`layerlag [^`]*`"


def render_markdown(report: Report) -> str:
    blocks = report_blocks(report, full=False)
    parts = [f"<!-- layerlag {report.command} -->", f"### layerlag {report.command}"]
    if model := getattr(report, "model", None):
        parts[1] += f": {_code_span(printable(model))}"
    body = _Writer(word_pattern(blocks, _QUOTED_COMMAND)).document(text_blocks(blocks, full=False))
    return "\n\n".join([*parts, body]) + "\n"


class _Writer:
    def __init__(self, word: re.Pattern[str]) -> None:
        self._word = word

    def document(self, blocks: Iterable[TextBlock]) -> str:
        return "\n\n".join(part for block in blocks for part in self._paragraphs(block) if part)

    def _paragraphs(self, block: TextBlock) -> Iterator[str]:
        match block:
            case Prose(text, tone) if text.strip():
                # Without the backslash, a sentence that starts with "1." would start a list.
                words = re.sub(r"^(\d+)([.)])", r"\1\\\2", self._text(text))
                yield words if tone in ("plain", "faint", "good") else f"**{words}**"
            case Code(text):
                fence = "`" * max(3, _longest_backticks(text) + 1)
                yield "\n".join([fence, *map(printable, text.split("\n")), fence])
            case Actions(actions):
                for number, (note, steps, gain) in enumerate(actions, 1):
                    body = self.document([Prose(note.text), Prose(f"Gain: {gain}." if gain else ""), *steps])
                    yield f"{number}. {indent(body, ' ' * len(f'{number}. ')).lstrip()}"
            case Facts(facts):
                yield "\n".join(self._item(fact.label, fact.line) for fact in facts)
            case Notes(caveats, remarks, max_rows):
                yield self._notes(caveats, max_rows)
                if remarks:
                    summary = f"<details><summary>Notes ({len(remarks)})</summary>"
                    yield from (summary, self._notes(remarks, max_rows), "</details>")
            case Table():
                yield from self._table(*block.visible(_MAX_ROWS))

    def _item(self, label: str, text: str) -> str:
        return f"- **{self._text(label)}:** {self._text(text)}".rstrip()

    def _notes(self, notes: Sequence[Note], max_rows: int) -> str:
        items = [self._item(note.severity, note.text) for note in notes[:max_rows]]
        omitted = len(notes) - len(items)
        return "\n".join([*items, *[f"- and {counted(omitted, 'more note')}"] * bool(omitted)])

    def _table(self, table: Table, omitted: str) -> Iterator[str]:
        if table.headings:
            rule = ["--:" if numeric else "---" for numeric in table.numeric_columns()]
            head, *rows = (
                [self._text(cell).replace("|", r"\|") for cell in row]
                for row in (table.headings, *table.rows)
            )
            yield "\n".join(f"| {' | '.join(cells)} |" for cells in (head, rule, *rows))
            yield omitted

    def _text(self, text: str) -> str:
        return " ".join(map(_escape_word, self._word.findall(printable(text))))


def _escape_word(word: str) -> str:
    match = _PUNCTUATED_WORD.fullmatch(word)
    before, core, after = match.groups() if match else ("", word, "")
    if _PLAIN_WORD.fullmatch(core):
        return word
    return before + (core if re.fullmatch(_QUOTED_COMMAND, core) else _code_span(core)) + after


def _code_span(text: str) -> str:
    fence = "`" * (_longest_backticks(text) + 1)
    pad = " " * (text[0] in "` " or text[-1] in "` ")
    return f"{fence}{pad}{text}{pad}{fence}"


def _longest_backticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
