"""Handles a command's output: the progress bar, the printed report, files and the exit code.

Files that flags such as --html name are written atomically, unless they are pipes or devices.
"""

import os
import re
import shutil
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import StrEnum
from os import PathLike
from pathlib import Path
from typing import Any

import typer

from layerlag.diagnose.base.progress import listening
from layerlag.diagnose.base.staging import why_not_writable
from layerlag.diagnose.base.wording import printable
from layerlag.diagnose.cli.flags import flag
from layerlag.diagnose.render.terminal import print_report, render_text
from layerlag.diagnose.report.base import Report
from layerlag.kernels.atomic import write_atomically
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.text import encode

# For each of these flags: what error messages call its file, and a pattern for how the file starts. An
# existing file is overwritten only if it is empty or matches the pattern. Any other file could be part of the
# model, even if the command line doesn't name it, as with ONNX external data.
_FILE_KINDS = {
    "--html": ("page", rb"<!doctype html>.*<title>layerlag "),
    "--trace": ("trace", rb'\{"traceEvents": \[.*"layerlag'),
    "--markdown": ("summary", rb"<!-- layerlag "),
    "--save": ("profile", rb'\{\s*"schema": \d+,\s*"command": "machine"'),
    "--save-baseline": ("baseline", rb'\{\s*("layerlag_baseline"|"schema": \d+,\s*"command": "diagnose")'),
    "--export-tuning": ("tuning file", rb'\{\s*"version": \d+,\s*"tunings"'),
}
_SECONDS_BETWEEN_LINES = 3


class FailOn(StrEnum):
    problem = "problem"
    suspect = "suspect"
    advice = "advice"
    note = "note"


JSON = flag("--json", "Print the report as JSON.", "Output")
ALL = flag("--all", "Show every detail, and not only a summary.", "Output")


def fail_on_flag(default: FailOn) -> Any:
    text = "Exit 1 if a finding is at least this severe: problem, suspect, advice or note."
    return flag("--fail-on LEVEL", text, "Output", default)


@dataclass(frozen=True)
class Output:
    """The flags that say how to show the report."""

    as_json: bool = JSON
    full: bool = ALL
    html: Path | None = flag("--html FILE", "Write the full report as one HTML page, with charts.", "Output")
    trace: Path | None = flag("--trace FILE", "Write the times as a Chrome trace, for Perfetto.", "Output")
    markdown: Path | None = flag("--markdown FILE", "Write a Markdown summary, for a pull request.", "Output")

    def check(
        self, *others: str | PathLike[str] | None, save: Path | None = None, baseline: Path | None = None
    ) -> None:
        """Raise an error if an output path is unusable, or is one of `others`, which must not be replaced."""
        flags = {"--save": save, "--html": self.html, "--trace": self.trace, "--markdown": self.markdown}
        flags["--save-baseline"] = baseline
        check_destinations(
            {name: path for name, path in flags.items() if path}, [Path(path) for path in others if path]
        )

    def emit(self, report: Report) -> None:
        """Write the files that were asked for, and then print the report, even if a file failed."""
        try:
            self._write_files(report)
        finally:
            self._print(report)

    def _print(self, report: Report) -> None:
        text = report.to_json() + "\n" if self.as_json else _terminal_text(report, self.full)
        try:
            print(text, end="", flush=True)
        except BrokenPipeError:  # as with `| head`. Discard the rest, so that the exit code is not affected.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    def _write_files(self, report: Report) -> None:
        self.check()  # --export or --keep may have written to one of these paths since the first check
        if self.html:
            from layerlag.diagnose.render.html import render_page

            write_whole(self.html, render_page(report))
        if self.trace:
            from layerlag.diagnose.render.trace import render_trace

            write_whole(self.trace, render_trace(report))
        if self.markdown:
            from layerlag.diagnose.render.markdown import render_markdown

            write_whole(self.markdown, render_markdown(report))


def _terminal_text(report: Report, full: bool) -> str:
    width = shutil.get_terminal_size().columns
    if not (sys.stdout.isatty() or os.environ.get("FORCE_COLOR")):
        return render_text(report, width, full)
    from rich.console import Console

    with (console := Console(width=width)).capture() as captured:
        print_report(console, report, full)
    return captured.get()


def exit_on(report: Report, level: FailOn) -> None:
    if report.reaches(level.value):
        raise typer.Exit(1)


@contextmanager
def progress_bar() -> Iterator[None]:
    """Show a progress bar on stderr if that is a terminal, and erase the bar afterwards."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Starting", total=None)

        def show(stage: str, done: int, total: int) -> None:
            bar.update(task, description=printable(stage), completed=done, total=total or 1)

        with listening(show):
            yield


@contextmanager
def progress_lines() -> Iterator[None]:
    """Like `progress_bar`, but if stderr is not a terminal, prints the stage there every few seconds."""
    if sys.stderr.isatty():
        with progress_bar():
            yield
        return
    stages, finished, start = ["Starting"], threading.Event(), time.monotonic()

    def print_lines() -> None:
        with suppress(OSError):  # stderr may be a pipe that its reader has closed
            while not finished.wait(_SECONDS_BETWEEN_LINES):
                print(
                    f"[{time.monotonic() - start:.0f} s] {printable(stages[-1])}", file=sys.stderr, flush=True
                )

    (printer := threading.Thread(target=print_lines, daemon=True)).start()
    try:
        with listening(lambda stage, *_: stages.append(stage)):
            yield
    finally:
        finished.set()
        printer.join()


def check_destinations(destinations: Mapping[str, Path], others: Iterable[Path]) -> None:
    """Refuse a destination that can't be written, or that would replace a model or an input.

    `destinations` are keyed by flag. `others` are the other paths that the command reads or writes.
    """
    taken = list(others)
    for name, path in destinations.items():
        if reason := _why_refused(path, taken, *_FILE_KINDS[name]):
            raise LayerlagError(f"{name} {path}: {reason}. Choose another file.")
        taken.append(path)


def write_whole(path: Path, text: str) -> None:
    """Write a file atomically. A pipe or a device, such as /dev/stdout, is written directly."""
    try:
        if _is_stream(path):
            path.write_bytes(encode(text))
        else:
            write_atomically(Path(os.path.realpath(path)), text)
    except OSError as error:
        raise LayerlagError(f"{path}: can't be written: {error.strerror}. Choose another file.") from None


def _why_refused(path: Path, taken: list[Path], kind: str, opening: bytes) -> str | None:
    if _is_stream(path):
        return None
    path = Path(os.path.realpath(path))  # for a symlink, check the file that it points to
    if reason := why_not_writable(path, taken):
        return reason
    if not os.access(path.parent, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        return "there is no permission to write it"
    if path.exists():
        with path.open("rb") as file:
            if (start := file.read(1024)) and not re.match(opening, start, re.DOTALL):
                return f"it is not a {kind} that layerlag wrote, so it may be part of a model or an input"
    return None


def _is_stream(path: Path) -> bool:
    return path.is_char_device() or path.is_fifo()
