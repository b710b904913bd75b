"""The demo's four steps."""

from collections.abc import Iterator

from layerlag.diagnose.base.wording import times
from layerlag.diagnose.render.outline import compare, diagnose, stalls
from layerlag.diagnose.render.outline.blocks import Block, Facts, Prose
from layerlag.diagnose.report.diagnosis import Demo


def outline(report: Demo, everything: bool) -> Iterator[Block]:
    yield Prose("".join(report.notes[:1]))
    yield Prose("1. diagnose: is the decayed model slow, and which tensors cause it?", "heading")
    yield from diagnose.opening(report, report.summary.verdict, everything)
    yield Facts([fact for fact in diagnose.facts(report) if fact[0] != "input"])
    if everything:
        yield stalls.layers(report, everything)
    yield stalls.causes(report, everything)
    yield Prose("2. compare: what sets it apart from the healthy one?", "heading")
    yield Prose(report.conclusion, "strong")
    yield from compare.swaps(report, everything)
    yield Prose("3. clean: write a copy without them, and prove it the same", "heading")
    yield Prose(report.cleaning.summary.verdict, "strong")
    yield Prose("4. confirm: diagnose the cleaned copy", "heading")
    before, after = report.summary, report.cleaned_summary
    yield Prose(after.verdict, "strong" if after.subnormal_ops else "good")
    change = f"{times(before.projected_slowdown)} to {times(after.projected_slowdown)}"
    yield Prose(f"The projected slowdown went from {change}.")
    yield Prose("On a model of your own: `layerlag diagnose MODEL --input FILE`", "heading")
