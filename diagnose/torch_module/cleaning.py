"""`clean` for a module: thresholds from its captured graph, and the proof in torch."""

from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from layerlag.diagnose.base.progress import tracked
from layerlag.diagnose.base.staging import check_destination, publish, staging
from layerlag.diagnose.commands.clean import check_limits, clean_in_worker, judge
from layerlag.diagnose.engines.registry import DEFAULT_ENGINE
from layerlag.diagnose.engines.torch.capture import Capture, capturing, outputs_of, summarise
from layerlag.diagnose.engines.torch.stored import StoredModule, stored_module
from layerlag.diagnose.engines.torch.tensors import stored_tensors, to_tensor
from layerlag.diagnose.engines.worker import run_in_worker
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.execution.proof.outputs import compare_outputs, same_bits
from layerlag.diagnose.formats import open_model, write_cleaned
from layerlag.diagnose.inputs import Sample
from layerlag.diagnose.report.cleaning import Change, Cleaning
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.floatbits import clamp
from layerlag.probes.arrays import as_array


def clean_module(
    module: Any, output: Path | None, options: Options, threshold: float | None, tolerance: float, force: bool
) -> Cleaning:
    """In place once the proof has passed. With `output` it writes a state dict, and the module stays."""
    if output:
        check_destination(output, options.files_read(), force)
    with capturing(module, options) as capture:
        report = _prove(capture, options, threshold, tolerance, output)
    values = _cleaned_values(capture.module, report.changes)
    if not output:
        _assign(values)
        return report
    saved = {id(tensor) for tensor in module.state_dict(keep_vars=True).values()}
    _check_stored(
        report,
        [name for name, tensor in stored_tensors(capture.module).items() if id(tensor) in saved],
        output,
    )
    with staging(output) as staged, _holding(values):
        _save_state(module, staged)
        publish([staged], output, options.files_read(), force)
    return report


def clean_stored_module(
    factory: str,
    weights: Path,
    output: Path,
    options: Options,
    threshold: float | None,
    tolerance: float,
    force: bool,
) -> Cleaning:
    """Write the weights file again, with only the changed values patched."""
    check_limits(threshold, tolerance)
    model = open_model(weights)
    originals = [model.checkpoint.path, *model.checkpoint.companions, *options.files_read()]
    check_destination(output, originals, force)
    with stored_module(factory, model) as stored, capturing(stored.module, options, str(weights)) as capture:
        check_destination(output, originals, force)  # the module's own files are known only now
        report = _prove(capture, options, threshold, tolerance, output)
    _check_stored(report, stored.keys, output)
    thresholds = {key: change.threshold for change in report.changes for key in stored.keys[change.tensor]}
    with staging(output) as staged:
        files = write_cleaned(model, thresholds, staged)
        _check_written(stored, report, staged, output)
        publish(files, output, originals, force)
    changes = [replace(change, tensor=stored.keys[change.tensor][0]) for change in report.changes]
    return replace(report, changes=changes, notes=[*stored.notes, *report.notes])


def _prove(
    capture: Capture, options: Options, threshold: float | None, tolerance: float, output: Path | None
) -> Cleaning:
    """Raises LayerlagError where the outputs move. The module is as it was either way."""
    copy = capture.folder / "cleaned" / capture.source.weights.name
    copy.parent.mkdir()
    request = capture.source, capture.worker_options(options), threshold, copy, False, tolerance
    cleaned = run_in_worker(DEFAULT_ENGINE, clean_in_worker, *request)
    if cleaned.proof:  # the captured graph already showed harm
        return judge(cleaned, cleaned.proof, tolerance, capture.source.name, output)
    own = capture.samples.samples
    samples = [*own, *cleaned.proof_inputs[len(own) :]]
    before = _outputs(capture, samples)
    with _holding(_cleaned_values(capture.module, cleaned.changes)):
        after = _outputs(capture, samples) if cleaned.changes else before
    notes = [*capture.samples.notes, *cleaned.notes]
    if cleaned.changes:
        notes.append("A branch of the module's Python code that the example didn't take was not checked.")
    if capture.samples.synthetic:
        notes.append("The inputs were synthetic. Real ones make a stronger proof.")
    proof = compare_outputs(samples, before, after)
    return judge(replace(cleaned, notes=notes), proof, tolerance, capture.source.name, output)


def _outputs(capture: Capture, samples: Sequence[Sample]) -> list[list[np.ndarray] | None]:
    results: list[list[np.ndarray] | None] = []
    for sample in tracked(samples, "Comparing outputs in torch"):
        try:
            results.append(outputs_of(capture.module, capture.call, sample.feeds))
        except Exception:  # a module may check its input's range, which a generated one can exceed
            results.append(None)
    return results


def _cleaned_values(module: Any, changes: Sequence[Change]) -> dict[Any, Any]:
    tensors = stored_tensors(module)
    return {
        tensors[change.tensor]: to_tensor(clamp(as_array(tensors[change.tensor]), change.threshold))
        for change in changes
    }


@contextmanager
def _holding(values: Mapping[Any, Any]) -> Iterator[None]:
    """Gives tensors other values for a while, in their own memory, which views of them may share."""
    originals = {tensor: tensor.detach().clone() for tensor in values}
    try:
        _assign(values)
        yield
    finally:
        _assign(originals)


def _assign(values: Mapping[Any, Any]) -> None:
    # Inference mode may write to tensors made in any mode. Through .data, autograd sees no change.
    with torch.inference_mode():
        for tensor, value in values.items():
            tensor.data.copy_(value)


def _save_state(module: Any, path: Path) -> None:
    state = module.state_dict()
    if path.suffix == ".safetensors":
        copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in state.items()}
        path.write_bytes(safetensors.torch.save(copies, {"format": "pt"}))
        return
    with path.open("wb") as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:  # how its writer reports a full disk
            raise OSError(summarise(error)) from None


def _check_stored(report: Cleaning, in_the_file: Container[str], output: Path) -> None:
    if unstored := [change.tensor for change in report.changes if change.tensor not in in_the_file]:
        raise LayerlagError(
            f"{output} was not written: {unstored[0]} needs cleaning, and comes from the module's code, "
            "not the file. Call layerlag.diagnose.clean(module, inputs) after loading."
        )


def _check_written(stored: StoredModule, report: Cleaning, staged: Path, output: Path) -> None:
    """The file must load as exactly the values that the proof ran on."""
    written, tensors = open_model(staged).checkpoint.tensors, stored_tensors(stored.module)
    for change in report.changes:
        proven = clamp(as_array(tensors[change.tensor]), change.threshold)
        for key in stored.keys[change.tensor]:
            if not same_bits([proven], [written[key].load().astype(proven.dtype)]):
                raise LayerlagError(
                    f"{output} was not written: the module changes {key} as it loads it. "
                    "Call layerlag.diagnose.clean(module, inputs) after loading."
                )
