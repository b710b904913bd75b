"""Saves and reads baselines, which `--baseline` compares a model with to see whether its work has grown.

A baseline holds each layer's FLOPs and bytes of memory traffic, and the engine and inputs that were used.

Its file is JSON with one line for each layer, and holds nothing that changes from run to run. It has a
version number of its own. A saved report of `diagnose` or `compare` can serve as a baseline too.
"""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn

import msgspec

from layerlag.diagnose.base.wording import counted, listed
from layerlag.diagnose.report.diagnosis import Diagnosis, Layer
from layerlag.diagnose.report.loading import read_json, report_from
from layerlag.kernels.atomic import write_atomically
from layerlag.kernels.errors import LayerlagError

SAVING = "`--save-baseline FILE`, or `layerlag.diagnose.save_baseline(report, FILE)` in Python"
_VERSION_KEY, _VERSION = "layerlag_baseline", 1

Shapes = Mapping[str, Sequence[int]]


class LayerWork(NamedTuple):
    name: str
    op: str
    dtype: str | None  # None if it comes from a report that has no types
    output_shape: list[int]
    flops: int
    bytes: int


def work_of(layers: Iterable[Layer]) -> list[LayerWork]:
    """Layers with no work, such as reshapes and folded layers, are left out."""
    working = (layer for layer in layers if layer.flops or layer.bytes)
    return [LayerWork(x.name, x.op, x.dtype, x.output_shape, x.flops, x.bytes) for x in working]


@dataclass(frozen=True, kw_only=True)
class Baseline:
    name: str = ""  # what messages call it: its path, or "report on MODEL". It is not saved
    engine: str
    lanes: Literal[4, 8, 16]  # the vector width that its counts assume
    simulated: bool  # whether its layers come from simulating a graph, and not from a run in an engine
    backward: bool
    generated: int  # the number of tokens from --generate
    input: str
    shapes: dict[str, list[int]]
    skipped: list[str]
    layers: list[LayerWork]

    @classmethod
    def of(cls, report: Diagnosis) -> "Baseline":
        return cls(
            name=f"report on {report.model}",
            engine=report.summary.engine,
            lanes=report.target.lanes,  # type: ignore[arg-type]
            simulated=any(layer.basis == "simulated" for layer in report.layers),
            backward=any(layer.name.endswith(":backward") for layer in report.layers),
            # Both --generate and --state fill `report.steps`, but only --state sets `worst_step`.
            generated=len(report.steps[1:]) if report.summary.worst_step is None else 0,
            input=report.inputs.shown,
            shapes=report.inputs.shapes,
            skipped=[layer.layer for layer in report.skipped],
            layers=work_of(report.layers),
        )

    def to_json(self) -> str:
        setting = {key: value for key, value in vars(self).items() if key not in ("name", "layers")}
        header = {_VERSION_KEY: _VERSION, **setting, "columns": LayerWork._fields}
        lines = "".join(f' "{key}": {json.dumps(value)},\n' for key, value in header.items())
        rows = ",\n".join(f"  {json.dumps(layer)}" for layer in self.layers)
        return f'{{\n{lines} "layers": [\n{rows}\n ]\n}}\n'

    def has_shapes(self, shapes: Shapes) -> bool:
        """Whether its inputs have these shapes. The names may differ, since an export can rename inputs."""
        ours, theirs = self.shapes, {name: list(shape) for name, shape in shapes.items()}
        if ours.keys() == theirs.keys():
            return ours == theirs
        return sorted(ours.values()) == sorted(theirs.values())

    def check_setting(self, engine: str, backward: bool, generated: int, shapes: Sequence[Shapes]) -> None:
        """Raises LayerlagError unless this run has the same engine, --backward, --generate and shapes.

        `shapes` has an entry for each of the run's sets of inputs, and one match is enough.
        """
        if (theirs := self.engine) != engine:
            self._refuse(f"it was made in {theirs}, and this run is in {engine}", f"Use --deploy {theirs}")
        if (trained := self.backward) != backward:
            self._refuse(
                "only one of the two has a backward pass", f"{'Add' if trained else 'Leave out'} --backward"
            )
        if (steps := self.generated) != generated:
            self._refuse(
                f"it covers {counted(steps, 'generated step')}, and this run {generated}",
                f"Use --generate {steps}" if steps else "Leave out --generate",
            )
        if not any(map(self.has_shapes, shapes)):
            self._refuse(
                f"its inputs are {_describe_shapes(self.shapes)}, "
                f"and this run's are {_describe_shapes(shapes[0])}",
                "Give inputs of its shapes",
            )

    def check_skipped(self, skipped: Collection[str]) -> None:
        """Raises LayerlagError if only one run skipped a layer, which would then look added or removed."""
        theirs = self.skipped
        for names, others, side in ((skipped, {*theirs}, "this run"), (theirs, {*skipped}, "the baseline")):
            if alone := [name for name in names if name not in others]:
                self._refuse(f"only {side} skipped {listed(alone, 3)}", "Run the same layers in both")

    def _refuse(self, reason: str, step: str) -> NoReturn:
        raise LayerlagError(
            f"The baseline {self.name} can't be compared with this run: {reason}. "
            f"{step}, or save a new baseline with {SAVING}."
        )


def read_baseline(given: object) -> Baseline:
    """`given` is a diagnosis, or the path of a baseline file or of a saved diagnosis."""
    name = "given"
    if isinstance(given, str | PathLike):
        name, path = fspath(given), Path(given)
        if not path.exists():
            raise LayerlagError(f"The baseline {name} does not exist. Save the first one with {SAVING}.")
        saved = read_json(path)
        is_baseline = isinstance(saved, dict) and _VERSION_KEY in saved
        given = _from_file(saved, name) if is_baseline else report_from(saved, path)
        given = replace(Baseline.of(given), name=name) if isinstance(given, Diagnosis) else given
    baseline = Baseline.of(given) if isinstance(given, Diagnosis) else given
    if not isinstance(baseline, Baseline):
        kind = f"a report of `{given.command}`" if hasattr(given, "command") else f"a {type(given).__name__}"
        raise LayerlagError(f"The baseline {name} is {kind}, not a diagnosis. Save one with {SAVING}.")
    counts = [count for layer in baseline.layers for count in (layer.flops, layer.bytes)]
    if not any(counts) or not all(0 <= count < 2**127 for count in counts):
        raise LayerlagError(
            f"The baseline {baseline.name} holds no valid counts of FLOPs and bytes. Save one with {SAVING}."
        )
    return baseline


def _from_file(saved: Any, name: str) -> Baseline:
    if (version := saved[_VERSION_KEY]) != _VERSION:
        raise LayerlagError(
            f"The baseline {name} has version {version!r}, and this layerlag reads {_VERSION}. "
            "Upgrade layerlag."
        )
    try:
        return replace(msgspec.convert(saved, Baseline), name=name)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise LayerlagError(f"The baseline {name} is damaged: {error}. Save it with {SAVING}.") from None


def save_baseline(report: Diagnosis, path: str | PathLike[str]) -> None:
    """Save the report as a baseline. An existing file is replaced only if it is a baseline or a diagnosis."""
    path = Path(path)
    if path.exists():
        read_baseline(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path.resolve(), read_baseline(report).to_json())
    except OSError as error:
        raise LayerlagError(f"{path}: can't be written: {error.strerror}. Name another baseline.") from None


def _describe_shapes(shapes: Shapes) -> str:
    return listed((f"{name} {'×'.join(map(str, shape)) or 'scalar'}" for name, shape in shapes.items()), 4)
