"""What an engine offers. Each engine's module has an `ENGINE`, and loads only in that engine's worker."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, runtime_checkable

import numpy as np
import onnx

from layerlag.diagnose.model.network import Model
from layerlag.diagnose.model.values import Feeds
from layerlag.kernels.floatbits import clamp
from layerlag.kernels.fpmode import Flags


class CannotRun(Exception):
    """The engine has no kernel for this layer. The message says what it lacks."""


@dataclass(frozen=True)
class LayerCase:
    """One ONNX node with every value that it reads."""

    name: str
    node: onnx.NodeProto
    constants: Mapping[str, np.ndarray]
    feeds: Feeds
    opsets: Mapping[str, int] = field(default_factory=lambda: {"": 17})
    functions: tuple[onnx.FunctionProto, ...] = ()

    def operand(self, index: int) -> np.ndarray | None:
        """The node's input at `index`, or None where it has none."""
        name = self.node.input[index] if index < len(self.node.input) else ""
        return self.constants.get(name, self.feeds.get(name))

    def clamped(self, threshold: float) -> "LayerCase":
        def clamped(value: Any) -> Any:
            return [*map(clamped, value)] if isinstance(value, list) else clamp(value, threshold)

        return replace(
            self,
            constants={name: clamped(value) for name, value in self.constants.items()},
            feeds={name: clamped(value) for name, value in self.feeds.items()},
        )


class Runner(Protocol):
    """A layer or model, ready to run on one thread in one FP mode. Several may exist side by side."""

    def run(self) -> float:
        """Run once, leave the thread's FP mode as it was, and return the seconds taken."""

    def outputs(self) -> list[np.ndarray]:
        """The results of the last run."""

    def flags(self) -> Flags | None:
        """The flags that a run raises; None where the device has none."""


class Engine(Protocol):
    def device(self) -> str:
        """What it computes on. Raises LayerlagError, with the install command, where it is missing."""

    def on_gpu(self) -> bool:
        """Whether that device is a real GPU."""

    def prepare(self, case: LayerCase, flush: bool) -> Runner:
        """Do all that a timing should not include. Raises CannotRun."""


@runtime_checkable
class ModelEngine(Protocol):
    """An engine that also runs whole models of its own format."""

    def prepare_model(self, model: Model, feeds: Feeds, flush: bool) -> Runner:
        """Raises CannotRun."""
