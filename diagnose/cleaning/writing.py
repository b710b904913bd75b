"""The stages of `clean`: check the destination, zero tiny weights in a copy, and move that into place.

pipeline.py cleans a model that can be run, and checks its outputs. Any other model has its weights cleaned
here, with no such check. A stall is an instruction that is slow on a subnormal, and a suspect is a tensor
whose tiny values `scan` flags.
"""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from layerlag.diagnose.base.staging import check_destination, publish, publish_folder, scratch_folder, staging
from layerlag.diagnose.base.wording import counted
from layerlag.diagnose.cleaning.changes import (
    Cleaned,
    NotRun,
    can_clean,
    changes_made,
    describe_changes,
    find_packed,
    find_subnormals,
    report_cleaning,
    withheld_finding,
)
from layerlag.diagnose.engines.module_opening import is_module
from layerlag.diagnose.engines.registry import DEFAULT_ENGINE, call_in_engine
from layerlag.diagnose.execution.options import DEFAULT_TOLERANCE, Options, check_magnitude
from layerlag.diagnose.formats import open_checkpoint, write_cleaned
from layerlag.diagnose.formats.hub import ENTRY_FILES, model_folder
from layerlag.diagnose.formats.hub_download import fetch, is_hub_name
from layerlag.diagnose.formats.overwriting import check_folder_destination, check_no_stale_files
from layerlag.diagnose.formats.registry import no_graph_step
from layerlag.diagnose.formats.source import Source, file_source
from layerlag.diagnose.model.network import Model
from layerlag.diagnose.opening import OpenedSource, Request
from layerlag.diagnose.report.cleaning import Cleaning, CleanSummary, Withheld
from layerlag.diagnose.report.targets import BUILT_IN
from layerlag.diagnose.scanning.checked import record_path, write_record
from layerlag.diagnose.scanning.counting import tensor_role
from layerlag.diagnose.scanning.reporting import scan_paths
from layerlag.kernels import floatbits
from layerlag.kernels.errors import LayerlagError

# A cleaned model folder is written as one file if the output has one of these suffixes and is not a folder.
_FILE_SUFFIXES = (".safetensors", ".bin", ".json", ".pt", ".pth", ".onnx", ".tflite", ".xml", ".param")


def clean_model(
    model: Any, request: Request, output: Path | None, threshold: float | None, tolerance: float, force: bool
) -> Cleaning:
    """Clean `model` into the file or folder `output`. With no `output`, a module is changed in place."""
    check_magnitude("--tolerance", tolerance)
    check_magnitude("--threshold", threshold or 0)
    names_a_file = output and output.suffix in _FILE_SUFFIXES and not output.is_dir()
    if output and not is_module(model) and not request.graph:
        name = file_source(model, None).name
        if names_a_file:
            model = _file_to_clean(name, output, request.module, request.options) or model
        elif folder := model_folder(Path(name)):  # refuse a bad destination before the slow loading
            check_folder_destination(output, folder.path, request.options.files_read(), force)
    with request.open(model) as opened:
        if output is None:
            return _clean_staged(opened, opened.source.open(), None, threshold, tolerance)[1]
        write = _write_folder if opened.folder and not names_a_file else _write_file
        return replace(write(opened, output, threshold, tolerance, force), output=str(output))


def _file_to_clean(name: str, output: Path, factory: str | None, options: Options) -> Path | None:
    """If `name` is a model folder, the one file in it that should be cleaned into the file `output`."""
    is_onnx = output.suffix == ".onnx"
    folder = model_folder(fetch(name, is_onnx) if is_hub_name(name) else Path(name), name)
    if not folder or factory:
        return None
    if is_onnx and folder.graphs():
        return folder.graph()
    if folder.weights and (options.text or options.generate or options.inputs or options.deployed):
        raise LayerlagError(
            f"-o {output} names one file, and a model that is run from its folder is written as a folder. "
            "Name a new folder."
        )
    return folder.weights[0] if folder.weights else None


def _write_file(
    opened: OpenedSource, output: Path, threshold: float | None, tolerance: float, force: bool
) -> Cleaning:
    model = opened.source.open()
    originals = [model.checkpoint.path, *model.checkpoint.companions, *opened.files]
    check_destination(output, originals, force)
    with staging(output) as staged:
        files, report, checked = _clean_staged(opened, model, staged, threshold, tolerance)
        check_no_stale_files(files, output)
        publish(files, output, originals, force)
    beside, notes = [str(output.with_name(file.name)) for file in files[1:]], report.notes
    if model.checkpoint.format == "mxnet" and beside and not re.fullmatch(r".*-\d{4,}\.params", output.name):
        notes = [*notes, "MXNet's load_checkpoint looks for a name like PREFIX-0000.params."]
    used_defaults = bool(model.network) and _are_defaults(opened.options, threshold, tolerance)
    return _record_harmless(replace(report, companions=beside, notes=notes), [output], checked, used_defaults)


def _write_folder(
    opened: OpenedSource, output: Path, threshold: float | None, tolerance: float, force: bool
) -> Cleaning:
    assert opened.folder
    notes: list[str] = []

    def save(thresholds: Mapping[str, float], folder: Path | None) -> list[Path]:
        assert opened.save_folder and folder
        notes.extend(opened.save_folder(thresholds, folder))
        return [folder]

    check_folder_destination(output, opened.folder.path, opened.files, force)
    with staging(output) as staged:
        model = opened.source.open()
        _, report, checked = _clean_staged(replace(opened, save=save), model, staged, threshold, tolerance)
        # The destination may have changed while the model was being cleaned.
        check_folder_destination(output, opened.folder.path, opened.files, force)
        publish_folder(staged, output, ENTRY_FILES)
    ran = opened.folder.weights if opened.source.is_live else [model.checkpoint.path]
    inside = (os.path.relpath(path, opened.folder.path) for path in ran)
    report = replace(report, notes=[*notes, *report.notes])
    used_defaults = _are_defaults(opened.options, threshold, tolerance)
    return _record_harmless(report, [output / name for name in inside], checked, used_defaults)


def _are_defaults(options: Options, threshold: float | None, tolerance: float) -> bool:
    """Whether the settings that decide what is zeroed are those of the command that `scan` suggests."""
    return threshold is None and tolerance == DEFAULT_TOLERANCE and not options.deployed


def _record_harmless(
    report: Cleaning, written: Sequence[Path], checked: Collection[str], used_defaults: bool
) -> Cleaning:
    """Records beside each file which of its suspects were found harmless, so that `scan` accepts the file."""
    if not (checked or used_defaults) and not any(record_path(path).exists() for path in written):
        return report
    harmless, notes = [], []
    with suppress(LayerlagError, OSError):  # the cleaned model is complete without a record
        for file in scan_paths([*map(str, written)], None, None, None).files:
            if names := write_record(file, checked, report.summary.engine or DEFAULT_ENGINE, used_defaults):
                harmless += names
                notes.append(
                    f"The small values left in {counted(len(names), 'tensor')} are no problem. "
                    f"`scan` accepts them while {record_path(Path(file.path)).name} lies beside the file."
                )
    return replace(report, harmless=harmless, notes=[*report.notes, *notes])


def _clean_staged(
    opened: OpenedSource, model: Model, staged: Path | None, threshold: float | None, tolerance: float
) -> tuple[list[Path], Cleaning, Collection[str]]:
    """Writes the cleaned model to `staged`. Raises LayerlagError if an output moves too far.

    Returns the files written, the report, and the tensors that are known not to slow the model, by their
    names in those files. For a torch module or a model folder, the search runs on a temporary copy, and
    `opened.save` then applies the thresholds that it found.
    """
    source = opened.source
    if model.network and model.network.seeded_weights:
        raise LayerlagError(f"{source.name} is a graph with no weights to clean. Give the weights file.")
    if staged and not (model.network or opened.options.deployed or opened.save):
        return *_clean_unchecked(model, source.name, staged, threshold), ()
    checked: Collection[str] = ()
    with scratch_folder() as folder:
        copy = staged if staged and not opened.save else folder / model.checkpoint.path.name
        cleaned = call_in_engine(DEFAULT_ENGINE, _search, source, opened.options, threshold, copy, tolerance)
        if isinstance(cleaned, NotRun):
            files, report = _clean_unchecked(model, source.name, copy, threshold, cleaned)
        else:
            files, report = cleaned.files, report_cleaning(cleaned, source.name)
            # Stalls may cost nothing on a target CPU that the user measured. A report with no findings for
            # that CPU doesn't show that the remaining stalls are harmless on others.
            holds_on_other_cpus = not cleaned.ops_after or opened.options.target.name in BUILT_IN
            if holds_on_other_cpus and not report.reaches("suspect"):
                checked = {opened.saved_names.get(name, name) for name in cleaned.checked}
    if not opened.save:
        return files, report, checked
    files = opened.save({change.tensor: change.threshold for change in report.changes}, staged)
    changes = [replace(c, tensor=opened.saved_names.get(c.tensor, c.tensor)) for c in report.changes]
    return files, replace(report, changes=changes), checked


def _search(
    source: Source, options: Options, threshold: float | None, out: Path, tolerance: float
) -> Cleaned | NotRun:
    """Runs in the worker process. The import is here so that the caller's process never loads onnxruntime."""
    from layerlag.diagnose.cleaning.pipeline import clean_if_runnable

    return clean_if_runnable(source, options, threshold, out, tolerance)


def _clean_unchecked(
    model: Model, name: str, staged: Path, threshold: float | None, not_run: NotRun | None = None
) -> tuple[list[Path], Cleaning]:
    """Writes the copy at `staged`. Without a `threshold`, only true subnormals are zeroed.

    Whatever the threshold, normal values stay in a tensor of one value, which may be an epsilon, and in
    statistics and optimiser state, which may be divisors.
    """
    wanted = {
        tensor.name: floatbits.smallest_normal(tensor.dtype)
        if threshold is None or tensor.size == 1 or tensor_role(tensor, {}) in ("statistic", "optimiser")
        else threshold
        for tensor in model.checkpoint.tensors.values()
        if can_clean(tensor) and not (not_run and tensor.name in not_run.guards)
    }
    changes = changes_made(model.checkpoint, wanted)
    withheld = find_packed(model.checkpoint, {change.tensor: change.threshold for change in changes})
    changes = [change for change in changes if all(change.tensor != item.tensor for item in withheld)]
    scales = [name for name, tensor in model.checkpoint.tensors.items() if tensor.role == "scale"]
    withheld += [
        Withheld(tensor=change.tensor, threshold=change.threshold, reason="they scale quantised values")
        for change in find_subnormals(model.checkpoint, scales)
    ]
    withheld += not_run.withheld if not_run else []
    thresholds = {change.tensor: change.threshold for change in changes}
    files = write_cleaned(model, thresholds, staged)
    if left := changes_made(open_checkpoint(staged), thresholds):
        raise LayerlagError(
            f"{staged.name} was not written: {left[0].tensor} still had small values when it was read back."
        )
    done = f"Zeroed {describe_changes(changes)}" if changes else "No value needed zeroing"
    why = "The model was not run" if not_run else "There is no graph to run"
    summary = CleanSummary(
        verdict=f"{done}. {why}, so the outputs were not checked.",
        subnormal_ops_before=None,
        subnormal_ops_after=None,
        max_output_change=None,
        bit_identical=None,
        inputs_checked=0,
    )
    step = no_graph_step(model.checkpoint.format, name) or "To find those, add --graph or --module."
    step = "Only a run of the model finds those." if not_run else step
    notes = [
        *model.notes,
        *([not_run.reason] if not_run else []),
        f"Products of tiny normal values may still be subnormal. {step}",
    ]
    proven = [
        "The copy was read back, and the values below each tensor's threshold are zero.",
        "The outputs were not checked. They would change if a layer scales such values up.",
    ]
    return files, Cleaning(
        model=name,
        output=None,
        changes=changes,
        summary=summary,
        notes=notes,
        findings=withheld_finding(withheld),
        withheld=withheld,
        proven=proven if changes else [],
    )
