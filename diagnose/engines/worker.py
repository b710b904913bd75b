"""Long-lived worker processes, one for each engine (a library that runs models, such as onnxruntime).

Libraries permanently change a process's floating-point (FP) mode and thread pools, so models run in workers.
The exception is a torch module, which runs in the process that holds it. Workers are started afresh, never
forked, and end with their parent.
"""

import atexit
import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ParamSpec, TypeVar

from layerlag.diagnose.base import progress
from layerlag.diagnose.base.libraries import garbage_collection_paused
from layerlag.diagnose.base.staging import scratch_folder
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.fpmode import Flush, set_flush
from layerlag.kernels.text import decode

P = ParamSpec("P")
T = TypeVar("T")

LESS_MEMORY = "Try a smaller input, or allow more memory."
# The messages with which C++, the dynamic loader, OpenBLAS and the engines report a lack of memory.
_NO_MEMORY = re.compile(
    r"bad_alloc|bad allocation|MemoryError|failed to map segment|memory allocation.* failed"
    r"|(cannot|can't|failed to|unable to) allocate",
    re.IGNORECASE,
)
_workers: dict[tuple[int, str], "_Worker"] = {}
_lock = threading.RLock()
_serving: tuple[str, Connection] | None = None


def run_in_worker(engine: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call a module-level function in `engine`'s worker, and return its result or raise its error.

    The job's temporary files are removed even when it crashes or is interrupted.
    """
    key = os.getpid(), engine
    with _lock, scratch_folder() as scratch:
        if key not in _workers or not _workers[key].alive:
            _workers[key] = _Worker(engine)
        return _workers[key].call(partial(function, *args, **kwargs), scratch)


def start_early(engine: str, first_step: str) -> None:
    """Starts the worker, which imports a module or calls a "module:function" in the background.

    An error in that step is ignored, since it recurs at the worker's first real use.
    """
    with _lock, contextlib.suppress(OSError):
        if (key := (os.getpid(), engine)) not in _workers:
            _workers[key] = _Worker(engine, first_step=first_step)


def run_in_fresh_process(engine: str, threads: int, function: Callable[[], T]) -> T:
    """Like `run_in_worker`, in a new worker that ends after this one call."""
    with scratch_folder() as scratch:
        worker = _Worker(engine, threads)
        try:
            return worker.call(function, scratch)
        finally:
            worker.stop()


def current_worker() -> str | None:
    """The name of the engine that this process serves, or None if this process is not a worker."""
    return _serving[0] if _serving else None


def call_in_caller(function: Callable[[], T]) -> T:
    """From a worker, call a module-level function in the process that is waiting for it."""
    if not _serving:
        return function()
    _serving[1].send(("call", function))
    return _result_or_raise(_serving[1].recv())


@atexit.register
def stop_workers(*engines: str) -> None:
    """Stop this process's workers for these engines, or all of them. They start again when needed."""
    for process, engine in list(_workers):
        if process == os.getpid() and engine in (engines or [engine]):
            _workers.pop((process, engine)).stop()


def _environment(threads: int) -> dict[str, str]:
    """A worker's environment. The FP mode is per thread, so libraries are limited to `threads`, usually 1."""
    return {
        **os.environ,
        # onnxruntime's official builds otherwise send telemetry, and leave files behind.
        "ORT_DISABLE_TELEMETRY": "1",
        **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), str(threads)),
        "MXNET_ENGINE_TYPE": "NaiveEngine" if threads == 1 else "ThreadedEnginePerDevice",
    }


class _Worker:
    def __init__(self, engine: str, threads: int = 1, first_step: str = __name__) -> None:
        self._engine, self._threads = engine, threads
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the process
        ours, theirs = socket.socketpair()
        with theirs:
            code = f"from {__name__} import serve; serve({engine!r}, {first_step!r}, {theirs.fileno()})"
            # -P keeps the working folder, which may be a downloaded model's, off the import path.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", code],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=None if os.environ.get("LAYERLAG_DEBUG") else self._log,
                pass_fds=[theirs.fileno()],
                env=_environment(threads),
            )
        self._channel = Connection(ours.detach())

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(self, job: Callable[[], Any], scratch: Path) -> Any:
        log_start, folder = os.fstat(self._log.fileno()).st_size, Path.cwd()
        try:
            # Don't put the environment in a variable: it may hold secrets, and tracebacks can show locals.
            self._channel.send((job, folder, _environment(self._threads), str(scratch)))
            while (message := self._channel.recv())[0] in ("progress", "call"):
                if message[0] == "progress":
                    progress.announce(*message[1])
                else:
                    self._channel.send(_outcome(message[1]))
        except (EOFError, OSError):  # OSError means that the worker died in the middle of a message
            raise LayerlagError(self._describe_crash(log_start)) from None
        except BaseException:
            self.stop()
            raise
        return _result_or_raise(message)

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        if self._process.stdin:
            self._process.stdin.close()
        self._channel.close()
        self._log.close()

    def _describe_crash(self, start: int) -> str:
        """A message for a worker that died. The failed job's part of the log begins at offset `start`."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._log.seek(start)
        log = decode(self._log.read()).strip()
        self.stop()
        code, worker = self._process.returncode, f"The {self._engine} worker"
        if code == -signal.SIGKILL:  # the worker could log nothing, so the log doesn't explain this
            return f"{worker} was stopped by SIGKILL, as happens when it runs out of memory. {LESS_MEMORY}"
        if means_no_memory(log):
            return f"{worker} ran out of memory. {LESS_MEMORY}"
        ending = f"was stopped by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        last_words = "".join(f" ({line})" for line in log.splitlines()[-1:])
        return f"{worker} {ending}{last_words}. Check that the model runs in {self._engine} by itself."


def means_no_memory(message: str) -> bool:
    return bool(_NO_MEMORY.search(message))


def serve(engine: str, first_step: str, descriptor: int) -> None:
    """The worker's main function."""
    global _serving
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    channel = Connection(descriptor)
    _serving = engine, channel
    with contextlib.suppress(Exception), garbage_collection_paused():
        if callable(found := resolve_name(first_step)):
            found()
    reporting = progress.listening(lambda *update: channel.send(("progress", update)))
    with reporting, contextlib.suppress(EOFError, ConnectionError):
        while True:
            job, folder, environment, tempfile.tempdir = channel.recv()
            os.environ.clear()
            os.environ.update(environment)
            set_flush(Flush.OFF)
            moved = _outcome(partial(os.chdir, folder))
            channel.send(_outcome(job) if moved[0] == "result" else moved)
            del job


def _outcome(job: Callable[[], Any]) -> tuple[str, Any]:
    try:
        return "result", job()
    except Exception as error:
        return "error", _picklable_error(error)


def _result_or_raise(outcome: tuple[str, Any]) -> Any:
    if outcome[0] == "error":
        raise outcome[1]
    return outcome[1]


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the parent's end closes, however the parent died
    if tempfile.tempdir and Path(tempfile.tempdir).name.startswith("layerlag-"):
        shutil.rmtree(tempfile.tempdir, ignore_errors=True)
    os._exit(0)


def _picklable_error(error: Exception) -> Exception:
    """An error that the parent can unpickle without importing the engine."""
    if isinstance(error, OSError) or type(error).__module__.startswith("layerlag."):
        return error
    if isinstance(error, MemoryError) or means_no_memory(str(error)):
        return MemoryError()
    plain = RuntimeError(f"{type(error).__name__}: {error}")
    plain.add_note("".join(traceback.format_exception(error)))
    return plain
