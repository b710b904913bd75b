"""The node tests of the `onnx` package's backend suite, through `diagnose` (x86-64 Linux).

    python tests/benchmarks/backend_suite.py [--untimed] [PART OF A NAME]...

Each test that onnxruntime runs is diagnosed on its own inputs, and again with its float inputs scaled to
subnormals. That count is set beside the hardware's, for one default session. `--untimed` gives the same
counts in a tenth of the time.
"""

import os
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

from layerlag.diagnose import LayerlagError, assert_fast, diagnose
from layerlag.diagnose.report.diagnosis import Diagnosis
from layerlag.probes import count_subnormal_ops

SCALES = {np.dtype(np.float32): 1e-40, np.dtype(np.float64): 2.0**-1030}


def as_value(given: Any) -> Any:
    if isinstance(given, onnx.TensorProto):
        return numpy_helper.to_array(given)
    if isinstance(given, list):
        return [as_value(item) for item in given]
    return None if given is None else np.asarray(given)


def scaled(value: Any) -> Any:
    if isinstance(value, list):
        return [scaled(item) for item in value]
    if value is None or value.dtype not in SCALES:
        return value
    return np.asarray(value.astype(np.float64) * SCALES[value.dtype]).astype(value.dtype)


def hardware_count(model: onnx.ModelProto, feeds: dict[str, Any]) -> int | None:
    """None where onnxruntime doesn't run it."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, enable_fallback=0)
        session.run(None, feeds)
    except Exception:
        return None
    with count_subnormal_ops(cap=None) as counted:
        session.run(None, feeds)
    return counted.total


def diagnosed(run: Callable[..., Diagnosis], path: Path, feeds: dict[str, Any]) -> Diagnosis | str:
    """The report, or why it isn't whole."""
    try:
        report = run(path, feeds or None, target="host")
    except LayerlagError as error:
        return str(error)
    return report.skipped[0].reason if report.skipped else report


def outcome(ours: int, real: int) -> str:
    if not ours or not real:
        return "missed" if real else "phantom" if ours else "0 in both"
    return "within 2×" if max(ours, real) <= 2 * min(ours, real) else "beyond 2×"


def untimed(path: Path, feeds: Any, target: str) -> Diagnosis:
    return assert_fast(path, feeds, np.inf, target=target, allow_partial=True)


def main(words: list[str]) -> None:
    run = untimed if "--untimed" in words else diagnose
    wanted = [word for word in words if word != "--untimed"] or [""]
    warnings.simplefilter("ignore")
    plain, subnormal, corrected = Counter[str](), Counter[str](), 0
    with tempfile.TemporaryDirectory() as folder:
        for case in collect_testcases(None):
            names = [value.name for value in case.model.graph.input]
            feeds = dict(zip(names, map(as_value, case.data_sets[0][0]), strict=False))
            if not any(part in case.name for part in wanted) or hardware_count(case.model, feeds) is None:
                continue
            onnx.save(case.model, path := Path(folder, f"{case.name}.onnx"))
            report = diagnosed(run, path, feeds)
            plain["not diagnosed" if isinstance(report, str) else "diagnosed"] += 1
            if isinstance(report, str):
                print(f"{case.name}: {report}")
                continue
            tiny = {name: scaled(value) for name, value in feeds.items()}
            if all(tiny[name] is feeds[name] for name in feeds):
                continue
            if (real := hardware_count(case.model, tiny)) is None:
                continue
            if isinstance(report := diagnosed(run, path, tiny), str):
                subnormal["not diagnosed"] += 1
                print(f"{case.name}, scaled: {report}")
                continue
            subnormal[result := outcome(report.summary.subnormal_ops, real)] += 1
            notes = [note for note in report.notes if "corrected" in note]
            corrected += bool(notes)
            if notes or result not in ("0 in both", "within 2×"):
                print(f"{case.name}, scaled: {report.summary.subnormal_ops} against {real}", *notes)
    print(f"Of {plain.total()} tests that onnxruntime runs: {dict(plain)}")
    print(f"Of {subnormal.total()} with subnormal inputs: {dict(subnormal)}")
    print(f"The real session corrected the layers' count in {corrected}.")


if __name__ == "__main__":
    main(sys.argv[1:])
