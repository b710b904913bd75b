"""Names the test, fixture or import that left flush-to-zero changed, and so changed every later result."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

from layerlag.diagnose.pytest_plugin.import_trail import ImportTrail
from layerlag.diagnose.pytest_plugin.section import Section
from layerlag.diagnose.pytest_plugin.wrappers import hook_wrapper
from layerlag.kernels.fpmode import Flush, get_flush, set_flush

_STATES = {
    Flush.OFF: "off",
    Flush.RESULTS: "on for results (FTZ)",
    Flush.OPERANDS: "on for operands (DAZ)",
    Flush.ON: "on",
}


class ModeCheck(Section):
    title = "layerlag: FP mode changed"

    def __init__(self, config: pytest.Config) -> None:
        super().__init__()
        self._config = config
        self._fails = False
        self._expected = Flush.OFF
        # The mode from before each wider fixture that changed it, which its teardown should bring back.
        self._borrowed: dict[object, Flush] = {}
        self._trail = ImportTrail()
        self._trail.install()
        config.add_cleanup(self._trail.remove)
        self._check("Python's start-up or an earlier plugin")

    def set_policy(self, policy: str) -> None:
        self._fails = policy == "fail"
        if policy == "off":
            self._trail.remove()
            self._config.pluginmanager.unregister(self)

    def pytest_plugin_registered(self, plugin: object) -> None:
        if get_flush() != self._expected:
            self._check(f"importing {getattr(plugin, '__file__', 'a plugin')}")

    @hook_wrapper()
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, object, object]:
        self._check("a conftest.py or a plugin")
        report = yield
        self._check(f"importing {collector.nodeid}")
        return report

    @hook_wrapper()
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        before = get_flush()
        value = yield
        if fixturedef.scope != "function" and get_flush() != before:
            self._borrowed[fixturedef], self._expected = before, get_flush()
        return value

    def pytest_fixture_post_finalizer(self, fixturedef: Any) -> None:
        if fixturedef in self._borrowed:
            self._expected = self._borrowed.pop(fixturedef)
            self._check(f"the fixture {fixturedef.argname}")

    @hook_wrapper()
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        try:
            yield
        finally:
            before = self._expected
            change = self._check(item.nodeid)
            if change and self._fails:
                set_flush(before)
                self._expected = before
        if change and self._fails:
            pytest.fail(change, pytrace=False)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        super().pytest_sessionfinish(session)
        if self.lines and self._fails and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.lines:
            advice = "Scope the change with layerlag.probes.flush_to_zero(), or set layerlag_fp_mode = off."
            self.write(terminalreporter, f"This fails the run. {advice}" if self._fails else advice)

    def _check(self, culprit: str) -> str | None:
        imports = self._trail.take()
        if (mode := get_flush()) == self._expected:
            return None
        self._expected = mode
        where = f", during or after the import of {' > '.join(imports)}" if imports else ""
        self.lines.append(f"{culprit} left flush-to-zero {_STATES[mode]}{where}")
        return self.lines[-1]
