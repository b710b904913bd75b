"""The `layerlag` program's entry point, and the one place that turns errors and signals into exit codes.

The slow imports are inside functions, so that they begin only after the handler for Ctrl-C is installed.
"""

import os
import signal
import sys
from contextlib import suppress

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_RETRY_SECONDS = 0.02
# The commands whose worker (the subprocess that runs the model) starts early, and the module that it imports.
_WORKER_MODULES = {
    "diagnose": "diagnosis.diagnosis",
    "optimize": "optimizing.pipeline",
    "compare": "diagnosis.comparison",
    "demo": "diagnosis.comparison",
    "replay": "diagnosis.replay",
}
_received: list[int] = []


class _Interrupted(BaseException):
    """Raised on an _ENDING_SIGNALS signal, so that `finally` clauses remove files and stop subprocesses."""


def main() -> None:
    try:
        try:
            for number in _ENDING_SIGNALS:
                # An ignored signal (as under nohup) stays ignored, so that `layerlag run` passes that on.
                if signal.getsignal(number) != signal.SIG_IGN:
                    signal.signal(number, _interrupt)
            sys.unraisablehook = _retry_interruption
            _start_worker()
            from layerlag.diagnose.cli.verbs import run_verb

            run_verb()
        finally:
            # Ignore signals from here on. All that remains is to print a message and stop the subprocesses.
            for number in _ENDING_SIGNALS:
                signal.signal(number, signal.SIG_IGN)
    except BaseException as error:
        if _received:  # a library may have turned the interruption into any other error
            _print_error(_describe_interruption())
            sys.exit(128 + _received[0])
        if not isinstance(error, Exception):
            raise
        # Python would exit 1, but that code means that layerlag found a problem in the model.
        _print_error(_describe_error(error))
        sys.exit(2)


def _start_worker() -> None:
    """Start the subprocess that will run the model, so that both processes do their imports in parallel."""
    if (module := _WORKER_MODULES.get("".join(sys.argv[1:2]))) and not {"-h", "--help"} & {*sys.argv}:
        from layerlag.diagnose.engines.registry import DEFAULT_ENGINE
        from layerlag.diagnose.engines.worker import start_early

        start_early(DEFAULT_ENGINE, f"layerlag.diagnose.{module}")


def _interrupt(number: int, _frame: object) -> None:
    """Raise _Interrupted, unless an earlier one is still being handled, whose cleanup must not be cut off."""
    _received.append(number)
    error = sys.exception()
    while error and not isinstance(error, _Interrupted):
        error = error.__context__
    if not error:
        raise _Interrupted


def _retry_interruption(unraisable: "sys.UnraisableHookArgs") -> None:
    """Python discards an exception raised inside `__del__`. If it was _Interrupted, raise it again soon."""
    if isinstance(unraisable.exc_value, _Interrupted):
        signal.signal(signal.SIGALRM, _interrupt)
        signal.setitimer(signal.ITIMER_REAL, _RETRY_SECONDS)
    elif not _received:  # an interruption leaves half-built objects, whose finalizers may fail
        sys.__unraisablehook__(unraisable)


def _describe_interruption() -> str:
    signal.setitimer(signal.ITIMER_REAL, 0)
    # staging.py writes models. If it has not been imported, no model has been written.
    if written := getattr(sys.modules.get("layerlag.diagnose.base.staging"), "last_published", None):
        return f"Interrupted after {written} was written in full."
    return "Interrupted."


def _describe_error(error: Exception) -> str:
    import traceback

    from layerlag.diagnose.base.wording import printable
    from layerlag.kernels.errors import LayerlagError

    if os.environ.get("LAYERLAG_DEBUG"):
        traceback.print_exc()
    match error:
        case LayerlagError():
            text = str(error)
        case OSError():
            text = f"{error.filename}: {error.strerror}." if error.filename else f"{error}."
        case MemoryError():
            text = "Out of memory. Try a smaller input or a larger machine."
        case _:
            text = f"Unexpected {type(error).__name__}: {error}\n"
            text += "Set LAYERLAG_DEBUG=1 to see where it came from."
    return "error: " + "\n".join(map(printable, text.split("\n")))


def _print_error(text: str) -> None:
    with suppress(OSError):  # after SIGHUP the terminal is gone
        print(text, file=sys.stderr)
