"""Findings as warnings, things to do and notes."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from layerlag.diagnose.base.wording import sentences
from layerlag.diagnose.render.gains import Gain, measured_gain, ranked
from layerlag.diagnose.render.outline.blocks import Action, Block, Code, Notes, Prose
from layerlag.diagnose.report.base import Finding

MOST_ACTIONS = 3


class Agenda:
    """Sorts a report's findings, so that each is shown once: as a warning, an action or a note."""

    def __init__(
        self,
        findings: Iterable[Finding],
        everything: bool,
        gain_of: Callable[[Finding], Gain | None] = measured_gain,
    ) -> None:
        self._everything, self._gain_of = everything, gain_of
        order, most = ranked(findings, gain_of), None if everything else MOST_ACTIONS
        serious = [finding for finding in order if finding.severity != "note"]
        self.to_do = [finding for finding in serious if finding.fix or finding.command][:most]
        self._warnings = [finding for finding in serious if not (finding.fix or finding.command)][:most]
        self._rest = [finding for finding in order if finding not in (*self.to_do, *self._warnings)]

    def actions(self) -> Iterator[Block]:
        for finding in self._warnings:
            yield Prose(f"{finding.severity}: {finding.message}", "warning")
        told: dict[str | None, int] = {}
        for number, finding in enumerate(self.to_do, 1):
            gain = self._gain_of(finding)
            first = told.setdefault(finding.command or finding.fix, number)
            same = Prose(f"The {'command' if finding.command else 'fix'} of {first} does this too.")
            steps = (
                list(_remedy(finding, self._everything)) if first == number or self._everything else [same]
            )
            headline = finding.message if self._everything else headline_of(finding)
            yield Action(number, headline, steps, gain.words if gain else None)

    def notes(self, assumptions: Sequence[str] = ()) -> Notes:
        doubts, seen = (
            [(f.severity, self._remark(f)) for f in self._rest if _is_doubt(f) == wanted]
            for wanted in (True, False)
        )
        return Notes([*doubts, *(("note", note) for note in assumptions)], seen)

    def _remark(self, finding: Finding) -> str:
        if self._everything or not finding.headline:
            return finding.message
        gain = self._gain_of(finding)
        return f"For {gain.words}: {_stopped(finding.headline)}" if gain else _stopped(finding.headline)


def _is_doubt(finding: Finding) -> bool:
    return finding.severity in ("problem", "suspect") or finding.code == "busy-machine"


def headline_of(finding: Finding) -> str:
    """Only advice is cut short, since the rest bears on the verdict."""
    if finding.severity != "advice":
        return finding.message
    if not finding.headline:
        return sentences(finding.message)[0]
    if not finding.layers or finding.layers[0] in finding.headline:
        return _stopped(finding.headline)
    return f"{finding.headline.rstrip('.')} ({'as ' * bool(finding.layers[1:])}in layer {finding.layers[0]})."


def _stopped(sentence: str) -> str:
    return f"{sentence.rstrip('.')}."


def _remedy(finding: Finding, everything: bool) -> Iterator[Prose | Code]:
    if finding.fix and (not finding.command or (everything and finding.fix != finding.command)):
        yield from steps_of(finding.fix)
    if finding.command and not (everything and finding.command in (finding.fix or "").partition(":")[2]):
        yield Code(finding.command)


def steps_of(fix: str) -> Iterator[Prose | Code]:
    """A fix is sentences. What follows a colon at the end of a line is code, and so is a command of ours."""
    words, colon, code = fix.partition(":\n")
    for line in (words + colon.strip()).split("\n"):
        sentence, found, command = line.partition(": layerlag ")
        yield from (Prose(f"{sentence}:"), Code(f"layerlag {command}")) if found else (Prose(line),)
    if code:
        yield Code(code)
