"""Opens the model for `optimize`, has a worker process optimize it, and puts the new files in place."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from layerlag.diagnose.base.staging import check_destination, publish, staging
from layerlag.diagnose.engines.registry import DEFAULT_ENGINE, call_in_engine, require
from layerlag.diagnose.execution.options import Options, check_magnitude
from layerlag.diagnose.formats import archive
from layerlag.diagnose.formats.source import Source
from layerlag.diagnose.opening import Request
from layerlag.diagnose.report.optimization import Optimization
from layerlag.kernels.errors import LayerlagError

_ONNX_ENGINES = (DEFAULT_ENGINE, "openvino", "opencv")


def optimize_model(
    model: Any, request: Request, output: Path, tolerance: float | None, change_precision: bool, force: bool
) -> Optimization:
    start = time.monotonic()
    check_magnitude("--tolerance", tolerance or 0)
    engine = _only_engine(request.options)
    with request.open(model) as opened:
        if opened.source.is_live and request.options.generate:
            raise LayerlagError(
                f"--generate: the export of {opened.source.name} is one call, with no cache. "
                "Leave --generate out, or give an ONNX export that has one."
            )
        network, stored = (model := opened.source.open()).network, model.checkpoint
        if network and network.native_graph:
            raise LayerlagError(
                f"{opened.source.name} runs only in {network.engine}, and `optimize` rewrites ONNX graphs. "
                "Optimize the model that it was converted from, and convert the result. "
                "`layerlag clean` takes this file as it is."
            )
        originals = [stored.path, *stored.companions, *opened.files]
        check_destination(output, originals, force)
        for path in (path for path in originals if path.is_file() and archive.is_archive(path)):
            archive.verify_checksums(path, archive.members(path))
        with staging(output) as staged:
            files, report = call_in_engine(
                engine, _optimize, opened.source, opened.options, engine, tolerance, change_precision, staged
            )
            report = replace(
                report, summary=replace(report.summary, elapsed_seconds=time.monotonic() - start)
            )
            if not files:
                return report
            publish(files, output, originals, force)
    return replace(report, output=str(output), companions=[str(output.with_name(f.name)) for f in files[1:]])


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


def _optimize(
    source: Source, options: Options, engine: str, tolerance: float | None, change_precision: bool, out: Path
) -> tuple[list[Path], Optimization]:
    from layerlag.diagnose.optimizing.pipeline import optimize_into  # only a worker may import it

    return optimize_into(source, options, engine, tolerance, change_precision, out)
