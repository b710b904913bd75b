"""Runs a program as if the shell had: with our files and terminal, and the signals that are sent to us."""

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from layerlag.kernels.errors import LayerlagError

_FROM_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_PASSED_ON = (*_FROM_THE_KEYBOARD, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def launch(command: Sequence[str], variables: Mapping[str, str], stdout: int | None) -> tuple[int, int]:
    """Returns its process id and its exit code, which is minus the signal if one ended it."""
    try:
        process = subprocess.Popen(command, env={**os.environ, **variables}, stdout=stdout, close_fds=False)
    except OSError as error:
        raise LayerlagError(
            f"{command[0]}: can't be run: {error.strerror}. Give a program and its arguments after --, "
            "or `sh -c '...'` for a line of shell."
        ) from None

    def pass_on(number: int, _frame: object) -> None:
        if number not in _FROM_THE_KEYBOARD or not _has_the_keyboard():  # or it has had its own
            process.send_signal(number)

    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, pass_on) for number in _PASSED_ON if is_main}
    try:
        return process.pid, process.wait()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _has_the_keyboard() -> bool:
    with contextlib.suppress(OSError), Path("/dev/tty").open("rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
