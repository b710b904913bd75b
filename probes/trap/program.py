"""Runs a program and counts its stalls, with a library that is preloaded into it (kernels/csrc/preload/).

A stall is an instruction that takes an Intel CPU's slow path on a subnormal. The library makes each
instruction that meets a subnormal raise SIGFPE (a trap). Traps are slow, so after a number of them (the
budget) it estimates the remaining stalls from a random sample.
"""

import contextlib
import math
import os
import re
import resource
import shutil
import signal
import subprocess
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from layerlag.kernels.errors import LayerlagError
from layerlag.probes.trap.counter import COUNTS_VARIABLE, UNWATCHED_STALLS, why_cannot_trap
from layerlag.probes.trap.shared_counts import Gap, SharedCounts, StallSite
from layerlag.probes.trap.symbols import functions_at

DEFAULT_BUDGET = 50_000
# ldconfig is statically linked, so it can't load the counting library. That is not reported, since it only
# lists files, and Python runs it whenever it looks for a library, as in `import torch`.
_ALWAYS_IGNORED = "ldconfig"
_LARGEST_BUDGET = 2**56
# How long to wait for child processes after the program ends. Some, such as multiprocessing's resource
# tracker, end just after their parent.
_GRACE_SECONDS, _POLL_SECONDS = 1.0, 0.01
_GAPS = {
    Gap.MASKED: "a thread turned off the floating-point traps, so part of its work was not counted",
    Gap.COSTLY: "some code met too many subnormals to count one by one, and it can't be sampled, so part of "
    "its work was not counted. A higher --budget counts for longer",
    Gap.OWN_TRAPS: "the program traps underflow itself",
    Gap.HELPER_THREAD: "a SIGEV_THREAD timer runs its function on a thread that can't be trapped",
    Gap.SIGNAL_TAKEN: "the program installed a SIGFPE handler without going through the C library",
    Gap.NO_TRAP: UNWATCHED_STALLS,
}
# This matches the names of MKL's vector math functions, such as exp. Their stalls are only estimated (see
# classify_trap in kernels/csrc/trap/handler.h).
_VECTOR_MATH = re.compile(r"mkl_vml_kernel_|v[sd]\w+_cout_rare")
_SANITISER = re.compile(rb"\0(libasan|libclang_rt\.asan[\w-]*)\.so")
_LIBRARY_NAMES_BYTES = 1 << 24  # an executable lists the libraries that it needs near its start

Where = tuple[str | None, str | None, str | None]  # the library, the function in it, and the line of Python


@dataclass(frozen=True)
class ProgramCount:
    exit_code: int
    # The CPU time of the program and of the children that it waited for, including the cost of counting.
    cpu_seconds: float
    total: int = 0  # the number of stalls
    margin: int | None = None  # two standard errors of `total`; None if nothing was sampled
    places: Counter[Where] = field(default_factory=Counter)
    watched: bool = False  # whether any process loaded the counting library
    gaps: list[str] = field(default_factory=list)  # each reason why stalls may have gone uncounted
    # The child programs that could not be counted and are not in `gaps`, because they were to be ignored.
    ignored: list[str] = field(default_factory=list)
    traps: int = 0  # how many SIGFPE signals were handled in all

    @property
    def in_vector_math(self) -> int:
        """How much of `total` is in MKL's vector math."""
        return sum(
            stalls for (_, symbol, _), stalls in self.places.items() if _VECTOR_MATH.match(symbol or "")
        )


def count_program(
    command: Sequence[str], budget: int, ignore: Collection[str] = (), stdout: int | None = None
) -> ProgramCount:
    """Run `command` to its end. The first `budget` traps are counted one by one, and the rest are sampled.

    A child process that can't be counted is reported in `gaps`, unless it is ldconfig or named in `ignore`.
    """
    library = find_spec("layerlag.kernels._preload")
    if (reason := why_cannot_trap()) or not (library and library.origin):
        _, exit_code, seconds = _launch(command, {}, stdout)
        reason = reason or "this layerlag was built without its preload library"
        return ProgramCount(exit_code, seconds, gaps=[reason])
    with closing(SharedCounts(min(budget, _LARGEST_BUDGET))) as counts, _preload_path(library.origin) as path:
        # Our library goes last, since a sanitiser's library has to be first.
        preloaded = " ".join(filter(None, (os.environ.get("LD_PRELOAD"), path)))
        variables = {"LD_PRELOAD": preloaded, COUNTS_VARIABLE: counts.path}
        process, exit_code, seconds = _launch(command, variables, stdout)
        ended = _has_ended(counts)
        watched = counts.shared.launch_count > 0
        missing = [] if counts.overflowed else counts.unwatched(process, command[0])
        ignored = [name for name in missing if watched and Path(name).name in (*ignore, _ALWAYS_IGNORED)]
        gaps = list(_describe_gaps(counts, ended, [name for name in missing if name not in ignored]))
        total, variance, sampled = counts.shared.stalls, counts.shared.variance, counts.shared.sampled
        margin = round(2 * math.sqrt(variance)) if sampled else None
        traps = counts.shared.traps + counts.shared.sampled_traps + counts.shared.check_traps
        return ProgramCount(
            exit_code, seconds, total, margin, _stalls_by_place(counts.sites()), watched, gaps, ignored, traps
        )


@contextmanager
def _preload_path(path: str) -> Iterator[str]:
    """Yield a path to the same file that is safe to put in LD_PRELOAD.

    The loader splits that variable at spaces and colons, and expands `$`.
    """
    with Path(path).open("rb") as file:
        yield f"/proc/{os.getpid()}/fd/{file.fileno()}" if re.search(r"[\s:$]", path) else path


def _has_ended(counts: SharedCounts) -> bool:
    deadline = time.monotonic() + _GRACE_SECONDS
    while (running := counts.is_in_use()) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return not running


def _describe_gaps(counts: SharedCounts, ended: bool, missing: list[str]) -> Iterator[str]:
    if not ended:
        yield "a process that it started was still running when it ended"
    if counts.overflowed:
        yield "it started too many programs to check that each was counted"
    yield from (f"{name} did not load the counter: {_why_not_loaded(name)}" for name in missing)
    yield from (_GAPS[gap] for gap in Gap(counts.shared.gaps))


def _why_not_loaded(program: str) -> str:
    with contextlib.suppress(OSError), Path(shutil.which(program) or "").open("rb") as file:
        if _SANITISER.search(file.read(_LIBRARY_NAMES_BYTES)):
            return (
                "it is built with AddressSanitizer, which may refuse to start after a preloaded library. "
                "Add verify_asan_link_order=0 to ASAN_OPTIONS"
            )
    return "it is static, setuid or 32-bit, or it was started with a scrubbed environment or as another user"


def _stalls_by_place(sites: list[StallSite]) -> Counter[Where]:
    offsets = defaultdict(set)
    for site in sites:
        offsets[site.library].add(site.offset)
    symbols = {library: functions_at(library, offsets[library]) for library in offsets}
    places: Counter[Where] = Counter()
    for site in sites:
        places[site.library or None, symbols[site.library].get(site.offset), site.line] += site.stalls
    return +places


_FROM_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_FORWARDED = (*_FROM_THE_KEYBOARD, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def _launch(
    command: Sequence[str], variables: Mapping[str, str], stdout: int | None
) -> tuple[int, int, float]:
    """Run a program with this process's open files and terminal, and pass it the signals in _FORWARDED.

    Returns its process id, its exit code and its CPU time. If a signal ended it, the exit code is minus that
    signal's number.
    """
    process, early, seconds_before = None, [], _children_seconds()

    def forward(number: int, _frame: object) -> None:
        if not process:
            early.append(number)
        # In the foreground, the terminal has already sent a keyboard signal to the program too.
        elif number not in _FROM_THE_KEYBOARD or not _is_in_foreground():
            process.send_signal(number)

    with _handle_signals(forward):
        try:
            environment = {**_users_environment(), **variables}
            process = subprocess.Popen(command, env=environment, stdout=stdout, close_fds=False)
        except OSError as error:
            raise LayerlagError(
                f"{command[0]}: can't be run: {error.strerror}. Give a program and its arguments after --, "
                "or `sh -c '...'` for a line of shell."
            ) from None
        for number in early:
            process.send_signal(number)
        return process.pid, process.wait(), _children_seconds() - seconds_before


def _children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _users_environment() -> dict[str, str]:
    """Return the environment without the LC_CTYPE that Python sets when it starts in the C locale."""
    environment = dict(os.environ)
    with contextlib.suppress(OSError):  # only Linux keeps the environment that the process started with
        started_with = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
        environment.pop("LC_CTYPE", None)
        entries = (entry.partition("=") for entry in started_with)
        environment.update((name, value) for name, _, value in entries if name == "LC_CTYPE")
    return environment


@contextlib.contextmanager
def _handle_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for number in _FORWARDED if threading.current_thread() is threading.main_thread() else ():
            # Leave an ignored signal ignored, as SIGHUP is under nohup, so that the program inherits that.
            if signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


def _is_in_foreground() -> bool:
    with contextlib.suppress(OSError), Path("/dev/tty").open("rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
