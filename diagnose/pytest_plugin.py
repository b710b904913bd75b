"""The pytest plugin: its settings, the `no_subnormals` marker, the `layerlag` fixture and two summaries.

One summary lists the tests whose arithmetic read or wrote ("met") a subnormal float. The other lists the
tests and imports that left the CPU's flush-to-zero mode changed.

Every pytest run loads this module, so it imports nothing heavy until a test needs it.
"""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, suppress
from functools import partial, wraps
from os import PathLike
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

import pytest

from layerlag import diagnose, probes
from layerlag.kernels.fpmode import Flush, get_flush, set_flush

if TYPE_CHECKING:
    from layerlag.diagnose.report.cleaning import Cleaning
    from layerlag.diagnose.report.diagnosis import Diagnosis
    from layerlag.kernels.census import Census
    from layerlag.probes.counting import SubnormalCount

_Wrapper = Callable[..., Generator[None, Any, Any]]
_MODE_CHECK = "layerlag-mode-check"
_POLICIES = ("warn", "fail", "off")
_SUMMARY_HELP = "list the tests whose arithmetic met a subnormal"
_MODE_HELP = "what to do when a test or an import leaves flush-to-zero changed: warn (default), fail or off"
_SAVE_HELP = "write each baseline file that the fixture is given, instead of comparing with it"
_PARTLY_WATCHED = ": seen only in part: "
_MODE_NAMES = {
    Flush.OFF: "off",
    Flush.RESULTS: "on for results (FTZ)",
    Flush.OPERANDS: "on for operands (DAZ)",
    Flush.ON: "on",
}


def _hook_wrapper(**options: Any) -> Callable[[_Wrapper], _Wrapper]:
    """Declare a new-style hook wrapper that also works with pluggy 1.0, which pytest 7 may bring."""
    if "wrapper" in inspect.signature(pytest.hookimpl).parameters:
        return pytest.hookimpl(wrapper=True, **options)
    return lambda function: pytest.hookimpl(hookwrapper=True, **options)(_to_old_style(function))


def _to_old_style(function: _Wrapper) -> _Wrapper:
    """Convert a new-style hook wrapper to the old style.

    A new-style wrapper gets the hook's result or error from `yield`. An old-style one gets an `outcome`
    object that holds either.
    """

    @wraps(function)
    def adapted(*arguments: Any) -> Generator[None, Any, None]:
        __tracebackhide__ = True
        steps = function(*arguments)
        next(steps)
        outcome = yield
        try:
            if outcome.excinfo:
                steps.throw(outcome.excinfo[1])
            else:
                steps.send(outcome.get_result())
        except StopIteration as finished:
            outcome.force_result(finished.value)
        except BaseException as error:
            # Raising here would skip the other wrappers' teardown, such as the end of output capture.
            if hasattr(outcome, "force_exception"):
                outcome.force_exception(error)
            else:
                outcome._excinfo = sys.exc_info()

    adapted.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    return adapted


def pytest_addoption(parser: pytest.Parser) -> None:
    """Declare the flags and ini settings. A flag overrides the ini setting of the same name."""
    group = parser.getgroup("layerlag")
    group.addoption("--layerlag", action="store_true", default=None, help=_SUMMARY_HELP)
    group.addoption(
        "--no-layerlag", action="store_false", default=None, dest="layerlag", help="turn --layerlag off"
    )
    group.addoption("--layerlag-fp-mode", choices=_POLICIES, help=_MODE_HELP)
    group.addoption("--layerlag-save-baselines", action="store_true", help=_SAVE_HELP)
    parser.addini("layerlag", _SUMMARY_HELP, type="bool", default=False)
    parser.addini("layerlag_fp_mode", _MODE_HELP, default="warn")
    parser.addini("layerlag_no_subnormals", "mark every test no_subnormals", type="bool", default=False)
    parser.addini(
        "layerlag_max_slowdown", "the default max_slowdown of the fixture's assert_fast", default=""
    )
    parser.addini(
        "layerlag_max_growth", "the fixture's default max_growth, when it has a baseline", default=""
    )
    parser.addini("layerlag_target", "the fixture's target CPU: a name, or a saved profile", default="")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    _mode_check(early_config)  # register _ModeCheck early, so that it sees what conftest.py files import


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "no_subnormals(enabled=True): fail if the test's arithmetic meets a subnormal."
    )
    _mode_check(config).apply_settings()
    if _wants_summary(config):
        config.pluginmanager.register(_SubnormalSummary(), "layerlag-summary")


@_hook_wrapper(trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    if not _forbids_subnormals(item):
        return (yield)
    from layerlag.probes import no_subnormals

    returned = False
    try:
        with no_subnormals():
            yield
            returned = True
    except AssertionError as error:
        if not returned:
            raise
        raise error.with_traceback(None) from None  # the traceback would show only the plugin's frames
    return None


@pytest.fixture(scope="session")
def layerlag(pytestconfig: pytest.Config) -> Layerlag:
    """layerlag's checks and commands, with this project's settings as their defaults."""
    return Layerlag(pytestconfig)


def _mode_check(config: pytest.Config) -> _ModeCheck:
    """Return the run's _ModeCheck, and register it on the first call."""
    check = config.pluginmanager.get_plugin(_MODE_CHECK)
    if not isinstance(check, _ModeCheck):
        check = _ModeCheck(config)
        config.pluginmanager.register(check, _MODE_CHECK)
    return check


def _wants_summary(config: pytest.Config) -> bool:
    flag = config.getoption("layerlag")
    return config.getini("layerlag") if flag is None else flag


def _forbids_subnormals(item: pytest.Item) -> bool:
    marker = item.get_closest_marker("no_subnormals")
    if marker is None:
        return item.config.getini("layerlag_no_subnormals")
    match marker.args, dict(marker.kwargs):
        case [], {} if not marker.kwargs:
            return True
        case ([bool(enabled)], {**rest}) | ([], {"enabled": bool(enabled), **rest}) if not rest:
            return enabled
    pytest.fail("The no_subnormals marker takes nothing, or enabled=False.", pytrace=False)


def _ini_ratio(config: pytest.Config, name: str) -> float | None:
    """Return the ratio in the ini setting `layerlag_<name>`, if it is set."""
    if not (text := config.getini(f"layerlag_{name}")):
        return None
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not value >= 1:
        raise pytest.UsageError(f"layerlag_{name} is {text!r}. Use a ratio of 1 or more, such as 1.1.")
    return value


def _ini_target(config: pytest.Config) -> str | None:
    """Return the target's name, or the path of a profile, which the ini file gives relative to itself."""
    if not (name := config.getini("layerlag_target")):
        return None
    profile = Path(config.inipath.parent if config.inipath else config.rootpath, name)
    return str(profile) if profile.is_file() else name


class Layerlag:
    """The `layerlag` fixture. Each method calls its namesake in `layerlag.diagnose` or `layerlag.probes`."""

    def __init__(self, config: pytest.Config) -> None:
        target, limit = _ini_target(config), _ini_ratio(config, "max_slowdown")
        self._target: dict[str, Any] = {"target": target} if target else {}
        self._limit = {"max_slowdown": limit} if limit else {}
        self._growth = _ini_ratio(config, "max_growth")
        self._saves_baselines = config.getoption("layerlag_save_baselines")

    def assert_fast(self, model: Any, inputs: Any = None, *limit: float, **options: Any) -> Diagnosis:
        __tracebackhide__ = True
        defaults: dict[str, Any] = {} if limit else self._limit
        return self._call_with_settings(
            partial(diagnose.assert_fast, model, inputs, *limit), defaults | options
        )

    def diagnose(self, *arguments: Any, **options: Any) -> Diagnosis:
        return self._call_with_settings(partial(diagnose.diagnose, *arguments), options)

    def clean(self, *arguments: Any, **options: Any) -> Cleaning:
        return diagnose.clean(*arguments, **(self._target | options))

    def census(self, array: Any) -> Census:
        return probes.census(array)

    def flush_to_zero(self, enabled: bool = True) -> AbstractContextManager[None]:
        return probes.flush_to_zero(enabled)

    def no_subnormals(self) -> AbstractContextManager[None]:
        return probes.no_subnormals()

    def count_subnormal_ops(self, *cap: Any, **options: Any) -> AbstractContextManager[SubnormalCount]:
        """Skips the test on a machine where subnormal operations can't be counted."""
        from layerlag.probes.trap.counter import why_cannot_trap

        if reason := why_cannot_trap():
            pytest.skip(f"subnormal operations can't be counted: {reason}")
        return probes.count_subnormal_ops(*cap, **options)

    def _call_with_settings(self, command: Callable[..., Diagnosis], options: dict[str, Any]) -> Diagnosis:
        """Call `command` with the ini settings as its defaults.

        A baseline is a saved report to compare the new one with. With --layerlag-save-baselines, the baseline
        file is written instead.
        """
        __tracebackhide__ = True
        options, baseline = self._target | options, options.get("baseline")
        if baseline is None:
            return command(**options)
        if isinstance(baseline, str | PathLike):
            from layerlag.diagnose.advice.baseline import save_baseline

            if self._saves_baselines:
                report = command(**(options | {"baseline": None, "max_growth": None}))
                save_baseline(report, Path(baseline))
                return report
            if not Path(baseline).exists():
                raise diagnose.LayerlagError(
                    f"The baseline {baseline} does not exist. Write it with pytest --layerlag-save-baselines."
                )
        return command(**({"max_growth": self._growth} | options))


class _Section:
    """A section of pytest's final summary. Under xdist, each worker sends its lines to the controller."""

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
        # Drop duplicates: every xdist worker imports the same modules, and so reports the same lines.
        for line in dict.fromkeys(self.lines):
            terminal.line(line)
        terminal.line(footer)


class _SubnormalSummary(_Section):
    """With --layerlag, lists the tests whose arithmetic met a subnormal. It never fails a test."""

    title = "layerlag: subnormals"

    @_hook_wrapper()
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        from layerlag.probes.guard import detect_subnormals

        with detect_subnormals() as detection:
            result = yield
        if detection:
            self.lines.append(f"{item.nodeid}: {detection.describe()}")
        elif detection.missed:
            self.lines.append(f"{item.nodeid}{_PARTLY_WATCHED}{detection.missed}")
        return result

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        self.lines.sort()
        unsure = sum(_PARTLY_WATCHED in line for line in self.lines)
        met = len(self.lines) - unsure
        tests = {0: "No test", 1: "1 test"}.get(met, f"{met} tests")
        rest = f" {unsure} more may have." if unsure else ""
        self.write(terminalreporter, f"{tests} met subnormals.{rest}")


class _ModeCheck(_Section):
    """Reports a changed flush-to-zero mode after a plugin loads, a module is collected or a test ends."""

    title = "layerlag: FP mode changed"

    def __init__(self, config: pytest.Config) -> None:
        super().__init__()
        self._config = config
        self._fails = False
        self._expected = Flush.OFF
        # A fixture with a wider scope than one test may change the mode while it lasts. For each one that
        # did, this holds the earlier mode, which its teardown must restore.
        self._mode_before_fixture: dict[object, Flush] = {}
        self._imports = _ImportWatcher()
        config.add_cleanup(self._imports.remove)
        self._check("Python's start-up or an earlier plugin")

    def apply_settings(self) -> None:
        policy = self._config.getoption("layerlag_fp_mode") or self._config.getini("layerlag_fp_mode")
        if policy not in _POLICIES:
            raise pytest.UsageError(f"layerlag_fp_mode is {policy!r}. Use one of: {', '.join(_POLICIES)}.")
        self._fails = policy == "fail"
        if policy == "off":
            self._imports.remove()
            self._config.pluginmanager.unregister(self)

    def pytest_plugin_registered(self, plugin: object) -> None:
        if get_flush() != self._expected:
            self._check(f"importing {getattr(plugin, '__file__', 'a plugin')}")

    @_hook_wrapper()
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, object, object]:
        self._check("a conftest.py or a plugin")
        report = yield
        self._check(f"importing {collector.nodeid}")
        return report

    @_hook_wrapper()
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        before = get_flush()
        value = yield
        if fixturedef.scope != "function" and get_flush() != before:
            self._mode_before_fixture[fixturedef], self._expected = before, get_flush()
        return value

    def pytest_fixture_post_finalizer(self, fixturedef: Any) -> None:
        if fixturedef in self._mode_before_fixture:
            self._expected = self._mode_before_fixture.pop(fixturedef)
            self._check(f"the fixture {fixturedef.argname}")

    @_hook_wrapper()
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
            advice = "Use `with layerlag.probes.flush_to_zero():`, or set layerlag_fp_mode = off."
            self.write(terminalreporter, f"This fails the run. {advice}" if self._fails else advice)

    def _check(self, culprit: str) -> str | None:
        """If the mode is not the expected one, add a line that blames `culprit`, and return that line."""
        imports = self._imports.take()
        if (mode := get_flush()) == self._expected:
            return None
        self._expected = mode
        where = f", during or after the import of {' > '.join(imports)}" if imports else ""
        self.lines.append(f"{culprit} left flush-to-zero {_MODE_NAMES[mode]}{where}")
        return self.lines[-1]


class _ImportWatcher:
    """Finds the import during which the flush-to-zero mode changed.

    It installs itself as an import finder that never finds a module. Python calls it as each import starts,
    and it reads the mode then.
    """

    def __init__(self) -> None:
        self._mode = get_flush()
        self._latest: list[str] = []
        self._suspects: list[str] = []
        sys.meta_path.insert(0, self)

    def remove(self) -> None:
        with suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        self._read_mode()
        self._latest = [*_modules_loading(sys._getframe()), name]

    def take(self) -> list[str]:
        """Return the modules that were being imported when the mode changed, outermost first, and reset."""
        self._read_mode()
        suspects, self._suspects, self._latest = self._suspects, [], []
        return suspects

    def _read_mode(self) -> None:
        if (mode := get_flush()) != self._mode:
            self._mode, self._suspects = mode, self._latest


def _modules_loading(frame: FrameType | None) -> list[str]:
    """The modules that are being imported, outermost first, within the current pytest hook."""
    names: list[str] = []
    while frame and not (name := str(frame.f_globals.get("__name__"))).startswith("pluggy"):
        if frame.f_code.co_name == "<module>":
            names.insert(0, name)
        frame = frame.f_back
    return names
