"""A section of the terminal summary, whose lines xdist's workers send to the controller."""

from __future__ import annotations

from typing import Any

import pytest


class Section:
    title: str

    def __init__(self) -> None:
        self.lines: list[str] = []

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(session.config, "workeroutput"):
            session.config.workeroutput[self.title] = self.lines

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self.lines += getattr(node, "workeroutput", {}).get(self.title, [])

    def write(self, terminal: Any, footer: str) -> None:
        terminal.section(self.title, yellow=bool(self.lines))
        # Every worker imports the same modules, and so reports the same import.
        for line in dict.fromkeys(self.lines):
            terminal.line(line)
        terminal.line(footer)
