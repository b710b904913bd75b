"""ONNX files and torch modules, loaded as their users would load them, behind one interface."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Self

from layerlag.diagnose.engines.deployment import Deployment
from layerlag.diagnose.engines.onnxruntime import sessions
from layerlag.diagnose.engines.onnxruntime.engine import SessionInstance
from layerlag.diagnose.engines.protocol import CannotRun, Instance, Job
from layerlag.diagnose.engines.registry import DEFAULT_ENGINE, load_engine
from layerlag.diagnose.engines.runner import CpuRunner, copied
from layerlag.diagnose.formats.source import FileSource
from layerlag.diagnose.model.values import Feeds, Shape
from layerlag.diagnose.optimizing.beside import warm_seconds
from layerlag.probes.timing import Arm


class Running:
    """It stays loaded until the block ends. `outputs` and `arm` raise CannotRun."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        raise NotImplementedError

    def outputs(self, feeds: Feeds) -> list[Any]:
        raise NotImplementedError

    def arm(self, feeds: Feeds, flush: bool) -> Arm:
        raise NotImplementedError

    def accepted(self, feeds: Feeds) -> list[Any] | None:
        try:
            return self.outputs(feeds)
        except CannotRun:
            return None


class _Gathering(SessionInstance):
    """The elements of a sequence come as inputs of their own, as `x[0]`, and the file takes a list."""

    def infer(self, feeds: Feeds) -> Sequence[Any]:
        given = defaultdict[str, Any](list, feeds)
        for name, value in feeds.items():
            if name.endswith("]") and (whole := name.rpartition("[")[0]) not in feeds:
                given[whole].append(value)
        return super().infer(given)


class RunningFile(Running):
    """`file` may be a function, for a model that has a file for each set of shapes."""

    def __init__(self, engine: str, file: Path | Callable[[Feeds], Path]) -> None:
        self._engine, self._file, self._stack = engine, file, ExitStack()
        self._loaded: tuple[object, Instance] | None = None

    def __exit__(self, *_: object) -> None:
        self.unload()

    def unload(self) -> None:
        """It loads again when it is next used."""
        self._loaded = None
        self._stack.close()

    def outputs(self, feeds: Feeds) -> list[Any]:
        runner = CpuRunner.of(self._instance(feeds), feeds)
        runner.run()
        return copied(runner.outputs())

    def arm(self, feeds: Feeds, flush: bool) -> Arm:
        return CpuRunner.of(self._instance(feeds), feeds, flush).run

    def _instance(self, feeds: Feeds) -> Instance:
        path = self._file if isinstance(self._file, Path) else self._file(feeds)
        # The names of lengths and the declared types steer onnxruntime's fusions, so it gets the very file.
        as_it_is = self._engine == DEFAULT_ENGINE
        key = path, as_it_is or shapes_of(feeds)
        if self._loaded is None or self._loaded[0] != key:
            self.unload()
            if as_it_is:
                self._loaded = key, _Gathering(sessions.open_session(path))
            else:
                loading = load_engine(self._engine).load(Job(FileSource(path), feeds))
                self._loaded = key, self._stack.enter_context(loading)
        return self._loaded[1]


class RunningModule(Running):
    """In the caller's process, where it is readied anew for every call."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment

    def __exit__(self, *_: object) -> None:
        self._deployment.__exit__()

    def outputs(self, feeds: Feeds) -> list[Any]:
        return self._deployment.outputs(feeds)

    def arm(self, feeds: Feeds, flush: bool) -> Arm:
        return partial(self._deployment.call, warm_seconds, feeds, flush)


def shapes_of(feeds: Feeds) -> dict[str, Shape]:
    return {name: value.shape for name, value in feeds.items()}
