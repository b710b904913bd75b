"""Opens the model for `optimize`, has a worker process optimize it, and puts the new files in place.

A model folder is a folder in Hugging Face's layout. An export is the ONNX form of a torch module.
`source.is_live` is true for such a module. Files are first staged, that is, written to a temporary place.
"""

import os
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from layerlag.diagnose.base.staging import check_destination, publish, publish_folder, staging
from layerlag.diagnose.engines.registry import DEFAULT_ENGINE, call_in_engine, require
from layerlag.diagnose.execution.options import Options, check_magnitude
from layerlag.diagnose.formats import archive
from layerlag.diagnose.formats.hub import ENTRY_FILES, ModelFolder, files_for_an_export
from layerlag.diagnose.formats.overwriting import check_folder_destination
from layerlag.diagnose.inputs import Samples
from layerlag.diagnose.opening import OpenedSource, Request
from layerlag.diagnose.optimizing.usage import usage_lines
from layerlag.diagnose.report.optimization import Optimization
from layerlag.kernels.errors import LayerlagError

_ONNX_ENGINES = (DEFAULT_ENGINE, "openvino", "opencv")
_ENGINE_NOTE = (
    "The model is tuned for {}, and another engine may run it slower. "
    "Its metadata names that engine under layerlag.engine. To optimize for another, add --deploy."
)
_NO_CACHE_NOTE = (
    "The export has no key-value cache, so it is slow for generating text. It computes one forward pass. "
    "In optimum, a decoder needs use_cache=False, and an encoder-decoder in one file doesn't load. "
    "For generation, export the model with `optimum-cli export onnx`, and optimize the files that it writes."
)

# Takes the staged and the final path of the ONNX file. Returns the files that it wrote, and the report.
_Optimize = Callable[[Path, Path], tuple[list[Path], Optimization]]


def optimize_model(
    model: Any, request: Request, output: Path, tolerance: float | None, change_precision: bool, force: bool
) -> Optimization:
    """Writes a folder if the model is a folder and `output` doesn't end in .onnx, or else an ONNX file."""
    start = time.monotonic()
    check_magnitude("--tolerance", tolerance or 0)
    engine, drop_in = _only_engine(request.options), output.suffix.lower() != ".onnx"
    with replace(request, options=replace(request.options, drop_in=drop_in)).open(model) as opened:
        originals = _checked_files(opened)
        folder = opened.folder if drop_in else None
        options = replace(opened.options, drop_in=bool(folder))

        def optimize(out: Path, destination: Path) -> tuple[list[Path], Optimization]:
            for path in (path for path in originals if path.is_file() and archive.is_archive(path)):
                archive.verify_checksums(path, archive.members(path))
            arguments = opened.source, options, engine, tolerance, change_precision, out, destination
            return call_in_engine(engine, _optimize, *arguments)

        if folder:
            report = _write_folder(optimize, opened, folder, output, originals, force)
        else:
            report = _write_file(optimize, output, originals, force)
    notes = [*report.notes, *([_ENGINE_NOTE.format(engine)] if report.output else [])]
    return replace(
        report, notes=notes, summary=replace(report.summary, elapsed_seconds=time.monotonic() - start)
    )


def _checked_files(opened: OpenedSource) -> list[Path]:
    """The files that the command reads, with the model's first. Refuses a model that can't be optimized."""
    source, model = opened.source, opened.source.open()
    if source.is_live and opened.options.generate:
        raise LayerlagError(
            f"--generate: the export of {source.name} is one forward pass, with no key-value cache. "
            "Leave --generate out, or give an ONNX export that has one."
        )
    if model.network and model.network.native_graph:
        raise LayerlagError(
            f"{source.name} runs only in {model.network.engine}, and `optimize` rewrites ONNX graphs. "
            "Optimize the model that it was converted from, and convert the result. "
            "`layerlag clean` takes this file as it is."
        )
    return [model.checkpoint.path, *model.checkpoint.companions, *opened.files]


def _write_file(optimize: _Optimize, output: Path, originals: Sequence[Path], force: bool) -> Optimization:
    check_destination(output, originals, force)
    with staging(output) as staged:
        files, report = optimize(staged, output)
        if not files:
            return report
        publish(files, output, originals, force)
    return replace(report, output=str(output), companions=[str(output.with_name(f.name)) for f in files[1:]])


def _write_folder(
    optimize: _Optimize,
    opened: OpenedSource,
    folder: ModelFolder,
    output: Path,
    originals: Sequence[Path],
    force: bool,
) -> Optimization:
    """An export goes to onnx/model.onnx, where ONNX loaders look. An ONNX model keeps its relative path."""
    model = folder.parts[0] / "onnx" / "model.onnx" if opened.source.is_live else originals[0]
    model, copied = Path(os.path.relpath(model, folder.path)), files_for_an_export(folder)
    expected = [model, model.with_name(f"{model.name}_data"), *copied]
    check_folder_destination(output, folder.path, originals, force, expected)
    with staging(output) as staged:
        (staged / model).parent.mkdir(parents=True)
        files, report = optimize(staged / model, output / model)
        if not files:
            return report
        for part in filter(Path.is_dir, folder.parts):  # sentence-transformers' parts may be empty folders
            (staged / part.relative_to(folder.path)).mkdir(parents=True, exist_ok=True)
        for name in copied:
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder.path / name, staged / name)
        written = [*(file.relative_to(staged) for file in files), *copied]
        check_folder_destination(
            output, folder.path, originals, force, written
        )  # in case it changed meanwhile
        publish_folder(staged, output, ENTRY_FILES)
    samples = opened.options.inputs
    sample = samples.samples[0].feeds if isinstance(samples, Samples) else {}
    return replace(
        report,
        output=str(output),
        companions=[str(output / name) for name in written],
        usage=usage_lines(folder.copied_to(output), output / model, report.summary.engine, sample),
        notes=[
            *([_NO_CACHE_NOTE] if opened.source.is_live and _generates_text(folder) else []),
            *report.notes,
        ],
    )


def _generates_text(folder: ModelFolder) -> bool:
    kinds = "ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "EncoderDecoderModel"
    return not folder.modules and any(
        name.endswith(kinds) for name in folder.config.get("architectures") or ()
    )


def _only_engine(options: Options) -> str:
    engine, *others = options.deployed or [DEFAULT_ENGINE]
    if others:
        raise LayerlagError("--deploy: a model is optimized for one engine. Run `optimize` once for each.")
    if engine not in _ONNX_ENGINES:
        raise LayerlagError(
            f"--deploy {engine}: `optimize` writes ONNX, which {engine} doesn't run. "
            f"Choose from {', '.join(_ONNX_ENGINES)}, or use `layerlag clean`."
        )
    require(options.deployed)
    return engine


def _optimize(*arguments: Any) -> tuple[list[Path], Optimization]:
    from layerlag.diagnose.optimizing.pipeline import optimize_into  # only a worker may import it

    return optimize_into(*arguments)
