"""The demo's four steps in the terminal."""

from rich.console import Console

from layerlag.diagnose.base.wording import times
from layerlag.diagnose.render.terminal import compare, diagnosis
from layerlag.diagnose.render.terminal.parts import plain
from layerlag.diagnose.report.diagnosis import Demo


def render(console: Console, report: Demo, everything: bool) -> None:
    console.print(plain(report.notes[0]))
    _heading(console, "1. compare: what sets the decayed model apart?")
    compare.print_experiment(console, report, everything)
    _heading(console, "2. diagnose: which layers, and which stored tensors?")
    diagnosis.print_verdict(console, report)
    diagnosis.print_layers(console, report, everything)
    diagnosis.print_causes(console, report, everything)
    _heading(console, "3. clean: write a copy without them, and prove it the same")
    console.print(plain(report.cleaning.summary.verdict, "bold"))
    _heading(console, "4. confirm: diagnose the cleaned copy")
    after = report.cleaned_summary
    console.print(plain(after.verdict, "bold green" if not after.subnormal_ops else "bold"))
    console.print(
        plain(
            f"The projected slowdown went from {times(report.summary.projected_slowdown)} to "
            f"{times(after.projected_slowdown)}."
        )
    )
    console.print()
    console.print(plain("On a model of your own: layerlag diagnose MODEL --input FILE"))


def _heading(console: Console, text: str) -> None:
    console.print()
    console.print(plain(text, "bold cyan"))
