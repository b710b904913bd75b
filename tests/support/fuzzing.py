"""What a fuzzer does with a model: everything short of running it. Only LayerlagError may come out."""

import contextlib
import tempfile
from pathlib import Path

from layerlag.diagnose import LayerlagError, scan
from layerlag.diagnose.formats import open_model, write_cleaned


def exercise(path):
    with contextlib.suppress(LayerlagError):
        scan(path, jobs=1).to_json()
    with contextlib.suppress(LayerlagError), tempfile.TemporaryDirectory() as staging:
        model = open_model(path)
        for tensor in model.checkpoint.tensors.values():
            if tensor.size < 1 << 20:
                assert tensor.load().shape == tensor.shape
        if model.checkpoint.tensors:
            write_cleaned(model, dict.fromkeys(model.checkpoint.tensors, 1e-30), Path(staging, "out"))
        if model.network:
            model.network.lower({spec.name: (1, 3, 8, 8) for spec in model.network.inputs})
