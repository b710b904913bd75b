"""Ranks a report's findings (the things that a command found), and decides how each is shown.

The severities, from the highest, are "problem", "suspect" (a possible problem), "advice" and "note". A gain
is the speed-up that a finding's fix gives. A summary is the report's short form, for which `full` is false.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

from layerlag.diagnose.base.wording import sentences
from layerlag.diagnose.render.blocks import (
    Action,
    Actions,
    Block,
    Code,
    Gain,
    Note,
    Notes,
    Prose,
    Section,
    Tone,
)
from layerlag.diagnose.report.base import SEVERITIES, Finding, Report

_MAX_ACTIONS = 3


def verdict_tone(report: Report, has_doubt: bool = False) -> Tone:
    if report.reaches("problem"):
        return "bad"
    return "warning" if has_doubt or report.reaches("suspect") else "strong"


def measured_gain(finding: Finding) -> Gain | None:
    return Gain(finding.speedup, "measured") if finding.speedup and finding.severity != "note" else None


def rank_findings(findings: Iterable[Finding], gain_of: Callable[[Finding], Gain | None]) -> list[Finding]:
    """Sort the findings into four groups. Each group is sorted by gain, or else by severity.

    First come problems and suspects with no known gain, since they may make the other gains unreliable. Then
    come findings with a gain, then those whose gain needs another runtime (`is_fallback`), and then the rest.
    """

    def rank(finding: Finding) -> tuple[int, float]:
        if gain := gain_of(finding):
            return 1 + finding.is_fallback, -gain.ratio
        return 0 if finding.severity in ("problem", "suspect") else 3, -SEVERITIES.index(finding.severity)

    return sorted(findings, key=rank)


class FindingBlocks:
    """Shows each finding once.

    A finding above the severity "note" is an action (a numbered item with instructions) if it has a fix or a
    command, and otherwise a warning. A summary has at most three of each. The rest are listed as notes.
    """

    def __init__(
        self,
        findings: Iterable[Finding],
        full: bool,
        gain_of: Callable[[Finding], Gain | None] = measured_gain,
    ) -> None:
        self._full, self._gain_of = full, gain_of
        ranked, limit = rank_findings(findings, gain_of), None if full else _MAX_ACTIONS
        serious = [finding for finding in ranked if finding.severity != "note"]
        self._fixable = [finding for finding in serious if finding.fix or finding.command][:limit]
        self._warnings = [finding for finding in serious if not (finding.fix or finding.command)][:limit]
        self._others = [finding for finding in ranked if finding not in (*self._fixable, *self._warnings)]

    def actions(self) -> Iterator[Block]:
        yield from map(note_for, self._warnings)
        actions = []
        first_with_fix: dict[str | None, int] = {}
        for number, finding in enumerate(self._fixable, 1):
            first = first_with_fix.setdefault(finding.command or finding.fix, number)
            steps = list(_steps(finding, self._full))
            if first != number and not self._full:
                steps = [
                    Prose(f"The {'command' if finding.command else 'fix'} in item {first} does this too.")
                ]
            text = finding.message if self._full else _brief_text(finding)
            actions.append(Action(note_for(finding, text), steps, self._gain_of(finding)))
        yield Actions(actions)

    def notes(self, report_notes: Sequence[str] = ()) -> Section:
        """List the findings that `actions` does not show, together with `report_notes`."""
        caveats = [self._note(finding) for finding in self._others if _is_caveat(finding)]
        remarks = [self._note(finding) for finding in self._others if not _is_caveat(finding)]
        return notes_section(Notes([*caveats, *(Note("note", text) for text in report_notes)], remarks))

    def _note(self, finding: Finding) -> Note:
        if self._full or not finding.headline:
            return note_for(finding)
        gain, text = self._gain_of(finding), as_sentence(finding.headline)
        return note_for(finding, f"For {gain}: {text}" if gain else text)


def note_for(finding: Finding, text: str | None = None) -> Note:
    return Note(finding.severity, text or finding.message, finding.code, finding.layers)


def notes_section(notes: Notes) -> Section:
    return Section("findings", "Notes", [notes])


def as_sentence(text: str) -> str:
    return f"{text.rstrip('.')}."


def fix_steps(fix: str) -> Iterator[Prose | Code]:
    """Split a fix into sentences and code, as in "Run this: layerlag clean ...".

    All the lines after one that ends in a colon are code too.
    """
    prose, colon, code = fix.partition(":\n")
    for line in (prose + colon.strip()).split("\n"):
        sentence, found, command = line.partition(": layerlag ")
        yield from (Prose(f"{sentence}:"), Code(f"layerlag {command}")) if found else (Prose(line),)
    if code:
        yield Code(code)


def _steps(finding: Finding, full: bool) -> Iterator[Prose | Code]:
    """Yield a finding's fix and command. A summary leaves out the fix's text if there is a command."""
    fix, command = finding.fix or "", finding.command
    if fix and (not command or (full and fix != command)):
        yield from fix_steps(fix)
    if command and not (full and command in fix.partition(":")[2]):
        yield Code(command)


def _is_caveat(finding: Finding) -> bool:
    return finding.severity in ("problem", "suspect") or finding.code == "busy-machine"


def _brief_text(finding: Finding) -> str:
    """Shorten "advice" to one sentence. A more severe finding is kept whole, as it explains the result."""
    if finding.severity != "advice":
        return finding.message
    if not finding.headline:
        return sentences(finding.message)[0]
    if not finding.layers or finding.layers[0] in finding.headline:
        return as_sentence(finding.headline)
    return f"{finding.headline.rstrip('.')} ({'as ' * bool(finding.layers[1:])}in layer {finding.layers[0]})."
