"""`diagnose` against the profiling baseline, and `clean` against `diagnose`, each as a whole process.

    python tests/benchmarks/diagnose_and_clean.py MODEL [INPUTS.npz]
    python tests/benchmarks/diagnose_and_clean.py slopes|batchnorm|filters [onnx]

The second form generates the decayed ResNet-100, as an MXNet pair or as ONNX. The baseline loads the
model in onnxruntime and profiles 100 one-thread inferences. Memory is the peak of all processes together.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from processes import PROGRAM, run
from resnet100 import write_resnet100

from layerlag.diagnose.formats import open_model
from layerlag.diagnose.inputs import ImageOptions, load_samples
from layerlag.diagnose.model.graph import to_onnx

BASELINE = """
import os, sys
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # as in layerlag's workers
import numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads, options.enable_profiling = 1, True
session = onnxruntime.InferenceSession(sys.argv[1], options)
feeds = dict(numpy.load(sys.argv[2]))
for _ in range(100):
    session.run(None, feeds)
session.end_profiling()
"""


def main(name: str, second: str | None = None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder, generated = Path(scratch), name in ("slopes", "batchnorm", "filters")
        path = write_resnet100(folder, name) if generated else Path(name).resolve()
        model = open_model(path)
        feeds = (
            load_samples(model.network.inputs, None if generated else second, None, ImageOptions())
            .samples[0]
            .feeds
        )
        np.savez(inputs := folder / "inputs.npz", **feeds)
        as_onnx = model.checkpoint.path
        if model.checkpoint.format != "onnx":
            graph = model.network.lower({key: value.shape for key, value in feeds.items()})
            onnx.save(to_onnx(graph), as_onnx := folder / "lowered.onnx")
        path = as_onnx if second == "onnx" else path
        measure = partial(run, folder=folder, memory="VmRSS")
        baseline, _ = measure(sys.executable, "-c", BASELINE, as_onnx, inputs)
        diagnose, diagnose_peak = measure(PROGRAM, "diagnose", path, "--input", inputs)
        clean, clean_peak = measure(PROGRAM, "clean", path, "--input", inputs, "-o", "clean-0000")
        size = model.checkpoint.path.stat().st_size
    print(f"baseline {baseline:6.1f} s  (a file of {size / 1e6:.0f} MB)")
    print(f"diagnose {diagnose:6.1f} s  {diagnose / baseline:.2f}× the baseline  {diagnose_peak:.0f} MB")
    print(f"clean    {clean:6.1f} s  {clean / diagnose:.2f}× diagnose      {clean_peak:.0f} MB")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
