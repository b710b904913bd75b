"""`--layerlag`: which tests met a subnormal. It fails none, and leaves the FP mode and thread pools alone."""

from collections.abc import Generator
from typing import Any

import pytest

from layerlag.diagnose.pytest_plugin.section import Section


class SubnormalSummary(Section):
    title = "layerlag: subnormals"

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        from layerlag.probes.sighting import looking_for_subnormals

        with looking_for_subnormals() as sighting:
            result = yield
        if sighting:
            self.lines.append(f"{item.nodeid}: {sighting.describe()}")
        return result

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        self.lines.sort()
        tests = {0: "No test", 1: "1 test"}.get(len(self.lines), f"{len(self.lines)} tests")
        self.write(terminalreporter, f"{tests} met subnormals.")
