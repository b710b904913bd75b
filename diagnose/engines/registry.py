"""The table of engines (libraries that run models), and calls into each engine's own worker process.

To add an engine, write its module and add its line to ENGINES. A job is one call that a worker serves, such
as a whole diagnosis. A fallback is a safer configuration that an engine uses if its default one fails.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from layerlag.diagnose.base.wording import sentences
from layerlag.diagnose.engines.worker import (
    current_worker,
    run_in_fresh_process,
    run_in_worker,
    start_early,
    stop_workers,
)
from layerlag.kernels.errors import LayerlagError

if TYPE_CHECKING:
    from layerlag.diagnose.engines.protocol import Engine

P = ParamSpec("P")
T = TypeVar("T")

DEFAULT_ENGINE = "onnxruntime"


@dataclass(frozen=True)
class Entry:
    module: str  # relative to this package if it starts with a dot
    attribute: str = "ENGINE"
    library: str | None = None  # the optional package that it needs
    gpu: bool = False
    runs: tuple[str, ...] = ("layers",)  # "layers" if --engine takes it, "models" if --deploy does


ENGINES = {
    "onnxruntime": Entry(".onnxruntime.engine", runs=("layers", "models")),
    "mxnet": Entry(".mxnet", library="mxnet", runs=("layers", "models")),
    "torch": Entry(".torch.engine", library="torch", runs=("layers", "models")),
    "openvino": Entry(".openvino", library="openvino", runs=("models",)),
    "opencv": Entry(".opencv", library="cv2", runs=("models",)),
    "litert": Entry(".litert", library="ai_edge_litert", runs=("models",)),
    "litert-builtin": Entry(".litert", "BUILTIN", library="ai_edge_litert", runs=("models",)),
    "ncnn": Entry(".ncnn", library="ncnn", runs=("models",)),
    "native": Entry(".kernels", "NATIVE"),
    "im2col": Entry(".kernels", "IM2COL"),
    "opencl": Entry(".kernels", "OPENCL", library="pyopencl", gpu=True),
    "cuda": Entry(".kernels", "CUDA", library="nvidia", gpu=True),
}

# The engines that this worker's current job has used. Each maps to the reason why its default configuration
# failed, or to "" if it has not failed.
_fallback_reasons: dict[str, str] = {}
# The GPU engines that have found no GPU. Their workers have been stopped.
_without_gpu: set[str] = set()


class _StartAgain(BaseException):
    """Restarts a job after an engine switched to its fallback. `except Exception` must not catch it."""


def load_engine(name: str) -> "Engine":
    """The engine's object. Any process may read its attributes, but run models only via `call_in_engine`."""
    return getattr(import_module(ENGINES[name].module, __package__), ENGINES[name].attribute)


def call_in_engine(name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `function` in the engine's worker, which may be this process."""
    if current_worker() == name:
        return function(*args, **kwargs)
    return run_in_worker(name, _with_engines, ENGINES, partial(function, *args, **kwargs))


def call_in_fresh_engine(name: str, threads: int, work: Callable[[], T]) -> T:
    """Calls `work` in a new process, whose libraries use `threads` threads."""
    return run_in_fresh_process(name, threads, partial(_with_engines, ENGINES, work))


def _with_engines(engines: Mapping[str, Entry], work: Callable[[], T]) -> T:
    ENGINES.update(engines)  # the caller may have registered engines that a fresh process lacks
    _fallback_reasons.clear()
    while True:
        with suppress(_StartAgain):
            return work()


def call_with_fallback(name: str, attempt: Callable[[str], T], lasting: bool = True) -> T:
    """Calls `attempt("")`. If that fails and the engine has a fallback, calls `attempt(reason)`.

    A `lasting` fallback holds for the rest of the calling worker's job. If the job already has results from
    the default configuration, it starts again, so that no report mixes the two.
    """
    if (reason := _fallback_reasons.get(name, "")) or not load_engine(name).has_fallback:
        return attempt(reason)
    try:
        result = attempt("")
    except Exception as error:
        stop_workers(name)  # the failure may have left the library in any state
        result = attempt(reason := sentences(str(error) or type(error).__name__)[0].rstrip("."))
    if lasting and current_worker():
        has_results, _fallback_reasons[name] = name in _fallback_reasons, reason
        if reason and has_results:
            raise _StartAgain
    return result


def uses_fallback(name: str) -> bool:
    return bool(_fallback_reasons.get(name))


def folds_weights(name: str) -> bool:
    """Whether the engine, as this job runs it, folds scales into weights. A fallback does not."""
    # The job now depends on this answer. `setdefault` records that, so that a later fallback restarts it.
    return not _fallback_reasons.setdefault(name, "") and load_engine(name).folds


def check_names(names: Sequence[str], flag: str = "--engine", work: str = "layers") -> None:
    if isinstance(names, str):
        raise LayerlagError(f"`engines` takes a list of names, such as [{names!r}].")
    for name in names:
        if name not in ENGINES:
            raise LayerlagError(f"{flag} {name}: no such engine. Choose from {offered_for(work)}.")


def offered_for(work: str) -> str:
    return ", ".join(name for name, entry in ENGINES.items() if work in entry.runs)


def require(names: Sequence[str]) -> None:
    """Raises LayerlagError, with the install command, if one of the engines is not installed."""
    for name in names:
        call_in_engine(name, _device, name)


def is_installed(name: str) -> bool:
    library = ENGINES[name].library
    return library is None or find_spec(library) is not None


def start_in_background(name: str) -> None:
    """Has the engine's worker load its library, without waiting for it."""
    start_early(name, f"{__name__}:{_load_library.__name__}")


def _load_library() -> None:
    _device(str(current_worker()))


@contextmanager
def looking_for_gpus() -> Iterator[None]:
    """Starts the GPU engines during the block, since drivers are slow to load. The block must time nothing.

    Errors are ignored here, since they recur at the first real use.
    """
    for name in _possible_gpu_engines():
        start_early(name, "layerlag.kernels.gpu")
    with ThreadPoolExecutor(1) as thread:
        thread.submit(gpu_engines)
        yield


def _possible_gpu_engines() -> list[str]:
    return [
        name
        for name, entry in ENGINES.items()
        if entry.gpu and name not in _without_gpu and is_installed(name)
    ]


def gpu_engines() -> tuple[list[str], list[str]]:
    """The engines that have a real GPU, and a sentence for each one that failed when it was asked."""
    found: list[str] = []
    notes: list[str] = []
    for name in _possible_gpu_engines():
        with optional_engine(name, notes):
            if call_in_engine(name, _on_gpu, name):
                found.append(name)
            else:
                _without_gpu.add(name)
                stop_workers(name)
    return found, notes


@contextmanager
def optional_engine(name: str, notes: list[str]) -> Iterator[None]:
    """Turns any failure of an engine that the user did not ask for into a note."""
    try:
        yield
    except Exception as error:
        cause = "Out of memory." if isinstance(error, MemoryError) else str(error).partition("\n")[0]
        notes.append(f"The {name} engine was left out. {cause}")


def _device(name: str) -> str:
    return load_engine(name).device()


def _on_gpu(name: str) -> bool:
    """False if the library, the driver or the device is missing. Raises if the driver is broken."""
    from layerlag.kernels import gpu
    from layerlag.kernels.conv.backends import Unavailable

    try:
        return gpu.open_device(name).is_gpu
    except Unavailable:
        return False
