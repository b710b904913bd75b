"""The result of cleaning a model, the functions that list what it changes, and its report.

To clean a tensor is to zero its values below a threshold. The aim is to remove stalls: instructions that take
an Intel CPU's slow path on a subnormal. A change is withheld if it was wanted, but is not safe.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from layerlag.diagnose.base.wording import counted
from layerlag.diagnose.experiments.agreement import Agreement
from layerlag.diagnose.model.checkpoint import Checkpoint, Tensor, is_packed
from layerlag.diagnose.report.base import Finding
from layerlag.diagnose.report.cleaning import Change, Cleaning, CleanSummary, Withheld
from layerlag.kernels import floatbits
from layerlag.kernels.census import count_small
from layerlag.kernels.errors import LayerlagError

# The estimated change of an output on untried inputs assumes the worst in every layer, so it is allowed to
# reach this many times the tolerance.
ESTIMATE_SLACK = 10


@dataclass(frozen=True)
class Cleaned:
    """A cleaned copy of a model, with its stall counts. Use the copy only if `agreement.holds` is true."""

    files: list[Path]
    changes: list[Change]
    withheld: list[Withheld]
    agreement: Agreement
    other_inputs: str  # what is known about inputs that were not tried, in sentences
    engine: str  # the engine in which stalls were counted and outputs compared
    can_count: bool  # False if the two counts below mean nothing on this machine
    ops_before: int  # the number of stalls
    ops_after: int
    # The baseline for projecting a slowdown from those counts: the target CPU's time without stalls,
    # times (stalls counted / stalls on the target). That factor is 1 if both are for the same vector width.
    clean_seconds: float
    findings: list[Finding]  # about the stalls that remain
    notes: list[str]
    # The tensors whose stalls the counts would show. That leaves out, for example, lookup tables and weights
    # in a branch that did not run. It is empty if the engine flushes subnormals, or the count is partial.
    checked: frozenset[str]


@dataclass(frozen=True)
class NotRun:
    """Why a model could not be run, and what to leave alone when its weights are cleaned unchecked."""

    reason: str
    guards: frozenset[str]  # the tensors that are epsilons, divisors or bounds
    withheld: list[Withheld]


def load_only(_instance: object, _feeds: object) -> None:
    """Runs nothing. Passing it to `Deployment.call` tests whether the engine can load the model."""
    # Defined here because the engine's worker imports its module, and pipeline.py would load onnxruntime.


def can_clean(tensor: Tensor) -> bool:
    """Whether a tensor's type and role allow cleaning.

    Quantisation scales are never cleaned, nor is a tensor that shares its bytes with one of another dtype.
    Nor is float16: its subnormals are large enough to matter, and are normal once widened to float32.
    """
    spared = tensor.dtype.name == "float16" or tensor.role in ("scale", "aliased")
    return floatbits.is_float(tensor.dtype) and not spared


def changes_made(checkpoint: Checkpoint, thresholds: Mapping[str, float]) -> list[Change]:
    """The tensors that these thresholds change, in the file's order."""
    changes = []
    for name, tensor in checkpoint.tensors.items():
        if name in thresholds and (count := sum(_count_below(c, thresholds[name]) for c in tensor.chunks())):
            changes.append(Change(tensor=name, threshold=thresholds[name], values=count))
    return changes


def find_packed(checkpoint: Checkpoint, thresholds: Mapping[str, float]) -> list[Withheld]:
    """The tensors in `thresholds` that must be left alone because they hold packed integers."""
    return [
        Withheld(tensor=name, threshold=threshold, reason="its bits are packed integers, not floats")
        for name, threshold in thresholds.items()
        if is_packed(checkpoint.tensors[name], checkpoint.tensors)
    ]


def find_subnormals(checkpoint: Checkpoint, names: Iterable[str]) -> list[Change]:
    """The changes that would zero the named tensors' subnormals, even in a scale or an aliased tensor."""
    tensors = (replace(checkpoint.tensors[name], role=None) for name in names)
    wanted = {tensor.name: floatbits.smallest_normal(tensor.dtype) for tensor in tensors if can_clean(tensor)}
    return changes_made(checkpoint, wanted)


def largest_weight(tensors: Iterable[Tensor]) -> tuple[float, str]:
    """The largest finite magnitude among the cleanable weights, and the name of the tensor that holds it."""
    sizes = [(0.0, "")]
    for tensor in tensors:
        for chunk in tensor.chunks() if can_clean(tensor) and tensor.role != "optimiser" else ():
            low, high = float(chunk.min(initial=0)), float(chunk.max(initial=0))
            sizes += [(size, tensor.name) for size in (high, -low) if np.isfinite(size)]
    return max(sizes)


def _count_below(values: np.ndarray, threshold: float) -> int:
    if threshold < floatbits.smallest_normal(values.dtype):
        return int(np.count_nonzero(floatbits.nonzero_below(values, threshold)))
    return count_small(values, threshold)


def report_cleaning(cleaned: Cleaned, model: str) -> Cleaning:
    """Raises LayerlagError if the cleaned model's outputs don't agree with the original's."""
    agreement = cleaned.agreement
    if cleaned.changes and not agreement.holds:
        raise LayerlagError(_failure(cleaned, model))
    return Cleaning(
        model=model,
        output=None,
        changes=cleaned.changes,
        findings=[*cleaned.findings, *withheld_finding(cleaned.withheld)],
        withheld=cleaned.withheld,
        proven=[*agreement.summary(), cleaned.other_inputs] if cleaned.changes else [],
        notes=cleaned.notes,
        summary=CleanSummary(
            engine=cleaned.engine,
            verdict=_verdict(cleaned) if cleaned.changes else _verdict_without_changes(cleaned),
            subnormal_ops_before=cleaned.ops_before if cleaned.can_count else None,
            subnormal_ops_after=cleaned.ops_after if cleaned.can_count else None,
            max_output_change=agreement.change,
            bit_identical=agreement.bit_identical,
            inputs_checked=agreement.inputs,
        ),
    )


def withheld_finding(withheld: list[Withheld]) -> list[Finding]:
    if not withheld:
        return []
    first, others = withheld[0], len(withheld) - 1
    message = f"The values below {first.threshold:.3g} in {first.tensor} were not all zeroed: {first.reason}."
    message += f" Small values were also kept in {counted(others, 'other tensor')}." if others else ""
    return [Finding(kind="subnormal", code="withheld-change", severity="note", message=message)]


def describe_changes(changes: list[Change]) -> str:
    values = sum(change.values for change in changes)
    return f"{counted(values, 'value')} in {counted(len(changes), 'tensor')}"


def _verdict(cleaned: Cleaned) -> str:
    agreement = cleaned.agreement
    if cleaned.ops_before:
        gain = f"counted subnormal operations went from {cleaned.ops_before:,} to {cleaned.ops_after:,}"
    elif cleaned.can_count:
        gain = f"they caused no stalls on these inputs in {cleaned.engine} with its default settings"
    else:
        gain = f"this machine can't count their stalls in {cleaned.engine}"
    outputs = "are bit-identical" if agreement.bit_identical else f"move by at most {agreement.change:.2g}"
    outputs += ", apart from rounding," if agreement.difference.by_rounding else ""
    return (
        f"Zeroed {describe_changes(cleaned.changes)}: {gain}, "
        f"and the outputs {outputs} on {counted(agreement.inputs, 'input')}."
    )


def _verdict_without_changes(cleaned: Cleaned) -> str:
    if cleaned.ops_after:
        left = counted(cleaned.ops_after, "subnormal operation")
        return f"No value was changed, so the model still has {left}."
    if cleaned.withheld or not cleaned.can_count:
        return "No value was changed."
    return "No weight needs cleaning, so no value was changed."


def _failure(cleaned: Cleaned, model: str) -> str:
    agreement, highest = cleaned.agreement, max(cleaned.changes, key=lambda change: change.threshold)
    allow = (
        f" or a --tolerance above {agreement.tolerance.limit:g}" if math.isfinite(agreement.change) else ""
    )
    return (
        f"{model} was not cleaned, and nothing was written: zeroing {describe_changes(cleaned.changes)} "
        f"{agreement.failure()}. The highest threshold was {highest.threshold:.3g}, for {highest.tensor}. "
        f"Try a --threshold below that{allow}, or turn on flush-to-zero instead."
    )
