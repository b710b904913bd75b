"""The options of a command that runs a model. They are checked once, and sent to the worker process."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from layerlag.diagnose.engines.registry import DEFAULT_ENGINE, check_names
from layerlag.diagnose.formats.source import Source
from layerlag.diagnose.inputs import ImageOptions, Shapes, input_files
from layerlag.diagnose.inputs.caller import Caller, observe_caller
from layerlag.diagnose.report.next_step import NextStep
from layerlag.diagnose.report.targets import BUILT_IN, DEFAULT_TARGET, Target
from layerlag.kernels.errors import LayerlagError

# About the square root of the smallest normal float32. The product of two smaller values underflows.
DEFAULT_THRESHOLD = 1.08e-19
DEFAULT_MAX_GROWTH = 1.10
DEFAULT_TOLERANCE = 1e-6  # the default of `layerlag clean --tolerance`
_MAX_STEPS = 1_000_000
_MAX_THREADS = 256

# One text of the form OUTPUT=INPUT, a list of such texts, or a mapping from outputs to inputs.
States = str | Sequence[str] | Mapping[str | int, str] | None


@dataclass(frozen=True, kw_only=True)
class Options:
    """Most fields hold the flag of the same name, which `layerlag diagnose --help` describes."""

    inputs: Any = None  # what the user gave (`Inputs`), or the arrays that were loaded from it (`Samples`)
    shape: Shapes = None
    image: ImageOptions = field(default_factory=ImageOptions)
    text: Sequence[str] = ()
    generate: int | None = None
    trust: bool = False
    state: States = None
    steps: int | None = None
    backward: bool = False
    optimizer: Any = None  # a torch optimiser, whose update is counted too; it is never sent to a worker
    target: Target = BUILT_IN[DEFAULT_TARGET]
    engines: Sequence[str] = ()  # --engine
    # The engines to count the whole model in. The report's conclusion is based on the first.
    deploy: str | Sequence[str] | None = None
    flushed: bool = False
    baseline: Any = None  # a `Baseline`, from advice/
    baseline_file: str | os.PathLike[str] | None = None  # the file that `baseline` was read from
    max_growth: float = DEFAULT_MAX_GROWTH
    threshold: float = DEFAULT_THRESHOLD
    exact: bool = False
    thorough: bool = False
    export: Path | None = None
    export_layer: str | None = None
    allow_partial: bool = False
    # Whether `optimize` writes a Hugging Face folder (ONNX file, config, tokenizer), and not one .onnx file.
    drop_in: bool = False
    measure: bool = True  # if false, nothing is timed
    threads: int = 1  # for timing whole models; subnormal operations are always counted on one thread
    # The user's original flags, for the commands that a report suggests running next. They are saved here
    # because loading the inputs overwrites `inputs`, `shape` and `image`.
    repeated: Mapping[str, Any] = field(default_factory=dict)
    caller: Caller = field(init=False)  # facts about the user's process, which a worker can't observe

    def __post_init__(self) -> None:
        check_names(self.engines)
        check_names(self.deployed, "--deploy", "models")
        check_magnitude("--threshold", self.threshold)
        if not self.fed_back and self.steps is not None:
            raise LayerlagError("--steps needs --state OUTPUT=INPUT, or every call would be the same.")
        for flag, steps in (("--steps", self.steps), ("--generate", self.generate)):
            if steps is not None and not 1 <= steps <= _MAX_STEPS:
                raise LayerlagError(f"{flag} {steps}: it must be from 1 to {_MAX_STEPS:,}.")
        if not 1 <= self.threads <= _MAX_THREADS:
            raise LayerlagError(f"--threads {self.threads}: it must be from 1 to {_MAX_THREADS}.")
        if not 1 <= self.max_growth < math.inf:
            raise LayerlagError(f"--max-growth {self.max_growth}: give a ratio of 1 or more, as 1.1 for 10%.")
        if self.baseline is None and self.max_growth != DEFAULT_MAX_GROWTH:
            raise LayerlagError("--max-growth needs --baseline FILE, the work to compare with.")
        if self.export_layer and not self.export:
            raise LayerlagError("--export-layer needs --export DIR, the folder to write it in.")
        object.__setattr__(self, "caller", observe_caller(self.inputs))
        object.__setattr__(self, "repeated", self.repeated or self._options_to_repeat())

    @property
    def all_engines(self) -> list[str]:
        """The engines that --engine and --deploy name."""
        return [*self.engines, *self.deployed]

    @property
    def deployed(self) -> list[str]:
        """The engines that --deploy names, in order and without repeats."""
        return list(dict.fromkeys(_as_list(self.deploy or [])))

    @property
    def fed_back(self) -> dict[str, str]:
        """Maps each input that --state names to the output that is fed back into it."""
        if isinstance(self.state, Mapping):
            return {name: str(output) for output, name in self.state.items()}
        pairs = [(text, *str(text).rpartition("=")[::2]) for text in _as_list(self.state or [])]
        if malformed := [text for text, output, name in pairs if not output or not name]:
            raise LayerlagError(f"--state {malformed[0]}: write it as OUTPUT=INPUT.")
        return {name: output for _, output, name in pairs}

    def input_paths(self) -> list[Path]:
        return [Path(item) for item in _as_list(self.inputs) if isinstance(item, str | os.PathLike)]

    def files_read(self) -> list[Path]:
        """Every file that is read for the inputs, the target and the baseline."""
        return [*input_files(self.inputs), *map(Path, filter(None, (self.target.file, self.baseline_file)))]

    def clean_step(self, source: Source, weights: Path) -> NextStep:
        """The `clean` command for this model, with the same inputs and engines."""
        return source.clean_step(weights).with_options(**self.repeated)

    def optimize_step(self, source: Source, engine: str) -> NextStep:
        """The `optimize` command for this model in one engine, with the same inputs."""
        step = replace(self.clean_step(source, Path(source.name)), verb="optimize")
        output = f"{Path(step.model).stem}-fast.onnx" if step.model else "model.onnx"
        return step.with_options(
            output=output,
            deploy=None if engine == DEFAULT_ENGINE else engine,
            threads=self.threads if self.threads > 1 else None,
        )

    def _options_to_repeat(self) -> dict[str, Any]:
        return {
            "inputs": [str(path) for path in self.input_paths()],
            "shape": _shape_texts(self.shape),
            "state": [f"{output}={name}" for name, output in self.fed_back.items()],
            "steps": self.steps,
            "text": list(self.text),
            "generate": self.generate,
            "trust": self.trust,
            **{name: tuple(x) if isinstance(x, list) else x for name, x in vars(self.image).items()},
            "deploy": self.deployed,
            "target": self.target.argument,
        }


def check_magnitude(flag: str, value: float) -> None:
    if not 0 <= value < math.inf:
        raise LayerlagError(f"{flag} {value}: it must be a finite number, and not negative.")


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _shape_texts(shape: Any) -> list[str]:
    """Return the values of --shape that mean the same as this Python argument."""
    if isinstance(shape, Mapping):
        return [f"{name}={text}" for name, lengths in shape.items() for text in _shape_texts(lengths)]
    items = _as_list(shape) if shape else []
    return items if all(isinstance(item, str) for item in items) else [",".join(map(str, items))]
