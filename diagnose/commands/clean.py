"""`clean`: copy a checkpoint without the values that slow it, and prove that it is the same model."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Unpack

from layerlag.diagnose.base.scratch import scratch_folder
from layerlag.diagnose.base.staging import (
    check_destination,
    check_folder_destination,
    publish,
    publish_folder,
    staging,
)
from layerlag.diagnose.base.wording import counted
from layerlag.diagnose.commands.folders.destination import checked_for, names_a_file
from layerlag.diagnose.commands.keywords import ModelKeywords, request_for
from layerlag.diagnose.commands.opening import Opened, is_module, opening
from layerlag.diagnose.engines.registry import DEFAULT_ENGINE, call_in_engine
from layerlag.diagnose.execution.options import Options, check_magnitude
from layerlag.diagnose.execution.proof.outputs import ESTIMATE_SLACK, Proof
from layerlag.diagnose.formats import open_checkpoint, write_cleaned
from layerlag.diagnose.formats.registry import no_graph_step
from layerlag.diagnose.formats.source import Source
from layerlag.diagnose.inputs import Inputs
from layerlag.diagnose.model.network import Model
from layerlag.diagnose.report.base import Finding
from layerlag.diagnose.report.cleaning import Change, Cleaning, CleanSummary, Withheld
from layerlag.diagnose.subnormals.cure.changes import (
    DEFAULT_TOLERANCE,
    Cleaned,
    Unrun,
    can_clean,
    changes_made,
    packed_among,
    scales_among,
)
from layerlag.kernels import floatbits
from layerlag.kernels.errors import LayerlagError


def clean(
    model: Any,
    output: Any = None,
    inputs: Inputs = None,
    *,
    threshold: float | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    force: bool = False,
    allow_partial: bool = False,
    **keywords: Unpack[ModelKeywords],
) -> Cleaning:
    """Write `model` to `output` with the lowest thresholds that remove its subnormal arithmetic.

    Raises LayerlagError, and writes nothing, if an output moves by more than `tolerance` of its size.
    What could move one on another input is left, and listed in `withheld`.
    A torch module with no `output` is cleaned in place: `clean(module, inputs)`.
    """
    if is_module(model) and inputs is None and not isinstance(output, str | PathLike):
        output, inputs = None, output
    asked = request_for(inputs, keywords, ModelKeywords, allow_partial=allow_partial)
    if not isinstance(output, str | PathLike) and not is_module(model):
        raise LayerlagError("Name the new weights file: clean(model, output, inputs).")
    output = Path(output) if output else None
    return clean_model(model, asked.graph, output, asked.options, threshold, tolerance, force, asked.module)


def clean_model(
    model: Any,
    graph: str | PathLike[str] | None,
    output: Path | None,
    options: Options,
    threshold: float | None,
    tolerance: float,
    force: bool,
    factory: str | None = None,
) -> Cleaning:
    """Check, stage, prove and publish. With no `output`, a module is changed in place."""
    check_magnitude("--tolerance", tolerance)
    check_magnitude("--threshold", threshold or 0)
    if output and not is_module(model) and not graph:
        model = checked_for(model, output, factory, options, force)
    with opening(model, graph, factory, options) as opened:
        if output and opened.folder and not names_a_file(output):
            check_folder_destination(output, opened.folder.path, opened.files, force)
            with staging(output) as staged:
                report = _proven_folder(opened, staged, threshold, tolerance)
                check_folder_destination(output, opened.folder.path, opened.files, force)
                publish_folder(staged, output)
            return replace(report, output=str(output))
        if output is None:
            return _proven(opened, opened.source.open(), None, threshold, tolerance)[1]
        stored = opened.source.open()
        originals = [stored.checkpoint.path, *stored.checkpoint.companions, *opened.files]
        check_destination(output, originals, force)
        with staging(output) as staged:
            files, report = _proven(opened, stored, staged, threshold, tolerance)
            publish(files, output, originals, force)
    beside = [str(output.parent / file.relative_to(staged.parent)) for file in files[1:]]
    notes = report.notes
    if stored.checkpoint.format == "mxnet" and beside and not re.fullmatch(r".*-\d{4,}\.params", output.name):
        notes = [*notes, "MXNet's load_checkpoint looks for a name like PREFIX-0000.params."]
    return replace(report, output=str(output), companions=beside, notes=notes)


def _proven(
    opened: Opened, model: Model, staged: Path | None, threshold: float | None, tolerance: float
) -> tuple[list[Path], Cleaning]:
    """The staged files. Raises LayerlagError, and changes nothing, where the outputs move."""
    source = opened.source
    if model.network and model.network.seeded_weights:
        raise LayerlagError(f"{source.name} is a graph with no weights to clean. Give the weights file.")
    if staged and not model.network and not opened.options.deployed:
        return _clean_weights(model, source.name, staged, threshold)
    with scratch_folder() as folder:
        copy = staged if staged and not opened.save else folder / model.checkpoint.path.name
        work = _clean_outlined if model.network and model.network.outline else _clean
        cleaned = call_in_engine(DEFAULT_ENGINE, work, source, opened.options, threshold, copy, tolerance)
        if isinstance(cleaned, Unrun):
            files, report = _clean_weights(model, source.name, copy, threshold, cleaned)
        else:
            files, report = cleaned.files, _judge(cleaned, tolerance, source.name)
    if not opened.save:
        return files, report
    files = opened.save({change.tensor: change.threshold for change in report.changes}, staged)
    changes = [replace(c, tensor=opened.saved_names.get(c.tensor, c.tensor)) for c in report.changes]
    return files, replace(report, changes=changes)


def _proven_folder(opened: Opened, staged: Path, threshold: float | None, tolerance: float) -> Cleaning:
    notes: list[str] = []

    def save(thresholds: Mapping[str, float], _: Path | None) -> list[Path]:
        assert opened.save_folder
        notes.extend(opened.save_folder(thresholds, staged))
        return [staged]

    report = _proven(replace(opened, save=save), opened.source.open(), None, threshold, tolerance)[1]
    return replace(report, notes=[*notes, *report.notes])


def _clean_outlined(
    source: Source, options: Options, threshold: float | None, out: Path, tolerance: float
) -> Cleaned | Unrun:
    from layerlag.diagnose.subnormals.outlined.cure import clean_outlined  # imports onnxruntime

    return clean_outlined(source, options, threshold, out, tolerance)


def _clean(source: Source, options: Options, threshold: float | None, out: Path, tolerance: float) -> Cleaned:
    from layerlag.diagnose.subnormals.cure.search import clean_into  # imports onnxruntime

    return clean_into(source, options, threshold, out, tolerance)


def _judge(cleaned: Cleaned, tolerance: float, model: str) -> Cleaning:
    """The report of a cleaning whose outputs are within the tolerance. Raises LayerlagError for any other."""
    proof = cleaned.proof
    if cleaned.changes and proof.max_output_change > tolerance:
        raise LayerlagError(_failure(cleaned.changes, proof, tolerance, model))
    outputs = "are bit-identical" if proof.bit_identical else f"move by at most {proof.max_output_change:.2g}"
    gain = (
        f"counted subnormal operations went from {cleaned.ops_before:,} to {cleaned.ops_after:,}"
        if cleaned.ops_before
        else f"none of them is met by a default run in {cleaned.engine}"
        if cleaned.counted
        else f"this host can't count what they cost in {cleaned.engine}"
    )
    verdict = (
        f"Zeroed {_extent(cleaned.changes)}: {gain}, "
        f"and the outputs {outputs} on {counted(proof.inputs, 'input')}."
        if cleaned.changes
        else f"No value was changed, and {counted(cleaned.ops_after, 'subnormal operation')} remain."
        if cleaned.ops_after
        else "No value was changed."
        if cleaned.withheld or not cleaned.counted
        else "No weight needs cleaning, so no value was changed."
    )
    return Cleaning(
        model=model,
        output=None,
        changes=cleaned.changes,
        findings=[*cleaned.findings, *_withheld_finding(cleaned.withheld)],
        withheld=cleaned.withheld,
        proven=_what_was_shown(proof, tolerance, cleaned.bounded) if cleaned.changes else [],
        notes=cleaned.notes,
        summary=CleanSummary(
            engine=cleaned.engine,
            verdict=verdict,
            subnormal_ops_before=cleaned.ops_before if cleaned.counted else None,
            subnormal_ops_after=cleaned.ops_after if cleaned.counted else None,
            max_output_change=proof.max_output_change,
            bit_identical=proof.bit_identical,
            inputs_checked=proof.inputs,
        ),
    )


def _what_was_shown(proof: Proof, tolerance: float, bounded: bool) -> list[str]:
    return [
        f"Run: on {counted(proof.inputs, 'input')}, no output element moved by more "
        f"than {tolerance:g} of its size.",
        "Estimated: on other inputs of this scale, with any gate open, any row or branch picked and loops "
        f"of up to a million trips, none moves by more than {tolerance * ESTIMATE_SLACK:g}."
        if bounded
        else "Not shown: that the same holds on other inputs, since the proof is by running the model.",
    ]


def _withheld_finding(withheld: list[Withheld]) -> list[Finding]:
    if not withheld:
        return []
    first, others = withheld[0], len(withheld) - 1
    message = f"{first.tensor} keeps values below {first.threshold:.3g}: {first.reason}."
    message += f" The same goes for {counted(others, 'more tensor')}." if others else ""
    return [Finding(kind="subnormal", code="withheld-change", severity="note", message=message)]


def _failure(changes: list[Change], proof: Proof, tolerance: float, model: str) -> str:
    boldest = max(changes, key=lambda change: change.threshold)
    effect, steps = "changes a label, a shape or a NaN in the outputs", "a --threshold below that"
    if math.isfinite(proof.max_output_change):
        effect = (
            f"moves an output by {proof.max_output_change:.2g} of its size, "
            f"and the tolerance is {tolerance:g}"
        )
        steps += " or a higher --tolerance"
    return (
        f"{model} was not cleaned, and nothing was written: zeroing {_extent(changes)} {effect} "
        f"(input: {proof.worst_input}). The highest threshold was {boldest.threshold:.3g}, "
        f"for {boldest.tensor}. "
        f"Try {steps}, or turn on flush-to-zero instead."
    )


def _clean_weights(
    model: Model, name: str, staged: Path, threshold: float | None, unrun: Unrun | None = None
) -> tuple[list[Path], Cleaning]:
    """With no graph there is nothing to run, so only true subnormals go, unless the user says otherwise."""
    wanted = {
        tensor.name: floatbits.smallest_normal(tensor.dtype) if threshold is None else threshold
        for tensor in model.checkpoint.tensors.values()
        if can_clean(tensor) and not (unrun and tensor.name in unrun.guards)
    }
    changes = changes_made(model.checkpoint, wanted)
    packed = packed_among(model.checkpoint, {change.tensor: change.threshold for change in changes})
    packed += scales_among(model.checkpoint)
    changes = [change for change in changes if all(change.tensor != item.tensor for item in packed)]
    thresholds = {change.tensor: change.threshold for change in changes}
    files = write_cleaned(model, thresholds, staged)
    if left := changes_made(open_checkpoint(staged), thresholds):
        raise LayerlagError(
            f"{staged.name} was not written: {left[0].tensor} still had small values when it was read back."
        )
    done = f"Zeroed {_extent(changes)}" if changes else "No value needed zeroing"
    why = "The model was not run" if unrun else "There is no graph to run"
    withheld = [*packed, *(unrun.withheld if unrun else ())]
    summary = CleanSummary(
        verdict=f"{done}. {why}, so the outputs were not checked.",
        subnormal_ops_before=None,
        subnormal_ops_after=None,
        max_output_change=None,
        bit_identical=None,
        inputs_checked=0,
    )
    step = no_graph_step(model.checkpoint.format, name) or "--graph or --module finds those."
    notes = [
        *model.notes,
        *([unrun.reason] if unrun else []),
        f"Products of tiny normal values may still be subnormal. {'A run finds those.' if unrun else step}",
    ]
    proven = [
        f"Read back: the values below {max(thresholds.values(), default=0):.3g} in those tensors are zero.",
        "Not shown: that the outputs stay the same. A layer that scales such values up would change.",
    ]
    return files, Cleaning(
        model=name,
        output=None,
        changes=changes,
        summary=summary,
        notes=notes,
        findings=_withheld_finding(withheld),
        withheld=withheld,
        proven=proven if changes else [],
    )


def _extent(changes: list[Change]) -> str:
    return (
        f"{counted(sum(change.values for change in changes), 'value')} in {counted(len(changes), 'tensor')}"
    )
