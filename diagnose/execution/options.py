"""What a caller can choose about a run, checked once and sent to the worker."""

import math
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from layerlag.diagnose.engines.registry import check_names
from layerlag.diagnose.inputs import ImageOptions, Shapes, input_files
from layerlag.diagnose.inputs.caller import Caller, observe_caller
from layerlag.diagnose.report.targets import BUILT_IN, DEFAULT_TARGET, Target
from layerlag.kernels.errors import LayerlagError

# The square root of the smallest normal float32: a product of two larger values cannot underflow.
DEFAULT_THRESHOLD = 1.08e-19
PROBLEM_SLOWDOWN = 1.10
DEFAULT_MAX_GROWTH = 1.10
_MOST_STEPS = 1_000_000

# `OUTPUT=INPUT`, several of those, or the input for each output.
States = str | Sequence[str] | Mapping[str | int, str] | None


@dataclass(frozen=True, kw_only=True)
class Options:
    inputs: Any = None  # `Inputs`, or the `Samples` made of them
    shape: Shapes = None
    image: ImageOptions = field(default_factory=ImageOptions)
    text: Sequence[str] = ()  # for the model's tokenizer; several make a padded batch
    generate: int | None = None  # cached steps after the prompt
    trust: bool = False  # whether a file that is a program may be run
    state: States = None
    steps: int | None = None
    backward: bool = False  # a training step, for a torch module
    optimizer: Any = None  # whose update is part of that step; it stays in the calling process
    target: Target = BUILT_IN[DEFAULT_TARGET]
    engines: Sequence[str] = ()  # beside the ones that are always used
    deploy: str | Sequence[str] | None = None  # the first gives the verdict, if not the model's own engine
    flushed: bool = False  # whether they run by their flush-to-zero recipes
    baseline: Any = None  # an earlier diagnosis, or the path of its JSON; in the worker, a `Baseline`
    max_growth: float = DEFAULT_MAX_GROWTH  # of the counted work, over the baseline's
    threshold: float = DEFAULT_THRESHOLD
    exact: bool = False
    thorough: bool = False
    export: Path | None = None  # the folder for a reproducer
    export_layer: str | None = None  # the worst one, by default
    allow_partial: bool = False  # for `clean`: go on where a layer with weights can't run
    measure: bool = True  # False leaves out everything that needs a stopwatch
    caller: Caller = field(init=False)  # what only the calling process can see

    def __post_init__(self) -> None:
        check_names(self.engines)
        check_names(self.deployed, "--deploy", "models")
        check_magnitude("--threshold", self.threshold)
        if not self.fed_back and self.steps is not None:
            raise LayerlagError("--steps needs --state OUTPUT=INPUT, or every call would be the same.")
        for flag, steps in (("--steps", self.steps), ("--generate", self.generate)):
            if steps is not None and not 1 <= steps <= _MOST_STEPS:
                raise LayerlagError(f"{flag} {steps}: it must be from 1 to {_MOST_STEPS:,}.")
        if not 1 <= self.max_growth < math.inf:
            raise LayerlagError(f"--max-growth {self.max_growth}: give a ratio of 1 or more, as 1.1 for 10%.")
        if self.baseline is None and self.max_growth != DEFAULT_MAX_GROWTH:
            raise LayerlagError("--max-growth needs --baseline REPORT.json, the report to compare with.")
        object.__setattr__(self, "caller", observe_caller(self.inputs))

    @property
    def all_engines(self) -> list[str]:
        """Those that were asked for by name."""
        return [*self.engines, *self.deployed]

    @property
    def deployed(self) -> list[str]:
        return list(dict.fromkeys(_listed(self.deploy or [])))

    @property
    def fed_back(self) -> dict[str, str]:
        """For each input that is a state, the output that feeds it."""
        if isinstance(self.state, Mapping):
            return {name: str(output) for output, name in self.state.items()}
        pairs = [(text, *str(text).rpartition("=")[::2]) for text in _listed(self.state or [])]
        if malformed := [text for text, output, name in pairs if not output or not name]:
            raise LayerlagError(f"--state {malformed[0]}: write it as OUTPUT=INPUT.")
        return {name: output for _, output, name in pairs}

    def input_paths(self) -> list[Path]:
        return [Path(item) for item in _listed(self.inputs) if isinstance(item, str | os.PathLike)]

    def files_read(self) -> list[Path]:
        """Every file behind the inputs, the target and the baseline, however it was named."""
        named = [item for item in (self.target.file, self.baseline) if isinstance(item, str | os.PathLike)]
        return [*input_files(self.inputs), *map(Path, filter(None, named))]

    def input_flags(self) -> str:
        """The flags that give another command the same inputs and engines."""
        words = [word for path in self.input_paths() for word in ("--input", str(path))]
        words += [word for shape in _shape_texts(self.shape) for word in ("--shape", shape)]
        words += [word for name, output in self.fed_back.items() for word in ("--state", f"{output}={name}")]
        words += ["--steps", str(self.steps)] if self.steps else []
        words += [f"--text={text}" for text in self.text]
        words += ["--generate", str(self.generate)] if self.generate else []
        words += ["--trust"] if self.trust else []
        for name, value in vars(self.image).items():
            if value is True:
                words.append(f"--{name}")
            elif value is not None and value is not False:
                words.append(
                    f"--{name}={','.join(map(str, value)) if isinstance(value, tuple | list) else value}"
                )
        words += [word for name in self.deployed for word in ("--deploy", name)]
        return shlex.join(words)


def check_magnitude(flag: str, value: float) -> None:
    if not 0 <= value < math.inf:
        raise LayerlagError(f"{flag} {value}: it must be a finite number, and not negative.")


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _shape_texts(shape: Any) -> list[str]:
    if isinstance(shape, Mapping):
        return [f"{name}={text}" for name, lengths in shape.items() for text in _shape_texts(lengths)]
    items = _listed(shape) if shape else []
    return items if all(isinstance(item, str) for item in items) else [",".join(map(str, items))]
