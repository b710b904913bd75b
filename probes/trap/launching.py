"""Runs a program as if the shell had: with our files and terminal, and the signals that are sent to us."""

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from layerlag.kernels.errors import LayerlagError

_FROM_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_PASSED_ON = (*_FROM_THE_KEYBOARD, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def launch(command: Sequence[str], variables: Mapping[str, str], stdout: int | None) -> tuple[int, int]:
    """Returns its process id and its exit code, which is minus the signal if one ended it."""
    process, early = None, []

    def pass_on(number: int, _frame: object) -> None:
        if not process:
            early.append(number)
        elif number not in _FROM_THE_KEYBOARD or not _has_the_keyboard():  # or it has had its own
            process.send_signal(number)

    with _handled_by(pass_on):
        try:
            environment = {**os.environ, **variables}
            process = subprocess.Popen(command, env=environment, stdout=stdout, close_fds=False)
        except OSError as error:
            raise LayerlagError(
                f"{command[0]}: can't be run: {error.strerror}. Give a program and its arguments after --, "
                "or `sh -c '...'` for a line of shell."
            ) from None
        for number in early:
            process.send_signal(number)
        return process.pid, process.wait()


@contextlib.contextmanager
def _handled_by(handler: Callable[[int, object], None]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for number in _PASSED_ON if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup, which the program must inherit
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


def _has_the_keyboard() -> bool:
    with contextlib.suppress(OSError), Path("/dev/tty").open("rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
